"""Unit-variance noise in the shape of the weights."""

import math
from typing import Literal

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from simplicity_jax._src.core.backend import bulk_key, random_words
from simplicity_jax._src.objective.model import Weights

Noise = Literal["gaussian", "rademacher", "auto"]
NOISE_KINDS = ("gaussian", "rademacher", "auto")

# In a smaller model Gaussian draws cost little, and single weights can decide the loss.
_AUTO_SIGNS_FROM = 1024


def draw_noise(key: PRNGKeyArray, like: Weights, kind: Noise) -> Weights:
    noise = {}
    many = optax.tree.size(like) >= _AUTO_SIGNS_FROM
    keys = jax.random.split(key, len(like)) if len(like) > 1 else [key]
    for leaf_key, name in zip(map(bulk_key, keys), sorted(like), strict=True):
        leaf = like[name]
        if kind == "rademacher" or (kind == "auto" and many):
            noise[name] = _signs(leaf_key, leaf.shape).astype(leaf.dtype)
        else:
            noise[name] = jax.random.normal(leaf_key, leaf.shape, leaf.dtype)
    return noise


def _signs(key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "..."]:
    """+-1 from one random bit each; `jax.random.rademacher` spends 32."""
    # Words run along the last axis where it is long, which keeps the other axes' sharding.
    *rows, length = shape if shape and shape[-1] >= 32 else (math.prod(shape),)
    words = random_words(key, (*rows, -(-length // 32), 1))
    bits = (words >> jnp.arange(32, dtype=jnp.uint32)) & 1
    return jnp.where(bits, 1.0, -1.0).reshape(*rows, -1)[..., :length].reshape(shape)
