"""From the chains' records to a result. A direct call uses NumPy, which has nothing to compile."""

import warnings
from typing import Any

import jax
import numpy as np
from flax import struct
from jaxtyping import Array, PyTree

from simplicity_jax._src.core.checks import Scalar, is_float
from simplicity_jax._src.llc.chains.loop import Record
from simplicity_jax._src.llc.chains.schedule import Schedule, Window
from simplicity_jax._src.llc.judging import diagnostics, regime
from simplicity_jax._src.llc.judging.diagnostics import Kept
from simplicity_jax._src.llc.judging.status import Diagnostics, Status, judge
from simplicity_jax._src.llc.target import Reference, Target

_LATEST_START = 0.7  # share of the run
_FEW_DRAWS = 5
_SHORTEST_CLIMB = 64  # steps


class Facts(struct.PyTreeNode):
    """What is needed of the target to judge its chains."""

    known: Reference
    dimension: Any
    nbeta: Scalar
    scale_free: bool = struct.field(pytree_node=False)
    whole: bool = struct.field(pytree_node=False)  # every batch is all the data
    streamed: bool = struct.field(pytree_node=False)  # an inspection has the next step's batch


def facts_of(target: Target, scale_free: bool) -> Facts:
    known = target.reference.replace(table=None, gradient=None, stiffness=None)
    data, dimension = target.objective.data, target.objective.model.dimension
    streamed = data.source is None and not data.indexed
    return Facts(known, dimension, target.nbeta, scale_free, data.whole, streamed)


def summarize(record: Record, facts: Facts, schedule: Schedule, stop: int) -> dict[str, Any]:
    """The array fields of an `LLCResult` for a run that ends at `stop`."""
    given = schedule.window(stop), schedule.tolerance, not schedule.adapts
    if not isinstance(record.trace, np.ndarray):
        return jax.jit(_summarize, static_argnums=(2, 3, 4))(record, facts, *given)
    with warnings.catch_warnings(action="ignore"):  # of NaN, which the status reports
        return _summarize(record, jax.device_get(facts), *given)


def _summarize(
    record: Record, facts: Facts, window: Window, tolerance: float | None, steady: bool
) -> dict[str, Any]:
    record, known, dimension = _within(window, record), facts.known, facts.dimension
    xp, inspected, burn_in = record.trace.__array_namespace__(), record.inspections, window.start
    draws = record.trace[:, burn_in:].astype(float)
    # An equilibrium trace is near dimension / 2 at most, so this is reached only on the way to inf.
    kept = (draws < 1e4 * (dimension + 10)).all(1) & xp.isfinite(draws).all(1)
    kept &= xp.isfinite(inspected.distance[:, -1])
    draws = xp.where(kept[:, None], draws, 0)
    llc, stderr = draws.mean(1).mean(where=kept), diagnostics.standard_error(draws, kept)
    ess = diagnostics.effective_sample_size(draws, kept)
    # From few independent draws the error itself is unsure, as with Student's t.
    cautious = xp.maximum(stderr, diagnostics.coarse_error(draws, kept))
    cautious *= 1 + _FEW_DRAWS / xp.maximum(xp.nan_to_num(ess), 2 * _FEW_DRAWS)
    # A run that ended in format version 1, which measured no virial, keeps the result that it had.
    is_current = xp.isfinite(inspected.virial).any()
    stderr = xp.where(is_current, cautious, stderr)

    found = _diagnose(record, facts, window, steady, kept, llc, ess)
    meaning = regime.classify(llc, found, facts.scale_free)
    newer = ("climb", "temperature_slope", "slope_stderr", "relative_distance", "loss_share")
    found = found.replace(**{k: xp.where(is_current, getattr(found, k), np.nan) for k in newer})
    seen = {
        Status.NON_FINITE_LOSS: ~(known.finite_loss & xp.isfinite(record.baseline).all()),
        Status.NON_FINITE_GRADIENT: ~known.finite_gradient.all(),
        Status.DIVERGED: ~kept,
        Status.DIVERGENT_TRANSITIONS: record.tuned.get("divergent_transitions", 0) > 0,
    }
    status = judge(llc, stderr, found, seen, draws.shape[1], dimension, tolerance)

    def blank_diverged(x: Array) -> Array:
        rows = kept.reshape(-1, *[1] * (x.ndim - 1))
        return xp.where(rows, x, xp.asarray(np.nan, x.dtype)) if is_float(x) else x

    estimates = {"llc": llc, "stderr": stderr, "diagnostics": found}
    estimates["per_chain"] = blank_diverged(draws.mean(1))
    return jax.tree.map(lambda x: x.astype(record.trace.dtype), estimates) | {
        "trace": record.trace,
        "ok": (status == Status.OK).all(),
        "status": status,
        "regime": meaning,
        "observables": jax.tree.map(blank_diverged, record.observables),
        "tuned": record.tuned,
        "gradient_evaluations": (record.evaluations + known.evaluations).astype(int),
        "loss": record.baseline.mean() if known.mean_loss is None else known.mean_loss,
    }


