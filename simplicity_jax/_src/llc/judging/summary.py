"""From the chains' records to a result. A direct call uses NumPy, which has nothing to compile."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.core import FrozenDict
from jaxtyping import Array

from simplicity_jax._src.core.checks import Scalar, is_float
from simplicity_jax._src.llc.chains.loop import Record
from simplicity_jax._src.llc.judging import diagnostics
from simplicity_jax._src.llc.judging.result import Census, LLCResult
from simplicity_jax._src.llc.judging.status import Diagnostics, Status, judge
from simplicity_jax._src.llc.target import Reference, Target

_LATEST_START = 0.7  # share of the run


def summarize(
    record: Record, target: Target, given: dict[str, Any], settings: FrozenDict[str, Any]
) -> LLCResult:
    """`given` holds the sampler's numeric arguments."""
    objective, reference = target.objective, target.reference
    known = reference.replace(table=None, gradient=None, stiffness=None), objective.model.dimension
    census = Census(objective.moving, reference.finite_gradient, objective.model.array_names)
    described = {"nbeta": target.nbeta, "localization": target.localization, "census": census}
    if isinstance(record.trace, np.ndarray):
        with warnings.catch_warnings(action="ignore"):  # of NaN, which the status reports
            fields = _summarize(record, *jax.device_get(known), settings["burn_in"])
        fields = jax.device_put(fields | jax.device_get(described | {"sampler": given}))
    else:
        fields = jax.jit(_summarize, static_argnums=3)(record, *known, settings["burn_in"])
        fields |= described | {"sampler": jax.tree.map(jnp.asarray, given)}
    return LLCResult(**fields, settings=settings)


def _summarize(record: Record, known: Reference, dimension: Scalar, burn_in: int) -> dict[str, Any]:
    xp, inspected = record.trace.__array_namespace__(), record.inspections
    draws = record.trace[:, burn_in:].astype(float)
    # An equilibrium trace is near dimension / 2 at most, so this is reached only on the way to inf.
    kept = (draws < 1e4 * (dimension + 10)).all(1) & xp.isfinite(draws).all(1)
    kept &= xp.isfinite(inspected.distance[:, -1])
    draws = xp.where(kept[:, None], draws, 0)
    llc, stderr = draws.mean(1).mean(where=kept), diagnostics.standard_error(draws, kept)
    # A run that ended in format version 1, which measured no virial, keeps the error that it had.
    stderr = xp.maximum(
        stderr, diagnostics.coarse_error(draws, kept) * xp.isfinite(inspected.virial).any()
    )

    mean = jax.tree.map(lambda x: x.mean(where=kept[:, None]), inspected)
    degrees = xp.maximum(kept.sum() * inspected.descent.shape[1] - 1, 1)
    error = jax.tree.map(lambda x: xp.sqrt(x.var(where=kept[:, None]) / degrees), inspected)
    # A short kept part cannot show a slow climb, so the end of a long burn-in is read too.
    late = record.trace[:, min(burn_in, int(_LATEST_START * record.trace.shape[1])) :]
    found = Diagnostics(
        diagnostics.split_rhat(draws, kept),
        diagnostics.effective_sample_size(draws, kept),
        *diagnostics.drift(xp.where(kept[:, None], late.astype(float), 0), kept),
        distance=inspected.distance[:, -1],
        acceptance=mean.acceptance,
        step_bias=mean.step_bias,
        noise_bias=mean.noise_bias,
        descent=mean.descent,
        descent_stderr=error.descent,
        explored=mean.virial / dimension,
        explored_stderr=error.virial / dimension,
        quadratic_bound=xp.asarray(
            np.nan if known.quadratic_bound is None else known.quadratic_bound
        ),
        rounding=xp.abs(mean.rounding) + error.rounding + mean.blur,
    )
    seen = {
        Status.NON_FINITE_LOSS: ~(known.finite_loss & xp.isfinite(record.baseline).all()),
        Status.NON_FINITE_GRADIENT: ~known.finite_gradient.all(),
        Status.DIVERGED: ~kept,
        Status.DIVERGENT_TRANSITIONS: record.tuned.get("divergent_transitions", 0) > 0,
    }
    status = judge(llc, stderr, found, seen, draws.shape[1], dimension)

    def blank_diverged(x: Array) -> Array:
        rows = kept.reshape(-1, *[1] * (x.ndim - 1))
        return xp.where(rows, x, xp.asarray(np.nan, x.dtype)) if is_float(x) else x

    estimates = {"llc": llc, "stderr": stderr, "diagnostics": found}
    estimates["per_chain"] = blank_diverged(draws.mean(1))
    return jax.tree.map(lambda x: x.astype(record.trace.dtype), estimates) | {
        "trace": record.trace,
        "ok": (status == Status.OK).all(),
        "status": status,
        "observables": jax.tree.map(blank_diverged, record.observables),
        "tuned": record.tuned,
        "gradient_evaluations": (record.evaluations + known.evaluations).astype(int),
        "loss": record.baseline.mean() if known.mean_loss is None else known.mean_loss,
    }
