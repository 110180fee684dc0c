"""The one loop that runs chains: from the host or compiled, inside or outside the caller's jit."""

import functools
import itertools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jaxtyping import Array, Float, Int, PyTree

from simplicity_jax._src.core.control import for_each, is_traced, when, zeros_of
from simplicity_jax._src.core.devices import vary_like
from simplicity_jax._src.llc.chains import moves
from simplicity_jax._src.llc.chains.evaluations import Performer, origins
from simplicity_jax._src.llc.chains.inspection import PARTS, Inspection
from simplicity_jax._src.llc.chains.layout import Layout
from simplicity_jax._src.llc.chains.moves import Log, Problem, Ticket, Walker
from simplicity_jax._src.llc.chains.schedule import BLOCK, NO_SLOT, Schedule, Segment
from simplicity_jax._src.llc.chains.sink import Sink
from simplicity_jax._src.objective.data import Feed


class Record(NamedTuple):
    """What is kept of the chains."""

    trace: Float[Array, "chain step"]
    baseline: Float[Array, " chain"]  # mean of L(w*) over the chain's batches
    inspections: Inspection  # each field is (chain, inspection)
    observables: dict[str, PyTree]
    evaluations: Float[Array, " chain"]
    tuned: dict[str, Array]


class Chains(struct.PyTreeNode):
    """A round of chains, of which the first `count` are real and the rest fill it up."""

    index: Int[Array | np.ndarray, " chain"]
    walkers: Walker | None  # None once finished
    record: Record
    step: int = struct.field(pytree_node=False)
    count: int = struct.field(pytree_node=False)


class Run:
    """Starts, advances and finishes rounds of chains.

    The programs that hold the model never see the record, so they serve runs of any length.
    """

    def __init__(
        self,
        problem: Problem,
        layout: Layout,
        schedule: Schedule,
        feed: Feed,
        sink: Sink | None = None,
    ) -> None:
        self.problem, self.layout, self.schedule = problem, layout, schedule
        self._sink, self._recorded = sink, problem.replace(observables={}) if sink else problem
        self._stepper = _Stepper(problem, layout, feed)

    def start(self, index: Int[Array | np.ndarray, " chain"], count: int) -> Chains:
        problem, layout = self.problem, self.layout
        walkers = self._stepper.start(index) if layout.stepwise else _start(layout, problem, index)
        record = _blank_record(layout, self.schedule, self._recorded)
        walkers, record = vary_like((walkers, record), problem.key)
        return Chains(index, walkers, record, step=0, count=count)

    def advance(self, chains: Chains, steps: int) -> Chains:
        """Up to `steps` more steps. The chains that go in are used up."""
        layout, stop = self.layout, min(chains.step + steps, self.schedule.num_steps)

        def run_page(carry: tuple[Walker, Record], page: Segment) -> tuple[Walker, Record]:
            if layout.stepwise:
                page = Segment(*(field[0] for field in page))
                walkers, logs = self._stepper.run(chains.index, carry[0], page)
            else:
                given = layout, self.problem, chains.index, carry[0], page
                walkers, logs = layout.placement.call(_run_page, *given)
            if self._sink:
                logs = [self._hand_on(self._sink, chains, page, log) for log in logs]
            return walkers, _note(layout, carry[1], page, logs)

        pages = self.schedule.pages(chains.step, stop, 1 if layout.stepwise else BLOCK, layout.page)
        traced = not layout.stepwise and is_traced(self.problem, chains)
        walkers, record = for_each(run_page, (chains.walkers, chains.record), pages, traced)
        return chains.replace(walkers=walkers, record=record, step=stop)

    def _hand_on(self, sink: Sink, chains: Chains, page: Segment, log: Log) -> Log:
        slots = np.atleast_1d(page.draw)
        if log.observables is not None and np.any(slots != NO_SLOT):
            drawn = jax.device_get(log.observables)
            drawn = jax.tree.map(lambda x: x[None], drawn) if self.layout.stepwise else drawn
            for at in itertools.product(np.flatnonzero(slots != NO_SLOT), range(chains.count)):
                values = jax.tree.map(operator.itemgetter(at), drawn)
                sink.write(int(chains.index[at[1]]), int(slots[at[0]]), values)
        return log._replace(observables=None)

    def finish(self, chains: Chains) -> Chains:
        assert chains.walkers is not None
        given = self.layout, self.problem, chains.walkers.state, chains.record
        record = self.layout.placement.call(_finish, *given, mixes_tasks=True)
        return chains.replace(walkers=None, record=record)

    def outline(self) -> tuple[Chains, Chains]:
        """The shapes of a running and of a finished round, with nothing computed."""
        index = np.zeros(self.layout.round_size, np.int32)
        tickets = self._stepper.first_tickets(index)
        walkers = jax.eval_shape(self._stepper.initialise, tickets)
        record = _blank_record.eval_shape(self.layout, self.schedule, self._recorded)
        running = Chains(index, walkers, record, 0, 0)
        return running, jax.eval_shape(self.finish, running)


