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
from benchmarks.common.correlation import column, correlate, show_interval
from benchmarks.common.data import CIFAR_CLASSES, fingerprint, load_cifar10, split, take
from benchmarks.common.images import random_pixels
from benchmarks.common.models import ResNet, ViT
from benchmarks.common.pool import Pool, Recipe
from benchmarks.common.reports import Report, Results
from benchmarks.common.study import Metrics, Study, chosen_scale, command_line
from benchmarks.common.tables import Table, brief, number

Measure = Callable[[PyTree], Any]
ED_ABLATIONS: dict[str, dict[str, Any]] = {
    "random pixels": {},
    "Legendre": {"basis": "legendre"},
    "fixed Chebyshev nodes": {"nodes": "chebyshev"},
    "uniform nodes": {"nodes": "uniform"},
    "PCA 2": {"pca": 2},
    "PCA 3": {"pca": 3},
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class PoolScale:
    vit: tuple[int, int, int, int, int]  # patch, width, depth, heads, expansion
    resnet: tuple[int, ...]  # patch, blocks, then the widths
    train_size: int | None
    epochs: int
    batch_sizes: tuple[int, ...]
    vit_rates: tuple[float, ...]
    vit_decays: tuple[float, ...]
    resnet_rates: tuple[float, ...]
    resnet_decays: tuple[float, ...]
    num_paths: int
    num_nodes: int
    max_degree: int
    localizations: tuple[float, ...]
    num_chains: int
    chain_steps: int
    chain_batch_size: int
    probe_size: int  # training examples for sharpness
    ascent_steps: int
    radii: tuple[float, ...] = (0.05, 0.5)
    adaptive_radii: tuple[float, ...] = (0.5, 2.0)
    ablations: int = len(ED_ABLATIONS)  # how many of them, in order
    resamples: int = 1000
    seed: int = 1


SCALES = {
    "smoke": PoolScale(
        vit=(16, 8, 0, 1, 1), resnet=(16, 0, 8), train_size=64, epochs=10, batch_sizes=(32,),
        vit_rates=(1e-3, 1e-2), vit_decays=(0.0, 1.0), resnet_rates=(0.01, 0.1),
        resnet_decays=(0.0, 0.05), num_paths=4, num_nodes=16, max_degree=5,
        localizations=(1000.0,), num_chains=2, chain_steps=40, chain_batch_size=32, probe_size=32,
        ascent_steps=2, radii=(0.05,), adaptive_radii=(0.5,), ablations=1, resamples=20,
    ),
    "cpu": PoolScale(
        vit=(8, 32, 2, 2, 2), resnet=(4, 1, 16, 32), train_size=2000, epochs=60,
        batch_sizes=(16, 32, 64), vit_rates=(1e-3, 3e-3, 1e-2), vit_decays=(0.0, 0.1, 0.5),
        resnet_rates=(0.02, 0.06, 0.2), resnet_decays=(0.0, 5e-4, 5e-3), num_paths=100,
        num_nodes=64, max_degree=20, localizations=(1000.0, 10000.0), num_chains=2,
        chain_steps=400, chain_batch_size=64, probe_size=500, ascent_steps=15,
    ),
    "paper": PoolScale(
        vit=(4, 192, 12, 3, 4), resnet=(1, 2, 64, 128, 256, 512), train_size=None, epochs=200,
        batch_sizes=(128, 256, 512), vit_rates=(1e-4, 3e-4, 1e-3), vit_decays=(0.0, 0.05, 0.5),
        resnet_rates=(0.01, 0.03, 0.1), resnet_decays=(0.0, 1e-4, 5e-4), num_paths=400,
        num_nodes=200, max_degree=40, localizations=(1000.0, 10000.0), num_chains=4,
        chain_steps=4000, chain_batch_size=512, probe_size=2048, ascent_steps=30,
    ),
}  # fmt: skip


def measures_for(pool: Pool, scale: PoolScale) -> dict[str, Measure]:
    """Every model gets the same key, so the same paths, batches and noise. None sees test data."""
    key, images = jax.random.key(scale.seed), pool.train_set.pixels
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
    for gamma in scale.localizations:
        measures[f"LLC, gamma {gamma:g}"] = functools.partial(
            sj.estimate_llc,
            key,
            pool.losses,
            data=pool.train_set,
            localization=gamma,
            num_chains=scale.num_chains,
            num_steps=scale.chain_steps,
            batch_size=scale.chain_batch_size,
            control_variates=False,  # near zero loss, a batch has little gradient to subtract
            progress=False,
        )
    probe = take(pool.train_set, slice(scale.probe_size))
    for name, climb, radii in (
        ("Sharpness", sj.baselines.sharpness, scale.radii),
        ("Adaptive sharpness", sj.baselines.adaptive_sharpness, scale.adaptive_radii),
    ):
        for radius in radii:
            measures[f"{name}, radius {radius:g}"] = functools.partial(
                climb, key, pool.losses, data=probe, radius=radius, num_steps=scale.ascent_steps
            )
    measures["Parameter norm"] = functools.partial(
        sj.baselines.parameter_norm, key, pool.losses, data=probe
    )
    noise = {"inputs": np.asarray(random_pixels(key, (2 * scale.num_paths, *images.shape[1:])))}
    for kind, name in itertools.product(kinds, list(ED_ABLATIONS)[: scale.ablations]):
        measures[f"{kind}, {name}"] = functools.partial(kinds[kind], **ED_ABLATIONS[name] or noise)
    return measures


def read(measure: Measure, variables: PyTree) -> Metrics:
    started = time.process_time()
    with warnings.catch_warnings(action="ignore"):  # the status is kept
        result = jax.block_until_ready(measure(variables))
    seconds = time.process_time() - started
    if isinstance(result, sj.LLCResult):
        value, status = result.llc, brief(result)["status"]
    elif isinstance(result, sj.EDResult):
        value, status = result.ed, "OK" if result.ok else "not ok"
    else:
        value, status = result, None
    return {"value": float(value), "status": status, "seconds": seconds}


def assess(
    study: Study, pool: Pool, measures: Mapping[str, Measure], name: str, recipe: Recipe
) -> Metrics:
    variables = study.train_once(f"models/{name}", pool.start(recipe, study.scale.seed))
    scores = pool.scores(variables)
    gap = scores["train_accuracy"] - scores["test_accuracy"]
    skipped = {"value": None, "status": "training diverged", "seconds": None}
    readings = {
        name: read(measure, variables) if np.isfinite(gap) else skipped
        for name, measure in measures.items()
    }
    return recipe._asdict() | scores | {"gap": gap, "measures": readings}


def analyse(rows: Sequence[Metrics], resamples: int) -> Metrics:
    readings = {name: [row["measures"][name] for row in rows] for name in rows[0]["measures"]}
    values = {name: column(found, "value") for name, found in readings.items()}
    llcs = [name for name in values if name.startswith("LLC")]
    return {
        "models": rows,
        "with_gap": {
            name: correlate(values[name], column(rows, "gap"), resamples)
            | {
                # The median leaves out the first model's compilation.
                "seconds": float(np.nanmedian(column(found, "seconds"))),
                "flagged": sum(reading["status"] not in (None, "OK") for reading in found),
            }
            for name, found in readings.items()
        },
        # A control: where some models do not fit, the gap mostly says how well each did.
        "train_loss_with_gap": correlate(
            column(rows, "train_loss"), column(rows, "gap"), resamples
        ),
        "ed_with_llc": {
            f"{ed} with {llc}": correlate(values[ed], values[llc], resamples)
            for ed, llc in itertools.product(("ED", "Normalised ED"), llcs)
        },
    }


def tables(results: Results) -> dict[str, Table]:
    pools = list(results["pools"].values())
    headings = [f"{pool}, {x}" for pool in results["pools"] for x in ("Pearson", "Kendall")]

    def intervals(found: Sequence[Metrics]) -> list[str]:
        return [show_interval(row[name]) for row in found for name in ("pearson", "kendall")]

    def with_gap(measure: str) -> list[str]:
        found = [pool["with_gap"][measure] for pool in pools]
        seconds = ", ".join(f"{number(row['seconds']):.2g}" for row in found)
        return [measure, *intervals(found), seconds, ", ".join(str(r["flagged"]) for r in found)]

    def overview(name: str, rows: Sequence[Metrics]) -> list[str]:
        settings = [
            ", ".join(f"{x:g}" for x in np.unique(column(rows, setting)))
            for setting in ("learning_rate", "batch_size", "weight_decay")
        ]
        gaps, fitted = column(rows, "gap"), np.sum(column(rows, "train_accuracy") >= 99)
        span = f"{np.nanmin(gaps):.0f} to {np.nanmax(gaps):.0f}"
        return [name, *settings, span, f"{fitted} of {len(rows)}"]

    control = intervals([pool["train_loss_with_gap"] for pool in pools])
    return {
        "gap-pools": Table(
            ["Pool", "Learning rate", "Batch", "Weight decay", "Gap, points", "Fit to 99%"],
            (overview(name, pool["models"]) for name, pool in results["pools"].items()),
        ),
        "gap-correlations": Table(
            ["With the gap", *headings, "Seconds", "Not ok"],
            [*map(with_gap, pools[0]["with_gap"]), ["Control: training loss", *control, "", ""]],
        ),
        "ed-with-llc": Table(
            ["Across models", *headings],
            (
                [pair, *intervals([pool["ed_with_llc"][pair] for pool in pools])]
                for pair in pools[0]["ed_with_llc"]
            ),
        ),
    }


def trim(results: Results) -> Results:
    """Each model keeps its values, in the order of `with_gap`, which sums up statuses and times."""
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
    for panel, (title, found) in zip(panels, pools.items(), strict=True):
        for i, statistic in enumerate(("pearson", "kendall")):
            value, low, high = column([found["with_gap"][name] for name in names], statistic).T
            heights = rows + 0.3 * i - 0.15
            panel.hlines(heights, low, high, color=f"C{i}", lw=1)
            panel.plot(value, heights, "o", ms=4, color=f"C{i}", label=statistic.title())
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
        pool = Pool(model, scale.epochs, split(train, scale.train_size)[0], test)
        grid = itertools.product(rates, scale.batch_sizes, decays)
        recipes = [Recipe(rate, batch, weight_decay=decay) for rate, batch, decay in grid]
        if study.trial_steps is not None:
            study.try_steps(family, pool.start(recipes[0], scale.seed))
            continue
        run = functools.partial(assess, study, pool, measures_for(pool, scale))
        named = {f"{family}-{recipe.name}": recipe for recipe in recipes}
        rows = [study.run_once(name, functools.partial(run, name, r)) for name, r in named.items()]
        pools[type(model).__name__] = analyse(rows, scale.resamples)
    if pools:
        study.finish({"pools": pools})
