"""Whether an estimate can be trusted, and what to change if not."""

import enum

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from simplicity_jax.samplers._base import Scalar


class Status(enum.IntEnum):
    """The codes in `LLCResult.status`. A chain gets the first that applies."""

    OK = 0
    DIVERGED = 1
    NON_FINITE_LOSS = 2
    NOT_A_MINIMUM = 3
    STEP_TOO_LARGE = 4
    NOISY_GRADIENTS = 5
    NOT_SETTLED = 6
    IMPRECISE = 7

    @property
    def message(self) -> str:
        return _MESSAGES[self]


_MESSAGES = {
    Status.OK: "No problem was found.",
    Status.DIVERGED: "The chain diverged and is left out. Lower the sampler's step_size.",
    Status.NON_FINITE_LOSS: (
        "loss_fn is not finite at params. Look for NaN or inf in params and data, and for "
        "log(0) or a division by zero in loss_fn."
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
    Status.IMPRECISE: "The standard error is too large. Raise num_steps or num_chains.",
}


class Diagnostics(struct.PyTreeNode):
    """Evidence behind the status, from the steps after burn-in of chains that did not diverge.

    Attributes:
      rhat: split R-hat of the trace.
      ess: effective sample size of the trace.
      drift: the mean of the trace's second half, less that of its first.
      drift_stderr: the standard error of `drift`.
      distance: each chain's final Euclidean distance from w*.
      acceptance: the rate at which MALA would accept steps of this size.
      step_bias: by how much the finite step raises the estimate.
      noise_bias: by how much minibatch noise raises it.
      descent: by how much the slope of the loss at w* lowers it.
      descent_stderr: the standard error of `descent`.

    `acceptance` and the two biases are NaN for a sampler that defines no `scales`.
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


# Shares of the estimate from which a fault counts. A long trace of a large model shows faults
# that are significant and yet too small to matter.
_MAX_HEAT = 0.07
_MAX_SPREAD = 0.04
_MAX_STDERR = 0.09
_MAX_DESCENT = 0.25
_MAX_RHAT = 1.2
# (share, standard errors). Even a slight climb counts once it is certain, because it can go on
# for many times the length of the run.
_MAX_DRIFTS = ((0.04, 4), (0.01, 6))
# Near zero, errors are judged against this instead: the LLC of one weight with a quartic loss.
_SMALLEST_SCALE = 0.25


def judge(
    llc: Scalar, stderr: Scalar, found: Diagnostics, diverged: Bool[Array, " chain"], finite: Array
) -> Int[Array, " chain"]:
    scale = jnp.maximum(jnp.abs(llc), _SMALLEST_SCALE)
    descended = found.descent - 3 * found.descent_stderr > _MAX_DESCENT * (scale + found.descent)
    hot = found.step_bias + found.noise_bias > _MAX_HEAT * scale
    limits = [jnp.maximum(share * jnp.abs(llc), z * found.drift_stderr) for share, z in _MAX_DRIFTS]
    drifting = jnp.abs(found.drift) > jnp.minimum(*limits)
    apart = (found.rhat > _MAX_RHAT) & (stderr > _MAX_SPREAD * jnp.abs(llc))
    faults = {
        Status.NON_FINITE_LOSS: ~finite,
        Status.DIVERGED: diverged,
        Status.NOT_A_MINIMUM: (llc < -2 * stderr - 1e-3) | descended,
        Status.STEP_TOO_LARGE: hot & (found.step_bias >= found.noise_bias),
        Status.NOISY_GRADIENTS: hot,
        Status.NOT_SETTLED: drifting | apart,
        Status.IMPRECISE: ~(stderr <= _MAX_STDERR * scale),
    }
    conditions = [jnp.broadcast_to(fault, diverged.shape) for fault in faults.values()]
    return jnp.select(conditions, [int(code) for code in faults], int(Status.OK))
