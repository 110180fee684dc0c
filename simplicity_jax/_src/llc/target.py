"""The tempered, localised posterior, and what one batch says of it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jaxtyping import Array, Bool, Float

from simplicity_jax._src.core.checks import Scalar
from simplicity_jax._src.core.control import Switch
from simplicity_jax._src.objective.data import Batch
from simplicity_jax._src.objective.model import Weights
from simplicity_jax._src.objective.objective import Losses, Objective
from simplicity_jax._src.samplers.stiffness import Stiffness


class Target(struct.PyTreeNode):
    """U(w) = nbeta L(w) + gamma/2 |w - origin|^2, where the model's weights are w times `units`."""

    problem: Objective  # as the caller gave it
    nbeta: Scalar
    localization: Scalar
    relative: Bool[Array, ""]
    origin: Weights  # w*
    anchor: Weights  # where the trace is measured from: the mode once that is found, or else w*
    corrected: Switch  # whether control variates are on
    tabled: Switch  # whether the losses at the anchor are looked up
    coarse: Switch  # whether the steps' gradients take TF32 products
    units: Weights | None = None
    slope: Weights | None = None  # the gradient of L at the anchor, from a pass over the data
    table: Float[Array, "batch rows"] | None = None  # the losses of that pass
    stiffness: Stiffness | None = None

    @property
    def objective(self) -> Objective:
        model = self.problem.model.replace(weights=self.origin)
        return self.problem.replace(model=model, units=self.units)

    @property
    def dimension(self) -> Scalar:
        return jnp.asarray(self.problem.model.dimension, self.nbeta.dtype)

    @property
    def norm(self) -> Scalar:
        """Of the weights that move. In its own units, every array has a mean square of 1."""
        squared = jnp.where(self.relative, self.dimension, self.inner(self.origin, self.origin))
        return jnp.sqrt(squared)

    def masked(self, inside: Weights, outside: Weights | None = None) -> Weights:
        return self.problem.model.masked(inside, outside)

    def inner(self, first: Weights, second: Weights) -> Scalar:
        product = optax.tree.sum(self.masked(optax.tree.mul(first, second)))
        return jnp.asarray(product, self.nbeta.dtype)

    def distance(self, position: Weights) -> Scalar:
        offset = optax.tree.sub(position, self.origin)
        return jnp.sqrt(self.inner(offset, offset))

    def with_prior(self, position: Weights, loss_gradient: Weights) -> Weights:
        """The gradient of U."""
        offset = self.masked(optax.tree.sub(position, self.origin))
        return jax.tree.map(
            lambda g, d: (self.nbeta * g + self.localization * d).astype(d.dtype),
            loss_gradient,
            offset,
        )

    def looked_up(self, batch: Batch) -> Losses:
        assert self.table is not None
        if batch.rows is None:
            return self.table[0]
        rows = batch.rows[: self.table.shape[1]]
        place, number = jnp.divmod(rows, self.problem.data.num_batches)
        return self.table[number, place]


class Answer(NamedTuple):
    """What one batch says at one position. A paired one is less the batch's error at the anchor."""

    losses: Losses
    gradient: Weights  # of L
    baseline: Losses | Any = None  # the losses at the anchor, if paired
    excess: Scalar | Any = None  # nbeta (L(w) - L(anchor)), if paired
