"""From a run's log, and the facts around it, to a result."""

from typing import Any, NamedTuple

import jax
import numpy as np
from flax.core import FrozenDict
from jaxtyping import Array, Bool, Int, PyTree

from simplicity_jax._src.core.checks import Scalar, is_float
from simplicity_jax._src.llc.drive import Progress
from simplicity_jax._src.llc.judging import regime, statistics
from simplicity_jax._src.llc.judging.reading import MAX_BIAS, MAX_STDERR, Reading, read, scale_of
from simplicity_jax._src.llc.judging.result import ArrayFlags, LLCResult
from simplicity_jax._src.llc.judging.status import GRAVITY, Diagnostics, Status
from simplicity_jax._src.llc.plan import Plan
from simplicity_jax._src.llc.target import Log

_MAX_DESCENT = 0.25  # share of the estimate
_FEWEST_DRAWS = 20  # per chain; fewer show neither drift nor correlation


class Facts(NamedTuple):
    """Beside the log, all that a result needs. Differences of losses are times nbeta."""

    localization: Scalar
    relative: Bool[Array, ""]
    dimension: Scalar
    norm: Scalar
    fall: Scalar  # from L(0) to L(w*)
    loss: Scalar  # L(w*)
    loss_stderr: Scalar
    drop: Scalar  # from L(w*) to the mode
    drop_stderr: Scalar
    prior_rise: Scalar
    rounding: Scalar
    scale_free: Bool[Array, ""]
    exact_pass: Bool[Array, ""]
    moved: Bool[Array, " array"]
    finite_gradient: Bool[Array, " array"]
    forceless: Bool[Array, " array"]
    spent: Any  # gradients, before the run
    tuned: dict[str, Array]
    at_baseline: dict[str, PyTree]
    local_nbeta: Any = np.float32(0)  # see `LLCResult.local_nbeta`


