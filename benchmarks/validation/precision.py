"""The same chains in float32, in bfloat16 and, on an accelerator, with TF32 products."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import simplicity_jax as sj
from benchmarks.common import hard_problems, trained
from benchmarks.common.options import validation_parser
from benchmarks.common.reports import Report, Results, finish
from benchmarks.common.store import Store
from benchmarks.common.tables import Table, brief, number, show

VARIANTS: dict[str, dict[str, Any]] = {
    "float32": {"matmul_precision": "highest"},
    "TF32": {"matmul_precision": "tensorfloat32"},
    "bfloat16": {"compute_dtype": jnp.bfloat16},
}
_WITH_PRODUCTS = [name for name in hard_problems.REPORTING if "^" not in name]
_NETWORKS = {"ReLU MLP": 10.0, "CNN with BatchNorm": 100.0, "transformer": 100.0}  # relative gamma


def network(name: str, seed: int) -> tuple[Any, ...]:
    found = trained.train(name, seed, (50,))
    return found.loss_fn, found.checkpoints[0], found.data, sj.relative(_NETWORKS[name])


def hard(name: str, seed: int) -> tuple[Any, ...]:
    problem = hard_problems.REPORTING[name]()
    return *problem[:3], problem.localization


def measure(make: Callable[[str, int], Any], name: str, seed: int) -> Results:
    *problem, gamma = make(name, seed)
    given: Any = {"localization": gamma, "num_steps": 1000, "progress": False}

    def run(options: dict[str, Any]) -> Results:
        result = sj.estimate_llc(jax.random.key(seed), *problem, **given | options)
        return brief(result)

    skipped = ["TF32"] * (jax.default_backend() == "cpu")  # which has no such products
    return {name: run(options) for name, options in VARIANTS.items() if name not in skipped}


def tables(results: Results) -> dict[str, Table]:
    def row(name: str, runs: Results) -> list[str]:
        exact, *others = runs.values()

        def change(run: Results) -> str:
            flag = "" if run["status"] == exact["status"] else f" ({run['status']})"
            return f"{number(run['llc']) / exact['llc'] - 1:+.2%}{flag}"

        return [name, show(exact), *map(change, others)]

    rows = (row(*item) for item in results["problems"].items())
    return {"precision": Table(["Problem", *next(iter(results["problems"].values()))], rows)}


REPORTS = [Report("precision", tables)]


def main(argv: Sequence[str]) -> None:
    arguments = validation_parser("precision", __doc__).parse_args(argv)
    seed, problems = arguments.seed, {}
    store = Store(arguments.out / "precision" / f"{sj.__version__}-{jax.default_backend()}-{seed}")
    makers = dict.fromkeys(_NETWORKS, network) | dict.fromkeys(_WITH_PRODUCTS, hard)
    for i, (name, make) in enumerate(makers.items()):
        problems[name] = store.once(str(i), measure, make, name, seed)
        print(f"{name}: {problems[name]}", flush=True)
    finish(REPORTS[0], store, f"precision --seed {seed}", {"problems": problems}, arguments.publish)
