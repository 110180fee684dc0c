"""The leaves of `params` by path, and which of them are weights."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import flax
import jax
import numpy as np
from flax import nnx
from flax.training.train_state import TrainState
from jaxtyping import PyTree

from simplicity_jax._src.core.checks import is_float

Path = tuple[Any, ...]
# The collections in which linen keeps what training does not move by gradient descent.
_LINEN_STATE = {"batch_stats", "cache", "constants", "intermediates", "perturbations"}
_LINEN_STATE |= {"params_axes", "_overwrite_with_gradient"}


class Leaf(NamedTuple):
    path: Path
    value: Any
    variable: nnx.Variable | None  # what an NNX filter inspects
    doubt: tuple[Any, str] | None = None  # if it may be no weight: the key to name it by, and why


def trainable_leaves(params: Any) -> dict[str, Leaf]:
    """The float leaves that are weights, or may be."""
    modules = modules_in(params)
    tree = as_tree(params)[1]
    leaves, linen = named_leaves(tree), is_linen_variables(tree)
    beside_params = {
        leaf.path[: leaf.path.index("params")] for leaf in leaves.values() if "params" in leaf.path
    }
    states = {
        _plain(keys)
        for keys, node in jax.tree.leaves_with_path(tree, is_leaf=_is_equinox_state)
        if _is_equinox_state(node)
    }
    trainable = {}
    for name, leaf in leaves.items():
        path, value = leaf.path, leaf.value
        if hasattr(value, "named_parameters"):
            raise TypeError("params holds a PyTorch module. Pass sj.from_torch(module).")
        owner = next((modules[path[:i]] for i in range(len(path)) if path[:i] in modules), None)
        if leaf.variable is not None or isinstance(owner, nnx.Module):
            is_weight = isinstance(leaf.variable, nnx.Param)
        else:
            is_weight = owner is None or not isinstance(value, float)
            if owner is not None and _is_traced_number(value):
                why = "a module's Python number, which jax.jit has made an array"
                leaf = leaf._replace(doubt=(path[-1], why))
        if any(
            path[:i] in states or (key in _LINEN_STATE and path[:i] in beside_params)
            for i, key in enumerate(path)
        ):
            is_weight = False
        elif linen and path[0] != "params":
            leaf = leaf._replace(doubt=(path[0], "a linen collection of state, beside 'params'"))
        if is_weight and (is_float(value) or isinstance(value, float)):
            trainable[name] = leaf
    return trainable


def modules_in(params: Any) -> dict[Path, Any]:
    nodes = jax.tree.leaves_with_path(params, is_leaf=_is_module)
    return {_plain(keys): node for keys, node in nodes if _is_module(node)}


def named_leaves(tree: PyTree) -> dict[str, Leaf]:
    """Leaves in flattening order. Flax's boxes around a single array add nothing to a path."""
    leaves: dict[str, Leaf] = {}
    for keys, node in jax.tree.leaves_with_path(tree, is_leaf=_is_box):
        variable = node if isinstance(node, nnx.Variable) else None
        inner = jax.tree.leaves_with_path(node)
        for inner_keys, value in inner:
            path = _plain(keys + (inner_keys if len(inner) > 1 else ()))
            if (name := path_name(path)) in leaves:
                raise ValueError(f"Two leaves have the path {name!r}. Rename one.")
            leaves[name] = Leaf(path, value, variable)
    return leaves


def path_name(path: Path) -> str:
    return "/".join(map(str, path))


def is_linen_variables(tree: PyTree) -> bool:
    return (
        isinstance(tree, Mapping)
        and "params" in tree
        and ("batch_stats" in tree or all(isinstance(part, Mapping) for part in tree.values()))
    )


def as_tree(params: Any) -> tuple[Any, PyTree]:
    """NNX's graph definition, if there is a module, and the state."""
    nodes = jax.tree.leaves(params, is_leaf=lambda x: _is_training_state(x) or _is_module(x))
    for node in filter(_is_training_state, nodes):
        raise TypeError(
            f"params holds a {type(node).__name__}, optimiser and all. Pass the model alone, or "
            "state.params of a TrainState."
        )
    if any(np.iscomplexobj(x) for x in jax.tree.leaves(params) if hasattr(x, "dtype")):
        raise TypeError("params holds complex numbers. Store real and imaginary parts apart.")
    return nnx.split(params) if any(isinstance(x, nnx.Module) for x in nodes) else (None, params)


def _is_training_state(node: Any) -> bool:
    from_optax = isinstance(node, tuple) and type(node).__module__.startswith("optax")
    return from_optax or isinstance(node, TrainState | nnx.TrainState)


def _is_module(node: Any) -> bool:
    """Of NNX or Equinox, or any other pytree that can be called."""
    from_equinox = any(kind.__module__.startswith("equinox") for kind in type(node).__mro__)
    callable_tree = callable(node) and jax.tree_util.is_tree_node(type(node)) and not _is_box(node)
    return isinstance(node, nnx.Module) or from_equinox or callable_tree


def _is_equinox_state(node: Any) -> bool:
    """A `State`, or the `StateIndex` in which a layer keeps its first one."""
    kind = type(node)
    return kind.__module__.startswith("equinox") and kind.__name__ in ("State", "StateIndex")


def _is_traced_number(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer) and value.ndim == 0 and jax.typeof(value).weak_type


def _is_box(node: Any) -> bool:
    return isinstance(node, nnx.Variable | flax.core.meta.AxisMetadata)


def _plain(keys: tuple[Any, ...]) -> Path:
    fields = ("key", "name", "idx")
    return tuple(next(getattr(key, f) for f in fields if hasattr(key, f)) for key in keys)
