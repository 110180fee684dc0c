"""Estimate the learning coefficients of deep linear networks, beside Aoyagi's values."""

import argparse
import itertools
import pathlib
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from simplicity_jax._src.cli import flags, report
from simplicity_jax._src.core.backend import memory_for
from simplicity_jax._src.core.checks import check_size
from simplicity_jax._src.dln.store import find_row, read_rows, run_trials
from simplicity_jax._src.dln.suite import GRADIENTS, PROTOCOLS, SAMPLERS, Trial
from simplicity_jax._src.dln.teachers import CLASSES, FAMILIES
from simplicity_jax._src.dln.theory import regular_share

_DRAWS_PER_TEACHER = 100


def add_flags(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, flags.count
    classes: Any = {"choices": [*CLASSES, "all"], "default": ["1k"], "help": "default: 1k"}
    add("--class", dest="size_class", nargs="+", **classes)
    add("--family", choices=FAMILIES, default="deepest", help="default: deepest")
    add("--teachers", type=count, default=5, help="per class (default: 5)")
    add("--max-regular", type=float, default=1, help="skip teachers with a larger regular share")
    add("--protocol", choices=PROTOCOLS, help="default: limit, or paper for a fixed sampler")
    add("--gradients", choices=GRADIENTS, default="minibatch", help="exact: from the covariance")
    add("--sampler", choices=SAMPLERS, default="default")
    add("--seed", type=flags.seed, default=0, help="default: 0")
    add("--step-size", type=float, help="default: tuned, or the paper's for the other samplers")
    add("--steps", type=count, help="per chain (default: by the class and the protocol)")
    add("--batch-size", type=count, help="default: 500, or under limit the width if larger")
    add("--chains", type=count, help="default: 1, or one for each of --devices")
    add("--devices", type=count, help="spread the chains over this many (default: all)")
    add("--widths", type=count, nargs="+", help="fixed widths, the input first")
    add(
        "--exact",
        action=argparse.BooleanOptionalAction,
        help="add the exact value at this nbeta (default: where it takes under a minute or so)",
    )
    add("--json", type=pathlib.Path, help="store each finished teacher here; a rerun resumes")
    add("--plot", type=pathlib.Path, help="write estimate against theory to this image")


def run(arguments: argparse.Namespace) -> None:
    flags.check_plot(arguments.plot)
    classes = list(CLASSES) if "all" in arguments.size_class else arguments.size_class
    check_size(20, teachers=arguments.teachers)
    chains = arguments.chains or arguments.devices or 1
    devices = flags.take_devices(arguments.devices)[:chains]
    # A fixed sampler takes the paper's step, which belongs to the paper's nbeta.
    protocol = arguments.protocol or ("limit" if arguments.sampler == "default" else "paper")
    first = Trial(
        family=arguments.family,
        seed=arguments.seed,
        sampler=arguments.sampler,
        step_size=arguments.step_size,
        num_steps=arguments.steps,
        num_chains=chains,
        widths=arguments.widths and tuple(arguments.widths),
        protocol=protocol,
        gradients=arguments.gradients,
    )
    trials = [
        replace(trial, batch_size=arguments.batch_size or trial.default_batch_size)
        for name in classes
        for trial in _draw(replace(first, size_class=name), arguments)
    ]
    store = arguments.json
    done = read_rows(store) if store and store.exists() else []
    _check_memory([trial for trial in trials if not find_row(done, trial)], devices, bool(store))
    spread = devices if len(devices) > 1 else None
    pending = run_trials(trials, store, arguments.exact, devices=spread)
    print(report.HEADER, flush=True)
    rows = []
    for row in pending:
        rows.append(row)
        print(report.format_row(row), flush=True)
    print(report.format_summary(rows))
    if arguments.plot:
        report.save_plot(rows, arguments.plot)


def _draw(first: Trial, arguments: argparse.Namespace) -> list[Trial]:
    drawn = (replace(first, index=i) for i in range(_DRAWS_PER_TEACHER * arguments.teachers))
    kept = (trial for trial in drawn if regular_share(*trial.shape) <= arguments.max_regular)
    if len(trials := list(itertools.islice(kept, arguments.teachers))) < arguments.teachers:
        raise ValueError(f"Too few {first.family} teachers are so singular. Raise --max-regular.")
    return trials


def _check_memory(trials: Sequence[Trial], devices: Sequence[Any], saves: bool) -> None:
    available = memory_for(devices)
    saves &= devices[0].platform == "cpu"  # a checkpoint is made in the host's memory
    for name in dict.fromkeys(trial.size_class for trial in trials):
        needed = max(trial.memory(saves) for trial in trials if trial.size_class == name)
        cost = f"The {name} class needs about {needed / 1e9:.1f} GB"
        cost += f" of {available / 1e9:.1f} GB per device."
        if needed > available:
            raise ValueError(f"{cost} Choose a smaller --class, --widths or --batch-size.")
        print(cost, file=sys.stderr)
