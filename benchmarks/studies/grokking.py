"""Modular division: both measures, sharpness and norm, as a network goes from recall to rule."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree
from matplotlib.figure import Figure

import simplicity_jax as sj
from benchmarks.common import llcs, verdicts
from benchmarks.common.correlation import column
from benchmarks.common.data import split, take
from benchmarks.common.division import Divider, Divisions, divisions, pairs
from benchmarks.common.files import StudyError
from benchmarks.common.models import Tokens
from benchmarks.common.reports import Report, Results
from benchmarks.common.study import Metrics, Study, chosen_scale, command_line
from benchmarks.common.tables import Table, number
from benchmarks.common.training import Scalar, State, Training, accuracy, descend

DEGREES = {
    f"{kind}, {outputs}": (kind != "ED", outputs)
    for kind, outputs in itertools.product(("ED", "Normalised ED"), ("probabilities", "logits"))
}
OTHERS = ("Sharpness", "Adaptive sharpness", "Parameter norm")
MEASURES = (*DEGREES, "Changes of class on a path", "Top probability on a path", *OTHERS)
PHASES = ("before", "during", "after")


@dataclasses.dataclass(frozen=True, kw_only=True)
class GrokkingScale:
    prime: int = 97
    train_share: float = 0.3
    width: int
    depth: int
    heads: int = 4
    dropout: float = 0.0
    batch_size: int = 512
    learning_rate: float
    weight_decay: float
    stages: int
    stage_steps: int
    sparse_stages: int = 12  # measured over the whole run
    dense_stages: int = 14  # and around the transition
    llc_stages: int = 2  # of those, in each phase
    chain_steps: int = 2500
    num_paths: int = 100
    num_nodes: int = 200
    max_degree: int = 40
    pca: int = 3
    ascent_steps: int = 15
    probe_size: int = 1000  # training examples for sharpness
    seeds: tuple[int, ...] = (4, 5, 6)


SCALES = {
    "smoke": GrokkingScale(
        prime=7, train_share=0.5, width=8, depth=0, heads=1, batch_size=16, learning_rate=1e-2,
        weight_decay=1.0, stages=3, stage_steps=20, sparse_stages=3, dense_stages=2,
        chain_steps=60, num_paths=4, num_nodes=32, max_degree=10, ascent_steps=2, seeds=(1,),
    ),
    "cpu": GrokkingScale(
        width=64, depth=1, learning_rate=3e-3, weight_decay=0.1, stages=100, stage_steps=250,
    ),
    "paper": GrokkingScale(
        width=128, depth=2, dropout=0.1, learning_rate=1e-3, weight_decay=0.0, stages=100,
        stage_steps=1000,
    ),
}  # fmt: skip


class Grokking:
    def __init__(self, scale: GrokkingScale) -> None:
        self.scale, data = scale, divisions(scale.prime)
        self.model = Divider(scale.prime, scale.width, scale.depth, scale.heads, scale.dropout)
        size = round(scale.train_share * len(data.quotients))
        if scale.batch_size > size:
            raise StudyError(f"batch_size exceeds the {size} training examples. Lower it.")
        self.train_set, self.validation_set = split(data, size, None)
        self.ends = pairs(self.train_set.operands, scale.num_paths)
        self.embed: Any = functools.partial(self.model.apply, method="embed")
        self.classify: Any = functools.partial(self.model.apply, method="classify")
        self.logits: Any = jax.jit(self.model.apply)
        # A constant rate, after a short warm-up: a decaying one would shape the curves itself.
        rate = optax.linear_schedule(0, scale.learning_rate, 10)
        self.optimizer = optax.adamw(rate, b2=0.98, weight_decay=scale.weight_decay)

    def losses(self, params: PyTree, batch: Divisions, **keys: Any) -> Float[Array, " batch"]:
        logits = self.logits(params, batch.operands, rngs=keys)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch.quotients)

    def probabilities(self, params: PyTree, embedded: Tokens) -> Float[Array, "batch class"]:
        return jax.nn.softmax(self.classify(params, embedded))

    @functools.partial(jax.jit, static_argnums=0)
    def initialize(self, seed: int) -> State:
        params = self.model.init(jax.random.key(seed), self.train_set.operands[:1])
        return State(params, self.optimizer.init(params))

    @functools.partial(jax.jit, static_argnums=0)
    def stage(self, seed: int, state: State, index: int) -> tuple[State, Scalar]:
        """Its steps are one program, since each is too short for a visit to the host."""

        def step(state: State, drawn: tuple[Array, PRNGKeyArray]) -> tuple[State, Scalar]:
            rows, key = drawn
            batch = jax.tree.map(lambda x: jnp.asarray(x)[rows], self.train_set)
            both = jax.value_and_grad(lambda w: self.losses(w, batch, dropout=key).mean())
            loss, gradient = both(state.params)
            return descend(self.optimizer, state, gradient), loss

        shuffling, dropping = jax.random.split(jax.random.fold_in(jax.random.key(seed), index))
        steps, size, count = self.scale.stage_steps, self.scale.batch_size, len(self.train_set[1])
        epochs = jnp.tile(jnp.arange(count), (-(-steps * size // count), 1))
        order = jax.random.permutation(shuffling, epochs, axis=1, independent=True).ravel()
        drawn = order[: steps * size].reshape(steps, size), jax.random.split(dropping, steps)
        state, losses = jax.lax.scan(step, state, drawn)
        return state, losses[-1]

    def scores(self, params: PyTree) -> Metrics:
        found = {}
        for name, data in (("train", self.train_set), ("validation", self.validation_set)):
            logits = np.asarray(self.logits(params, data.operands))
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, data.quotients)
            found[f"{name}_loss"] = float(losses.mean())
            found[f"{name}_accuracy"] = accuracy(logits, data.quotients)
        return found

    def degree(self, params: PyTree, normalize: bool, outputs: str) -> Scalar:
        return sj.effective_degree(
            jax.random.key(1),
            self.classify if outputs == "logits" else self.probabilities,
            params,
            self.ends[0],
            endpoints=self.ends[1],
            embed_fn=self.embed,
            normalize=normalize,
            num_paths=self.scale.num_paths,
            num_nodes=self.scale.num_nodes,
            max_degree=self.scale.max_degree,
            pca=self.scale.pca,
            progress=False,
        ).ed

    @functools.partial(jax.jit, static_argnums=0)
    def along_paths(self, params: PyTree) -> tuple[Scalar, Scalar]:
        """How often the predicted class changes, and its mean probability."""
        ends = (self.embed(params, end) for end in self.ends)
        points = jnp.linspace(*ends, self.scale.num_nodes)  # type: ignore[call-overload]
        found = jax.vmap(self.probabilities, (None, 0))(params, points)
        return (jnp.diff(found.argmax(-1), axis=0) != 0).sum(0).mean(), found.max(-1).mean()

    def measure(self, params: PyTree) -> Metrics:
        probe, steps = take(self.train_set, slice(self.scale.probe_size)), self.scale.ascent_steps
        problem = jax.random.key(1), self.losses, params, probe
        with warnings.catch_warnings(action="ignore"):  # a sharp switch has a long spectrum
            values = [
                *(self.degree(params, *variant) for variant in DEGREES.values()),
                *self.along_paths(params),
                sj.baselines.sharpness(*problem, num_steps=steps),
                sj.baselines.adaptive_sharpness(*problem, num_steps=steps),
                sj.baselines.parameter_norm(*problem),
            ]
        return dict(zip(MEASURES, map(float, values), strict=True))


def follow(study: Study, task: Grokking, seed: int) -> tuple[Metrics, dict[int, PyTree]]:
    """A run's record, and the weights that were measured. It resumes at any stage."""

    def trained(state: State, index: int) -> State:
        return task.stage(seed, state, index)[0]  # type: ignore[no-any-return]

    state, curve, weights = task.initialize(seed), [], {}
    for index in range(task.scale.stages):
        step = (index + 1) * task.scale.stage_steps
        name, compute = f"seed{seed}-step{step}", functools.partial(trained, state, index)
        state = study.compute_once(f"states/{name}", compute, state)
        curve.append({"step": step} | study.store.once(f"scores/{name}", task.scores, state.params))
        weights[step] = state.params
    weights = {step: weights[step] for step in measured_steps(curve, task.scale)}
    rows = [
        {"step": step}
        | study.run_once(f"seed{seed}-step{step}", functools.partial(task.measure, params))
        for step, params in weights.items()
    ]
    return {"seed": seed, "curve": curve, "rows": rows}, weights


