"""One cell of the speed table: seconds per chain-step, compile time and peak memory."""

import contextlib
import functools
import importlib.metadata
import io
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import simplicity_jax as sj
from benchmarks.common.tables import brief
from benchmarks.speed.meters import Timing, peak_bytes, take_turn, timed, timed_each
from benchmarks.speed.models import Case, Weights
from simplicity_jax._src.core.convolutions import with_plain_convolutions

STEP_SIZE, NBETA = 1e-7, 500.0
Cell = dict[str, Any]


def measure(column: str, fields: Sequence[Any], repeats: int) -> Cell:
    take_turn(alone=False)
    case = Case(*fields)
    if column == "devinterp":
        return time_devinterp(case, repeats)
    cell = time_floor(case, repeats) if column == "floor" else time_library(column, case, repeats)
    return cell | {"peak_bytes": peak_bytes()}


def estimate(case: Case, **settings: Any) -> Callable[[], sj.LLCResult]:
    return functools.partial(
        sj.estimate_llc,
        jax.random.key(0),
        case.loss_fn,
        *jax.device_put(case.arrays()),
        num_chains=case.num_chains,
        num_steps=case.num_steps,
        batch_size=case.batch_size,
        localization=1.0,
        # With SGLD, the published estimator, which is what devinterp computes.
        baseline="start" if settings.get("sampler") else "mode",
        progress=False,
        **settings,
    )


def time_library(column: str, case: Case, repeats: int) -> Cell:
    """Whole calls, with their baseline, diagnostics and summary."""
    samplers = {
        "plain": sj.samplers.sgld(STEP_SIZE),
        "best": sj.samplers.sgld(STEP_SIZE, noise="rademacher"),
    }
    devices = None if column == "plain" else jax.devices()[: case.num_chains]
    call, results = estimate(case, sampler=samplers.get(column), nbeta=NBETA, devices=devices), []

    def run() -> sj.LLCResult:
        results.append(call())
        return results[-1]

    timing = timed(run, repeats)
    outcome = brief(results[-1])
    return _per_step(timing, case.num_chains * case.num_steps) | {
        "compile": timing.compile,
        "gradients_per_step": outcome["gradients"] / case.num_steps,
        "status": outcome["status"],
    }


def time_floor(case: Case, repeats: int) -> Cell:
    """The fastest way to take bare gradient steps, and the time to compile one."""
    weights, data = jax.device_put(case.arrays())
    step, rows = jax.jit(functools.partial(descend, case)), np.arange(case.batch_size)
    scans = _scans(case, weights, data)
    one, *timings = timed_each([lambda: step(weights, rows, data), *scans.values()], repeats)
    fastest = min(map(_per_step, timings, scans), key=lambda found: found["step"])
    return fastest | {"compile": one.compile}


def time_devinterp(case: Case, repeats: int) -> Cell:
    """The difference between a long and a short chain, which leaves its set-up out."""
    import torch

    from benchmarks.speed.torch_models import DEVICE, devinterp_chain

    chain = devinterp_chain(case, lr=STEP_SIZE, nbeta=NBETA, localization=1)

    def run(count: int) -> None:
        chain(num_draws=count)
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    steps = min(case.num_steps, 2000)
    with contextlib.redirect_stderr(io.StringIO()):
        short, long = timed_each([functools.partial(run, x) for x in (2, steps + 2)], repeats)
    return _per_step(long._replace(repeats=[x - short.median for x in long.repeats]), steps) | {
        "peak_bytes": torch.cuda.max_memory_allocated() if DEVICE == "cuda" else peak_bytes(),
        "versions": {name: importlib.metadata.version(name) for name in ("devinterp", "torch")},
        "device": DEVICE,
    }


def _per_step(timing: Timing, steps: int) -> Cell:
    return {"step": timing.median / steps, "repeats": [x / steps for x in timing.repeats]}


def descend(case: Case, weights: Weights, rows: Any, data: Any) -> Any:
    batch = jax.tree.map(lambda x: x[rows], data)
    with jax.default_matmul_precision("highest"):
        slope = jax.grad(lambda w: case.loss_fn(w, batch).mean())
        gradient = with_plain_convolutions(slope)(weights)
    return optax.tree.add_scale(weights, -STEP_SIZE, gradient)


def _scans(case: Case, weights: Weights, data: Any) -> dict[int, Callable[[], Any]]:
    """By their chain-steps: on batches chosen in advance, with one chain or several a device."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()[: case.num_chains]), ("chains",))
    weights, data = jax.device_put((weights, data), NamedSharding(mesh, P()))
    steps = max(case.num_steps // 2, 1)

    def run(weights: Weights, data: Any, rows: Any) -> Any:
        def chain(rows: Any) -> Any:
            return jax.lax.scan(lambda w, r: (descend(case, w, r, data), None), weights, rows)[0]

        return jax.vmap(chain)(rows) if len(rows) > 1 else chain(rows[0])

    spread = jax.shard_map(
        run, mesh=mesh, in_specs=(P(), P(), P("chains")), out_specs=P("chains"), check_vma=False
    )

    def scan(count: int) -> Callable[[], Any]:
        rows = np.random.default_rng(0).integers(case.n, size=(count, steps, case.batch_size))
        rows = jax.device_put(rows, NamedSharding(mesh, P("chains")))
        return functools.partial(jax.jit(spread), weights, data, rows)

    counts = {mesh.size, case.num_chains // mesh.size * mesh.size}
    return {count * steps: scan(count) for count in counts}
