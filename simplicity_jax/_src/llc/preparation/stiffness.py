"""The stiffest directions at w*, for the default sampler's mass.

Directions are found one at a time, by three steps of power iteration outside the span of those
before. Unlike Lanczos's, such a basis never mixes scales, so float32 resolves curvatures that
differ by 1e10. Differences of gradients stand in for the Hessian, and need no new program.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, Int

from simplicity_jax._src.core.checks import Scalar
from simplicity_jax._src.core.control import Switch, like
from simplicity_jax._src.llc.preparation.survey import AT_ANCHOR, Survey
from simplicity_jax._src.llc.stages import Ask, Stage, State, Tape, Turn, repeat
from simplicity_jax._src.llc.target import Target
from simplicity_jax._src.objective.model import Weights
from simplicity_jax._src.samplers.noise import draw_noise
from simplicity_jax._src.samplers.stiffness import Stiffness

_MOST_DIRECTIONS = 64
_MOST_ENTRIES = 2**22  # of all the directions together; every step reads them four times
_STEPS_PER_DIRECTION = 8
_WORTH_A_MASS = 30  # the top curvature over the rest


class Search(NamedTuple):
    found: Stiffness
    gradient: Weights  # at w*, on the one batch that the search takes
    vector: Weights  # of unit length
    before: Weights  # the vector of the last step, and the size of its response
    size: Scalar
    reach: Scalar  # of the finite difference
    # At least this many directions shared the curvature that was left, at the last two found.
    sharing: Float[Array, " 2"]
    step: Int[ArrayLike, ""]


def is_worthwhile(found: Stiffness, localization: Scalar) -> Stiffness:
    rest = found.rest + jnp.where(localization > 0, localization, 1)
    return found.replace(used=Switch(found.curvatures.max() > _WORTH_A_MASS * rest))


def _rounding(target: Target) -> Scalar:
    return 30 * target.problem.resolution * jnp.sqrt(target.inner(target.origin, target.origin))


def _outside(found: Stiffness, vector: Weights) -> Weights:
    vector = found.add(vector, -found.along(vector))
    return found.add(vector, -found.along(vector))  # again, for what rounding left


def _new_vector(turn: Turn, target: Target, found: Stiffness, step: ArrayLike) -> Weights:
    key, dimension = jax.random.fold_in(turn.key, step), target.problem.model.dimension
    noise = draw_noise(key, target.origin, "auto", dimension)
    vector = _outside(found, target.masked(noise))
    return optax.tree.scale(1 / optax.tree.norm(vector), vector)


def _begin(turn: Turn, target: Target, survey: Survey) -> State:
    zero, step, rank = 0 * target.nbeta, np.int32(0), _capacity(optax.tree.size(target.origin))
    directions = jax.tree.map(lambda w: jnp.zeros((rank, *w.shape), w.dtype), target.origin)
    found = Stiffness(directions, jnp.zeros(rank, zero.dtype), zero, Switch(False))
    vector, reach = (
        _new_vector(turn, target, found, step),
        jnp.maximum(30 * _rounding(target), 1e-4),
    )
    gradient, sharing = turn.answers[0].gradient, jnp.zeros(2, zero.dtype)
    search = Search(found, gradient, vector, vector, zero, reach, sharing, step)
    return {"search": search, "survey": {"gates": {"direction": True}}}


def _probed(turn: Turn, target: Target, search: Search) -> Weights:
    return optax.tree.add_scale(target.origin, search.reach, search.vector)


def _iterate(turn: Turn, target: Target, search: Search) -> State:
    found, vector, (index, phase) = search.found, search.vector, jnp.divmod(search.step, 3)
    change = optax.tree.sub(turn.answers[0].gradient, search.gradient)
    response = _outside(found, optax.tree.scale(target.nbeta / search.reach, change))
    size, along = optax.tree.norm(response), target.inner(vector, response)
    usable = jnp.isfinite(size) & (size > 0)
    # The posterior's width in the next direction: there rounding matters least.
    stiffness = size / jnp.maximum(abs(along) / size, target.dimension**-0.5)
    softest = jnp.where(target.localization > 0, target.localization, 1)
    width = jnp.where(usable, 0.5 * (stiffness + softest) ** -0.5, search.reach)
    reach = jnp.where(phase == 1, jnp.minimum(width, search.reach) / 4, width)
    following = optax.tree.where(usable, optax.tree.scale(1 / size, response), vector)
    sharing = jnp.stack([search.sharing[1], (target.dimension - index) * (along / size) ** 2])
    sharing = jnp.where(phase == 0, sharing, search.sharing)

    # A Hessian is symmetric, and the same at a quarter of the reach. What a singular loss or
    # rounding gives is neither.
    is_linear = abs(target.inner(search.before, response) / search.size - 1) < 0.5
    curvature, is_last = jnp.where(is_linear & (along > 0), along, 0), phase == 2
    directions = jax.tree.map(
        lambda rows, v: rows.at[index].set(is_last * v), found.directions, following
    )
    found = found.replace(
        directions=directions, curvatures=found.curvatures.at[index].set(is_last * curvature)
    )
    following = optax.tree.where(is_last, _new_vector(turn, target, found, search.step), following)
    after = found, search.gradient, following, vector, size, jnp.maximum(reach, _rounding(target))
    # Where far more directions share the rest than can be held, holding more lowers nothing.
    is_crowded = sharing[0] > 2 * _MOST_DIRECTIONS  # so the last two were both among those
    is_over = is_last & ((index + 1.5 > target.dimension) | is_crowded)
    search = like(search, Search(*after, sharing, search.step + 1))
    return {"search": search, "survey": {"gates": {"direction": ~is_over}}}


def _end(turn: Turn, target: Target, search: Search) -> State:
    curvatures, count = search.found.curvatures, jnp.floor_divide(search.step, 3)
    ranks = np.arange(len(curvatures))
    least = curvatures.min(where=ranks < count, initial=np.inf)
    last = curvatures.max(where=ranks >= count - 2, initial=0)
    found = search.found.replace(rest=jnp.where(count + 0.5 > target.dimension, least, last))
    held = jnp.append(curvatures, least) / (jnp.append(curvatures, least) + target.localization)
    at_least = jnp.nansum(held.at[-1].multiply(search.sharing.min() - 1)) / 2
    return {
        "target": {"stiffness": is_worthwhile(found, target.localization)},
        "survey": {"least_estimate": at_least},
    }


def _capacity(size: int) -> int:
    return min(size, _MOST_DIRECTIONS, _MOST_ENTRIES // size)


_READS = "target", "search"
_BEGIN, _END = Stage(_begin, (AT_ANCHOR,)), Stage(_end, reads=_READS)
_ITERATE = Stage(_iterate, (Ask(_probed),), _READS, owns="search")


def find_stiffness(size: int, num_steps: int, gate: str) -> Tape:
    """For a chain that holds `size` numbers."""
    count = min(_capacity(size), num_steps // _STEPS_PER_DIRECTION)
    if count < min(size, 3):  # the last two directions only tell what is left
        return []
    steps = repeat(_ITERATE, 1, "direction")
    steps = steps._replace(rows=steps.rows.repeat(3 * count, 0))
    return [repeat(_BEGIN, 1, gate), steps, repeat(_END, 1, gate)]
