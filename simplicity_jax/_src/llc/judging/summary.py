"""From the chains' record to a result. A direct call uses NumPy, which has nothing to compile."""

import warnings
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, PyTree

from simplicity_jax._src.core.checks import Scalar, is_float
from simplicity_jax._src.llc.judging import regime, statistics
from simplicity_jax._src.llc.judging.checks import have_not_mixed, judge
from simplicity_jax._src.llc.judging.statistics import Kept
from simplicity_jax._src.llc.judging.status import Diagnostics, Status
from simplicity_jax._src.llc.preparation.survey import Survey
from simplicity_jax._src.llc.schedule import Window

Record = dict[str, dict[str, PyTree]]  # log to name to arrays with the axes (chain, slot, ...)
_LATEST_START = 0.7  # share of the run


class Facts(NamedTuple):
    """What is needed of the target to judge its chains."""

    survey: Survey
    nbeta: Scalar
    dimension: Scalar
    norm: Scalar
    sampling_bias: Scalar  # the share of the estimate that comes from a pass over only a sample
    shares_batches: Any  # whether all chains take the same


def summarize(
    record: Record, facts: Facts, window: Window, tolerance: float | None
) -> dict[str, Any]:
    """Array fields of an `LLCResult`."""
    if not isinstance(record["trace"]["excess"], np.ndarray):
        return jax.jit(_summarize, static_argnums=(2, 3))(record, facts, window, tolerance)
    with warnings.catch_warnings(action="ignore"):  # of NaN, which the status reports
        return _summarize(record, jax.device_get(facts), window, tolerance)


def _summarize(
    record: Record, facts: Facts, window: Window, tolerance: float | None
) -> dict[str, Any]:
    record, survey = _within(window, record), facts.survey
    trace, baseline = record["trace"]["excess"], record["trace"]["baseline"]
    xp = trace.__array_namespace__()
    # Where the steps take TF32 products, the float32 losses of the looks set the trace's level.
    trace = (
        trace + xp.nan_to_num(record["looks"]["correction"], posinf=0, neginf=0).mean(1)[:, None]
    )
    draws = trace[:, window.start :].astype(float)
    # An equilibrium trace is near dimension / 2 at most, so this is reached only on the way to inf.
    kept = (draws < 1e4 * (facts.dimension + 10)).all(1) & xp.isfinite(draws).all(1)
    kept &= xp.isfinite(record["looks"]["distance"][:, -1])
    draws = xp.where(kept[:, None], draws, 0)
    tuned = {name: x[:, 0] for name, x in record["tuned"].items()}
    # A chain that shortens its step in a stiff place spends more steps there than it belongs.
    power = xp.where(survey.wishes["weigh chains"], 0.5, 0)
    paces = tuned.get("step_size", xp.ones(len(kept))) ** power
    llc, stderr = statistics.weighted_mean(draws, kept, paces)
    stderr = xp.sqrt(stderr**2 + facts.shares_batches * statistics.shared_variance(draws, kept))
    found = _diagnose(record, facts, window, kept, llc)
    seen = {
        Status.NON_FINITE_LOSS: ~(survey.finite_loss & xp.isfinite(baseline).all()),
        Status.NON_FINITE_GRADIENT: ~survey.finite_gradient.all(),
        Status.NO_GRADIENT: survey.forceless.any(),
        Status.DIVERGED: ~kept,
        Status.DIVERGENT_TRANSITIONS: tuned.get("divergent_transitions", 0) > 0,
        Status.IMPRECISE: have_not_mixed(record["looks"]["distance"], kept),
    }
    status = judge(llc, stderr, found, seen, draws.shape[1], tolerance)

    def blank_diverged(x: Array) -> Array:
        rows = kept.reshape(-1, *[1] * (x.ndim - 1))
        return xp.where(rows, x, xp.asarray(np.nan, x.dtype)) if is_float(x) else x

    sampled_loss = baseline.mean() + survey.drop / facts.nbeta
    estimates = {
        "llc": llc,
        "raw_llc": llc - survey.drop,
        "stderr": stderr,
        "per_chain": blank_diverged(draws.mean(1)),
        "diagnostics": found,
        "loss": xp.where(xp.isnan(survey.loss), sampled_loss, survey.loss),
    }
    return jax.tree.map(lambda x: x.astype(trace.dtype), estimates) | {
        "trace": trace,
        "ok": (status == Status.OK).all(),
        "status": status,
        "regime": regime.classify(llc, found, survey.scale_free),
        "observables": jax.tree.map(blank_diverged, record.get("observables", {})),
        "at_baseline": jax.tree.map(lambda x: x[0, 0], record.get("at_baseline", {})),
        "tuned": tuned,
    }


def _diagnose(record: Record, facts: Facts, window: Window, kept: Kept, llc: Scalar) -> Diagnostics:
    xp, survey, looks = llc.__array_namespace__(), facts.survey, record["looks"]
    trace = xp.where(kept[:, None], record["trace"]["excess"].astype(float), 0)
    # A sampler that cools to offset the batches' heat leaves the flat directions that much colder.
    filled = looks["explored"] + looks["cooling"] * (looks["explored"].mean() < 1)
    readings = looks | record["anchor"] | record["step"] | {"explored": filled}

    def measured(x: Array) -> Array:
        return kept[:, None] & ~xp.isnan(x)

    def mean_error(x: Array) -> Scalar:
        return xp.sqrt(x.var(where=measured(x)) / xp.maximum(measured(x).sum() - 1, 1))

    mean = {name: x.mean(where=measured(x)) for name, x in readings.items()}
    rise = llc + abs(survey.drop)
    share, distance = regime.shares(
        rise, mean["distance"], facts.nbeta, survey.fall.value, facts.norm
    )
    # A short kept part cannot show a slow climb, so the end of a long burn-in is read too.
    late = trace[:, min(window.start, int(_LATEST_START * window.stop)) :]
    return Diagnostics(
        statistics.split_rhat(trace[:, window.start :], kept),
        statistics.effective_sample_size(trace[:, window.start :], kept),
        *statistics.drift(late, kept),
        distance=looks["distance"][:, -1],
        acceptance=mean["acceptance"],
        step_bias=mean["step_bias"],
        noise_bias=mean["noise_bias"] + facts.sampling_bias * abs(llc),
        descent=mean["descent"],
        descent_stderr=mean_error(readings["descent"]),
        mode_error=survey.mode_error,
        explored=mean["explored"],
        explored_stderr=statistics.standard_error(xp.nan_to_num(filled), kept),
        rounding=abs(mean["rounding"]) + mean_error(readings["rounding"]) + mean["blur"],
        prior_ratio=xp.where(survey.prior.value > 0, llc / survey.prior.value, 1),
        relative_distance=distance,
        loss_share=share,
    )


def _within(window: Window, record: Record) -> Record:
    slots = {"trace": range(window.stop), "looks": window.looks, "observables": window.draws}
    slots |= dict.fromkeys(("anchor", "step"), window.inspections)
    return record | {
        log: jax.tree.map(lambda x, part=part: x[:, part.start : part.stop], record[log])
        for log, part in slots.items()
        if log in record
    }
