"""Convergence statistics of (chain, draw) arrays. They equal NumPyro's, and run under jit."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from simplicity_jax.samplers._base import Scalar

Draws = Float[Array, "chain draw"]
Kept = Bool[Array, " chain"]

_BLOCKS = 32


def split_rhat(draws: Draws, kept: Kept) -> Scalar:
    """Gelman and Rubin's statistic over the halves of the `kept` chains."""
    half = draws.shape[1] // 2
    halves = jnp.concatenate([draws[:, :half], draws[:, draws.shape[1] - half :]])
    within, pooled = _variances(halves, jnp.tile(kept, 2))
    return jnp.sqrt(pooled / within)


def effective_sample_size(draws: Draws, kept: Kept) -> Scalar:
    """By Geyer's initial monotone sequence, over the `kept` chains."""
    length = draws.shape[1]
    spectrum = jnp.fft.rfft(draws - draws.mean(1, keepdims=True), 2 * length)
    autocovariance = jnp.fft.irfft(jnp.abs(spectrum) ** 2, 2 * length)[:, :length] / length
    within, pooled = _variances(draws, kept)
    correlation = 1 - (within - autocovariance.mean(0, where=kept[:, None])) / pooled
    correlation = correlation.at[0].set(1)
    pairs = correlation[:-1:2] + correlation[1::2]
    monotone = jax.lax.cummin(jnp.maximum(pairs[1:], 0))
    return kept.sum() * length / (2 * (pairs[:1].sum() + monotone.sum()) - 1)


def standard_error(draws: Draws, kept: Kept) -> Scalar:
    """Of the mean of all kept draws, allowing for autocorrelation and for chains that disagree."""

    def from_ess(x: Draws) -> Scalar:
        pooled = _variances(x, kept)[1]
        size = jnp.clip(effective_sample_size(x, kept), 1, kept.sum() * x.shape[1])
        return jnp.where(pooled == 0, 0, jnp.sqrt(pooled / size))

    block = draws.shape[1] // _BLOCKS
    if block < 2:
        return from_ess(draws)
    # Momentum makes the autocorrelation oscillate, and Geyer's sum stops at its first dip.
    # Block means do not oscillate.
    means = draws[:, -block * _BLOCKS :].reshape(len(draws), _BLOCKS, block).mean(2)
    return jnp.maximum(from_ess(draws), from_ess(means))


def drift(draws: Draws, kept: Kept) -> tuple[Scalar, Scalar]:
    """The mean of the second half less that of the first, and its standard error."""
    length, half = draws.shape[1], draws.shape[1] // 2
    change = (draws[:, length - half :].mean(1) - draws[:, :half].mean(1)).mean(where=kept)
    # A trend would pass for autocorrelation and so hide itself.
    trend = 2 * change * (jnp.arange(length) / length - 0.5)
    residual = draws - draws.mean(1, keepdims=True) - trend
    return change, 2 * standard_error(residual, kept)


def _variances(draws: Draws, kept: Kept) -> tuple[Scalar, Scalar]:
    """The variance within chains, and the pooled estimate of the true variance."""
    length, several = draws.shape[1], kept.sum() > 1
    within = draws.var(1, ddof=1).mean(where=kept)
    between = jnp.where(several, draws.mean(1).var(ddof=1, where=kept), 0)
    pooled = within * (length - 1) / length + between
    return jnp.where(several, within, pooled), pooled
