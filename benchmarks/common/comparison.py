"""Comparing training methods: each is tuned on one seed by the same rule, and tested on others."""

import argparse
import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import PyTree
from matplotlib.figure import Figure

from benchmarks.common.files import StudyError
from benchmarks.common.reports import Results
from benchmarks.common.study import Metrics, Study, command_line
from benchmarks.common.tables import Table, number
from benchmarks.common.training import Training, train

TUNING_SEED = 0


class Method(NamedTuple):
    label: str
    setting: str  # the name of the one number that is tuned
    candidates: tuple[float, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scale:
    """The sizes of a comparison. Each study adds its own fields."""

    seeds: tuple[int, ...] = (1, 2, 3)
    num_candidates: int = 3  # of each method's, in order
    widenings: int = 3  # the most candidates to add, while the best lies on an edge

    def __post_init__(self) -> None:
        if TUNING_SEED in self.seeds or self.num_candidates < 1:
            raise StudyError(f"Use at least one candidate, and seeds other than {TUNING_SEED}.")


class Experiment(Protocol):
    def start(self, method: str, setting: float, seed: int) -> Training: ...

    def validate(self, params: PyTree) -> float:
        """The score, higher being better, by which settings are chosen."""

    def test(self, params: PyTree) -> Metrics: ...


def comparison_command_line(
    name: str, description: str | None, scales: Mapping[str, Scale], methods: Mapping[str, Method]
) -> argparse.ArgumentParser:
    parser = command_line(name, description, scales)
    parser.add_argument("--methods", nargs="+", choices=methods, help="run only these")
    return parser


def compare(
    study: Study, experiment: Experiment, methods: Mapping[str, Method], only: Sequence[str] | None
) -> None:
    """Tune each method on the validation split, then test it on fresh seeds."""
    methods = {name: methods[name] for name in only or methods}
    if study.trial_steps is not None:
        for name, method in methods.items():
            study.try_steps(name, experiment.start(name, method.candidates[0], TUNING_SEED))
        return
    found = {name: _assess(study, experiment, name, method) for name, method in methods.items()}
    study.finish({"methods": found})


def methods_table(results: Results, columns: Mapping[str, tuple[str, int]]) -> Table:
    """`columns` gives each metric's heading and its number of decimals."""

    def candidates(method: Metrics) -> str:
        settings = sorted(run["setting"] for run in method["tuning"])
        shown = [f"**{x:g}**" if x == method["chosen"] else f"{x:g}" for x in settings]
        return f"{method['tuned']} {', '.join(shown)}"

    def spread(summary: Metrics, decimals: int) -> str:
        return " ± ".join(f"{number(summary[name]):.{decimals}f}" for name in ("mean", "std"))

    rows = (
        [
            method["label"],
            candidates(method),
            *(spread(method["summary"][name], places) for name, (_, places) in columns.items()),
        ]
        for method in results["methods"].values()
    )
    return Table(["Method", "Candidates (**chosen**)", *(x for x, _ in columns.values())], rows)


def plot_methods(axis_labels: Mapping[str, str], results: Results, path: Path) -> None:
    """One panel per metric: a dot for each seed, and a bar at their mean."""
    methods = list(results["methods"].values())
    size = (1.8 + 2.6 * len(axis_labels), 1.1 + 0.32 * len(methods))
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(1, len(axis_labels), sharey=True, squeeze=False)[0]
    for panel, (metric, label) in zip(panels, axis_labels.items(), strict=True):
        for row, method in enumerate(methods):
            values = np.array([run["test"][metric] for run in method["runs"]], float)
            panel.plot(values, np.full(len(values), row), "o", color="C0", alpha=0.6)
            panel.plot(values.mean(), row, "|", color="black", markersize=14)
        panel.set_xlabel(label)
        panel.grid(axis="y", alpha=0.3)
    panels[0].set_yticks(range(len(methods)), [method["label"] for method in methods])
    panels[0].set_ylim(len(methods) - 0.5, -0.5)
    figure.savefig(path, dpi=100)


def _assess(study: Study, experiment: Experiment, name: str, method: Method) -> Metrics:
    def run(setting: float, seed: int) -> Metrics:
        run_name = f"{name}-{setting!r}-seed{seed}"
        checkpoint = study.folder / "runs" / f"{run_name}.checkpoint"

        def record() -> Metrics:
            state, loss = train(experiment.start(name, setting, seed), checkpoint)
            found = {"method": name, "setting": setting, "seed": seed, "loss": loss}
            if seed == TUNING_SEED:
                return found | {"score": experiment.validate(state.params)}
            return found | {"test": experiment.test(state.params)}

        stored = study.run_once(run_name, record)
        checkpoint.unlink(missing_ok=True)
        return stored

    tuning = [run(x, TUNING_SEED) for x in method.candidates[: study.scale.num_candidates]]
    for _ in range(study.scale.widenings):
        if (setting := _beyond_edge(tuning)) is not None:
            tuning.append(run(setting, TUNING_SEED))
    runs = [run(_best(tuning), seed) for seed in study.scale.seeds]
    return {
        "label": method.label,
        "tuned": method.setting,
        "chosen": _best(tuning),
        "tuning": tuning,
        "runs": runs,
        "summary": _summarize([run["test"] for run in runs]),
    }


def _best(tuning: Sequence[Metrics]) -> float:
    best = max(tuning, key=lambda run: -math.inf if run["score"] is None else run["score"])
    return float(best["setting"])


def _beyond_edge(tuning: Sequence[Metrics]) -> float | None:
    """The next setting at the same ratio, if the best is the least or the greatest of several."""
    settings, best = sorted(run["setting"] for run in tuning), _best(tuning)
    if len(settings) < 2 or settings[0] < best < settings[-1]:
        return None
    return float(f"{best**2 / settings[1 if best == settings[0] else -2]:.2g}")


def _summarize(runs: Sequence[Metrics]) -> Metrics:
    """Mean and sample standard deviation over seeds. One diverged run makes both NaN."""
    summary = {}
    for name in runs[0]:
        values = np.array([run[name] for run in runs], float)
        spread = values.std(axis=0, ddof=1) if len(runs) > 1 else values[0] * np.nan
        summary[name] = {"mean": values.mean(axis=0).tolist(), "std": spread.tolist()}
    return summary
