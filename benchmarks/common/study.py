"""What every study shares: its options, and a store that is tied to its settings and data."""

import argparse
import dataclasses
import functools
import json
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
from jaxtyping import PyTree

from benchmarks.common.files import StudyError, strict
from benchmarks.common.options import parser_for, positive
from benchmarks.common.reports import Report, finish
from benchmarks.common.store import Store, load_arrays, save_arrays
from benchmarks.common.training import State, Training, train

Metrics = dict[str, Any]


def command_line(
    name: str, description: str | None, scales: Mapping[str, Any]
) -> argparse.ArgumentParser:
    """`scales` names the study's sizes, each a dataclass."""
    parser = parser_for(name, description)
    parser.add_argument("--scale", choices=scales, default="smoke")
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    parser.add_argument(
        "--set", nargs="+", default=[], metavar="FIELD=JSON", help="change fields of the scale"
    )
    parser.add_argument(
        "--trial-steps",
        type=positive,
        metavar="N",
        help="only take N training steps; write nothing",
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
            if type(value) not in kinds or value == ():
                raise ValueError
        except (ValueError, KeyError):
            raise StudyError(
                f"Cannot apply --set {change}. The fields are {json.dumps(fields)}."
            ) from None
        scale = dataclasses.replace(scale, **{name: value})
    return scale


class Study:
    """Stores each finished part under `--out`, and skips it when the command is run again."""

    def __init__(
        self, report: Report, arguments: argparse.Namespace, scale: Any, data: str
    ) -> None:
        self.report, self.scale, self.trial_steps = report, scale, arguments.trial_steps
        self.publish, options = arguments.publish, _options(arguments)
        if self.publish and options != ["--scale", "cpu"]:
            raise StudyError("The docs describe the whole study at --scale cpu; publish only that.")
        self.command, name = " ".join([report.name, *options]), report.name.replace("-", "_")
        self.folder = arguments.out / f"{name}-{arguments.scale}"
        self.identity = {"study": name, "scale": strict(dataclasses.asdict(scale)), "data": data}
        if self.trial_steps is None:
            self.store.claim(self.identity, _decisive)

    @functools.cached_property
    def store(self) -> Store:
        return Store(self.folder)

    def run_once(self, name: str, run: Callable[[], Metrics]) -> Metrics:
        """The record of one run, computed the first time and read afterwards."""

        def timed() -> Metrics:
            started = time.process_time()
            return run() | {"cpu_seconds": time.process_time() - started}

        record: Metrics = self.store.once(f"runs/{name}", timed)
        print(_one_line(record), flush=True)
        return record

    def compute_once(self, name: str, compute: Callable[[], PyTree], like: PyTree) -> PyTree:
        """Arrays that are computed the first time and loaded afterwards."""
        if self.trial_steps is not None:
            return compute()
        path = self.folder / f"{name}.msgpack"
        if not path.exists():
            save_arrays(path, compute())
        return load_arrays(path, like)

    def train_once(self, name: str, training: Training) -> PyTree:
        """Trained weights that are kept."""
        if self.trial_steps is not None:
            return self.try_steps(name, training).params
        checkpoint = self.folder / f"{name}.checkpoint"
        params = self.compute_once(
            name, lambda: train(training, checkpoint)[0].params, like=training.state.params
        )
        checkpoint.unlink(missing_ok=True)
        return params

    def try_steps(self, name: str, training: Training) -> State:
        steps = min(self.trial_steps, training.num_steps)
        state, loss = train(dataclasses.replace(training, num_steps=steps), None)
        size = sum(x.size for x in jax.tree.leaves(state.params))
        print(
            f"{name}: {size:,} weights, loss {loss:.4g} after {steps} of {training.num_steps} steps"
        )
        return state

    def finish(self, findings: Metrics) -> None:
        finish(self.report, self.store, self.command, self.identity | findings, self.publish)


def _decisive(identity: Mapping[str, Any]) -> tuple[Any, ...]:
    """What a stored run depends on. A folder can take more seeds and candidates."""
    scale = identity.get("scale", {})
    kept = {name: scale[name] for name in scale.keys() - {"seeds", "num_candidates", "widenings"}}
    return identity.get("study"), identity.get("data"), kept


def _options(arguments: argparse.Namespace) -> list[str]:
    """Those that change the results."""
    words = ["--scale", arguments.scale]
    for option in ("model", "models", "methods", "set"):
        if chosen := getattr(arguments, option, None):
            words += [f"--{option}", *([chosen] if isinstance(chosen, str) else chosen)]
    return words


def _one_line(record: Metrics) -> str:
    fields = record | record.get("test", {})
    return "  ".join(
        f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in fields.items()
        if not isinstance(value, dict | list)
    )
