"""One stage, applied to the state: its draw, where it asks for gradients, and what it concludes.

Each of these is a small compiled program. The host calls them in turn, and a larger program
inlines them.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, PyTree

from simplicity_jax._src.core.keys import KeyWords
from simplicity_jax._src.llc.gradients import LIBRARY_KEY, Draw, Query, copies, draw
from simplicity_jax._src.llc.layout import Layout
from simplicity_jax._src.llc.stages import Ask, Cue, Stage, State, Turn, first
from simplicity_jax._src.llc.target import Answer, Target

Answers = tuple[Answer, ...]
Parts = tuple[PyTree, ...]  # of the state, in the order that a stage reads them


def key_of(stage: Stage, state: State) -> KeyWords | np.ndarray:
    """Chains draw with their team's key."""
    return state[stage.reads[1]].key if stage.of_chains else LIBRARY_KEY


def draw_for(
    layout: Layout, key: Any, target: Target, cue: Cue, stream: Any, count: int | None = None
) -> Draw:
    """For each chain of the round; with a `count`, for that many steps of each."""
    own = cue.first_chain + cue.spread * np.arange(layout.round_size, dtype=np.int32)
    # With control variates, different chains take the batches of chain 0.
    chains = own[:, None] * (1 - np.arange(2, dtype=np.int32) * cue.spread * target.corrected.is_on)
    data, stream = target.problem.data.replace(source=None), stream + 0 * cue.step
    return layout.call((draw, count), (key, data), chains, (cue.step, stream))


def locate(layout: Layout, stage: Stage, ask: Ask, state: State, turn: Turn) -> Query:
    """Where each chain of the round wants this gradient."""
    batch = turn.draw.second_batch if ask.second_batch else turn.draw.batch
    if ask.where == "walker":
        return Query(state[stage.reads[-1]].position, batch)
    if ask.where == "anchor":
        return Query(layout.call(copies, state["target"].anchor), batch)
    program, mixes = (_locate, ask.where, stage.of_chains), not stage.of_chains
    answers = turn.answers if stage.of_chains else ()
    given = _parts(stage, state), turn.cue, turn.draw, answers, turn.along
    found = layout.call(program, *given, mixes_chains=mixes, seldom=not stage.frequent)
    return found if isinstance(found, Query) else Query(found, batch)


def conclude(layout: Layout, stage: Stage, state: State, turn: Turn) -> tuple[State, PyTree]:
    """The parts that change, and the log with the axes (chain, slot)."""
    owned, parts = split(stage, state)
    place = None if owned is None else stage.reads.index(stage.owns)
    program, mixes = (_conclude, stage.then, stage.of_chains, place), not stage.of_chains
    given = owned, parts, turn.cue, turn.draw, turn.answers
    found = layout.call(
        program, *given, in_place=True, mixes_chains=mixes, seldom=not stage.frequent
    )
    if not stage.of_chains:
        return found, None
    walkers, log = found
    return {} if walkers is None or stage.owns is None else {stage.owns: walkers}, log


def changed(state: State, changes: State) -> State:
    """A change is a whole part, or a dict of some of its fields. So are the survey's gates."""

    def part(name: str, change: Any) -> PyTree:
        if not isinstance(change, dict):
            return change
        if "gates" in change:
            change = change | {"gates": state[name].gates | change["gates"]}
        return state[name].replace(**change)

    return state | {name: part(name, change) for name, change in changes.items()}


def unchanged(state: State, changes: State) -> State:
    """Changes to the same parts and fields, which leave them as they are."""

    def part(name: str, change: Any) -> PyTree:
        if not isinstance(change, dict):
            return state[name]
        fields = {field: getattr(state[name], field) for field in change}
        if "gates" in change:
            fields["gates"] = {gate: fields["gates"][gate] for gate in change["gates"]}
        return fields

    return {name: part(name, change) for name, change in changes.items()}


def split(stage: Stage, state: State) -> tuple[PyTree, Parts]:
    """The part that the stage uses up, and the others with None in its place."""
    owned = state[stage.owns] if stage.owns in stage.reads else None
    return owned, _parts(stage, state | {stage.owns: None} if stage.owns else state)


def with_scaled_weights(layout: Layout, target: Target, factor: ArrayLike) -> Target:
    """The weights that `mask` freezes come from the target, so there they are made zero."""
    origin, frozen = layout.call(_scale, (target.origin, target.problem.frozen_weights), factor)
    return target.replace(origin=origin, problem=target.problem.with_frozen(frozen))


def _parts(stage: Stage, state: State) -> Parts:
    """A stage that is given neither the loss nor the data has one program for all of them."""
    if not stage.runs_sampler:
        target = state["target"]
        state = state | {"target": target.replace(problem=target.problem.without_loss())}
    return tuple(state[name] for name in stage.reads)


def _scale(layout: Layout, weights: PyTree, factor: ArrayLike) -> PyTree:
    return jax.tree.map(lambda w: (factor * w).astype(w.dtype), weights)


def _locate(
    layout: Layout, where: Callable[..., Any], of_chains: bool, parts: Parts, *turn: Any
) -> Any:
    found = _apply(layout, where, of_chains, parts, Turn(*turn))
    if of_chains or isinstance(found, Query):
        return layout.constrain(_strongly_typed(found))
    return copies(layout, found)


def _conclude(
    layout: Layout,
    then: Callable[..., Any],
    of_chains: bool,
    place: int | None,
    owned: PyTree,
    parts: Parts,
    *turn: Any,
) -> Any:
    parts = tuple(owned if i == place else part for i, part in enumerate(parts))
    found = _apply(layout, then, of_chains, parts, Turn(*turn))
    if of_chains:
        walkers, log = found
        return walkers, jax.tree.map(lambda x: x[:, None], log)
    return layout.share(_strongly_typed(found))


def _strongly_typed(tree: PyTree) -> PyTree:
    """What comes from Python numbers has a weak type, and would compile its readers twice."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), tree)


def _apply(
    layout: Layout, fn: Callable[..., Any], of_chains: bool, parts: Parts, turn: Turn
) -> Any:
    """Once for each chain; or once for all, with the first chain's draw and answers."""
    if not of_chains:
        of_round: Any = {"width": layout.round_size, "of_round": turn.answers}
        turn = turn._replace(draw=first(turn.draw), answers=first(turn.answers), **of_round)
        return fn(turn, *parts)

    def for_chain(shared: Any, walker: Parts, drawn: Draw, answers: Answers) -> Any:
        cue, along, target, team = shared
        return fn(Turn(cue, drawn, answers, along), target, team, *walker)

    target, team, *walkers = parts
    shared = turn.cue, turn.along, target, team
    with target.problem.arithmetic.precision():  # a sampler has products of its own
        return layout.on_each_chain(for_chain, shared, walkers, turn.draw, turn.answers)
