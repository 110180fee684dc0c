"""One look at w* before the chains start: its losses, and its gradient for control variates."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray, PyTree

from simplicity_jax._model import Weights
from simplicity_jax.llc.data import Arrays, Mapped, Source, sample_batch
from simplicity_jax.llc.loss import Batch, Loss, Losses
from simplicity_jax.llc.passes import fold_over_data
from simplicity_jax.llc.target import Reference
from simplicity_jax.samplers._base import Scalar


def prepare_reference(*args: Any, traced: bool, **options: Any) -> Reference:
    """See `_prepare`. Under a bare `vmap` its loops would compile again at every call."""
    return (_prepare_compiled if traced else _prepare)(*args, traced=traced, **options)


def _prepare(
    key: PRNGKeyArray,
    loss: Loss,
    source: Source,
    batch: Batch,
    nbeta: Scalar,
    localization: Scalar,
    *,
    examples_to_see: int,
    control_variates: bool | None,
    traced: bool,
) -> Reference:
    """`control_variates=None` uses them where they are affordable and change anything."""
    losses = losses_at_origin(loss, batch[0])
    reference = Reference(None, None, None, None, None, jnp.isfinite(losses).all(), jnp.zeros(()))
    if not isinstance(source, Arrays | Mapped):
        if control_variates:
            raise ValueError("control_variates needs data as arrays, to pass over it exactly once.")
        return reference
    if source.n > examples_to_see and not control_variates:
        return reference

    per_example = len(losses) == source.batch_size
    table = fold_over_data(_store_losses, jnp.zeros(source.n, losses.dtype), loss, source, traced)
    reference = reference.replace(mean_loss=table.mean(), finite=jnp.isfinite(table).all())
    if per_example:
        # Where an example's loss depends on its batch, a looked-up baseline would be wrong.
        matches = _matches(table, batch, losses, nbeta)
        if traced or matches:
            reference = reference.replace(table=table, use_table=matches if traced else None)

    if control_variates is False or source.batch_size == source.n:
        return reference
    passes = -(-source.n // source.batch_size)

    def full_gradient() -> Weights:
        zeros = optax.tree.zeros_like(loss.model.weights)
        return fold_over_data(_add_gradient, zeros, loss, source, traced)

    if control_variates:
        return reference.replace(gradient=full_gradient(), evaluations=jnp.asarray(float(passes)))
    other = sample_batch(source, jax.random.fold_in(key, 1))
    noise = nbeta**2 * _gradient_noise(loss, batch[0], other[0])
    # Noise far below the pull of the localization is not worth a second gradient per step.
    useful = noise > 0.01 * localization * loss.model.dimension
    reference = reference.replace(evaluations=2.0 + passes * useful)
    if not traced:
        return reference.replace(gradient=full_gradient() if useful else None)
    gradient = jax.lax.cond(
        useful, full_gradient, lambda: optax.tree.zeros_like(loss.model.weights)
    )
    return reference.replace(gradient=gradient, use_gradient=useful)


_prepare_compiled = jax.jit(
    _prepare, static_argnames=("examples_to_see", "control_variates", "traced")
)


@jax.jit
def losses_at_origin(loss: Loss, examples: PyTree) -> Losses:
    return loss.values(loss.model.weights, examples)


@jax.jit
def _matches(table: Array, batch: Batch, losses: Losses, nbeta: Scalar) -> Array:
    return jnp.allclose(table[batch[1]], losses, rtol=1e-5, atol=1e-3 / nbeta)


@jax.jit
def _gradient_noise(loss: Loss, first: PyTree, second: PyTree) -> Scalar:
    gradients = [loss.values_and_gradient(loss.model.weights, x)[1] for x in (first, second)]
    return optax.tree.norm(optax.tree.sub(*gradients), squared=True) / 2


def _store_losses(table: Array, loss: Loss, examples: PyTree, start: Any, share: float) -> Array:
    losses = loss.values(loss.model.weights, examples)
    rows = jnp.repeat(losses, len(jax.tree.leaves(examples)[0]) // len(losses))
    return jax.lax.dynamic_update_slice_in_dim(table, rows, start, 0)


def _add_gradient(
    total: Weights, loss: Loss, examples: PyTree, start: Any, share: float
) -> Weights:
    return optax.tree.add_scale(
        total, share, loss.values_and_gradient(loss.model.weights, examples)[1]
    )
