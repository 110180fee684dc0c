"""Measurements at one position of a chain, from which equilibrium and bias are judged.

On a quadratic, each bias has exactly the expectation by which it shifts the estimate.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from simplicity_jax._src.core.checks import Scalar
from simplicity_jax._src.core.control import like
from simplicity_jax._src.llc.chains import (
    AGAIN,
    HERE,
    ROUGHLY_HERE,
    LocalView,
    Team,
    Walker,
    of_chains,
)
from simplicity_jax._src.llc.stages import Ask, Turn
from simplicity_jax._src.llc.target import Answer, Target
from simplicity_jax._src.objective.model import Weights
from simplicity_jax._src.samplers.noise import draw_noise

Readings = tuple[None, dict[str, Scalar]]


def virial(target: Target, position: Weights, here: Answer) -> Scalar:
    """(w - m) . grad U over the number of weights, whose mean at equilibrium is 1."""
    offset = optax.tree.sub(position, target.anchor)
    return target.inner(offset, target.with_prior(position, here.gradient)) / target.dimension


def _look(turn: Turn, target: Target, team: Team, walker: Walker) -> Readings:
    position, here = walker.position, turn.answers[0]
    # Rounding a weight costs its curvature, the mean square of its gradient, times the error's.
    resolution, gradient = target.objective.resolution, target.with_prior(position, here.gradient)
    jolts = jax.tree.map(lambda g, w: 0.75 * resolution * g * w, gradient, position)
    unchanged = jnp.where(here.losses == here.baseline, jnp.abs(here.baseline), 0).mean()
    scales = team.sampler.scales(walker.state)
    return _readings(
        target,
        explored=virial(target, position, here),
        cooling=0 if scales is None else scales.cooling,
        distance=target.distance(position),
        correction=here.excess - turn.answers[-1].excess,
        blur=target.inner(jolts, jolts) / 24 + target.nbeta * resolution * unchanged / 2,
    )


def _near_anchor(turn: Turn, target: Target, team: Team, walker: Walker) -> Weights:
    offset = optax.tree.sub(walker.position, target.anchor)
    return optax.tree.add_scale(target.anchor, 1 / 32, offset)


def _check_anchor(turn: Turn, target: Target, team: Team, walker: Walker) -> Readings:
    (at_anchor, near), offset = turn.answers, optax.tree.sub(walker.position, target.anchor)
    # Close to the anchor every rounding falls anew, while the gradients give the true rise.
    move = optax.tree.sub(_near_anchor(turn, target, team, walker), target.anchor)
    before, after = (target.nbeta / 2 * target.inner(move, x.gradient) for x in turn.answers)
    # At a kink or a higher power, the trapezoid rule itself misses by up to the gradient's change.
    miss, allowed = near.excess - before - after, jnp.abs(after - before)
    slope = target.with_prior(target.anchor, at_anchor.gradient)
    rounding = miss - jnp.clip(miss, -allowed, allowed)
    return _readings(target, descent=-target.inner(slope, offset) / 2, rounding=rounding)


def _proposal(turn: Turn, target: Target, team: Team, walker: Walker) -> Weights:
    """A Langevin step with this sampler's stride."""
    local, scales = (
        LocalView(turn, target, team, walker.position),
        team.sampler.scales(walker.state),
    )
    if scales is None:
        return walker.position
    precondition = functools.partial(team.sampler.precondition, walker.state, local)
    move = jax.tree.map(
        lambda s, g, z: jnp.sqrt(s) * z - s / 2 * g,
        _for_each_array(scales.stride, walker.position),
        precondition(local.gradient),
        target.masked(draw_noise(turn.key, walker.position, "rademacher")),
    )
    return like(walker.position, optax.tree.add(walker.position, precondition(move)))


def _check_step(turn: Turn, target: Target, team: Team, walker: Walker) -> Readings:
    local, scales = (
        LocalView(turn, target, team, walker.position),
        team.sampler.scales(walker.state),
    )
    if scales is None:
        return _readings(target, noise_bias=jnp.nan, step_bias=jnp.nan, acceptance=jnp.nan)
    (here, there, again), nbeta = turn.answers, target.nbeta
    precondition = functools.partial(team.sampler.precondition, walker.state, local)

    def inner(metric: Any, first: Weights, second: Weights) -> Scalar:
        return target.inner(optax.tree.mul(_for_each_array(metric, first), first), second)

    noise = precondition(optax.tree.sub(here.gradient, again.gradient))
    heat = nbeta**2 / 8 * inner(scales.mobility, noise, noise)
    second_gradient = optax.tree.add(local.gradient, local.batch_change)
    euler = nbeta / 4 * inner(scales.mobility, here.gradient, second_gradient)

    # Metropolis's test. The prior is quadratic, so the trapezoid rule makes no error on it.
    proposal = _proposal(turn, target, team, walker)
    move, slopes = (
        local.offset(proposal, walker.position),
        optax.tree.add(here.gradient, there.gradient),
    )
    before, after = map(precondition, (local.gradient, target.with_prior(proposal, there.gradient)))
    forces = inner(scales.stride, after, after) - inner(scales.stride, before, before)
    log_ratio = nbeta / 2 * target.inner(move, slopes) - (there.excess - here.excess) - forces / 8
    return _readings(
        target,
        noise_bias=heat - scales.cooling * here.excess,
        step_bias=euler if scales.euler else 0,
        acceptance=jnp.nan_to_num(jnp.exp(jnp.minimum(log_ratio, 0))),
    )


def _for_each_array(scale: Any, weights: Weights) -> Weights:
    return scale if isinstance(scale, dict) else dict.fromkeys(weights, scale)


def _readings(target: Target, **values: Any) -> Readings:
    return None, {name: jnp.asarray(x, target.nbeta.dtype) for name, x in values.items()}


LOOK = of_chains(_look, HERE, log="looks")
LOOK_TWICE = LOOK._replace(asks=(HERE, ROUGHLY_HERE))
CHECK_ANCHOR = of_chains(
    _check_anchor, Ask("anchor", paired=True), Ask(_near_anchor, paired=True), log="anchor"
)
CHECK_STEP = of_chains(_check_step, HERE, Ask(_proposal, paired=True), AGAIN, log="step")
