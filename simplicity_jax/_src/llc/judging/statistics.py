"""Statistics of (chain, draw) arrays with a weight for each draw. They work in NumPy and in JAX.

Weights broadcast against the draws. A draw of weight zero, or of NaN, plays no part.
"""

from typing import Any

import numpy as np
from jaxtyping import Array, Float, Int

from simplicity_jax._src.core.checks import Scalar

Draws = Float[Array | np.ndarray, "chain draw"]

_STRETCHES = 12  # few and long, so that they show slow changes and chains that disagree
_SHORT_STRETCHES = 36


def mean(draws: Draws, weights: Any) -> Scalar:
    """Draws count by their weights within a chain, and the chains alike."""
    values, shares = _prepared(draws, weights)
    return (values * shares).sum() / shares.sum()


def chain_means(draws: Draws, weights: Any) -> Float[Array, " chain"]:
    values, shares = _prepared(draws, weights)
    return (values * shares).sum(1) / shares.sum(1)


def standard_error(draws: Draws, weights: Any) -> Scalar:
    """Of `mean`, by batch means, and widened as Student's t is.

    Long stretches of each chain show what is slow. Products between the chains' short stretches
    show the noise that they share through their batches.
    """
    values, shares = _prepared(draws, weights)
    xp, chains = _namespace(values), shares.sum()
    misses = (values - (values * shares).sum() / chains) * shares / chains
    count = (each := max(-(-_STRETCHES // len(values)), 2)) * chains
    own = (_stretch_sums(misses, shares, each) ** 2).sum() * count / (count - 1)
    short = _stretch_sums(misses, shares, _SHORT_STRETCHES)
    shared = xp.maximum((short.sum(0) ** 2).sum() - (short**2).sum(), 0)
    return xp.sqrt(own + shared) * (1 + 1.5 / (count - 1))


def drift(draws: Draws, weights: Any) -> tuple[Scalar, Scalar]:
    """The mean of the second half less that of the first, and its standard error."""
    values, shares = _prepared(draws, weights)
    time = _times(shares)
    change = mean(values, shares * (time >= 0.5)) - mean(values, shares * (time < 0.5))
    # A trend would pass for noise and so hide itself. Each chain's own level drops out too.
    rest = values - 2 * change * (time - 0.5) - (values * shares).sum(1, keepdims=True)
    each = max(-(-_STRETCHES // len(values)), 2)
    return change, 2 * standard_error(rest, shares) * (each / (each - 1)) ** 0.5


def split_rhat(draws: Draws, weights: Any) -> Scalar:
    """Gelman and Rubin's statistic over the halves of the chains. Draws count alike."""
    values, shares = _prepared(draws, weights)
    xp, counts = _namespace(values), shares > 0
    before, length = xp.cumsum(counts, 1), counts.sum(1, keepdims=True)
    halves = xp.concatenate([before <= length // 2, before > length - length // 2])
    within, pooled = _variances(xp.tile(values, (2, 1)), halves & xp.tile(counts, (2, 1)))
    return xp.sqrt(pooled / within)


def effective_sample_size(draws: Draws, weights: Any) -> Scalar:
    """By Geyer's initial monotone sequence; NaN where that fails. Draws count alike."""
    values, shares = _prepared(draws, weights)
    xp, counts, size = _namespace(values), shares > 0, values.shape[1]
    centred = xp.where(counts, values - chain_means(values, counts)[:, None], 0)
    power = xp.abs(xp.fft.rfft(centred, 2 * size)) ** 2
    autocovariance = xp.fft.irfft(power.sum(0), 2 * size)[:size] / counts.sum()
    within, pooled = _variances(values, counts)
    lags = xp.arange(size)
    correlation = xp.where(lags == 0, 1, 1 - (within - autocovariance) / pooled)
    correlation *= lags < counts.sum(1).max()
    pairs = correlation[:-1:2] + correlation[1::2]
    monotone = xp.minimum.accumulate(xp.maximum(pairs[1:], 0))
    steps_per_draw = 2 * (pairs[:1].sum() + monotone.sum()) - 1
    return xp.where(steps_per_draw > 0, counts.sum() / steps_per_draw, xp.nan)


def resample(weights: Draws) -> Int[Array, "chain draw"]:
    """The draws at even intervals of time, which count alike. Equal weights keep them all."""
    xp, count = _namespace(weights), weights.shape[1]
    ends = xp.cumsum(weights, 1)
    ends = ends / ends[:, -1:]  # `sum` rounds in another way, and could leave the last draw short
    found = xp.stack([xp.searchsorted(x, (np.arange(count) + 0.5) / count) for x in ends])
    return xp.where(xp.isnan(ends), np.arange(count), found)


def _namespace(x: Any) -> Any:
    return x.__array_namespace__()


def _prepared(draws: Draws, weights: Any) -> tuple[Draws, Draws]:
    """With zeros where nothing counts, and weights that add up to 1 in each chain that has any."""
    xp = _namespace(draws)
    weights = xp.where(xp.isnan(draws), 0, weights * xp.ones((), draws.dtype))
    total = weights.sum(1, keepdims=True)
    return xp.where(weights > 0, draws, 0), weights / xp.where(total > 0, total, 1)


def _times(shares: Draws) -> Draws:
    return _namespace(shares).cumsum(shares, 1) - shares / 2


def _stretch_sums(values: Draws, shares: Draws, count: int) -> Float[Array, "chain stretch"]:
    xp = _namespace(values)
    # One search serves all chains, since each has its own span of times.
    spans, edges = 2 * np.arange(len(values))[:, None], np.arange(count + 1) / count
    places = xp.searchsorted((_times(shares) + spans).ravel(), edges + spans)
    return xp.diff(xp.cumsum(xp.pad(values.ravel(), (1, 0)))[places])


def _variances(values: Draws, counts: Any) -> tuple[Scalar, Scalar]:
    """The variance within chains, and the pooled estimate of the true variance."""
    xp, length, chains = _namespace(values), counts.sum(1).max(), counts.any(1).sum()
    means = chain_means(values, counts)[:, None]
    within = mean((values - means) ** 2, counts) * length / (length - 1)
    between = mean((means - mean(means, 1)) ** 2, 1) * chains / xp.maximum(chains - 1, 1)
    pooled = within * (length - 1) / length + between
    return xp.where(chains > 1, within, pooled), pooled
