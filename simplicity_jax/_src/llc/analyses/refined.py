"""The LLC of each layer, and of each attention head."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from flax import traverse_util
from jaxtyping import PRNGKeyArray

from simplicity_jax._src.core.checks import check_count
from simplicity_jax._src.core.control import is_traced
from simplicity_jax._src.llc.estimate import estimate_llc, quietly, shared_localization, warn_of
from simplicity_jax._src.llc.judging.result import LLCResult
from simplicity_jax._src.objective.data import read_once
from simplicity_jax._src.objective.leaves import (
    Leaf,
    Path,
    is_linen_variables,
    path_name,
    trainable_leaves,
)
from simplicity_jax._src.objective.masks import select_weights
from simplicity_jax._src.objective.objective import LossFn

Masks = dict[str, Callable[[], Any]]  # each is made when it is needed, since it can be large

# Where Flax's attention layers keep the head axis. The output bias belongs to no head.
_HEAD_AXES = {
    **{(part, "kernel"): -2 for part in ("query", "key", "value")},
    **{(part, "bias"): -2 for part in ("query", "key", "value")},
    ("out", "kernel"): -3,
}


def llc_by_layer(
    key: PRNGKeyArray,
    loss_fn: LossFn,
    params: Any,
    data: Any,
    *,
    depth: int | None = None,
    stacked: str | None = None,
    **options: Any,
) -> dict[str, LLCResult]:
    """The LLC with only one layer moving, for every layer, keyed by its path.

    A layer is a module that holds arrays or, given `depth`, a subtree at that depth.
    Arrays that match the pattern `stacked` hold one layer at each index of their first axis, as
    after `nn.scan` or `nnx.vmap`. The other arguments are those of `estimate_llc`. With no
    `localization`, all layers get the one that it would choose for the whole model.
    """
    return _estimate_each(layer_masks(params, depth, stacked), key, loss_fn, params, data, options)


def llc_by_head(
    key: PRNGKeyArray,
    loss_fn: LossFn,
    params: Any,
    data: Any,
    **options: Any,
) -> dict[str, LLCResult]:
    """The LLC with only one attention head moving, for every head, keyed "layer/head_0".

    The arguments are those of `estimate_llc`. With no `localization`, all heads get the one that
    it would choose for the whole model.
    """
    return _estimate_each(head_masks(params), key, loss_fn, params, data, options)


def layer_masks(params: Any, depth: int | None, stacked: str | None) -> Masks:
    depth = depth if depth is None else check_count("depth", depth)
    leaves, root = trainable_leaves(params), int(is_linen_variables(params))
    layers: dict[str, list[tuple[Leaf, tuple[int, ...]]]] = {}
    stacks = {} if stacked is None else select_weights(stacked, params)
    for name, leaf in leaves.items():
        path = leaf.path[root:]
        layer = path_name(path[:depth] if depth else path[:-1] or path)
        for index in np.ndindex(leaf.value.shape[:1] if name in stacks else ()):
            layers.setdefault(layer + _suffix(index), []).append((leaf, index))

    def mask(layer: str) -> Any:
        moving = {x.path: _only(x.value.shape, i) if i else True for x, i in layers[layer]}
        return _mask(leaves, moving)

    return {layer: functools.partial(mask, layer) for layer in layers}


def head_masks(params: Any) -> Masks:
    return {
        f"{name}/head_{head}".lstrip("/"): functools.partial(attention_head, params, name, head)
        for name, (*_, num_heads) in _attention_layers(params).items()
        for head in range(num_heads)
    }


def attention_head(params: Any, layer: str, head: int) -> dict[Any, Any]:
    """A `mask` for one head of a linen or NNX attention layer, given by its path.

    It holds the head's query, key, value and output weights. Where heads share keys and values,
    it holds those of the head's group. A layer of a stack is named as in "blocks/attention[2]".
    """
    layers, leaves = _attention_layers(params), trainable_leaves(params)
    if layer not in layers:
        raise ValueError(f"layer must be one of {', '.join(map(repr, layers))}; got {layer!r}.")
    path, index, num_heads = layers[layer]
    if check_count("head", head, minimum=0) >= num_heads:
        raise ValueError(f"head must be below {num_heads}, the number of heads of {layer!r}.")
    moving = {}
    for leaf in leaves.values():
        if leaf.path[:-2] == path and (axis := _HEAD_AXES.get(leaf.path[-2:])) is not None:
            shape = leaf.value.shape
            if len(shape) - len(index) != (3 if leaf.path[-1] == "kernel" else 2):
                raise ValueError(f"{path_name(leaf.path)!r} has the unexpected shape {shape}.")
            own = (head * shape[axis] // num_heads, *[slice(None)] * (-1 - axis))
            moving[leaf.path] = _only(shape, (*index, ..., *own))
    return _mask(leaves, moving)


def _attention_layers(params: Any) -> dict[str, tuple[Path, tuple[int, ...], int]]:
    """By name: its path, its place in a stack and its number of heads."""
    root = int(is_linen_variables(params))
    shapes = {leaf.path: np.shape(leaf.value) for leaf in trainable_leaves(params).values()}
    layers = {}
    for path, shape in shapes.items():
        if path[-2:] == ("query", "kernel") and len(shape) >= 3:
            if shapes.get((*path[:-2], "out", "kernel"), shape)[:-3] != shape[:-3]:
                raise ValueError(f"The stack {path_name(path)!r} must have its layers' axis first.")
            for index in np.ndindex(shape[:-3]):
                layers[path_name(path[root:-2]) + _suffix(index)] = path[:-2], index, shape[-2]
    if not layers:
        raise ValueError(
            "params has no Flax attention layer, whose query/kernel is (features, heads, size). "
            "For other layers, pass boolean arrays as mask to estimate_llc."
        )
    return layers


def _estimate_each(
    masks: Masks, key: Any, loss_fn: Any, params: Any, data: Any, options: dict[str, Any]
) -> dict[str, LLCResult]:
    if clash := {"mask", "checkpoint_dir"} & set(options):
        raise ValueError(f"{clash.pop()} applies to one run. Pass it to estimate_llc instead.")
    data, options = read_once(data, options)
    options["localization"] = shared_localization(key, loss_fn, params, data, options)
    results = {}
    for name, mask in masks.items():
        with quietly():
            result = estimate_llc(key, loss_fn, params, data, mask=mask(), **options)
        if not is_traced(result):
            warn_of(result, f"In {name}: ")
        results[name] = result
    return results


def _mask(leaves: dict[str, Leaf], moving: dict[Path, Any]) -> Any:
    flat = {leaf.path: moving.get(leaf.path, False) for leaf in leaves.values()}
    return flat[()] if () in flat else traverse_util.unflatten_dict(flat)


def _only(shape: tuple[int, ...], index: tuple[Any, ...]) -> np.ndarray:
    on = np.zeros(shape, bool)
    on[index] = True
    return on


def _suffix(index: tuple[int, ...]) -> str:
    return "".join(f"[{i}]" for i in index)
