"""Playing a tape: from the host, or as one loop inside a program. A step is the same in both."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PyTree

from simplicity_jax._src.core.control import like, settle, vary_like, zeros_of
from simplicity_jax._src.io.identity import on_host
from simplicity_jax._src.llc.gradients import (
    LIBRARY_KEY,
    Draw,
    Query,
    copies,
    draw,
    equal_shares,
    evaluate,
)
from simplicity_jax._src.llc.layout import Layout
from simplicity_jax._src.llc.stages import BLOCK, NO_SLOT, Ask, Cue, Stage, State, Tape, Turn, first
from simplicity_jax._src.llc.target import Answer, Target
from simplicity_jax._src.objective.data import Batch, Feed

Operation = tuple[Stage, int]  # and the index of one of its asks
Listener = Callable[[Stage, Cue, PyTree], None]  # of each row that is played, and its log


class Host:
    """Plays rows one at a time, and reads from the devices only to see whether a gate is open."""

    def __init__(self, layout: Layout, feed: Feed, state: State, spent: int = 0) -> None:
        self.layout, self.state, self._feed = layout, settle(state), feed
        self.spent = spent  # gradients, of all chains together

    def play(self, tape: Tape, listener: Listener = lambda *_: None) -> None:
        for stages, rows, gate in tape:
            for index, *numbers in rows:
                if gate and not self.state["survey"].gates[gate]:
                    break
                self.play_row(stages[index], Cue(*numbers), listener)

    def play_row(self, stage: Stage, cue: Cue, listener: Listener) -> None:
        layout = self.layout
        is_loop = stage.frequent and not layout.stepwise
        count = BLOCK if layout.fixed_count and stage.moves else None
        if is_loop and count in (None, cue.count):
            call = _play_whole, _unnamed(stage), count
            owned, parts = _split(stage, self.state)
            self.state[stage.owns], log = layout.call(
                call, owned, parts, np.array(cue), in_place=True
            )
            listener(stage, cue, log)
        else:
            for i in range(cue.count):
                one = cue._replace(step=cue.step + i, slot=cue.slot + i, count=np.int32(1))
                listener(stage, one, self._play_in_parts(stage, one))
        cost = sum(1 + self.state["target"].corrected.both(ask.paired) for ask in stage.asks)
        self.spent += int(cue.count) * cost * layout.round_size

    def _play_in_parts(self, stage: Stage, cue: Cue) -> PyTree:
        layout, state, answers = self.layout, self.state, ()
        drawn = _draw(layout, None, _key(stage, state), state["target"], cue, stage.stream)
        if stage.of_chains and self._feed:
            second = None if stage.moves else self._fill(drawn.second_batch)
            drawn = Draw(drawn.key, self._fill(drawn.batch), second)  # type: ignore[arg-type]
        for ask in stage.asks:
            query = _query(layout, stage, ask, state, cue, drawn, answers)
            target = _zeroed(layout, state["target"], 0.0) if ask.zeroed else state["target"]
            answers += (
                evaluate(layout, target, query._replace(batch=self._fill(query.batch)), ask.paired),
            )
        changes, log = _conclude(layout, stage, state, cue, drawn, answers)
        self.state = _changed(state, settle(changes) if "target" in changes else changes)
        return log

    def _fill(self, batch: Batch) -> Batch:
        if self._feed is None or batch.examples is not None:
            return batch
        return self._feed.fill(jax.tree.map(on_host, batch))


def play_compiled(
    layout: Layout, tape: Tape, state: State, sizes: dict[str, tuple[int, int]]
) -> tuple[State, dict[str, PyTree], Int[Array, ""]]:
    """The last state, the record and the gradients spent. `sizes` gives each log's two axes."""
    stages = list(dict.fromkeys(stage for part in tape for stage in part.stages))
    operations = [operation for stage in stages for operation in _operations(stage)]
    gates = [None, *state["survey"].gates]
    state, logs = _with_every_part(layout, stages, state)
    record = {
        name: jax.tree.map(lambda x, s=sizes[name]: _blank(x, s), logs[name]) for name in logs
    }
    problem = state["target"].problem  # never changes, so no loop need carry it

    def with_problem(state: State, given: Any) -> State:
        return state | {"target": state["target"].replace(problem=given)}

    def play(row: Array, carry: Any) -> Any:
        state, answers, record, spent = carry
        index, cue = row[1], Cue(*row[2:])
        given = layout, operations, with_problem(state, problem), answers, index, cue, cue.count
        state, answers, logs, cost = _operate(*given)
        chains = cue.first_chain + np.arange(layout.round_size)[:, None]
        for name, log in logs.items():
            is_due = _pick(index, [s.log == name and i + 1 >= len(s.asks) for s, i in operations])
            steps = np.arange(jax.tree.leaves(log)[0].shape[1]) if jax.tree.leaves(log) else 0
            slots = jnp.where(is_due & (steps < cue.count), cue.slot + steps, NO_SLOT)
            record[name] = jax.tree.map(
                lambda rows, x, s=slots: rows.at[chains, s].set(x, mode="drop"), record[name], log
            )
        return like(carry, (with_problem(state, None), answers, record, spent + cost))

    def play_if_open(carry: Any, row: Array) -> tuple[Any, None]:
        is_open = jnp.stack([True, *map(carry[0]["survey"].gates.get, gates[1:])])[row[0]]
        # Unlike a branch, a loop of no turns also saves its work under vmap.
        return jax.lax.fori_loop(
            0, is_open.astype(np.int32), lambda _, c: play(row, c), carry
        ), None

    rows = []
    for own, table, gate in tape:
        ids = [[operations.index(operation) for operation in _operations(stage)] for stage in own]
        rows += [(gates.index(gate), i, *cue) for index, *cue in table.tolist() for i in ids[index]]
    answers = _blank_answers(layout, state["target"], max(len(stage.asks) for stage in stages))
    carry = with_problem(state, None), answers, record, jnp.zeros((), np.int32)
    carry = jax.lax.scan(play_if_open, vary_like(carry, state), np.array(rows, np.int32))[0]
    return with_problem(carry[0], problem), carry[2], carry[3] * float(layout.round_size)


