"""Whether stopping at a tolerance spoils the standard error, beside runs of a fixed length."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

import simplicity_jax as sj
from benchmarks.common.exact import Exact, regression, singular
from benchmarks.common.options import validation_parser
from benchmarks.common.reports import Report, Results, finish
from benchmarks.common.store import Store
from benchmarks.common.tables import Table, share

PROBLEMS = {
    "regression": (lambda: regression(10.0, 1.0, size=10, n=200), 0.01),
    "a^2 + b^4": (lambda: singular(0, 0, 1), 0.02),
    "(ab)^2": (lambda: singular(1, 0, 0), 0.04),
}
KEYS, CEILING = 100, 64_000


def measure(problem: Exact, tolerance: float, seed: int) -> Results:
    def runs(stream: int, **options: Any) -> list[list[float]]:
        keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), stream), KEYS)
        options |= {"nbeta": problem.nbeta, "localization": 1.0, "progress": False}
        found = (sj.estimate_llc(key, *problem[:3], **options) for key in keys)
        return [[float(r.llc), float(r.stderr), bool(r.ok), r.settings["num_steps"]] for r in found]

    stopped = runs(0, tolerance=tolerance, num_steps=CEILING)
    fixed = runs(1, num_steps=int(np.median([run[3] for run in stopped])))
    return {"answer": problem.llc, "tolerance": tolerance, "stopped": stopped, "fixed": fixed}


def tables(results: Results) -> dict[str, Table]:
    def row(name: str, found: Results) -> list[str]:
        def covered(runs: list[list[float]]) -> str:
            return share([abs(x[0] - found["answer"]) <= 2 * x[1] for x in runs if x[2]])

        llc, _, _, steps = np.array(found["stopped"], float).T
        return [
            name,
            f"{found['tolerance']:.0%}",
            "{:,.0f} ({:,.0f} to {:,.0f})".format(*np.quantile(steps, [0.5, 0, 1])),
            f"{np.sqrt(np.mean((llc / found['answer'] - 1) ** 2)):.1%}",
            covered(found["stopped"]),
            covered(found["fixed"]),
        ]

    header = ["Problem", "Tolerance", "Steps", "RMS error", "ok: within 2 stderr"]
    rows = (row(*item) for item in results["problems"].items())
    return {"tolerance": Table([*header, "The same, at the median length"], rows)}


REPORTS = [Report("tolerance", tables)]


def main(argv: Sequence[str]) -> None:
    arguments = validation_parser("tolerance", __doc__).parse_args(argv)
    store, seed = Store(arguments.out / "tolerance"), arguments.seed
    problems = {
        name: store.once(f"{seed}/{i}", measure, make(), tolerance, seed)
        for i, (name, (make, tolerance)) in enumerate(PROBLEMS.items())
    }
    finish(REPORTS[0], store, f"tolerance --seed {seed}", {"problems": problems}, arguments.publish)
