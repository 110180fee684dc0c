"""Time the ED against its forward passes, and a penalised step against a plain one."""

import argparse
import functools
import resource
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import linen as nn
from jaxtyping import Array, Float, PyTree

from benchmarks.common.files import write_json
from benchmarks.common.models import ViT
from benchmarks.common.training import State, descend
from simplicity_jax import degree_penalty, effective_degree

FORMAT_VERSION = 1
NUM_NODES, NUM_CLASSES, TRAINING_BATCH = 200, 10, 128
FORWARD_BATCH_SIZES = (100, 200, 1000)
KEY = jax.random.key(0)
Clock = Callable[[], float]


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x: Float[Array, "batch 32 32 3"]) -> Float[Array, "batch class"]:
        for channels in (32, 64):
            x = nn.avg_pool(nn.relu(nn.Conv(channels, (3, 3))(x)), (2, 2), (2, 2))
        return nn.Dense(NUM_CLASSES)(x.reshape(len(x), -1))


def mlp(*widths: int) -> nn.Module:
    hidden = [layer for width in widths for layer in (nn.Dense(width), nn.relu)]
    return nn.Sequential([*hidden, nn.Dense(NUM_CLASSES)])  # type: ignore[list-item]


# The CNN comes first, so that the process's peak memory is still its own when it is read.
MODELS: dict[str, tuple[nn.Module, tuple[int, ...]]] = {
    "cnn": (CNN(), (32, 32, 3)),
    "vit": (ViT(NUM_CLASSES, patch=8, width=96, depth=2, heads=3), (32, 32, 3)),
    "mlp": (mlp(1024, 1024), (784,)),
    "tiny-mlp": (mlp(128), (64,)),
}


def seconds(run: Callable[[], Any], clock: Clock) -> float:
    start = clock()
    jax.block_until_ready(run())
    return clock() - start


def in_turns(runs: Sequence[Callable[[], Any]], repeats: int, clock: Clock) -> list[float]:
    """Median times. Taking turns spreads any drift of the machine over all the runs."""
    times = [[seconds(run, clock) for run in runs] for _ in range(repeats)]
    return np.median(times, axis=0).tolist()


def peak_gigabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def time_measure(
    model: nn.Module, params: PyTree, inputs: Array, num_paths: int, repeats: int, clock: Clock
) -> dict[str, float]:
    measure = functools.partial(
        effective_degree, KEY, model.apply, params, inputs, num_paths=num_paths, progress=False
    )
    first_call, peak = seconds(measure, clock), peak_gigabytes()
    forward = jax.jit(model.apply)

    def passes(batch: Array, points: int) -> list[Array]:
        return [forward(params, batch) for _ in range(points // len(batch))]

    # The floor gets ready-made inputs, and the batch size that suits it best.
    batches = [inputs[:size] for size in FORWARD_BATCH_SIZES if num_paths * NUM_NODES % size == 0]
    jax.block_until_ready([forward(params, batch) for batch in batches])
    trials = in_turns([functools.partial(passes, batch, 1000) for batch in batches], 3, clock)
    floor = functools.partial(passes, batches[np.argmin(trials)], num_paths * NUM_NODES)
    measured, forwarded = in_turns([measure, floor], repeats, clock)
    return {
        "ed_seconds": measured,
        "forward_seconds": forwarded,
        "ed_ratio": measured / forwarded,
        "compile_seconds": first_call - measured,
        "process_peak_gb": peak,
    }


def time_penalty(
    model: nn.Module, params: PyTree, inputs: Array, repeats: int, clock: Clock
) -> dict[str, float]:
    optimizer = optax.adamw(1e-3)

    def probabilities(params: PyTree, x: Array) -> Array:
        return jax.nn.softmax(model.apply(params, x))  # type: ignore[arg-type]

    @functools.partial(jax.jit, static_argnums=0)
    def step(penalized: bool, state: State, key: Array, x: Array, labels: Array) -> State:
        def loss_fn(params: PyTree) -> Array:
            logits = model.apply(params, x)
            loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
            if penalized:
                loss += degree_penalty(key, probabilities, params, x, labels=labels)
            return loss

        return descend(optimizer, state, jax.grad(loss_fn)(state.params))

    labels = jax.random.randint(KEY, (TRAINING_BATCH,), 0, NUM_CLASSES)
    arguments = State(params, optimizer.init(params)), KEY, inputs[:TRAINING_BATCH], labels
    runs = [functools.partial(step, penalized, *arguments) for penalized in (False, True)]
    in_turns(runs, 2, clock)
    plain, penalized = in_turns(runs, 10 * repeats, clock)
    return {
        "plain_step_ms": 1e3 * plain,
        "penalty_step_ms": 1e3 * penalized,
        "penalty_ratio": penalized / plain,
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--paths", type=int, default=400, help=f"of {NUM_NODES} nodes each")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is not quiet")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    arguments = parser.parse_args(argv)
    if min(arguments.paths, arguments.repeats) < 1:
        parser.error("--paths and --repeats must be at least 1")
    clock = time.process_time if arguments.cpu_time else time.perf_counter

    rows = {}
    for name in arguments.models:
        model, shape = MODELS[name]
        inputs = jax.random.normal(KEY, (max(FORWARD_BATCH_SIZES), *shape))
        params = jax.jit(model.init)(KEY, inputs[:1])
        with warnings.catch_warnings(action="ignore"):  # an untrained model's spectrum
            row = time_measure(model, params, inputs, arguments.paths, arguments.repeats, clock)
        row |= time_penalty(model, params, inputs, arguments.repeats, clock)
        rows[name] = row | {"weights": sum(x.size for x in jax.tree.leaves(params))}
        print(name, *(f"{field}={value:.3g}" for field, value in rows[name].items()), flush=True)
    if arguments.json:
        settings = {"paths": arguments.paths, "cpu_time": arguments.cpu_time}
        write_json(arguments.json, {"format_version": FORMAT_VERSION, **settings, "models": rows})


if __name__ == "__main__":
    main()