def _play_whole(
    layout: Layout, stage: Stage, count: int | None, owned: PyTree, parts: PyTree, numbers: Array
) -> tuple[PyTree, PyTree]:
    """One row of a stage of chains, with its gradients, as one program."""
    cue, operations = Cue(*numbers), _operations(stage)

    def play(carry: Any, index: Array) -> tuple[Any, PyTree]:
        state = dict(zip(stage.reads, parts, strict=True)) | {stage.owns: carry[0]}
        steps = (count or cue.count) if stage.moves else 1
        state, answers, logs, _ = _operate(layout, operations, state, carry[1], index, cue, steps)
        return (state[stage.owns], answers), logs.get(stage.log)

    start = owned, _blank_answers(layout, parts[0], len(operations))
    if len(operations) == 1:
        (owned, _), log = play(start, np.int32(0))  # type: ignore[arg-type]
        return layout.constrain((owned, log))
    (owned, _), _ = jax.lax.scan(play, start, np.arange(len(operations), dtype=np.int32))
    return layout.constrain(owned), None


def _operate(
    layout: Layout,
    operations: Sequence[Operation],
    state: State,
    answers: tuple[Answer, ...],
    index: Array,
    cue: Cue,
    count: Any,
) -> tuple[State, tuple[Answer, ...], dict[str, PyTree], Array]:
    """Ask, take `count` gradients and steps, and conclude: for whichever operation is `index`."""
    asks = [stage.asks[i] if stage.asks else None for stage, i in operations]
    movers = list(dict.fromkeys(stage for stage, _ in operations if stage.moves))
    target = state["target"]

    def switch(branch: Callable[[Stage, int], PyTree]) -> PyTree:
        branches = [lambda op=op: vary_like(branch(*op), target.nbeta) for op in operations]
        return jax.lax.switch(index, branches)

    def at(i: Any) -> Draw:
        return jax.tree.map(lambda x: x[:, i], drawn)

    def ask(stage: Stage, i: int) -> Query:
        wanted = stage.asks[i] if stage.asks else Ask("anchor")
        query = _query(layout, stage, wanted, state, cue, at(0), answers[:i])
        shares = equal_shares(layout, target) if query.shares is None else query.shares
        return Query(like(target.origin, query.position), query.batch, shares)

    key, stream = (
        switch(lambda s, _: _key(s, state)),
        _pick(index, [s.stream for s, _ in operations]),
    )
    drawn = _draw(layout, BLOCK if movers else 1, key, target, cue, stream)
    query, paired = switch(ask), _pick(index, [bool(ask and ask.paired) for ask in asks])
    mover = _pick(index, [1 + movers.index(s) if s.moves else 0 for s, _ in operations])
    kept = _pick(index, [0.0 if ask and ask.zeroed else 1.0 for ask in asks])
    scaled = target if isinstance(kept, float) else _zeroed(layout, target, kept)

    def step(stage: Stage, i: Array, answer: Answer, carry: Any) -> Any:
        position, walkers, latest, logs = carry
        moving = state | {stage.owns: walkers[stage.owns]._replace(position=position)}
        changes, log = _conclude(
            layout, stage, moving, cue._replace(step=cue.step + i), at(i), (answer,)
        )
        moved = changes[stage.owns]
        logs = jax.tree.map(lambda rows, x: rows.at[:, i].set(x[:, 0]), logs, log)
        return moved.position, walkers | {stage.owns: moved._replace(position=None)}, latest, logs

    def take_gradient(i: Array, carry: Any) -> Any:
        batch = jax.tree.map(functools.partial(jnp.where, mover > 0), at(i).batch, query.batch)
        answer = _complete(
            evaluate(layout, scaled, Query(carry[0], batch, query.shares), paired), target
        )
        branches = [lambda: (*carry[:2], answer, carry[3])]
        branches += [functools.partial(step, stage, i, answer, carry) for stage in movers]
        branches = [lambda branch=branch: like(carry, branch()) for branch in branches]
        return branches[mover]() if isinstance(mover, int) else jax.lax.switch(mover, branches)

    walkers = {stage.owns: state[stage.owns]._replace(position=None) for stage in movers}
    readings = jnp.zeros((2, layout.round_size, BLOCK if movers else 0), target.nbeta.dtype)
    carry = (
        query.position,
        walkers,
        answers[-1],
        dict(zip(("excess", "baseline"), readings, strict=True)),
    )
    count = count * _pick(index, [int(ask is not None) for ask in asks])
    position, walkers, latest, trace = jax.lax.fori_loop(
        0 * count, count, take_gradient, vary_like(carry, target.nbeta)
    )

    def conclude(stage: Stage, i: int) -> tuple[State, tuple[Answer, ...], dict[str, PyTree]]:
        if stage.moves:
            changes, log = {stage.owns: walkers[stage.owns]._replace(position=position)}, trace
        elif i + 1 < len(stage.asks):
            return {}, (*answers[:i], latest, *answers[i + 1 :]), {}
        else:
            given = (*answers[:i], latest)[: len(stage.asks)]
            changes, log = _conclude(layout, stage, state, cue, at(0), given)
        return changes, answers, {stage.log: log} if stage.log else {}

    outcomes = [jax.eval_shape(functools.partial(conclude, *operation)) for operation in operations]
    silent = {
        name: jax.tree.map(jnp.zeros_like, log)
        for *_, logs in outcomes
        for name, log in logs.items()
    }
    written = {name for changes, *_ in outcomes for name in changes}

    def parts_of(state: State) -> State:  # a branch may copy all that it returns
        parts = {name: state[name] for name in sorted(written)}
        return parts | {name: parts[name].replace(problem=None) for name in written & {"target"}}

    def finish(stage: Stage, i: int) -> Any:
        changes, answers, logs = conclude(stage, i)
        return like(parts_of(state), parts_of(_changed(state, changes))), answers, silent | logs

    parts, answers, logs = switch(finish)
    if "target" in parts:
        parts["target"] = parts["target"].replace(problem=target.problem)
    return state | parts, answers, logs, count * (1 + target.corrected.both(paired))


