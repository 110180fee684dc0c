"""Paths between two examples, and the network's outputs along them."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int, PyTree, Shaped

from simplicity_jax._src.core.checks import check_callable, count_examples, is_float, widen
from simplicity_jax._src.core.convolutions import with_plain_convolutions
from simplicity_jax._src.objective.model import Model, split_model

Rows: TypeAlias = PyTree[Shaped[Array, "row ..."]]
Points: TypeAlias = PyTree[Shaped[Array, "path node ..."]]
ApplyFn = Callable[[Any, Any], Any]
PathFn = Callable[[Any, Any, Float[Array, ""]], Any]


class Network(struct.PyTreeNode):
    """The user's model and functions, as one argument for jit."""

    model: Model
    apply_fn: ApplyFn
    embed_fn: ApplyFn | None
    path_fn: PathFn | None

    @classmethod
    def checked(cls, params: Any, apply_fn: Any, embed_fn: Any, path_fn: Any) -> "Network":
        apply_fn = check_callable("apply_fn", apply_fn, "(params, inputs) -> outputs")
        if embed_fn is not None:
            embed_fn = check_callable("embed_fn", embed_fn, "(params, inputs) -> embeddings")
        if path_fn is not None:
            path_fn = check_callable("path_fn", path_fn, "(x1, x2, a) -> point")
        return cls(split_model(params), apply_fn, embed_fn, path_fn)

    def points(self, first: Rows, second: Rows, nodes: Float[Array, "path node"]) -> Points:
        """The inputs of `apply_fn` on the paths from `second` (a = 0) to `first` (a = 1)."""
        if self.embed_fn is not None:
            first, second = self._embed(self.embed_fn, first), self._embed(self.embed_fn, second)
        if self.path_fn is None:
            self._check_interpolable(first)
        along_path = jax.vmap(self.path_fn or straight_line, in_axes=(None, None, 0))
        return jax.vmap(along_path)(first, second, nodes)

    def outputs(self, rows: Rows) -> Float[Array, "row ..."]:
        """One array. The leaves of a pytree of outputs are flattened and laid side by side."""
        leaves = jax.tree.leaves(self._call(self.apply_fn, rows))
        count = num_rows(rows)
        if not leaves or any(jnp.shape(x)[:1] != (count,) or not jnp.size(x) for x in leaves):
            raise ValueError(
                f"apply_fn must return one row per input; for {count} inputs it returned shapes "
                f"{[jnp.shape(x) for x in leaves]}. Return the outputs alone, without a mean over "
                "the batch or updated state, and call the model in evaluation mode."
            )
        if not all(map(is_float, leaves)):
            raise TypeError(
                "apply_fn must return real floating-point outputs, such as logits or "
                f"probabilities; got {', '.join(str(x.dtype) for x in leaves)}."
            )
        if len(leaves) == 1:
            return leaves[0]
        return jnp.concatenate([x.reshape(count, -1) for x in leaves], axis=1)

    def _call(self, fn: ApplyFn, rows: Rows) -> PyTree:
        return with_plain_convolutions(self.model.call)(fn, self.model.weights, rows)

    def _embed(self, embed_fn: ApplyFn, rows: Rows) -> Rows:
        embedded = self._call(embed_fn, rows)
        if count_examples("embed_fn(...)", embedded) != num_rows(rows):
            raise ValueError("embed_fn must return one row per input. Keep the batch axis first.")
        return embedded

    def _check_interpolable(self, rows: Rows) -> None:
        embedded = self.embed_fn is not None
        for path, leaf in jax.tree.leaves_with_path(rows):
            if not (jnp.issubdtype(leaf.dtype, jnp.inexact) or (embedded and leaf.dtype == bool)):
                where = ("embed_fn(...)" if embedded else "inputs") + jax.tree_util.keystr(path)
                fix = (
                    "Return floats from embed_fn, or booleans for a padding mask."
                    if embedded
                    else "Convert pixels to floats; for tokens, pass embed_fn."
                )
                raise TypeError(f"{where} has dtype {leaf.dtype}: it cannot be interpolated. {fix}")


def straight_line(first: PyTree, second: PyTree, position: Float[Array, ""]) -> PyTree:
    """a x1 + (1 - a) x2. A boolean mask keeps every token that either end has."""

    def between(x1: Array, x2: Array) -> Array:
        if x1.dtype == bool:
            return x1 | x2
        wide1, wide2 = widen((x1, x2))
        return (wide2 + position * (wide1 - wide2)).astype(x1.dtype)

    return jax.tree.map(between, first, second)


def count_inputs(inputs: Rows, endpoints: Rows | None) -> int:
    """The number of examples, once it is clear that paths can be drawn from them."""
    count = count_examples("inputs", inputs)
    if endpoints is None:
        if count < 2:
            raise ValueError("inputs has one example, and a path needs two. Pass more examples.")
        return count
    count_examples("endpoints", endpoints)
    expected, found = (jax.tree.map(lambda x: str(x.shape), tree) for tree in (inputs, endpoints))
    if found != expected:
        raise ValueError(
            f"endpoints must have the structure and shapes of inputs, {expected}; got {found}. "
            "Give one endpoint per input, and pad sequences to one length."
        )
    return count


def take_rows(tree: Rows, rows: Int[Array | np.ndarray, "..."]) -> Rows:
    """Index every leaf. NumPy data stays on the host, so that only the rows in use are copied."""

    def take(leaf: Any) -> Any:
        if isinstance(rows, np.ndarray) and not isinstance(leaf, jax.Array):
            return np.asarray(leaf)[rows]
        return _take_on_device(leaf, rows)

    return jax.tree.map(take, tree)


@jax.jit
def _take_on_device(leaf: Shaped[Array, "row ..."], rows: Int[Array, "..."]) -> Array:
    sharding = jax.typeof(leaf).sharding
    if any(sharding.spec):  # on Explicit mesh axes JAX wants to be told where the rows go
        return leaf.at[rows].get(out_sharding=sharding.update(spec=P()))
    return leaf[rows]


def num_rows(tree: Rows) -> int:
    return len(jax.tree.leaves(tree)[0])
