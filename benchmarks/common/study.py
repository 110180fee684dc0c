"""Running a study: the command line, tuning, fresh seeds, resuming and the result file."""

import argparse
import contextlib
import dataclasses
import json
import math
import platform
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jaxtyping import PyTree

from benchmarks.common.files import StudyError, read_json, write_json
from benchmarks.common.training import Training, load, save, train

FORMAT_VERSION = 1
TUNING_SEED = 0
Metrics = dict[str, Any]


class Method(NamedTuple):
    label: str
    setting: str  # the name of the one number that is tuned
    candidates: tuple[float, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scale:
    """The sizes of a study. Each study adds its own fields."""

    seeds: tuple[int, ...] = (1, 2, 3)
    num_candidates: int = 3  # of each method's, in order


class Experiment(Protocol):
    def start(self, method: str, setting: float, seed: int) -> Training: ...

    def validate(self, params: PyTree) -> float:
        """The score, higher being better, by which settings are chosen."""

    def test(self, params: PyTree) -> Metrics: ...


def command_line(description: str | None, scales: Mapping[str, Scale]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--scale", choices=scales, default="smoke")
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    parser.add_argument("--out", type=Path, default=Path("out"), help="results and checkpoints")
    parser.add_argument("--methods", nargs="+", metavar="NAME", help="run only these")
    parser.add_argument(
        "--set", nargs="+", default=[], metavar="FIELD=JSON", help="change fields of the scale"
    )
    parser.add_argument(
        "--trial-steps", type=int, metavar="N", help="take N steps of each method; write nothing"
    )
    return parser


def chosen_scale(arguments: argparse.Namespace, scales: Mapping[str, Any]) -> Any:
    scale = scales[arguments.scale]
    fields = dataclasses.asdict(scale)
    for change in arguments.set:
        name, _, text = change.partition("=")
        try:
            value, old = json.loads(text), fields[name]
            value = tuple(value) if isinstance(value, list) else value
            kinds = {float: (float, int), type(None): (int,)}.get(type(old), (type(old),))
            if type(value) not in kinds:
                raise ValueError
        except (ValueError, KeyError):
            raise StudyError(
                f"Cannot apply --set {change}. The fields are {json.dumps(fields)}."
            ) from None
        scale = dataclasses.replace(scale, **{name: value})
    if not scale.seeds or TUNING_SEED in scale.seeds or scale.num_candidates < 1:
        raise StudyError(f"Use at least one candidate, and seeds other than {TUNING_SEED}.")
    return scale


@contextlib.contextmanager
def short_errors() -> Iterator[None]:
    try:
        yield
    except StudyError as error:
        sys.exit(f"error: {error}")


class Study:
    """Stores each finished run under `--out`, and skips it when the command is run again."""

    def __init__(self, name: str, arguments: argparse.Namespace, scale: Scale, data: str) -> None:
        if arguments.trial_steps is not None and arguments.trial_steps < 1:
            raise StudyError("--trial-steps must be at least 1.")
        self.scale, self.trial_steps = scale, arguments.trial_steps
        self.only = arguments.methods
        self.folder = arguments.out / f"{name}-{arguments.scale}"
        self.identity = {
            "format_version": FORMAT_VERSION,
            "study": name,
            "scale": json.loads(json.dumps(dataclasses.asdict(scale))),
            "data": data,
        }
        if self.trial_steps is None:
            self._claim_folder()

    def compare(self, experiment: Experiment, methods: Mapping[str, Method]) -> Metrics | None:
        """Tune each method on the validation split, then test it on fresh seeds."""
        if unknown := set(self.only or ()) - set(methods):
            raise StudyError(f"--methods takes {', '.join(methods)}; got {', '.join(unknown)}.")
        methods = {name: methods[name] for name in self.only or methods}
        if self.trial_steps is not None:
            for name, method in methods.items():
                self._try(name, experiment.start(name, method.candidates[0], TUNING_SEED))
            return None
        results = self.identity | {
            "jax": jax.__version__,
            "device": f"{jax.devices()[0].device_kind} ({platform.machine()})",
            "methods": {name: self._assess(experiment, name, m) for name, m in methods.items()},
        }
        write_json(self.folder / "results.json", results)
        print(f"Results are in {self.folder}")
        return results

    def compute_once(self, name: str, compute: Callable[[], PyTree], like: PyTree) -> PyTree:
        """Arrays that every run needs, computed the first time and loaded afterwards."""
        if self.trial_steps is not None:
            return compute()
        path = self.folder / f"{name}.msgpack"
        if not path.exists():
            save(path, compute())
        return load(path, like)

    def train_once(self, name: str, training: Training) -> PyTree:
        """The weights that every run starts from."""
        if self.trial_steps is not None:
            return self._try(name, training)
        checkpoint = self.folder / f"{name}.checkpoint"
        params = self.compute_once(
            name, lambda: train(training, checkpoint)[0].params, like=training.state.params
        )
        checkpoint.unlink(missing_ok=True)
        return params

    def _assess(self, experiment: Experiment, name: str, method: Method) -> Metrics:
        candidates = method.candidates[: self.scale.num_candidates]
        tuning = [self._run(experiment, name, setting, TUNING_SEED) for setting in candidates]
        best = max(tuning, key=lambda run: -math.inf if run["score"] is None else run["score"])
        runs = [self._run(experiment, name, best["setting"], seed) for seed in self.scale.seeds]
        return {
            "label": method.label,
            "tuned": method.setting,
            "chosen": best["setting"],
            "tuning": tuning,
            "runs": runs,
            "summary": summarize([run["test"] for run in runs]),
        }

    def _run(self, experiment: Experiment, method: str, setting: float, seed: int) -> Metrics:
        path = self.folder / "runs" / f"{method}-{setting!r}-seed{seed}.json"
        if not path.exists():
            started, checkpoint = time.process_time(), path.with_suffix(".checkpoint")
            state, loss = train(experiment.start(method, setting, seed), checkpoint)
            record: Metrics = {"method": method, "setting": setting, "seed": seed, "loss": loss}
            if seed == TUNING_SEED:
                record["score"] = experiment.validate(state.params)
            else:
                record["test"] = experiment.test(state.params)
            write_json(path, record | {"cpu_seconds": time.process_time() - started})
            checkpoint.unlink(missing_ok=True)
        record = read_json(path)
        print(_one_line(record), flush=True)
        return record

    def _try(self, name: str, training: Training) -> PyTree:
        steps = min(self.trial_steps, training.num_steps)
        state, loss = train(dataclasses.replace(training, num_steps=steps), None)
        size = sum(x.size for x in jax.tree.leaves(state.params))
        print(
            f"{name}: {size:,} weights, loss {loss:.4g} after {steps} of {training.num_steps} steps"
        )
        return state.params

    def _claim_folder(self) -> None:
        path = self.folder / "study.json"
        if path.exists() and read_json(path) != self.identity:
            raise StudyError(
                f"{self.folder} holds runs with other settings or data (see {path.name}). "
                "Choose another --out, or delete the folder."
            )
        try:
            write_json(path, self.identity)
        except OSError as error:
            raise StudyError(f"Cannot write to --out: {error}. Choose another folder.") from error


def summarize(runs: Sequence[Metrics]) -> Metrics:
    """Mean and sample standard deviation over seeds. One diverged run makes both NaN."""
    summary = {}
    for name in runs[0]:
        values = np.array([run[name] for run in runs], float)
        spread = values.std(axis=0, ddof=1) if len(runs) > 1 else values[0] * np.nan
        summary[name] = {"mean": values.mean(axis=0).tolist(), "std": spread.tolist()}
    return summary


def _one_line(record: Metrics) -> str:
    fields = record | record.get("test", {})
    return "  ".join(
        f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in fields.items()
        if not isinstance(value, dict | list)
    )
