"""What the trace would read if only the localization held the chains."""

import jax.numpy as jnp
import optax

from simplicity_jax._src.llc.preparation.survey import AT_ANCHOR, Survey
from simplicity_jax._src.llc.stages import Ask, Stage, State, Turn
from simplicity_jax._src.llc.target import Target
from simplicity_jax._src.objective.model import Weights
from simplicity_jax._src.samplers.noise import draw_noise

_FEWEST_PAIRS, _WANTED_ERROR = 4, 0.05


def _offset(turn: Turn, target: Target) -> Weights:
    """A draw from the localization, of exactly its typical length."""
    dimension = target.problem.model.dimension
    noise = target.masked(draw_noise(turn.key, target.origin, "auto", dimension))
    scale = jnp.sqrt(target.dimension / (target.localization * target.inner(noise, noise)))
    return optax.tree.scale(scale, noise)


def _ahead(turn: Turn, target: Target, survey: Survey) -> Weights:
    return optax.tree.add_scale(target.anchor, turn.along, _offset(turn, target))


def _add_pair(turn: Turn, target: Target, survey: Survey) -> State:
    """The slope at the anchor cancels between the two."""
    middle, ahead, behind = (answer.losses for answer in turn.answers)
    rise = target.nbeta * ((ahead - middle) + (behind - middle)).mean() / 2
    prior = survey.prior.add(jnp.where(jnp.isnan(rise), jnp.inf, rise))
    # No estimate is much over half the dimension, so past all of it more digits decide nothing.
    is_open = (prior.stderr > _WANTED_ERROR * prior.value) & (
        prior.value - 2 * prior.stderr < target.dimension
    )
    return {"survey": {"prior": prior, "gates": {"prior": is_open | (prior.count < _FEWEST_PAIRS)}}}


ADD_PAIR = Stage(_add_pair, (AT_ANCHOR, Ask(_ahead, along=1.0), Ask(_ahead, along=-1.0)))