def _diagnose(
    record: Record, facts: Facts, window: Window, steady: bool, kept: Kept, llc: Scalar, ess: Scalar
) -> Diagnostics:
    """`steady` is for a sampler whose burn-in has the dynamics of the rest."""
    xp, inspected = record.trace.__array_namespace__(), record.inspections
    trace = xp.where(kept[:, None], record.trace.astype(float), 0)
    draws, known, dimension = trace[:, window.start :], facts.known, facts.dimension

    def measured(x: Array) -> Array:
        return kept[:, None] & ~xp.isnan(x)

    def mean_error(x: Array) -> Scalar:
        return xp.sqrt(x.var(where=measured(x)) / xp.maximum(measured(x).sum() - 1, 1))

    def or_nan(x: Scalar | None) -> Scalar:
        return xp.asarray(np.nan if x is None else x)

    mean = jax.tree.map(lambda x: x.mean(where=measured(x)), inspected)
    error = jax.tree.map(mean_error, inspected)
    gaps = inspected.excess[:, :-1] - record.trace[:, np.array(window.inspection_steps[:-1], int)]
    if facts.whole or facts.streamed:
        gaps = xp.full((len(kept), 1), 0.0 if facts.whole else np.nan)
    variance, norm = regime.variance_without_batches(draws, kept, gaps), or_nan(known.norm)
    # A short kept part cannot show a slow climb, so the end of a long burn-in is read too.
    late = trace[:, min(window.start, int(_LATEST_START * window.stop)) :]
    climbs = steady and window.stop >= _SHORTEST_CLIMB
    return Diagnostics(
        diagnostics.split_rhat(draws, kept),
        ess,
        *diagnostics.drift(late, kept),
        distance=inspected.distance[:, -1],
        acceptance=mean.acceptance,
        step_bias=mean.step_bias,
        noise_bias=mean.noise_bias,
        descent=mean.descent,
        descent_stderr=error.descent,
        explored=mean.virial / dimension,
        explored_stderr=error.virial / dimension,
        quadratic_bound=or_nan(known.quadratic_bound),
        rounding=xp.abs(mean.rounding) + error.rounding + mean.blur,
        climb=diagnostics.climb(trace, kept) if climbs else or_nan(None),
        temperature_slope=1 - variance / llc,
        slope_stderr=regime.variance_error(variance, draws, kept, ess) / xp.abs(llc),
        relative_distance=inspected.distance[:, -1].mean(where=kept) / xp.where(norm, norm, np.nan),
        loss_share=llc / (facts.nbeta * or_nan(known.fall)),
    )


def _within(window: Window, record: Record) -> Record:
    def part(tree: PyTree, first: int, count: int) -> PyTree:
        return jax.tree.map(lambda x: x[:, first : first + count], tree)

    return record._replace(
        trace=record.trace[:, : window.stop],
        inspections=part(record.inspections, window.first_inspection, len(window.inspection_steps)),
        observables=part(record.observables, window.first_draw, window.num_draws),
    )
