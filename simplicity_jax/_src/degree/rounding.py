"""How much of a path's degree is rounding inside the network, which no dtype of an output shows.

The noise is measured as by Moré and Wild (Estimating computational noise, 2011): at evenly spaced
points close together, high differences cancel the function and leave the rounding.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from simplicity_jax._src.core.checks import Scalar, widen
from simplicity_jax._src.degree.fit import Fit, PathFit

WINDOW = 12  # points on each path, beside its nodes
_ORDER = 6
_GAIN_OF_NOISE = 0.7  # E hypot(z, 1) / E|z| - 1, for a normal z


def draw_window(key: PRNGKeyArray, max_degree: int) -> Float[Array, " point"]:
    """So close that T_K is smooth on them, and away from the ends, where it turns fastest."""
    start, share = jax.random.uniform(key, (2,))
    spacing = (1 + share) / (10 * max(max_degree, 20))  # a fixed one could match a float's grid
    return 0.1 + 0.7 * start + spacing * jnp.arange(WINDOW)


def degree_of_rounding(
    fit: Fit,
    fitted: PathFit,
    outputs: Float[Array, "node output"],
    window: Float[Array, "point output"],
) -> Scalar:
    """Judged by what the degree would gain from as much noise again."""
    fitted, outputs, window = jax.lax.stop_gradient(widen((fitted, outputs, window)))
    noise = jnp.diff(window, _ORDER, axis=0) / math.comb(2 * _ORDER, _ORDER) ** 0.5
    if fit.pca is not None:
        centred, lengths = outputs - outputs.mean(0), (fitted.values**2).sum(0)
        axes = jnp.matmul(centred.T, fitted.values, precision="highest")
        noise = noise @ (axes / jnp.where(lengths > 0, lengths, 1))
    sizes = jnp.abs(fitted.coefficients)
    gains = jnp.asarray(_noise_gains(fit), sizes.dtype)
    gained = jnp.hypot(sizes, gains[:, None] * jnp.sqrt((noise**2).mean(0))) - sizes
    if fit.normalize:
        gained /= jnp.where(sizes.any(0), sizes.sum(0), 1)
    return jnp.sum(gained.mean(1) * jnp.arange(len(sizes), dtype=sizes.dtype)) / _GAIN_OF_NOISE


@functools.lru_cache(64)
def _noise_gains(fit: Fit) -> Float[np.ndarray, " degree"]:
    """Each coefficient's standard deviation, for independent noise of size 1 at the nodes."""
    chebyshev, legendre = np.polynomial.chebyshev, np.polynomial.legendre
    uniform = fit.nodes == "uniform"
    x = np.linspace(-1, 1, fit.num_nodes) if uniform else chebyshev.chebpts1(fit.num_nodes)
    vander = chebyshev.chebvander if fit.basis == "chebyshev" else legendre.legvander
    design = vander(x, fit.max_degree)
    return np.sqrt(np.diag(np.linalg.inv(design.T @ design)))
