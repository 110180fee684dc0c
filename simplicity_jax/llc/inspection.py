"""Measurements at one position of a chain, from which bias is judged."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import PRNGKeyArray

from simplicity_jax._model import Model, Weights
from simplicity_jax.llc.target import LocalView
from simplicity_jax.samplers._base import Scalar, StepScales
from simplicity_jax.samplers._noise import draw_noise


class Inspection(NamedTuple):
    distance: Scalar  # |w - w*|
    descent: Scalar  # loss gained by following the slope at w*, in units of lambda
    noise_bias: Scalar
    step_bias: Scalar
    acceptance: Scalar


def inspect_position(
    key: PRNGKeyArray, position: Weights, local: LocalView, model: Model, scales: StepScales | None
) -> Inspection:
    """On a quadratic, each bias has exactly the expectation by which it shifts the estimate."""
    offset = optax.tree.sub(position, local.origin)
    distance = jnp.sqrt(optax.tree.vdot(offset, offset))
    descent = -local.nbeta / 2 * optax.tree.vdot(local.evaluate(local.origin)[1], offset)
    if scales is None:
        unknown = jnp.asarray(jnp.nan)
        return Inspection(distance, descent, unknown, unknown, unknown)

    mobility, stride = (_per_leaf(scale, position) for scale in scales[:2])
    gradient, other = local.gradient, local.gradient_at(position, batch=1)
    difference = optax.tree.sub(gradient, other)
    noise_bias = _inner(mobility, difference, difference) / 8 - scales.cooling * local.excess
    step_bias = local.nbeta / 4 * _inner(mobility, local.loss_gradient, other) * scales.euler

    # The Metropolis test of a Langevin proposal with this sampler's stride, on this batch.
    noise = model.masked(draw_noise(key, position, "auto"))
    move = jax.tree.map(lambda s, g, z: jnp.sqrt(s) * z - s / 2 * g, stride, gradient, noise)
    proposal = optax.tree.add(position, move)
    excess, loss_gradient = local.evaluate(proposal)
    there = local.with_prior(proposal, loss_gradient)
    slope = optax.tree.vdot(move, optax.tree.add(local.loss_gradient, loss_gradient))
    # The prior is quadratic, so its terms cancel here exactly.
    curvature_error = excess - local.excess - local.nbeta / 2 * slope
    change = _inner(stride, optax.tree.sub(there, gradient), optax.tree.add(there, gradient)) / 8
    acceptance = jnp.nan_to_num(jnp.exp(jnp.minimum(-curvature_error - change, 0)))
    return Inspection(distance, descent, noise_bias, step_bias, acceptance)


def _per_leaf(scale: Any, like: Weights) -> Weights:
    return scale if isinstance(scale, dict) else dict.fromkeys(like, scale)


def _inner(metric: Weights, first: Weights, second: Weights) -> Scalar:
    return optax.tree.vdot(optax.tree.mul(metric, first), second)
