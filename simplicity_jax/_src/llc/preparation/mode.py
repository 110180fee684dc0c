"""The mode that descent from w* finds, which the estimate is then measured from.

A chain without noise descends. After each leg a pass judges where it has got to, and moves the
control variates there, so that the batches' noise fades as it nears the mode.
"""

import functools

import jax.numpy as jnp
import optax

from simplicity_jax._src.llc.chains import Walker
from simplicity_jax._src.llc.preparation.passes import Pass, Sums
from simplicity_jax._src.llc.preparation.scouts import START_SCOUT, scout_rows
from simplicity_jax._src.llc.preparation.survey import Survey
from simplicity_jax._src.llc.stages import (
    BLOCK,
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

_LEGS = 1 / 32, 1 / 16, 1 / 8, 1 / 4  # shares of a run's steps
_NEGLIGIBLE, _NEGLIGIBLE_SHARE = 1e-3, 0.01  # in units of lambda, and of the estimate


def _decide(turn: Turn, target: Target, survey: Survey) -> State:
    # Where the loss is convex, it can fall by no more than this.
    slope = target.slope or optax.tree.zeros_like(target.origin)
    gain = target.nbeta**2 * target.inner(slope, slope) / target.localization
    is_due = survey.wishes["mode"] & ~survey.is_still & (gain > _NEGLIGIBLE)
    gates = {"descent": is_due, "stiffness": is_due | survey.wishes["stiffness"]}
    return {"survey": {"gates": gates}}


def _begin_pass(turn: Turn, target: Target, scouts: Walker) -> State:
    position = first(scouts.position)
    return {"sums": Sums(position, *optax.tree.zeros_like((position, target.table)))}


@functools.cache
def _judging(plan: Pass) -> Stage:
    def judge_leg(turn: Turn, target: Target, survey: Survey, sums: Sums) -> State:
        assert target.table is not None
        gain = target.nbeta * plan.mean(target.problem.data, target.table - sums.table)
        move = optax.tree.sub(sums.position, target.anchor)
        middle = optax.tree.add_scale(optax.tree.sub(target.anchor, target.origin), 0.5, move)
        is_lower = gain > target.localization * target.inner(middle, move)
        old = target.anchor, target.slope, target.table
        anchor, slope, table = optax.tree.where(is_lower, tuple(sums), old)
        is_over = abs(gain) < jnp.maximum(_NEGLIGIBLE, _NEGLIGIBLE_SHARE * survey.least_estimate)
        found = {"drop": survey.drop + jnp.where(is_lower, gain, 0), "mode_error": abs(gain)}
        return {
            "target": {"anchor": anchor, "slope": slope, "table": table},
            "survey": found | {"gates": {"descent": ~is_over}},
        }

    return Stage(judge_leg, reads=("target", "survey", "sums"))


DECIDE = Stage(_decide)
_BEGIN_PASS = Stage(_begin_pass, reads=("target", "scouts"), owns="sums")


def descend(plan: Pass, width: int, num_steps: int) -> Tape:
    tape = [repeat(START_SCOUT, 1, "descent")]
    # The first legs of a short run would end before the step had grown.
    legs = [steps for share in _LEGS if (steps := round(share * num_steps)) >= 2 * BLOCK]
    for leg, steps in enumerate(legs or [max(num_steps // 2, 1)]):
        cue = Cue(first_chain=leg, burn_in=steps, num_steps=steps, temperature=0)
        tape += [section([*scout_rows(cue, 0, steps), (_BEGIN_PASS, Cue())], "descent")]
        tape += [*plan.tape(width, "descent"), repeat(_judging(plan), 1, "descent")]
    return tape
