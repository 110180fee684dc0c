"""What every study shares: the command line, a folder to resume from, and the result file."""

import argparse
import contextlib
import dataclasses
import json
import platform
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
from jaxtyping import PyTree

from benchmarks.common.files import StudyError, read_json, write_json
from benchmarks.common.training import State, Training, load, save, train

FORMAT_VERSION = 1
Metrics = dict[str, Any]


def command_line(description: str | None, scales: Mapping[str, Any]) -> argparse.ArgumentParser:
    """`scales` names the study's sizes, each a dataclass."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--scale", choices=scales, default="smoke")
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    parser.add_argument("--out", type=Path, default=Path("out"), help="results and checkpoints")
    parser.add_argument(
        "--set", nargs="+", default=[], metavar="FIELD=JSON", help="change fields of the scale"
    )
    parser.add_argument(
        "--trial-steps", type=int, metavar="N", help="only take N training steps; write nothing"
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


@contextlib.contextmanager
def short_errors() -> Iterator[None]:
    try:
        yield
    except StudyError as error:
        sys.exit(f"error: {error}")


class Study:
    """Stores each finished part under `--out`, and skips it when the command is run again."""

    def __init__(self, name: str, arguments: argparse.Namespace, scale: Any, data: str) -> None:
        if arguments.trial_steps is not None and arguments.trial_steps < 1:
            raise StudyError("--trial-steps must be at least 1.")
        self.scale, self.trial_steps = scale, arguments.trial_steps
        self.folder = arguments.out / f"{name}-{arguments.scale}"
        self.identity = {
            "format_version": FORMAT_VERSION,
            "study": name,
            "scale": json.loads(json.dumps(dataclasses.asdict(scale))),
            "data": data,
        }
        if self.trial_steps is None:
            self._claim_folder()

    def run_once(self, name: str, run: Callable[[], Metrics]) -> Metrics:
        """The record of one run, computed the first time and read afterwards."""
        path = self.folder / "runs" / f"{name}.json"
        if not path.exists():
            started = time.process_time()
            record = run()
            write_json(path, record | {"cpu_seconds": time.process_time() - started})
        record = read_json(path)
        print(_one_line(record), flush=True)
        return record

    def compute_once(self, name: str, compute: Callable[[], PyTree], like: PyTree) -> PyTree:
        """Arrays that are computed the first time and loaded afterwards."""
        if self.trial_steps is not None:
            return compute()
        path = self.folder / f"{name}.msgpack"
        if not path.exists():
            save(path, compute())
        return load(path, like)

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

    def finish(self, findings: Metrics) -> Metrics:
        device = f"{jax.devices()[0].device_kind} ({platform.machine()})"
        results = self.identity | {"jax": jax.__version__, "device": device} | findings
        write_json(self.folder / "results.json", results)
        print(f"Results are in {self.folder}")
        return results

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


def _one_line(record: Metrics) -> str:
    fields = record | record.get("test", {})
    return "  ".join(
        f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in fields.items()
        if not isinstance(value, dict | list)
    )
