"""The stiffest directions at w*, for the default sampler's mass and as a check on every sampler.

Directions are found one at a time, by three steps of power iteration outside the span of those
before. Unlike Lanczos's, such a basis never mixes scales, so float32 resolves curvatures that
differ by 1e10. Differences of gradients stand in for the Hessian, and need no new program.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from simplicity_jax._src.core.checks import Scalar
from simplicity_jax._src.core.control import for_each, is_traced
from simplicity_jax._src.core.devices import vary_like
from simplicity_jax._src.llc.chains.evaluations import evaluate, for_each_chain
from simplicity_jax._src.llc.chains.layout import Layout
from simplicity_jax._src.llc.target import Reference
from simplicity_jax._src.objective.data import Batch
from simplicity_jax._src.objective.model import Weights
from simplicity_jax._src.objective.objective import Objective
from simplicity_jax._src.samplers.stiffness import Stiffness

Vector = Float[Array | np.ndarray, " weight"]

_MOST_DIRECTIONS = 64
_MOST_ENTRIES = 2**24  # of all the directions together
_FEWEST_DIRECTIONS = 4
_STEPS_PER_DIRECTION = 64  # keeps the search to a twentieth of one chain
_ALWAYS_AFFORDABLE = 512  # weights
_WORTH_A_MASS = 30  # the top curvature over the rest
_SHRINKS = np.array([False, True, False])  # whether the next step of the iteration reaches less far


class _Probe(NamedTuple):
    """Of the response y to a unit vector v."""

    size: Scalar  # |y|
    along: Scalar  # v . y
    across: Scalar  # the vector before v, times y


def count_directions(objective: Objective, num_steps: int) -> int:
    size = optax.tree.size(objective.origin)
    if size <= _ALWAYS_AFFORDABLE:
        return _most_directions(size)
    count = min(_most_directions(size), num_steps // _STEPS_PER_DIRECTION)
    return count if count >= _FEWEST_DIRECTIONS else 0


def add_curvature(
    reference: Reference,
    count: int,
    for_mass: bool,
    layout: Layout,
    objective: Objective,
    probed: tuple[Batch, Weights],
    nbeta: Scalar,
    localization: Scalar,
) -> Reference:
    """`probed` is a batch, and a round of its gradients at w*.

    The algebra of a direct call is in NumPy, which has nothing to compile.
    """
    traced, (batch, slopes) = is_traced(objective, nbeta), probed
    xp, read = (jnp, lambda x: x) if traced else (np, jax.device_get)
    batches, call = for_each_chain(layout, batch), layout.placement.call
    origin, mask, nbeta, gamma = read((*call(_flat_origin, layout, objective), nbeta, localization))

    def first_row(gradients: Weights) -> Vector:
        row = (
            jax.tree.map(lambda g: g[0], gradients)
            if traced
            else layout.placement.read_first(gradients)
        )
        return xp.concatenate([g.ravel() for g in jax.tree.leaves(row)]).astype(origin.dtype)

    def force(offset: Vector) -> Vector:
        positions = call(_positions, layout, objective.origin, offset)
        return nbeta * (first_row(evaluate(layout, objective, positions, batches)[1]) - at_origin)

    at_origin = first_row(slopes)
    with np.errstate(all="ignore"):
        rounding = 30 * objective.resolution * xp.linalg.norm(origin * mask)
        softest = xp.where(gamma > 0, gamma, 1).astype(origin.dtype)
        basis, curvatures, bulk = _search(force, mask, count, rounding, softest, traced)
        whole = count >= mask.sum()
        least = xp.where(whole, _least(curvatures, mask.sum()), curvatures[-2:].max())
        rest = softest + least
        bound = xp.where(whole, _llc(curvatures, gamma).sum(), _bound(curvatures, bulk, gamma))
    spent = read(reference.evaluations) + 3 * count
    reference = reference.replace(quadratic_bound=bound, evaluations=spent)
    used = curvatures.max() > _WORTH_A_MASS * rest
    # A loop holds the model, so it carries a mass that another gamma or run length might use.
    typical = bulk[0, -1] * bulk[1, -1] / xp.maximum(mask.sum() - count + 1, 1)
    uneven = curvatures.max() > _WORTH_A_MASS * xp.minimum(least, typical)
    if not for_mass or not (
        traced or used or (uneven and not layout.stepwise and not layout.fixed_count)
    ):
        return reference
    # One shape for runs of every length, which then share their programs.
    spare = _most_directions(len(origin)) - count
    directions = _split(xp.pad(basis, ((0, spare), (0, 0))).T, objective.origin)
    curvatures = xp.pad(curvatures * used, (0, spare))
    found = Stiffness(directions, curvatures, rest, None if layout.fixed_count else used)
    return reference.replace(stiffness=found)


def _search(
    force: Callable[[Vector], Vector],
    mask: Vector,
    count: int,
    rounding: Scalar,
    softest: Scalar,
    traced: bool,
) -> tuple[Float[Array, "count weight"], Float[Array, " count"], Float[Array, "2 count"]]:
    """The directions and their curvatures; and before each, how many are left and how stiff."""
    xp, dimension = mask.__array_namespace__(), mask.sum()
    dot = functools.partial(jnp.matmul, precision="highest") if traced else np.matmul
    zero = 0 * softest

    def find(carry: Any, index: Any) -> Any:
        basis, table, reach = carry
        known = basis if traced else basis[:index]

        def outside(vector: Vector) -> Vector:
            vector = vector - dot(dot(known, vector), known)
            return vector - dot(dot(known, vector), known)  # again, for what rounding left

        def iterate(carry: Any, shrink: Any) -> Any:
            vector, before, reach, probes = carry
            response = outside(force(reach * vector) / reach)
            seen = _Probe(xp.linalg.norm(response), dot(vector, response), dot(before, response))
            usable = xp.isfinite(seen.size) & (seen.size > 0)
            # The posterior's width in the next direction: there rounding matters least.
            stiffness = seen.size / xp.maximum(abs(seen.along) / seen.size, dimension**-0.5)
            width = xp.where(usable, 0.5 * (stiffness + softest) ** -0.5, reach)
            reach = xp.maximum(xp.where(shrink, xp.minimum(width, reach) / 4, width), rounding)
            following = xp.where(usable, response / seen.size, vector)
            return following, vector, reach, (*probes[1:], seen)

        start = outside(mask * _scattered(index, mask))
        start = xp.where(index < dimension, start / xp.linalg.norm(start), 0)
        state = vary_like((start, start, reach, (_Probe(zero, zero, zero),) * 3), mask)
        vector, _, reach, (first, second, third) = for_each(iterate, state, _SHRINKS, traced)
        # A Hessian is symmetric, and the same at a quarter of the reach. What a singular loss or
        # rounding gives is neither.
        linear = abs(third.across / second.size - 1) < 0.5
        # By Cauchy and Schwarz, at least this many directions share the start's curvature.
        many = (dimension - index).astype(mask.dtype) * (first.along / first.size) ** 2
        found = xp.stack([third.along, many, first.size**2 / first.along])
        found = xp.where(linear & xp.isfinite(found) & (found > 0), found, 0)
        return _set_row(basis, index, vector), _set_row(table, index, found), reach

    blank = xp.zeros((count, len(mask)), mask.dtype), xp.zeros((count, 3), mask.dtype)
    start = vary_like((*blank, xp.maximum(30 * rounding, 1e-4)), mask)
    basis, table, _ = for_each(find, start, np.arange(count, dtype=np.int32), traced)
    return basis, table[:, 0], table.T[1:]


def _set_row(matrix: Any, index: Any, row: Vector) -> Any:
    if isinstance(matrix, jax.Array):
        return matrix.at[index].set(row)
    matrix[index] = row
    return matrix


def _llc(curvatures: Array, gamma: Scalar) -> Array:
    xp = curvatures.__array_namespace__()
    return xp.where(curvatures > 0, curvatures / (2 * (curvatures + gamma)), 0)


def _bound(curvatures: Array, bulk: Array, gamma: Scalar) -> Scalar:
    """The directions found, and the bulk of the others. Each start gives a noisy bound."""
    own = _llc(curvatures, gamma)
    return (own.cumsum() - own + bulk[0] * _llc(bulk[1], gamma))[-3:].min().clip(own.sum())


def _least(curvatures: Array, dimension: Scalar) -> Scalar:
    xp = curvatures.__array_namespace__()
    return curvatures.min(where=xp.arange(len(curvatures)) < dimension, initial=np.inf)


def _scattered(index: Any, like: Vector) -> Vector:
    """A vector in no special direction, the same in NumPy and in JAX."""
    xp = like.__array_namespace__()
    bits = xp.arange(len(like), dtype=np.uint32) + index.astype(np.uint32) * np.uint32(len(like))
    for _ in range(3):
        bits = (bits ^ (bits >> 15)) * np.uint32(2654435761) + 1
    return (bits >> 8).astype(like.dtype) / 2**24 - 0.5


def _most_directions(size: int) -> int:
    return min(size, _MOST_DIRECTIONS, _MOST_ENTRIES // size)


def _split(flat: Any, like: Weights) -> Weights:
    names, xp = sorted(like), flat.__array_namespace__()
    parts = xp.split(flat, np.cumsum([like[name].size for name in names])[:-1])
    return {
        name: part.reshape(like[name].shape + flat.shape[1:]).astype(like[name].dtype)
        for name, part in zip(names, parts, strict=True)
    }


@functools.partial(jax.jit, static_argnums=0)
def _flat_origin(layout: Layout, objective: Objective) -> tuple[Vector, Vector]:
    mask = objective.model.masked(jax.tree.map(jnp.ones_like, objective.origin))
    return layout.placement.gather((ravel_pytree(objective.origin)[0], ravel_pytree(mask)[0]))


@functools.partial(jax.jit, static_argnums=0)
def _positions(layout: Layout, origin: Weights, offset: Vector) -> Weights:
    def copies(w: Array, change: Array) -> Array:
        return jnp.broadcast_to(w + change, (layout.round_size, *w.shape))

    return layout.constrain(jax.tree.map(copies, origin, _split(offset, origin)))