def _query(
    layout: Layout, stage: Stage, ask: Ask, state: State, cue: Cue, drawn: Draw, answers: Any
) -> Query:
    batch = drawn.second_batch if ask.second_batch else drawn.batch
    if ask.where == "walker":
        return Query(state[stage.reads[-1]].position, batch)
    if ask.where == "anchor":
        return Query(layout.call(copies, state["target"].anchor), batch)
    parts, call = tuple(map(state.get, stage.reads)), (_locate, ask.where, stage.of_chains)
    found = layout.call(call, parts, cue, drawn, answers, mixes_chains=not stage.of_chains)
    return found if isinstance(found, Query) else Query(found, batch)


def _locate(layout: Layout, where: Any, of_chains: bool, *given: Any) -> Any:
    found = _apply(layout, where, of_chains, *given)
    return (
        layout.constrain(found) if of_chains or isinstance(found, Query) else copies(layout, found)
    )


def _conclude(
    layout: Layout, stage: Stage, state: State, cue: Cue, drawn: Draw, answers: Any
) -> tuple[State, PyTree]:
    """The parts that change, and the log with the axes (chain, slot)."""
    owned, parts = _split(stage, state)
    place = None if owned is None else stage.reads.index(stage.owns)
    call, given = (_then, stage.then, stage.of_chains, place), (parts, cue, drawn, answers)
    found = layout.call(call, owned, *given, in_place=True, mixes_chains=not stage.of_chains)
    if not stage.of_chains:
        return found, None
    return {} if found[0] is None else {stage.owns: found[0]}, found[1]


def _then(
    layout: Layout,
    then: Any,
    of_chains: bool,
    place: int | None,
    owned: PyTree,
    parts: Any,
    *given: Any,
) -> Any:
    parts = tuple(owned if i == place else part for i, part in enumerate(parts))
    found = _apply(layout, then, of_chains, parts, *given)
    if of_chains:
        return found[0], jax.tree.map(lambda x: x[:, None], found[1])
    return layout.share(jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), found))


