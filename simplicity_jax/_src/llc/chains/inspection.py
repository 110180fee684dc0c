"""Measurements at one position of a chain, from which bias is judged.

On a quadratic, each bias has exactly the expectation by which it shifts the estimate.
"""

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
    excess: Scalar  # what the trace reads here, on another batch than the next step's


class Subject(NamedTuple):
    key: PRNGKeyArray
    position: Weights
    local: LocalView
    scales: StepScales | None
    soften: Callable[[Weights], Weights]

    def inner(self, metric: Any, first: Weights, second: Weights) -> Scalar:
        return self.local.inner(optax.tree.mul(self.per_leaf(metric), first), second)

    def per_leaf(self, scale: Any) -> Weights:
        return scale if isinstance(scale, dict) else dict.fromkeys(self.position, scale)


Part = Callable[[Subject], dict[str, Any]]  # some fields of an `Inspection`, from two gradients


def near_origin(subject: Subject) -> dict[str, Any]:
    local = subject.local
    offset, slope = local.offset(subject.position, local.origin), local.slope
    # Close to w* every rounding falls anew, while the gradients give the true rise.
    near = optax.tree.add_scale(local.origin, 1 / 32, offset)
    rise, gradient = local.evaluate(near)
    move = local.offset(near, local.origin)
    before, after = (local.nbeta / 2 * local.inner(move, g) for g in (slope, gradient))
    # At a kink or a higher power, the trapezoid rule itself misses by up to the gradient's change.
    miss, allowed = rise - before - after, jnp.abs(after - before)
    return {
        "distance": jnp.sqrt(local.inner(offset, offset)),
        "descent": -local.nbeta / 2 * local.inner(slope, offset),
        "rounding": miss - jnp.clip(miss, -allowed, allowed),
    }


def at_position(subject: Subject) -> dict[str, Any]:
    _, position, local, scales, soften = subject
    # Rounding a weight costs its curvature, the mean square of its gradient, times the error's.
    jolts = jax.tree.map(lambda g, w: 0.75 * local.resolution * g * w, local.gradient, position)
    unchanged = jnp.where(local.losses == local.baseline, jnp.abs(local.baseline), 0).mean()
    found = {
        "excess": local.excess,
        "virial": local.inner(local.offset(position, local.origin), local.gradient),
        "blur": local.inner(jolts, jolts) / 24 + local.nbeta * local.resolution * unchanged / 2,
    }
    if scales is None:
        return found | {"noise_bias": jnp.nan, "step_bias": jnp.nan}
    here, other = local.loss_gradient, local.evaluate(position, batch=1)[1]
    difference = soften(optax.tree.sub(here, other))
    heat = local.nbeta**2 / 8 * subject.inner(scales.mobility, difference, difference)
    force = local.with_prior(position, other)
    step_bias = local.nbeta / 4 * subject.inner(scales.mobility, here, force) if scales.euler else 0
    return found | {"noise_bias": heat - scales.cooling * local.excess, "step_bias": step_bias}


def one_step_on(subject: Subject) -> dict[str, Any]:
    """The Metropolis test of a Langevin proposal with this sampler's stride, on this batch."""
    key, position, local, scales, soften = subject
    if scales is None:
        return {"acceptance": jnp.nan}
    before = soften(local.gradient)
    move = jax.tree.map(
        lambda s, g, z: jnp.sqrt(s) * z - s / 2 * g,
        subject.per_leaf(scales.stride),
        before,
        local.masked(draw_noise(key, position, "auto")),
    )
    proposal = optax.tree.add(position, soften(move))
    excess, there = local.evaluate(proposal)
    slopes = optax.tree.add(local.loss_gradient, there)
    # The prior is quadratic, so the trapezoid rule makes no error on it.
    rise = local.nbeta / 2 * local.inner(local.offset(proposal, position), slopes)
    after = soften(local.with_prior(proposal, there))
    forces = subject.inner(scales.stride, after, after) - subject.inner(
        scales.stride, before, before
    )
    log_ratio = rise - (excess - local.excess) - forces / 8
    return {"acceptance": jnp.nan_to_num(jnp.exp(jnp.minimum(log_ratio, 0)))}


PARTS: tuple[Part, ...] = (near_origin, at_position, one_step_on)
