"""The loss of each of some examples, whatever `loss_fn` makes of a batch."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from simplicity_jax._src.core.checks import count_examples, widen
from simplicity_jax._src.core.convolutions import with_plain_convolutions
from simplicity_jax._src.objective.weighted import Weighted


def spaced_sample(data: Any, count: int) -> PyTree:
    """Up to so many rows of arrays, evenly spaced; or about so many from a function of a key."""
    if callable(data):
        size = count_examples("data(key)", jax.eval_shape(data, key := jax.random.key(0)))
        if count <= size:
            return data(key)
        batches = jax.lax.map(data, jax.random.split(key, math.ceil(count / size)))
        return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), batches)
    n = count_examples("data", data)
    rows = np.arange(min(count, n)) * n // min(count, n)
    return jax.tree.map(lambda x: x[rows], data)


def losses_by_example(loss_fn: Any, examples: PyTree, model: Any, at_once: int) -> Weighted:
    count, examples = count_examples("examples", examples), widen(examples)

    def of_row(row: PyTree) -> Weighted:
        found = loss_fn(model, jax.tree.map(lambda x: x[None], row))
        if not isinstance(found, Weighted):
            found = Weighted(widen(found), jnp.ones(jnp.shape(found)))
        return jax.tree.map(lambda x: x.reshape(x.shape[1:]), found)  # type: ignore[no-any-return]

    # Whole chunks, since a remainder would compile the model twice.
    size = math.ceil(count / math.ceil(count / at_once))
    rows = np.arange(count + -count % size) % count
    padded = jax.tree.map(lambda x: x[rows], examples)
    found = jax.lax.map(with_plain_convolutions(of_row), padded, batch_size=size)
    return jax.tree.map(lambda x: x[:count], found)  # type: ignore[no-any-return]
