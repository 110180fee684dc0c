"""Reading `mask=`: which weights move."""

import fnmatch
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from simplicity_jax._src.objective.leaves import (
    Leaf,
    as_tree,
    is_linen_variables,
    named_leaves,
    path_name,
    trainable_leaves,
)


def select_weights(mask: Any, params: Any, most_idle: int = 0) -> dict[str, Any]:
    """The moving weights by path: True for a whole array, or a boolean array of its shape.

    Boolean arrays that are all true or all false stay arrays, so that other values need no other
    program, unless that would carry `most_idle` frozen weights along.
    """
    leaves = trainable_leaves(params)
    if not any(np.size(leaf.value) for leaf in leaves.values()):
        raise ValueError("params has no trainable floating-point array. Pass the model's weights.")
    parts = list(mask) if isinstance(mask, list | tuple) and mask else [mask]
    chosen: dict[str, Any] = {}
    if all(map(_is_filter, parts)):
        for part in parts:
            for name, on in _filtered(part, leaves).items():
                other = chosen.get(name, False)
                chosen[name] = True if on is True or other is True else on | other
        named = {key for part in parts if isinstance(part, str) for key in part.split("/")}
    else:
        chosen = _from_tree(True if mask is None else mask, leaves, params)
        named = {key for leaf in named_leaves(mask).values() for key in leaf.path}

    known = {name: on for name, on in chosen.items() if isinstance(on, np.ndarray)}
    idle = {name: on.size for name, on in known.items() if not on.any()}
    if len(idle) == len(chosen):
        raise ValueError("mask matches no trainable weight. Set at least one entry to True.")
    for name in chosen.keys() - idle.keys():
        if (doubt := leaves[name].doubt) and doubt[0] not in named:
            raise ValueError(
                f"{name!r} may be a weight, or {doubt[1]}. Say which with mask: it moves only if "
                f"mask names {doubt[0]!r}. Its weights are {_some(leaves)}."
            )
    if sum(idle.values()) >= most_idle:
        whole = {name: True for name, on in known.items() if on.all()}
        chosen = {name: on for name, on in (chosen | whole).items() if name not in idle}
    return {name: chosen[name] for name in leaves if name in chosen and np.size(leaves[name].value)}


def _matching(pattern: str, leaves: dict[str, Leaf]) -> list[str]:
    names = [name for name in leaves if fnmatch.fnmatchcase(f"/{name}/", f"*/{pattern}/*")]
    return [pattern] if pattern in leaves and not names else names


def _is_filter(part: Any) -> bool:
    return isinstance(part, str) or (callable(part) and jax.tree_util.all_leaves([part]))


def _filtered(part: Any, leaves: dict[str, Leaf]) -> dict[str, Any]:
    found: dict[str, Any]
    if not isinstance(part, str):
        accepts = nnx.filterlib.to_predicate(part)
        found = {
            name: True
            for name, leaf in leaves.items()
            if accepts(leaf.path, leaf.value if leaf.variable is None else leaf.variable)
        }
    else:
        found = dict.fromkeys(_matching(part, leaves), True)
    if not found and (stack := re.fullmatch(r"(.+)\[(\d+)\]", str(part))):
        for name in _matching(stack[1], leaves):
            shape, layer = np.shape(leaves[name].value), int(stack[2])
            if not shape or layer >= shape[0]:
                raise ValueError(f"mask {part!r} is past the end of {name!r}, of shape {shape}.")
            on = np.zeros(shape, bool)
            on[layer] = True
            found[name] = on
    if not found:
        raise ValueError(f"mask {part!r} matches no trainable weight. Choose from {_some(leaves)}.")
    return found


def _from_tree(mask: Any, leaves: dict[str, Leaf], params: Any) -> dict[str, Any]:
    entries = {leaf.path: leaf.value for leaf in named_leaves(mask).values()}
    if is_linen_variables(params) and () not in entries:
        if not any(path[0] == "params" for path in entries):
            entries = {("params", *path): value for path, value in entries.items()}
        covered = {path[0] for path in entries}
        entries |= {(collection,): False for collection in params if collection not in covered}
    paths = [leaf.path for leaf in named_leaves(as_tree(params)[1]).values()]
    known = {path[:i] for path in paths for i in range(len(path) + 1)}
    if stray := [path for path, on in entries.items() if path not in known and on is not False]:
        raise ValueError(
            f"mask does not match the tree of params, which has no {path_name(stray[0])!r}. "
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
    if isinstance(entry, bool | np.bool_):
        return bool(entry)
    xp = jnp if isinstance(entry, jax.core.Tracer) else np
    if (entry := xp.asarray(entry)).dtype != bool:
        raise TypeError(f"mask for {name!r} must be boolean; got {entry.dtype}. Use .astype(bool).")
    try:
        return xp.broadcast_to(entry, shape)
    except ValueError as error:
        raise ValueError(
            f"mask for {name!r} has shape {entry.shape}. It must broadcast to {shape}."
        ) from error


def _some(leaves: dict[str, Leaf]) -> str:
    return ", ".join(list(leaves)[:12]) + (", ..." if len(leaves) > 12 else "")
