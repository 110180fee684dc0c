"""The moving weights as stacks of matrices, which is the form that the mass factors.

Arrays of one shape share a stack, since XLA compiles every operation once for each.
"""

import dataclasses
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from simplicity_jax._src.core.devices import spec_of
from simplicity_jax._src.objective.model import Weights

Stacks = list[Float[Array, "... matrix left right"]]
# For an array that moves only in part: along each axis the places that do, or None for all.
Places = dict[str, tuple[Int[Array | np.ndarray, " place"] | None, ...]]
_JOINED_UP_TO = 256  # weights; so few are one vector, and get a dense mass


class Stack(NamedTuple):
    names: tuple[str, ...]
    shape: tuple[int, int, int]
    spec: tuple[Any, Any, Any]  # the mesh axes along which each of the three is sharded


@dataclasses.dataclass(frozen=True)
class Matrices:
    stacks: tuple[Stack, ...]
    shapes: tuple[tuple[str, tuple[int, ...], np.dtype], ...]  # of each array, by name
    uncropped: tuple[tuple[str, tuple[int, ...]], ...]  # the true shapes of those with `Places`

    @property
    def size(self) -> int:
        return sum(math.prod(stack.shape) for stack in self.stacks)

    def stack(self, weights: Weights, places: Places) -> Stacks:
        weights = weights | {name: _crop(weights[name], places[name]) for name in places}

        def join(names: tuple[str, ...], shape: tuple[int, ...]) -> Array:
            if math.prod(shape[:2]) == 1:
                return jnp.concatenate([weights[name].ravel() for name in names]).reshape(shape)
            return jnp.concatenate([weights[name].reshape(-1, *shape[1:]) for name in names])

        return [join(names, shape) for names, shape, _ in self.stacks]

    def unstack(self, stacks: Stacks, places: Places) -> Weights:
        forms, weights = {name: (shape, dtype) for name, shape, dtype in self.shapes}, {}
        for (names, shape, _), stack in zip(self.stacks, stacks, strict=True):
            stack = stack.ravel() if math.prod(shape[:2]) == 1 else stack
            lengths = [math.prod(forms[name][0]) // math.prod(stack.shape[1:]) for name in names]
            for name, part in zip(names, jax.lax.split(stack, lengths), strict=True):
                weights[name] = part.reshape(forms[name][0]).astype(forms[name][1])
        return weights | {x: _uncrop(weights[x], places[x], shape) for x, shape in self.uncropped}


def places_of(mask: np.ndarray) -> Any:
    """The smallest box that holds the mask, such as one head of one layer."""
    lines = [mask.any(tuple(set(range(mask.ndim)) - {axis})) for axis in range(mask.ndim)]
    return tuple(
        None if on.all() else np.array(np.flatnonzero(on) if on.any() else [0], np.int32)
        for on in lines
    )


def _crop(array: Array, places: Any) -> Array:
    for axis, own in enumerate(places):
        array = array if own is None else jnp.take(array, own, axis, mode="clip")
    return array


def _uncrop(array: Array, places: Any, shape: tuple[int, ...]) -> Array:
    for axis, own in reversed(list(enumerate(places))):
        if own is not None:
            wider = jnp.zeros(array.shape[:axis] + shape[axis:], array.dtype)
            array = wider.at[(*[slice(None)] * axis, own)].set(array, unique_indices=True)
    return array


def as_matrices(weights: dict[str, Any], places: Places) -> Matrices:
    uncropped = tuple((name, weights[name].shape) for name in sorted(places))
    weights = weights | {
        name: jax.eval_shape(_crop, weights[name], places[name]) for name in places
    }
    shapes = tuple((name, w.shape, w.dtype) for name, w in sorted(weights.items()))
    size = sum(w.size for w in weights.values())
    if size <= _JOINED_UP_TO:
        return Matrices(
            (Stack(tuple(sorted(weights)), (1, 1, size), (None,) * 3),), shapes, uncropped
        )
    alike: dict[Any, list[str]] = {}
    for name, shape, _ in shapes:
        spec, cuts = tuple(spec_of(weights[name])), _cuts(name, shape)
        groups = [slice(*pair) for pair in itertools.pairwise((0, *cuts, len(shape)))]
        sides = tuple(math.prod(shape[group]) for group in groups[1:])
        sharded = tuple(tuple(jax.tree.leaves(spec[group])) or None for group in groups)
        alike.setdefault((sides, sharded), []).append(name)
    stacks = [
        Stack(tuple(names), (sum(weights[x].size for x in names) // (a * b), a, b), sharded)
        for ((a, b), sharded), names in alike.items()
    ]
    return Matrices(tuple(stacks), shapes, uncropped)


def _cuts(name: str, shape: tuple[int, ...]) -> tuple[int, int]:
    """Where an array's axes part into layers, inputs and outputs."""
    ndim = len(shape)
    if ndim >= 3 and name.endswith(("query/kernel", "key/kernel", "value/kernel")):
        return ndim - 3, ndim - 2
    if ndim >= 3 and name.endswith("out/kernel"):
        return ndim - 3, ndim - 1
    if ndim <= 3:
        return max(ndim - 2, 0), max(ndim - 1, 0)
    # A convolution has its outputs first in PyTorch, and last in Flax.
    return 0, 1 if shape[0] > shape[-1] else ndim - 1