def landmarks(curve: Sequence[Metrics]) -> Float[np.ndarray, " 3"]:
    """The steps at which it fits, and at which validation accuracy passes 10% and 95%; or NaN."""
    steps = column(curve, "step")
    marks = ("train_accuracy", 95), ("validation_accuracy", 10), ("validation_accuracy", 95)
    return np.array([next(iter(steps[column(curve, name) >= x]), np.nan) for name, x in marks])


def measured_steps(curve: Sequence[Metrics], scale: GrokkingScale) -> list[int]:
    """The dense ones reach beyond the transition by half its length, on either side."""
    steps, (_, start, end) = column(curve, "step"), landmarks(curve)
    dense = np.linspace(start - (end - start) / 2, end + (end - start) / 2, scale.dense_stages)
    wanted = [*np.linspace(steps[0], steps[-1], scale.sparse_stages), *dense[np.isfinite(dense)]]
    return sorted({int(steps[np.abs(steps - step).argmin()]) for step in wanted})


def phases(run: Metrics) -> list[Bool[np.ndarray, " row"]]:
    """Which of its rows lie in each of `PHASES`."""
    steps, (fitted, start, end) = column(run["rows"], "step"), landmarks(run["curve"])
    return [(steps >= fitted) & ~(steps >= start), (steps >= start) & ~(steps > end), steps > end]


