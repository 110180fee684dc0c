"""Where batches come from: arrays, a function of a key, or a source on the host."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from simplicity_jax._checks import check_callable, check_count, count_examples
from simplicity_jax._random import bulk_key

_DEFAULT_BATCH_SIZE = 512
# Up to here exact gradients cost at most twice a batch with its control variate, and mix faster.
_FULL_BATCH_UP_TO = 2048
_MAX_INDEXED = 2**30  # so that index arithmetic stays within int32


@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)
def draw_indices(key: PRNGKeyArray, n: int, size: int) -> Int[Array, " size"]:
    """One example from each of `size` equal stretches of the data.

    Every example is equally likely, and the variance is never above that of independent draws.
    """
    start, remainder = np.divmod(np.arange(size, dtype=np.int64) * n, size)
    if n <= 2**20:  # a third of randint's cost, and uniform to 1 part in 4,096
        offset = (jax.random.bits(bulk_key(key), (size,), jnp.uint32) % n).astype(jnp.int32)
    else:
        offset = jax.random.randint(key, (size,), 0, n, jnp.int32)
    # Ending on a reduction stores the indices. Otherwise XLA draws them again in every gather.
    shift = jax.lax.div(remainder.astype(np.int32) + offset, np.int32(size))
    return jnp.stack([start.astype(np.int32), shift]).sum(0)


class Arrays(struct.PyTreeNode):
    """Examples in device memory."""

    data: PyTree[Array]
    n: int = struct.field(pytree_node=False)
    batch_size: int = struct.field(pytree_node=False)

    def sample(self, key: PRNGKeyArray) -> tuple[PyTree, Int[Array, " batch"] | None]:
        if self.batch_size == self.n:
            return self.data, jnp.arange(self.n)
        indices = draw_indices(key, self.n, self.batch_size)
        take = lambda x: x.at[indices].get(mode="promise_in_bounds")  # noqa: E731
        return jax.tree.map(take, self.data), indices

    def rows(self, start: Any, size: int) -> PyTree:
        return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size), self.data)


class Generated(struct.PyTreeNode):
    """Batches made on the device by a pure function of a key."""

    make_batch: jax.tree_util.Partial
    n: int = struct.field(pytree_node=False)
    batch_size: int = struct.field(pytree_node=False)

    def sample(self, key: PRNGKeyArray) -> tuple[PyTree, None]:
        return self.make_batch(key), None


class Mapped:
    """Memory-mapped arrays. They give the same batches as `Arrays`, read on the host."""

    def __init__(self, data: PyTree[np.ndarray], n: int, batch_size: int) -> None:
        self.data, self.n, self.batch_size = data, n, batch_size

    def sample(self, key: PRNGKeyArray) -> tuple[PyTree, np.ndarray]:
        indices = np.asarray(draw_indices(key, self.n, self.batch_size))
        return jax.tree.map(lambda x: np.asarray(x[indices]), self.data), indices

    def rows(self, start: Any, size: int) -> PyTree:
        return jax.tree.map(lambda x: np.asarray(x[start : start + size]), self.data)


class Stream:
    """An iterable of batches, started again when it ends and recut to one batch size."""

    def __init__(self, batches: Iterable[PyTree], n: int, batch_size: int | None) -> None:
        self._batches = _cycle(batches)
        self._pending = next(self._batches)
        self.n = n
        self.batch_size = batch_size or min(count_examples("data", self._pending), n)
        self.num_read = 0

    def sample(self, key: PRNGKeyArray | None = None) -> tuple[PyTree, None]:
        size = self.batch_size
        while len(jax.tree.leaves(self._pending)[0]) < size:
            self._pending = jax.tree.map(
                lambda *parts: np.concatenate(parts), self._pending, next(self._batches)
            )
        batch = jax.tree.map(lambda x: x[:size], self._pending)
        self._pending = jax.tree.map(lambda x: x[size:], self._pending)
        self.num_read += 1
        return batch, None


Source = Arrays | Generated | Mapped | Stream
HostSource = Mapped | Stream


def open_source(data: Any, n: int | None, batch_size: int | None, full_batch: bool) -> Source:
    """Read the arguments `data`, `n` and `batch_size`."""
    n = n if n is None else check_count("n", n)
    batch_size = batch_size if batch_size is None else check_count("batch_size", batch_size)
    source: Source
    if not callable(data) and not _is_stream(data, n):
        source = open_arrays(data, batch_size, n, full_batch)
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
        source = Generated(make_batch, n, size)
    else:
        source = Stream(data, n, batch_size)
    _check_batch_size(source.batch_size, source.n)
    return source


def _check_batch_size(batch_size: int, n: int) -> int:
    if check_count("batch_size", batch_size) > n:
        raise ValueError(
            f"batch_size ({batch_size}) is larger than the data ({n} examples). "
            f"Use batch_size={n} or less."
        )
    return int(batch_size)


def sample_batch(source: Source, key: PRNGKeyArray) -> tuple[PyTree, Any]:
    return source.sample(key) if isinstance(source, HostSource) else _sample_on_device(source, key)


@jax.jit
def _sample_on_device(source: Arrays | Generated, key: PRNGKeyArray) -> tuple[PyTree, Any]:
    return source.sample(key)


def open_arrays(
    data: PyTree, batch_size: int | None, n: int | None = None, full_batch: bool = False
) -> Arrays | Mapped:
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
    default = length if full_batch or length <= _FULL_BATCH_UP_TO else _DEFAULT_BATCH_SIZE
    size = default if batch_size is None else _check_batch_size(batch_size, length)
    if size < length and any(isinstance(x, np.memmap) for x in jax.tree.leaves(data)):
        return Mapped(data, length, size)
    return Arrays(jax.tree.map(jnp.asarray, data), length, size)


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
