"""Peak memory, growth of time with size, and the use of two cores."""

import os
import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import simplicity_jax as sj
from benchmarks.common.files import StudyError
from benchmarks.common.origin import num_cores
from benchmarks.common.reports import Report, Results, finish
from benchmarks.common.store import Store
from benchmarks.common.tables import Table
from benchmarks.speed.cells import estimate
from benchmarks.speed.meters import peak_bytes, timed
from benchmarks.speed.models import Case, squared_error
from benchmarks.speed.processes import in_new_process
from benchmarks.speed.session import command, open_store, timing_parser

USUAL = Case("linear", width=160, batch_size=32, num_steps=400, num_chains=2)
MEMORY_RUNS: dict[str, tuple[int, dict[str, Any]]] = {
    "SGLD": (3000, {"sgld": 1e-9}),
    "SGLD, 2 chains": (3000, {"sgld": 1e-9, "num_chains": 2}),
    "default": (3000, {}),
    "default, 30 steps": (900, {"num_steps": 30}),
    "default, 300 steps": (900, {"num_steps": 300}),
}


def footprint(width: int, options: dict[str, Any]) -> dict[str, int]:
    weights = [jnp.eye(width) + 0 for _ in range(11)]
    data = tuple(np.random.default_rng(0).standard_normal((2, 16, width), np.float32))
    if step_size := options.pop("sgld", None):
        options["sampler"] = sj.samplers.sgld(step_size)
        options["baseline"] = "start"
    settings: Any = {"num_chains": 1, "num_steps": 3, "batch_size": 8, "localization": 1.0}
    settings |= {"progress": False} | options
    sj.estimate_llc(jax.random.key(0), squared_error, weights, data, **settings)
    return {"weight_bytes": sum(w.nbytes for w in weights), "peak_bytes": peak_bytes()}


def seconds(fields: Sequence[Any], repeats: int, cores: int | None = None) -> float:
    if cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
        jax.config.update("jax_num_cpu_devices", cores)
    devices = jax.devices("cpu") if cores else None
    return timed(estimate(Case(*fields), devices=devices), repeats).median


def memory(store: Store, repeats: int, dry_run: bool) -> Results:
    return {
        name: store.once(f"memory-{i}", in_new_process, footprint, 8 if dry_run else width, options)
        for i, (name, (width, options)) in enumerate(MEMORY_RUNS.items())
    }


def growth(store: Store, repeats: int, dry_run: bool) -> Results:
    usual = USUAL.tiny() if dry_run else USUAL
    cases = {
        "usual": usual,
        "weights": usual._replace(width=round(usual.width * 10**0.5)),
        "steps": usual._replace(num_steps=10 * usual.num_steps),
        "chains": usual._replace(num_chains=10 * usual.num_chains),
    }
    return {
        name: store.once(f"growth-{name}", in_new_process, seconds, case, repeats)
        for name, case in cases.items()
    }


def cores(store: Store, repeats: int, dry_run: bool) -> Results:
    if sys.platform != "linux" or num_cores() < 2:
        raise StudyError("The part `cores` needs Linux and two cores.")
    usual = USUAL._replace(num_chains=4, batch_size=128)
    cases = [usual.tiny()] if dry_run else [usual._replace(num_steps=n) for n in (400, 4000)]
    return {
        f"{case.num_steps:,}": [
            store.once(f"cores-{case.num_steps}-{n}", in_new_process, seconds, case, repeats, n)
            for n in (1, 2)
        ]
        for case in cases
    }


def memory_table(results: Results) -> dict[str, Table]:
    def row(name: str, run: Results) -> list[str]:
        size, peak = run["weight_bytes"], run["peak_bytes"]
        return [name, f"{size / 4e6:.0f}M", f"{peak / 1e9:.2f}", f"{max(peak - 1e9, 0) / size:.1f}"]

    header = ["Run", "Weights", "Peak, GB", "Copies beyond 1 GB"]
    return {"memory": Table(header, (row(*item) for item in results["runs"].items()))}


def growth_table(results: Results) -> dict[str, Table]:
    (_, usual), *larger = results["runs"].items()
    rows = ([name, f"{time / usual:.1f}x"] for name, time in larger)
    return {"growth": Table(["Ten times the", f"Time, against {usual:.2f} s"], rows)}


def cores_table(results: Results) -> dict[str, Table]:
    rows = (
        [steps, f"{one:.2f} s", f"{two:.2f} s", f"{one / two:.2f}x"]
        for steps, (one, two) in results["runs"].items()
    )
    header = ["Steps of 4 chains", "One core", "Two cores, one device each", "Gain"]
    return {"cores": Table(header, rows)}


PARTS = {
    "memory": (memory, Report("memory", memory_table)),
    "growth": (growth, Report("growth", growth_table)),
    "cores": (cores, Report("cores", cores_table)),
}
REPORTS = [report for _, report in PARTS.values()]


def main(argv: Sequence[str]) -> None:
    parser = timing_parser("scaling", __doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args(argv)
    store, _ = open_store("scaling", arguments)
    for name in arguments.parts:
        measure, report = PARTS[name]
        store.origins.clear()
        runs = measure(store, arguments.repeats, arguments.dry_run)
        recorded = command(f"scaling --parts {name}", arguments)
        finish(report, store, recorded, {"runs": runs}, arguments.publish, f"results-{name}")
