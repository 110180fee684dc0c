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
from simplicity_jax._src.samplers.momentum import baoab, baoab_mobility
from simplicity_jax._src.samplers.noise import four_point_noise
from simplicity_jax._src.samplers.preconditioner import (
    Factors,
    constant_factors,
    expand,
    inverse_root_mass,
    update_moments,
)
from simplicity_jax._src.samplers.tuning import Probe, Tuning, is_learning, retune

_HARDEST_KICK = 4.0  # in thermal momenta
_CUT = 0.7  # of the step, at each harder one


class AdaptiveState(NamedTuple):
    momentum: Weights
    stiffest: Weights  # the power iteration's unit vector
    moments: Factors  # mean squares of the gradient
    scale: Factors  # M^(-1/2)
    tuning: Tuning
    softness: Scalar | None  # the curvature that `local.stiffness` is brought down to


class Adaptive(Sampler):
    step_size: Scalar
    heat: Scalar

    adapts: ClassVar[bool] = True
    probes: ClassVar[bool] = True
    follows_curvature: ClassVar[bool] = True
    uses_stiffness: ClassVar[bool] = True
    prefers_control_variates: ClassVar[bool] = True
    # Released at once, a chain can freeze into a narrow branch of a singular minimum.
    release: ClassVar[int] = 300
    static_lengths: ClassVar[bool] = False

    def init(self, key: PRNGKeyArray, position: Weights, local: Local) -> AdaptiveState:
        zero = jnp.zeros((), jnp.result_type(*position.values()))
        tuning = Tuning(zero, zero + 1, zero, zero + jnp.inf, zero, zero, zero, zero)
        return AdaptiveState(
            optax.tree.zeros_like(position),
            optax.tree.full_like(position, local.dimension**-0.5),
            constant_factors(position, _lightest_mass(local)),
            constant_factors(position, 1.0),
            tuning,
            None
            if local.stiffness is None
            else zero + local.stiffness.rest + _lightest_mass(local),
        )

    def step(
        self, key: PRNGKeyArray, position: Weights, state: AdaptiveState, local: Local
    ) -> tuple[Weights, AdaptiveState]:
        tuning, scale = state.tuning, expand(state.scale)
        force = optax.tree.mul(scale, self.precondition(state, local, local.gradient))
        # Curvature can soar between two probes. One wall says little of the next step's force, so
        # the kick is tamed and its heat let go at once, and the step shrinks only by degrees.
        hardest = tuning.time_step * optax.tree.norm(force, ord="inf")
        is_hard = local.temperature * hardest > _HARDEST_KICK
        tamed = tuning.time_step * jnp.where(is_hard, _HARDEST_KICK / 2 / hardest, 1)
        cut = jnp.where(is_hard, _CUT, 1).astype(hardest.dtype)
        tuning = tuning._replace(
            time_step=tuning.time_step * cut,
            friction=tuning.friction * cut,
            cooling=tuning.cooling * cut,
            level=0.97 * tuning.level + 0.03 * local.excess,
        )
        noise = four_point_noise(key, position)
        retention = jnp.where(is_hard, 0, jnp.exp(-tuning.friction))
        move, momentum = baoab(
            state.momentum,
            optax.tree.scale(tamed * cut, force),
            noise,
            optax.tree.scale(tuning.time_step, scale),
            retention,
            jnp.sqrt((1 - retention**2) * (1 - tuning.cooling) * local.temperature),
        )
        moved = optax.tree.add(position, self.precondition(state, local, move)), momentum

        restart = (local.step < local.burn_in) & ~_is_sane(local)
        backed_off = tuning._replace(
            time_step=tuning.time_step / 4,
            ceiling=tuning.time_step / 2,
            noise=jnp.zeros_like(tuning.noise),
            level=jnp.zeros_like(tuning.level),
            restarts=tuning.restarts + 1,
        )
        position, momentum, tuning = optax.tree.where(
            restart, (local.mode, optax.tree.zeros_like(noise), backed_off), (*moved, tuning)
        )
        return position, state._replace(momentum=momentum, tuning=tuning)

    def probe(self, position: Weights, state: AdaptiveState, local: Local) -> Weights:
        state = self._with_new_mass(state, local)
        push = optax.tree.mul(expand(state.scale), _direction(position, state, local))
        return self.precondition(state, local, push)

    def adapt(
        self, key: PRNGKeyArray, position: Weights, state: AdaptiveState, local: Local
    ) -> AdaptiveState:
        def norm(tree: Weights) -> Scalar:
            return jnp.sqrt(local.inner(tree, tree))

        state = self._with_new_mass(state, local)
        scale, soften = expand(state.scale), functools.partial(self.precondition, state, local)
        noise = norm(optax.tree.mul(scale, soften(local.batch_change))) ** 2 / 2
        # One power iteration. A finite difference needs no second derivative and feels kinks.
        direction, pull = _direction(position, state, local), soften(local.probe_change)
        response = optax.tree.mul(scale, pull)
        curvature = norm(response) / norm(direction)

        offset = soften(local.offset(position, local.mode), -0.5)
        spread = norm(optax.tree.div(offset, scale)) / jnp.sqrt(local.dimension)
        probe = Probe(curvature, noise, spread)
        tuning = retune(state.tuning, probe, self.step_size, self.heat, local)
        usable = jnp.isfinite(curvature + noise) & (_is_sane(local) | (local.step >= local.burn_in))
        if (softness := state.softness) is not None:
            # Softer than the stiffest of the other directions would only slow these down.
            push = optax.tree.mul(scale, direction)
            kept = norm(soften(push)) / norm(push)
            others = norm(pull) / norm(push) * kept**2
            wanted = jnp.clip(others / 2, softness / 2, 4 * softness).clip(_lightest_mass(local))
            softness = jnp.where(is_learning(local) & usable, wanted, softness)
        stiffest = optax.tree.scale(1 / norm(response), response)
        return state._replace(
            stiffest=optax.tree.where(usable & (curvature > 0), stiffest, state.stiffest),
            tuning=optax.tree.where(usable, tuning, state.tuning),
            softness=softness,
        )

    def precondition(
        self, state: AdaptiveState, local: Local, tree: Weights, power: float = 0.5
    ) -> Weights:
        if local.stiffness is None or state.softness is None:
            return tree
        return local.stiffness.soften(tree, state.softness, power)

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

    def _with_new_mass(self, state: AdaptiveState, local: Local) -> AdaptiveState:
        force = self.precondition(state, local, local.gradient)
        learns = is_learning(local) & jnp.isfinite(local.inner(force, force))
        moments = update_moments(state.moments, force, _lightest_mass(local))
        moments = optax.tree.where(learns, moments, state.moments)
        return state._replace(moments=moments, scale=inverse_root_mass(moments, local.parts))


