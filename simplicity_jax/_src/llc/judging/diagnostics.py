"""Convergence statistics of (chain, draw) arrays. They equal NumPyro's, in NumPy or in JAX."""

import numpy as np
from jaxtyping import Array, Bool, Float

from simplicity_jax._src.core.checks import Scalar

Draws = Float[Array, "chain draw"]
Kept = Bool[Array | np.ndarray, " chain"]

_BLOCKS = 32


def split_rhat(draws: Draws, kept: Kept) -> Scalar:
    """Gelman and Rubin's statistic over the halves of the `kept` chains."""
    xp = draws.__array_namespace__()
    half = draws.shape[1] // 2
    halves = xp.concatenate([draws[:, :half], draws[:, draws.shape[1] - half :]])
    within, pooled = _variances(halves, xp.tile(kept, 2))
    return xp.sqrt(pooled / within)


def effective_sample_size(draws: Draws, kept: Kept) -> Scalar:
    """By Geyer's initial monotone sequence, over the `kept` chains; NaN where that fails."""
    xp = draws.__array_namespace__()
    length = draws.shape[1]
    spectrum = xp.fft.rfft(draws - draws.mean(1, keepdims=True), 2 * length)
    autocovariance = xp.fft.irfft(xp.abs(spectrum) ** 2, 2 * length)[:, :length] / length
    within, pooled = _variances(draws, kept)
    correlation = 1 - (within - autocovariance.mean(0, where=kept[:, None])) / pooled
    correlation = xp.where(xp.arange(length) == 0, 1, correlation)
    pairs = correlation[:-1:2] + correlation[1::2]
    monotone = xp.minimum.accumulate(xp.maximum(pairs[1:], 0))
    steps_per_draw = 2 * (pairs[:1].sum() + monotone.sum()) - 1
    return xp.where(steps_per_draw > 0, kept.sum() * length / steps_per_draw, xp.nan)


def standard_error(draws: Draws, kept: Kept) -> Scalar:
    """Of the mean of all kept draws, allowing for autocorrelation and for chains that disagree."""
    xp = draws.__array_namespace__()

    def from_ess(x: Draws) -> Scalar:
        pooled = _variances(x, kept)[1]
        size = xp.clip(xp.nan_to_num(effective_sample_size(x, kept)), 1, kept.sum() * x.shape[1])
        return xp.where(pooled == 0, 0, xp.sqrt(pooled / size))

    block = draws.shape[1] // _BLOCKS
    if block < 2:
        return from_ess(draws)
    # Momentum makes the autocorrelation oscillate, and Geyer's sum stops at its first dip.
    # Block means do not oscillate.
    means = draws[:, -block * _BLOCKS :].reshape(len(draws), _BLOCKS, block).mean(2)
    return xp.maximum(from_ess(draws), from_ess(means))


def coarse_error(draws: Draws, kept: Kept) -> Scalar:
    """From the means of whole chains and of their thirds, which show the slowest changes."""
    xp, third = draws.__array_namespace__(), draws.shape[1] // 3
    thirds = draws[:, draws.shape[1] - 3 * third :].reshape(len(draws), 3, third).mean(2)
    variances = [
        thirds.var(ddof=1, where=kept[:, None]) / 3,
        draws.mean(1).var(ddof=1, where=kept),
    ]
    return xp.sqrt(xp.nan_to_num(xp.stack(variances), posinf=0).max() / kept.sum())


def drift(draws: Draws, kept: Kept) -> tuple[Scalar, Scalar]:
    """The mean of the second half less that of the first, and its standard error."""
    xp = draws.__array_namespace__()
    length, half = draws.shape[1], draws.shape[1] // 2
    change = (draws[:, length - half :].mean(1) - draws[:, :half].mean(1)).mean(where=kept)
    # A trend would pass for autocorrelation and so hide itself.
    trend = 2 * change * (xp.arange(length) / length - 0.5)
    residual = draws - draws.mean(1, keepdims=True) - trend
    return change, 2 * standard_error(residual, kept)


def climb(trace: Draws, kept: Kept) -> Scalar:
    """What the whole trace gained as the run doubled, if the gains do not fade; else 0.

    Where curvatures span decades, each doubling fills as many directions as the one before. That
    is too slow to show as a drift between the halves of the kept part.
    """
    xp, length = trace.__array_namespace__(), trace.shape[1]
    parts = [trace[:, length // (2 * k) : length // k] for k in (4, 2, 1)]
    first, second, last = (part.mean(where=kept[:, None]) for part in parts)
    error = xp.hypot(standard_error(parts[0], kept), standard_error(parts[2], kept))
    lasting = (last - first > 2.5 * error) & (last - second > (second - first) / 2)
    return xp.where(lasting, last - second, 0)


def _variances(draws: Draws, kept: Kept) -> tuple[Scalar, Scalar]:
    """The variance within chains, and the pooled estimate of the true variance."""
    xp = draws.__array_namespace__()
    length, several = draws.shape[1], kept.sum() > 1
    within = draws.var(1, ddof=1).mean(where=kept)
    between = xp.where(several, draws.mean(1).var(ddof=1, where=kept), 0)
    pooled = within * (length - 1) / length + between
    return xp.where(several, within, pooled), pooled