class _Stepper:
    """Runs one segment. Its conditions are plain values on the host, and else traced."""

    def __init__(self, problem: Problem, layout: Layout, feed: Feed = None) -> None:
        self._problem, self._layout, self._feed = problem, layout, feed
        self._perform = Performer(problem, layout)
        self._draws = problem.target.objective.data.replace(source=None)

    def start(self, index: Any) -> Walker:
        return self.initialise(self.first_tickets(index))

    def first_tickets(self, index: Any) -> Ticket:
        ticket = self._tickets(index, Segment(*np.zeros(5, np.int32)), moves.INIT)[0]
        return self._fed(ticket._replace(batches=ticket.batches[:1]), 0)

    def initialise(self, tickets: Ticket) -> Walker:
        walkers = Walker(origins(self._layout, self._problem.target.objective), None)
        return self._perform(moves.init, np.int32(0), walkers, tickets)[0]

    def run(self, index: Any, walkers: Walker, segment: Segment) -> tuple[Walker, list[Log]]:
        problem, layout, logs = self._problem, self._layout, []
        before, steps, after = self._tickets(index, segment, moves.ADAPT)

        def if_due(due: Any, act: Any, *changed: str) -> Walker:
            moved, log = self._if(due, act, walkers, changed)
            logs.append(log)
            return moved

        def observe(walkers: Walker) -> tuple[Walker, Log]:
            return walkers, layout.apply((moves.observe,), problem, walkers.position)

        if problem.observables:
            walkers = if_due(segment.draw != NO_SLOT, observe)
        if problem.sampler.adapts:
            adapt = self._move(moves.adapt, segment.start, before)
            walkers = if_due(segment.adapt != 0, adapt, "state")
        if layout.stepwise:
            walkers = if_due(True, self._move(moves.step, segment.start, steps))
        elif layout.fixed_count:
            block = functools.partial(self._whole_block, segment, steps)
            walkers = if_due(segment.start < segment.stop, block, *Walker._fields)
        else:
            walkers, log = self._part_of_block(segment, steps, walkers)
            logs.append(log)
        for parts in [(part,) for part in PARTS] if layout.frugal else [PARTS]:
            inspect = self._move(moves.inspect(parts), segment.stop, after)
            walkers = if_due(segment.inspection != NO_SLOT, inspect)
        return walkers, logs

    def _whole_block(self, segment: Segment, tickets: Ticket, walkers: Walker) -> Any:
        """Steps past the segment's end are computed and dropped."""

        def take(walkers: Walker, i: Any) -> tuple[Walker, Log]:
            moved, log = self._step(segment, tickets, i, walkers)
            return optax.tree.where(segment.start + i < segment.stop, moved, walkers), log

        return jax.lax.scan(take, walkers, np.arange(BLOCK, dtype=np.int32))

    def _part_of_block(self, segment: Segment, tickets: Ticket, walkers: Walker) -> Any:
        step = jax.jit(functools.partial(self._step, segment, tickets))  # traced once

        def take(i: Array, carry: tuple[Walker, Log]) -> tuple[Walker, Log]:
            moved, log = vary_like(step(i, carry[0]), walkers)
            return moved, jax.tree.map(lambda rows, x: rows.at[i].set(x), carry[1], log)

        one = step.eval_shape(segment.start, walkers)[1]
        blank = jax.tree.map(lambda x: jnp.zeros((BLOCK, *x.shape), x.dtype), one)
        count = segment.stop - segment.start
        return jax.lax.fori_loop(0 * count, count, take, (walkers, vary_like(blank, walkers)))

    def _step(self, segment: Segment, tickets: Ticket, i: Array, walkers: Walker) -> Any:
        ticket = jax.tree.map(lambda x: x[:, i], tickets)
        return self._move(moves.step, segment.start + i, ticket)(walkers)

    def _move(self, move: moves.Move, step: Any, tickets: Ticket) -> Any:
        return lambda walkers: self._perform(move, step, walkers, self._fed(tickets, step))

    def _if(self, due: Any, act: Any, walkers: Walker, changed: tuple[str, ...]) -> Any:
        if self._layout.stepwise:
            return act(walkers) if due else (walkers, Log())

        def fields(walkers: Walker) -> dict[str, PyTree]:  # a branch copies all that it returns
            return {name: getattr(walkers, name) for name in changed}

        @jax.jit  # traced once, for its shapes and for its branch
        def branch(walkers: Walker) -> tuple[dict[str, PyTree], Log]:
            moved, log = act(walkers)
            return fields(moved), log

        idle = fields(walkers), vary_like(zeros_of(branch, walkers)[1], walkers)
        new, log = when(due, lambda: vary_like(branch(walkers), walkers), lambda: idle)
        return walkers._replace(**new), log

    def _tickets(self, index: Any, segment: Segment, stream: int) -> tuple[Ticket, Ticket, Ticket]:
        call = moves.draw_tickets, 1 if self._layout.stepwise else BLOCK
        shared = self._problem.key, self._draws, Segment(*segment[:2], None, None, None), stream
        return self._layout.apply(call, shared, index)

    def _fed(self, tickets: Ticket, step: Any) -> Ticket:
        if (feed := self._feed) is None:
            return tickets
        placement = self._layout.placement
        batches = placement.call(placement.gather, tickets.batches, mixes_tasks=True)
        filled = (feed.fill(batch, int(step) + i) for i, batch in enumerate(batches))
        return tickets._replace(batches=tuple(filled))


