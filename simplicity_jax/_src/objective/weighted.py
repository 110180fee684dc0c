"""Losses whose entries count unequally, as tokens and padding do."""

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, ArrayLike, Float

from simplicity_jax._src.core.checks import Scalar, is_float, widen


class Weighted(struct.PyTreeNode):
    losses: Float[Array, "batch ..."]
    weights: Float[Array, "batch ..."]

    def sums(self) -> tuple[Float[Array, " batch"], Float[Array, " batch"]]:
        """Each example's weighted loss, and its weight: NaN if any part of that is negative."""
        terms = jnp.where(self.weights == 0, 0, self.losses) * self.weights
        weights = jnp.where(self.weights < 0, jnp.nan, self.weights)
        return terms.reshape(len(terms), -1).sum(1), weights.reshape(len(terms), -1).sum(1)

    def mean(self) -> Scalar:
        """The loss of this batch alone, for training."""
        terms, weights = self.sums()
        return terms.sum() / weights.sum()


def weighted(losses: ArrayLike, weights: ArrayLike) -> Weighted:
    """What a `loss_fn` may return so that L is sum(w l) / sum(w) over all the data.

    That holds however the data fall into batches and microbatches. A loss of weight zero is
    ignored, even if it is NaN.

    Args:
      losses: (batch, ...), such as one for each token.
      weights: booleans or numbers from zero up, with the axes of `losses`; an axis of length one
        is repeated. They may depend on the batch, and not on the model's weights.

    Example:
      >>> losses = jnp.array([[1.0, 1.0, 1.0], [5.0, 9.0, 9.0]])
      >>> float(sj.weighted(losses, jnp.array([[1, 1, 1], [1, 0, 0]])).mean())
      2.0
    """
    values, given = widen(jnp.asarray(losses)), jnp.asarray(weights)
    if not is_float(values) or not values.ndim:
        raise ValueError("losses must be floats with one row per example, and not their mean.")
    pairs = zip(given.shape, values.shape, strict=False)
    if given.ndim != values.ndim or any(size not in (1, wanted) for size, wanted in pairs):
        raise ValueError(
            f"weights has shape {given.shape}, and losses {values.shape}. Give weights the same "
            "axes, with length one where they repeat."
        )
    return Weighted(values, jnp.broadcast_to(given.astype(values.dtype), values.shape))
