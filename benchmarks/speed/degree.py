"""Time the ED against its forward passes, and a penalised step against a plain one."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import optax
from flax import linen as nn
from jaxtyping import Array, Float, PyTree

from benchmarks.common.models import ViT
from benchmarks.common.options import positive
from benchmarks.common.reports import Report, Results, finish
from benchmarks.common.tables import Table
from benchmarks.common.training import State, descend
from benchmarks.speed.meters import peak_bytes, seconds
from benchmarks.speed.processes import in_new_process
from benchmarks.speed.session import command, open_store, timing_parser
from simplicity_jax import degree_penalty, effective_degree

NUM_NODES, NUM_CLASSES, TRAINING_BATCH = 200, 10, 128
FORWARD_BATCH_SIZES = (100, 200, 1000)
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


MODELS: dict[str, tuple[nn.Module, tuple[int, ...]]] = {
    "tiny-mlp": (mlp(128), (64,)),
    "mlp": (mlp(1024, 1024), (784,)),
    "cnn": (CNN(), (32, 32, 3)),
    "vit": (ViT(NUM_CLASSES, patch=8, width=96, depth=2, heads=3), (32, 32, 3)),
}


def in_turns(runs: Sequence[Callable[[], Any]], repeats: int, clock: Clock) -> list[float]:
    """Median times. Taking turns spreads any drift of the machine over all the runs."""
    times = [[seconds(run, clock) for run in runs] for _ in range(repeats)]
    return np.median(times, axis=0).tolist()


def time_measure(
    model: nn.Module, params: PyTree, inputs: Array, num_paths: int, repeats: int, clock: Clock
) -> dict[str, float]:
    measure = functools.partial(
        effective_degree,
        jax.random.key(0),
        model.apply,
        params,
        inputs,
        num_paths=num_paths,
        progress=False,
    )
    first_call, peak = seconds(measure, clock), peak_bytes() / 1e9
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
    def step(term: str, state: State, key: Array, x: Array, labels: Array) -> State:
        def loss_fn(params: PyTree) -> Array:
            logits = model.apply(params, x)
            loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
            if term == "penalty":
                loss += degree_penalty(key, probabilities, params, x, labels=labels)
            elif term == "passes":  # two nodes on each of batch / 2 paths reach the model
                loss += (probabilities(params, x[::-1] / 2) ** 2).mean()
            return loss

        return descend(optimizer, state, jax.grad(loss_fn)(state.params))

    labels = jax.random.randint(jax.random.key(0), (TRAINING_BATCH,), 0, NUM_CLASSES)
    arguments = (
        State(params, optimizer.init(params)),
        jax.random.key(0),
        inputs[:TRAINING_BATCH],
        labels,
    )
    runs = [functools.partial(step, term, *arguments) for term in ("", "passes", "penalty")]
    in_turns(runs, 2, clock)
    plain, floor, penalized = in_turns(runs, 10 * repeats, clock)
    return {
        "plain_step_ms": 1e3 * plain,
        "penalty_step_ms": 1e3 * penalized,
        "penalty_ratio": penalized / plain,
        "passes_ratio": penalized / floor,
    }


def measure(name: str, paths: int, repeats: int, cpu_time: bool) -> dict[str, float]:
    (model, shape), clock = MODELS[name], time.process_time if cpu_time else time.perf_counter
    inputs = jax.random.normal(jax.random.key(0), (max(FORWARD_BATCH_SIZES), *shape))
    params = jax.jit(model.init)(jax.random.key(0), inputs[:1])
    row = time_measure(model, params, inputs, paths, repeats, clock)
    row |= time_penalty(model, params, inputs, repeats, clock)
    return row | {"weights": sum(x.size for x in jax.tree.leaves(params))}


def tables(results: Results) -> dict[str, Table]:
    columns = {
        "Weights": "{weights:,}",
        "ED, s": "{ed_seconds:.2f}",
        "Against forward passes": "{ed_ratio:.2f}x",
        "Compile, s": "{compile_seconds:.1f}",
        "Peak, GB": "{process_peak_gb:.2f}",
        "Plain step, ms": "{plain_step_ms:.1f}",
        "With the penalty": "{penalty_ratio:.2f}x",
        "Against its own passes": "{passes_ratio:.2f}x",
    }
    rows = (
        [name, *(cell.format(**row) for cell in columns.values())]
        for name, row in results["models"].items()
    )
    return {"degree-speed": Table(["Model", *columns], rows)}


REPORTS = [Report("degree-speed", tables)]


def main(argv: Sequence[str]) -> None:
    parser = timing_parser("degree-speed", __doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS)
    parser.add_argument("--paths", type=positive, default=400, help=f"of {NUM_NODES} nodes each")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is not quiet")
    arguments = parser.parse_args(argv)
    store, _ = open_store("degree_speed", arguments)
    paths, flag = 2 if arguments.dry_run else arguments.paths, " --cpu-time" * arguments.cpu_time
    settings, rows = (paths, arguments.repeats, arguments.cpu_time), {}
    for name in arguments.models or MODELS:
        stem = f"{name}-with-passes-{paths}{'-cpu-time' * arguments.cpu_time}"
        rows[name] = store.once(stem, in_new_process, measure, name, *settings)
        print(name, *(f"{field}={value:.3g}" for field, value in rows[name].items()), flush=True)
    recorded = command(f"degree-speed --paths {paths}{flag}", arguments, "models")
    finish(REPORTS[0], store, recorded, {"models": rows}, arguments.publish)
