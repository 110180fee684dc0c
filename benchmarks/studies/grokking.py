"""Modular division: both measures, sharpness and norm, as a network goes from recall to rule."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree
from matplotlib.figure import Figure

import simplicity_jax as sj
from benchmarks.common import calibrated, verdicts
from benchmarks.common.calibrated import Chains, ChainScale
from benchmarks.common.correlation import column
from benchmarks.common.data import split, take
from benchmarks.common.division import Divider, Divisions, divisions, pairs
from benchmarks.common.files import StudyError
from benchmarks.common.models import Tokens
from benchmarks.common.reports import Report, Results
from benchmarks.common.study import Metrics, Study, chosen_scale, command_line
from benchmarks.common.tables import Table, number
from benchmarks.common.training import Scalar, State, Training, accuracy, descend, on_batches, train

PATHS = {"both operands": (True, True), "dividend": (True, False), "divisor": (False, True)}
DEGREES = {
    f"{kind}, {outputs}, {path}": (kind != "ED", outputs, path)
    for kind, outputs, path in itertools.product(
        ("ED", "Normalised ED"), ("probabilities", "logits"), PATHS
    )
}
OTHERS = ("LLC", "Sharpness", "Adaptive sharpness", "Parameter norm")
MEASURES = (*DEGREES, "Changes of class on a path", "Top probability on a path", *OTHERS)
PHASES = ("before", "during", "after")


@dataclasses.dataclass(frozen=True, kw_only=True)
class GrokkingScale(ChainScale):
    prime: int
    train_share: float
    width: int
    depth: int
    heads: int
    batch_size: int
    learning_rate: float
    weight_decays: tuple[float, ...]
    stages: int
    stage_steps: int  # at a weight decay of 1; the delay, and so a stage, grows as its inverse
    sparse_stages: int  # measured over the whole run
    dense_stages: int  # and around the transition
    num_paths: int
    num_nodes: int = 64
    max_degree: int = 20
    ascent_steps: int = 15
    probe_size: int = 1000  # training examples for sharpness
    seeds: tuple[int, ...] = (4, 5, 6)

    def __post_init__(self) -> None:
        if not 0 < min(self.weight_decays) <= max(self.weight_decays) <= self.stage_steps:
            raise StudyError("weight_decays must lie above 0, and not above stage_steps.")


SCALES = {
    "smoke": GrokkingScale(
        prime=7, train_share=0.5, width=8, depth=0, heads=1, batch_size=16, learning_rate=1e-2,
        weight_decays=(1.0,), stages=3, stage_steps=20, sparse_stages=3, dense_stages=2,
        chain_steps=60, calibration_steps=60, chain_batch_size=16, num_paths=4, ascent_steps=2,
        seeds=(1,),
    ),
    "cpu": GrokkingScale(
        prime=97, train_share=0.3, width=64, depth=1, heads=4, batch_size=512, learning_rate=3e-3,
        weight_decays=(1.0, 0.1), stages=120, stage_steps=25, sparse_stages=12, dense_stages=14,
        chain_steps=400, calibration_steps=2000, chain_batch_size=128, num_paths=100,
    ),
    "paper": GrokkingScale(
        prime=97, train_share=0.3, width=128, depth=2, heads=4, batch_size=512, learning_rate=1e-3,
        weight_decays=(1.0, 0.1), stages=200, stage_steps=100, sparse_stages=40, dense_stages=40,
        chain_steps=2000, num_paths=400, num_nodes=200, max_degree=40, num_chains=4,
        chain_batch_size=512, ascent_steps=30, probe_size=4096,
    ),
}  # fmt: skip


class Grokking:
    def __init__(self, scale: GrokkingScale) -> None:
        self.scale, data = scale, divisions(scale.prime)
        self.model = Divider(scale.prime, scale.width, scale.depth, scale.heads)
        size = round(scale.train_share * len(data.quotients))
        self.train_set, self.validation_set = split(data, size, None)
        operands = self.train_set.operands
        self.ends = {name: pairs(operands, on, scale.num_paths) for name, on in PATHS.items()}
        self.embed: Any = functools.partial(self.model.apply, method="embed")
        self.classify: Any = functools.partial(self.model.apply, method="classify")
        self.logits: Any = jax.jit(self.model.apply)
        self.chains = Chains(scale, self.losses, self.train_set)

    def losses(self, params: PyTree, batch: Divisions) -> Float[Array, " batch"]:
        logits = self.logits(params, batch.operands)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch.quotients)

    def probabilities(self, params: PyTree, embedded: Tokens) -> Float[Array, "batch class"]:
        return jax.nn.softmax(self.classify(params, embedded))

    def optimizer(self, decay: float) -> optax.GradientTransformation:
        # A constant rate, after a short warm-up: a decaying one would shape the curves itself.
        rate = optax.linear_schedule(0, self.scale.learning_rate, 10)
        return optax.adamw(rate, b2=0.98, weight_decay=decay)

    @functools.partial(jax.jit, static_argnums=0)
    def initialize(self, seed: int) -> State:
        params = self.model.init(jax.random.key(seed), self.train_set.operands[:1])
        return State(params, self.optimizer(0).init(params))

    def stage(self, state: State, decay: float, seed: int, index: int) -> Training:
        steps, step_fn = round(self.scale.stage_steps / decay), functools.partial(self.step, decay)
        advance = on_batches(step_fn, self.train_set, self.scale.batch_size, seed)
        return Training(state, lambda x, i: advance(x, index * steps + i), steps)

    @functools.partial(jax.jit, static_argnums=0)
    def step(
        self, decay: float, state: State, key: PRNGKeyArray, step: int, batch: Divisions
    ) -> tuple[State, Scalar]:
        loss, gradient = jax.value_and_grad(lambda w: self.losses(w, batch).mean())(state.params)
        return descend(self.optimizer(decay), state, gradient), loss

    def scores(self, params: PyTree) -> Metrics:
        found = {}
        for name, data in (("train", self.train_set), ("validation", self.validation_set)):
            logits = np.asarray(self.logits(params, data.operands))
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, data.quotients)
            found[f"{name}_loss"] = float(losses.mean())
            found[f"{name}_accuracy"] = accuracy(logits, data.quotients)
        return found

    def degree(self, params: PyTree, normalize: bool, outputs: str, path: str) -> Scalar:
        return sj.effective_degree(
            jax.random.key(1),
            self.classify if outputs == "logits" else self.probabilities,
            params,
            self.ends[path][0],
            endpoints=self.ends[path][1],
            embed_fn=self.embed,
            normalize=normalize,
            num_paths=self.scale.num_paths,
            num_nodes=self.scale.num_nodes,
            max_degree=self.scale.max_degree,
            progress=False,
        ).ed

    @functools.partial(jax.jit, static_argnums=0)
    def along_paths(self, params: PyTree) -> tuple[Scalar, Scalar]:
        """How often the predicted class changes, and its mean probability."""
        ends = (self.embed(params, end) for end in self.ends["both operands"])
        points = jnp.linspace(*ends, self.scale.num_nodes)  # type: ignore[call-overload]
        found = jax.vmap(self.probabilities, (None, 0))(params, points)
        return (jnp.diff(found.argmax(-1), axis=0) != 0).sum(0).mean(), found.max(-1).mean()

    def measure(self, calibration: Metrics, params: PyTree) -> Metrics:
        llc, steps = self.chains.estimate(calibration, params), self.scale.ascent_steps
        probe = take(self.train_set, slice(self.scale.probe_size))
        problem = jax.random.key(1), self.losses, params, probe
        with warnings.catch_warnings(action="ignore"):  # a sharp switch has a long spectrum
            values = [
                *(self.degree(params, *variant) for variant in DEGREES.values()),
                *self.along_paths(params),
                llc["llc"],
                sj.baselines.sharpness(*problem, num_steps=steps),
                sj.baselines.adaptive_sharpness(*problem, num_steps=steps),
                sj.baselines.parameter_norm(*problem),
            ]
        found = dict(zip(MEASURES, map(float, values), strict=True))
        return found | {"status": llc["status"], "regime": llc["regime"]}


class Run(NamedTuple):
    name: str
    seed: int
    curve: list[Metrics]  # the step and the scores, after each stage
    weights: dict[int, PyTree]  # of the stages to measure, by step


def follow(study: Study, task: Grokking, decay: float, seed: int) -> Run:
    """Each stage's last state is kept, so a run resumes at any of them."""

    def trained(training: Training) -> State:
        return train(training, None)[0]

    state, name, curve, weights = task.initialize(seed), f"decay{decay}-seed{seed}", [], {}
    for index in range(task.scale.stages):
        training = task.stage(state, decay, seed, index)
        step, compute = (index + 1) * training.num_steps, functools.partial(trained, training)
        state = study.compute_once(f"states/{name}-step{step}", compute, state)
        scores = study.store.once(f"scores/{name}-step{step}", task.scores, state.params)
        curve.append({"step": step} | scores)
        weights[step] = state.params
    return Run(name, seed, curve, {x: weights[x] for x in measured_steps(curve, task.scale)})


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


