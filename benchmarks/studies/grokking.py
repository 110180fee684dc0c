"""Modular division: both measures, sharpness and norm, as a network goes from recall to rule."""

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax import linen as nn
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree
from matplotlib.figure import Figure

import simplicity_jax as sj
from benchmarks.common.correlation import column
from benchmarks.common.data import split, take
from benchmarks.common.files import StudyError
from benchmarks.common.models import Tokens, Transformer
from benchmarks.common.reports import Report, Results
from benchmarks.common.study import Metrics, Study, chosen_scale, command_line
from benchmarks.common.tables import Table
from benchmarks.common.training import (
    Scalar,
    State,
    Training,
    accuracy,
    descend,
    on_batches,
    train,
)

MEASURES = {
    "ed/ed": "ED",
    "normalized/ed": "Normalised ED",
    "llc/llc": "LLC",
    "sharpness": "Sharpness",
    "adaptive_sharpness": "Adaptive sharpness",
    "norm": "Parameter norm",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class GrokkingScale:
    prime: int
    train_share: float
    width: int
    depth: int
    heads: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    stages: int
    stage_steps: int  # between measurements
    localization: float
    chain_steps: int
    num_paths: int
    num_nodes: int = 64
    max_degree: int = 20
    num_chains: int = 2
    chain_batch_size: int = 128
    ascent_steps: int = 15
    probe_size: int = 1000  # training examples for sharpness
    seeds: tuple[int, ...] = (1, 2, 3)


SCALES = {
    "smoke": GrokkingScale(
        prime=7, train_share=0.5, width=8, depth=0, heads=1, batch_size=16, learning_rate=1e-2,
        weight_decay=1.0, stages=3, stage_steps=20, localization=1000.0, chain_steps=20,
        chain_batch_size=16, num_paths=4, ascent_steps=2, seeds=(1,),
    ),
    "cpu": GrokkingScale(
        prime=97, train_share=0.3, width=64, depth=1, heads=4, batch_size=512, learning_rate=3e-3,
        weight_decay=1.0, stages=30, stage_steps=100, localization=1e5, chain_steps=300,
        num_paths=100,
    ),
    "paper": GrokkingScale(
        prime=97, train_share=0.3, width=128, depth=2, heads=4, batch_size=512, learning_rate=1e-3,
        weight_decay=1.0, stages=100, stage_steps=500, localization=1e5, chain_steps=2000,
        num_paths=400, num_nodes=200, max_degree=40, num_chains=4, chain_batch_size=512,
        ascent_steps=30, probe_size=4096,
    ),
}  # fmt: skip


class Divisions(NamedTuple):
    operands: Int[np.ndarray, "example 2"]
    quotients: Int[np.ndarray, " example"]


def divisions(prime: int) -> Divisions:
    """Every a / b modulo `prime`, for b other than 0."""
    if prime < 3 or any(prime % factor == 0 for factor in range(2, int(prime**0.5) + 1)):
        raise StudyError(f"prime must be an odd prime, so that division is defined; got {prime}.")
    quotients, divisors = np.mgrid[:prime, 1:prime].reshape(2, -1).astype(np.int32)
    return Divisions(np.stack([quotients * divisors % prime, divisors], axis=1), quotients)


class Divider(nn.Module):
    scale: GrokkingScale

    def setup(self) -> None:
        self.embedding = nn.Embed(self.scale.prime, self.scale.width)
        self.encoder = Transformer(self.scale.depth, self.scale.heads, expansion=4)
        self.head = nn.Dense(self.scale.prime)

    def embed(self, operands: Int[Array, "batch 2"]) -> Tokens:
        return self.embedding(operands)

    def classify(self, embedded: Tokens) -> Float[Array, "batch class"]:
        return self.head(self.encoder(embedded))

    def __call__(self, operands: Int[Array, "batch 2"]) -> Float[Array, "batch class"]:
        return self.classify(self.embed(operands))


class Grokking:
    def __init__(self, scale: GrokkingScale) -> None:
        self.scale, self.model, data = scale, Divider(scale), divisions(scale.prime)
        size = round(scale.train_share * len(data.quotients))
        self.train_set, self.validation_set = split(data, size, None)
        # A constant rate, after a short warm-up: a decaying one would shape the curves itself.
        rate = optax.linear_schedule(0, scale.learning_rate, 10)
        self.optimizer = optax.adamw(rate, b2=0.98, weight_decay=scale.weight_decay)
        self.embed = functools.partial(self.model.apply, method="embed")
        self.classify: Any = functools.partial(self.model.apply, method="classify")
        self.logits: Any = jax.jit(self.model.apply)

    def losses(self, params: PyTree, batch: Divisions) -> Float[Array, " batch"]:
        logits = self.logits(params, batch.operands)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch.quotients)

    def probabilities(self, params: PyTree, embedded: Tokens) -> Float[Array, "batch class"]:
        return jax.nn.softmax(self.classify(params, embedded))

    @functools.partial(jax.jit, static_argnums=0)
    def initialize(self, seed: int) -> State:
        params = self.model.init(jax.random.key(seed), self.train_set.operands[:1])
        return State(params, self.optimizer.init(params))

    def stage(self, state: State, seed: int, first_step: int) -> Training:
        advance = on_batches(self.step, self.train_set, self.scale.batch_size, seed)
        return Training(state, lambda x, i: advance(x, first_step + i), self.scale.stage_steps)

    @functools.partial(jax.jit, static_argnums=0)
    def step(
        self, state: State, key: PRNGKeyArray, step: int, batch: Divisions
    ) -> tuple[State, Scalar]:
        loss, gradient = jax.value_and_grad(lambda w: self.losses(w, batch).mean())(state.params)
        return descend(self.optimizer, state, gradient), loss

    def tracker(self, seed: int) -> sj.Tracker:
        scale, probe = self.scale, take(self.train_set, slice(self.scale.probe_size))
        degree = functools.partial(
            sj.effective_degree,
            inputs=self.train_set.operands,
            embed_fn=self.embed,
            num_paths=scale.num_paths,
            num_nodes=scale.num_nodes,
            max_degree=scale.max_degree,
            progress=False,
        )
        llc = functools.partial(
            sj.estimate_llc,
            data=self.train_set,
            localization=scale.localization,
            num_chains=scale.num_chains,
            num_steps=scale.chain_steps,
            batch_size=scale.chain_batch_size,
            progress=False,
        )
        climb: Any = {"data": probe, "num_steps": scale.ascent_steps}
        return sj.Tracker(
            jax.random.key(seed),
            {
                "ed": lambda key, w: degree(key, self.probabilities, w),
                "normalized": lambda key, w: degree(key, self.classify, w, normalize=True),
                "llc": lambda key, w: llc(key, self.losses, w),
                "sharpness": lambda key, w: sj.baselines.sharpness(key, self.losses, w, **climb),
                "adaptive_sharpness": lambda key, w: sj.baselines.adaptive_sharpness(
                    key, self.losses, w, **climb
                ),
                "norm": lambda key, w: sj.baselines.parameter_norm(key, self.losses, w, probe),
            },
        )

    def scores(self, params: PyTree) -> Metrics:
        found = {}
        for name, data in (("train", self.train_set), ("validation", self.validation_set)):
            logits = np.asarray(self.logits(params, data.operands))
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, data.quotients)
            found[f"{name}_loss"] = float(losses.mean())
            found[f"{name}_accuracy"] = accuracy(logits, data.quotients)
        return found


