"""The Flax bridge: plain pytrees, linen variables and NNX modules as named arrays."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import flax.errors
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, struct
from flax.training.train_state import TrainState
from jaxtyping import Array, Bool, Float, PyTree

from simplicity_jax._checks import is_float

Weights = dict[str, Float[Array, "..."]]

_TRAINING_MODE = (
    "The model ran in training mode: it drew random numbers or updated its batch statistics. "
    "Call it in evaluation mode (train=False, deterministic=True, use_running_average=True)."
)


class Leaf(NamedTuple):
    path: tuple[Any, ...]
    value: Any
    variable: nnx.Variable | None  # what an NNX filter inspects


class Model(struct.PyTreeNode):
    """The user's `params`, taken apart. Arrays are keyed by path, as in "params/Dense_0/bias"."""

    weights: Weights  # trainable and selected by the mask
    fixed: dict[str, Array]
    masks: dict[str, Bool[Array, "..."]]  # only for weights of which some entries stay put
    names: tuple[str, ...] = struct.field(pytree_node=False)
    constants: tuple[tuple[str, Any], ...] = struct.field(pytree_node=False)
    treedef: Any = struct.field(pytree_node=False)
    graphdef: Any = struct.field(pytree_node=False)

    def call(self, fn: Callable[..., Any], weights: Weights, *args: Any) -> Any:
        """`fn(params, *args)` on a fresh copy of the model, with `weights`, in evaluation mode."""
        values = {**dict(self.constants), **self.fixed, **weights}
        params = jax.tree.unflatten(self.treedef, [values[name] for name in self.names])
        if self.graphdef is not None:
            params = nnx.merge(self.graphdef, params)
            for module in _modules(params):
                module.eval()
        state = self._running_state(params)
        before = jax.tree.leaves(state)
        try:
            output = fn(params, *args)
        except (flax.errors.InvalidRngError, flax.errors.ModifyScopeVariableError) as error:
            raise ValueError(_TRAINING_MODE) from error
        if any(old is not new for old, new in zip(before, jax.tree.leaves(state), strict=True)):
            raise ValueError(_TRAINING_MODE)
        return output

    def _running_state(self, params: Any) -> list[nnx.Variable]:
        if self.graphdef is None:
            return []
        kinds = (nnx.BatchStat, nnx.RngCount)
        return [node for _, node in nnx.iter_graph(params) if isinstance(node, kinds)]

    def restrict(self, selection: Mapping[str, Any]) -> "Model":
        """Move only the weights in `selection`: whole (True) or by a boolean array."""
        frozen = {name: w for name, w in self.weights.items() if name not in selection}
        return self.replace(
            weights={name: self.weights[name] for name in selection},
            fixed={**self.fixed, **frozen},
            masks={name: jnp.asarray(on) for name, on in selection.items() if on is not True},
        )

    def masked(self, inside: Weights, outside: Weights | None = None) -> Weights:
        """`inside` at the entries that move; `outside`, or zero, at the others."""
        return inside | {
            name: jnp.where(mask, inside[name], 0 if outside is None else outside[name])
            for name, mask in self.masks.items()
        }

    @property
    def dimension(self) -> Float[Array, ""] | float:
        """How many weights move."""
        return sum(
            self.masks[name].mean() * float(w.size) if name in self.masks else float(w.size)
            for name, w in self.weights.items()
        )


def split_model(params: Any) -> Model:
    """Separate what is trainable from batch statistics, RNG state and integer leaves."""
    graphdef, tree = _as_tree(params)
    trainable = trainable_leaves(params)
    leaves = named_leaves(tree)
    weights, fixed, constants = {}, {}, {}
    for name, leaf in leaves.items():
        if name in trainable:
            weights[name] = jnp.asarray(leaf.value, float if type(leaf.value) is float else None)
        elif hasattr(leaf.value, "dtype"):
            fixed[name] = jnp.asarray(leaf.value)
        else:
            constants[name] = leaf.value
    treedef = jax.tree.structure(tree)
    return Model(weights, fixed, {}, tuple(leaves), tuple(constants.items()), treedef, graphdef)


def trainable_leaves(params: Any) -> dict[str, Leaf]:
    _, tree = _as_tree(params)
    linen = is_linen_variables(tree)
    return {
        name: leaf
        for name, leaf in named_leaves(tree).items()
        if (is_float(leaf.value) or isinstance(leaf.value, float))
        and (leaf.variable is None or isinstance(leaf.variable, nnx.Param))
        and (not linen or leaf.path[0] == "params")
    }


def all_paths(params: Any) -> list[tuple[Any, ...]]:
    return [leaf.path for leaf in named_leaves(_as_tree(params)[1]).values()]


def named_leaves(tree: PyTree) -> dict[str, Leaf]:
    """Leaves in flattening order. Flax's boxes around a single array add nothing to a path."""
    leaves: dict[str, Leaf] = {}
    for keys, node in jax.tree.leaves_with_path(tree, is_leaf=_is_box):
        variable = node if isinstance(node, nnx.Variable) else None
        inner = jax.tree.leaves_with_path(node)
        for inner_keys, value in inner:
            path = tuple(map(_plain_key, keys + (inner_keys if len(inner) > 1 else ())))
            name = "/".join(map(str, path))
            if name in leaves:
                raise ValueError(f"Two leaves of params have the path {name!r}. Rename one.")
            leaves[name] = Leaf(path, value, variable)
    return leaves


def is_linen_variables(tree: PyTree) -> bool:
    return (
        isinstance(tree, Mapping)
        and "params" in tree
        and ("batch_stats" in tree or all(isinstance(part, Mapping) for part in tree.values()))
    )


def _as_tree(params: Any) -> tuple[Any, PyTree]:
    if isinstance(params, TrainState):
        raise TypeError("params is a TrainState, optimiser and all. Pass state.params instead.")
    if any(np.iscomplexobj(x) for x in jax.tree.leaves(params) if hasattr(x, "dtype")):
        raise TypeError("params holds complex numbers. Store real and imaginary parts apart.")
    return nnx.split(params) if _modules(params) else (None, params)


def _modules(tree: PyTree) -> list[nnx.Module]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, nnx.Module))
    return [node for node in nodes if isinstance(node, nnx.Module)]


def _is_box(node: Any) -> bool:
    return isinstance(node, nnx.Variable | flax.core.meta.AxisMetadata)


def _plain_key(key: Any) -> Any:
    return next(getattr(key, field) for field in ("key", "name", "idx") if hasattr(key, field))
