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
from benchmarks.common import llcs, verdicts
from benchmarks.common.correlation import bootstrap, column, kendall, partial
from benchmarks.common.data import CIFAR_CLASSES, fingerprint, load_cifar10, split, take
from benchmarks.common.models import ResNet
from benchmarks.common.pool import Member, Pool, Recipe
from benchmarks.common.reports import Report, Results
from benchmarks.common.study import Metrics, Study, chosen_scale, command_line
from benchmarks.common.tables import Table

# Each factor's label, and the sign of a change that strengthens SGD's implicit regularisation.
FACTORS = {
    "learning_rate": ("Learning rate", 1),
    "batch_size": ("Batch size", -1),
    "momentum": ("Momentum", 1),
}
NAMES = {
    "llc": "LLC",
    "quadratic": "Quadratic value",
    "norm": "Parameter norm",
    "train_loss": "Training loss",
    "test_accuracy": "Test accuracy",
}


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
    chain_steps: int
    quadratic_size: int = 500  # examples in the Hessian
    quadratic_probes: int = 4
    lanczos_steps: int = 16
    resamples: int = 1000
    seeds: tuple[int, ...] = (1,)


SCALES = {
    "smoke": SweepScale(
        patch=16, widths=(8,), blocks=1, train_size=64, epochs=20, learning_rates=(0.05, 0.2),
        batch_sizes=(32,), momenta=(0.5, 0.9), chain_steps=60,
        quadratic_probes=2, lanczos_steps=4, resamples=20,
    ),
    "cpu": SweepScale(
        patch=8, widths=(24,), blocks=1, train_size=1000, epochs=60,
        learning_rates=(0.1, 0.2, 0.4), batch_sizes=(16, 32, 64), momenta=(0.5, 0.75, 0.9),
        chain_steps=5000,
    ),
    "paper": SweepScale(
        patch=1, widths=(64, 128, 256, 512), blocks=2, train_size=None, epochs=100,
        learning_rates=(0.01, 0.05, 0.2), batch_sizes=(64, 256, 1024), momenta=(0.0, 0.5, 0.9),
        chain_steps=20_000, lanczos_steps=48,
    ),
}  # fmt: skip


def beside_llc(scale: SweepScale, pool: Pool, setting: Metrics, member: Member) -> Metrics:
    if member.diverged:
        return dict.fromkeys(NAMES) | member.record
    sample = take(pool.train_set, slice(scale.quadratic_size))
    problem = jax.random.key(1), pool.losses, member.variables, sample
    with warnings.catch_warnings(action="ignore"):  # one that is not ok is left out
        quadratic = sj.quadratic_llc(
            *problem,
            num_probes=scale.quadratic_probes,
            num_steps=scale.lanczos_steps,
            localization=sj.relative(setting["localization"]),
            nbeta=setting["nbeta"],
        )
    beside = {"quadratic": float(quadratic.llc) if quadratic.ok else None}
    return member.record | beside | {"norm": float(sj.baselines.parameter_norm(*problem))}


def lines(rows: Sequence[Metrics], factor: str) -> list[list[Metrics]]:
    """The models that differ in `factor` alone, from the weakest regularisation up."""
    found: dict[tuple[float, ...], list[Metrics]] = {}
    for row in sorted(rows, key=lambda row: FACTORS[factor][1] * row[factor]):
        fixed = tuple(row[name] for name in ("seed", *FACTORS) if name != factor)
        found.setdefault(fixed, []).append(row)
    return list(found.values())


def effects(rows: Sequence[Metrics], factor: str) -> dict[str, verdicts.Difference]:
    """From the weakest setting to the strongest: the LLC's fall in percent, and accuracy's rise."""
    values, accuracies = (
        np.array([column(line, name) for line in lines(rows, factor)])
        for name in ("llc", "test_accuracy")
    )
    falls = 100 * (1 - values[:, -1] / values[:, 0])
    return {
        "llc": verdicts.paired(falls[np.isfinite(falls)]),
        "test_accuracy": verdicts.paired(accuracies[:, -1] - accuracies[:, 0]),
    }


