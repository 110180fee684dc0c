"""Whether an estimate can be trusted, and what to change if not."""

import enum
from typing import Any

from flax import struct
from jaxtyping import Array, Float, Int

from simplicity_jax._src.core.checks import Scalar
from simplicity_jax._src.objective.objective import NON_FINITE_GRADIENT, NON_FINITE_LOSS


class Status(enum.IntEnum):
    """The codes in `LLCResult.status`. A chain gets the gravest that applies."""

    OK = 0
    DIVERGED = 1
    NON_FINITE_LOSS = 2
    NOT_A_MINIMUM = 3
    STEP_TOO_LARGE = 4
    NOISY_GRADIENTS = 5
    NOT_SETTLED = 6
    IMPRECISE = 7
    NON_FINITE_GRADIENT = 8
    DIVERGENT_TRANSITIONS = 9
    UNEXPLORED = 10
    ROUNDING = 11
    OVERHEATED = 12

    @property
    def message(self) -> str:
        return _MESSAGES[self]


_MESSAGES = {
    Status.OK: "No problem was found.",
    Status.DIVERGED: "The chain diverged and is left out. Lower the sampler's step_size.",
    Status.NON_FINITE_LOSS: NON_FINITE_LOSS,
    Status.NON_FINITE_GRADIENT: NON_FINITE_GRADIENT,
    Status.DIVERGENT_TRANSITIONS: (
        "NUTS had divergent transitions after burn-in, so it may have missed part of the "
        "posterior. Raise target_acceptance or burn_in."
    ),
    Status.NOT_A_MINIMUM: (
        "The chains found a lower loss, so params is not a minimum. Train for longer, or raise "
        "localization to stay near it."
    ),
    Status.STEP_TOO_LARGE: "The chains run too hot. Lower the sampler's step_size.",
    Status.NOISY_GRADIENTS: (
        "Minibatch noise makes the chains run too hot. Raise batch_size, pass "
        "control_variates=True, or lower the sampler's step_size."
    ),
    Status.NOT_SETTLED: (
        "The chains have not settled. Raise num_steps and burn_in. The default sampler also "
        "moves faster with a larger batch_size, the others with a larger step_size."
    ),
    Status.UNEXPLORED: (
        "The loss curves in directions that the chains have hardly moved along, because others "
        "are far stiffer. Use the default sampler, centre and scale the inputs, or raise num_steps."
    ),
    Status.OVERHEATED: (
        "The chains spread further than the target allows, from a large step or from a scale "
        "that keeps adapting. Lower step_size, raise rmsprop_sgld's decay, or use the default."
    ),
    Status.ROUNDING: (
        "Rounding in the loss or the weights is too large a part of the estimate. Take constants "
        "out of the loss, leave compute_dtype out, or set jax_enable_x64 and pass params and data "
        "in float64."
    ),
    Status.IMPRECISE: (
        "The standard error is too large, or the run too short to tell. Raise num_steps or "
        "num_chains."
    ),
}


class Diagnostics(struct.PyTreeNode):
    """Evidence behind the status, from the steps after burn-in of chains that did not diverge.

    Attributes:
      rhat: split R-hat of the trace.
      ess: effective sample size of the trace; NaN where it is too short to have one.
      drift: the mean of the trace's second half, less that of its first.
      drift_stderr: the standard error of `drift`.
      distance: each chain's final Euclidean distance from w*.
      acceptance: the rate at which MALA would accept steps of this size.
      step_bias: by how much the finite step raises the estimate.
      noise_bias: by how much minibatch noise raises it.
      descent: by how much the slope of the loss at w* lowers it.
      descent_stderr: the standard error of `descent`.
      explored: the mean of (w - w*) . grad U over the number of weights; 1 at equilibrium.
      explored_stderr: the standard error of `explored`.
      quadratic_bound: a lower bound on `quadratic_llc`; NaN where it was too costly.
      rounding: by how much rounding may shift the estimate.
      climb: what the trace gained as the run doubled, where that does not fade. NaN for a
        sampler that adapts.
      temperature_slope: d log(llc) / d log(nbeta). 0 for a power law, 1 where gamma dominates.
      slope_stderr: the standard error of `temperature_slope`, mostly from the batches' noise.
      relative_distance: the mean of `distance` over the norm of the moving weights.
      loss_share: (E[L] - L(w*)) / (L(0) - L(w*)); NaN unless L(0) is above L(w*).

    `acceptance` and the two biases are NaN for a sampler that defines no `scales`. In an older
    file, what its release did not measure is NaN.
    """

    rhat: Scalar
    ess: Scalar
    drift: Scalar
    drift_stderr: Scalar
    distance: Float[Array, " chain"]
    acceptance: Scalar
    step_bias: Scalar
    noise_bias: Scalar
    descent: Scalar
    descent_stderr: Scalar
    explored: Scalar
    explored_stderr: Scalar
    quadratic_bound: Scalar
    rounding: Scalar
    climb: Scalar
    temperature_slope: Scalar
    relative_distance: Scalar
    loss_share: Scalar
    slope_stderr: Scalar


