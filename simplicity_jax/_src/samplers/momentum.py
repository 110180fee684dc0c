"""Langevin samplers with momentum, on the BAOAB splitting."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from simplicity_jax._src.core.checks import Scalar, check_choice, check_positive
from simplicity_jax._src.objective.model import Weights
from simplicity_jax._src.samplers.base import Local, Sampler, StepScales
from simplicity_jax._src.samplers.noise import NOISE_KINDS, Noise, draw_noise


def baoab(
    momentum: Weights,
    kick: Weights,
    noise: Weights,
    sizes: Weights,
    retention: Scalar,
    noise_scale: Scalar,
) -> tuple[Weights, Weights]:
    """The move and the new momentum: kick, half a drift, friction and noise, half a drift.

    `kick` is the gradient times `sizes`.
    """
    kicked = optax.tree.sub(momentum, kick)
    momentum = jax.tree.map(lambda p, z: retention * p + noise_scale * z, kicked, noise)
    return jax.tree.map(lambda h, p, q: h / 2 * (p + q), sizes, kicked, momentum), momentum


def baoab_mobility(squared_step: ArrayLike, retention: Scalar) -> Array:
    return jnp.asarray(squared_step * (1 + retention) / (2 * (1 - retention)))


class Underdamped(Sampler):
    step_size: Scalar
    momentum: Scalar
    noise: Noise = struct.field(pytree_node=False)

    static_lengths: ClassVar[bool] = False

    def init(self, key: PRNGKeyArray, position: Weights, local: Local) -> Weights:
        return draw_noise(key, position, self.noise, local.dimension)

    def step(
        self, key: PRNGKeyArray, position: Weights, state: Weights, local: Local
    ) -> tuple[Weights, Weights]:
        noise = draw_noise(key, position, self.noise, local.dimension)
        sizes = dict.fromkeys(position, jnp.sqrt(self.step_size))
        noise_scale = jnp.sqrt(1 - self.momentum**2)
        kick = optax.tree.mul(sizes, local.gradient)
        move, state = baoab(state, kick, noise, sizes, self.momentum, noise_scale)
        return optax.tree.add(position, move), state

    def scales(self, state: Weights) -> StepScales:
        mobility = baoab_mobility(self.step_size, self.momentum)
        return StepScales(mobility, self.step_size, euler=False)


class ThermostatState(NamedTuple):
    momentum: Weights
    friction: Scalar  # per step


class SGNHT(Sampler):
    step_size: Scalar
    diffusion: Scalar
    noise: Noise = struct.field(pytree_node=False)

    static_lengths: ClassVar[bool] = False

    def init(self, key: PRNGKeyArray, position: Weights, local: Local) -> ThermostatState:
        return ThermostatState(
            draw_noise(key, position, self.noise, local.dimension), jnp.asarray(self.diffusion)
        )

    def step(
        self, key: PRNGKeyArray, position: Weights, state: ThermostatState, local: Local
    ) -> tuple[Weights, ThermostatState]:
        noise = draw_noise(key, position, self.noise, local.dimension)
        sizes = dict.fromkeys(position, jnp.sqrt(self.step_size))
        retention = jnp.exp(-state.friction)
        noise_scale = jnp.sqrt(-jnp.expm1(-2 * self.diffusion))
        kick = optax.tree.mul(sizes, local.gradient)
        move, momentum = baoab(state.momentum, kick, noise, sizes, retention, noise_scale)
        position = optax.tree.add(position, move)
        temperature = local.inner(momentum, momentum) / local.dimension
        # This gain damps the thermostat critically, whatever the step size.
        friction = state.friction + self.diffusion**2 / 4 * (temperature - 1)
        return position, ThermostatState(momentum, friction.astype(state.friction.dtype))

    def scales(self, state: ThermostatState) -> StepScales:
        retention = jnp.exp(-jnp.maximum(state.friction, self.diffusion))
        return StepScales(baoab_mobility(self.step_size, retention), self.step_size, euler=False)

    def report(self, state: ThermostatState) -> dict[str, Array]:
        return {"friction": state.friction}


def underdamped(
    step_size: ArrayLike, *, momentum: ArrayLike = 0.9, noise: Noise = "gaussian"
) -> Sampler:
    """Underdamped Langevin dynamics. With h = sqrt(step_size) and a = momentum:

        p' = p - h grad U,    p <- a p' + sqrt(1 - a^2) N(0, I),    w <- w + h/2 (p' + p)

    `step_size` is in SGLD's units. On a quadratic with exact gradients the positions have no
    step-size bias as long as step_size times the top curvature of U stays below 4.

    Example:
      >>> sampler = sj.samplers.underdamped(1e-4, momentum=0.95)

    Reference: the BAOAB scheme of Leimkuhler and Matthews, 2013.
    """
    check_choice("noise", noise, NOISE_KINDS)
    return Underdamped(
        check_positive("step_size", step_size),
        check_positive("momentum", momentum, allow_zero=True, below=1),
        noise,
    )


def sgnht(
    step_size: ArrayLike, *, diffusion: ArrayLike = 0.1, noise: Noise = "gaussian"
) -> Sampler:
    """The stochastic gradient Nose-Hoover thermostat.

    As `underdamped`, but the friction rises until the momenta have temperature 1, which absorbs
    minibatch noise as far as it is the same in every direction.

    Args:
      step_size: the squared time step, in SGLD's units.
      diffusion: the friction per step that balances the injected noise.
      noise: as in `sgld`.

    Example:
      >>> sampler = sj.samplers.sgnht(1e-4)

    Reference: Ding et al., 2014, on the splitting of Leimkuhler and Shang, 2016.
    """
    check_choice("noise", noise, NOISE_KINDS)
    return SGNHT(
        check_positive("step_size", step_size),
        check_positive("diffusion", diffusion, below=1),
        noise,
    )
