"""The LLC of each layer, and of each attention head."""

from collections.abc import Callable
from typing import Any

import numpy as np
from flax import traverse_util
from jaxtyping import ArrayLike, PRNGKeyArray

from simplicity_jax._checks import check_count
from simplicity_jax._model import Leaf, is_linen_variables, trainable_leaves
from simplicity_jax.llc.estimator import estimate_llc
from simplicity_jax.llc.result import LLCResult

Path = tuple[Any, ...]
# Where Flax's attention layers keep the head axis. The output bias belongs to no head.
_HEAD_AXES = {
    **{(part, "kernel"): -2 for part in ("query", "key", "value")},
    **{(part, "bias"): -2 for part in ("query", "key", "value")},
    ("out", "kernel"): 0,
}


def llc_by_layer(
    key: PRNGKeyArray,
    loss_fn: Callable[[Any, Any], ArrayLike],
    params: Any,
    data: Any,
    *,
    depth: int | None = None,
    **options: Any,
) -> dict[str, LLCResult]:
    """The LLC with only one layer moving, for every layer, keyed by its path.

    A layer is a module that holds arrays or, given `depth`, a subtree at that depth.
    The other arguments are those of `estimate_llc`.
    """
    depth = depth if depth is None else check_count("depth", depth)
    leaves, root = trainable_leaves(params), int(is_linen_variables(params))
    layers: dict[Path, dict[Path, Any]] = {}
    for leaf in leaves.values():
        path = leaf.path[root:]
        layers.setdefault(path[:depth] if depth else path[:-1] or path, {})[leaf.path] = True
    masks = {_name(layer): _mask(leaves, moving) for layer, moving in layers.items()}
    return _estimate_each(masks, key, loss_fn, params, data, options)


def llc_by_head(
    key: PRNGKeyArray,
    loss_fn: Callable[[Any, Any], ArrayLike],
    params: Any,
    data: Any,
    **options: Any,
) -> dict[str, LLCResult]:
    """The LLC with only one attention head moving, for every head, keyed "layer/head_0".

    The arguments are those of `estimate_llc`.
    """
    masks = {
        f"{name}/head_{head}".lstrip("/"): attention_head(params, name, head)
        for name, (_, num_heads) in _attention_layers(params).items()
        for head in range(num_heads)
    }
    return _estimate_each(masks, key, loss_fn, params, data, options)


def attention_head(params: Any, layer: str, head: int) -> dict[Any, Any]:
    """A `mask` for one head of a linen or NNX attention layer, given by its path.

    It holds the head's query, key, value and output weights. Where heads share keys and values,
    it holds those of the head's group.
    """
    layers, leaves = _attention_layers(params), trainable_leaves(params)
    if layer not in layers:
        raise ValueError(f"layer must be one of {', '.join(map(repr, layers))}; got {layer!r}.")
    path, num_heads = layers[layer]
    if check_count("head", head, minimum=0) >= num_heads:
        raise ValueError(f"head must be below {num_heads}, the number of heads of {layer!r}.")
    moving = {}
    for leaf in leaves.values():
        if leaf.path[:-2] == path and (axis := _HEAD_AXES.get(leaf.path[-2:])) is not None:
            moving[leaf.path] = on = np.zeros(leaf.value.shape, bool)
            np.moveaxis(on, axis, 0)[head * on.shape[axis] // num_heads] = True
    return _mask(leaves, moving)


def _attention_layers(params: Any) -> dict[str, tuple[Path, int]]:
    root = int(is_linen_variables(params))
    layers = {
        _name(leaf.path[root:-2]): (leaf.path[:-2], leaf.value.shape[1])
        for leaf in trainable_leaves(params).values()
        if leaf.path[-2:] == ("query", "kernel") and leaf.value.ndim == 3
    }
    if not layers:
        raise ValueError(
            "params has no Flax attention layer, whose query/kernel is (features, heads, size). "
            "For other layers, pass boolean arrays as mask to estimate_llc."
        )
    return layers


def _estimate_each(
    masks: dict[str, Any], key: Any, loss_fn: Any, params: Any, data: Any, options: dict[str, Any]
) -> dict[str, LLCResult]:
    if clash := {"mask", "checkpoint_dir"} & set(options):
        raise ValueError(f"{clash.pop()} applies to one run. Pass it to estimate_llc instead.")
    return {
        name: estimate_llc(key, loss_fn, params, data, mask=mask, **options)
        for name, mask in masks.items()
    }


def _mask(leaves: dict[str, Leaf], moving: dict[Path, Any]) -> Any:
    flat = {leaf.path: moving.get(leaf.path, False) for leaf in leaves.values()}
    return flat[()] if () in flat else traverse_util.unflatten_dict(flat)


def _name(path: Path) -> str:
    return "/".join(map(str, path))
