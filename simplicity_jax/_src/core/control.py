"""Loops and branches that run in Python where values are known, and compiled where they are not."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jaxtyping import PyTree

with jax.core.eval_context():
    _UNTRANSFORMED = get_opaque_trace_state()


def is_traced(*trees: PyTree) -> bool:
    """Whether we are inside a JAX transformation, where values cannot be read."""
    if get_opaque_trace_state() == _UNTRANSFORMED:
        return False
    # A fresh array reveals a surrounding jit even when every argument is a constant.
    leaves = [jnp.zeros(()), *jax.tree.leaves(trees)]
    return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)


def when(flag: Any, chosen: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    if isinstance(flag, bool | np.bool_):
        return chosen() if flag else otherwise()
    return jax.lax.cond(flag, chosen, otherwise)


def for_each(
    body: Callable[[PyTree, PyTree], PyTree], carry: PyTree, rows: PyTree[np.ndarray], traced: bool
) -> PyTree:
    """`carry = body(carry, row)` along the leading axis of `rows`."""
    if traced:
        return jax.lax.scan(lambda carry, row: (body(carry, row), None), carry, rows)[0]
    leaves, structure = jax.tree.flatten(rows)
    for row in zip(*leaves, strict=True):
        carry = body(carry, jax.tree.unflatten(structure, row))
    return carry


def zeros_of(fn: Callable[..., PyTree], *args: Any) -> PyTree:
    """Zeros in the shape of `fn(*args)`, which is not computed."""
    return jax.tree.map(jnp.zeros_like, jax.eval_shape(fn, *args))
