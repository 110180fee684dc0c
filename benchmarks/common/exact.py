"""Problems whose LLC at finite nbeta is known, by a closed form or by quadrature."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


class Exact(NamedTuple):
    loss_fn: Callable[..., Any]
    params: np.ndarray
    data: Any
    nbeta: float
    llc: float  # at localization 1
    curvature: float  # the top one that a chain meets, roughly


def squared_error(w: Float[Array, " d"], batch: tuple[Array, Array]) -> Float[Array, " batch"]:
    return (batch[0] @ w - batch[1]) ** 2 / 2


def regression(condition: float, noise: float, size: int = 30, n: int = 4000) -> Exact:
    """Least squares at its optimum, with a Hessian that is not diagonal."""
    rng = np.random.default_rng(0)
    rotation = np.linalg.qr(rng.standard_normal((size, size)))[0]
    x = rng.standard_normal((n, size)) * np.geomspace(1, condition**-0.5, size) @ rotation
    y = x @ rng.standard_normal(size) + noise * rng.standard_normal(n)
    nbeta = n / np.log(n)
    stiffness = nbeta * np.linalg.eigvalsh(x.T @ x / n)
    llc = np.sum(stiffness / (2 * (stiffness + 1)))
    return Exact(squared_error, np.linalg.lstsq(x, y)[0], (x, y), nbeta, llc, stiffness[-1] + 1)


def two_weights(w: Any, coefficients: Any) -> Any:
    product, target, powers = coefficients.T
    return product * (w[0] * w[1] - target) ** 2 + powers * (w[0] ** 2 + w[1] ** 4)


def singular(product: float, target: float, powers: float, nbeta: float = 100.0) -> Exact:
    """`two_weights` at a = b = sqrt(target)."""
    data, origin = np.array([[product, target, powers]]), np.full(2, target**0.5)
    llc = quadrature(lambda w: two_weights(w, data[0]), origin, nbeta)
    return Exact(
        two_weights, origin, jnp.asarray(data), nbeta, llc, 2 * nbeta * (powers + 6 * product)
    )


def quadrature(
    loss: Callable[[np.ndarray], np.ndarray],
    origin: np.ndarray,
    nbeta: float,
    localization: float = 1.0,
    reach: float = 5.0,
) -> float:
    """The LLC of up to three weights, on a grid. `loss` takes the weights along its first axis."""
    axis = np.linspace(-reach, reach, {1: 20_001, 2: 2001, 3: 201}[len(origin)])
    offsets = np.stack(np.meshgrid(*[axis] * len(origin), indexing="ij")).reshape(len(origin), -1)
    excess = nbeta * (loss(origin[:, None] + offsets) - loss(origin))
    energy = excess + localization / 2 * (offsets**2).sum(0)
    return float(np.average(excess, weights=np.exp(energy.min() - energy)))
