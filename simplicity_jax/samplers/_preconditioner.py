"""A diagonal mass matrix, stored per array as a row factor and a column factor.

At equilibrium the mean square of a weight's gradient equals its mean curvature, so gradients
that the chain takes anyway reveal the mass. The factoring is Adafactor's (Shazeer and Stern,
2018): it averages out noise, and costs no copy of the weights.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from simplicity_jax._model import Weights
from simplicity_jax.samplers._base import Scalar

_DECAY = 0.9
# A flat weight can turn stiff, as when a dead unit wakes, so it keeps a share of its array's mass.
_SHARED_MASS = 0.1


class Moments(NamedTuple):
    rows: Float[Array, "... 1"]
    columns: Float[Array, "... columns"]


def initial_moments(position: Weights, floor: Scalar) -> dict[str, Moments]:
    return {
        name: Moments(*(jnp.full_like(part, floor) for part in _marginals(w)))
        for name, w in position.items()
    }


def update_moments(
    moments: dict[str, Moments], gradient: Weights, floor: Scalar
) -> dict[str, Moments]:
    def update(old: Array, new: Array) -> Array:
        # The cap lets mass grow no faster than the curvature probe can follow.
        return jnp.maximum(_DECAY * old + (1 - _DECAY) * jnp.minimum(new, 10 * old), floor)

    return {
        name: Moments(*map(update, moments[name], _marginals(g**2))) for name, g in gradient.items()
    }


def inverse_root_mass(moments: dict[str, Moments]) -> Weights:
    """M^(-1/2), scaled so that the heaviest array has a mean mass of 1."""
    heaviest = jnp.max(jnp.stack([m.columns.mean() for m in moments.values()]))

    def factor(part: Array) -> Array:
        return ((1 - _SHARED_MASS) * part / part.mean() + _SHARED_MASS) ** -0.5

    return {
        name: jnp.sqrt(heaviest / m.columns.mean()) * factor(m.rows) * factor(m.columns)
        for name, m in moments.items()
    }


def _marginals(x: Array) -> tuple[Array, Array]:
    leading = tuple(range(x.ndim - 1))
    return x.mean(-1 if x.ndim else (), keepdims=True), x.mean(leading, keepdims=True)
