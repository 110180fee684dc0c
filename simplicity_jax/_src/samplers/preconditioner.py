"""A diagonal mass matrix, learned from gradients that the chain takes anyway.

At equilibrium the mean square of a weight's gradient equals its mean curvature. A large matrix
keeps that as a row factor and a column factor, as Adafactor does (Shazeer and Stern, 2018), which
costs no copy of the weights. The masses are the same whether or not small arrays are joined.
"""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from simplicity_jax._src.core.checks import Scalar
from simplicity_jax._src.objective.model import Weights
from simplicity_jax._src.objective.packing import array_means

_DECAY = 0.9
_MOST_UNFACTORED = 2**14  # weights in an array
# A flat weight can turn stiff, as when a dead unit wakes, so it keeps a share of its array's mass.
_SHARED_MASS = 0.1
# Between arrays. One that races ahead makes the others stiffer, and so lighter still by comparison,
# until their steps drown in float32 rounding.
_MAX_MASS_RATIO = 30

Factors = dict[str, tuple[Float[Array, "..."], ...]]  # one like the array, or two that broadcast


def constant_factors(position: Weights, value: Scalar | float) -> Factors:
    return {
        name: tuple(jnp.full(part.shape, value, w.dtype) for part in _marginals(w))
        for name, w in position.items()
    }


def update_moments(moments: Factors, gradient: Weights, floor: Scalar) -> Factors:
    def update(old: Array, new: Array) -> Array:
        # The cap lets mass grow no faster than the curvature probe can follow.
        return jnp.maximum(_DECAY * old + (1 - _DECAY) * jnp.minimum(new, 10 * old), floor)

    return jax.tree.map(update, moments, {name: _marginals(g**2) for name, g in gradient.items()})


def inverse_root_mass(moments: Factors, parts: Mapping[str, Sequence[int]]) -> Factors:
    """M^(-1/2), scaled so that the heaviest of the model's arrays has a mean mass of 1."""
    means = {name: array_means(factors[0], parts.get(name)) for name, factors in moments.items()}
    heaviest = jnp.max(jnp.stack([mean.max() for mean in means.values()]))
    scales = {}
    for name, factors in moments.items():
        relative = [factors[0] / means[name], *(f / f.mean() for f in factors[1:])]
        first, *rest = (((1 - _SHARED_MASS) * r + _SHARED_MASS) ** -0.5 for r in relative)
        lightness = jnp.minimum(heaviest / means[name], _MAX_MASS_RATIO)
        scales[name] = (jnp.sqrt(lightness) * first, *rest)
    return scales


def expand(factors: Factors) -> Weights:
    return {name: f[0] if len(f) == 1 else f[0] * f[1] for name, f in factors.items()}


def _marginals(x: Array) -> tuple[Array, ...]:
    if x.ndim < 2 or x.size <= _MOST_UNFACTORED:
        return (x,)
    return x.mean(-1, keepdims=True), x.mean(tuple(range(x.ndim - 1)), keepdims=True)
