"""The tempered, localised posterior, and its estimates on one batch."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jaxtyping import Array, Float, Int

from simplicity_jax._model import Weights
from simplicity_jax.llc.loss import Batch, Loss, Losses
from simplicity_jax.llc.packing import PACKED
from simplicity_jax.samplers._base import Scalar


class Reference(struct.PyTreeNode):
    """What is known at w* before the chains start. Flags are static on a direct call."""

    mean_loss: Scalar | None  # L(w*), where a pass over the data was made
    table: Float[Array, " n"] | None  # each example's loss
    use_table: Array | None  # None: always, if there is a table
    gradient: Weights | None  # of L, for the control variate
    use_gradient: Array | None  # None: always, if there is a gradient
    finite: Array
    evaluations: Scalar


class Target(struct.PyTreeNode):
    loss: Loss
    reference: Reference
    nbeta: Scalar
    localization: Scalar


class LocalView:
    """The target as seen from one position at one step: the `Local` that samplers get."""

    def __init__(
        self,
        target: Target,
        position: Weights,
        batch: Callable[[int], Batch],
        step: Int[Array, ""],
        burn_in: int,
        num_steps: int,
    ) -> None:
        self.step, self.burn_in, self.num_steps = step, burn_in, num_steps
        self.nbeta, self.localization = target.nbeta, target.localization
        self.origin, self.dimension = target.loss.model.weights, target.loss.model.dimension
        self.parts: Mapping[str, Sequence[int]] = {PACKED: target.loss.packing.sizes}
        self.resolution = float(jnp.finfo(target.loss.compute_dtype or jnp.float32).eps)
        self.evaluations: Scalar | float = 0.0
        self._loss, self._reference, self._position = target.loss, target.reference, position
        self._latest: Scalar | float = 0.0
        self._batch = functools.cache(batch)
        self._anchor = functools.cache(self._evaluate_anchor)
        # Filled now, or a sampler's inner loop would own the cached value. XLA drops it if unused.
        self._anchor(0)

    @functools.cached_property
    def _here(self) -> tuple[Scalar, Weights]:
        return self.evaluate(self._position)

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
    def baseline(self) -> Scalar:
        """L(w*) on this step's batch."""
        return self._anchor(0)[0].mean()

    def gradient_at(self, position: Weights, batch: int = 0) -> Weights:
        return self.with_prior(position, self.evaluate(position, batch)[1])

    def potential(self, position: Weights) -> Scalar:
        losses = self._loss.values(position, self._batch(0)[0])
        excess = self.nbeta * (losses - self._anchor(0)[0]).mean()
        offset = optax.tree.sub(position, self.origin)
        return excess + self.localization / 2 * optax.tree.norm(offset, squared=True)

    def evaluate(self, position: Weights, batch: int = 0) -> tuple[Scalar, Weights]:
        """nbeta (L - L(w*)) and grad L, both less the batch's own error at w*."""
        self.evaluations += 1
        baseline, error = self._anchor(batch)
        losses, gradient = self._loss.values_and_gradient(
            position, self._batch(batch)[0], self._latest
        )
        difference = (losses - baseline).mean()
        if error is not None:
            difference -= self.inner(error, self.offset(position, self.origin))
            gradient = optax.tree.sub(gradient, error)
        return self.nbeta * difference, gradient

    def inner(self, first: Weights, second: Weights) -> Scalar:
        # Left to itself, XLA's CPU scheduler forms all products and gradients before it sums any,
        # a copy of the weights each. A zero made from the latest sum keeps them in program order.
        total = jnp.zeros_like(self.nbeta)
        for name, a in first.items():
            total += jnp.sum((a + self._latest) * (second[name] + self._latest))
            self._latest = 0 * jnp.nan_to_num(total)
        return total

    def offset(self, position: Weights, start: Weights) -> Weights:
        # The zero stops XLA from keeping one copy for all the places that need this difference.
        return jax.tree.map(lambda w, v: (w + self._latest) - v, position, start)

    def with_prior(self, position: Weights, loss_gradient: Weights) -> Weights:
        return jax.tree.map(
            lambda g, offset: self.nbeta * g + self.localization * offset,
            loss_gradient,
            self.offset(self._loss.model.masked(position, self.origin), self.origin),
        )

    def _evaluate_anchor(self, batch: int) -> tuple[Losses, Weights | None]:
        """The batch's losses at w*, and by how much its gradient there misses the full one."""
        examples, indices = self._batch(batch)
        reference = self._reference

        def recomputed() -> Losses:
            return self._loss.values(self.origin, examples)

        def baseline() -> Losses:
            table = reference.table
            if table is None:
                return recomputed()
            return _when(reference.use_table, lambda: table[indices], recomputed)

        def corrected() -> tuple[Losses, Weights]:
            losses, gradient = self._loss.values_and_gradient(self.origin, examples, self._latest)
            return losses, optax.tree.sub(gradient, reference.gradient)

        if reference.gradient is None:
            return baseline(), None
        self.evaluations += 1 if reference.use_gradient is None else reference.use_gradient
        return _when(
            reference.use_gradient,
            corrected,
            lambda: (baseline(), optax.tree.zeros_like(self.origin)),
        )


def _when(flag: Array | None, chosen: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    return chosen() if flag is None else jax.lax.cond(flag, chosen, otherwise)
