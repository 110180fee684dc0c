"""A Kronecker-factored mass, as in Shampoo and SOAP, from the chains' own gradients.

At equilibrium the covariance of the gradient of U is its mean Hessian.
"""

import functools
import itertools
import math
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
_KEPT = 0.05  # share of the statistics that outlasts a refit

Rows = Float[Array, "row matrix left right"]
Basis = Float[Array, "matrix side side"] | None  # None for a diagonal factor
Moment = Float[Array, "matrix side side"] | Float[Array, "matrix side"]


class Mass(NamedTuple):
    """Of one stack. Each pair holds the left factor and the right one."""

    scale: Float[Array, "matrix left right"]  # M^(-1/2), which is diagonal in the bases
    bases: tuple[Basis, Basis]
    moments: tuple[Moment, Moment]  # sums of the gradients' squares, in the bases
    seen: Scalar  # how many gradients are in those sums


def new_mass(stack: Stack, lightest: Scalar) -> Mass:
    (count, *sides), dtype = stack.shape, lightest.dtype
    bases: Any = tuple(
        jnp.tile(jnp.eye(side, dtype=dtype), (count, 1, 1)) if is_dense else None
        for side, is_dense in zip(sides, _dense_sides(stack), strict=True)
    )
    moments: Any = tuple(
        jnp.zeros((count, side), dtype) if basis is None else 0 * basis
        for side, basis in zip(sides, bases, strict=True)
    )
    return Mass(jnp.full(stack.shape, lightest**-0.5), bases, moments, 0 * lightest)


def products(stack: Stack) -> int:
    """Of one rotation."""
    return math.prod(stack.shape) * sum(itertools.compress(stack.shape[1:], _dense_sides(stack)))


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
    return mass._replace(moments=moments, seen=mass.seen + len(gradients))


def refit(
    masses: list[Mass], whitened: list[Rows], lightest: Scalar
) -> tuple[list[Mass], list[Rows]]:
    """The masses that the statistics give, and the same offsets whitened by them."""
    fits = [_fit(mass, rows, lightest) for mass, rows in zip(masses, whitened, strict=True)]
    # In a curved valley a matrix spreads much further than its curvature says, and so would be the
    # slowest. As in nutpie, its mass is then the geometric mean of what the two say.
    spreads = [spread(offsets / mass.scale).clip(1) for mass, offsets in fits]
    sizes = [mass.scale.size for mass, _ in fits]
    typical = sum(x.mean() * (size / sum(sizes)) for x, size in zip(spreads, sizes, strict=True))
    masses = [
        mass._replace(
            scale=(typical * (lightest + (mass.scale**-2 - lightest).clip(0) / own[:, None, None]))
            ** -0.5
        )
        for (mass, _), own in zip(fits, spreads, strict=True)
    ]
    return masses, [offsets / mass.scale for mass, (_, offsets) in zip(masses, fits, strict=True)]


def spread(whitened: Rows) -> Float[Array, " matrix"]:
    """The root mean square of the hot rows' offsets from the cold one. It is 1 for a Gaussian."""
    return jnp.sqrt(((whitened[1:] - whitened[0]) ** 2).mean((0, 2, 3)))


def _fit(mass: Mass, whitened: Rows, lightest: Scalar) -> tuple[Mass, Rows]:
    """With the offsets in its bases."""
    sides, count = mass.scale.shape[1:], jnp.maximum(mass.seen, 1)
    left, left_turn = _eigen(mass.moments[0], count * sides[1])
    right, right_turn = _eigen(mass.moments[1], count * sides[0])
    shares = right / (right.sum(1, keepdims=True) + 1e-30)
    curvature = left[:, :, None] / count * shares[:, None]
    if min(sides) > 1:
        curvature += _FLOOR * curvature.mean((1, 2), keepdims=True)
    turns = left_turn, right_turn
    moments: Any = tuple(
        _KEPT * (values if turn is None else jax.vmap(jnp.diag)(values))
        for values, turn in zip((left, right), turns, strict=True)
    )
    bases = jax.tree.map(jnp.matmul, mass.bases, turns)
    fitted = Mass((lightest + curvature) ** -0.5, bases, moments, _KEPT * count)
    return fitted, rotate(turns, whitened * mass.scale)


def _dense_sides(stack: Stack) -> list[bool]:
    """A rotation would gather a side that is sharded."""
    sides = zip(stack.shape[1:], stack.spec[1:], strict=True)
    return [1 < side <= _DENSE_UP_TO and axes is None for side, axes in sides]


def _eigen(moment: Moment, samples: Scalar) -> tuple[Float[Array, "matrix side"], Basis]:
    """Shrinks towards the present basis, so that few samples turn it only a little."""
    if moment.ndim == 2:
        return moment, None
    # Directions without a gradient, such as those that a mask freezes, need no samples.
    diagonal = jnp.diagonal(moment, 0, 1, 2)
    is_felt = diagonal > jnp.finfo(moment.dtype).eps ** 2 * diagonal.max(1, keepdims=True)
    shrinkage = is_felt.sum(1, keepdims=True) / (is_felt.sum(1, keepdims=True) + samples)
    shrunk = jnp.where(
        jnp.eye(moment.shape[1], dtype=bool), moment, moment * (1 - shrinkage[..., None])
    )
    # One at a time, since concurrent batched calls deadlock on two cores in jaxlib 0.10.2.
    values, vectors = jax.lax.map(
        functools.partial(jnp.linalg.eigh, symmetrize_input=False), shrunk
    )
    return jnp.maximum(values, shrinkage * diagonal.min(1, keepdims=True)), vectors