def summarize(plan: Plan, progress: Progress, facts: Facts) -> LLCResult:
    schedule, clock, xp = plan.schedule, progress.clock, progress.log.__array_namespace__()
    start, steps = clock.first_kept, np.arange(schedule.num_steps)
    found = read(progress.log, start, clock.step, clock.cool_at, facts.dimension)
    if not plan.is_adaptive:
        # A short kept part cannot show a slow climb, so the end of a long burn-in is read too.
        late = read(
            progress.log, xp.minimum(start, 7 * clock.step // 10), clock.step, 0, facts.dimension
        )
        found = found._replace(drift=late.drift, drift_stderr=late.drift_stderr)
    drop_stderr = xp.hypot(facts.drop_stderr, found.mode_stderr)
    shift, stderr = 0 * facts.drop, found.stderr
    if plan.baseline == "start":
        shift, stderr = facts.drop, xp.hypot(stderr, drop_stderr)
    llc = found.llc - shift
    evidence = _diagnose(plan, progress, facts._replace(drop_stderr=drop_stderr), found, shift)
    status = _judge(plan, facts, found, llc, stderr, evidence, clock.step - start)

    steps = steps if plan.traced else steps[: clock.step]
    log = Log(*progress.log[..., : len(steps)])
    weights = xp.where((steps >= start) & (steps < clock.step) & found.kept[:, None], log.weight, 0)
    weights /= xp.where(found.kept, weights.sum(1), 1)[:, None]
    estimates = {
        "llc": llc,
        "raw_llc": found.llc - facts.drop,
        "stderr": stderr,
        "per_chain": statistics.chain_means(found.log.gap, found.log.weight) - shift,
        "trace": xp.where(
            steps < clock.step, log.gap - found.shown * xp.nan_to_num(log.heat) - shift, np.nan
        ),
        "step_weights": weights,
        "diagnostics": evidence,
        "loss": facts.loss,
        "nbeta": plan.nbeta,
        "localization": facts.localization,
    }
    tuned = {name: x[: plan.num_chains] for name, x in facts.tuned.items()}
    spared = 0 if plan.is_adaptive or plan.corrected else clock.burn_in  # at row 0
    shared = facts.spent + (clock.step - spared) * plan.layout.groups
    spent = shared // plan.num_chains + clock.step
    settings = plan.settings
    if not plan.traced:
        settings |= {"num_steps": int(clock.step), "burn_in": int(start)}
        settings |= {"relative": True} if facts.relative else {}
    ratio = regime.highest_ratio(found.llc, found.stderr, facts.prior_rise)
    names = plan.objective.model.array_names
    return LLCResult(
        **jax.tree.map(lambda x: xp.asarray(x, progress.log.dtype), estimates),
        ok=(status == Status.OK).all(),
        status=status,
        regime=regime.classify(found.llc, evidence.replace(prior_ratio=ratio), facts.scale_free),
        observables=_evenly_in_time(progress.draws, weights[:, schedule.burn_in :: schedule.thin])
        if progress.draws and not schedule.stretches
        else progress.draws,
        at_baseline=facts.at_baseline,
        gradient_evaluations=spent + tuned.pop("gradient_evaluations", 0 * status),
        tuned=tuned,
        relative=facts.relative,
        sampler=jax.tree.map(xp.asarray, plan.numbers),
        plan=jax.tree.map(xp.asarray, _choices(plan, facts)),
        census=ArrayFlags(facts.moved, facts.finite_gradient, facts.forceless, names),
        settings=FrozenDict(settings),
        local_nbeta=xp.asarray(
            facts.local_nbeta if plan.localization is None else np.nan, progress.log.dtype
        ),
    )


def _diagnose(
    plan: Plan, progress: Progress, facts: Facts, found: Reading, shift: Scalar
) -> Diagnostics:
    xp, log = progress.log.__array_namespace__(), found.log
    rise, distance = found.llc + abs(facts.drop), found.mean(log.distance)
    share, relative_distance = regime.shares(rise, distance, facts.fall, facts.norm)
    return Diagnostics(
        rhat=statistics.split_rhat(log.gap, log.weight),
        ess=statistics.effective_sample_size(log.gap, log.weight),
        drift=found.drift,
        drift_stderr=found.drift_stderr,
        distance=Log(*progress.log).distance[:, progress.clock.step - 1],
        acceptance=found.mean(log.acceptance),
        step_bias=found.mean(log.step_bias),
        noise_bias=found.shown * found.mean(log.heat)
        if plan.is_adaptive
        else found.mean(log.noise_bias),
        descent=found.mean(log.descent) + shift,
        descent_stderr=found.error(log.descent),
        explored=found.explored,
        explored_stderr=found.explored_stderr,
        rounding=facts.rounding,
        prior_ratio=xp.where(facts.prior_rise > 0, found.llc / facts.prior_rise, 1),
        relative_distance=relative_distance,
        loss_share=share,
        drop_stderr=facts.drop_stderr,
        loss_stderr=facts.loss_stderr,
    )


def _judge(
    plan: Plan,
    facts: Facts,
    found: Reading,
    llc: Scalar,
    stderr: Scalar,
    seen: Diagnostics,
    num_draws: Any,
) -> Int[Array, " chain"]:
    xp, scale = found.kept.__array_namespace__(), scale_of(llc)
    descended = seen.descent - 3 * seen.descent_stderr > _MAX_DESCENT * (scale + seen.descent)
    # The default sampler's is taken off the estimate.
    is_hot = (seen.step_bias + seen.noise_bias > MAX_BIAS * scale) & (not plan.is_adaptive)
    is_precise = (stderr <= MAX_STDERR * scale) & (stderr <= (plan.tolerance or np.inf) * scale)
    is_precise &= seen.drop_stderr <= MAX_STDERR * (scale + abs(facts.drop))
    divergences = facts.tuned.get("divergent_transitions", xp.zeros(plan.num_chains))
    faults = {
        Status.NON_FINITE_LOSS: ~xp.isfinite(facts.loss),
        Status.NON_FINITE_GRADIENT: ~facts.finite_gradient.all(),
        Status.NO_GRADIENT: facts.forceless.any(),
        Status.DIVERGED: ~found.kept,
        Status.DIVERGENT_TRANSITIONS: divergences[: plan.num_chains] > 0,
        Status.ROUNDING: seen.rounding > MAX_BIAS * scale,
        Status.NOT_A_MINIMUM: (llc < -2 * stderr - 1e-3) | descended,
        Status.STEP_TOO_LARGE: is_hot & (seen.step_bias >= seen.noise_bias),
        Status.NOISY_GRADIENTS: is_hot,
        Status.NOT_SETTLED: found.is_drifting,
        Status.OVERHEATED: found.is_overheated,
        Status.UNEXPLORED: found.is_unexplored,
        Status.IMPRECISE: ~is_precise | found.has_not_mixed | (num_draws < _FEWEST_DRAWS),
    }
    conditions = [xp.broadcast_to(faults[status], found.kept.shape) for status in GRAVITY[:-1]]
    return xp.select(conditions, [int(status) for status in GRAVITY[:-1]], int(Status.OK))


def _evenly_in_time(draws: dict[str, PyTree], weights: statistics.Draws) -> dict[str, PyTree]:
    """So that plain means and covariances of the draws are right. A diverged chain's are NaN."""
    xp, picks = weights.__array_namespace__(), statistics.resample(weights)

    def pick(x: Array) -> Array:
        x, kept = x[np.arange(len(x))[:, None], picks], weights.any(1)
        kept = kept.reshape(-1, *[1] * (x.ndim - 1))
        return xp.where(kept, x, xp.asarray(np.nan, x.dtype)) if is_float(x) else x

    return jax.tree.map(pick, draws)  # type: ignore[no-any-return]


def _choices(plan: Plan, facts: Facts) -> dict[str, Any]:
    mesh = plan.layout.placement.mesh
    return {
        "batch_size": plan.objective.data.batch_size,
        "control_variates": plan.corrected,
        "exact_pass": facts.exact_pass,
        "dimension": facts.dimension,
        "devices": mesh.size if mesh else 1,
        "chains_at_once": plan.layout.at_once,
    }