def _apply(
    layout: Layout, fn: Any, of_chains: bool, parts: Any, cue: Cue, drawn: Draw, answers: Any
) -> Any:
    if not of_chains:
        return fn(
            Turn(cue, first(drawn), first(answers), width=layout.round_size, of_round=answers),
            *parts,
        )

    def for_chain(shared: Any, walker: Any, drawn: Draw, answers: Any) -> Any:
        return fn(Turn(shared[0], drawn, answers), *shared[1], *walker)

    return layout.on_each_chain(for_chain, (cue, parts[:2]), parts[2:], drawn, answers)


def _draw(
    layout: Layout, count: int | None, key: Any, target: Target, cue: Cue, stream: Any
) -> Draw:
    chains = cue.first_chain + cue.spread * np.arange(layout.round_size, dtype=np.int32)
    source = key, target.problem.data.replace(source=None)
    return layout.call((draw, count), source, chains, (cue.step, stream + 0 * cue.step))


def _key(stage: Stage, state: State) -> Any:
    return state[stage.reads[1]].key if stage.of_chains else LIBRARY_KEY


def _zeroed(layout: Layout, target: Target, factor: Any) -> Target:
    """With the weights that do not move times `factor`."""
    origin, frozen = layout.call(_times, (target.origin, target.problem.frozen_weights), factor)
    return target.replace(origin=origin, problem=target.problem.with_frozen(frozen))


def _times(layout: Layout, weights: PyTree, factor: Any) -> PyTree:
    return jax.tree.map(lambda w: (factor * w).astype(w.dtype), weights)


def _with_every_part(
    layout: Layout, stages: list[Stage], state: State
) -> tuple[State, dict[str, PyTree]]:
    """A loop must carry from its start, as zeros, whatever a stage will add. And the logs' shapes."""
    cue, logs = Cue(*np.zeros(len(Cue()), np.int32)), {}

    def outcome(stage: Stage, state: State) -> tuple[State, PyTree]:
        drawn = _draw(layout, None, LIBRARY_KEY, state["target"], cue, 0)
        answers = _blank_answers(layout, state["target"], len(stage.asks))
        return _conclude(layout, stage, state, cue, *vary_like((drawn, answers), state))

    def filled(old: Any, new: Any) -> Any:
        return vary_like(jax.tree.map(jnp.zeros_like, new), state) if old is None else old

    for stage in stages:
        changes, log = jax.eval_shape(functools.partial(outcome, stage), state)
        for name, new in changes.items():
            old = state.get(name)
            is_fields = isinstance(new, dict)
            changes[name] = (
                {k: filled(getattr(old, k), x) for k, x in new.items()}
                if is_fields
                else filled(old, new)
            )
            if is_fields and "gates" in new:
                changes[name].pop("gates")
        state = _changed(state, changes)
        logs |= {stage.log: log} if stage.log else {}
    return state, logs


def _changed(state: State, changes: State) -> State:
    def part(name: str, new: Any) -> Any:
        if not isinstance(new, dict):
            return new
        old = state[name]
        return old.replace(**new | {"gates": old.gates | new["gates"]} if "gates" in new else new)

    return state | {name: part(name, new) for name, new in changes.items()}


def _split(stage: Stage, state: State) -> tuple[PyTree, tuple[PyTree, ...]]:
    """The part that the stage uses up, and the others."""
    owned = state[stage.owns] if stage.owns in stage.reads else None
    return owned, tuple(None if name == stage.owns else state[name] for name in stage.reads)


def _unnamed(stage: Stage) -> Stage:
    """So that two teams of one kind share a program."""
    return stage._replace(
        reads=("target", "team", "walkers"), owns="walkers", log="trace" if stage.moves else None
    )


def _operations(stage: Stage) -> list[Operation]:
    return [(stage, i) for i in range(max(len(stage.asks), 1))]


def _pick(index: Array, values: list[Any]) -> Any:
    return values[0] if len(set(values)) == 1 else jnp.asarray(values)[index]


def _complete(answer: Answer, target: Target) -> Answer:
    """Every answer that a loop carries has one structure."""
    if answer.excess is not None:
        return answer
    return answer._replace(
        baseline=answer.losses, excess=jnp.zeros(len(answer.losses), target.nbeta.dtype)
    )


def _blank_answers(layout: Layout, target: Target, count: int) -> tuple[Answer, ...]:
    def answer() -> Answer:
        drawn = _draw(layout, None, LIBRARY_KEY, target, Cue(), 0)
        query = Query(copies(layout, target.anchor), drawn.batch)
        return _complete(evaluate(layout, target, query, False), target)

    return (layout.constrain(zeros_of(answer)),) * count


def _blank(log: Any, size: tuple[int, int]) -> Array:
    return jnp.zeros((*size, *log.shape[2:]), log.dtype)
