"""Principal components of one path's outputs, with a derivative that is always finite."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

_matmul = functools.partial(jnp.matmul, precision="highest")
_ROUNDING_MARGIN = 16  # components within this many rounding errors of zero are zero
_TIE = 1e-4  # relative gap between two variances below which their directions are arbitrary


def principal_scores(
    centred: Float[Array, "node output"], count: int, magnitudes: Float[Array, " output"]
) -> Float[Array, "node count"]:
    """Project on the top `count` directions. `magnitudes` are the norms before centring."""
    scores = _scores(centred, count)
    # Normalised, a component made of rounding errors would count as one of very high degree.
    # It has those of the outputs that it draws on, so a huge constant output adds none.
    fixed, values, magnitudes = jax.lax.stop_gradient((scores, centred, magnitudes))
    sizes = jnp.linalg.norm(fixed, axis=0)
    safe = jnp.where(sizes > 0, sizes, 1)
    directions = jnp.clip(_matmul(values.T, fixed / safe) / safe, -1, 1)
    magnitudes = jnp.where(values.any(0), magnitudes, 0)[:, None]
    rounded = jnp.linalg.norm(directions * magnitudes, axis=0) + jnp.linalg.norm(values)
    return jnp.where(sizes <= _ROUNDING_MARGIN * jnp.finfo(scores.dtype).eps * rounded, 0, scores)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _scores(centred: Float[Array, "node output"], count: int) -> Float[Array, "node count"]:
    left, singular, _ = jnp.linalg.svd(centred, full_matrices=False)
    return left[:, :count] * singular[:count]


@_scores.defjvp
def _scores_jvp(
    count: int, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Float[Array, "node count"], Float[Array, "node count"]]:
    """First-order perturbation of Y v_i. Unlike the SVD's own rule, it skips tied directions."""
    left, singular, right = jnp.linalg.svd(primals[0], full_matrices=False)
    moved = _matmul(tangents[0], right.T)
    coupling = _matmul(left.T, moved)

    relative = singular / jnp.where(singular[0] > 0, singular[0], 1)
    other, own = relative[:, None], relative[None, :count]
    gap = own**2 - other**2
    distinct = jnp.abs(gap) > _TIE * jnp.maximum(own, other) ** 2 + jnp.finfo(gap.dtype).eps ** 2
    gain = jnp.where(distinct, other / jnp.where(distinct, gap, 1), 0)
    rotation = gain * (other * coupling[:, :count] + own * coupling[:count].T)
    return left[:, :count] * singular[:count], moved[:, :count] + _matmul(left, rotation)
