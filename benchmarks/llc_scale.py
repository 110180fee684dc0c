"""Peak memory, growth of time with size, use of two cores, and the cost of low precision."""

import argparse
import functools
import multiprocessing
import os
import resource
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import simplicity_jax as sj
from benchmarks.common import classifiers
from benchmarks.common.measurements import brief, print_table, show
from benchmarks.common.speed_models import Case, loss_fn
from benchmarks.speed import timed
from simplicity_jax._src.dln.suite import Trial

USUAL = Case(width=160, batch_size=32, num_steps=400, num_chains=2)


def in_new_process(fn: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fn, *args).result()


def peak_bytes(width: int, options: dict[str, Any]) -> tuple[int, int]:
    """The bytes of the weights, and the most that this whole process held. Linux only."""
    weights = [jnp.eye(width) + 0 for _ in range(11)]
    data = tuple(np.random.default_rng(0).standard_normal((2, 16, width), np.float32))
    if step_size := options.pop("sgld", None):
        options["sampler"] = sj.samplers.sgld(step_size)
    settings: Any = {"num_chains": 1, "num_steps": 3, "batch_size": 8, "progress": False} | options
    with warnings.catch_warnings(action="ignore"):  # far too short to be ok
        sj.estimate_llc(jax.random.key(0), loss_fn, weights, data, **settings)
    return sum(w.nbytes for w in weights), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def memory() -> None:
    cases: list[tuple[str, int, dict[str, Any]]] = [
        ("SGLD", 3000, {"sgld": 1e-9}),
        ("SGLD, 2 chains", 3000, {"sgld": 1e-9, "num_chains": 2}),
        ("default", 3000, {"control_variates": False}),
        ("default, control variates", 3000, {"control_variates": True}),
        ("default, 30 steps", 900, {"control_variates": False, "num_steps": 30}),
        ("default, 300 steps", 900, {"control_variates": False, "num_steps": 300}),
    ]

    def row(name: str, width: int, options: dict[str, Any]) -> list[str]:
        size, peak = in_new_process(peak_bytes, width, options)
        return [name, f"{size / 4e6:.0f}M", f"{peak / 1e9:.2f}", f"{max(peak - 1e9, 0) / size:.1f}"]

    print_table(
        ["Run", "Weights", "Peak, GB", "Copies beyond 1 GB"], (row(*case) for case in cases)
    )


def seconds(case: Case, devices: Any = None) -> float:
    call = functools.partial(
        sj.estimate_llc,
        jax.random.key(0),
        loss_fn,
        *jax.device_put(case.arrays()),
        num_chains=case.num_chains,
        num_steps=case.num_steps,
        batch_size=case.batch_size,
        devices=devices,
        progress=False,
    )
    with warnings.catch_warnings(action="ignore"):
        return timed(call, repeats=2)[0]


def growth() -> None:
    larger = {
        "parameters": USUAL._replace(width=round(USUAL.width * 10**0.5)),
        "steps": USUAL._replace(num_steps=10 * USUAL.num_steps),
        "chains": USUAL._replace(num_chains=10 * USUAL.num_chains),
    }
    usual = seconds(USUAL)
    rows = ([name, f"{seconds(case) / usual:.1f}x"] for name, case in larger.items())
    print_table(["Ten times the", f"Time, against {usual:.2f} s"], rows)


def seconds_on_cores(count: int, num_steps: int) -> float:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])
    jax.config.update("jax_num_cpu_devices", count)
    case = USUAL._replace(num_chains=4, batch_size=128, num_steps=num_steps)
    return seconds(case, jax.devices("cpu"))


def cores() -> None:
    def row(num_steps: int) -> list[str]:
        one, two = (in_new_process(seconds_on_cores, count, num_steps) for count in (1, 2))
        return [f"{num_steps:,}", f"{one:.2f} s", f"{two:.2f} s", f"{one / two:.2f}x"]

    print_table(["Steps", "One core", "Two", "Gain"], map(row, (400, 4000)))


def precision() -> None:
    """The same chains at each precision. Only an accelerator has TF32 products."""
    variants: dict[str, dict[str, Any]] = {
        "float32": {},
        "bfloat16": {"compute_dtype": jnp.bfloat16},
    }
    if jax.default_backend() != "cpu":
        variants["TF32 products"] = {"matmul_precision": "tensorfloat32"}
    trial, data = Trial("1k", "smooth", seed=1, num_steps=4000), classifiers.digits()
    problems: dict[str, Callable[..., sj.LLCResult]] = {
        f"DLN, theory {float(trial.teacher().theory):g}": functools.partial(
            trial.estimate, trial.teacher()
        ),
        "digits MLP, gamma 10": functools.partial(
            sj.estimate_llc,
            jax.random.key(1),
            classifiers.cross_entropy,
            classifiers.train_classifier(0, data, (16,)),
            data,
            localization=10.0,
        ),
    }
    rows = (
        [name, *(show(brief(run(progress=False, **options))) for options in variants.values())]
        for name, run in problems.items()
    )
    print_table(["Problem", *variants], rows)


PARTS = {part.__name__: part for part in (memory, growth, cores, precision)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    for name in parser.parse_args().parts:
        PARTS[name]()


if __name__ == "__main__":
    main()
