"""What XLA plans for a step, beside a bare gradient step. No clock is read."""

import collections
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import numpy as np

import simplicity_jax as sj
from benchmarks.common.options import parser_for
from benchmarks.common.reports import Report, Results, finish
from benchmarks.common.store import Store
from benchmarks.common.tables import Table
from benchmarks.speed import cells
from benchmarks.speed.models import Case
from benchmarks.speed.table import ROWS
from simplicity_jax._src.core.control import is_traced
from simplicity_jax._src.core.devices import Placement
from simplicity_jax._src.llc.rounds import Chains

MODELS = ("1M-32", "cnn", "transformer")
SAMPLERS = {"SGLD": sj.samplers.sgld(cells.STEP_SIZE, noise="rademacher"), "default": None}
_COUNTED = range(100, 200)  # steps: four of the default's probes, and one inspection


def plan(compiled: Any) -> dict[str, float]:
    cost, memory = compiled.cost_analysis(), compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return {
        "operations": cost.get("flops", 0),
        "traffic": cost.get("bytes accessed", 0),
        "memory": held + memory.temp_size_in_bytes,
    }


def count_floor(case: Case) -> dict[str, float]:
    weights, data = case.arrays()
    step = jax.jit(functools.partial(cells.descend, case), donate_argnums=0)
    return plan(step.lower(weights, np.arange(case.batch_size), data).compile())


def count_library(case: Case, sampler: Any) -> dict[str, float]:
    """Sums over every program that one chain calls, step by step; and the largest one's memory."""
    call, advance, plans = Placement.call, Chains.advance, []
    rounds: list[Any] = []
    known: dict[Any, dict[str, float]] = {}

    def watched_advance(run: Chains, chains: Any, *rest: Any) -> Any:
        rounds.append(chains)
        return advance(run, chains, *rest)

    def watched_call(placement: Placement, program: Any, *args: Any, **options: Any) -> Any:
        if rounds and rounds[-1].step in _COUNTED and not is_traced(args):
            name = program, args[0], jax.tree.structure(args[1:])
            known[name] = known.get(name) or plan(program.lower(*args).compile())
            plans.append(known[name])
        return call(placement, program, *args, **options)

    case = case._replace(num_chains=1, num_steps=_COUNTED.stop)
    with (
        mock.patch.object(Placement, "call", watched_call),
        mock.patch.object(Chains, "advance", watched_advance),
        warnings.catch_warnings(action="ignore"),
    ):
        cells.estimate(case, sampler=sampler, driver="host", control_variates=False)()
    total: Any = sum(map(collections.Counter, plans), collections.Counter())
    per_step = {name: total[name] / len(_COUNTED) for name in ("operations", "traffic")}
    return per_step | {"memory": max(found["memory"] for found in plans)}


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
