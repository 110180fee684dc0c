"""Whether the steps' gradients may take TF32 products, which a GPU's tensor cores compute.

A scout walks with them, and takes the float32 gradient too at a few places. They stay on only if
their error in the force and in the loss could not move the estimate.
"""

import jax.numpy as jnp
import optax

from simplicity_jax._src.core.control import Switch
from simplicity_jax._src.llc.chains import Walker
from simplicity_jax._src.llc.preparation.scouts import START_SCOUT, TEAM, scout_rows
from simplicity_jax._src.llc.preparation.survey import Mean
from simplicity_jax._src.llc.stages import Ask, Cue, Stage, State, Tape, Turn, first, section
from simplicity_jax._src.llc.target import Target
from simplicity_jax._src.objective.model import Weights

_MOST_ERROR = 0.005  # share of the estimate
_READINGS, _SPACING = 8, 5


def _turn_on(turn: Turn, target: Target) -> State:
    empty = Mean(*[0 * target.nbeta] * 3)
    return {"target": {"coarse": Switch(True)}, "errors": empty, "rises": empty}


def _at_scout(turn: Turn, target: Target, scouts: Walker, *_: Mean) -> Weights:
    return first(scouts.position)


def _compare(turn: Turn, target: Target, scouts: Walker, errors: Mean, rises: Mean) -> State:
    (exact, coarse), state = turn.answers, first(scouts.state)
    force = optax.tree.scale(target.nbeta, optax.tree.sub(coarse.gradient, exact.gradient))
    if target.stiffness is not None and state.softness is not None:
        force = target.stiffness.soften(force, state.softness)
    # As for the noise of batches, the estimate rises by mobility * noise / 4.
    heat = target.inner(optax.tree.mul(TEAM.sampler.scales(state).mobility, force), force) / 4  # type: ignore[union-attr]
    error = heat + abs(coarse.excess - exact.excess)
    return {"errors": errors.add(error), "rises": rises.add(exact.excess)}


def _decide(turn: Turn, target: Target, errors: Mean, rises: Mean) -> State:
    is_harmless = jnp.isfinite(rises.value) & (errors.value <= _MOST_ERROR * rises.value)
    return {"target": {"coarse": Switch(is_harmless)}}


_ASKS = Ask(_at_scout, paired=True), Ask(_at_scout, paired=True, coarse=True)
_TURN_ON = Stage(_turn_on, reads=("target",))
_COMPARE = Stage(_compare, _ASKS, ("target", "scouts", "errors", "rises"))
_DECIDE = Stage(_decide, reads=("target", "errors", "rises"))


def try_tensor_cores(steps: int) -> Tape:
    """The readings are taken in the last of these steps."""
    burn_in = steps - _READINGS * _SPACING
    cue = Cue(burn_in=burn_in, num_steps=steps, release=TEAM.sampler.release)
    rows = [(_TURN_ON, Cue()), (START_SCOUT, cue), *scout_rows(cue, 0, burn_in)]
    for start in range(burn_in, steps, _SPACING):
        rows += [*scout_rows(cue, start, start + _SPACING), (_COMPARE, Cue(step=start))]
    return [section([*rows, (_DECIDE, Cue())])]
