"""The default sampler's one controller: the longest step whose heat is allowed.

A force with noise of variance N adds the energy h^2 N / (4 friction), its *heat*. The force's
second difference measures N, and so counts a curvature that the step cannot follow as noise.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from simplicity_jax._src.core.checks import Scalar
from simplicity_jax._src.llc.judging.reading import SMALLEST_SCALE
from simplicity_jax._src.llc.target import Controls, Target

_FIRST_STEP = 1e-7  # it doubles while the force allows
_LEAST_GROWTH, _SMOOTHING = 1.02, 0.02  # per step
_WALL = 16  # times the usual noise
_WARM_HEAT = 0.3  # early in burn-in, as a share of the LLC


class Tuning(NamedTuple):
    age: Scalar  # steps since the mass was fitted
    step: Scalar  # h
    friction: Scalar  # per step
    noise: Float[Array, " 2"]
    stiffness: Scalar  # a running `Signs.stiffness`
    level: Scalar  # a running LLC
    heat: Scalar  # what the batches have added to the gap, if all of it shows

    @property
    def memory(self) -> Scalar:
        """The steps per independent draw, where the mass is the curvature."""
        return self.steps_to_forget(1)

    def steps_to_forget(self, curvature: Scalar | float) -> Scalar:
        return 1 / self.friction + self.friction / (curvature * self.step**2)

    def steps_to_move(self, distance: Scalar) -> Scalar:
        return distance / self.step + distance**2 * self.friction / (2 * self.step**2)

    def after_refit(self) -> "Tuning":
        return self._replace(age=0 * self.age, step=self.step / 2, noise=0 * self.noise)


class Signs(NamedTuple):
    """What one step shows, in whitened coordinates."""

    noise: Float[Array, " 2"]  # in the cold row's force, and in the hot rows' beyond that
    batch_noise: Scalar  # the part of the second that the loss feels; none on all the data
    stiffness: Scalar  # the loss's curvatures, summed over the directions that are filled
    spread: Scalar  # the root mean square of the hot rows' offsets from the cold one
    gap: Scalar
    is_sound: Bool[Array, ""]  # whether no row has blown up


def first_tuning(zero: Scalar) -> Tuning:
    return Tuning(zero, zero + _FIRST_STEP, zero + 1, jnp.stack([zero, zero]), zero, zero, zero)


def retune(old: Tuning, seen: Signs, target: Target, controls: Controls) -> Tuning:
    sampler: Any = target.sampler
    hot = 2 * sampler.heat * (_WARM_HEAT / (2 * sampler.heat)) ** controls.warmth
    cold = jnp.where(target.observes, 2 * sampler.heat, _WARM_HEAT) ** (1 - controls.warmth)
    # The level starts at zero, and the chains would never leave it.
    least = SMALLEST_SCALE * (0.5 / SMALLEST_SCALE) ** controls.warmth
    allowed = 4 * jnp.stack([cold, hot]) * jnp.maximum(old.level, least)

    # A step that followed its own batch would damp the rare, large kicks. Only a wall cuts it now.
    now = jnp.where(seen.is_sound, seen.noise, 0)
    noise = jnp.maximum(old.noise, now / _WALL)
    mobility = (allowed / (noise + 1e-30)).min()  # h^2 / friction
    # Where the curvature limits the step, the heat goes as h^6.
    room = (allowed / (now + 1e-30)).min() * old.friction / old.step**2
    growth = jnp.where(old.age > 0, jnp.clip(room ** (1 / 6), _LEAST_GROWTH, 2), 1)
    # The mass is the mean curvature, and a chain often meets three times that.
    ceiling = (sampler.step_size / 3) ** 0.5
    longest = jnp.minimum(jnp.where(seen.is_sound, growth, 1 / 4) * old.step, ceiling)
    # Critical damping of a typical direction, whose frequency is one over its spread.
    spread = jnp.maximum(seen.spread, 1)
    friction = jnp.fmax(jnp.minimum(mobility / spread, longest) / spread, controls.least_friction)
    step = jnp.minimum(jnp.sqrt(friction * mobility), longest)

    # The heat comes and goes as slowly as the gap's own 2 LLC directions. Where many arrays move
    # the loss alike, those are much stiffer than their mass says.
    curvature = jnp.maximum(old.stiffness / (2 * jnp.maximum(old.level, least)), 1)
    inflow = old.step**2 * seen.batch_noise / (4 * old.friction)
    heat = old.heat + (inflow - old.heat) / (1 + old.steps_to_forget(curvature) / 2)
    heat = jnp.minimum(heat, old.level)
    rate = jnp.maximum(_SMOOTHING, 2 / (2 + old.age))
    level = old.level + jnp.minimum(rate, 0.1) * (seen.gap - jnp.maximum(heat, 0) - old.level)
    level = jnp.clip(level, 0, target.objective.model.dimension / 2)
    stiffness = old.stiffness + jnp.minimum(rate, 0.1) * (seen.stiffness - old.stiffness)
    running = (jnp.where(seen.is_sound, x, 0) for x in (stiffness, level, heat))
    return Tuning(old.age + 1, step, friction, noise + rate * (now - noise), *running)
