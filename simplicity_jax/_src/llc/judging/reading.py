"""What a stretch of the log says, both while the chains run and when they are done."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool

from simplicity_jax._src.core.checks import Scalar
from simplicity_jax._src.llc.judging import statistics
from simplicity_jax._src.llc.target import Log, Rows, is_plausible

# Shares of the estimate from which a fault counts. A long trace of a large model shows faults
# that are significant and yet too small to matter.
MAX_STDERR = 0.05  # so that two standard errors are within 10%
MAX_BIAS = 0.07
_MAX_DRIFT = 0.02
SMALLEST_SCALE = 0.1  # near zero, errors are judged against this instead
_MAX_UNFILLED, _MAX_SPILLED = 0.05, 0.04  # shares of the directions
_CROSSED = 0.3  # share of the time that a matrix needs to move by its own spread
_MOST_SHOWN, _HEAT_ERROR = 1.1, 0.25  # of the heat: how much may be taken off, and its doubt
_MAX_RHAT = 1.2  # Brooks and Gelman, 1998


class Reading(NamedTuple):
    log: Log  # with a weight of zero wherever a step does not count
    kept: Bool[Array, " chain"]  # the chains that did not diverge
    shown: Scalar  # the share of the heat that was taken off the gap
    llc: Scalar
    stderr: Scalar
    drift: Scalar
    drift_stderr: Scalar
    explored: Scalar
    explored_stderr: Scalar
    accounted: Scalar  # what the biases that are judged in their own right add to `explored`

    def mean(self, draws: statistics.Draws) -> Scalar:
        return statistics.mean(draws, self.log.weight)

    def error(self, draws: statistics.Draws) -> Scalar:
        return statistics.standard_error(draws, self.log.weight)

    @property
    def mode_stderr(self) -> Scalar:
        """Of nbeta L at the cold row's mean. U is level there, so it is the localization's."""
        return self.llc.__array_namespace__().nan_to_num(self.error(self.log.mode_pull))

    @property
    def is_drifting(self) -> Bool[Array, ""]:
        """Equilibrium is not enough, since a few weights out of many can carry the estimate."""
        size = abs(self.drift)
        return (size > _MAX_DRIFT * abs(self.llc)) & (size > 4 * self.drift_stderr)

    @property
    def is_overheated(self) -> Bool[Array, ""]:
        return self.explored - self.accounted - 2 * self.explored_stderr > 1 + _MAX_SPILLED

    @property
    def is_unexplored(self) -> Bool[Array, ""]:
        is_short = is_short_of_equilibrium(self.explored, self.explored_stderr)
        return is_short | (self.steps_to_cross > (self.log.weight > 0).sum(1).max())

    @property
    def steps_to_cross(self) -> Scalar:
        """In fewer, some matrix has hardly moved from where the burn-in left it.

        It may have too few weights to show in `explored`, and still decide the estimate.
        """
        return _CROSSED / self.mean(1 / self.log.crossing)

    @property
    def has_not_mixed(self) -> Bool[Array, ""]:
        """Chains that keep to their own places can agree by chance, with too small an error.

        The trace hides that, since its fast directions swamp the slow ones. With many slow
        directions the places are all alike, and the distance is precise without mixing.
        """
        distance = self.log.distance
        is_vague = self.error(distance) > MAX_STDERR * self.mean(distance)
        return is_vague & (statistics.split_rhat(distance, self.log.weight) > _MAX_RHAT)


def read(rows: Rows, start: Any, stop: Any, cool_at: Any, dimension: Scalar) -> Reading:
    """Of the steps from `start` to `stop`. On the host it uses NumPy, which compiles nothing."""
    xp, (log, kept) = rows.__array_namespace__(), _window(rows, start, stop, dimension)
    # How much of the heat shows in the gap depends on the loss. Around the end of the warm phase
    # there was several times as much, which gives the slope down to none.
    warm = _window(rows, 3 * cool_at // 4, xp.minimum(5 * cool_at // 4, stop), dimension)[0]
    rise, more = (
        statistics.mean(hot, warm.weight) - statistics.mean(cool, log.weight)
        for hot, cool in ((warm.gap, log.gap), (warm.heat, log.heat))
    )
    shown = xp.where((more > 0) & (stop > cool_at), xp.clip(rise / more, 0, _MOST_SHOWN), 1)
    log = log._replace(gap=log.gap - shown * xp.nan_to_num(log.heat))
    llc, stderr = (fn(log.gap, log.weight) for fn in (statistics.mean, statistics.standard_error))
    # Stretches that are shorter than the chains' memory agree too well. A batch's noise is new at
    # every step, so it has no part in the product of neighbours.
    lagged = (log.gap - llc) * (xp.roll(log.gap, 1, 1) - llc)
    draws = (log.weight > 0).sum() * statistics.mean(1 / log.memory, log.weight)
    # A few draws show only part of the gap's variance, which is at most about the LLC.
    variance = statistics.mean(lagged, log.weight).clip(0) + 2 * abs(llc) / draws
    least = xp.sqrt(xp.minimum(variance, abs(llc)) / draws)
    doubt = _HEAT_ERROR * statistics.mean(log.heat, log.weight)
    return Reading(
        log,
        kept,
        shown,
        llc,
        xp.hypot(xp.fmax(stderr, least), xp.nan_to_num(doubt)),
        *statistics.drift(log.gap, log.weight),
        statistics.mean(log.explored, log.weight),
        statistics.standard_error(log.explored, log.weight),
        2 * xp.nan_to_num(statistics.mean(log.step_bias + log.noise_bias, log.weight)) / dimension,
    )


def _window(
    rows: Rows, start: Any, stop: Any, dimension: Scalar
) -> tuple[Log, Bool[Array, " chain"]]:
    """With weights of zero outside it, and for the chains that diverged; and which did not."""
    xp, steps = rows.__array_namespace__(), np.arange(rows.shape[2])
    if xp is np:
        rows, steps = rows[..., start:stop].astype(float), steps[start:stop]
    log, counts = Log(*rows), (steps >= start) & (steps < stop)
    kept = is_plausible(log.gap, dimension).all(1, where=counts)
    return log._replace(weight=xp.where(counts & kept[:, None], log.weight, 0)), kept


def scale_of(llc: Scalar) -> Scalar:
    return abs(llc).clip(SMALLEST_SCALE)


def is_short_of_equilibrium(explored: Scalar, stderr: Scalar) -> Bool[Array, ""]:
    """Directions that look flat are not forgiven: in a singular model they curve further out."""
    return ~(explored + 2 * stderr >= 1 - _MAX_UNFILLED)
