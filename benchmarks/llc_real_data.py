"""The default sampler against full-batch NUTS, on digits and Fashion-MNIST."""

import functools
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

import simplicity_jax as sj
from benchmarks.common import classifiers
from benchmarks.common.measurements import brief, parser_for, print_table, show, stored
from benchmarks.common.study import short_errors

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


def rows(out: Path, fashion_dir: Path, seed: int) -> Iterator[list[str]]:
    for name, model, gamma in itertools.product(("digits", "Fashion-MNIST"), MODELS, LOCALIZATIONS):
        case, stem = (name, model, fashion_dir), f"{name}-{model}-{gamma:g}"
        # One reference serves every seed of the default.
        exact = stored(out / f"{stem}-nuts.json", estimate, case, gamma, "nuts", 100)
        ours = stored(out / f"{stem}-{seed}.json", estimate, case, gamma, "default", seed)
        gap = ours["llc"] - exact["llc"]
        errors = gap / math.hypot(ours["stderr"], exact["stderr"])
        difference = f"{gap / abs(exact['llc']):+.1%} ({errors:+.1f} s.e.)"
        yield [name, model, f"{gamma:g}", show(exact), show(ours), difference]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--data-dir", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    arguments = parser.parse_args()
    with short_errors():
        print_table(
            ["Data", "Model", "gamma", "NUTS", "Default", "Difference"],
            rows(arguments.out / "llc_real_data", arguments.data_dir, arguments.seed),
        )


if __name__ == "__main__":
    main()
