"""First-order Langevin samplers."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jaxtyping import ArrayLike, PRNGKeyArray

from simplicity_jax._src.core.checks import Scalar, check_choice, check_positive
from simplicity_jax._src.objective.model import Weights
from simplicity_jax._src.samplers.base import Local, Sampler, StepScales
from simplicity_jax._src.samplers.noise import NOISE_KINDS, Noise, draw_noise


class SGLD(Sampler):
    step_size: Scalar
    noise: Noise = struct.field(pytree_node=False)

    static_lengths: ClassVar[bool] = False

    def step(
        self, key: PRNGKeyArray, position: Weights, state: tuple[()], local: Local
    ) -> tuple[Weights, tuple[()]]:
        sizes = dict.fromkeys(position, self.step_size)
        return _euler_step(key, position, local, sizes, self.noise), state

    def scales(self, state: tuple[()]) -> StepScales:
        return StepScales(self.step_size / 2, self.step_size, euler=True)


class RMSPropSGLD(Sampler):
    step_size: Scalar
    decay: Scalar
    stabilizer: Scalar
    noise: Noise = struct.field(pytree_node=False)

    static_lengths: ClassVar[bool] = False

    def init(self, key: PRNGKeyArray, position: Weights, local: Local) -> Weights:
        return optax.tree.zeros_like(position)

    def step(
        self, key: PRNGKeyArray, position: Weights, state: Weights, local: Local
    ) -> tuple[Weights, Weights]:
        state = optax.tree.update_moment(local.loss_gradient, state, self.decay, order=2)
        return _euler_step(key, position, local, self._sizes(state), self.noise), state

    def scales(self, state: Weights) -> StepScales:
        sizes = self._sizes(state)
        return StepScales(optax.tree.scale(0.5, sizes), sizes, euler=True)

    def _sizes(self, mean_square: Weights) -> Weights:
        return jax.tree.map(lambda v: self.step_size / (jnp.sqrt(v) + self.stabilizer), mean_square)


def _euler_step(
    key: PRNGKeyArray, position: Weights, local: Local, sizes: Weights, noise: Noise
) -> Weights:
    return jax.tree.map(
        lambda w, g, eps, z: w + (jnp.sqrt(eps) * z - eps / 2 * g),
        position,
        local.gradient,
        sizes,
        draw_noise(key, position, noise, local.dimension),
    )


def sgld(step_size: ArrayLike, *, noise: Noise = "gaussian") -> Sampler:
    """Stochastic gradient Langevin dynamics: w <- w - eps/2 grad U + sqrt(eps) N(0, I).

    Args:
      step_size: eps. BlackJAX's step size is eps / 2.
      noise: "gaussian" as published; "rademacher" for +-1, which has the same mean and variance
        and is cheaper to draw; "auto" for +-1 where 1,024 weights or more move.

    Example:
      >>> sampler = sj.samplers.sgld(1e-4)

    Reference: Welling and Teh, 2011; for the LLC, Lau et al., arXiv 2308.12108.
    """
    check_choice("noise", noise, NOISE_KINDS)
    return SGLD(check_positive("step_size", step_size), noise)


def rmsprop_sgld(
    step_size: ArrayLike,
    *,
    decay: ArrayLike = 0.99,
    stabilizer: ArrayLike = 0.1,
    noise: Noise = "gaussian",
) -> Sampler:
    """SGLD with the step eps / (sqrt(v) + stabilizer) for each weight.

    v <- decay v + (1 - decay) g^2, where g is the batch gradient of L alone.

    Example:
      >>> sampler = sj.samplers.rmsprop_sgld(1e-5)

    Reference: Li et al., 2016; for the LLC, Hitchcock and Hoogland, arXiv 2507.21449.
    """
    check_choice("noise", noise, NOISE_KINDS)
    return RMSPropSGLD(
        check_positive("step_size", step_size),
        check_positive("decay", decay, below=1),
        check_positive("stabilizer", stabilizer),
        noise,
    )
