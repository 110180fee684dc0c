"""Convergence statistics of (chain, draw) arrays. They work in NumPy and in JAX."""

import numpy as np
from jaxtyping import Array, Bool, Float

from simplicity_jax._src.core.checks import Scalar

Draws = Float[Array, "chain draw"]
Kept = Bool[Array | np.ndarray, " chain"]

_BATCHES = 12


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
    """Of the mean of all kept draws, by batch means, and widened as Student's t is.

    The batches are few and long, so that they show slow changes, and chains that disagree.
    """
    xp, (chains, length) = draws.__array_namespace__(), draws.shape
    each = _batches_per_chain(chains, length)
    means = draws[:, length % each :].reshape(chains, each, -1).mean(2)
    count = kept.sum() * each
    error = xp.sqrt(means.var(ddof=1, where=kept[:, None]) / count)
    return error * (1 + 1.5 / (count - 1))


def weighted_mean(
    draws: Draws, kept: Kept, weights: Float[Array, " chain"]
) -> tuple[Scalar, Scalar]:
    """With its standard error. Chains of little weight still raise that by disagreeing."""
    xp = draws.__array_namespace__()
    shares = xp.where(kept, weights / weights.mean(where=kept), 0)
    mean = (shares * draws.mean(1)).mean(where=kept)
    errors = (standard_error(x, kept) for x in (draws, shares[:, None] * (draws - mean)))
    return mean, xp.maximum(*errors)


def shared_variance(draws: Draws, kept: Kept) -> Scalar:
    """What noise that is common to the chains, and new at each step, adds to their mean's variance.

    Changes from step to step show it best, since they leave out each chain's slow wandering.
    """
    xp, changes = draws.__array_namespace__(), draws[:, 1:] - draws[:, :-1]
    changes = xp.where(kept[:, None], changes, 0) / kept.sum()
    between_chains = (changes.sum(0) ** 2).sum() - (changes**2).sum()
    return xp.maximum(between_chains, 0) / (2 * draws.shape[1] ** 2)


def drift(draws: Draws, kept: Kept) -> tuple[Scalar, Scalar]:
    """The mean of the second half less that of the first, and its standard error."""
    xp = draws.__array_namespace__()
    length, half = draws.shape[1], draws.shape[1] // 2
    change = (draws[:, length - half :].mean(1) - draws[:, :half].mean(1)).mean(where=kept)
    # A trend would pass for noise and so hide itself.
    trend = 2 * change * (xp.arange(length) / length - 0.5)
    # Each chain's own level drops out of the change. Taking it off costs one batch's freedom.
    each, rest = _batches_per_chain(*draws.shape), draws - trend - draws.mean(1, keepdims=True)
    return change, 2 * standard_error(rest, kept) * (each / max(each - 1, 1)) ** 0.5


def _batches_per_chain(chains: int, length: int) -> int:
    return min(max(-(-_BATCHES // chains), 2), length)


def _variances(draws: Draws, kept: Kept) -> tuple[Scalar, Scalar]:
    """The variance within chains, and the pooled estimate of the true variance."""
    xp = draws.__array_namespace__()
    length, several = draws.shape[1], kept.sum() > 1
    within = draws.var(1, ddof=1).mean(where=kept)
    between = xp.where(several, draws.mean(1).var(ddof=1, where=kept), 0)
    pooled = within * (length - 1) / length + between
    return xp.where(several, within, pooled), pooled
