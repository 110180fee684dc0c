"""Microseconds per chain-step of SGLD, beside a bare gradient step and beside devinterp.

Each column runs in a process of its own, because JAX fixes its devices when it starts.
"""

import argparse
import contextlib
import functools
import importlib.util
import io
import json
import math
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import simplicity_jax as sj
from benchmarks.common.measurements import print_table
from benchmarks.common.speed_models import Case, devinterp_chain, loss_fn

TABLE = {
    "768, 32": Case(16, 32, 10_000),
    "3k, 500": Case(32, 500, 2000),
    "97k, 32": Case(180, 32, 1000),
    "97k, 500": Case(180, 500, 240),
    "1M, 32": Case(576, 32, 160),
    "1M, 500": Case(576, 500, 80),
    "CNN, 64": Case(0, 64, 80),
}
ACCELERATOR_ROWS = {
    "3k, 32, 256 chains": Case(32, 32, 2000, num_chains=256),
    "100M, 500": Case(2500, 500, 160, depth=16, num_chains=1),
}
CASES = TABLE | ACCELERATOR_ROWS
STEP_SIZE, NBETA = 1e-7, 500.0


def timed(call: Callable[[], Any], repeats: int) -> tuple[float, float]:
    """The best time of a warm call, and how much longer the first call took."""
    seconds = []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        jax.block_until_ready(call())
        seconds.append(time.perf_counter() - started)
    return min(seconds[1:]), max(seconds[0] - min(seconds[1:]), 0)


def time_library(case: Case, repeats: int, tuned: bool) -> dict[str, float]:
    """Whole calls, with their baseline, diagnostics and summary."""
    call = functools.partial(
        sj.estimate_llc,
        jax.random.key(0),
        loss_fn,
        *jax.device_put(case.arrays()),
        sampler=sj.samplers.sgld(STEP_SIZE, noise="rademacher" if tuned else "gaussian"),
        nbeta=NBETA,
        num_chains=case.num_chains,
        num_steps=case.num_steps,
        batch_size=case.batch_size,
        devices=jax.devices() if tuned else None,
        progress=False,
    )
    seconds, compile_seconds = timed(call, repeats)
    return {"step": seconds / case.num_chains / case.num_steps, "compile": compile_seconds}


def gradient_step(weights: Any, rows: Any, data: Any) -> Any:
    batch = jax.tree.map(lambda x: x[rows], data)
    with jax.default_matmul_precision("highest"):
        gradient = jax.grad(lambda w: loss_fn(w, batch).mean())(weights)
    return optax.tree.add_scale(weights, -STEP_SIZE, gradient)


def time_floor(case: Case, repeats: int) -> dict[str, float]:
    """Gradient steps on batches chosen in advance, one chain or several on each device."""
    weights, data = case.arrays()
    mesh = jax.sharding.Mesh(np.array(jax.devices()[: case.num_chains]), ("chains",))
    weights, data = jax.device_put((weights, data), NamedSharding(mesh, P()))
    steps = max(case.num_steps // 2, 1)

    def run(weights: Any, data: Any, rows: Any) -> Any:
        def chain(rows: Any) -> Any:
            return jax.lax.scan(lambda w, r: (gradient_step(w, r, data), None), weights, rows)[0]

        return jax.vmap(chain)(rows) if len(rows) > 1 else chain(rows[0])

    spread = jax.shard_map(
        run, mesh=mesh, in_specs=(P(), P(), P("chains")), out_specs=P("chains"), check_vma=False
    )
    best = math.inf
    for count in {mesh.size, case.num_chains // mesh.size * mesh.size}:
        rows = np.random.default_rng(0).integers(case.n, size=(count, steps, case.batch_size))
        rows = jax.device_put(rows, NamedSharding(mesh, P("chains")))
        seconds, _ = timed(functools.partial(jax.jit(spread), weights, data, rows), repeats)
        best = min(best, seconds / count / steps)
    return {"step": best}


def time_plain_step(case: Case, repeats: int) -> dict[str, float]:
    """The CNN's floor: one jitted gradient step per call, since a loop would slow it."""
    weights, data = jax.device_put(case.arrays())
    step, rows = jax.jit(gradient_step), np.arange(case.batch_size)

    def run() -> Any:
        return functools.reduce(lambda w, _: step(w, rows, data), range(case.num_steps), weights)

    return {"step": timed(run, repeats)[0] / case.num_steps}


def time_devinterp(case: Case, repeats: int) -> dict[str, float]:
    """The difference between a long and a short chain, which leaves its set-up out."""
    chain = devinterp_chain(
        *case.arrays(), case.batch_size, lr=STEP_SIZE, nbeta=NBETA, localization=1
    )
    steps = min(case.num_steps, 2000)
    with contextlib.redirect_stderr(io.StringIO()):
        short, long = (
            timed(functools.partial(chain, num_draws=count), repeats)[0] for count in (2, steps + 2)
        )
    return {"step": (long - short) / steps}


def measure(column: str, case: Case, repeats: int) -> dict[str, float] | None:
    if column == "floor":
        return time_floor(case, repeats) if case.width else None
    if column == "plain step":
        return None if case.width else time_plain_step(case, repeats)
    if column == "devinterp":
        return time_devinterp(case, repeats) if importlib.util.find_spec("devinterp") else None
    return time_library(case, repeats, tuned=column == "best")


def measure_in_new_process(column: str, names: list[str], repeats: int) -> dict[str, Any]:
    environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    if column in ("best", "floor"):
        cores = os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1)
        environment["JAX_NUM_CPU_DEVICES"] = str(min(len(cores), 4))
    if column == "devinterp":
        environment["JAX_PLATFORMS"] = "cpu"  # leaves the accelerator's memory to PyTorch
    command = ["-m", "benchmarks.speed", "--column", column, "--repeats", str(repeats), "--rows"]
    output = subprocess.check_output([sys.executable, *command, *names], env=environment)
    return dict(json.loads(output.splitlines()[-1]))


def table_row(name: str, columns: dict[str, dict[str, Any]]) -> list[str]:
    plain, best, devinterp = (columns[c][name] for c in ("plain", "best", "devinterp"))
    floor = columns["floor"][name] or columns["plain step"][name]
    return [
        name,
        *(
            f"{1e6 * x['step']:,.1f}" if x else "not installed"
            for x in (devinterp, plain, best, floor)
        ),
        f"{devinterp['step'] / best['step']:.2f}x" if devinterp else "",
        f"{best['step'] / floor['step']:.2f}x",
        f"{plain['compile']:.1f}, {best['compile']:.1f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=CASES, default=list(TABLE), metavar="ROW")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--column", help="measure only this column, here, and print JSON")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "This LLC is not reliable")  # the runs are only timed
    rows, repeats = arguments.rows, max(arguments.repeats, 1)
    if arguments.column:
        print(json.dumps({name: measure(arguments.column, CASES[name], repeats) for name in rows}))
        return
    columns = {
        column: measure_in_new_process(column, rows, repeats)
        for column in ("devinterp", "plain", "best", "floor", "plain step")
    }
    header = ["Parameters, batch", "devinterp", "Plain call", "Best set-up", "Floor"]
    header += ["devinterp / best", "Best / floor", "Compile, s (plain, best)"]
    print_table(header, (table_row(name, columns) for name in rows))
    print(f"\nOn {jax.devices()[0].device_kind}, JAX {jax.__version__}. Best set-up: +-1 noise.")


if __name__ == "__main__":
    main()
