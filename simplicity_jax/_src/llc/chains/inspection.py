"""Measurements at one position of a chain, from which bias is judged."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import PRNGKeyArray

from simplicity_jax._src.core.checks import Scalar
from simplicity_jax._src.llc.target import LocalView
from simplicity_jax._src.objective.model import Weights
from simplicity_jax._src.samplers.base import StepScales
from simplicity_jax._src.samplers.noise import draw_noise


class Inspection(NamedTuple):
    distance: Scalar  # |w - w*|
    descent: Scalar  # loss gained by following the slope at w*, in units of lambda
    noise_bias: Scalar
    step_bias: Scalar
    acceptance: Scalar


def inspect_position(
    key: PRNGKeyArray, position: Weights, local: LocalView, scales: StepScales | None
) -> Inspection:
    """On a quadratic, each bias has exactly the expectation by which it shifts the estimate."""
    offset = local.offset(position, local.origin)
    distance = jnp.sqrt(local.inner(offset, offset))
    descent = -local.nbeta / 2 * local.inner(local.slope, offset)
    if scales is None:
        unknown = jnp.asarray(jnp.nan)
        return Inspection(distance, descent, unknown, unknown, unknown)

    def inner(metric: Any, first: Weights, second: Weights) -> Scalar:
        return local.inner(optax.tree.mul(_per_leaf(metric, position), first), second)

    here = local.loss_gradient
    other = local.evaluate(position, batch=1)[1]
    difference = optax.tree.sub(here, other)
    noise_bias = local.nbeta**2 / 8 * inner(scales.mobility, difference, difference)
    noise_bias -= scales.cooling * local.excess
    step_bias = jnp.zeros(())
    if scales.euler:
        step_bias = (
            local.nbeta / 4 * inner(scales.mobility, here, local.with_prior(position, other))
        )

    # The Metropolis test of a Langevin proposal with this sampler's stride, on this batch.
    proposal = jax.tree.map(
        lambda w, s, g, z: w + (jnp.sqrt(s) * z - s / 2 * g),
        position,
        _per_leaf(scales.stride, position),
        local.gradient,
        local.masked(draw_noise(key, position, "auto")),
    )
    force_before = inner(scales.stride, local.gradient, local.gradient)
    excess, there = local.evaluate(proposal)
    slope = local.inner(local.offset(proposal, position), optax.tree.add(here, there)) / 2
    force = local.with_prior(proposal, there)
    # The prior is quadratic, so the trapezoid rule makes no error on it.
    error = excess - local.excess - local.nbeta * slope
    log_ratio = -error - (inner(scales.stride, force, force) - force_before) / 8
    acceptance = jnp.nan_to_num(jnp.exp(jnp.minimum(log_ratio, 0)))
    return Inspection(distance, descent, noise_bias, step_bias, acceptance)


def _per_leaf(scale: Any, like: Weights) -> Weights:
    return scale if isinstance(scale, dict) else dict.fromkeys(like, scale)
