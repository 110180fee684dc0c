"""The size of each array, which a relative localization is measured in.

That is its root mean square, unless the array is so near zero that it has no size of its own. Then
it is the size from which it matters to the loss. Both rescale as the array does.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, Int

from simplicity_jax._src.core.checks import Scalar
from simplicity_jax._src.llc.preparation.survey import (
    AT_ANCHOR,
    Survey,
    next_array,
    own_sizes,
    signs,
)
from simplicity_jax._src.llc.stages import Ask, Stage, State, Tape, Turn, repeat
from simplicity_jax._src.llc.target import Target
from simplicity_jax._src.objective.model import Weights

MATTERS_FROM = 1e-3  # the share of |L(0) - L(w*)| by which noise of that size raises the loss
_TRIES, _GROWTH = 4, 100  # from 1e-4 of a typical weight to 100 of them


class Sizing(NamedTuple):
    gradient: Weights  # at w*, on the one batch that all the tries take
    sizes: Float[Array, " array"]
    growth: Scalar  # of the next try over the first
    tries: Int[ArrayLike, ""]


def _begin(turn: Turn, target: Target, survey: Survey) -> State:
    sizing = Sizing(
        turn.answers[0].gradient, own_sizes(target)[0], 1 + 0 * target.nbeta, np.int32(1)
    )
    cursor, goes_on = next_array(survey.moved)
    return {"sizing": sizing, "survey": {"cursor": cursor, "gates": {"size": goes_on}}}


def _tried_size(target: Target, survey: Survey, sizing: Sizing) -> Float[Array, " array"]:
    own, overall = own_sizes(target)
    is_this = np.arange(len(own)) == survey.cursor
    return is_this * sizing.growth * jnp.maximum(own, 1e-4 * overall)


def _tried(turn: Turn, target: Target, survey: Survey, sizing: Sizing) -> Weights:
    return optax.tree.add(target.origin, signs(turn, target, _tried_size(target, survey, sizing)))


def _resize(turn: Turn, target: Target, survey: Survey, sizing: Sizing) -> State:
    tried = _tried_size(target, survey, sizing)
    offset = signs(turn, target, tried)
    rise = abs(target.inner(offset, optax.tree.sub(turn.answers[0].gradient, sizing.gradient))) / 2
    moving = target.problem.means(jax.tree.map(lambda x: abs(jnp.sign(x)), offset))
    wanted = survey.wishes["matters from"] * abs(survey.fall.value) * moving[survey.cursor]
    factor = jnp.sqrt(wanted / rise)
    is_found = factor < 3
    # An array that never matters keeps its own size.
    is_over = is_found | jnp.isnan(factor) | (sizing.tries == _TRIES)
    sizing = sizing._replace(
        sizes=jnp.maximum(sizing.sizes, jnp.where(is_found, factor * tried, 0)),
        growth=jnp.where(is_over, 1, sizing.growth * jnp.minimum(factor, _GROWTH)),
        tries=jnp.where(is_over, 1, sizing.tries + 1),
    )
    cursor, goes_on = next_array(survey.moved, survey.cursor - 1 + is_over)
    return {"sizing": sizing, "survey": {"cursor": cursor, "gates": {"size": goes_on}}}


def _rescale(turn: Turn, target: Target, survey: Survey, sizing: Sizing) -> State:
    """An array with no size then never moves."""
    units = target.problem.spread(sizing.sizes)
    origin = jax.tree.map(lambda w, unit: jnp.where(unit == 0, 1, w / unit), target.origin, units)
    slope = target.slope and optax.tree.mul(target.slope, units)
    rescaled = {
        "units": units,
        "origin": origin,
        "anchor": origin,
        "slope": slope,
        "relative": True,
    }
    return {"target": rescaled, "survey": {"moved": survey.moved & (sizing.sizes > 0)}}


_READS = "target", "survey", "sizing"
_BEGIN = Stage(_begin, (AT_ANCHOR,))
_RESIZE = Stage(_resize, (Ask(_tried),), _READS, owns="sizing")
_RESCALE = Stage(_rescale, reads=_READS)


def to_own_units(num_arrays: int) -> Tape:
    tries = repeat(_RESIZE, 1, "size")
    tries = tries._replace(rows=tries.rows.repeat(_TRIES * num_arrays, 0))
    return [repeat(_BEGIN, 1, "relative"), tries, repeat(_RESCALE, 1, "relative")]