def medians(run: Metrics, measure: str) -> list[float]:
    """In each of `PHASES`. Medians, because the training loss spikes now and then."""
    steps, values = column(run["rows"], "step"), column(run["rows"], measure)
    fitted, start, end = landmarks(run["curve"])
    phases = (steps >= fitted) & ~(steps >= start), (steps >= start) & ~(steps > end), steps > end
    with warnings.catch_warnings(action="ignore"):  # a phase may be empty
        return [float(np.nanmedian(values[on])) for on in phases]


def observe(study: Study, task: Grokking, decay: float) -> Metrics:
    """One calibration, on the first run's middle and last weights, serves all the seeds."""
    runs = [follow(study, task, decay, seed) for seed in task.scale.seeds]
    first = list(runs[0].weights.values())
    search = functools.partial(task.chains.calibrate, [first[len(first) // 2], first[-1]])
    calibration = study.run_once(f"decay{decay}-calibration", search)

    def rows(run: Run) -> list[Metrics]:
        measure = functools.partial(task.measure, calibration)
        return [
            {"step": step} | study.run_once(f"{run.name}-step{step}", functools.partial(measure, w))
            for step, w in run.weights.items()
        ]

    found = [{"seed": run.seed, "curve": run.curve, "rows": rows(run)} for run in runs]
    return {"weight_decay": decay, "calibration": calibration, "runs": found}


def peak(runs: Sequence[Metrics], measure: str) -> list[str]:
    """A peak is a rise into the transition and a fall after it, each in percent of its height."""
    before, during, after = np.array([medians(run, measure) for run in runs]).T
    changes = [verdicts.paired(100 * (1 - side / during)) for side in (before, after)]
    both = {change.verdict(worthwhile=5) for change in changes}
    return [
        *(f"{phase.mean():.3g}" for phase in (before, during, after)),
        *(verdicts.interval(change, places=0) for change in changes),
        f"{max(change.detectable for change in changes):.0f}",
        next(word for word in ("did not hold", "undecided", "held") if word in both),
    ]


def tables(results: Results) -> dict[str, Table]:
    def overview(setting: Metrics) -> list[str]:
        runs = setting["runs"]
        marks = np.array([landmarks(run["curve"]) for run in runs]).T
        estimates = [row for run in runs for row in run["rows"]]
        return [
            f"{setting['weight_decay']:g}",
            *("; ".join(f"{number(step):,.0f}" for step in steps) for steps in marks),
            *calibrated.summary(setting["calibration"], estimates),
        ]

    settings = results["settings"]
    header = ["Weight decay", "Fits, by seed", "10%", "95%", *calibrated.HEADINGS]
    found = {"grokking": Table(header, map(overview, settings))}
    header = ["Measure", *map(str.title, PHASES), "Rise, %", "Fall, %", "Least detectable", "Peak"]
    for setting in settings:
        rows = [[name, *peak(setting["runs"], name)] for name in MEASURES]
        found[f"grokking-decay-{setting['weight_decay']:g}"] = Table(header, rows)
    return found


def plot(results: Results, path: Path) -> None:
    shown = ["Accuracy (%)", *list(DEGREES)[:: len(PATHS)], *OTHERS]
    settings = results["settings"]
    figure = Figure(figsize=(12, 4.6 * len(settings)), layout="constrained")
    parts = figure.subfigures(len(settings), squeeze=False)[:, 0]
    for part, setting in zip(parts, settings, strict=True):
        part.suptitle(f"Weight decay {setting['weight_decay']:g}")
        panels = dict(zip(shown, part.subplots(3, 3, sharex=True).ravel(), strict=True))
        for i, run in enumerate(setting["runs"]):
            color, curve, rows = f"C{i}", run["curve"], run["rows"]
            for name, style in (("validation_accuracy", "-"), ("train_accuracy", ":")):
                panels[shown[0]].plot(column(curve, "step"), column(curve, name), style, c=color)
            for name in shown[1:]:
                panels[name].plot(column(rows, "step"), column(rows, name), ".-", ms=3, c=color)
            faulty = [row for row in rows if row["status"] != "OK"]
            panels["LLC"].plot(column(faulty, "step"), column(faulty, "LLC"), "x", c=color)
            for panel in panels.values():
                panel.axvspan(*landmarks(curve)[1:], color=color, alpha=0.08, lw=0)
        for name, panel in panels.items():
            panel.set_title(name, fontsize="medium")
            panel.set_yscale("log" if "harpness" in name else "linear")
        panels["LLC"].set_ylim(bottom=0)  # in a spike of the loss it is far below zero, and not ok
    figure.supxlabel(
        "Training step. A colour for each seed. Dotted: training set. "
        "Shaded: validation accuracy from 10% to 95%. Cross: not ok.",
        fontsize="medium",
    )
    figure.savefig(path, dpi=90)


REPORTS = [Report("grokking", tables, plot)]


def main(argv: Sequence[str]) -> None:
    arguments = command_line("grokking", __doc__, SCALES).parse_args(argv)
    scale = chosen_scale(arguments, SCALES)
    task, study = Grokking(scale), Study(REPORTS[0], arguments, scale, "modular division")
    if study.trial_steps is not None:
        study.try_steps("grokking", task.stage(task.initialize(0), scale.weight_decays[0], 0, 0))
        return
    study.finish({"settings": [observe(study, task, decay) for decay in scale.weight_decays]})
