"""The LLC of each layer, and of each attention head."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from flax import traverse_util
from jaxtyping import PRNGKeyArray

from simplicity_jax._src.core.checks import check_count
from simplicity_jax._src.core.control import is_traced
from simplicity_jax._src.llc.estimate import (
    estimate_llc,
    quietly,
    shared_localization,
    warn_of,
    with_defaults,
)
from simplicity_jax._src.llc.judging.result import LLCResult
from simplicity_jax._src.llc.plan import make_plan
from simplicity_jax._src.objective.data import read_once
from simplicity_jax._src.objective.leaves import (
    Leaf,
    Path,
    is_linen_variables,
    modules_in,
    path_name,
    trainable_leaves,
)
from simplicity_jax._src.objective.masks import select_weights
from simplicity_jax._src.objective.objective import LossFn

Masks = dict[str, Callable[[], Any]]  # each is made when it is needed, since it can be large
Shape = tuple[int, ...]
Head = dict[Path, np.ndarray]  # masks that broadcast to its arrays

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
    data, options = read_once(data, options)
    # This shows a PyTorch model its inputs, from which it finds its heads.
    make_plan(key, loss_fn, params, data, with_defaults(options))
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
        moving = {x.path: _only(x.value.shape, {0: i[0]}) if i else True for x, i in layers[layer]}
        return _mask(leaves, moving)

    return {layer: functools.partial(mask, layer) for layer in layers}


def head_masks(params: Any) -> Masks:
    leaves = trainable_leaves(params)
    return {
        f"{layer}/head_{number}".lstrip("/"): functools.partial(_mask, leaves, head)
        for layer, heads in _attention_layers(params).items()
        for number, head in enumerate(heads)
    }


def attention_head(params: Any, layer: str, head: int) -> dict[Any, Any]:
    """A `mask` for one head of a Flax or PyTorch attention layer, given by its path.

    It holds the head's query, key, value and output weights. Where heads share keys and values,
    it holds those of the head's group. A layer of a stack is named as in "blocks/attention[2]".
    """
    if layer not in (layers := _attention_layers(params)):
        raise ValueError(f"layer must be one of {', '.join(map(repr, layers))}; got {layer!r}.")
    if check_count("head", head, minimum=0) >= (count := len(layers[layer])):
        raise ValueError(f"head must be below {count}, the number of heads of {layer!r}.")
    return _mask(trainable_leaves(params), layers[layer][head])  # type: ignore[no-any-return]


def _attention_layers(params: Any) -> dict[str, list[Head]]:
    root, leaves = int(is_linen_variables(params)), trainable_leaves(params)
    shapes = {leaf.path: np.shape(leaf.value) for leaf in leaves.values()}
    layers = {}
    for path, shape in shapes.items():
        if path[-2:] == ("query", "kernel") and len(shape) >= 3:
            if shapes.get((*path[:-2], "out", "kernel"), shape)[:-3] != shape[:-3]:
                raise ValueError(f"The stack {path_name(path)!r} must have its layers' axis first.")
            own = {x: shapes[x] for x in shapes if x[:-2] == path[:-2] and x[-2:] in _HEAD_AXES}
            for index in np.ndindex(shape[:-3]):
                heads = [_flax_head(own, index, i, shape[-2]) for i in range(shape[-2])]
                layers[path_name(path[root:-2]) + _suffix(index)] = heads
    for place, model in modules_in(params).items():
        for name, heads in getattr(model, "attention_heads", dict)().items():
            heads = [{(*place, *path): on for path, on in head.items()} for head in heads]
            if heads[0].keys() & shapes:  # or else all its weights are frozen
                layers[path_name((*place, name))] = heads
    if not layers:
        raise ValueError(
            "params has no attention layer: none of Flax's, whose query/kernel is (features, "
            "heads, size), and none from PyTorch. For others, pass boolean arrays as mask."
        )
    return layers


def _flax_head(shapes: dict[Path, Shape], layer: Shape, head: int, num_heads: int) -> Head:
    masks = {}
    for path, shape in shapes.items():
        axis = _HEAD_AXES[path[-2:]]
        if len(shape) - len(layer) != (3 if path[-1] == "kernel" else 2):
            raise ValueError(f"{path_name(path)!r} has the unexpected shape {shape}.")
        own = dict(enumerate(layer)) | {len(shape) + axis: head * shape[axis] // num_heads}
        masks[path] = _only(shape, own)
    return masks


def _estimate_each(
    masks: Masks, key: Any, loss_fn: Any, params: Any, data: Any, options: dict[str, Any]
) -> dict[str, LLCResult]:
    if clash := {"mask", "checkpoint_dir"} & set(options):
        raise ValueError(f"{clash.pop()} applies to one run. Pass it to estimate_llc instead.")
    data, options = read_once(data, options)
    is_chosen = options.get("localization") is None
    options["localization"] = shared_localization(key, loss_fn, params, data, options)
    with quietly():
        results = {
            name: estimate_llc(key, loss_fn, params, data, mask=mask(), **options)
            for name, mask in masks.items()
        }
    if is_chosen:
        results = {name: x.replace(local_nbeta=0 * x.nbeta) for name, x in results.items()}
    if not is_traced(results):
        warn_of(results)
    return results


def _mask(leaves: dict[str, Leaf], moving: dict[Path, Any]) -> Any:
    flat = {leaf.path: moving.get(leaf.path, False) for leaf in leaves.values()}
    for leaf in leaves.values():
        if np.ndim(flat[leaf.path]):
            flat[leaf.path] = np.broadcast_to(flat[leaf.path], np.shape(leaf.value)).copy()
    return flat[()] if () in flat else traverse_util.unflatten_dict(flat)


def _only(shape: Shape, places: dict[int, int]) -> np.ndarray:
    """True at one place along each of some axes. It has length one along the others."""
    on = np.zeros([size if axis in places else 1 for axis, size in enumerate(shape)], bool)
    on[tuple(places.get(axis, 0) for axis in range(len(shape)))] = True
    return on


def _suffix(index: tuple[int, ...]) -> str:
    return "".join(f"[{i}]" for i in index)