def follow(study: Study, task: Grokking, seed: int) -> list[Metrics]:
    """One row per stage. Each stage's last state is kept, so a run resumes at any of them."""
    state, tracker, rows = task.initialize(seed), task.tracker(seed), []

    def trained(training: Training) -> State:
        return train(training, None)[0]

    def measure(step: int, params: PyTree) -> Metrics:
        with warnings.catch_warnings(action="ignore"):  # the status is kept
            return {"seed": seed, "step": step} | task.scores(params) | tracker.update(step, params)

    for stage in range(task.scale.stages):
        training = task.stage(state, seed, stage * task.scale.stage_steps)
        step = (stage + 1) * task.scale.stage_steps
        name = f"seed{seed}-step{step}"
        state = study.compute_once(f"states/{name}", functools.partial(trained, training), state)
        rows.append(study.run_once(name, functools.partial(measure, step, state.params)))
    return rows


def landmarks(rows: Sequence[Metrics]) -> Metrics:
    """When the network fits and generalises, and each measure's peak and median in each phase."""
    steps = column(rows, "step")

    def first(name: str, percent: float) -> float:
        return float(next(iter(steps[column(rows, name) >= percent]), np.nan))

    fitted = first("train_accuracy", 95)
    start, end = first("validation_accuracy", 10), first("validation_accuracy", 95)
    phases = {
        "before": (steps >= fitted) & ~(steps >= start),
        "during": (steps >= start) & ~(steps >= end),
        "after": steps >= end,
    }

    def course(values: Float[np.ndarray, " stage"]) -> Metrics:
        # Medians, because the training loss spikes now and then.
        with warnings.catch_warnings(action="ignore"):  # a phase may be empty
            medians = {name: float(np.nanmedian(values[on])) for name, on in phases.items()}
        return medians | {"peak_step": steps[np.argmax(np.nan_to_num(values, nan=-np.inf))]}

    courses = {name: course(column(rows, name)) for name in MEASURES}
    return {"fitted": fitted, "transition": [start, end], "courses": courses}


