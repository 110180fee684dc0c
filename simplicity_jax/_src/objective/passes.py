"""One pass over all the data, in bounded memory."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from simplicity_jax._src.core.control import for_each
from simplicity_jax._src.objective.data import Batch, Data, Feed, fill


def fold_over_data(
    visit: Callable[[PyTree, Batch, Float[Array, "width batch"]], PyTree],
    total: PyTree,
    data: Data,
    feed: Feed,
    *,
    width: int,
    per_example: bool,
    traced: bool,
) -> PyTree:
    """`total = visit(total, batches, shares)`, on `width` batches at a time.

    Each example's shares add up to 1 / n. Where examples have their own losses, the last batch
    overlaps the one before, so that one shape compiles.
    """

    def over(total: PyTree, starts: np.ndarray, size: int) -> PyTree:
        def body(total: PyTree, starts: Any) -> PyTree:
            xp = jnp if traced else np
            rows = xp.minimum(starts, data.n - size)[:, None] + np.arange(size, dtype=np.int32)
            shares = (rows >= starts[:, None]) * jnp.result_type(float).type(1 / data.n)
            return visit(total, fill(feed, Batch(None if data.whole else rows)), shares)

        starts = np.pad(starts, (0, -len(starts) % width), constant_values=data.n)
        return for_each(body, total, starts.astype(np.int32).reshape(-1, width), traced)

    starts, rest = np.arange(0, data.n, data.batch_size), data.n % data.batch_size
    if per_example or not rest:
        return over(total, starts, data.batch_size)
    return over(over(total, starts[:-1], data.batch_size), starts[-1:], rest)
