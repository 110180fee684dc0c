"""What a correctly computed estimate means."""

import enum

from jaxtyping import Array, Int

from simplicity_jax._src.core.checks import Scalar
from simplicity_jax._src.llc.judging.diagnostics import Draws, Kept
from simplicity_jax._src.llc.judging.status import Diagnostics

MAX_DISTANCE = 1.0
MAX_SHARE = 0.5
MAX_SLOPE = 0.75
# With a larger error, not even a slope of 1 lies two errors above the limit.
MAX_SLOPE_ERROR = (1 - MAX_SLOPE) / 2
UNSURE = (
    "The temperature slope is too noisy to tell LOCAL from CURVATURE_ONLY, though. First raise "
    "batch_size or num_steps."
)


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
    Regime.FAR: (
        "The chains left this minimum, or lost the function that it computes. Raise "
        "localization, or let sj.calibrate choose it."
    ),
    Regime.CURVATURE_ONLY: (
        "The localization holds the chains, and the loss hardly does, so the estimate is only "
        "nbeta times the mean rise of the loss nearby: nbeta tr(H) / (2 gamma), if the loss is "
        "quadratic there. Lower localization or raise nbeta, or let sj.calibrate choose."
    ),
}


def classify(llc: Scalar, found: Diagnostics, scale_free: bool) -> Int[Array, ""]:
    xp = found.distance.__array_namespace__()
    # A polynomial's minimum reaches out to any distance, and its loss has no ceiling at chance.
    left = (found.relative_distance > MAX_DISTANCE) & (not scale_free)
    far = left | (found.loss_share > (1 if scale_free else MAX_SHARE)) | xp.isnan(llc)
    flat = ~(curvature_slope(llc, found) <= MAX_SLOPE)
    return xp.select([far, flat], [int(Regime.FAR), int(Regime.CURVATURE_ONLY)], int(Regime.LOCAL))


def curvature_slope(llc: Scalar, found: Diagnostics) -> Scalar:
    """The temperature slope without the gradient at w*, which would pass for a power law.

    Where gamma dominates, that gradient takes twice `descent` off the trace's mean and adds as
    much to its variance.
    """
    xp = found.distance.__array_namespace__()
    tilt = 2 * xp.maximum(found.descent - found.descent_stderr, 0)
    variance = (1 - found.temperature_slope) * llc
    return xp.where(llc + tilt > 0, 1 - (variance - tilt) / (llc + tilt), 1)


def variance_without_batches(draws: Draws, kept: Kept, gaps: Draws) -> Scalar:
    """What the trace's variance would be on all the data, which is its covariance on two batches.

    `gaps` are differences between two batches at one position, or NaN. Taking their noise off the
    variance is unbiased. Neighbouring steps also have independent batches, and are many more, but
    the chain moves between them. The two estimates are weighted by their errors.
    """
    xp, rows, length = draws.__array_namespace__(), kept[:, None], draws.shape[1]
    centred = draws - draws.mean(1, keepdims=True)
    total, first, second = (
        (centred[:, lag:] * centred[:, : max(length - lag, 0)]).mean(where=rows) for lag in range(3)
    )
    paired = rows & xp.isfinite(gaps)
    noise = (gaps**2).mean(where=paired) / 2
    from_steps = first + (first - second) / 2
    step_error = (first - second) ** 2 / 9 + total**2 / (kept.sum() * length)
    # A few gaps can be small by chance, though not if neighbouring steps show little noise too.
    gap_error = 4 * noise * xp.maximum(noise, total - from_steps) / paired.sum()
    share = xp.nan_to_num(step_error / (step_error + gap_error), nan=0)
    variance = xp.where(share > 0, share * (total - noise) + (1 - share) * from_steps, from_steps)
    return xp.where(noise == 0, total, xp.clip(variance, 0, total))


def variance_error(variance: Scalar, draws: Draws, kept: Kept, ess: Scalar) -> Scalar:
    """The standard error of `variance_without_batches`: the chain's own, and the batches'."""
    xp, count = draws.__array_namespace__(), kept.sum() * draws.shape[1]
    noise = xp.maximum(draws.var(1).mean(where=kept) - variance, 0)
    # The covariances at two lags enter with the weights 3/2 and -1/2.
    from_batches = 2.5 * noise * (noise + 2 * variance) / count
    # The noise inflates `ess` by the factor by which it inflates the variance.
    from_chain = 2 * variance * (variance + noise) / xp.clip(xp.nan_to_num(ess), 1, count)
    return xp.sqrt(from_batches + from_chain)
