"""The default sampler: preconditioned underdamped Langevin dynamics that tunes itself."""

import functools
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from simplicity_jax._src.core.checks import Scalar, check_positive
from simplicity_jax._src.objective.model import Weights
from simplicity_jax._src.samplers.base import Local, Sampler, StepScales
from simplicity_jax._src.samplers.metropolis import adjusted_step
from simplicity_jax._src.samplers.momentum import baoab, baoab_mobility
from simplicity_jax._src.samplers.noise import draw_noise
from simplicity_jax._src.samplers.preconditioner import (
    Factors,
    constant_factors,
    expand,
    inverse_root_mass,
    update_moments,
)
from simplicity_jax._src.samplers.tuning import MASS_FIXED_AT, Probe, Tuning, retune

# Released at once, a chain can freeze into a narrow branch of a singular minimum. So the
# localization starts this much stronger, and has its true value from this share of burn-in on.
_FIRST_GRIP, _RELEASED_AT = 300.0, 0.5
_MOST_ADJUSTED = 8  # weights; with more, Metropolis's test would force smaller steps
_FEW_WEIGHTS = 2**14  # up to here, watching every kick costs next to nothing
_HARDEST_KICK = 4.0  # in thermal momenta


class AdaptiveState(NamedTuple):
    momentum: Weights
    stiffest: Weights  # the power iteration's unit vector
    moments: Factors  # mean squares of the gradient
    scale: Factors  # M^(-1/2)
    tuning: Tuning
    softness: Scalar | None  # the curvature that `local._stiffness` is brought down to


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
            None if local._stiffness is None else zero + local._stiffness.rest,
        )

    def step(
        self, key: PRNGKeyArray, position: Weights, state: AdaptiveState, local: Local
    ) -> tuple[Weights, AdaptiveState]:
        level = 0.97 * state.tuning.level + 0.03 * local.excess
        state = state._replace(tuning=state.tuning._replace(level=level))
        if _is_adjusted(local):
            return self._adjusted_step(key, position, state, local)
        tuning, scale = state.tuning, expand(state.scale)
        force = self._force(state, local, position, local.gradient)
        if optax.tree.size(position) <= _FEW_WEIGHTS:
            # Curvature can soar between two probes.
            kick = tuning.time_step * optax.tree.norm(optax.tree.mul(scale, force), ord="inf")
            cut = jnp.where(kick > _HARDEST_KICK, _HARDEST_KICK / 2 / kick, 1).astype(kick.dtype)
            tuning = tuning._replace(
                time_step=tuning.time_step * cut, cooling=tuning.cooling * cut**2
            )
        noise, retention = draw_noise(key, position, "auto"), jnp.exp(-tuning.friction)
        move, momentum = baoab(
            state.momentum,
            force,
            noise,
            optax.tree.scale(tuning.time_step, scale),
            retention,
            jnp.sqrt((1 - retention**2) * (1 - tuning.cooling)),
        )
        moved = optax.tree.add(position, self._soften(state, local, move)), momentum

        restart = (local.step < local.burn_in) & ~_is_sane(local)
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

    def _adjusted_step(
        self, key: PRNGKeyArray, position: Weights, state: AdaptiveState, local: Local
    ) -> tuple[Weights, AdaptiveState]:
        def potential(at: Weights) -> tuple[Scalar, Weights]:
            excess, slope = (
                (local.excess, local.gradient) if at is position else local._energy_at(at)
            )
            offset = local.offset(at, local.origin)
            prior = (local.localization + _grip(local)) / 2 * local.inner(offset, offset)
            return excess + prior, self._force(state, local, at, slope)

        tuning, soften = state.tuning, functools.partial(self._soften, state, local)
        sizes = optax.tree.scale(tuning.time_step, expand(state.scale))
        moved, momentum = adjusted_step(
            key, (position, state.momentum), potential, soften, sizes, jnp.exp(-tuning.friction)
        )
        return moved, state._replace(momentum=momentum)

    def adapt(
        self, key: PRNGKeyArray, position: Weights, state: AdaptiveState, local: Local
    ) -> AdaptiveState:
        def norm(tree: Weights) -> Scalar:
            return jnp.sqrt(local.inner(tree, tree))

        gradient = self._force(state, local, position, local.gradient)
        learning = (local.step < MASS_FIXED_AT * local.burn_in) & jnp.isfinite(norm(gradient))
        moments = update_moments(state.moments, gradient, _lightest_mass(local))
        moments = optax.tree.where(learning, moments, state.moments)
        factors = inverse_root_mass(moments, local.parts)
        scale = expand(factors)

        def change(at: Weights, batch: int) -> Weights:
            return optax.tree.sub(
                self._force(state, local, at, local.gradient_at(at, batch)), gradient
            )

        noise = norm(optax.tree.mul(scale, change(position, batch=1))) ** 2 / 2

        # One power iteration. A finite difference needs no second derivative and feels kinks.
        # The momentum mixed in holds whatever mode has begun to grow.
        direction = optax.tree.add_scale(state.stiffest, 0.1 / local.dimension**0.5, state.momentum)
        size = norm(optax.tree.div(position, scale))
        above_rounding = max(1e-4, 4 * local.resolution) * size
        reach = jnp.maximum(jnp.maximum(2 * state.tuning.time_step, above_rounding), 1e-6)
        push = optax.tree.scale(reach, optax.tree.mul(scale, direction))
        softened = self._soften(state, local, push)
        pull = change(optax.tree.add(position, softened), batch=0)
        response = optax.tree.mul(scale, pull)
        strength = norm(response)
        curvature = strength / (reach * norm(direction))

        offset = self._soften(state, local, local.offset(position, local.origin), -0.5)
        spread = norm(optax.tree.div(offset, scale)) / jnp.sqrt(local.dimension)
        probe = Probe(curvature, noise, spread)
        tuning = retune(state.tuning, probe, self.step_size, self.heat, _is_adjusted(local), local)
        usable = jnp.isfinite(curvature + noise) & (_is_sane(local) | (local.step >= local.burn_in))
        if (softness := state.softness) is not None:
            # Softer than the stiffest of the other directions would only slow these down.
            others = norm(pull) / norm(push) * (norm(softened) / norm(push)) ** 2
            wanted = jnp.clip(others / 2, softness / 2, 4 * softness).clip(_lightest_mass(local))
            softness = jnp.where(learning & usable, wanted, softness)
        return AdaptiveState(
            state.momentum,
            optax.tree.where(
                usable & (curvature > 0), optax.tree.scale(1 / strength, response), state.stiffest
            ),
            moments,
            factors,
            optax.tree.where(usable, tuning, state.tuning),
            softness,
        )

    def _force(self, state: AdaptiveState, local: Local, at: Weights, gradient: Weights) -> Weights:
        offset = local.offset(at, local.origin)
        return self._soften(state, local, optax.tree.add_scale(gradient, _grip(local), offset))

    def _soften(
        self, state: AdaptiveState, local: Local, tree: Weights, power: float = 0.5
    ) -> Weights:
        if local._stiffness is None or state.softness is None:
            return tree
        return local._stiffness.soften(tree, state.softness, power)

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


def _grip(local: Local) -> Scalar:
    """What is added to the localization early in burn-in."""
    left = jnp.maximum(_RELEASED_AT * local.burn_in - local.step, 0)
    held = left / jnp.maximum(_RELEASED_AT * local.burn_in, 1)
    return local.localization * (_FIRST_GRIP**held - 1)


def _is_sane(local: Local) -> Scalar:
    """At equilibrium the trace is about dimension / 2 at most."""
    return local.excess < 50 * local.dimension + 500


def _is_adjusted(local: Local) -> bool:
    return local._exact and optax.tree.size(local.origin) <= _MOST_ADJUSTED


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
