"""The LLC of ResNets trained by SGD, over a crossed grid of learning rate, batch and momentum."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

import simplicity_jax as sj
from benchmarks.common.correlation import column, correlate, show_interval
from benchmarks.common.data import CIFAR_CLASSES, fingerprint, load_cifar10, split
from benchmarks.common.models import ResNet
from benchmarks.common.pool import Pool, Recipe
from benchmarks.common.reports import Report, Results
from benchmarks.common.study import Metrics, Study, chosen_scale, command_line
from benchmarks.common.tables import Table, brief, number, show

# Each factor's label, and the sign of a change that strengthens SGD's implicit regularisation.
FACTORS = {
    "learning_rate": ("Learning rate", 1),
    "batch_size": ("Batch size", -1),
    "momentum": ("Momentum", 1),
}
GAMMAS = {"llc": 1, "llc_tenfold": 10}  # times the scale's localization


@dataclasses.dataclass(frozen=True, kw_only=True)
class SweepScale:
    patch: int
    widths: tuple[int, ...]
    blocks: int
    train_size: int | None
    epochs: int
    learning_rates: tuple[float, ...]
    batch_sizes: tuple[int, ...]
    momenta: tuple[float, ...]
    localization: float
    num_chains: int
    chain_steps: int
    chain_batch_size: int
    resamples: int = 1000
    seed: int = 1


SCALES = {
    "smoke": SweepScale(
        patch=16, widths=(8,), blocks=1, train_size=64, epochs=20, learning_rates=(0.05, 0.2),
        batch_sizes=(32,), momenta=(0.5, 0.9), localization=100.0, num_chains=2, chain_steps=40,
        chain_batch_size=32, resamples=20,
    ),
    "cpu": SweepScale(
        patch=4, widths=(16, 32), blocks=1, train_size=2000, epochs=60,
        learning_rates=(0.1, 0.2, 0.4), batch_sizes=(16, 32, 64), momenta=(0.5, 0.75, 0.9),
        localization=300.0, num_chains=2, chain_steps=800, chain_batch_size=64,
    ),
    "paper": SweepScale(
        patch=1, widths=(64, 128, 256, 512), blocks=2, train_size=None, epochs=100,
        learning_rates=(0.01, 0.05, 0.2), batch_sizes=(64, 256, 1024), momenta=(0.0, 0.5, 0.9),
        localization=1000.0, num_chains=4, chain_steps=4000, chain_batch_size=2048,
    ),
}  # fmt: skip


def measure(study: Study, pool: Pool, recipe: Recipe) -> Metrics:
    scale: SweepScale = study.scale
    variables = study.train_once(f"models/{recipe.name}", pool.start(recipe, scale.seed))
    key, scores = jax.random.key(scale.seed), pool.scores(variables)

    def llc(factor: int) -> Metrics:
        if not np.isfinite(scores["train_loss"]):
            return {"llc": None, "stderr": None, "status": sj.Status.NON_FINITE_LOSS.name}
        with warnings.catch_warnings(action="ignore"):  # the status is kept
            result = sj.estimate_llc(
                key,
                pool.losses,
                variables,
                pool.train_set,
                localization=factor * scale.localization,
                num_chains=scale.num_chains,
                num_steps=scale.chain_steps,
                batch_size=scale.chain_batch_size,
                control_variates=False,  # at zero loss, no batch has a gradient to subtract
                progress=False,
            )
        return brief(result)

    estimates = {name: llc(factor) for name, factor in GAMMAS.items()}
    norm = float(sj.baselines.parameter_norm(key, pool.losses, variables, pool.train_set))
    values = {name: estimate["llc"] for name, estimate in estimates.items()}
    return recipe._asdict() | scores | values | {"norm": norm, "estimates": estimates}


def effect(rows: Sequence[Metrics], factor: str, outcome: str) -> Metrics:
    """Of the pairs that differ in `factor` alone, in how many stronger regularisation raises it."""
    others, sign = [name for name in FACTORS if name != factor], FACTORS[factor][1]
    rises = [
        strong[outcome] > weak[outcome]
        for weak, strong in itertools.permutations(rows, 2)
        if all(weak[name] == strong[name] for name in others)
        and sign * (strong[factor] - weak[factor]) > 0
        and None not in (weak[outcome], strong[outcome])
    ]
    return {"pairs": len(rises), "rises": sum(rises), "falls": len(rises) - sum(rises)}


def analyse(rows: Sequence[Metrics], resamples: int) -> Metrics:
    pairs = [("llc", "llc_tenfold"), *itertools.product(GAMMAS, ("test_accuracy", "norm"))]
    pairs += [("llc", "train_loss"), ("norm", "test_accuracy")]
    return {
        "effects": {
            factor: {name: effect(rows, factor, name) for name in (*GAMMAS, "test_accuracy")}
            for factor in FACTORS
        },
        "correlations": {
            f"{x} with {y}": correlate(column(rows, x), column(rows, y), resamples)
            for x, y in pairs
        },
    }


def tables(results: Results) -> dict[str, Table]:
    labels = [label for label, _ in FACTORS.values()]
    llcs = [f"LLC, gamma {x * results['scale']['localization']:g}" for x in GAMMAS.values()]
    names = dict(zip(GAMMAS, llcs, strict=True))
    names |= {"test_accuracy": "test accuracy", "norm": "norm", "train_loss": "training loss"}
    effects = (
        [
            FACTORS[factor][0],
            *("{falls} of {pairs}".format(**counts[name]) for name in GAMMAS),
            "{rises} of {pairs}".format(**counts["test_accuracy"]),
        ]
        for factor, counts in results["effects"].items()
    )
    correlations = (
        [*(names[name] for name in pair.split(" with ")), show_interval(found["kendall"])]
        for pair, found in results["correlations"].items()
    )
    models = (
        [
            *(row[factor] for factor in FACTORS),
            f"{number(row['train_loss']):.2g}",
            f"{number(row['test_accuracy']):.1f}",
            *map(show, row["estimates"].values()),
        ]
        for row in results["models"]
    )
    changes = [*(f"{name} falls" for name in llcs), "Test accuracy rises"]
    return {
        "sweep-effects": Table(["Stronger through", *changes], effects),
        "sweep-correlations": Table(["Across models", "With", "Kendall's tau"], correlations),
        "sweep-models": Table([*labels, "Training loss", "Test accuracy", *llcs], models),
    }


def plot(results: Results, path: Path) -> None:
    rows, gamma = results["models"], results["scale"]["localization"]
    figure = Figure(figsize=(11, 5.6), layout="constrained")
    top, bottom = figure.subplots(2, 3)
    llc, llc_label = column(rows, "llc"), f"LLC at gamma {gamma:g}"
    for panel, (factor, (label, _)) in zip(top, FACTORS.items(), strict=True):
        others = [tuple(row[name] for name in FACTORS if name != factor) for row in rows]
        for fixed in dict.fromkeys(others):
            line = np.array([setting == fixed for setting in others])
            panel.plot(column(rows, factor)[line], llc[line], "o-", ms=3, color="C0", alpha=0.6)
        panel.set(xlabel=f"{label}, the other two fixed", ylabel=llc_label)
        panel.set_xticks(np.unique(column(rows, factor)))
    faulty = np.array([any(e["status"] != "OK" for e in r["estimates"].values()) for r in rows])
    against = {
        "test_accuracy": "Test accuracy (%)",
        "llc_tenfold": f"LLC at gamma {10 * gamma:g}",
        "norm": "Parameter norm",
    }
    for panel, (name, label) in zip(bottom, against.items(), strict=True):
        panel.plot(column(rows, name), llc, "o", ms=4)
        panel.plot(column(rows, name)[faulty], llc[faulty], "kx", label="not ok at a gamma")
        panel.set(xlabel=label, ylabel=llc_label)
    if np.any(llc > 0):
        for panel in figure.axes:
            panel.set_yscale("log")
        bottom[1].set_xscale("log")
    bottom[-1].legend(fontsize="small")
    figure.savefig(path, dpi=100)


REPORTS = [Report("llc-sweep", tables, plot)]


def main(argv: Sequence[str]) -> None:
    arguments = command_line("llc-sweep", __doc__, SCALES).parse_args(argv)
    scale: SweepScale = chosen_scale(arguments, SCALES)
    train, test = load_cifar10(arguments.data_dir)
    model = ResNet(len(CIFAR_CLASSES), scale.patch, scale.widths, scale.blocks)
    pool = Pool(model, scale.epochs, split(train, scale.train_size)[0], test)
    study = Study(REPORTS[0], arguments, scale, fingerprint((train, test)))
    grid = itertools.product(scale.learning_rates, scale.batch_sizes, scale.momenta)
    recipes = [Recipe(*settings) for settings in grid]
    if study.trial_steps is not None:
        study.try_steps("resnet", pool.start(recipes[0], scale.seed))
        return
    rows = [study.run_once(r.name, functools.partial(measure, study, pool, r)) for r in recipes]
    study.finish({"models": rows} | analyse(rows, scale.resamples))
