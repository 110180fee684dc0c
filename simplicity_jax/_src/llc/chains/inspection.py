"""Measurements at one position of a chain, from which bias is judged."""

from collections.abc import Callable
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
    virial: Scalar  # (w - w*) . grad U, whose mean at equilibrium is the number of weights
    rounding: Scalar  # what rounding adds to the trace
    blur: Scalar  # the part of the trace that is too fine for the floats


def inspect_position(
    key: PRNGKeyArray,
    position: Weights,
    local: LocalView,
    scales: StepScales | None,
    soften: Callable[[Weights], Weights],
) -> Inspection:
    """On a quadratic, each bias has exactly the expectation by which it shifts the estimate."""
    offset, slope = local.offset(position, local.origin), local.slope
    return Inspection(
        jnp.sqrt(local.inner(offset, offset)),
        -local.nbeta / 2 * local.inner(slope, offset),
        *(
            [jnp.asarray(jnp.nan)] * 3
            if scales is None
            else _biases(key, position, local, scales, soften)
        ),
        local.inner(offset, local.gradient),
        *_rounding(position, slope, local),
    )


def _biases(
    key: PRNGKeyArray,
    position: Weights,
    local: LocalView,
    scales: StepScales,
    soften: Callable[[Weights], Weights],
) -> tuple[Scalar, Scalar, Scalar]:
    def inner(metric: Any, first: Weights, second: Weights) -> Scalar:
        return local.inner(optax.tree.mul(_per_leaf(metric, position), first), second)

    here = local.loss_gradient
    other = local.evaluate(position, batch=1)[1]
    difference = soften(optax.tree.sub(here, other))
    noise_bias = local.nbeta**2 / 8 * inner(scales.mobility, difference, difference)
    noise_bias -= scales.cooling * local.excess
    step_bias = jnp.zeros(())
    if scales.euler:
        step_bias = (
            local.nbeta / 4 * inner(scales.mobility, here, local.with_prior(position, other))
        )

    # The Metropolis test of a Langevin proposal with this sampler's stride, on this batch.
    before = soften(local.gradient)
    move = jax.tree.map(
        lambda s, g, z: jnp.sqrt(s) * z - s / 2 * g,
        _per_leaf(scales.stride, position),
        before,
        local.masked(draw_noise(key, position, "auto")),
    )
    proposal = optax.tree.add(position, soften(move))
    excess, there = local.evaluate(proposal)
    slope = local.inner(local.offset(proposal, position), optax.tree.add(here, there)) / 2
    after = soften(local.with_prior(proposal, there))
    # The prior is quadratic, so the trapezoid rule makes no error on it.
    error = excess - local.excess - local.nbeta * slope
    forces = inner(scales.stride, after, after) - inner(scales.stride, before, before)
    return noise_bias, step_bias, jnp.nan_to_num(jnp.exp(jnp.minimum(-error - forces / 8, 0)))


def _rounding(position: Weights, slope: Weights, local: LocalView) -> tuple[Scalar, Scalar]:
    # Close to w* every rounding falls anew, while the gradients give the true rise.
    near = optax.tree.add_scale(local.origin, 1 / 32, local.offset(position, local.origin))
    rise, gradient = local.evaluate(near)
    move = optax.tree.scale(local.nbeta / 2, local.offset(near, local.origin))
    miss = rise - local.inner(move, optax.tree.add(slope, gradient))
    # At a kink or a higher power, the trapezoid rule itself misses by up to the gradient's change.
    allowed = jnp.abs(local.inner(move, optax.tree.sub(gradient, slope)))
    shift = miss - jnp.clip(miss, -allowed, allowed)
    # Rounding a weight costs its curvature, the mean square of its gradient, times the error's.
    jolts = jax.tree.map(lambda g, w: 0.75 * local.resolution * g * w, local.gradient, position)
    unchanged = jnp.where(local.losses == local.baseline, jnp.abs(local.baseline), 0).mean()
    return shift, local.inner(jolts, jolts) / 24 + local.nbeta * local.resolution * unchanged / 2


def _per_leaf(scale: Any, like: Weights) -> Weights:
    return scale if isinstance(scale, dict) else dict.fromkeys(like, scale)
