"""The default sampler: preconditioned underdamped Langevin dynamics that tunes itself."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from simplicity_jax._src.core.checks import Scalar, check_positive
from simplicity_jax._src.objective.model import Weights
from simplicity_jax._src.samplers.base import Local, Sampler, StepScales
from simplicity_jax._src.samplers.momentum import baoab, baoab_mobility
from simplicity_jax._src.samplers.noise import draw_noise
from simplicity_jax._src.samplers.preconditioner import (
    Factors,
    constant_factors,
    expand,
    inverse_root_mass,
    update_moments,
)

_FIRST_STEPS = 32  # the step grows quickly until here, from a fraction of what w* allows
_EARLY_HEAT = 0.3
_HEAT_GROWS_FROM = 500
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


class AdaptiveState(NamedTuple):
    momentum: Weights
    stiffest: Weights  # the power iteration's unit vector
    moments: Factors  # mean squares of the gradient
    scale: Factors  # M^(-1/2)
    tuning: Tuning


class Adaptive(Sampler):
    step_size: Scalar
    heat: Scalar

    adapts: ClassVar[bool] = True
    prefers_control_variates: ClassVar[bool] = True
    _needs_static_lengths: ClassVar[bool] = False

    def init(self, key: PRNGKeyArray, position: Weights, local: Local) -> AdaptiveState:
        zero = jnp.zeros((), jnp.result_type(*position.values()))
        tuning = Tuning(zero, zero + 1, zero, zero + jnp.inf, zero, zero, zero, zero)
        return AdaptiveState(
            optax.tree.zeros_like(position),
            optax.tree.full_like(position, local.dimension**-0.5),
            constant_factors(position, _lightest_mass(local)),
            constant_factors(position, 1.0),
            tuning,
        )

    def step(
        self, key: PRNGKeyArray, position: Weights, state: AdaptiveState, local: Local
    ) -> tuple[Weights, AdaptiveState]:
        tuning = state.tuning
        noise = draw_noise(key, position, "auto")
        sizes = optax.tree.scale(tuning.time_step, expand(state.scale))
        retention = jnp.exp(-tuning.friction)
        moved = baoab(
            position,
            state.momentum,
            local.gradient,
            noise,
            sizes,
            retention,
            jnp.sqrt((1 - retention**2) * (1 - tuning.cooling)),
        )
        tuning = tuning._replace(level=0.97 * tuning.level + 0.03 * local.excess)

        # At equilibrium the trace is about dimension / 2 at most.
        restart = (local.step < local.burn_in) & ~(local.excess < 50 * local.dimension + 500)
        backed_off = tuning._replace(
            time_step=tuning.time_step / 4,
            ceiling=tuning.time_step / 2,
            noise=jnp.zeros_like(tuning.noise),
            level=jnp.zeros_like(tuning.level),
            restarts=tuning.restarts + 1,
        )
        position, momentum, tuning = optax.tree.where(
            restart, (local.origin, optax.tree.zeros_like(noise), backed_off), (*moved, tuning)
        )
        return position, state._replace(momentum=momentum, tuning=tuning)

    def adapt(
        self, key: PRNGKeyArray, position: Weights, state: AdaptiveState, local: Local
    ) -> AdaptiveState:
        def norm(tree: Weights) -> Scalar:
            return jnp.sqrt(local.inner(tree, tree))

        gradient = local.gradient
        learning = (local.step < _MASS_FIXED_AT * local.burn_in) & jnp.isfinite(norm(gradient))
        moments = update_moments(state.moments, gradient, _lightest_mass(local))
        moments = optax.tree.where(learning, moments, state.moments)
        factors = inverse_root_mass(moments, local.parts)
        scale = expand(factors)

        def change(other: Weights) -> Weights:
            return jax.tree.map(lambda s, a, b: s * (a - b), scale, other, gradient)

        noise = norm(change(local.gradient_at(position, batch=1))) ** 2 / 2

        # One power iteration. A finite difference needs no second derivative and feels kinks.
        # The momentum mixed in holds whatever mode has begun to grow.
        direction = optax.tree.add_scale(state.stiffest, 0.1 / local.dimension**0.5, state.momentum)
        size = norm(optax.tree.div(position, scale))
        above_rounding = max(1e-4, 4 * local.resolution) * size
        reach = jnp.maximum(jnp.maximum(2 * state.tuning.time_step, above_rounding), 1e-6)
        nearby = jax.tree.map(lambda w, s, v: w + reach * s * v, position, scale, direction)
        response = change(local.gradient_at(nearby))
        strength = norm(response)
        curvature = strength / (reach * norm(direction))

        offset = optax.tree.div(local.offset(position, local.origin), scale)
        spread = norm(offset) / jnp.sqrt(local.dimension)
        tuning = self._retune(state.tuning, curvature, noise, spread, local)
        usable = jnp.isfinite(curvature + noise)
        return AdaptiveState(
            state.momentum,
            optax.tree.where(
                usable & (curvature > 0), optax.tree.scale(1 / strength, response), state.stiffest
            ),
            moments,
            factors,
            optax.tree.where(usable, tuning, state.tuning),
        )

    def _retune(
        self, old: Tuning, curvature: Scalar, noise: Scalar, spread: Scalar, local: Local
    ) -> Tuning:
        first, early = local.step == 0, local.step <= _FIRST_STEPS
        tuning = local.step < jnp.maximum(local.burn_in, _FIRST_STEPS)
        noise = jnp.where(early | (old.noise == 0), noise, 0.85 * old.noise + 0.15 * noise)
        level = jnp.maximum(jnp.abs(jnp.where(early, local.excess, old.level)), 0.5)

        # Low friction reaches slow directions sooner. It must still damp a typical direction
        # critically, forget the start well within burn-in, and leave enough independent draws.
        critical = old.time_step / jnp.maximum(spread, 1e-30)
        forgetful = jnp.maximum(20 / jnp.maximum(local.burn_in, 1), 0.02)
        precise = jnp.minimum(2 / (level * (local.num_steps - local.burn_in) * 0.02**2), 0.3)
        friction = jnp.minimum(jnp.maximum(jnp.maximum(critical, precise), forgetful), 0.7)
        friction = jnp.where(tuning, friction, old.friction)

        # Minibatch noise raises the estimate by mobility * noise / 4. The first half of burn-in
        # runs hotter: stiff directions cool quickly afterwards, and slow ones get further.
        progress = local.step / jnp.maximum(_MASS_FIXED_AT * local.burn_in, 1)
        # The heat is measured to about level^(-1/2), so a large estimate can afford more of it.
        final = self.heat * jnp.clip(jnp.sqrt(level / _HEAT_GROWS_FROM), 1, 10)
        final = jnp.minimum(final, _EARLY_HEAT)
        heat = final * (_EARLY_HEAT / final) ** jnp.clip(3 - 3 * progress, 0, 1)
        cool = 4 * heat * level / (noise * baoab_mobility(1.0, jnp.exp(-friction)))
        stable = self.step_size / jnp.maximum(curvature, 1e-12)
        wanted = jnp.sqrt(jnp.minimum(stable, cool))

        # After burn-in the step may only shrink, so the adaptation dies out.
        growth = jnp.where(early, 1.5, jnp.where(tuning, 1.15, 1.0))
        ceiling = 1.02 * old.ceiling
        highest = jnp.minimum(growth * old.time_step, ceiling)
        time_step = jnp.clip(wanted, jnp.where(early, 0, old.time_step / 4), highest)
        time_step = jnp.where(first, jnp.sqrt(stable) / 30, time_step)
        # Injecting less noise by the same share cancels that heat to first order.
        cooling = jnp.minimum(heat * time_step**2 / cool, final)
        new = Tuning(time_step, friction, cooling, ceiling, curvature, noise, *old[-2:])
        return optax.tree.cast_like(new, old)

    def scales(self, state: AdaptiveState) -> StepScales:
        tuning = state.tuning
        stride = jax.tree.map(lambda s: (tuning.time_step * s) ** 2, expand(state.scale))
        mobility = optax.tree.scale(baoab_mobility(1.0, jnp.exp(-tuning.friction)), stride)
        return StepScales(mobility, stride, euler=False, cooling=tuning.cooling)

    def report(self, state: AdaptiveState) -> dict[str, Array]:
        return {
            "step_size": state.tuning.time_step**2,
            "momentum": jnp.exp(-state.tuning.friction),
            "temperature": 1 - state.tuning.cooling,
            "curvature": state.tuning.curvature,
            "restarts": state.tuning.restarts,
        }


def _lightest_mass(local: Local) -> Scalar:
    """No direction of U is flatter than the localization."""
    return jnp.where(local.localization > 0, local.localization, 1.0)


def adaptive(step_size: ArrayLike = 0.4, *, heat: ArrayLike = 0.02) -> Sampler:
    """The default sampler: `underdamped`, with its masses, step and friction tuned per chain.

    The squared step is the smaller of `step_size` over the top curvature, which is tracked along
    the chain, and the step at which minibatch noise raises the estimate by the share `heat`.
    The injected noise is lowered to make up for that. A chain that diverges during burn-in
    restarts from w* with a smaller step.

    Args:
      step_size: the squared step times the top curvature. The dynamics are stable below 4.
      heat: the share of the estimate that minibatch noise may supply. Past an estimate of 500 it
        grows with the estimate's square root, at most tenfold and to 0.3.

    Example:
      >>> careful = sj.samplers.adaptive(0.1, heat=0.005)
    """
    return Adaptive(check_positive("step_size", step_size), check_positive("heat", heat, below=1))
