"""A Kronecker-factored mass, as in Shampoo and SOAP, from the chains' own gradients.

At equilibrium the covariance of the gradient of U is its mean Hessian.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from simplicity_jax._src.core.checks import Scalar
from simplicity_jax._src.llc.matrices import Stack

_DENSE_UP_TO = 1024  # a longer side of a matrix gets a diagonal factor
# A share of a matrix's mean mass is added to each direction's. Otherwise light directions outrun
# the heavy ones, and a deep network reads high.
_FLOOR = 0.3
_KEPT = 0.3  # share of the statistics that outlasts a refit

Rows = Float[Array, "row matrix left right"]
Basis = Float[Array, "matrix side side"] | None  # None for a diagonal factor
Moment = Float[Array, "matrix side side"] | Float[Array, "matrix side"]


class Mass(NamedTuple):
    """Of one stack. Each pair holds the left factor and the right one."""

    scale: Float[Array, "matrix left right"]  # M^(-1/2), which is diagonal in the bases
    bases: tuple[Basis, Basis]
    moments: tuple[Moment, Moment]  # sums of the gradients' squares, in the bases
    count: Scalar  # of the gradients in those sums


def new_mass(stack: Stack, lightest: Scalar) -> Mass:
    (count, *sides), dtype = stack.shape, lightest.dtype
    bases: Any = tuple(
        jnp.tile(jnp.eye(side, dtype=dtype), (count, 1, 1))
        if 1 < side <= _DENSE_UP_TO and axes is None  # a rotation would gather a sharded side
        else None
        for side, axes in zip(sides, stack.spec[1:], strict=True)
    )
    moments: Any = tuple(
        jnp.zeros((count, side), dtype) if basis is None else 0 * basis
        for side, basis in zip(sides, bases, strict=True)
    )
    return Mass(jnp.full(stack.shape, lightest**-0.5), bases, moments, 0 * lightest)


def rotate(bases: tuple[Basis, Basis], rows: Rows, back: bool = False) -> Rows:
    """From the weights' axes into the bases, or `back`."""
    left, right = bases
    if left is not None:
        rows = jnp.einsum("kia,rkab->rkib" if back else "kai,rkab->rkib", left, rows)
    if right is not None:
        rows = jnp.einsum("rkab,kjb->rkaj" if back else "rkab,kbj->rkaj", rows, right)
    return rows


def learn(mass: Mass, gradients: Rows) -> Mass:
    """The gradients are in the bases, where float32 resolves stiff and soft directions alike."""
    left = "rkab,rkab->ka" if mass.bases[0] is None else "rkab,rkib->kai"
    right = "rkab,rkab->kb" if mass.bases[1] is None else "rkab,rkaj->kbj"
    moments: Any = tuple(
        moment + jnp.einsum(product, gradients, gradients)
        for moment, product in zip(mass.moments, (left, right), strict=True)
    )
    return mass._replace(moments=moments, count=mass.count + len(gradients))


def refit(mass: Mass, whitened: Rows, lightest: Scalar) -> tuple[Mass, Rows]:
    """The mass that the statistics give, and the same offsets whitened by it."""
    sides, count = mass.scale.shape[1:], jnp.maximum(mass.count, 1)
    left, left_turn = _eigen(mass.moments[0], count * sides[1])
    right, right_turn = _eigen(mass.moments[1], count * sides[0])
    shares = right / (right.sum(1, keepdims=True) + 1e-30)
    curvature = left[:, :, None] / count * shares[:, None]
    if min(sides) > 1:
        curvature += _FLOOR * curvature.mean((1, 2), keepdims=True)
    scale, turns = (lightest + curvature) ** -0.5, (left_turn, right_turn)
    moments: Any = tuple(
        _KEPT
        * (values if turn is None else values[:, None] * jnp.eye(turn.shape[1], dtype=turn.dtype))
        for values, turn in zip((left, right), turns, strict=True)
    )
    fitted = Mass(scale, jax.tree.map(jnp.matmul, mass.bases, turns), moments, _KEPT * count)
    return fitted, rotate(turns, whitened * mass.scale) / scale


def _eigen(moment: Moment, samples: Scalar) -> tuple[Float[Array, "matrix side"], Basis]:
    """Shrinks towards the present basis, so that few samples turn it only a little."""
    if moment.ndim == 2:
        return moment, None
    side = moment.shape[-1]
    shrinkage = side / (side + samples)
    shrunk = jnp.where(jnp.eye(side, dtype=bool), moment, moment * (1 - shrinkage))
    # One at a time, since concurrent batched calls deadlock on two cores in jaxlib 0.10.2.
    values, vectors = jax.lax.map(jnp.linalg.eigh, shrunk)
    return jnp.maximum(values, shrinkage * jnp.diagonal(moment, 0, 1, 2).min(1)[:, None]), vectors
