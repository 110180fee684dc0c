"""Many stages around one call of the gradient, for programs that must hold the model only once.

A stage is cut into operations, one for each gradient that it asks for. An operation locates its
gradient, takes it, and then keeps the answer; the last one of a stage concludes. A stage that
`moves` takes several gradients, with a step after each. Which operation runs is a traced index.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PyTree

from simplicity_jax._src.core.control import like, vary_like, when, zeros_of
from simplicity_jax._src.llc.gradients import (
    LIBRARY_KEY,
    Draw,
    Query,
    copies,
    count_gradients,
    equal_shares,
    evaluate,
)
from simplicity_jax._src.llc.layout import Layout
from simplicity_jax._src.llc.run import applying
from simplicity_jax._src.llc.run.applying import Answers
from simplicity_jax._src.llc.stages import BLOCK, Ask, Cue, Stage, State, Turn
from simplicity_jax._src.llc.target import Answer, Target
from simplicity_jax._src.objective.model import Weights

_TRACED = "excess", "baseline"  # what a step logs


class Operation(NamedTuple):
    stage: Stage
    number: int  # of its ask

    @property
    def ask(self) -> Ask | None:
        return self.stage.asks[self.number] if self.stage.asks else None

    @property
    def concludes(self) -> bool:
        return self.number + 1 >= len(self.stage.asks)

    @property
    def team(self) -> str | None:
        """The part whose key it draws with."""
        return self.stage.reads[1] if self.stage.of_chains else None

    @property
    def spot(self) -> Hashable:
        """Equal for operations that take their gradients at one position and on one batch."""
        ask = self.ask or Ask("anchor")
        if ask.where == "anchor":
            return ask.where, ask.second_batch
        if ask.where == "walker":
            return self.stage.reads[-1], ask.second_batch
        return self if self.stage.of_chains else (self.stage, ask._replace(along=0.0))


def operations_of(stage: Stage) -> list[Operation]:
    return [Operation(stage, number) for number in range(max(len(stage.asks), 1))]


class Choice(NamedTuple):
    """The operation that is due."""

    among: Sequence[Operation]
    place: Int[Array, ""] | Any

    def pick(self, value_of: Callable[[Operation], Any]) -> Any:
        """A Python value where all the operations agree, so that a program needs no branch."""
        values = list(map(value_of, self.among))
        return values[0] if len(set(values)) == 1 else jnp.asarray(values)[self.place]

    def switch(
        self, branch: Callable[[Operation], PyTree], kind: Callable[[Operation], Any], like: PyTree
    ) -> PyTree:
        """`branch` of the operation that is due. Those of one `kind` share their branch."""
        samples = {kind(due): due for due in self.among}
        branches = [lambda due=due: vary_like(branch(due), like) for due in samples.values()]
        return jax.lax.switch(self.pick(lambda due: list(samples).index(kind(due))), branches)

    @property
    def stages(self) -> list[Stage]:
        return list(dict.fromkeys(due.stage for due in self.among))

    @property
    def movers(self) -> list[Stage]:
        return [stage for stage in self.stages if stage.moves]

    def concludes(self, stage: Stage) -> Any:
        return self.pick(lambda due: due.stage == stage and due.concludes)


class Outcome(NamedTuple):
    state: State
    answers: Answers
    logs: dict[Stage, PyTree]  # with the axes (chain, slot); zeros unless that stage concluded
    spent: Int[Array, ""]  # gradients on each lane


class _Walk(NamedTuple):
    """What the loop around the gradient carries."""

    position: Weights  # of the next gradient
    walkers: State  # of each stage that moves, without their positions
    answer: Answer  # the latest, unless the operation moves
    trace: Float[Array, "step entry chain"]  # in one array, which one kernel writes


def operate(
    layout: Layout, choice: Choice, state: State, answers: Answers, cue: Cue, count: Any
) -> Outcome:
    """`answers` has room for the asks of any stage. `count` is 1, or the number of steps."""
    target = state["target"]
    key = choice.switch(
        lambda due: applying.key_of(due.stage, state), lambda due: due.team, target.nbeta
    )
    stream, steps = choice.pick(lambda due: due.stage.stream), BLOCK if choice.movers else 1
    draws = applying.draw_for(layout, key, target, cue, stream, steps)
    operator = _Operator(layout, choice, state, answers, cue, draws)

    count = count * choice.pick(lambda due: int(due.ask is not None))
    query = choice.switch(operator.locate, lambda due: due.spot, target.nbeta)
    walk = operator.take_gradients(query, count)
    state, logs = operator.conclude(walk)
    spent = count * count_gradients(layout, target, operator.is_paired)
    return Outcome(state, operator.keep(walk.answer), logs, spent)


@dataclasses.dataclass(frozen=True)
class _Operator:
    layout: Layout
    choice: Choice
    state: State
    answers: Answers
    cue: Cue
    draws: Draw  # with the axes (chain, step)

    @property
    def target(self) -> Target:
        return self.state["target"]

    @functools.cached_property
    def is_paired(self) -> Any:
        return self.choice.pick(lambda due: bool(due.ask and due.ask.paired))

    def draw(self, step: Any) -> Draw:
        return jax.tree.map(
            lambda x: jax.lax.dynamic_index_in_dim(x, step, 1, False, allow_negative_indices=False),
            self.draws,
        )

    def locate(self, due: Operation) -> Query:
        along = self.choice.pick(lambda due: due.ask.along if due.ask else 0.0)
        turn = Turn(self.cue, self.draw(0), self.answers[: due.number], along)
        query = applying.locate(self.layout, due.stage, due.ask or Ask("anchor"), self.state, turn)
        shares = equal_shares(self.layout, self.target) if query.shares is None else query.shares
        return Query(like(self.target.origin, query.position), query.batch, shares)

    def take_gradients(self, query: Query, count: Any) -> _Walk:
        layout, target, movers = self.layout, self.target, self.choice.movers
        paired = self.is_paired
        coarse = self.choice.pick(lambda due: bool(due.ask and due.ask.coarse))
        mover = self.choice.pick(lambda due: 1 + movers.index(due.stage) if due.stage.moves else 0)
        factor = self.choice.pick(lambda due: 0.0 if due.ask and due.ask.zeroed else 1.0)
        if not isinstance(factor, float):
            target = applying.with_scaled_weights(layout, target, factor)

        def take_gradient(step: Array, walk: _Walk) -> _Walk:
            choose = functools.partial(jnp.where, mover > 0)
            batch = jax.tree.map(choose, self.draw(step).batch, query.batch)
            asked = Query(walk.position, batch, query.shares)
            answer = evaluate(layout, target, asked, paired, coarse)
            answer = _with_every_field(answer, target)
            uses = [lambda: walk._replace(answer=answer)]
            uses += [functools.partial(self._step, stage, step, answer, walk) for stage in movers]
            uses = [lambda use=use: like(walk, use()) for use in uses]  # type: ignore[misc]
            return uses[mover]() if isinstance(mover, int) else jax.lax.switch(mover, uses)

        owned = [stage.owns for stage in movers if stage.owns]
        walkers = {name: self.state[name]._replace(position=None) for name in owned}
        shape = BLOCK if movers else 0, len(_TRACED), layout.round_size
        trace = jnp.zeros(shape, target.nbeta.dtype)
        walk = _Walk(query.position, walkers, self.answers[-1], trace)  # type: ignore[arg-type]
        return jax.lax.fori_loop(0 * count, count, take_gradient, vary_like(walk, target.nbeta))

    def _step(self, stage: Stage, step: Array, answer: Answer, walk: _Walk) -> _Walk:
        name: Any = stage.owns
        state = self.state | {name: walk.walkers[name]._replace(position=walk.position)}
        turn = Turn(self.cue._replace(step=self.cue.step + step), self.draw(step), (answer,))
        changes, log = applying.conclude(self.layout, stage, state, turn)
        entries = jnp.stack([log[entry][:, 0] for entry in _TRACED])
        return walk._replace(
            position=changes[name].position,
            walkers=walk.walkers | {name: changes[name]._replace(position=None)},
            trace=jax.lax.dynamic_update_index_in_dim(
                walk.trace, entries, step, 0, allow_negative_indices=False
            ),
        )

    def keep(self, answer: Answer) -> Answers:
        """The answers, with this one in its place if its stage has more to ask."""

        def kept(number: int, old: Answer) -> Answer:
            is_new = self.choice.pick(lambda due: due.number == number and not due.concludes)
            return old if is_new is False else optax.tree.where(is_new, answer, old)

        return tuple(kept(number, old) for number, old in enumerate(self.answers))

    def conclude(self, walk: _Walk) -> tuple[State, dict[Stage, PyTree]]:
        """Each stage has a branch of its own.

        One switch would return the whole state from every branch, which is slow to compile.
        """
        state, logs = self.state, dict[Stage, PyTree]()
        for stage in self.choice.stages:
            changes, log = self._if_due(stage, state, walk)
            state = applying.changed(state, changes)
            logs |= {stage: log} if stage.log else {}
        return state, logs

    def _if_due(self, stage: Stage, state: State, walk: _Walk) -> tuple[State, PyTree]:
        def effects() -> tuple[State, PyTree]:
            if stage.moves:
                name: Any = stage.owns
                trace = {entry: walk.trace[:, i].T for i, entry in enumerate(_TRACED)}
                return {name: walk.walkers[name]._replace(position=walk.position)}, trace
            answers = (*self.answers[: len(stage.asks) - 1], walk.answer) if stage.asks else ()
            turn = Turn(self.cue, self.draw(0), answers)
            return applying.conclude(self.layout, stage, state, turn)

        changes, log = jax.eval_shape(effects)
        idle = applying.unchanged(state, changes), jax.tree.map(jnp.zeros_like, log)
        idle = vary_like(idle, self.target.nbeta)
        return when(self.choice.concludes(stage), lambda: like(idle, effects()), lambda: idle)


def blank_answers(layout: Layout, target: Target, count: int) -> Answers:
    def answer() -> Answer:
        batch = applying.draw_for(layout, LIBRARY_KEY, target, Cue(), 0).batch
        query = Query(copies(layout, target.anchor), batch)
        return _with_every_field(evaluate(layout, target, query, False, False), target)

    return (layout.constrain(zeros_of(answer)),) * count


def _with_every_field(answer: Answer, target: Target) -> Answer:
    """Paired or not, every answer that a loop carries has one structure."""
    if answer.excess is not None:
        return answer
    excess = jnp.zeros(len(answer.losses), target.nbeta.dtype)
    return answer._replace(baseline=answer.losses, excess=excess)
