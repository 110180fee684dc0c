"""One pass over all the data, in bounded memory."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import PyTree

from simplicity_jax._devices import vary_like
from simplicity_jax.llc.data import Arrays, Mapped


def fold_over_data(
    update: Callable[..., PyTree],
    total: PyTree,
    shared: PyTree,
    source: Arrays | Mapped,
    traced: bool,
) -> PyTree:
    """`total = update(total, shared, examples, start, share)` for each batch. Donates `total`."""

    def visit(start: Any, size: int, total: PyTree) -> PyTree:
        if isinstance(source, Mapped):
            return _update(update, total, shared, source.rows(start, size), start, size / source.n)
        return _update_from(update, size, total, shared, source, start)

    size = source.batch_size
    whole, remainder = divmod(source.n, size)
    if traced:
        total = vary_like(total, (shared, source.data))
        total = jax.lax.fori_loop(0, whole, lambda i, total: visit(i * size, size, total), total)
    else:
        for i in range(whole):
            total = jax.block_until_ready(visit(i * size, size, total))
    return visit(whole * size, remainder, total) if remainder else total


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _update(update: Callable[..., PyTree], total: PyTree, *args: Any) -> PyTree:
    return update(total, *args)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _update_from(
    update: Callable[..., PyTree],
    size: int,
    total: PyTree,
    shared: PyTree,
    source: Arrays,
    start: Any,
) -> PyTree:
    return update(total, shared, source.rows(start, size), start, size / source.n)
