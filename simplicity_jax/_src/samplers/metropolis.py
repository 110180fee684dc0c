"""A step with momentum that is exact at any step size, where gradients are exact."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jaxtyping import PRNGKeyArray

from simplicity_jax._src.core.checks import Scalar
from simplicity_jax._src.objective.model import Weights
from simplicity_jax._src.samplers.noise import draw_noise

Potential = Callable[[Weights], tuple[Scalar, Weights]]  # its value and its force
_SHORTEST = 0.1  # of a step; such steps get into and out of narrow places


def adjusted_step(
    key: PRNGKeyArray,
    start: tuple[Weights, Weights],
    potential: Potential,
    move: Callable[[Weights], Weights],
    sizes: Weights,
    retention: Scalar,
) -> tuple[Weights, Weights]:
    """Friction, a leapfrog step and Metropolis's test (Horowitz, 1991).

    `start` is a position and a momentum. `move` is the symmetric map that the force went through.
    """
    (position, momentum), (noise_key, test_key) = start, jax.random.split(key)
    jitter, threshold = jax.random.uniform(test_key, (2,), retention.dtype)
    sizes = optax.tree.scale(_SHORTEST ** (jitter**3), sizes)
    noise = optax.tree.scale(jnp.sqrt(1 - retention**2), draw_noise(noise_key, position, "auto"))
    momentum = optax.tree.add_scale(noise, retention, momentum)

    before, force = potential(position)
    midway = optax.tree.add_scale(momentum, -0.5, optax.tree.mul(sizes, force))
    proposal = optax.tree.add(position, move(optax.tree.mul(sizes, midway)))
    after, force = potential(proposal)
    final = optax.tree.add_scale(midway, -0.5, optax.tree.mul(sizes, force))

    heat = optax.tree.norm(final, squared=True) - optax.tree.norm(momentum, squared=True)
    accepted = jnp.log(threshold) < before - after - heat / 2
    return optax.tree.where(accepted, (proposal, final), (position, optax.tree.scale(-1, momentum)))
