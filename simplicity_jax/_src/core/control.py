"""Loops and branches that run in Python where values are known, and compiled where they are not."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jaxtyping import PyTree

from simplicity_jax._src.core.checks import is_float

with jax.core.eval_context():
    _UNTRANSFORMED = get_opaque_trace_state()


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Static:
    """A value that a program is compiled for."""

    value: Any


class Switch(NamedTuple):
    """A choice that rests on values. The host `settle`s it, so that programs need no branch."""

    state: Any

    @property
    def is_on(self) -> Any:
        return self.state.value if isinstance(self.state, Static) else self.state

    def both(self, other: Any) -> Any:
        return False if self.is_on is False or other is False else self.is_on & other


def settle(tree: PyTree) -> PyTree:
    def known(node: Any) -> Any:
        return Switch(Static(bool(node.is_on))) if isinstance(node, Switch) else node

    return jax.tree.map(known, tree, is_leaf=lambda node: isinstance(node, Switch))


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


def like(old: PyTree, new: PyTree) -> PyTree:
    """`new` with the types of `old`, as the state of a loop must keep them."""
    typed = jax.tree.map(lambda a, b: jnp.asarray(b, a.dtype) if is_float(a) else b, old, new)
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
