"""The Flax bridge: plain pytrees, linen variables and modules as named arrays."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import flax.errors
import jax
import jax.numpy as jnp
from flax import nnx, struct
from jaxtyping import Array, Bool, Float, PyTree

from simplicity_jax._src.core.keys import is_key
from simplicity_jax._src.objective.leaves import as_tree, named_leaves, trainable_leaves

Weights = dict[str, Float[Array, "..."]]

TRAINING_MODE = (
    "The model ran in training mode: it drew random numbers or updated its batch statistics. "
    "Call it in evaluation mode (train=False, deterministic=True, use_running_average=True)."
)


class Skeleton(NamedTuple):
    names: tuple[str, ...]
    constants: tuple[tuple[str, Any], ...]
    treedef: Any
    graphdef: Any
    classes: int  # the treedef's hash; in JAX 0.10 its equality ignores which dataclass a node is


class Model(struct.PyTreeNode):
    """The user's `params`, taken apart. Arrays are keyed by path, as in "params/Dense_0/bias"."""

    weights: Weights  # trainable and selected by the mask
    fixed: dict[str, Array]
    masks: dict[str, Bool[Array, "..."]]  # only for weights that were given a boolean array
    skeleton: Skeleton = struct.field(pytree_node=False)

    def call(self, fn: Callable[..., Any], weights: Weights, *args: Any) -> Any:
        """`fn(params, *args)` on a fresh copy of the model, with `weights`, in evaluation mode."""
        output, _, touched = self._run(fn, self.fixed | weights, args)
        if touched:
            # Flax's transforms rewrite state that they leave equal, and an RNN draws keys that it
            # does not use. What counts is whether keys reach the output, or inputs the statistics.
            keys = {name: x for name, x in self.fixed.items() if is_key(x)}
            if depends(lambda k: self._run(fn, self.fixed | weights | k, args)[0], keys) or (
                depends(lambda x: self._run(fn, self.fixed | x[0], x[1])[1], (weights, args))
            ):
                raise ValueError(TRAINING_MODE)
        return output

    def _run(
        self, fn: Callable[..., Any], arrays: Mapping[str, Array], args: tuple[Any, ...]
    ) -> tuple[Any, list[Array], bool]:
        """The output, the batch statistics afterwards, and whether any state was written to."""
        names, constants, treedef, graphdef, _ = self.skeleton
        values = {**dict(constants), **arrays}
        params, state = treedef.unflatten([values[name] for name in names]), []
        if graphdef is not None:
            params = nnx.merge(graphdef, params)
            for node in jax.tree.leaves(params, is_leaf=lambda x: isinstance(x, nnx.Module)):
                if isinstance(node, nnx.Module):
                    node.eval()
            kinds = nnx.BatchStat | nnx.RngCount
            state = [node for _, node in nnx.iter_graph(params) if isinstance(node, kinds)]
        before = jax.tree.leaves(state)
        try:
            output = fn(params, *args)
        except (flax.errors.InvalidRngError, flax.errors.ModifyScopeVariableError) as error:
            raise ValueError(TRAINING_MODE) from error
        statistics = jax.tree.leaves([node for node in state if isinstance(node, nnx.BatchStat)])
        pairs = zip(before, jax.tree.leaves(state), strict=True)
        return output, statistics, any(old is not new for old, new in pairs)

    def restrict(self, selection: Mapping[str, Any]) -> "Model":
        """Move only the weights in `selection`: whole (True) or by a boolean array."""
        frozen = {name: w for name, w in self.weights.items() if name not in selection}
        return self.replace(
            weights={name: self.weights[name] for name in selection},
            fixed=self.fixed | frozen,
            masks={name: jnp.asarray(on) for name, on in selection.items() if on is not True},
        )

    def masked(self, inside: Weights, outside: Weights | None = None) -> Weights:
        """`inside` at the entries that move; `outside`, or zero, at the others."""
        return inside | {
            name: jnp.where(mask, inside[name], 0 if outside is None else outside[name])
            for name, mask in self.masks.items()
        }

    @property
    def array_names(self) -> tuple[str, ...]:
        constants = dict(self.skeleton.constants)
        return tuple(name for name in self.skeleton.names if name not in constants)

    @property
    def dimension(self) -> Float[Array, ""] | float:
        """How many weights move."""
        return sum(
            self.masks[name].mean() * float(w.size) if name in self.masks else float(w.size)
            for name, w in self.weights.items()
        )


def split_model(params: Any) -> Model:
    """Separate what is trainable from batch statistics, RNG state, integers and constants."""
    graphdef, tree = as_tree(params)
    trainable, leaves = trainable_leaves(params), named_leaves(tree)
    weights, fixed, constants = {}, {}, {}
    for name, leaf in leaves.items():
        if name in trainable:
            weights[name] = jnp.asarray(leaf.value, float if type(leaf.value) is float else None)
        elif hasattr(leaf.value, "dtype"):
            fixed[name] = jnp.asarray(leaf.value)
        else:
            constants[name] = leaf.value
    treedef = jax.tree.structure(tree)
    skeleton = Skeleton(tuple(leaves), tuple(constants.items()), treedef, graphdef, hash(treedef))
    return Model(weights, fixed, {}, _shared(skeleton))


@functools.lru_cache(64)
def _shared(skeleton: Skeleton) -> Skeleton:
    """One object for equal skeletons, which jit then need not compare at every dispatch."""
    return skeleton


def depends(fn: Callable[[PyTree], PyTree], inputs: PyTree) -> bool:
    """Whether any input reaches any output. `vmap` keeps track of that, through any loop."""
    mapped = jax.vmap(fn, out_axes=None, axis_size=2)
    try:
        jax.eval_shape(lambda: mapped(jax.vmap(lambda _: inputs)(jnp.arange(2))))
    except ValueError as error:
        if "out_axes" not in str(error):
            raise
        return True
    return False
