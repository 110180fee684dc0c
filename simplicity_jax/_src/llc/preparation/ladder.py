"""One walk down a ladder of gamma. A chain at equilibrium on one rung starts the next."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from simplicity_jax._src.core.checks import Scalar
from simplicity_jax._src.llc.chains import Walker
from simplicity_jax._src.llc.inspection import virial
from simplicity_jax._src.llc.judging import regime
from simplicity_jax._src.llc.judging.checks import is_short_of_equilibrium
from simplicity_jax._src.llc.preparation.prior import ADD_PAIR
from simplicity_jax._src.llc.preparation.scouts import START_SCOUT, TEAM, scout_rows
from simplicity_jax._src.llc.preparation.stiffness import is_worthwhile
from simplicity_jax._src.llc.preparation.survey import Mean, Survey
from simplicity_jax._src.llc.stages import (
    BLOCK,
    Ask,
    Cue,
    Stage,
    State,
    Tape,
    Turn,
    first,
    repeat,
    section,
)
from simplicity_jax._src.llc.target import Target
from simplicity_jax._src.objective.model import Weights

GAMMAS = 10.0 ** np.arange(9, -4, -1)  # whole decades: a finer choice would fix the answer
_PLAIN = GAMMAS.tolist().index(1)
_TYPICAL = GAMMAS.tolist().index(100)
_LONGEST_RUNG, _LONGER, _BURN_IN = 400, 3, 0.4
_STEPS_PER_READING, _PRIOR_PAIRS = 10, 6
_FELT_FROM = 0.2  # a lower rise under the localization alone is CURVATURE_ONLY for certain


class Rung(NamedTuple):
    """What the scout read at one gamma."""

    # nbeta times the loss above its tangent plane at w*. That needs no search for the mode, and
    # lies between the estimate and the estimate plus its drop.
    llc: Any
    stderr: Any
    explored: Any
    relative_distance: Any
    loss_share: Any
    prior_ratio: Any
    num_steps: Any  # 0 if the rung was not walked
    is_settled: Any
    is_clear: Any


class Ladder(NamedTuple):
    rungs: Rung  # each field has an entry for each of `GAMMAS`
    chosen: Scalar  # the weakest gamma so far that is well clear of FAR; or the first, or NaN
    rises: Mean
    virials: Mean
    distance: Scalar


def new_ladder(dtype: Any) -> Ladder:
    zero, column = dtype.type(0), np.zeros(len(GAMMAS), dtype)
    empty = Mean(zero, zero, zero)
    return Ladder(Rung(*[column] * len(Rung._fields)), zero + np.nan, empty, empty, zero)


def _aimed(target: Target, survey: Survey, gamma: Any) -> State:
    gamma = jnp.asarray(gamma, target.nbeta.dtype)
    stiffness = target.stiffness and is_worthwhile(target.stiffness, gamma)
    found = {"prior": survey.prior.emptied(), "gates": {"prior": True}}
    return {"target": {"localization": gamma, "stiffness": stiffness}, "survey": found}


def _aim(turn: Turn, target: Target, survey: Survey) -> State:
    return _aimed(target, survey, jnp.asarray(GAMMAS, target.nbeta.dtype)[turn.cue.slot])


def _choose(turn: Turn, target: Target, survey: Survey, ladder: Ladder) -> State:
    return _aimed(target, survey, jnp.where(jnp.isnan(ladder.chosen), 1, ladder.chosen))


def _keep(turn: Turn, target: Target, survey: Survey) -> State:
    return _aimed(target, survey, target.localization)


def _bounds(target: Target, survey: Survey, rise: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """The most that the rise, the loss share and the relative distance can be at this gamma."""
    slope = target.slope or optax.tree.zeros_like(target.origin)
    tilt = target.nbeta**2 * target.inner(slope, slope) / target.localization
    distance = jnp.sqrt((target.dimension + tilt) / target.localization)
    return rise + tilt, *regime.shares(
        rise + tilt, distance, target.nbeta, survey.fall.value, target.norm
    )


def _doubt_plain(turn: Turn, target: Target, survey: Survey) -> State:
    """A scale-free minimum cannot be left, so no stronger gamma would serve it better."""
    _, share, distance = _bounds(target, survey, target.dimension / 2)
    may_leave = regime.is_far(share, distance, np.False_) & ~survey.scale_free
    return {"survey": {"gates": {"trial": may_leave}}}


def _enter(turn: Turn, target: Target, survey: Survey, ladder: Ladder) -> State:
    """A rung on which the loss is not felt yet needs no chain."""
    rise, share, distance = _bounds(target, survey, survey.prior.value)
    is_first = jnp.isnan(ladder.chosen)
    is_due = ~is_first | (rise > _FELT_FROM) | ~regime.is_clear(10 * share, 3 * distance, np.False_)
    return {"survey": {"gates": {"rung": is_due, "first rung": is_due & is_first, "prior": False}}}


def _at_scout(turn: Turn, target: Target, scouts: Walker, ladder: Ladder) -> Weights:
    return first(scouts.position)


def _take_reading(turn: Turn, target: Target, scouts: Walker, ladder: Ladder) -> State:
    position, (here,), rise = first(scouts.position), turn.answers, turn.answers[0].excess
    if target.slope is not None:
        rise -= target.nbeta * target.inner(target.slope, optax.tree.sub(position, target.origin))
    virials = ladder.virials.add(
        virial(target, position, here) + first(scouts.state.tuning.cooling)
    )
    distance = target.distance(position)
    return {
        "ladder": ladder._replace(rises=ladder.rises.add(rise), virials=virials, distance=distance)
    }


def _read(turn: Turn, target: Target, survey: Survey, ladder: Ladder) -> tuple[Rung, Ladder]:
    rises, virials = ladder.rises, ladder.virials
    # As far as anyone knows, the directions that the scout has not filled are flat.
    unfilled = jnp.clip(1 - virials.value - 2 * virials.stderr, 0, 1) * target.dimension
    distance = jnp.sqrt(ladder.distance**2 + unfilled / target.localization)
    share, distance = regime.shares(
        rises.value, distance, target.nbeta, survey.fall.value, target.norm
    )
    is_settled = jnp.isfinite(rises.value) & ~is_short_of_equilibrium(virials.value, virials.stderr)
    is_clear = regime.is_clear(share, distance, survey.scale_free)
    readings = (
        rises.value,
        rises.stderr,
        virials.value,
        distance,
        share,
        rises.value / survey.prior.value,
    )
    rung = Rung(*readings, turn.cue.num_steps, is_settled, is_clear)
    return rung, ladder._replace(rises=rises.emptied(), virials=virials.emptied())


def _end_trial(turn: Turn, target: Target, survey: Survey, ladder: Ladder) -> State:
    rung, ladder = _read(turn, target, survey, ladder)
    is_far = regime.is_far(rung.loss_share, rung.relative_distance, survey.scale_free)
    return {"ladder": ladder, "survey": {"gates": {"relative": is_far, "walk": is_far}}}


def _end_rung(turn: Turn, target: Target, survey: Survey, ladder: Ladder) -> State:
    rung, ladder = _read(turn, target, survey, ladder)
    is_good = rung.is_clear & rung.is_settled
    stays = rung.is_clear & ~rung.is_settled & survey.gates["rung"]
    ladder = ladder._replace(
        rungs=jax.tree.map(
            lambda column, x: column.at[turn.cue.slot].set(x.astype(column.dtype)),
            ladder.rungs,
            rung,
        ),
        chosen=jnp.where(is_good | jnp.isnan(ladder.chosen), target.localization, ladder.chosen),
    )
    gates = {"walk": is_good | stays, "longer rung": stays, "rung": False, "first rung": False}
    return {"ladder": ladder, "survey": {"gates": gates}}


_READS = "target", "survey", "ladder"
_AIM, KEEP, _DOUBT_PLAIN = Stage(_aim), Stage(_keep), Stage(_doubt_plain)
_ENTER, _END_TRIAL, _END_RUNG, CHOOSE = (
    Stage(fn, reads=_READS) for fn in (_enter, _end_trial, _end_rung, _choose)
)
_TAKE_READING = Stage(_take_reading, (Ask(_at_scout, paired=True),), ("target", "scouts", "ladder"))


def rung_steps(num_steps: int) -> int:
    return int(np.clip(num_steps // 10 // BLOCK * BLOCK, 3 * BLOCK, _LONGEST_RUNG))


def _rung(index: int, steps: int, release: int, end: Stage, gate: str) -> Tape:
    burn_in = int(_BURN_IN * steps)
    cue = Cue(first_chain=index + steps, burn_in=burn_in, num_steps=steps, release=release)
    rows, spacing = list(scout_rows(cue, 0, burn_in)), max(_STEPS_PER_READING, steps // 40)
    for start in range(burn_in, steps, spacing):
        rows += scout_rows(cue, start, min(start + spacing, steps))
        rows.append((_TAKE_READING, Cue(step=start)))
    return [section([*rows, (end, cue._replace(slot=index))], gate)]


def try_plain(num_steps: int, stiffness: Tape) -> Tape:
    """Opens the gates "relative" and "walk" if a plain gamma of 1 is FAR."""
    rung = _rung(_PLAIN, rung_steps(num_steps), TEAM.sampler.release, _END_TRIAL, "trial")
    return [repeat(_DOUBT_PLAIN), *stiffness, repeat(START_SCOUT, 1, "trial"), *rung]


def walk(num_steps: int, stiffness: Tape) -> Tape:
    """Down from where the loss is first felt, for as long as the rungs are well clear of FAR."""
    tape, steps = [repeat(_AIM, 1, "walk", slot=_TYPICAL), *stiffness], rung_steps(num_steps)
    for index in range(len(GAMMAS)):
        tape += [repeat(_AIM, 1, "walk", slot=index), repeat(ADD_PAIR, _PRIOR_PAIRS, "prior")]
        tape += [repeat(_ENTER, 1, "walk"), repeat(START_SCOUT, 1, "first rung")]
        tape += _rung(index, steps, 10, _END_RUNG, "rung")
        tape += _rung(index, _LONGER * steps, 1, _END_RUNG, "longer rung")
    return tape
