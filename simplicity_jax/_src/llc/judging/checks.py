"""From the evidence to each chain's status."""

from typing import Any

from jaxtyping import Array, Bool, Int

from simplicity_jax._src.core.checks import Scalar
from simplicity_jax._src.llc.judging.statistics import Draws, Kept, split_rhat, standard_error
from simplicity_jax._src.llc.judging.status import GRAVITY, Diagnostics, Status

# Shares of the estimate from which a fault counts. A long trace of a large model shows faults
# that are significant and yet too small to matter.
MAX_STDERR = 0.05  # so that two standard errors are within 10%
_MAX_BIAS = 0.07
_MAX_DESCENT = 0.25
_MAX_DRIFT = 0.02
_SMALLEST_SCALE = 0.1  # near zero, errors are judged against this instead
_MAX_UNFILLED, _MAX_SPILLED = 0.05, 0.04  # shares of the directions
_FEWEST_DRAWS = 20  # per chain; fewer show neither drift nor correlation
_MAX_RHAT = 1.2  # Brooks and Gelman, 1998


def scale_of(llc: Scalar) -> Scalar:
    return abs(llc).clip(_SMALLEST_SCALE)


def is_short_of_equilibrium(explored: Scalar, stderr: Scalar) -> Bool[Array, ""]:
    """Directions that look flat are not forgiven: in a singular model they curve further out."""
    return ~(explored + 2 * stderr >= 1 - _MAX_UNFILLED)


def have_not_mixed(distances: Draws, kept: Kept) -> Bool[Array, ""]:
    """Chains that keep to their own places can agree by chance, with too small a standard error.

    The trace hides that, since its fast directions swamp the slow ones. With many slow directions
    the places are all alike, and the distance is precise without mixing.
    """
    typical = distances.mean(where=kept[:, None])
    is_vague = standard_error(distances, kept) > MAX_STDERR * typical
    return is_vague & (split_rhat(distances, kept) > _MAX_RHAT)


def judge(
    llc: Scalar,
    stderr: Scalar,
    found: Diagnostics,
    seen: dict[Status, Any],
    num_draws: int,
    tolerance: float | None,
) -> Int[Array, " chain"]:
    """`seen` holds the faults that were read off the record."""
    xp, scale = found.distance.__array_namespace__(), scale_of(llc)
    descended = found.descent - 3 * found.descent_stderr > _MAX_DESCENT * (scale + found.descent)
    hot = found.step_bias + found.noise_bias > _MAX_BIAS * scale
    # Equilibrium is not enough, since a few weights out of many can carry the estimate.
    drifting = abs(found.drift) > xp.maximum(_MAX_DRIFT * abs(llc), 4 * found.drift_stderr)
    precise = (stderr <= MAX_STDERR * scale) & (not tolerance or stderr <= tolerance * abs(llc))
    faults = {
        Status.ROUNDING: found.rounding > _MAX_BIAS * scale,
        Status.NOT_A_MINIMUM: (llc < -2 * stderr - 1e-3) | descended,
        Status.STEP_TOO_LARGE: hot & (found.step_bias >= found.noise_bias),
        Status.NOISY_GRADIENTS: hot,
        Status.NOT_SETTLED: drifting | ~(found.mode_error <= _MAX_BIAS * scale),
        Status.OVERHEATED: found.explored - 2 * found.explored_stderr > 1 + _MAX_SPILLED,
        Status.UNEXPLORED: is_short_of_equilibrium(found.explored, found.explored_stderr),
        Status.IMPRECISE: ~precise | (num_draws < _FEWEST_DRAWS),
    }
    faulty = GRAVITY[:-1]
    flags = [faults.get(status, False) | seen.get(status, False) for status in faulty]
    conditions = [xp.broadcast_to(flag, found.distance.shape) for flag in flags]
    return xp.select(conditions, [int(status) for status in faulty], int(Status.OK))
