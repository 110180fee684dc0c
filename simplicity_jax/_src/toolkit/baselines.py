"""Sharpness, norm and curvature of the mean loss."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import ArrayLike, PRNGKeyArray, PyTree

from simplicity_jax._src.core.checks import Scalar, check_count, check_positive, check_size, widen
from simplicity_jax._src.objective.masks import select_weights
from simplicity_jax._src.objective.model import Weights, split_model
from simplicity_jax._src.objective.objective import LossFn
from simplicity_jax._src.toolkit.surface import Surface


def sharpness(
    key: PRNGKeyArray,
    loss_fn: LossFn,
    params: Any,
    data: PyTree,
    *,
    radius: ArrayLike = 0.05,
    num_steps: int = 30,
    batch_size: int | None = None,
    mask: Any = None,
) -> Scalar:
    """max L(w + e) - L(w) over |e| <= radius, by projected ascent, so a lower bound.

    Reference: Foret et al., arXiv 2010.01412.
    """
    surface = Surface(key, loss_fn, params, data, batch_size, mask)
    return _climb(surface, optax.tree.ones_like(surface.origin), radius, num_steps)


def adaptive_sharpness(
    key: PRNGKeyArray,
    loss_fn: LossFn,
    params: Any,
    data: PyTree,
    *,
    radius: ArrayLike = 0.5,
    num_steps: int = 30,
    batch_size: int | None = None,
    mask: Any = None,
) -> Scalar:
    """As `sharpness`, over |e / w| <= radius, which rescaling layers does not change.

    Reference: Kwon et al., arXiv 2102.11600.
    """
    surface = Surface(key, loss_fn, params, data, batch_size, mask)
    return _climb(surface, jax.tree.map(jnp.abs, surface.origin), radius, num_steps)


def parameter_norm(
    key: PRNGKeyArray, loss_fn: LossFn, params: Any, data: PyTree, *, mask: Any = None
) -> Scalar:
    """The Euclidean norm of the trainable weights. `key`, `loss_fn` and `data` play no part."""
    model = split_model(params).restrict(select_weights(mask, params))
    return optax.tree.norm(widen(model.masked(model.weights)))


def hessian_trace(
    key: PRNGKeyArray,
    loss_fn: LossFn,
    params: Any,
    data: PyTree,
    *,
    num_probes: int = 32,
    batch_size: int | None = None,
    mask: Any = None,
) -> Scalar:
    """Hutchinson's estimate: the mean of v'Hv over vectors v of random signs.

    For a positive semidefinite H its relative error is at most sqrt(2 / num_probes).
    """
    surface = Surface(key, loss_fn, params, data, batch_size, mask)

    def probe(carry: None, i: Any) -> tuple[None, Scalar]:
        vector = surface.random(i, "rademacher")
        return carry, optax.tree.vdot(vector, surface.hessian_product(vector))

    return surface.scan(probe, None, "num_probes", num_probes).mean()


def top_eigenvalue(
    key: PRNGKeyArray,
    loss_fn: LossFn,
    params: Any,
    data: PyTree,
    *,
    num_steps: int = 30,
    batch_size: int | None = None,
    mask: Any = None,
) -> Scalar:
    """The Hessian's largest eigenvalue, by `num_steps` of Lanczos's iteration."""
    check_size(14, num_steps=check_count("num_steps", num_steps))
    surface = Surface(key, loss_fn, params, data, batch_size, mask)
    diagonal, below = surface.lanczos(surface.random(0, "gaussian"), num_steps)
    return jnp.linalg.eigvalsh(
        jnp.diag(diagonal) + jnp.diag(below[:-1], -1), symmetrize_input=False
    )[-1]


def _climb(surface: Surface, scale: Weights, radius: ArrayLike, num_steps: int) -> Scalar:
    scale = optax.tree.scale(check_positive("radius", radius), scale)

    def ascend(offset: Weights, i: Any) -> tuple[Weights, Scalar]:
        position = optax.tree.add(surface.origin, optax.tree.mul(scale, offset))
        value, gradient = surface.loss_and_gradient(position)
        # Long strides find the steepest direction; shorter ones then settle on the maximum.
        stride = 4 * (1 - i / num_steps)
        offset = optax.tree.add_scale(offset, stride, _unit(optax.tree.mul(scale, gradient)))
        return optax.projections.projection_l2_ball(offset), value

    start = _unit(surface.random(0, "gaussian"))
    values = surface.scan(ascend, start, "num_steps", check_count("num_steps", num_steps) + 1)
    return jnp.maximum(values.max() - surface.baseline, 0)


def _unit(tree: Weights) -> Weights:
    norm = optax.tree.norm(tree)
    return optax.tree.scale(1 / jnp.where(norm > 0, norm, 1), tree)