def correlations(rows: Sequence[Metrics], scale: SweepScale) -> Metrics:
    grids = {name: column(rows, name).reshape(-1, len(scale.seeds)) for name in NAMES}
    across = functools.partial(bootstrap, resamples=scale.resamples)
    found = {
        f"{NAMES[x]} with {NAMES[y].lower()}": across(kendall, grids[x], grids[y])
        for x, y in itertools.combinations(NAMES, 2)
        if x == "llc" or y == "test_accuracy"
    }
    controlled = [grids[name] for name in ("llc", "test_accuracy", "norm", "train_loss")]
    return found | {
        "LLC with test accuracy, given norm": across(partial, *controlled[:3]),
        "LLC with test accuracy, given norm and loss": across(partial, *controlled),
    }


def tables(results: Results) -> dict[str, Table]:
    rows, labels = results["models"], [label for label, _ in FACTORS.values()]
    claims = {"llc": ("LLC falls, %", 10), "test_accuracy": ("Test accuracy rises, points", 1)}
    changes = (
        [claim, label, *effects(rows, factor)[name].cells(worthwhile, places=1)]
        for name, (claim, worthwhile) in claims.items()
        for factor, label in zip(FACTORS, labels, strict=True)
    )
    pairs = ([pair, verdicts.interval(found)] for pair, found in results["correlations"].items())
    return {
        "sweep-settings": Table(llcs.HEADINGS, [llcs.summary(results["setting"])]),
        "sweep-effects": Table(["Claim", "Stronger through", *verdicts.HEADINGS], changes),
        "sweep-correlations": Table(["Across models", "Rank correlation"], pairs),
    }


def plot(results: Results, path: Path) -> None:
    rows, figure = results["models"], Figure(figsize=(11, 5.6), layout="constrained")
    top, bottom = figure.subplots(2, 3, sharey=True)
    for panel, (factor, (label, _)) in zip(top, FACTORS.items(), strict=True):
        for line in lines(rows, factor):
            panel.plot(column(line, factor), column(line, "llc"), "o-", ms=3, c="C0", alpha=0.6)
        panel.set(xlabel=f"{label}, the other two fixed", xticks=np.unique(column(rows, factor)))
    faulty = [row for row in rows if row["status"] != "OK"]
    for panel, name in zip(bottom, ("test_accuracy", "quadratic", "norm"), strict=True):
        for regime in sj.Regime:
            if chosen := [row for row in rows if row["regime"] == regime.name]:
                panel.plot(column(chosen, name), column(chosen, "llc"), "o", label=regime.name)
        panel.plot(column(faulty, name), column(faulty, "estimate"), "kx", label="not ok")
        panel.set_xlabel(NAMES[name])
    figure.supylabel("LLC at the calibrated setting", fontsize="medium")
    bottom[-1].legend(fontsize="small")
    figure.savefig(path, dpi=100)


REPORTS = [Report("llc-sweep", tables, plot)]


def main(argv: Sequence[str]) -> None:
    arguments = command_line("llc-sweep", __doc__, SCALES).parse_args(argv)
    scale: SweepScale = chosen_scale(arguments, SCALES)
    train, test = load_cifar10(arguments.data_dir)
    model = ResNet(len(CIFAR_CLASSES), scale.patch, scale.widths, scale.blocks)
    pool = Pool(model, split(train, scale.train_size)[0], test)
    study = Study(REPORTS[0], arguments, scale, fingerprint((train, test)))
    grid = itertools.product(scale.learning_rates, scale.batch_sizes, scale.momenta)
    recipes = [Recipe(*settings) for settings in grid]
    if study.trial_steps is not None:
        study.try_steps("resnet", pool.start(recipes[0], 0, scale.epochs))
        return
    members = [pool.member(study, r, seed, [scale.epochs]) for r in recipes for seed in scale.seeds]
    setting, estimates = pool.llcs(study, members)
    run = functools.partial(beside_llc, scale, pool, setting)
    rows = [
        study.run_once(member.name, functools.partial(run, member))
        | estimates.get(member.name, llcs.MISSING)
        for member in members
    ]
    study.finish({"models": rows, "setting": setting, "correlations": correlations(rows, scale)})
