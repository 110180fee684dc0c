"""Which weights of a PyTorch module belong to each attention head.

Families name and fuse their projections in many ways, so the module itself is asked. A gradient
of NaN at a head's output reaches exactly the weights that the output is computed from, whatever
their values.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

Head = dict[str, np.ndarray]  # by the name of a parameter, a mask that broadcasts to it
_ATTENTION = re.compile("attention|attn|mha", re.IGNORECASE)
_COUNTS = "num_heads", "n_head", "n_heads", "num_attention_heads"


def stock_heads(module: Any) -> dict[str, list[Head]]:
    """Of each `nn.MultiheadAttention`, which computes in one call that cannot be watched."""

    def head(layer: Any, prefix: str, number: int) -> Head:
        own = np.arange(layer.embed_dim) // layer.head_dim == number
        masks = {f"{x}_proj_weight": own[:, None] for x in "qkv"} | {"bias_k": own, "bias_v": own}
        masks |= {"in_proj_weight": np.tile(own, 3)[:, None], "in_proj_bias": np.tile(own, 3)}
        return {
            f"{prefix}.{x}".lstrip("."): on for x, on in (masks | {"out_proj.weight": own}).items()
        }

    return {
        name: [head(layer, name, i) for i in range(layer.num_heads)]
        for name, layer in module.named_modules()
        if isinstance(layer, torch.nn.MultiheadAttention)
    }


def candidates(module: Any) -> dict[str, Any]:
    """The other submodules that may be attention layers."""
    return {
        name: part
        for name, part in module.named_modules()
        if _ATTENTION.search(type(part).__name__ + name.rpartition(".")[2])
        and len(_projections(part)) > 1
        and not stock_heads(part)
    }


def watched_heads(module: Any, args: Any, kwargs: Any) -> dict[str, list[Head]]:
    """Of the `candidates`, from one call of the module."""
    found: dict[str, list[Head]] = {}
    last: list[Any] = []  # the latest projection to be called, and its input
    layers = candidates(module)
    names = {id(x): name for name, x in module.named_parameters()}

    def detach(tree: Any) -> Any:
        return tree_map_only(torch.Tensor, lambda x: x.detach() if x.requires_grad else x, tree)

    def leave(layer: Any, _: Any, output: Any) -> Any:
        name = next(name for name in layers if layers[name] is layer)
        if not any(layers[x] in layer.modules() for x in found):
            if not (heads := _heads(layer, last[0], last[1], names)):
                return output
            found[name] = heads
        return detach(output)

    with contextlib.ExitStack() as stack, torch.enable_grad():
        for layer in layers.values():
            enter = layer.register_forward_pre_hook(lambda _, *x: detach(x), with_kwargs=True)
            for hook in (enter, layer.register_forward_hook(leave), *_watch(layer, last)):
                stack.enter_context(hook)
        for weight in module.parameters():
            stack.callback(weight.requires_grad_, weight.requires_grad)
            weight.requires_grad_(False)
        for layer in layers.values():
            layer.requires_grad_()
        module(*args, **kwargs)
    return found


def _watch(layer: Any, last: list[Any]) -> Iterator[Any]:
    def note(projection: Any, args: Any) -> None:
        last[:] = projection, args[0]

    for projection in _projections(layer):
        yield projection.register_forward_pre_hook(note)
    # A norm belongs to no head, and one across the heads would tie them together.
    for part in layer.modules():
        if "Norm" in type(part).__name__:
            yield part.register_forward_hook(lambda _, args, output: args[0])


def _heads(layer: Any, out: Any, mixed: Any, names: dict[int, str]) -> list[Head]:
    """`mixed` holds the heads' outputs side by side, and `out` projects it."""
    if not mixed.requires_grad:
        return []
    weights, width = list(layer.parameters()), mixed.shape[-1]

    def poisoned(start: int, stop: int) -> Any:
        units = torch.zeros(width, dtype=mixed.dtype)
        units[start:stop] = torch.nan
        return units

    def sources(start: int, stop: int) -> Head:
        seed = poisoned(start, stop).expand_as(mixed)
        slopes = torch.autograd.grad(mixed, weights, seed, retain_graph=True, allow_unused=True)
        pairs = zip(weights, slopes, strict=True)
        return {names[id(w)]: _compact(g.isnan().numpy()) for w, g in pairs if g is not None}

    def readers(start: int, stop: int) -> Head:
        (slope,) = torch.autograd.grad(out.forward(poisoned(start, stop)[None]).sum(), out.weight)
        return {names[id(out.weight)]: _compact(slope.isnan().numpy())}

    # The outputs of one head share their queries and keys, and differ by one row of values.
    first = sources(0, 1)

    def news(unit: int) -> int:
        return sum((on & ~first[name]).sum() for name, on in sources(unit, unit + 1).items())

    within = news(1)
    size = next((x for x in range(2, width) if not width % x and news(x) > within), width)
    stated = [getattr(layer, name) for name in _COUNTS if hasattr(layer, name)]
    if stated and width // size not in stated:
        raise ValueError(
            f"{type(layer).__name__} has {stated[0]} heads, but its weights do not part into so "
            "many. Merge any adapters first, or pass boolean arrays as mask."
        )
    return [sources(i, i + size) | readers(i, i + size) for i in range(0, width, size)]


def _projections(layer: Any) -> list[Any]:
    return [
        part
        for part in layer.modules()
        if getattr(getattr(part, "weight", None), "ndim", 0) == 2
        and not isinstance(part, torch.nn.Embedding)
    ]


def _compact(mask: Any) -> np.ndarray:
    """With length one along the axes where it does not vary."""
    for axis in range(mask.ndim):
        if (mask == (line := mask.any(axis, keepdims=True))).all():
            mask = line
    return mask
