"""The tempered, localised posterior, and its estimates on one batch."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import optax
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from simplicity_jax._src.core.checks import Scalar
from simplicity_jax._src.core.control import when
from simplicity_jax._src.objective.data import Batch
from simplicity_jax._src.objective.model import Weights
from simplicity_jax._src.objective.objective import Losses, Objective
from simplicity_jax._src.objective.packing import PACKED
from simplicity_jax._src.samplers.stiffness import Stiffness

# (position, which batch, whether the answer is needed) to the losses and their gradient.
Ask = Callable[[Weights, int, Any], tuple[Losses, Weights]]


class Reference(struct.PyTreeNode):
    """What is known at w* before the chains start."""

    finite_loss: Bool[Array, ""]
    finite_gradient: Bool[Array, " array"]
    evaluations: Scalar
    mean_loss: Scalar | None = None  # L(w*), where a pass over the data was made
    table: Float[Array, " n"] | None = None  # each example's loss
    gradient: Weights | None = None  # of L, for the control variate
    # Under a transformation, whether to use those two is known only at run time.
    use_table: Bool[Array, ""] | None = None
    use_gradient: Bool[Array, ""] | None = None
    quadratic_bound: Scalar | None = None  # below the LLC that the Hessian alone would give
    stiffness: Stiffness | None = None
    corrected: Bool[Array, ""] | None = None  # whether control variates are on, after a pass
    norm: Scalar | None = None  # of the weights that move
    fall: Scalar | None = None  # L(0) - L(w*), with every trainable weight zero in L(0)


class Target(struct.PyTreeNode):
    objective: Objective
    reference: Reference
    nbeta: Scalar
    localization: Scalar


class LocalView:
    """The target as seen from one position at one step: the `Local` that samplers get."""

    def __init__(
        self,
        target: Target,
        position: Weights,
        batches: Sequence[Batch],
        ask: Ask,
        step: Int[Array, ""],
        lengths: tuple[Any, Any],
    ) -> None:
        objective, reference = target.objective, target.reference
        self.step, (self.burn_in, self.num_steps) = step, lengths
        self.nbeta, self.localization = target.nbeta, target.localization
        self.origin, self.dimension = objective.origin, objective.model.dimension
        self.parts: Mapping[str, Sequence[int]] = {PACKED: objective.packing.sizes}
        self.resolution, self._stiffness = objective.resolution, reference.stiffness
        self._exact = objective.data.whole
        self.masked = objective.model.masked
        self.evaluations: Any = 0.0
        self._objective, self._reference, self._position = objective, reference, position
        self._batches, self._ask = batches, ask
        self._corrects = reference.gradient is not None and _or_true(reference.use_gradient)
        self._anchor = functools.cache(lambda batch: self._raw(self.origin, batch, self._corrects))
        # Taken now, or a sampler's inner loop would own the value. XLA drops it if it is unused.
        self.baseline = self._losses_at_origin()

    @functools.cached_property
    def _here(self) -> tuple[Scalar, Weights, Losses]:
        return self._corrected(self._position, 0)

    @property
    def losses(self) -> Losses:
        return self._here[2]

    @property
    def excess(self) -> Scalar:
        return self._here[0]

    @property
    def loss_gradient(self) -> Weights:
        return self._here[1]

    @property
    def gradient(self) -> Weights:
        return self.with_prior(self._position, self.loss_gradient)

    @property
    def slope(self) -> Weights:
        """The gradient of L at w*."""
        if self._corrects is True:
            return self._reference.gradient  # type: ignore[return-value]
        return self.evaluate(self.origin)[1]

    def gradient_at(self, position: Weights, batch: int = 0) -> Weights:
        return self._energy_at(position, batch)[1]

    def potential(self, position: Weights) -> Scalar:
        losses = self._objective.losses(position, self._batches[0])
        prior = optax.tree.norm(self.offset(position, self.origin), squared=True)
        return self.nbeta * (losses - self.baseline).mean() + self.localization / 2 * prior

    def evaluate(self, position: Weights, batch: int = 0) -> tuple[Scalar, Weights]:
        """nbeta (L - L(w*)) on batch 0, and grad L, both less the batch's own error at w*."""
        return self._corrected(position, batch)[:2]

    def inner(self, first: Weights, second: Weights) -> Scalar:
        return optax.tree.sum(self.masked(optax.tree.mul(first, second)))

    def offset(self, position: Weights, start: Weights) -> Weights:
        return optax.tree.sub(position, start)

    def with_prior(self, position: Weights, loss_gradient: Weights) -> Weights:
        offset = self.masked(self.offset(position, self.origin))
        return jax.tree.map(
            lambda g, d: self.nbeta * g + self.localization * d, loss_gradient, offset
        )

    def _energy_at(self, position: Weights, batch: int = 0) -> tuple[Scalar, Weights]:
        excess, gradient = self.evaluate(position, batch)
        return excess, self.with_prior(position, gradient)

    def _corrected(self, position: Weights, batch: int) -> tuple[Scalar, Weights, Losses]:
        losses, gradient = self._raw(position, batch)
        difference = (losses - self.baseline).mean()
        if self._corrects is not False:
            error = optax.tree.sub(self._anchor(batch)[1], self._reference.gradient)
            difference -= self.inner(error, self.offset(position, self.origin))
            gradient = optax.tree.sub(gradient, error)
        return self.nbeta * difference, gradient, losses

    def _raw(self, position: Weights, batch: int, needed: Any = True) -> tuple[Losses, Weights]:
        if batch not in range(len(self._batches)):
            raise ValueError("batch must be 0 in a sampler's init and step, and 0 or 1 in adapt.")
        self.evaluations += needed
        return self._ask(position, batch, needed)

    def _losses_at_origin(self) -> Losses:
        batch, table = self._batches[0], self._reference.table
        anchor = self._corrects is not False and self._anchor(0)[0]

        def look_up() -> Losses:
            assert table is not None
            return table if batch.rows is None else table[batch.rows]

        def compute() -> Losses:
            return self._objective.losses(self.origin, batch)

        tabled = table is not None and _or_true(self._reference.use_table)
        return when(self._corrects, lambda: anchor, lambda: when(tabled, look_up, compute))


def _or_true(flag: Array | None) -> Array | bool:
    return True if flag is None else flag
