"""The LLC of ResNets trained by SGD, over a crossed grid of learning rate, batch and momentum."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree
from matplotlib.figure import Figure

import simplicity_jax as sj
from benchmarks.common.correlation import column, correlate, show_interval
from benchmarks.common.data import CIFAR_CLASSES, fingerprint, load_cifar10, split, take
from benchmarks.common.files import StudyError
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
NAMES = {
    "llc": "calibrated LLC",
    "llc_plain": "LLC at a plain gamma",
    "quadratic": "quadratic value",
    "norm": "parameter norm",
    "test_accuracy": "test accuracy",
    "train_loss": "training loss",
}
OUTCOMES = {"llc": "falls", "llc_plain": "falls", "quadratic": "falls", "test_accuracy": "rises"}
QUADRATIC_EXAMPLES, QUADRATIC_PROBES, QUADRATIC_STEPS = 500, 4, 16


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
    localization: float  # the plain gamma, for contrast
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


def sampling(scale: SweepScale) -> dict[str, Any]:
    return {
        "num_chains": scale.num_chains,
        "num_steps": scale.chain_steps,
        "batch_size": scale.chain_batch_size,
        "control_variates": False,  # at zero loss, no batch has a gradient to subtract
        "progress": False,
    }


def calibrate(scale: SweepScale, pool: Pool, models: Iterable[PyTree]) -> Metrics:
    """One relative gamma for all the models that trained."""
    sound = [model for model in models if np.isfinite(pool.scores(model)["train_loss"])]
    if not sound:
        raise StudyError("Every model diverged in training. Lower learning_rates.")
    key, options = jax.random.key(scale.seed), sampling(scale)
    with warnings.catch_warnings(action="ignore"):  # the range is kept
        found = sj.calibrate(
            key, pool.losses, sound[0], pool.train_set, others=sound[1:], **options
        )
    return {"gamma": found.gamma, "local_range": found.local_range, "nbeta": found.nbeta}


def measure(scale: SweepScale, pool: Pool, calibration: Metrics, variables: PyTree) -> Metrics:
    scores = pool.scores(variables)
    if not np.isfinite(scores["train_loss"]):
        failed = {"llc": None, "status": sj.Status.NON_FINITE_LOSS.name, "regime": ""}
        estimates = dict.fromkeys(("llc", "llc_plain"), failed)
        return dict.fromkeys(NAMES) | scores | {"estimates": estimates}
    problem = jax.random.key(scale.seed + 1), pool.losses, variables
    relative = sj.relative(calibration["gamma"])

    def llc(localization: Any) -> Metrics:
        options = sampling(scale) | {"localization": localization}
        result = sj.estimate_llc(*problem, pool.train_set, **options)
        return brief(result) | {"regime": sj.Regime(np.asarray(result.regime).item()).name}

    with warnings.catch_warnings(action="ignore"):  # the status and the regime are kept
        estimates = {"llc": llc(relative), "llc_plain": llc(scale.localization)}
        quadratic = sj.quadratic_llc(
            *problem,
            take(pool.train_set, slice(QUADRATIC_EXAMPLES)),
            localization=relative,
            nbeta=calibration["nbeta"],
            num_probes=QUADRATIC_PROBES,
            num_steps=QUADRATIC_STEPS,
        )
    values: Metrics = {name: estimate["llc"] for name, estimate in estimates.items()}
    values |= {"quadratic": float(quadratic.llc), "quadratic_ok": bool(quadratic.ok)}
    values["norm"] = float(sj.baselines.parameter_norm(*problem, pool.train_set))
    return scores | values | {"estimates": estimates}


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
    pairs = [("llc", name) for name in NAMES if name != "llc"]
    pairs += [("llc_plain", "norm"), ("llc_plain", "test_accuracy"), ("norm", "test_accuracy")]
    return {
        "effects": {
            factor: {name: effect(rows, factor, name) for name in OUTCOMES} for factor in FACTORS
        },
        "correlations": {
            f"{x} with {y}": correlate(column(rows, x), column(rows, y), resamples)
            for x, y in pairs
        },
    }


def heading(name: str) -> str:
    return NAMES[name][0].upper() + NAMES[name][1:]


def tables(results: Results) -> dict[str, Table]:
    labels = [label for label, _ in FACTORS.values()]
    effects = (
        [
            FACTORS[factor][0],
            *(f"{counts[name][way]} of {counts[name]['pairs']}" for name, way in OUTCOMES.items()),
        ]
        for factor, counts in results["effects"].items()
    )
    correlations = (
        [*(NAMES[name] for name in pair.split(" with ")), show_interval(found["kendall"])]
        for pair, found in results["correlations"].items()
    )
    models = (
        [
            *(row[factor] for factor in FACTORS),
            f"{number(row['train_loss']):.2g}",
            f"{number(row['test_accuracy']):.1f}",
            *(f"{show(run)} {run['regime']}" for run in row["estimates"].values()),
            f"{number(row['quadratic']):.3g}" + ("" if row.get("quadratic_ok") else " (not ok)"),
        ]
        for row in results["models"]
    )
    changes = [f"{heading(name)} {way}" for name, way in OUTCOMES.items()]
    columns = map(heading, ("train_loss", "test_accuracy", "llc", "llc_plain", "quadratic"))
    return {
        "sweep-effects": Table(["Stronger through", *changes], effects),
        "sweep-correlations": Table(["Across models", "With", "Kendall's tau"], correlations),
        "sweep-models": Table([*labels, *columns], models),
    }


def plot(results: Results, path: Path) -> None:
    rows, figure = results["models"], Figure(figsize=(11, 5.6), layout="constrained")
    top, bottom = figure.subplots(2, 3, sharey=True)
    llc, runs = column(rows, "llc"), [row["estimates"]["llc"] for row in rows]
    for panel, (factor, (label, _)) in zip(top, FACTORS.items(), strict=True):
        others = [tuple(row[name] for name in FACTORS if name != factor) for row in rows]
        for fixed in dict.fromkeys(others):
            line = np.array([setting == fixed for setting in others])
            panel.plot(column(rows, factor)[line], llc[line], "o-", ms=3, color="C0", alpha=0.6)
        panel.set(xlabel=f"{label}, the other two fixed", xticks=np.unique(column(rows, factor)))
    faulty = np.array([(run["status"], run["regime"]) != ("OK", "LOCAL") for run in runs])
    for panel, name in zip(bottom, ("test_accuracy", "quadratic", "norm"), strict=True):
        panel.plot(column(rows, name), llc, "o", ms=4)
        panel.plot(column(rows, name)[faulty], llc[faulty], "kx", label="not ok, or not LOCAL")
        panel.set_xlabel(heading(name))
    bottom[-1].legend(fontsize="small")
    figure.supylabel(f"LLC at relative({results['calibration']['gamma']:g})", fontsize="medium")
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
    models = {r: study.train_once(f"models/{r.name}", pool.start(r, scale.seed)) for r in recipes}
    found = study.run_once("calibration", lambda: calibrate(scale, pool, models.values()))
    run = functools.partial(measure, scale, pool, found)
    rows = [
        r._asdict() | study.run_once(f"calibrated-{r.name}", functools.partial(run, model))
        for r, model in models.items()
    ]
    study.finish({"calibration": found, "models": rows} | analyse(rows, scale.resamples))
