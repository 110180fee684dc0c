"""Whether the status is right on linear networks of up to 20 layers, against the exact value."""

import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

import simplicity_jax as sj
from benchmarks.common.options import validation_parser
from benchmarks.common.reports import Report, Results, finish
from benchmarks.common.store import Store
from benchmarks.common.tables import Table, brief, number

DEPTHS = (6, 10, 15, 20)
SETTINGS = ((1, 2000), (10, 2000), (10, 100), (20, 100), (20, 20))  # gamma; nbeta per output


def measure(depth: int, seed: int) -> Results:
    widths = np.random.default_rng((seed, depth)).integers(10, 31, depth + 1).tolist()
    teacher, key = sj.dln.make_teacher((seed, depth), widths=widths), jax.random.key(seed)
    loss_fn, data = teacher.population()

    def run(gamma: float, nbeta: float) -> Results:
        quantity: Any = {"nbeta": nbeta * widths[-1], "localization": gamma}
        with warnings.catch_warnings(action="ignore"):  # the statuses are kept
            exact = sj.dln.exact_llc(key, teacher.layers, **quantity)
            result = sj.estimate_llc(key, loss_fn, teacher.layers, data, **quantity)
        explored = float(result.diagnostics.explored)
        return brief(result) | {
            "exact": float(exact.llc) if exact.ok else None,
            "explored": explored,
        }

    return {"widths": widths, "rank": teacher.rank, "runs": [run(*setting) for setting in SETTINGS]}


def tables(results: Results) -> dict[str, Table]:
    def cell(run: Results) -> str:
        error = number(run["llc"]) / number(run["exact"]) - 1
        return f"{f'{error:+.1%}' if run['exact'] else 'no exact value'}, {run['status']}"

    rows = (
        [len(teacher["widths"]) - 1, teacher["rank"], *map(cell, teacher["runs"])]
        for teacher in results["teachers"]
    )
    settings = (f"gamma {gamma}, nbeta {nbeta:,}" for gamma, nbeta in SETTINGS)
    return {"deep": Table(["Layers", "Rank", *settings], rows)}


REPORTS = [Report("deep", tables)]


def main(argv: Sequence[str]) -> None:
    arguments = validation_parser("deep", __doc__, seed=3).parse_args(argv)
    store, seed = Store(arguments.out / "deep"), arguments.seed
    teachers = [store.once(f"{seed}/{depth}", measure, depth, seed) for depth in DEPTHS]
    finish(REPORTS[0], store, f"deep --seed {seed}", {"teachers": teachers}, arguments.publish)
