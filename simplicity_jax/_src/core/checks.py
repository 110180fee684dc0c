"""Argument checks whose errors name the argument and the fix."""

import math
import numbers
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

Scalar = Float[Array, ""]


def check_count(name: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a Python integer (static under jit); got {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}; got {value}.")
    return int(value)


def check_size(bits: int, **factors: int) -> None:
    """Refuse to allocate more than 2^bits values."""
    if (size := math.prod(factors.values())) > 2**bits:
        named = " x ".join(f"{name} ({count:,})" for name, count in factors.items())
        raise ValueError(f"{named} is {size:,} values, past the limit of 2^{bits}. Use fewer.")


def check_positive(
    name: str, value: Any, *, allow_zero: bool = False, below: float = np.inf
) -> Any:
    """A scalar in (0, below), as a float. A traced one passes through, so it can be vmapped."""
    if (
        not isinstance(value, numbers.Real | jax.Array | np.ndarray)
        or getattr(value, "ndim", 0) > 0
    ):
        raise TypeError(f"{name} must be one number; got {value!r}.")
    if isinstance(value, jax.core.Tracer):
        return value
    number = float(value)
    if not (0 < number < below or (allow_zero and number == 0)):
        lower = "zero or positive" if allow_zero else "positive"
        upper = "finite" if below == np.inf else f"below {below:g}"
        raise ValueError(f"{name} must be {lower} and {upper}; got {number:g}.")
    return number


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def check_callable(name: str, value: Any, signature: str) -> jax.tree_util.Partial:
    """The function as a pytree, so that jit caches on it and traces a Partial's arguments."""
    if not callable(value):
        raise TypeError(f"{name} must be a function {signature}; got {type(value).__name__}.")
    return value if isinstance(value, jax.tree_util.Partial) else jax.tree_util.Partial(value)


def plain_examples(tree: PyTree) -> PyTree:
    """With a dict for any other mapping, such as a tokenizer's output, and in native byte order."""

    def plain(leaf: Any) -> Any:
        if isinstance(leaf, Mapping):
            return plain_examples(dict(leaf))
        if isinstance(leaf, np.ndarray) and not leaf.dtype.isnative:
            return leaf.astype(leaf.dtype.newbyteorder("="))
        return leaf

    return tree if callable(tree) else jax.tree.map(plain, tree)


def count_examples(name: str, tree: PyTree) -> int:
    """The length of the leading axis that every array of `tree` shares."""
    lengths = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        where = name + jax.tree_util.keystr(path)
        if not getattr(leaf, "shape", ()):
            raise TypeError(
                f"{where} must be an array with one row per example; got "
                f"{type(leaf).__name__} with no leading axis. Convert lists with numpy.asarray."
            )
        if hasattr(leaf, "toarray"):
            raise TypeError(f"{where} is a sparse matrix, which JAX cannot take. Pass .toarray().")
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OSUMm":
            raise TypeError(
                f"{where} is an array of {leaf.dtype}. Keep only arrays of numbers: convert it "
                "with astype, and pad rows of different lengths."
            )
        lengths[where] = leaf.shape[0]
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{where} has {length}" for where, length in lengths.items())
        raise ValueError(
            f"The leading axes of {name} differ: {found}. Give every array one row per example."
        )
    if not any(lengths.values()):
        raise ValueError(f"{name} is empty. Pass arrays with at least one example.")
    return next(iter(lengths.values()))


def is_float(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)


def widen(tree: PyTree[Array]) -> PyTree[Array]:
    """Every float array in float32 or wider; other leaves as they are."""
    return jax.tree.map(
        lambda x: x.astype(jnp.float32) if is_float(x) and x.dtype.itemsize < 4 else x, tree
    )
