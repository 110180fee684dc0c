"""Loops and branches that run in Python where values are known, and compiled where they are not."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jaxtyping import PyTree

from simplicity_jax._src.core.keys import is_key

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


def repeat_while(
    goes_on: Callable[[PyTree], Any], body: Callable[[PyTree], PyTree], carry: PyTree, reads: PyTree
) -> PyTree:
    """What `body` `reads` says whether the loop must be compiled."""
    if is_traced(carry, reads):
        carry = vary_like(jax.tree.map(jnp.asarray, carry), (carry, reads))
        return jax.lax.while_loop(goes_on, lambda old: like(old, body(old)), carry)
    while goes_on(carry):
        carry = body(carry)
    return carry


def update_if(flag: Any, update: Callable[[PyTree], PyTree], value: PyTree) -> PyTree:
    if isinstance(flag, jax.core.Tracer):
        value = vary_like(jax.tree.map(jnp.asarray, value), (value, flag))
        return jax.lax.cond(flag, lambda: like(value, update(value)), lambda: value)
    return update(value) if flag else value


def like(old: PyTree, new: PyTree) -> PyTree:
    """`new` with the types of `old`, as the state of a loop must keep them."""
    typed = jax.tree.map(
        lambda a, b: b if is_key(a) else jnp.asarray(b, jnp.result_type(a)), old, new
    )
    return vary_like(typed, old)


def vary_like(tree: PyTree, like: PyTree) -> PyTree:
    """Inside a caller's `shard_map`, mark `tree` as differing between devices wherever `like` does.

    Loops need that of their state, and without it a gradient at shared weights would be summed
    over the devices.
    """

    def varying(leaf: Any) -> frozenset[str]:
        return frozenset(jax.typeof(leaf).manual_axis_type.varying)

    axes = frozenset().union(*map(varying, jax.tree.leaves(like)))
    if not axes:
        return tree
    return jax.tree.map(lambda x: jax.lax.pcast(x, tuple(axes - varying(x)), to="varying"), tree)
