"""An iterable of batches, read once into arrays, so that its order cannot matter."""

import math
import shutil
import sys
import tempfile
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from simplicity_jax._src.core.checks import count_examples, plain_examples

MAX_EXAMPLES = 2**30  # so that index arithmetic stays within int32
_MAX_BYTES = 2**36
_MAX_BYTES_IN_MEMORY = 2**28
_ROWS_LOOKED_UP = 4
TOO_MUCH_DATA = (
    "Pass a function from a key to a batch, with n; or a random sample of the data as arrays, "
    "with the nbeta of the whole."
)


def is_loader(data: Any, n: int | None) -> bool:
    """Whether `data` is an iterable of batches, and no pytree of arrays."""
    if isinstance(data, list) and n is not None:
        # [x, y] holds n rows in each array. Batches hold fewer, and are alike or add up to n.
        shapes = [[np.shape(x) for x in jax.tree.leaves(item)] for item in data]
        if not shapes or not all(shapes) or any(s[:1] == (n,) for item in shapes for s in item):
            return False
        alike = len({tuple(shape[1:] for shape in item) for item in shapes}) == 1
        return alike or sum(math.prod(item[0][:1]) for item in shapes) == n
    opaque = jax.tree_util.all_leaves([data]) and not hasattr(data, "shape")
    return opaque and isinstance(data, Iterable) and not isinstance(data, str | bytes | Mapping)


def read_epoch(loader: Iterable[PyTree], n: int) -> tuple[PyTree[np.ndarray], int]:
    """Its `n` examples, and the size of the first batch."""
    batches, count = map(plain_examples, loader), 0
    for number, batch in enumerate(batches):
        size = count_examples(f"batch {number} of data", batch)
        check_unmasked(batch)
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(batch)):
            raise TypeError("Traced batches cannot be read. Under jit, pass data as whole arrays.")
        batch = jax.tree.map(np.asarray, batch)
        if number == 0:
            first, first_size, on_disk = batch, size, _needs_disk(batch, n)
            columns = [_allocate(x, n, x.dtype, on_disk) for x in jax.tree.leaves(batch)]
        _check_alike(first, batch, number)
        for i, x in enumerate(jax.tree.leaves(batch)):
            if not np.can_cast(x.dtype, columns[i].dtype):  # integers first, say, and floats later
                wider = _allocate(x, n, jnp.promote_types(x.dtype, columns[i].dtype), on_disk)
                wider[:count], columns[i] = columns[i][:count], wider
            columns[i][count : count + size] = x[: n - count]
        count += size
        if count >= n:
            if _has_length(loader):
                _check_length(loader, n, count, number + 1, first_size)
            else:
                rest = jax.tree.map(lambda x, used=size + n - count: x[used:], batch)
                _check_repeats(rest if count > n else next(batches, ()), columns)
            return jax.tree.unflatten(jax.tree.structure(first), columns), min(first_size, n)
    advice = f"Pass n={count}, or keep the last, short batch." if count else "Pass a fresh one."
    raise ValueError(f"n is {n}, but data ran out of batches after {count} examples. {advice}")


def check_unmasked(data: PyTree) -> None:
    for path, leaf in jax.tree.leaves_with_path(data):
        if isinstance(leaf, np.ma.MaskedArray):
            raise ValueError(
                f"data{jax.tree_util.keystr(path)} is one of NumPy's masked arrays, which JAX "
                "cannot take. Pass x.filled(0) and ~numpy.ma.getmaskarray(x) as two arrays, and "
                "return sj.weighted(losses, mask) from loss_fn."
            )


def _needs_disk(batch: PyTree[np.ndarray], n: int) -> bool:
    size = n * sum(x[:1].nbytes for x in jax.tree.leaves(batch))
    found = f"data has {n:,} examples in {size:,} bytes"
    if n > MAX_EXAMPLES or size > _MAX_BYTES:
        raise ValueError(
            f"{found}, and an iterable may hold 2^30 examples and 2^36 bytes. {TOO_MUCH_DATA}"
        )
    on_disk, folder = size > _MAX_BYTES_IN_MEMORY, tempfile.gettempdir()
    # Writing to a mapped file on a full disk kills the process, with no exception.
    if on_disk and size > (free := shutil.disk_usage(folder).free):
        raise OSError(f"{found}, but {folder} has {free:,} free. Set TMPDIR to a larger disk.")
    return on_disk


def _allocate(like: np.ndarray, n: int, dtype: Any, on_disk: bool) -> np.ndarray:
    shape = (n, *like.shape[1:])
    if not on_disk:
        return np.empty(shape, dtype)
    with tempfile.TemporaryFile() as file:  # it has no name, and lasts as long as the mapping
        return np.memmap(file, dtype, "w+", shape=shape)


def _check_alike(first: PyTree[np.ndarray], batch: PyTree[np.ndarray], number: int) -> None:
    expected, found = (jax.tree.map(lambda x: x.shape[1:], tree) for tree in (first, batch))
    if found != expected:
        raise ValueError(
            f"The batches of data differ in shape: an example is {expected} in batch 0, and "
            f"{found} in batch {number}. Pad every batch to one length, such as the longest of "
            "all, and return sj.weighted(losses, mask) from loss_fn to leave the padding out."
        )


def _has_length(loader: Any) -> bool:
    try:
        return len(loader) >= 0
    except TypeError:  # PyTorch's loader has the method even where its data set does not
        return False


def _check_repeats(rest: PyTree, columns: list[np.ndarray]) -> None:
    """What follows the examples that were read must be more of the same, as in a second epoch."""
    arrays, n = list(map(np.asarray, jax.tree.leaves(rest))), len(columns[0])
    width = max(_MAX_BYTES_IN_MEMORY // max(sum(x[:1].nbytes for x in columns), 1), 1)

    def is_among(start: int, row: tuple[np.ndarray, ...]) -> bool:
        parts = (column[start : start + width] for column in columns)
        equal = ((x == y) | (x != x) for x, y in zip(parts, row, strict=True))
        return bool(np.all([x.reshape(len(x), -1).all(1) for x in equal], 0).any())

    for row in list(zip(*arrays, strict=True))[-_ROWS_LOOKED_UP:]:
        if not any(is_among(start, row) for start in range(0, n, width)):
            raise ValueError(
                f"n is {n}, but data goes on with other examples, and its start may be unlike the "
                "rest. Pass the number of all as n. If they are random and endless, end data after "
                "n examples, with itertools.islice. To set the temperature, pass nbeta."
            )


def _check_length(loader: Any, n: int, count: int, num_read: int, batch_size: int) -> None:
    """The start of a longer data set may be unlike the rest."""
    length = len(loader)
    if length == sys.maxsize or (count == n and num_read >= length):  # the first is Grain's repeat
        return
    if isinstance(loader, list):
        held = str(sum(count_examples("a batch of data", batch) for batch in loader))
    else:  # counting them would take an epoch
        held = f"{'about ' * (num_read < length)}{count + (length - num_read) * batch_size}"
    raise ValueError(
        f"n is {n}, but data holds {held} examples. Pass their number as n; to set the "
        "temperature, pass nbeta."
    )
