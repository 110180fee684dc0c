"""What XLA plans for a step, beside a bare gradient step. No clock is read."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

import simplicity_jax as sj
from benchmarks.common.options import parser_for
from benchmarks.common.reports import Report, Results, finish
from benchmarks.common.store import Store
from benchmarks.common.tables import Table
from benchmarks.speed import cells
from benchmarks.speed.kernels_calls import STEPS, catch_calls
from benchmarks.speed.models import Case
from benchmarks.speed.table import ROWS

MODELS = ("1M-32", "cnn", "transformer")
SAMPLERS = {"SGLD": sj.samplers.sgld(cells.STEP_SIZE, noise="rademacher"), "default": None}


def planned_memory(compiled: Any) -> int:
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return int(held + memory.temp_size_in_bytes)


def plan(compiled: Any) -> dict[str, float]:
    cost = compiled.cost_analysis()
    return {
        "operations": cost.get("flops", 0),
        "traffic": cost.get("bytes accessed", 0),
        "memory": planned_memory(compiled),
    }


def count_floor(case: Case) -> dict[str, float]:
    weights, data = case.arrays()
    step = jax.jit(functools.partial(cells.descend, case), donate_argnums=0)
    return plan(step.lower(weights, np.arange(case.batch_size), data).compile())


def count_library(case: Case, sampler: Any) -> dict[str, float]:
    """Sums over every program that one chain calls, step by step; and the largest one's memory."""
    settings = {"sampler": sampler, "driver": "host", "control_variates": False}
    counts = catch_calls(case._replace(num_chains=1), **settings).counts
    plans = [(plan(x.jitted.lower(*x.arguments()).compile()), n) for x, n in counts.items()]
    per_step = {
        name: sum(found[name] * calls for found, calls in plans) / len(STEPS)
        for name in ("operations", "traffic")
    }
    return per_step | {"memory": max(found["memory"] for found, _ in plans)}


def measure(case: Case) -> Results:
    found = {name: count_library(case, sampler) for name, sampler in SAMPLERS.items()}
    size = sum(w.nbytes for w in case.arrays()[0])
    return {"weight_bytes": size, "floor": count_floor(case), "samplers": found}


def excess(row: Results, sampler: str) -> tuple[float, float, float]:
    """Operations over the floor's; and its passes over the weights and copies of them besides."""
    ours, floor, size = row["samplers"][sampler], row["floor"], row["weight_bytes"]
    passes, copies = ((ours[name] - floor[name]) / size for name in ("traffic", "memory"))
    return ours["operations"] / floor["operations"], passes, copies


def tables(results: Results) -> dict[str, Table]:
    def rows() -> Iterator[list[str]]:
        for name, row in results["models"].items():
            floor = f"{row['floor']['traffic'] / row['weight_bytes']:.1f}"
            for sampler in row["samplers"]:
                operations, passes, copies = excess(row, sampler)
                yield [
                    name,
                    floor,
                    sampler,
                    f"{operations:.2f}x",
                    f"{passes:+.1f}",
                    f"{copies:+.1f}",
                ]

    header = ["Model", "Floor's passes", "Sampler", "Operations", "Passes", "Copies"]
    return {"counts": Table(header, rows())}


REPORTS = [Report("counts", tables)]


def main(argv: Sequence[str]) -> None:
    arguments = parser_for("counts", __doc__).parse_args(argv)
    store = Store(arguments.out / "counts" / f"{sj.__version__}-{jax.default_backend()}")
    found = {name: store.once(name, measure, ROWS[name]) for name in MODELS}
    finish(REPORTS[0], store, "counts", {"models": found}, arguments.publish)