def medians(run: Metrics, measure: str) -> list[float]:
    """In each of `PHASES`. Medians, because the training loss spikes now and then."""
    values = np.array([row.get(measure) for row in run["rows"]], float)
    with warnings.catch_warnings(action="ignore"):  # a phase may be empty
        return [float(np.nanmedian(values[on])) for on in phases(run)]


def observe(study: Study, task: Grokking) -> Metrics:
    """The LLC costs the most, so it takes only a few rows, from the inside of each phase."""
    runs, models, rows = [], {}, {}
    shares = (np.arange(task.scale.llc_stages) + 0.5) / task.scale.llc_stages
    for seed in task.scale.seeds:
        run, weights = follow(study, task, seed)
        runs.append(run)
        inside = [x for x in map(np.flatnonzero, phases(run)) if len(x)] or [np.array([-1])]
        for index in np.unique([x[(shares * len(x)).astype(int)] for x in inside]):
            row = run["rows"][index]
            name = f"seed{seed}-step{row['step']}"
            rows[name], models[name] = row, weights[row["step"]]
    setting, found = llcs.estimate_all(study, "divider", task.losses, models, task.train_set)
    for name, row in rows.items():
        row |= found[name] | {"LLC": found[name]["llc"]}
    return {"setting": setting, "runs": runs}


def peak(runs: Sequence[Metrics], measure: str) -> list[str]:
    """A peak is a rise into the transition and a fall after it, each in percent of its height."""
    before, during, after = np.array([medians(run, measure) for run in runs]).T
    shares = (100 * (1 - side / during) for side in (before, after))
    changes = [verdicts.paired(x[np.isfinite(x)]) for x in shares]  # a phase may have none ok
    both = {change.verdict(worthwhile=5) for change in changes}
    return [
        *(f"{np.nanmean(phase):.3g}" for phase in (before, during, after)),
        *(verdicts.interval(change, places=0) for change in changes),
        f"{max(change.detectable for change in changes):.0f}",
        next(word for word in ("did not hold", "undecided", "held") if word in both),
    ]


def tables(results: Results) -> dict[str, Table]:
    runs = results["runs"]
    marks = np.array([landmarks(run["curve"]) for run in runs]).T
    overview = ["; ".join(f"{number(step):,.0f}" for step in steps) for steps in marks]
    header = ["Measure", *map(str.title, PHASES), "Rise, %", "Fall, %", "Least detectable", "Peak"]
    return {
        "grokking": Table(
            ["Fits, by seed", "10%", "95%", *llcs.HEADINGS],
            [overview + llcs.summary(results["setting"])],
        ),
        "grokking-peaks": Table(header, [[x, *peak(runs, x)] for x in (*MEASURES, "LLC")]),
    }


def plot(results: Results, path: Path) -> None:
    shown = ["Accuracy (%)", *DEGREES, "LLC", *OTHERS]
    figure = Figure(figsize=(12, 5.4), layout="constrained")
    panels = dict(zip(shown, figure.subplots(3, 3, sharex=True).ravel(), strict=True))
    for i, run in enumerate(results["runs"]):
        color, curve = f"C{i}", run["curve"]
        for name, style in (("validation_accuracy", "-"), ("train_accuracy", ":")):
            panels[shown[0]].plot(column(curve, "step"), column(curve, name), style, c=color)
        for name in shown[1:]:
            rows = [row for row in run["rows"] if row.get(name) is not None]
            panels[name].plot(column(rows, "step"), column(rows, name), ".-", ms=3, c=color)
        for panel in panels.values():
            panel.axvspan(*landmarks(curve)[1:], color=color, alpha=0.08, lw=0)
    for name, panel in panels.items():
        panel.set_title(name, fontsize="medium")
        panel.set_yscale("log" if "harpness" in name else "linear")
    figure.supxlabel(
        "Training step. A colour for each seed. Dotted: training set. "
        "Shaded: validation accuracy from 10% to 95%.",
        fontsize="medium",
    )
    figure.savefig(path, dpi=90)


REPORTS = [Report("grokking", tables, plot)]


def main(argv: Sequence[str]) -> None:
    arguments = command_line("grokking", __doc__, SCALES).parse_args(argv)
    scale = chosen_scale(arguments, SCALES)
    task, study = Grokking(scale), Study(REPORTS[0], arguments, scale, "modular division")
    if study.trial_steps is not None:
        advance = functools.partial(task.stage, 0)
        study.try_steps("grokking", Training(task.initialize(0), advance, scale.stages))
        return
    study.finish(observe(study, task))
