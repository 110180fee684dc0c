"""Which measure of simplicity follows the generalisation gap, across a pool of trained models?"""

import copy
import dataclasses
import functools
import itertools
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree
from matplotlib.figure import Figure

import simplicity_jax as sj
from benchmarks.common import llcs, verdicts
from benchmarks.common.correlation import bootstrap, column, kendall, lead, partial, pearson
from benchmarks.common.data import CIFAR_CLASSES, fingerprint, load_cifar10, split, take
from benchmarks.common.images import random_pixels
from benchmarks.common.models import ResNet, ViT
from benchmarks.common.pool import FITTED, Member, Pool, Recipe
from benchmarks.common.reports import Report, Results
from benchmarks.common.study import Metrics, Study, chosen_scale, command_line
from benchmarks.common.tables import Table, number

Measure = Callable[[PyTree], Any]
ED_ABLATIONS: dict[str, dict[str, Any]] = {
    "random pixels": {},
    "Legendre": {"basis": "legendre"},
    "fixed Chebyshev nodes": {"nodes": "chebyshev"},
    "uniform nodes": {"nodes": "uniform"},
    "PCA 2": {"pca": 2},
    "PCA 3": {"pca": 3},
}


DEGREES, NORM = ("ED", "Normalised ED"), "Parameter norm"
STATISTICS = {"pearson": "Pearson", "kendall": "Kendall", "partial": "Partial"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class PoolScale:
    vit: tuple[int, int, int, int, int]  # patch, width, depth, heads, expansion
    resnet: tuple[int, ...]  # patch, blocks, then the widths
    train_size: int | None
    epochs: tuple[int, ...]  # tried in turn, until a model fits
    batch_sizes: tuple[int, ...]
    vit_rates: tuple[float, ...]
    vit_decays: tuple[float, ...]
    resnet_rates: tuple[float, ...]
    resnet_decays: tuple[float, ...]
    num_paths: int
    num_nodes: int
    max_degree: int
    probe_size: int  # training examples for sharpness
    ascent_steps: int
    chain_steps: int
    llc_seeds: int = 2  # the LLC costs the most, so it may take only the first few
    radii: tuple[float, ...] = (0.05, 0.5)
    adaptive_radii: tuple[float, ...] = (0.5, 2.0)
    ablations: int = len(ED_ABLATIONS)  # how many of them, in order
    resamples: int = 1000
    seeds: tuple[int, ...] = (2, 3)


SCALES = {
    "smoke": PoolScale(
        vit=(16, 8, 0, 1, 1), resnet=(16, 0, 8), train_size=64, epochs=(10,), batch_sizes=(32,),
        vit_rates=(1e-3, 1e-2), vit_decays=(0.0, 1.0), resnet_rates=(0.01, 0.1),
        resnet_decays=(0.0, 0.05), num_paths=4, num_nodes=16, max_degree=5, chain_steps=60,
        probe_size=32, ascent_steps=2, radii=(0.05,),
        adaptive_radii=(0.5,), ablations=1, resamples=20,
    ),
    "cpu": PoolScale(
        vit=(8, 32, 2, 2, 2), resnet=(8, 1, 24), train_size=1000, epochs=(60, 120, 240),
        batch_sizes=(16, 32, 64), vit_rates=(1e-3, 3e-3, 1e-2), vit_decays=(0.0, 0.1, 0.5),
        resnet_rates=(0.02, 0.06, 0.2), resnet_decays=(0.0, 5e-4, 5e-3), num_paths=100,
        num_nodes=64, max_degree=20, chain_steps=5000, probe_size=500,
        ascent_steps=15, llc_seeds=1,
    ),
    "paper": PoolScale(
        vit=(4, 192, 12, 3, 4), resnet=(1, 2, 64, 128, 256, 512), train_size=None,
        epochs=(200, 400), batch_sizes=(128, 256, 512), vit_rates=(1e-4, 3e-4, 1e-3),
        vit_decays=(0.0, 0.05, 0.5), resnet_rates=(0.01, 0.03, 0.1),
        resnet_decays=(0.0, 1e-4, 5e-4), num_paths=400, num_nodes=200, max_degree=40,
        chain_steps=20_000, probe_size=2048, ascent_steps=30,
    ),
}  # fmt: skip


def measures_for(pool: Pool, scale: PoolScale) -> dict[str, Measure]:
    """Every model gets the same key, so the same paths. None sees test data."""
    key, images = jax.random.key(1), pool.train_set.pixels
    degree = functools.partial(
        sj.effective_degree,
        key,
        num_paths=scale.num_paths,
        num_nodes=scale.num_nodes,
        max_degree=scale.max_degree,
        progress=False,
    )
    kinds = {
        "ED": functools.partial(degree, pool.probabilities, inputs=images),
        "Normalised ED": functools.partial(degree, pool.logits, inputs=images, normalize=True),
    }
    measures: dict[str, Measure] = dict(kinds)
    probe = take(pool.train_set, slice(scale.probe_size))
    for name, climb, radii in (
        ("Sharpness", sj.baselines.sharpness, scale.radii),
        ("Adaptive sharpness", sj.baselines.adaptive_sharpness, scale.adaptive_radii),
    ):
        for radius in radii:
            measures[f"{name}, radius {radius:g}"] = functools.partial(
                climb, key, pool.losses, data=probe, radius=radius, num_steps=scale.ascent_steps
            )
    measures[NORM] = functools.partial(sj.baselines.parameter_norm, key, pool.losses, data=probe)
    noise = {"inputs": np.asarray(random_pixels(key, (2 * scale.num_paths, *images.shape[1:])))}
    for kind, name in itertools.product(kinds, list(ED_ABLATIONS)[: scale.ablations]):
        measures[f"{kind}, {name}"] = functools.partial(kinds[kind], **ED_ABLATIONS[name] or noise)
    return measures


def read(measure: Measure, variables: PyTree) -> Metrics:
    started = time.process_time()
    with warnings.catch_warnings(action="ignore"):  # the status is kept
        result = jax.block_until_ready(measure(variables))
    spent = {"seconds": time.process_time() - started}
    if isinstance(result, sj.EDResult):
        return spent | {"value": float(result.ed if result.ok else np.nan)}
    return spent | {"value": float(result)}


def assess(measures: Mapping[str, Measure], member: Member) -> Metrics:
    skipped = {"value": None, "seconds": None}
    readings = {
        name: skipped if member.diverged else read(measure, member.variables)
        for name, measure in measures.items()
    }
    gap = number(member.record["train_accuracy"]) - number(member.record["test_accuracy"])
    return member.record | {"gap": gap, "measures": readings}


def analyse(rows: Sequence[Metrics], scale: PoolScale) -> Metrics:
    """Over the models that fit: the gap of any other mostly says how far it got."""

    def grid(found: Sequence[Metrics], name: str) -> np.ndarray:
        values = np.where(column(rows, "train_accuracy") >= FITTED, column(found, name), np.nan)
        return values.reshape(-1, len(scale.seeds))

    readings = {name: [row["measures"][name] for row in rows] for name in rows[0]["measures"]}
    values = {name: grid(found, "value") for name, found in readings.items()}
    gap, loss = grid(rows, "gap"), grid(rows, "train_loss")
    across = functools.partial(bootstrap, resamples=scale.resamples)

    def with_gap(x: np.ndarray) -> Metrics:
        given = [control for control in (loss, values[NORM]) if control is not x]
        plain = {"pearson": across(pearson, x, gap), "kendall": across(kendall, x, gap)}
        return plain | {"partial": across(partial, x, gap, *given)}

    def closeness(name: str) -> float:
        return float(np.nan_to_num(abs(bootstrap(kendall, values[name], gap, resamples=1).mean)))

    sharpest = max((name for name in values if "harpness" in name), key=closeness)
    return {
        "models": rows,
        "with_gap": {
            # The median leaves out the first model's compilation.
            name: with_gap(values[name]) | {"seconds": np.nanmedian(column(found, "seconds"))}
            for name, found in readings.items()
        }
        | {"Training loss": with_gap(loss) | {"seconds": 0}},
        "llc_given_norm": across(partial, values["LLC"], gap, values[NORM]),
        "gap_between_seeds": across(kendall, gap[:, 0], gap[:, -1]),
        "leads": {
            degree: {x: across(lead, values[degree], values[x], gap) for x in (sharpest, NORM)}
            for degree in DEGREES
        },
        "with_llc": {name: across(kendall, values[name], values["LLC"]) for name in DEGREES},
    }


def survey(study: Study, pool: Pool, recipes: Sequence[Recipe]) -> Metrics:
    scale: PoolScale = study.scale
    members = [pool.member(study, r, seed, scale.epochs) for r in recipes for seed in scale.seeds]
    measures = measures_for(pool, scale)
    rows = [study.run_once(m.name, functools.partial(assess, measures, m)) for m in members]
    chosen = [m for m in members if m.record["seed"] in scale.seeds[: scale.llc_seeds]]
    setting, estimates = pool.llcs(study, chosen)
    for row, member in zip(rows, members, strict=True):
        found = estimates.get(member.name, llcs.MISSING)
        row["measures"] = {"LLC": found | {"value": found["llc"]}} | row["measures"]
    return analyse(rows, scale) | {"setting": setting}


def tables(results: Results) -> dict[str, Table]:
    pools = results["pools"]

    def overview(name: str, pool: Metrics) -> list[str]:
        rows = pool["models"]
        settings = [
            ", ".join(f"{x:g}" for x in np.unique(column(rows, setting)))
            for setting in ("learning_rate", "batch_size", "weight_decay", "epochs")
        ]
        gaps, fitted = column(rows, "gap"), np.sum(column(rows, "train_accuracy") >= FITTED)
        span = f"{np.nanmin(gaps):.0f} to {np.nanmax(gaps):.0f}"
        agreement = verdicts.interval(pool["gap_between_seeds"])
        return [name, *settings, f"{fitted} of {len(rows)}", span, agreement]

    def with_gap(measure: str) -> list[str]:
        found = [pool["with_gap"][measure] for pool in pools.values()]
        seconds = ", ".join(f"{number(row['seconds']):.2g}" for row in found)
        return [measure, *(verdicts.interval(x[k]) for x in found for k in STATISTICS), seconds]

    described = ["Learning rate", "Batch", "Weight decay", "Epochs", f"Fit to {FITTED}%"]
    described += ["Gap, points", "Gap's tau between seeds"]
    headings = [f"{pool}, {x}" for pool in pools for x in STATISTICS.values()]
    leads = (
        [name, degree, rival, *verdicts.restored(found).cells(worthwhile=0.1, places=2)]
        for name, pool in pools.items()
        for degree, rivals in pool["leads"].items()
        for rival, found in rivals.items()
    )
    settings = (
        [
            name,
            *llcs.summary(pool["setting"]),
            *map(verdicts.interval, (pool["llc_given_norm"], *pool["with_llc"].values())),
        ]
        for name, pool in pools.items()
    )
    relations = ["With the gap, given the norm", *(f"Tau with {name}" for name in DEGREES)]
    variants = {f"{kind}, {name}" for kind in DEGREES for name in ED_ABLATIONS}  # only plotted
    measures = [name for name in next(iter(pools.values()))["with_gap"] if name not in variants]
    return {
        "gap-pools": Table(["Pool", *described], itertools.starmap(overview, pools.items())),
        "gap-leads": Table(["Pool", "Measure", "Against", *verdicts.HEADINGS], leads),
        "gap-correlations": Table(["With the gap", *headings, "Seconds"], map(with_gap, measures)),
        "gap-llc": Table(["Pool", *llcs.HEADINGS, *relations], settings),
    }


def trim(results: Results) -> Results:
    """Each model keeps its values, in the order of `with_gap`, which sums up the times."""
    pools = copy.deepcopy(results["pools"])
    for pool in pools.values():
        for row in pool["models"]:
            row["measures"] = [reading["value"] for reading in row["measures"].values()]
    return results | {"pools": pools}


def plot(results: Results, path: Path) -> None:
    pools = results["pools"]
    names = list(next(iter(pools.values()))["with_gap"])
    size = (3 + 3.5 * len(pools), 1.2 + 0.26 * len(names))
    figure, rows = Figure(figsize=size, layout="constrained"), np.arange(len(names))
    panels = figure.subplots(1, len(pools), sharey=True, squeeze=False)[0]
    labels = {"kendall": "Kendall's tau", "partial": "Given the training loss and the norm"}
    for panel, (title, found) in zip(panels, pools.items(), strict=True):
        for i, (statistic, label) in enumerate(labels.items()):
            value, low, high, _ = column([found["with_gap"][name] for name in names], statistic).T
            heights = rows + 0.3 * i - 0.15
            panel.hlines(heights, low, high, color=f"C{i}", lw=1)
            panel.plot(value, heights, "o", ms=4, color=f"C{i}", label=label)
        panel.axvline(0, color="0.6", lw=0.8)
        panel.set(title=title, xlim=(-1, 1), xlabel="Correlation with the gap, 95% interval")
    panels[0].set_yticks(rows, names)
    panels[0].set_ylim(len(names) - 0.5, -0.5)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower right", ncols=2)
    figure.savefig(path, dpi=100)


REPORTS = [Report("generalization", tables, plot, trim)]


def main(argv: Sequence[str]) -> None:
    parser = command_line("generalization", __doc__, SCALES)
    parser.add_argument("--models", nargs="+", choices=("resnet", "vit"), help="run only these")
    arguments = parser.parse_args(argv)
    scale: PoolScale = chosen_scale(arguments, SCALES)
    train, test = load_cifar10(arguments.data_dir)
    study = Study(REPORTS[0], arguments, scale, fingerprint((train, test)))
    (patch, blocks, *widths), classes = scale.resnet, len(CIFAR_CLASSES)
    families = {
        "resnet": (ResNet(classes, patch, widths, blocks), scale.resnet_rates, scale.resnet_decays),
        "vit": (ViT(classes, *scale.vit), scale.vit_rates, scale.vit_decays),
    }
    pools = {}
    for family in arguments.models or families:
        model, rates, decays = families[family]
        pool = Pool(model, split(train, scale.train_size)[0], test)
        grid = itertools.product(rates, scale.batch_sizes, decays)
        recipes = [Recipe(rate, batch, weight_decay=decay) for rate, batch, decay in grid]
        if study.trial_steps is not None:
            study.try_steps(family, pool.start(recipes[0], 0, scale.epochs[0]))
        else:
            pools[type(model).__name__] = survey(study, pool, recipes)
    if pools:
        study.finish({"pools": pools})
