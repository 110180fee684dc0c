"""Where batches come from: arrays, a function of a key, or a feed on the host."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from simplicity_jax._src.core.backend import bulk_key
from simplicity_jax._src.core.checks import (
    check_callable,
    check_count,
    count_examples,
    plain_examples,
)
from simplicity_jax._src.core.keys import KeyWords, as_key
from simplicity_jax._src.objective.loaders import (
    MAX_EXAMPLES,
    TOO_MUCH_DATA,
    check_unmasked,
    is_loader,
    read_epoch,
)

_DEFAULT_BATCH_SIZE = 512
_FULL_BATCH_UP_TO = 4 * _DEFAULT_BATCH_SIZE


class Batch(NamedTuple):
    """Which examples to take. With nothing set, all of them."""

    rows: Int[Array | np.ndarray, "... batch"] | None = None
    key: KeyWords | None = None
    examples: PyTree = None  # filled in by a feed


class Data(struct.PyTreeNode):
    """What compiled programs know of the data."""

    source: Any  # arrays, a function of a key, or None where a feed reads the examples
    n: int = struct.field(pytree_node=False)
    batch_size: int = struct.field(pytree_node=False)
    indexed: bool = struct.field(pytree_node=False)  # whether examples have row numbers

    @property
    def whole(self) -> bool:
        return self.indexed and self.batch_size == self.n

    @property
    def num_batches(self) -> int:
        return -(-self.n // self.batch_size)

    def draw(self, key: PRNGKeyArray) -> Batch:
        if not self.indexed:
            return Batch(key=jax.random.key_data(key))
        return Batch() if self.whole else Batch(draw_indices(key, self.n, self.batch_size))

    def examples(self, batch: Batch) -> PyTree:
        if self.source is None:
            return batch.examples
        if batch.key is not None:
            return self.source(as_key(batch.key))
        if batch.rows is None:
            return self.source
        return jax.tree.map(lambda x: x.at[batch.rows].get(mode="promise_in_bounds"), self.source)


def draw_indices(key: PRNGKeyArray, n: int, size: int) -> Int[Array, " size"]:
    """One example from each of `size` equal stretches of the data.

    Every example is equally likely, and the variance is never above that of independent draws.
    """
    start, remainder = np.divmod(np.arange(size, dtype=np.int64) * n, size)
    if n <= 2**20:  # a third of randint's cost, and uniform to 1 part in 4,096
        offset = (jax.random.bits(bulk_key(key), (size,), jnp.uint32) % n).astype(jnp.int32)
    else:
        offset = jax.random.randint(key, (size,), 0, n, jnp.int32)
    return jax.lax.div(offset + remainder.astype(np.int32), np.int32(size)) + start.astype(np.int32)


class Mapped(NamedTuple):
    """Memory-mapped arrays. They give the same batches as arrays on the device."""

    arrays: PyTree[np.ndarray]

    def fill(self, batch: Batch) -> Batch:
        rows = np.asarray(batch.rows)
        return batch._replace(examples=jax.tree.map(lambda x: np.asarray(x[rows]), self.arrays))


Feed = Mapped | None


def fill(feed: Feed, batch: Batch) -> Batch:
    """The batch with its examples, if the host must read them."""
    return batch if feed is None else feed.fill(batch)


def open_data(data: Any, n: Any, batch_size: Any, full_batch: bool = False) -> tuple[Data, Feed]:
    """Read the arguments `data`, `n` and `batch_size`."""
    n = n if n is None else check_count("n", n)
    batch_size = batch_size if batch_size is None else check_count("batch_size", batch_size)
    feed: Feed = None
    data = plain_examples(data)
    if not callable(data) and not is_loader(data, n):
        opened, feed = _open_arrays(data, n, batch_size, full_batch)
    elif full_batch and callable(data):
        raise ValueError("This sampler needs all the data at every step. Pass data as arrays.")
    elif n is None:
        raise ValueError(
            "n is needed when data is a function or an iterable of batches. "
            "Pass n, the number of training examples."
        )
    elif callable(data):
        make_batch = check_callable("data", data, "of a key")
        size = count_examples("data(key)", jax.eval_shape(make_batch, jax.random.key(0)))
        if batch_size not in (None, size):
            raise ValueError(
                f"batch_size is {batch_size}, but data(key) has {size} rows. Leave batch_size out."
            )
        opened = Data(make_batch, n, size, indexed=False)
    else:
        arrays, size = read_epoch(data, n)
        opened, feed = _open_arrays(
            arrays, n, batch_size or (n if full_batch else size), full_batch
        )
    if opened.batch_size > opened.n:
        raise ValueError(
            f"batch_size ({opened.batch_size}) is larger than the data ({opened.n} examples). "
            f"Use batch_size={opened.n} or less."
        )
    return opened, feed


def read_once(data: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """`data` and `options` for several runs, since an iterable may not give its batches twice."""
    data, n, sampler = plain_examples(data), options.get("n"), options.get("sampler")
    if n is None or callable(data) or not is_loader(data, check_count("n", n)):
        return data, options
    arrays, size = read_epoch(data, n)
    size = n if getattr(sampler, "full_batch", False) else size
    return arrays, options | {"batch_size": options.get("batch_size") or size}


def _open_arrays(
    data: PyTree, n: int | None, batch_size: int | None, full_batch: bool
) -> tuple[Data, Feed]:
    length = count_examples("data", data)
    if n not in (None, length):
        raise ValueError(
            f"n is {n}, but data has {length} examples. Leave n out; to set the temperature of "
            "a larger data set, pass nbeta."
        )
    if length > MAX_EXAMPLES:
        raise ValueError(f"data has over 2^30 examples. {TOO_MUCH_DATA}")
    check_unmasked(data)
    if full_batch and batch_size not in (None, length):
        raise ValueError("This sampler needs all the data at every step. Leave batch_size out.")
    size = batch_size or (
        length if full_batch or length <= _FULL_BATCH_UP_TO else _DEFAULT_BATCH_SIZE
    )
    if size < length and any(isinstance(x, np.memmap) for x in jax.tree.leaves(data)):
        return Data(None, length, size, indexed=True), Mapped(data)
    return Data(jax.tree.map(jnp.asarray, data), length, size, indexed=True), None
