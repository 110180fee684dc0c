"""The user's loss as a function of the moving weights."""

import contextlib
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from simplicity_jax._checks import check_callable, is_float, widen
from simplicity_jax._devices import Devices, Placement, plan_placement
from simplicity_jax._model import Model, Weights, split_model
from simplicity_jax.llc.masks import select_weights
from simplicity_jax.llc.packing import Packing, pack

Batch = tuple[PyTree, Int[Array, " batch"] | None]  # examples, and their indices where known
Losses = Float[Array, " rows"]  # one per example, or one per microbatch if loss_fn gives a mean


class Loss(struct.PyTreeNode):
    fn: jax.tree_util.Partial
    model: Model  # its weights and masks are packed
    packing: Packing = struct.field(pytree_node=False)
    microbatches: int = struct.field(pytree_node=False)
    compute_dtype: Any = struct.field(pytree_node=False)
    matmul_precision: str | None = struct.field(pytree_node=False)

    def values(self, weights: Weights, examples: PyTree) -> Losses:
        if (parts := self._split(examples)) is None:
            return self._whole(weights, examples)
        return jax.lax.map(functools.partial(self._whole, weights), parts).ravel()

    def values_and_gradient(
        self, weights: Weights, examples: PyTree, wait_for: ArrayLike = 0.0
    ) -> tuple[Losses, Weights]:
        """The backward pass starts only once `wait_for`, a zero, has been computed."""

        def differentiate(part: PyTree) -> tuple[Losses, Weights]:
            losses, pull_back = jax.vjp(lambda w: self._whole(w, part), weights)
            return losses, self.model.masked(
                *pull_back(jnp.full_like(losses, 1 / losses.size + wait_for))
            )

        def accumulate(total: Weights, part: PyTree) -> tuple[Weights, Losses]:
            losses, gradient = differentiate(part)
            return optax.tree.add_scale(total, 1 / self.microbatches, gradient), losses

        if (parts := self._split(examples)) is None:
            return differentiate(examples)
        gradient, losses = jax.lax.scan(accumulate, optax.tree.zeros_like(weights), parts)
        return losses.ravel(), gradient

    def _split(self, examples: PyTree) -> PyTree | None:
        count = self.microbatches
        if count == 1 or len(jax.tree.leaves(examples)[0]) % count:
            return None
        return jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), examples)

    def _whole(self, weights: Weights, examples: PyTree) -> Losses:
        size = len(jax.tree.leaves(examples)[0])
        model, weights = (
            self.model,
            self.packing.unpack(self.model.masked(weights, self.model.weights)),
        )
        if self.compute_dtype is None:
            examples = widen(examples)
        else:
            weights, fixed, examples = jax.tree.map(
                lambda x: x.astype(self.compute_dtype) if is_float(x) else x,
                (weights, model.fixed, examples),
            )
            model = model.replace(fixed=fixed)
        with self.precision():
            losses = model.call(self.fn, weights, examples)
        if not is_float(losses) or losses.shape[:1] not in ((), (size,)):
            found = jax.tree.map(lambda x: f"{jnp.result_type(x)}{list(jnp.shape(x))}", losses)
            raise ValueError(
                f"loss_fn must return one float per example, of shape ({size},), or their mean; "
                f"got {found}."
            )
        if losses.ndim == 0:
            return widen(losses)[None]
        return widen(losses).reshape(size, -1).mean(1)

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        if self.matmul_precision is None:
            return contextlib.nullcontext()
        return jax.default_matmul_precision(self.matmul_precision)


def build_loss(
    loss_fn: Any,
    params: Any,
    mask: Any,
    devices: Devices = None,
    microbatches: int = 1,
    compute_dtype: Any = None,
    matmul_precision: str | None = "highest",
) -> tuple[Loss, Placement]:
    fn = check_callable("loss_fn", loss_fn, "of params and a batch")
    model = split_model(params).restrict(select_weights(mask, params))
    placement = plan_placement(devices, (model.weights, model.fixed))
    model, packing = pack(placement.put(model.replace(weights=widen(model.weights))), placement)
    return Loss(fn, model, packing, microbatches, compute_dtype, matmul_precision), placement
