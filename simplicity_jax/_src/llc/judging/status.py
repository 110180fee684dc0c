"""Whether an estimate can be trusted, and the evidence."""

import enum
from typing import Any

import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, Float

from simplicity_jax._src.core.checks import Scalar
from simplicity_jax._src.objective.objective import (
    NO_GRADIENT,
    NON_FINITE_GRADIENT,
    NON_FINITE_LOSS,
)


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
    NO_GRADIENT = 13

    @property
    def message(self) -> str:
        return _MESSAGES[self]


_MESSAGES = {
    Status.OK: "No problem was found.",
    Status.DIVERGED: "The chain diverged and is left out.",
    Status.NON_FINITE_LOSS: NON_FINITE_LOSS,
    Status.NON_FINITE_GRADIENT: NON_FINITE_GRADIENT,
    Status.NO_GRADIENT: NO_GRADIENT,
    Status.DIVERGENT_TRANSITIONS: (
        "NUTS had divergent transitions after burn-in, so it may have missed part of the posterior."
    ),
    Status.NOT_A_MINIMUM: "The chains fell below their baseline, so that is not a minimum.",
    Status.STEP_TOO_LARGE: "The step makes the chains run too hot.",
    Status.NOISY_GRADIENTS: "Minibatch noise shifts the estimate.",
    Status.NOT_SETTLED: "The trace has not settled.",
    Status.UNEXPLORED: "The chains have not reached equilibrium: they fill too few directions.",
    Status.OVERHEATED: "The chains spread further than the target allows.",
    Status.ROUNDING: "Rounding in the loss or the weights is too large a part of the estimate.",
    Status.IMPRECISE: "The standard error is too large, or the run too short to tell.",
}
# The gravest first.
GRAVITY = (
    Status.NON_FINITE_LOSS,
    Status.NON_FINITE_GRADIENT,
    Status.NO_GRADIENT,
    Status.DIVERGED,
    Status.DIVERGENT_TRANSITIONS,
    Status.ROUNDING,
    Status.NOT_A_MINIMUM,
    Status.STEP_TOO_LARGE,
    Status.NOISY_GRADIENTS,
    Status.NOT_SETTLED,
    Status.OVERHEATED,
    Status.UNEXPLORED,
    Status.IMPRECISE,
    Status.OK,
)


def gravest(codes: ArrayLike) -> Status:
    return next(status for status in GRAVITY if np.any(np.asarray(codes) == status))


class Diagnostics(struct.PyTreeNode):
    """Evidence behind the status, from the steps after burn-in of chains that did not diverge.

    Attributes:
      rhat: split R-hat of the trace.
      ess: effective sample size of the trace; NaN where it is too short to have one.
      drift: the mean of the trace's second half, less that of its first.
      drift_stderr: the standard error of `drift`.
      distance: each chain's final Euclidean distance from w*.
      acceptance: the rate at which MALA would accept steps of this size.
      step_bias: by how much the finite step raises the estimate; exact on a quadratic.
      noise_bias: by how much minibatch noise raises it. The default sampler has taken that off.
      descent: by how much the slope that is left at the baseline lowers it.
      descent_stderr: the standard error of `descent`.
      explored: the mean of (w - m) . grad U over the number of weights; 1 at equilibrium.
      explored_stderr: the standard error of `explored`.
      rounding: by how much rounding may shift the estimate.
      prior_ratio: the estimate over what the localization alone would give; 1 if gamma dominates.
      relative_distance: the chains' mean distance from w* over the norm of the moving weights.
      loss_share: the estimate, with the drop from w* to the mode, over nbeta (L(0) - L(w*)); NaN
        unless L(0) is above L(w*).
      drop_stderr: the standard error of `llc` less `raw_llc`.
      loss_stderr: that of `loss`; zero unless it is from a sample of the data.
      earlier: in a file of an older release, what only that release measured.

    `acceptance` and the two biases are NaN for a sampler that defines no `scales`, and `acceptance`
    for the default one. In an older file, what its release did not measure is NaN.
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
    rounding: Scalar
    prior_ratio: Scalar
    relative_distance: Scalar
    loss_share: Scalar
    drop_stderr: Scalar
    loss_stderr: Scalar
    earlier: dict[str, Scalar] = struct.field(default_factory=dict)

    def by_name(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "earlier"} | self.earlier
