"""Small weight arrays travel as one vector.

XLA compiles and launches every operation of a sampler once per array, which for small arrays
costs more than the arithmetic. Large arrays stay as they are, so they are never copied.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float

from simplicity_jax._src.core.devices import Placement, spec_of
from simplicity_jax._src.objective.model import Model, Weights

PACKED = "(packed)"
_LARGEST_PACKED = 2**14


@dataclasses.dataclass(frozen=True)
class Packing:
    names: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[np.dtype, ...]
    shardings: tuple[NamedSharding | None, ...]

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(map(math.prod, self.shapes))

    def pack(self, weights: Weights) -> Weights:
        large = {name: w for name, w in weights.items() if name not in self.names}
        return large | (
            {PACKED: _concatenate([weights[x] for x in self.names])} if self.names else {}
        )

    def unpack(self, position: Weights) -> Weights:
        weights = dict(position)
        if self.names:
            parts = jnp.split(weights.pop(PACKED), np.cumsum(self.sizes)[:-1])
            for i, (name, part) in enumerate(zip(self.names, parts, strict=True)):
                weights[name] = part.reshape(self.shapes[i]).astype(self.dtypes[i])
                if self.shardings[i] is not None:
                    weights[name] = jax.lax.with_sharding_constraint(
                        weights[name], self.shardings[i]
                    )
        return weights

    def sums(self, tree: Weights, names: Sequence[str]) -> Float[Array, " array"]:
        """For each name, the sum of its array in the packed `tree`; 0 if it is not there."""
        large = [name for name in tree if name != PACKED]
        found = [tree[name].sum()[None] for name in large]
        if self.names:
            owners = np.repeat(np.arange(count := len(self.sizes), dtype=np.int32), self.sizes)
            found.append(jax.ops.segment_sum(tree[PACKED], owners, count, indices_are_sorted=True))
        place = {name: i for i, name in enumerate([*large, *self.names])}
        rows = np.array([place.get(name, -1) for name in names])
        return jnp.concatenate([*found, jnp.zeros(1, found[0].dtype)])[rows]

    def means(self, tree: Weights, names: Sequence[str]) -> Float[Array, " array"]:
        """As `sums`. The sizes are given, since XLA takes seconds to fold a sum of ones."""
        sizes = {name: x.size for name, x in tree.items()}
        sizes |= dict(zip(self.names, self.sizes, strict=True))
        sums = self.sums(tree, names)
        return sums / np.array([sizes.get(name) or 1 for name in names], sums.dtype)

    def spread(
        self, values: Float[Array, " array"], names: Sequence[str], like: Weights
    ) -> Weights:
        """A value for each name, as a tree that broadcasts against the packed tree `like`."""
        place = {name: i for i, name in enumerate(names)}
        owners = {name: place[name] for name in like if name != PACKED}
        if self.names:
            owners[PACKED] = np.repeat(np.int32([place[name] for name in self.names]), self.sizes)  # type: ignore
        return {name: values[owner].astype(like[name].dtype) for name, owner in owners.items()}


def pack(model: Model, order: list[str], placement: Placement) -> tuple[Model, Packing]:
    """The model with its small weights, and their masks, in `order` under the one name `PACKED`."""
    small = {name: w for name in order if (w := model.weights[name]).size <= _LARGEST_PACKED}
    arrays = list(small.values())
    mesh = placement.mesh if placement.shards_model else None
    packing = Packing(
        tuple(small),
        tuple(w.shape for w in arrays),
        tuple(w.dtype for w in arrays),
        tuple(NamedSharding(mesh, spec_of(w)) if mesh else None for w in arrays),
    )
    if not small:
        return model, packing
    weights = {name: w for name, w in model.weights.items() if name not in small}
    masks = {name: on for name, on in model.masks.items() if name not in small}
    weights[PACKED] = _concatenate(arrays)
    if len(masks) < len(model.masks):
        whole = [model.masks.get(name, np.ones(w.shape, bool)) for name, w in small.items()]
        masks[PACKED] = _concatenate(whole)
    if mesh is not None:
        axes = tuple(axis for axis in mesh.axis_names if axis not in placement.task_axes)
        divides = weights[PACKED].size % (mesh.size // placement.num_lanes) == 0
        weights[PACKED] = jax.device_put(
            weights[PACKED], NamedSharding(mesh, P(axes) if divides else P())
        )
    return model.replace(weights=weights, masks=masks), packing


@jax.jit
def _concatenate(arrays: list[jax.Array]) -> jax.Array:
    return jnp.concatenate([array.ravel() for array in arrays])
