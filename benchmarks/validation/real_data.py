"""The default sampler against full-batch NUTS, on digits and Fashion-MNIST."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

import simplicity_jax as sj
from benchmarks.common import classifiers
from benchmarks.common.options import validation_parser
from benchmarks.common.reports import Report, Results, finish
from benchmarks.common.store import Store
from benchmarks.common.tables import Table, brief, number, show

MODELS = {"softmax": (), "MLP": (16,)}
LOCALIZATIONS = (1.0, 10.0, 100.0)
FASHION_EXAMPLES = 3000
RUNS: dict[str, dict[str, Any]] = {
    "nuts": {"sampler": sj.samplers.nuts(), "num_chains": 1, "num_steps": 500, "burn_in": 100},
    "default": {},
}


@functools.cache
def problem(name: str, model: str, fashion_dir: Path) -> tuple[Any, classifiers.Examples]:
    data = (
        classifiers.digits()
        if name == "digits"
        else classifiers.fashion_mnist(fashion_dir, FASHION_EXAMPLES)
    )
    return classifiers.train_classifier(0, data, MODELS[model]), data


def estimate(
    case: tuple[str, str, Path], localization: float, run: str, seed: int
) -> dict[str, Any]:
    key = jax.random.key(seed)
    settings: dict[str, Any] = RUNS[run] | {"localization": localization}
    if run == "nuts" and case[1] == "softmax" and localization == max(LOCALIZATIONS):
        settings["num_chains"] = 8  # the smallest values have the largest relative errors
    return brief(sj.estimate_llc(key, classifiers.cross_entropy, *problem(*case), **settings))


def pairs(store: Store, fashion_dir: Path, seed: int) -> Iterator[Results]:
    for name, model, gamma in itertools.product(("digits", "Fashion-MNIST"), MODELS, LOCALIZATIONS):
        case, stem = (name, model, fashion_dir), f"{name}-{model}-{gamma:g}"
        # One reference serves every seed of the default.
        exact = store.once(f"{stem}-nuts", estimate, case, gamma, "nuts", 100)
        ours = store.once(f"{stem}-{seed}", estimate, case, gamma, "default", seed)
        print(f"{stem}: NUTS {show(exact)}, default {show(ours)}", flush=True)
        yield {"data": name, "model": model, "gamma": gamma, "nuts": exact, "default": ours}


def tables(results: Results) -> dict[str, Table]:
    def row(pair: Results) -> list[str]:
        exact, ours = pair["nuts"], pair["default"]
        gap = number(ours["llc"]) - number(exact["llc"])
        errors = gap / math.hypot(number(ours["stderr"]), number(exact["stderr"]))
        difference = f"{gap / abs(number(exact['llc'])):+.1%} ({errors:+.1f} s.e.)"
        case = [pair["data"], pair["model"], f"{pair['gamma']:g}"]
        return [*case, show(exact), show(ours), difference]

    header = ["Data", "Model", "gamma", "NUTS", "Default", "Difference"]
    return {"real-data": Table(header, map(row, results["pairs"]))}


REPORTS = [Report("real-data", tables)]


def main(argv: Sequence[str]) -> None:
    parser = validation_parser("real-data", __doc__)
    parser.add_argument("--data-dir", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    arguments = parser.parse_args(argv)
    store, seed = Store(arguments.out / "llc_real_data"), arguments.seed
    found = {"pairs": list(pairs(store, arguments.data_dir, seed))}
    finish(REPORTS[0], store, f"real-data --seed {seed}", found, arguments.publish)
