"""Unit-variance noise in the shape of the weights."""

import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, PRNGKeyArray

from simplicity_jax._src.core.backend import bulk_key, random_words
from simplicity_jax._src.core.control import when
from simplicity_jax._src.objective.model import Weights

Noise = Literal["gaussian", "rademacher", "auto"]
NOISE_KINDS = ("gaussian", "rademacher", "auto")

# In a smaller model Gaussian draws cost little, and single weights can decide the loss.
_AUTO_SIGNS_FROM = 1024
_STREAMS = 8  # XLA stores a stream's counters between steps, so they are kept short


def draw_noise(key: PRNGKeyArray, like: Weights, kind: Noise, dimension: Any = 0) -> Weights:
    """`dimension`, the number of weights that move, decides what "auto" is."""
    if kind == "auto":
        is_many = optax.tree.size(like) >= _AUTO_SIGNS_FROM and dimension >= _AUTO_SIGNS_FROM
        draw = functools.partial(draw_noise, key, like)
        return when(is_many, lambda: draw("rademacher"), lambda: draw("gaussian"))
    if kind == "rademacher":
        return _signs(key, like)
    keys = jax.random.split(key, len(like)) if len(like) > 1 else [key]
    return {
        name: jax.random.normal(bulk_key(leaf_key), like[name].shape, like[name].dtype)
        for leaf_key, name in zip(keys, sorted(like), strict=True)
    }


def byte_noise(key: PRNGKeyArray, like: list[Array]) -> list[Array]:
    """From one random byte each, shaped to a Gaussian's first five moments.

    A long step forgets all but its last few draws. With lighter tails, covariances of losses
    would then read low.
    """
    # Words run along the last axis, which keeps the other axes' sharding.
    shapes = [(*x.shape[:-1], -(-x.shape[-1] // 4)) for x in like]
    counts = [math.prod(shape) for shape in shapes]
    length, streams = -(-sum(counts) // _STREAMS), jnp.arange(_STREAMS)
    drawn = jax.vmap(lambda i: random_words(bulk_key(key, i), (length,)))(streams)
    words, noise = jax.lax.split(drawn.ravel()[: sum(counts)], counts), []
    for x, shape, own in zip(like, shapes, words, strict=True):
        drawn = jax.lax.bitcast_convert_type(own.reshape(shape), jnp.uint8)
        even = drawn.reshape(*shape[:-1], -1)[..., : x.shape[-1]].astype(x.dtype) / 127.5 - 1
        noise.append(even * (1.314922 + 1.301688 * even**8))
    return noise


def hashed_signs(shape: tuple[int, ...]) -> Bool[Array, "left right"]:
    """Always the same, and cheap enough to make again where they are read."""
    rows, columns = jnp.indices(shape, np.uint32, sparse=True)
    words = rows * np.uint32(shape[1]) + columns
    for factor in np.array([0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35], np.uint32):
        words = (words ^ (words >> 15)) * factor
    return words >> 31 > 0


def _signs(key: PRNGKeyArray, like: Weights) -> Weights:
    """From one random bit each; `jax.random.rademacher` spends 32.

    One draw serves all the arrays, since each is a kernel, and slow to compile.
    """
    # Words run along the last axis where it is long, which keeps the other axes' sharding.
    rows = {
        name: w.shape if w.ndim and w.shape[-1] >= 32 else (w.size,)
        for name, w in sorted(like.items())
    }
    counts = [math.prod(shape[:-1]) * -(-shape[-1] // 32) for shape in rows.values()]
    words = jax.lax.split(random_words(bulk_key(key), (sum(counts),)), counts)
    noise, places = {}, jnp.arange(32, dtype=jnp.uint32)
    for (name, (*leading, length)), own in zip(rows.items(), words, strict=True):
        bits = (own.reshape(*leading, -1, 1) >> places) & 1
        signs = jnp.where(bits, 1.0, -1.0).astype(like[name].dtype)
        noise[name] = signs.reshape(*leading, -1)[..., :length].reshape(like[name].shape)
    return noise
