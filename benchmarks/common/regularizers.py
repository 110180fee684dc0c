"""The methods that the effective-degree penalty is compared with."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree


def mixup(key: PRNGKeyArray, batch: PyTree, alpha: ArrayLike) -> PyTree:
    """Blend each row with its neighbour, by one Beta(alpha, alpha) share (Zhang et al., 2018)."""
    share = jax.random.beta(key, alpha, alpha)
    return jax.tree.map(lambda x: share * x + (1 - share) * jnp.roll(x, 1, axis=0), batch)


def with_jacobian_norm(
    key: PRNGKeyArray, fn: Callable[[Array], Array], inputs: Float[Array, "batch ..."]
) -> tuple[Float[Array, "batch output"], Float[Array, ""]]:
    """The outputs, and their mean squared Jacobian norm by one random projection.

    This is the estimator of Hoffman, Roberts and Yaida (2019).
    """
    outputs, pull_back = jax.vjp(fn, inputs)
    (projected,) = pull_back(jax.random.rademacher(key, outputs.shape, outputs.dtype))
    return outputs, jnp.sum(projected**2) / len(inputs)


def sharpness_aware(
    optimizer: optax.GradientTransformation, radius: ArrayLike, adaptive: bool
) -> optax.GradientTransformation:
    """SAM (Foret et al., 2021), or ASAM (Kwon et al., 2021), whose ball scales with |w| + 0.01."""
    ascent = optax.chain(optax.contrib.normalize(), optax.scale(-jnp.asarray(radius)))
    if adaptive:
        by_size = optax.stateless_with_tree_map(lambda g, w: g * (jnp.abs(w) + 0.01))
        ascent = optax.chain(by_size, ascent, by_size)
    return optax.contrib.sam(optimizer, ascent, opaque_mode=True)