def tables(results: Results) -> dict[str, Table]:
    runs = results["runs"]

    def row(name: str) -> list[str]:
        courses = [run["courses"][name] for run in runs]
        means = [f"{column(courses, phase).mean():.3g}" for phase in ("before", "during", "after")]
        return [MEASURES[name], *means, "; ".join(f"{c['peak_step']:,.0f}" for c in courses)]

    header = ["Measure", "Before", "During", "After", "Step of the peak, by seed"]
    return {"grokking": Table(header, map(row, MEASURES))}


def trim(results: Results) -> Results:
    """Without the diagnostics behind each status."""

    def kept(name: str) -> bool:
        return "/" not in name or name in MEASURES or name.endswith(("/ok", "/status"))

    runs = [
        run | {"rows": [{k: v for k, v in row.items() if kept(k)} for row in run["rows"]]}
        for run in results["runs"]
    ]
    return results | {"runs": runs}


def plot(results: Results, path: Path) -> None:
    runs = results["runs"]
    figure = Figure(figsize=(11, 5), layout="constrained")
    titles = {"validation_accuracy": "Accuracy (%)", "validation_loss": "Loss"} | MEASURES
    panels = figure.subplots(2, 4, sharex=True).ravel()
    for panel, (name, title) in zip(panels, titles.items(), strict=True):
        for i, run in enumerate(runs):
            rows, color = run["rows"], f"C{i}"
            steps, values = column(rows, "step"), column(rows, name)
            panel.plot(steps, values, color=color, label=f"seed {run['seed']}")
            if name.startswith("validation"):
                on_train = column(rows, name.replace("validation", "train"))
                panel.plot(steps, on_train, ":", color=color)
            elif "/" in name:
                faulty = column(rows, name.split("/")[0] + "/ok") == 0
                panel.plot(steps[faulty], values[faulty], "x", color=color, ms=5)
            if None not in run["transition"]:
                panel.axvspan(*run["transition"], color=color, alpha=0.08, lw=0)
        panel.set_title(title)
        if "sharpness" in name:
            panel.set_yscale("log")
        elif name == "llc/llc":
            panel.set_ylim(bottom=0)  # in a spike of the loss it is far below zero, and not ok
    panels[0].legend(fontsize="small")
    figure.supxlabel(
        "Training step. Dotted: training set. Shaded: validation accuracy from 10% to 95%. "
        "Cross: not ok.",
        fontsize="medium",
    )
    figure.savefig(path, dpi=100)


REPORTS = [Report("grokking", tables, plot, trim)]


def main(argv: Sequence[str]) -> None:
    arguments = command_line("grokking", __doc__, SCALES).parse_args(argv)
    scale = chosen_scale(arguments, SCALES)
    task, study = Grokking(scale), Study(REPORTS[0], arguments, scale, "modular division")
    if study.trial_steps is not None:
        study.try_steps("grokking", task.stage(task.initialize(0), 0, 0))
        return
    curves = {seed: follow(study, task, seed) for seed in scale.seeds}
    runs = [{"seed": seed, "rows": rows} | landmarks(rows) for seed, rows in curves.items()]
    study.finish({"runs": runs})
