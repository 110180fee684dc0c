"""Unit-variance noise in the shape of the weights."""

import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from simplicity_jax._src.core.backend import bulk_key, random_words
from simplicity_jax._src.core.control import when
from simplicity_jax._src.objective.model import Weights

Noise = Literal["gaussian", "rademacher", "auto"]
NOISE_KINDS = ("gaussian", "rademacher", "auto")

# In a smaller model Gaussian draws cost little, and single weights can decide the loss.
_AUTO_SIGNS_FROM = 1024


def draw_noise(key: PRNGKeyArray, like: Weights, kind: Noise, dimension: Any = 0) -> Weights:
    """`dimension`, the number of weights that move, decides what "auto" is."""
    if kind == "auto":
        is_many = optax.tree.size(like) >= _AUTO_SIGNS_FROM and dimension >= _AUTO_SIGNS_FROM
        draw = functools.partial(draw_noise, key, like)
        return when(is_many, lambda: draw("rademacher"), lambda: draw("gaussian"))
    keys = jax.random.split(key, len(like)) if len(like) > 1 else [key]
    return {
        name: _DRAWS[kind](bulk_key(leaf_key), like[name].shape, like[name].dtype)
        for leaf_key, name in zip(keys, sorted(like), strict=True)
    }


def _signs(key: PRNGKeyArray, shape: tuple[int, ...], dtype: Any) -> Float[Array, "..."]:
    """+-1 from one random bit each; `jax.random.rademacher` spends 32."""
    # Words run along the last axis where it is long, which keeps the other axes' sharding.
    *rows, length = shape if shape and shape[-1] >= 32 else (math.prod(shape),)
    words = random_words(key, (*rows, -(-length // 32), 1))
    bits = (words >> jnp.arange(32, dtype=jnp.uint32)) & 1
    signs = jnp.where(bits, 1.0, -1.0).astype(dtype)
    return signs.reshape(*rows, -1)[..., :length].reshape(shape)


_DRAWS = {"rademacher": _signs, "gaussian": jax.random.normal}
