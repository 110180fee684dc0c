"""Where batches come from: arrays, a function of a key, or a feed on the host."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from simplicity_jax._src.core.backend import bulk_key
from simplicity_jax._src.core.checks import check_callable, check_count, count_examples
from simplicity_jax._src.core.keys import KeyWords, as_key

_DEFAULT_BATCH_SIZE = 512
# Up to here exact gradients cost at most twice a batch with its control variate, and mix faster.
_FULL_BATCH_UP_TO = 2048
_MAX_INDEXED = 2**30  # so that index arithmetic stays within int32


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

    def fill(self, batch: Batch, number: int) -> Batch:
        rows = np.asarray(batch.rows)
        return batch._replace(examples=jax.tree.map(lambda x: np.asarray(x[rows]), self.arrays))


class Stream:
    """An iterable of batches, started again when it ends and recut to one batch size.

    Every chain takes batch t at step t. Dealt out in turn, each could miss part of the data.
    """

    def __init__(self, batches: Iterable[PyTree], n: int, batch_size: int | None) -> None:
        self._iterable, cycle = batches, _cycle(batches)
        first = next(cycle)
        self.batch_size = batch_size or min(count_examples("data", first), n)
        self._start(itertools.chain([first], cycle))

    def fill(self, batch: Batch, number: int) -> Batch:
        if number < self._num_read - len(self._latest):
            self._start(_cycle(self._iterable))
        while self._num_read <= number:
            self._latest.append(next(self._batches))
            self._num_read += 1
        assert batch.key is not None
        chains, examples = batch.key.shape[:-1], self._latest[number - self._num_read]
        copies = jax.tree.map(lambda x: np.broadcast_to(x, chains + x.shape), examples)
        return batch._replace(examples=copies)

    def _start(self, batches: Iterator[PyTree]) -> None:
        self._batches, self._num_read = _recut(batches, self.batch_size), 0
        self._latest: collections.deque[PyTree] = collections.deque(maxlen=2)


Feed = Mapped | Stream | None


def fill(feed: Feed, batch: Batch, number: int = 0) -> Batch:
    """The batch with its examples, if the host must read them. `number` is for an iterable."""
    return batch if feed is None else feed.fill(batch, number)


def open_data(data: Any, n: Any, batch_size: Any, full_batch: bool = False) -> tuple[Data, Feed]:
    """Read the arguments `data`, `n` and `batch_size`."""
    n = n if n is None else check_count("n", n)
    batch_size = batch_size if batch_size is None else check_count("batch_size", batch_size)
    feed: Feed = None
    if not callable(data) and not _is_stream(data, n):
        opened, feed = _open_arrays(data, n, batch_size, full_batch)
    elif full_batch:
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
        feed = Stream(data, n, batch_size)
        opened = Data(None, n, feed.batch_size, indexed=False)
    if opened.batch_size > opened.n:
        raise ValueError(
            f"batch_size ({opened.batch_size}) is larger than the data ({opened.n} examples). "
            f"Use batch_size={opened.n} or less."
        )
    return opened, feed


def _open_arrays(
    data: PyTree, n: int | None, batch_size: int | None, full_batch: bool
) -> tuple[Data, Feed]:
    length = count_examples("data", data)
    if n not in (None, length):
        raise ValueError(
            f"n is {n}, but data has {length} examples. Leave n out; to set the temperature of "
            "a larger data set, pass nbeta."
        )
    if length > _MAX_INDEXED:
        raise ValueError("data has over 2^30 examples. Pass an iterable of batches, and n.")
    if full_batch and batch_size not in (None, length):
        raise ValueError("This sampler needs all the data at every step. Leave batch_size out.")
    size = batch_size or (
        length if full_batch or length <= _FULL_BATCH_UP_TO else _DEFAULT_BATCH_SIZE
    )
    if size < length and any(isinstance(x, np.memmap) for x in jax.tree.leaves(data)):
        return Data(None, length, size, indexed=True), Mapped(data)
    return Data(jax.tree.map(jnp.asarray, data), length, size, indexed=True), None


def _is_stream(data: Any, n: int | None) -> bool:
    if isinstance(data, list | tuple) and n is not None:
        # [x, y] holds n rows in each array. Batches hold fewer, and their rows are all alike.
        lengths = {np.shape(x)[:1] for x in jax.tree.leaves(data)}
        kinds = {tuple(np.shape(x)[1:] for x in jax.tree.leaves(item)) for item in data}
        return isinstance(data, list) and bool(lengths) and (n,) not in lengths and len(kinds) == 1
    opaque = jax.tree_util.all_leaves([data]) and not hasattr(data, "shape")
    return opaque and isinstance(data, Iterable) and not isinstance(data, str | bytes | Mapping)


def _cycle(batches: Iterable[PyTree]) -> Iterator[PyTree]:
    while True:
        empty = True
        for batch in batches:
            empty = False
            count_examples("a batch of data", batch)
            yield jax.tree.map(np.asarray, batch)
        if empty:
            raise ValueError(
                "data is empty or ran out of batches. Pass an iterable that can start again, "
                "such as a list or a loader, or a generator that never ends."
            )


def _recut(batches: Iterator[PyTree], size: int) -> Iterator[PyTree]:
    pending = next(batches)
    while True:
        while len(jax.tree.leaves(pending)[0]) < size:
            pending = jax.tree.map(lambda *parts: np.concatenate(parts), pending, next(batches))
        yield jax.tree.map(lambda x: x[:size], pending)
        pending = jax.tree.map(lambda x: x[size:], pending)
