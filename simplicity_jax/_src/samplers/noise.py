"""Unit-variance noise in the shape of the weights."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray

from simplicity_jax._src.core.backend import bulk_key, random_words
from simplicity_jax._src.core.control import when
from simplicity_jax._src.objective.model import Weights

Noise = Literal["gaussian", "rademacher", "auto"]
NOISE_KINDS = ("gaussian", "rademacher", "auto")

# In a smaller model Gaussian draws cost little, and single weights can decide the loss.
_AUTO_SIGNS_FROM = 1024
# Three times in four, and once: the mean square is 1, and the mean fourth power 3.
_USUAL_SIZE, _RARE_SIZE = (1 - (2 / 3) ** 0.5) ** 0.5, (1 + 6**0.5) ** 0.5


def draw_noise(key: PRNGKeyArray, like: Weights, kind: Noise, dimension: Any = 0) -> Weights:
    """`dimension`, the number of weights that move, decides what "auto" is."""
    if kind == "auto":
        is_many = optax.tree.size(like) >= _AUTO_SIGNS_FROM and dimension >= _AUTO_SIGNS_FROM
        draw = functools.partial(draw_noise, key, like)
        return when(is_many, lambda: draw("rademacher"), lambda: draw("gaussian"))
    if kind == "rademacher":
        return _from_bits(key, like, 1, lambda bit: jnp.where(bit, 1.0, -1.0))
    keys = jax.random.split(key, len(like)) if len(like) > 1 else [key]
    return {
        name: jax.random.normal(bulk_key(leaf_key), like[name].shape, like[name].dtype)
        for leaf_key, name in zip(keys, sorted(like), strict=True)
    }


def four_point_noise(key: PRNGKeyArray, like: Weights) -> Weights:
    """A Gaussian's first five moments, from three random bits each.

    A long step forgets all but its last few draws. With +-1 the weights would then lack a
    Gaussian's tails, and covariances of losses would read up to a fifth low.
    """

    def value(sign: Array, first: Array, second: Array) -> Array:
        return jnp.where(sign, 1.0, -1.0) * jnp.where(first & second, _RARE_SIZE, _USUAL_SIZE)

    return _from_bits(key, like, 3, value)


def _from_bits(
    key: PRNGKeyArray, like: Weights, num_bits: int, value: Callable[..., Array]
) -> Weights:
    """`value` of a few random bits for each weight; `jax.random.rademacher` spends 32.

    One draw serves all the arrays, since each is a kernel, and slow to compile.
    """
    # Words run along the last axis where it is long, which keeps the other axes' sharding.
    rows = {
        name: w.shape if w.ndim and w.shape[-1] >= 32 else (w.size,)
        for name, w in sorted(like.items())
    }
    counts = [math.prod(shape[:-1]) * -(-shape[-1] // 32) for shape in rows.values()]
    drawn = random_words(bulk_key(key), (num_bits * sum(counts),))
    words = iter(jnp.split(drawn, np.cumsum(np.repeat(counts, num_bits))[:-1]))
    noise, places = {}, jnp.arange(32, dtype=jnp.uint32)
    for name, (*leading, length) in rows.items():
        bits = [(next(words).reshape(*leading, -1, 1) >> places) & 1 for _ in range(num_bits)]
        values = value(*bits).astype(like[name].dtype)
        noise[name] = values.reshape(*leading, -1)[..., :length].reshape(like[name].shape)
    return noise
