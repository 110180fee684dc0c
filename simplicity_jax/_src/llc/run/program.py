"""Playing a tape as one loop, inside the caller's `jit`, `vmap`, `pmap` or `shard_map`."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from simplicity_jax._src.core.control import like, vary_like
from simplicity_jax._src.llc.gradients import LIBRARY_KEY
from simplicity_jax._src.llc.layout import Layout
from simplicity_jax._src.llc.run import applying
from simplicity_jax._src.llc.run.applying import Answers
from simplicity_jax._src.llc.run.operations import (
    Choice,
    Operation,
    blank_answers,
    operate,
    operations_of,
)
from simplicity_jax._src.llc.stages import NO_SLOT, Cue, Stage, State, Tape, Turn

Logs = dict[str, PyTree]  # by name, with the axes (chain, slot)


class _Row(NamedTuple):
    gate: Int[Array, ""]  # 0 for none, and then the survey's gates in order
    operation: Int[Array, ""]
    cue: Int[Array, " field"]


class _Progress(NamedTuple):
    state: State  # without the model and the data, which never change
    answers: Answers  # to the stage that is under way
    record: Logs
    spent: Int[Array, ""]  # gradients on each lane


def play_compiled(
    layout: Layout, tape: Tape, state: State, sizes: dict[str, tuple[int, int]]
) -> tuple[State, Logs, Float[Array, ""]]:
    """The last state, the record and the gradients spent. `sizes` gives each log's two axes."""
    stages = list(dict.fromkeys(stage for section in tape for stage in section.stages))
    operations = [operation for stage in stages for operation in operations_of(stage)]
    problem, gates = state["target"].problem, list(state["survey"].gates)

    def play(row: _Row, before: _Progress) -> _Progress:
        choice, cue = Choice(operations, row.operation), Cue(*row.cue)
        state = _with_problem(before.state, problem)
        found = operate(layout, choice, state, before.answers, cue, cue.count)
        record: Any = dict(before.record)
        for stage, log in found.logs.items():
            record[stage.log] = _write(record[stage.log], log, choice.concludes(stage), cue)
        spent = before.spent + found.spent
        return like(
            before, _Progress(_with_problem(found.state, None), found.answers, record, spent)
        )

    def play_if_open(before: _Progress, row: _Row) -> tuple[_Progress, None]:
        is_open = jnp.stack([True, *map(before.state["survey"].gates.get, gates)])[row.gate]
        # Unlike a branch, a loop of no turns also saves its work under vmap.
        turns = is_open.astype(np.int32)
        return jax.lax.fori_loop(0, turns, lambda _, now: play(row, now), before), None

    state, logs = _with_every_part(layout, stages, state)
    start = _Progress(
        _with_problem(state, None),
        blank_answers(layout, state["target"], max(len(stage.asks) for stage in stages)),
        {name: _blank_record(log, sizes[name]) for name, log in logs.items()},
        jnp.zeros((), np.int32),
    )
    end, _ = jax.lax.scan(play_if_open, vary_like(start, state), _rows(tape, operations, gates))
    spent = end.spent * float(layout.placement.num_lanes)
    return _with_problem(end.state, problem), end.record, spent


def _rows(tape: Tape, operations: Sequence[Operation], gates: Sequence[str]) -> _Row:
    """One for each operation of each row of the tape."""
    rows = []
    for section in tape:
        gate = [None, *gates].index(section.gate)
        places = [list(map(operations.index, operations_of(stage))) for stage in section.stages]
        for stage, *cue in section.rows.tolist():
            rows += [(gate, place, *cue) for place in places[stage]]
    table: Any = np.array(rows, np.int32)
    return _Row(table[:, 0], table[:, 1], table[:, 2:])


def _write(record: PyTree, log: PyTree, is_due: Any, cue: Cue) -> PyTree:
    """Every log is written at every row. One that is not due goes past the end, and is dropped."""

    def write(rows: Array, values: Array) -> Array:
        chains, steps = np.indices(values.shape[:2], sparse=True)
        slots = jnp.where(is_due & (steps < cue.count), cue.slot + steps, NO_SLOT)
        return rows.at[cue.first_chain + chains, slots].set(values, mode="drop")

    return jax.tree.map(write, record, log)


def _with_problem(state: State, problem: Any) -> State:
    return state | {"target": state["target"].replace(problem=problem)}


def _with_every_part(layout: Layout, stages: Sequence[Stage], state: State) -> tuple[State, Logs]:
    """A loop must carry from its start, as zeros, what any stage will add. And the logs' shapes."""
    cue, logs = Cue(*np.zeros(len(Cue()), np.int32)), dict[str, PyTree]()

    def outcome(stage: Stage, state: State) -> tuple[State, PyTree]:
        drawn = applying.draw_for(layout, LIBRARY_KEY, state["target"], cue, 0)
        answers = blank_answers(layout, state["target"], len(stage.asks))
        turn = Turn(cue, *vary_like((drawn, answers), state))
        return applying.conclude(layout, stage, state, turn)

    def kept_or_zeros(old: PyTree, new: PyTree) -> PyTree:
        if isinstance(new, dict) and hasattr(old, "replace"):  # some fields of a part
            return {name: kept_or_zeros(getattr(old, name), x) for name, x in new.items()}
        return vary_like(jax.tree.map(jnp.zeros_like, new), state) if old is None else old

    for stage in stages:
        changes, log = jax.eval_shape(functools.partial(outcome, stage), state)
        added = {name: kept_or_zeros(state.get(name), new) for name, new in changes.items()}
        state = applying.changed(state, added)
        logs |= {stage.log: log} if stage.log else {}
    return state, logs


def _blank_record(log: PyTree, size: tuple[int, int]) -> PyTree:
    return jax.tree.map(lambda x: jnp.zeros((*size, *x.shape[2:]), x.dtype), log)
