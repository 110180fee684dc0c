"""What a correctly computed estimate means."""

import enum
from typing import Any

import numpy as np
from jaxtyping import Array, Bool, Int

from simplicity_jax._src.core.checks import Scalar

MAX_DISTANCE, MAX_SHARE, MAX_PRIOR_RATIO = 1.0, 0.5, 0.75
_CLEAR_DISTANCE, _CLEAR_SHARE = 0.5, 0.1


class Regime(enum.IntEnum):
    """The codes in `LLCResult.regime`."""

    LOCAL = 0
    FAR = 1
    CURVATURE_ONLY = 2

    @property
    def message(self) -> str:
        return _MESSAGES[self]


_MESSAGES = {
    Regime.LOCAL: "The chains stay at this minimum, and the loss holds them there.",
    Regime.FAR: "The chains left this minimum, or lost the function that it computes.",
    Regime.CURVATURE_ONLY: (
        "The localization holds the chains, and the loss hardly does, so the estimate is only "
        "nbeta times the mean rise of the loss nearby: nbeta tr(H) / (2 gamma), if the loss is "
        "quadratic there."
    ),
}


def shares(rise: Any, distance: Any, fall: Any, norm: Any) -> tuple[Scalar, Scalar]:
    """The loss share and the relative distance. Each is NaN where it has nothing to go by."""
    xp = (rise + fall + norm).__array_namespace__()
    return rise / xp.where(fall > 0, fall, np.nan), distance / xp.where(norm > 0, norm, np.nan)


def is_far(share: Scalar, distance: Scalar, scale_free: Any) -> Bool[Array, ""]:
    """A scale-free minimum reaches out to any distance, and its loss has no ceiling at chance."""
    return (share > 1) | (((share > MAX_SHARE) | (distance > MAX_DISTANCE)) & ~scale_free)


def is_clear(share: Scalar, distance: Scalar, scale_free: Any) -> Bool[Array, ""]:
    """Well clear of FAR."""
    return ~((share > _CLEAR_SHARE) | ((distance > _CLEAR_DISTANCE) & ~scale_free))


def highest_ratio(llc: Scalar, stderr: Scalar, prior_rise: Scalar) -> Scalar:
    """The prior ratio to judge by. An estimate that is lost in its noise shows nothing LOCAL."""
    return llc.__array_namespace__().where(prior_rise > 0, (abs(llc) + stderr) / prior_rise, 1)


def classify(llc: Scalar, found: Any, scale_free: Any) -> Int[Array, ""]:
    """`found` has a `loss_share`, a `relative_distance` and a `prior_ratio`."""
    xp = llc.__array_namespace__()
    far = is_far(found.loss_share, found.relative_distance, scale_free) | xp.isnan(llc)
    flat = ~(found.prior_ratio <= MAX_PRIOR_RATIO)
    return xp.select([far, flat], [int(Regime.FAR), int(Regime.CURVATURE_ONLY)], int(Regime.LOCAL))
