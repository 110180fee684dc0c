"""Reading `mask=`: which weights the chains move."""

import fnmatch
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from simplicity_jax._model import (
    Leaf,
    all_paths,
    is_linen_variables,
    named_leaves,
    trainable_leaves,
)


def select_weights(mask: Any, params: Any) -> dict[str, Any]:
    """The moving weights by path: True for a whole array, or a boolean array of its shape."""
    leaves = trainable_leaves(params)
    if not any(np.size(leaf.value) for leaf in leaves.values()):
        raise ValueError("params has no trainable floating-point array. Pass the model's weights.")
    parts = list(mask) if isinstance(mask, list | tuple) and mask else [mask]
    if mask is None:
        chosen: dict[str, Any] = dict.fromkeys(leaves, True)
    elif all(map(_is_filter, parts)):
        chosen = {name: True for part in parts for name in _filtered(part, leaves)}
    else:
        chosen = _from_tree(mask, leaves, params)
    if not chosen:
        raise ValueError("mask matches no trainable weight. Set at least one entry to True.")
    return {name: on for name, on in chosen.items() if np.size(leaves[name].value)}


def _is_filter(part: Any) -> bool:
    return isinstance(part, str) or (callable(part) and jax.tree_util.all_leaves([part]))


def _filtered(part: Any, leaves: dict[str, Leaf]) -> list[str]:
    if isinstance(part, str):
        names = [name for name in leaves if fnmatch.fnmatchcase(f"/{name}/", f"*/{part}/*")]
        names = [part] if part in leaves and not names else names
    else:
        predicate = nnx.filterlib.to_predicate(part)
        names = [
            name
            for name, leaf in leaves.items()
            if predicate(leaf.path, leaf.value if leaf.variable is None else leaf.variable)
        ]
    if not names:
        raise ValueError(f"mask {part!r} matches no trainable weight. Choose from {_some(leaves)}.")
    return names


def _from_tree(mask: Any, leaves: dict[str, Leaf], params: Any) -> dict[str, Any]:
    entries = {leaf.path: leaf.value for leaf in named_leaves(mask).values()}
    if is_linen_variables(params) and not any(path[:1] in ((), ("params",)) for path in entries):
        entries = {("params", *path): value for path, value in entries.items()}
    known = {path[:i] for path in all_paths(params) for i in range(len(path) + 1)}
    if stray := ["/".join(map(str, path)) for path in entries if path not in known]:
        raise ValueError(
            f"mask does not match the tree of params, which has no {stray[0]!r}. "
            f"Its weights are {_some(leaves)}."
        )
    chosen = {}
    for name, leaf in leaves.items():
        prefixes = [leaf.path[:i] for i in range(len(leaf.path) + 1) if leaf.path[:i] in entries]
        if not prefixes:
            raise ValueError(
                f"mask does not match the tree of params: it has no entry for {name!r}. "
                "Give True or False for every weight, or for a subtree that holds it."
            )
        on = _entries_that_move(name, entries[prefixes[0]], np.shape(leaf.value))
        if on is not False:
            chosen[name] = on
    return chosen


def _entries_that_move(name: str, entry: Any, shape: tuple[int, ...]) -> Any:
    traced = isinstance(entry, jax.core.Tracer)
    entry = entry if traced else np.asarray(entry)
    if entry.dtype != bool:
        raise TypeError(f"mask for {name!r} must be boolean; got {entry.dtype}. Use .astype(bool).")
    try:
        whole = (jnp if traced else np).broadcast_to(entry, shape)
    except ValueError as error:
        raise ValueError(
            f"mask for {name!r} has shape {entry.shape}. It must broadcast to {shape}."
        ) from error
    if not traced and (entry.all() or not entry.any()):
        return bool(entry.all())
    return whole


def _some(leaves: dict[str, Leaf]) -> str:
    return ", ".join(list(leaves)[:12]) + (", ..." if len(leaves) > 12 else "")
