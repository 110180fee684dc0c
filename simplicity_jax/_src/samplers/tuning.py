"""How the default sampler chooses its step, friction and cooling."""

from typing import NamedTuple

import jax.numpy as jnp
import optax

from simplicity_jax._src.core.checks import Scalar
from simplicity_jax._src.samplers.base import Local
from simplicity_jax._src.samplers.momentum import baoab_mobility

_FIRST_STEPS = 32  # the step grows quickly until here, from a fraction of what w* allows
_EARLY_HEAT = 0.3
_COOL_AT, _COOLING = 0.85, 0.2  # shares of burn-in
_MOST_FRICTION = 0.12  # for the sake of precision; more would slow the flat directions
_MASS_FIXED_AT = 0.7  # share of burn-in; the rest settles the chain under its final settings


class Tuning(NamedTuple):
    time_step: Scalar  # h
    friction: Scalar  # per step
    cooling: Scalar  # share of the injected noise that is left out
    ceiling: Scalar  # on h, lowered by each divergence
    curvature: Scalar  # top eigenvalue of the preconditioned Hessian of U
    noise: Scalar  # trace of the preconditioned gradient's covariance
    level: Scalar  # running mean of the trace
    restarts: Scalar


class Probe(NamedTuple):
    """At the chain's position, in the coordinates where every mass is 1."""

    curvature: Scalar
    noise: Scalar
    spread: Scalar  # the root mean square of w - m


def is_learning(local: Local) -> Scalar:
    return local.step < _MASS_FIXED_AT * local.burn_in


def retune(
    old: Tuning, probe: Probe, step_size: Scalar, heat_share: Scalar, local: Local
) -> Tuning:
    curvature, noise, spread = probe
    first, early = local.step == 0, local.step <= _FIRST_STEPS
    tuning = local.step < jnp.maximum(local.burn_in, _FIRST_STEPS)
    growing = early | is_learning(local) | (local.temperature == 0)
    noise = jnp.where(early | (old.noise == 0), noise, 0.85 * old.noise + 0.15 * noise)
    level = jnp.maximum(jnp.abs(jnp.where(early, local.excess, old.level)), 0.5)

    # Low friction reaches slow directions sooner. It must still damp a typical direction
    # critically, forget the start well within burn-in, and leave enough independent draws.
    # A descent has no spread and no draws, and its typical direction is the flattest.
    hot, flattest = local.temperature > 0, jnp.sqrt(local.localization)
    critical = old.time_step * jnp.where(hot, 1 / jnp.maximum(spread, 1e-30), flattest)
    forgetful = jnp.maximum(20 / jnp.maximum(local.burn_in, 1), 0.02)
    precise = jnp.minimum(2 / (level * (local.num_steps - local.burn_in) * 0.02**2), _MOST_FRICTION)
    friction = jnp.minimum(jnp.maximum(jnp.maximum(critical, hot * precise), forgetful), 0.7)
    friction = jnp.where(tuning, friction, old.friction)
    friction = jnp.where(growing, friction, jnp.minimum(friction, old.friction))

    # Minibatch noise raises the estimate by mobility * noise / 4. Most of burn-in runs hotter:
    # stiff directions cool quickly afterwards, and slow ones get further.
    progress = local.step / jnp.maximum(local.burn_in, 1)
    final = jnp.minimum(heat_share, _EARLY_HEAT)
    heat = final * (_EARLY_HEAT / final) ** jnp.clip((_COOL_AT - progress) / _COOLING, 0, 1)
    cool = 4 * heat * level / (noise * baoab_mobility(1.0, jnp.exp(-friction)))
    # Once tuned, the step is left alone unless the curvature has doubled.
    boldest = jnp.where(tuning, step_size, jnp.clip(2 * step_size, max=2))
    stable = jnp.maximum(boldest, step_size) / jnp.maximum(curvature, 1e-12)
    wanted = jnp.sqrt(jnp.minimum(stable, cool))

    # From late burn-in the step may only shrink. One that followed the curvature would keep the
    # chain longer in stiff places than it belongs there.
    recovery = jnp.clip((wanted / old.time_step) ** 0.2, 1.15, 2)  # from a probe that hit a wall
    growth = jnp.where(early, 1.5, jnp.where(growing, recovery, 1.0))
    ceiling = 1.02 * old.ceiling
    highest = jnp.minimum(growth * old.time_step, ceiling)
    time_step = jnp.clip(wanted, jnp.where(early, 0, old.time_step / 4), highest)
    time_step = jnp.where(first, jnp.sqrt(stable) / 30, time_step)
    # Where the step more than halves, friction falls too, or the chain would freeze.
    cut = jnp.where(growing, 1, jnp.clip(2 * wanted / old.time_step, 1 / 4, 1))
    # Injecting less noise by the same share cancels that heat to first order. It also narrows the
    # flat directions, on which a singular model depends, so the share has to stay small.
    cooling = jnp.minimum(heat * time_step**2 / (cool * cut), final)
    new = Tuning(time_step, friction * cut, cooling, ceiling, curvature, noise, *old[-2:])
    return optax.tree.cast_like(new, old)
