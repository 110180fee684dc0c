"""Playing a tape from the host, a row at a time. This is what a direct call does."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int, PyTree

from simplicity_jax._src.core.control import settle
from simplicity_jax._src.io.identity import on_host
from simplicity_jax._src.llc.gradients import (
    Draw,
    Query,
    at_anchor,
    count_gradients,
    evaluate,
    is_twice,
    rides_along,
)
from simplicity_jax._src.llc.layout import Layout
from simplicity_jax._src.llc.run import applying
from simplicity_jax._src.llc.run.applying import Answers, Parts
from simplicity_jax._src.llc.run.operations import Choice, blank_answers, operate, operations_of
from simplicity_jax._src.llc.stages import BLOCK, Ask, Cue, Stage, State, Tape, Turn
from simplicity_jax._src.llc.target import Answer, Target
from simplicity_jax._src.objective.data import Batch, Feed

Listener = Callable[[Stage, Cue, PyTree], None]  # of each row that is played, and its log
# The answers at the anchor, for rounds that play one step of one stage in turn.
Shared = dict[tuple[bool, bool], Answer] | None


class Host:
    """Holds the state, and reads from the devices only to see whether a gate is open."""

    def __init__(self, layout: Layout, feed: Feed, state: State, spent: int = 0) -> None:
        self.layout, self.state, self._feed = layout, settle(state), feed
        self.spent = spent  # gradients, of all chains together

    def play(self, tape: Tape, listener: Listener = lambda *_: None) -> None:
        for stages, rows, gate in tape:
            for index, *numbers in rows:
                if gate and not self.state["survey"].gates[gate]:
                    break
                self.play_row(stages[index], Cue(*numbers), listener)

    def play_row(self, stage: Stage, cue: Cue, listener: Listener, shared: Shared = None) -> None:
        layout = self.layout
        fixed_count = BLOCK if layout.fixed_count and stage.moves else None
        if stage.frequent and not self.stepwise and fixed_count in (None, cue.count):
            listener(stage, cue, self._play_whole(stage, cue, fixed_count))
            for ask in stage.asks:
                self._spend(int(cue.count) * count_gradients(layout, self.target, ask.paired))
        else:
            for one in single_steps(cue):
                listener(stage, one, self._play_in_parts(stage, one, shared))

    @property
    def target(self) -> Target:
        return self.state["target"]  # type: ignore[no-any-return]

    @property
    def shares_between_rounds(self) -> bool:
        return self.layout.in_lockstep > 1 and self.stepwise and self.target.corrected.is_on

    @property
    def stepwise(self) -> bool:
        return self.layout.goes_stepwise(self.target.corrected.is_on)

    def _play_in_parts(self, stage: Stage, cue: Cue, shared: Shared) -> PyTree:
        """Draw, take each gradient with the gradient's own program, and conclude."""
        layout, state, target = self.layout, self.state, self.target
        drawn = applying.draw_for(layout, applying.key_of(stage, state), target, cue, stage.stream)
        if stage.of_chains and self._feed:  # a sampler may take gradients of its own
            second_batch = None if stage.moves else self._fill(drawn.second_batch)
            drawn = Draw(drawn.key, self._fill(drawn.batch), second_batch)  # type: ignore[arg-type]
        turn = Turn(cue, drawn, ())
        for ask in stage.asks:
            query = applying.locate(layout, stage, ask, state, turn._replace(along=ask.along))
            answer = self._answer(ask, query._replace(batch=self._fill(query.batch)), shared)
            turn = turn._replace(answers=(*turn.answers, answer))
            del query  # a copy of the weights
        changes, log = applying.conclude(layout, stage, state, turn)
        self.state = applying.changed(state, settle(changes) if "target" in changes else changes)
        return log

    def _answer(self, ask: Ask, query: Query, shared: Shared) -> Answer:
        layout, target = self.layout, self.target
        target = applying.with_scaled_weights(layout, target, 0.0) if ask.zeroed else target
        known, name = {} if shared is None else shared, (ask.second_batch, ask.coarse)
        needs_anchor = is_twice(target, ask.paired) and not rides_along(layout, target)
        self._spend(count_gradients(layout, target, ask.paired) - (needs_anchor and name in known))
        if needs_anchor and name not in known:
            known[name] = at_anchor(layout, target, query, ask.coarse)
        return evaluate(layout, target, query, ask.paired, ask.coarse, known.get(name))

    def _spend(self, on_each_lane: int) -> None:
        self.spent += on_each_lane * self.layout.placement.num_lanes

    def _play_whole(self, stage: Stage, cue: Cue, fixed_count: int | None) -> PyTree:
        """A row of a stage of chains, with its gradients, as one program."""
        walkers, parts = applying.split(stage, self.state)
        program = _row, _under_plain_names(stage), fixed_count
        walkers, log = self.layout.call(program, walkers, parts, np.array(cue), in_place=True)
        self.state[stage.owns] = walkers  # type: ignore[index]
        return log

    def _fill(self, batch: Batch) -> Batch:
        if self._feed is None or batch.examples is not None:
            return batch
        return self._feed.fill(jax.tree.map(on_host, batch))


def single_steps(cue: Cue) -> list[Cue]:
    one = cue._replace(count=np.int32(1))
    return [one._replace(step=cue.step + i, slot=cue.slot + i) for i in range(cue.count)]


def _under_plain_names(stage: Stage) -> Stage:
    """So that the scouts and the chains share a program, where their samplers are of one kind."""
    log = "trace" if stage.moves else None
    return stage._replace(reads=("target", "team", "walkers"), owns="walkers", log=log)


def _row(
    layout: Layout,
    stage: Stage,
    fixed_count: int | None,
    walkers: PyTree,
    parts: Parts,
    numbers: Int[Array, " field"],
) -> tuple[PyTree, PyTree]:
    """The new walkers, and the trace if the stage moves them."""
    cue, operations = Cue(*numbers), operations_of(stage)
    state = dict(zip(stage.reads, parts, strict=True))
    count = (fixed_count or cue.count) if stage.moves else 1

    def play(carry: tuple[PyTree, Answers], place: Array | np.int32) -> tuple[PyTree, PyTree]:
        walkers, answers = carry
        choice = Choice(operations, place)
        found = operate(layout, choice, state | {"walkers": walkers}, answers, cue, count)
        return (found.state["walkers"], found.answers), found.logs.get(stage)

    start = walkers, blank_answers(layout, state["target"], len(operations))
    if len(operations) == 1:
        (walkers, _), trace = play(start, np.int32(0))
    else:
        indices: Any = np.arange(len(operations), dtype=np.int32)
        (walkers, _), trace = jax.lax.scan(play, start, indices)
    return layout.constrain((walkers, trace))