def _direction(position: Weights, state: AdaptiveState, local: Local) -> Weights:
    """Of the next probe, as long as a step. The momentum holds any mode that has begun to grow."""
    direction = optax.tree.add_scale(state.stiffest, 0.1 / local.dimension**0.5, state.momentum)
    scaled = optax.tree.div(position, expand(state.scale))
    above_rounding = max(1e-4, 4 * local.resolution) * jnp.sqrt(local.inner(scaled, scaled))
    reach = jnp.maximum(jnp.maximum(2 * state.tuning.time_step, above_rounding), 1e-6)
    return optax.tree.scale(reach, direction)


def _is_sane(local: Local) -> Scalar:
    """At equilibrium the trace is about dimension / 2 at most."""
    return local.excess < 50 * local.dimension + 500


def _lightest_mass(local: Local) -> Scalar:
    """No direction of U is flatter than the localization."""
    return jnp.where(local.localization > 0, local.localization, 1.0)


def adaptive(step_size: ArrayLike = 0.4, *, heat: ArrayLike = 0.02) -> Sampler:
    """The default sampler: `underdamped`, with its masses, step and friction tuned per chain.

    The squared step is the smaller of `step_size` over the top curvature, which is tracked along
    the chain, and the step at which minibatch noise raises the estimate by the share `heat`.
    The injected noise is lowered to make up for that. A chain that diverges during burn-in
    starts again with a smaller step.

    Args:
      step_size: the squared step times the top curvature. The dynamics are stable below 4.
      heat: the share of the estimate that minibatch noise may supply; at most 0.3 is used.

    Example:
      >>> careful = sj.samplers.adaptive(0.1, heat=0.005)
    """
    return Adaptive(check_positive("step_size", step_size), check_positive("heat", heat, below=1))
