"""Three ways to the right answer: nbeta (E[L] - L(w*)), which is `raw_llc`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import simplicity_jax as sj
from benchmarks.common.reports import Results
from benchmarks.common.tables import judged, number

# Takes a key, loss_fn, params, data, gamma, nbeta, and whether this is a dry run.
Method = Callable[[Any, Any, Any, Any, float, float, bool], Results]


def closed_form(
    key: Any, loss_fn: Any, params: Any, data: Any, gamma: float, nbeta: float, tiny: bool
) -> Results:
    """For half the squared error of a linear model, at its optimum."""
    inputs = np.asarray(data[0], float)
    stiffness = nbeta * np.linalg.eigvalsh(inputs.T @ inputs / len(inputs))
    value = np.sum(stiffness / (stiffness + gamma)) / 2
    return {"source": "closed form", "value": value, "stderr": 0.0, "status": "OK"}


def gibbs(
    key: Any, loss_fn: Any, params: Any, data: Any, gamma: float, nbeta: float, tiny: bool
) -> Results:
    """For a teacher's regression, which has no noise, so that L(w*) = 0."""
    result = sj.dln.exact_llc(key, params, nbeta=nbeta, localization=gamma, num_sweeps=16)
    return {
        "source": "exact sampler",
        "value": float(result.llc),
        "stderr": float(result.stderr),
        "status": "OK" if result.ok else "NOT_SETTLED",
    }


def long_run(num_steps: int) -> Method:
    return functools.partial(_long_run, num_steps)


def _long_run(
    num_steps: int,
    key: Any,
    loss_fn: Any,
    params: Any,
    data: Any,
    gamma: float,
    nbeta: float,
    tiny: bool,
) -> Results:
    steps = 40 if tiny else num_steps
    result = sj.estimate_llc(
        key,
        loss_fn,
        params,
        data,
        localization=gamma,
        nbeta=nbeta,
        num_chains=2,
        num_steps=steps,
        burn_in=steps // 10,
        sampler=sj.samplers.adaptive(heat=0.005),
    )
    return judged(result) | {"source": f"2 x {steps:,} steps", "value": float(result.raw_llc)}


def pooled(runs: Sequence[Results]) -> Results:
    """Of independent runs of one method."""
    return {
        "source": runs[0]["source"] + f", {len(runs)} times" * (len(runs) > 1),
        "value": np.mean([number(run["value"]) for run in runs]),
        "stderr": np.linalg.norm([number(run["stderr"]) for run in runs]) / len(runs),
        "status": next((run["status"] for run in runs if run["status"] != "OK"), "OK"),
        "runs": runs,
    }