@functools.partial(jax.jit, static_argnums=0)
def _start(layout: Layout, problem: Problem, index: Any) -> Walker:
    return _Stepper(problem, layout).start(index)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=3)
def _run_page(layout: Layout, problem: Problem, index: Any, walkers: Walker, page: Segment) -> Any:
    run = functools.partial(_Stepper(problem, layout).run, index)
    walkers, logs = jax.lax.scan(run, walkers, page)
    return layout.constrain(walkers), logs


@functools.partial(jax.jit, static_argnums=(0, 1))
def _blank_record(layout: Layout, schedule: Schedule, problem: Problem) -> Record:
    def zeros(*shape: int, dtype: Any = problem.target.nbeta.dtype) -> Array:
        return jnp.zeros((layout.round_size, *shape), dtype)

    drawn = jax.eval_shape(moves.observe, problem, problem.target.objective.origin).observables
    draws = jax.tree.map(lambda x: zeros(len(schedule.draw_steps), *x.shape, dtype=x.dtype), drawn)
    inspections = Inspection(*[zeros(len(schedule.inspection_steps))] * len(Inspection._fields))
    record = Record(zeros(schedule.num_steps), zeros(), inspections, draws, zeros(dtype=float), {})
    return layout.constrain(record)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _note(layout: Layout, record: Record, page: Segment, logs: list[Log]) -> Record:
    """Logs lead with the axes (segment, chain), or those of steps with (segment, step, chain)."""
    page, chains = Segment(*map(jnp.atleast_1d, page)), layout.round_size

    def write(slots: Array, buffers: PyTree, values: PyTree) -> PyTree:
        def write_one(buffer: Array, value: Array) -> Array:
            value = value.reshape(slots.size, chains, *buffer.shape[2:]).swapaxes(0, 1)
            return buffer.at[:, slots.ravel()].set(value, mode="drop")

        return buffers if values is None else jax.tree.map(write_one, buffers, values)

    def select(buffer: Array, value: Array) -> Array:
        """As `write`, for a short buffer. A scatter is slow to compile."""
        hits = page.inspection[:, None] == np.arange(buffer.shape[1])
        return jnp.where(hits.any(0), value.reshape(-1, chains)[hits.argmax(0)].T, buffer)

    for log in logs:
        spent = log.evaluations
        if log.excess is not None:
            steps = page.start[:, None] + np.arange(1 if layout.stepwise else BLOCK)
            taken = (steps < page.stop[:, None]).reshape(-1, 1)
            gain = jnp.sum(log.baseline.reshape(-1, chains) - record.baseline, 0, where=taken)  # type: ignore[union-attr]
            spent = spent.reshape(-1, chains) * taken  # type: ignore[union-attr]
            record = record._replace(
                trace=write(
                    jnp.where(taken[:, 0], steps.ravel(), NO_SLOT), record.trace, log.excess
                ),
                baseline=record.baseline + gain / page.stop[-1],
            )
        seen = {
            k: select(getattr(record.inspections, k), x) for k, x in (log.inspection or {}).items()
        }
        record = record._replace(
            inspections=record.inspections._replace(**seen),
            observables=write(page.draw, record.observables, log.observables),
            evaluations=record.evaluations
            + (spent is not None and spent.reshape(-1, chains).sum(0)),
        )
    return layout.constrain(record)


@functools.partial(jax.jit, static_argnums=0)
def _finish(layout: Layout, problem: Problem, states: PyTree, record: Record) -> Record:
    tuned = jax.vmap(problem.sampler.report, axis_size=layout.round_size)(states)
    evaluations = record.evaluations + tuned.pop("gradient_evaluations", 0)
    return layout.placement.gather(record._replace(tuned=tuned, evaluations=evaluations))