# Shares of the estimate from which a fault counts. A long trace of a large model shows faults
# that are significant and yet too small to matter.
_MAX_HEAT = 0.07
_MAX_SPREAD = 0.04
_MAX_STDERR = 0.07
_MAX_DESCENT = 0.25
_MAX_RHATS = ((1.05, 0.04), (1.2, 0.015))  # each with the standard error from which it counts
_MAX_CLIMB = 0.045
_FEWEST_DRAWS = 20  # per chain; fewer show neither drift nor correlation
_SHORT = 128  # draws; too few to show that unexplored directions are flat
# (share, standard errors). Even a slight climb counts once it is certain, because it can go on
# for many times the length of the run.
_MAX_DRIFTS = ((0.04, 4), (0.01, 6))
# Near zero, errors are judged against this instead.
_SMALLEST_SCALE = 0.1


def judge(
    llc: Scalar,
    stderr: Scalar,
    found: Diagnostics,
    seen: dict[Status, Any],
    num_draws: int,
    dimension: Scalar,
    tolerance: float | None,
) -> Int[Array, " chain"]:
    """`seen` holds the faults that need no statistics."""
    xp = found.distance.__array_namespace__()
    scale = xp.maximum(xp.abs(llc), _SMALLEST_SCALE)
    descended = found.descent - 3 * found.descent_stderr > _MAX_DESCENT * (scale + found.descent)
    hot = found.step_bias + found.noise_bias > _MAX_HEAT * scale
    limits = [xp.maximum(share * xp.abs(llc), z * found.drift_stderr) for share, z in _MAX_DRIFTS]
    drifting = xp.abs(found.drift) > xp.minimum(*limits)
    apart = xp.stack([(found.rhat > r) & (stderr > share * abs(llc)) for r, share in _MAX_RHATS])
    # A trace that never varies has no effective sample size, and needs none.
    unjudged = (xp.isnan(found.ess) | (num_draws < _FEWEST_DRAWS)) & (stderr != 0)
    # Unexplored directions may be flat, and the Hessian may overstate: it takes both signs.
    idle = dimension / 2 * (1 - found.explored - 1.5 * found.explored_stderr)
    missing = xp.minimum(idle, found.quadratic_bound - llc - 2 * stderr)
    unjudged |= (idle > _MAX_HEAT * scale) & xp.isnan(found.quadratic_bound) & (num_draws < _SHORT)
    climbing = (found.climb > _MAX_CLIMB * scale) & (idle > _MAX_HEAT * scale)
    # Whatever heats the chains, they then spread further than the target lets them.
    spilled = found.explored - 2 * found.explored_stderr > 1 + _MAX_SPREAD
    precise = (stderr <= _MAX_STDERR * scale) & (not tolerance or stderr <= tolerance * abs(llc))
    faults = seen | {
        Status.ROUNDING: found.rounding > _MAX_HEAT * scale,
        Status.NOT_A_MINIMUM: (llc < -2 * stderr - 1e-3) | descended,
        Status.STEP_TOO_LARGE: hot & (found.step_bias >= found.noise_bias),
        Status.NOISY_GRADIENTS: hot,
        Status.NOT_SETTLED: drifting | apart.any() | climbing,
        Status.OVERHEATED: spilled,
        Status.UNEXPLORED: missing > _MAX_HEAT * scale,
        Status.IMPRECISE: ~precise | unjudged,
    }
    conditions = [xp.broadcast_to(fault, found.distance.shape) for fault in faults.values()]
    return xp.select(conditions, [int(code) for code in faults], int(Status.OK))
