"""Making a move with one compiled copy of the model's gradient, however many it asks for.

XLA compiles a function again at every place that calls it. So a move is first played without
answers, to list its requests. Each request is then worked out from the answers before it and sent
to the one gradient, and the move is played a last time with all the answers.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array, PyTree

from simplicity_jax._src.core.control import for_each, is_traced, when, zeros_of
from simplicity_jax._src.core.devices import vary_like
from simplicity_jax._src.core.keys import as_key
from simplicity_jax._src.llc.chains import moves
from simplicity_jax._src.llc.chains.layout import Layout
from simplicity_jax._src.llc.chains.moves import Log, Move, Problem, Static, Ticket, Walker
from simplicity_jax._src.llc.target import LocalView
from simplicity_jax._src.objective.data import Batch
from simplicity_jax._src.objective.model import Weights
from simplicity_jax._src.objective.objective import Losses, Objective

Answer = tuple[Losses, Weights]
Shared = tuple[Problem, Any]  # and the step


class Request(NamedTuple):
    at_position: bool
    at_origin: bool
    batch: int
    optional: bool  # needed only if control variates turn out to be used


def evaluate(
    layout: Layout, objective: Objective, positions: Weights, batches: Batch, shares: Any = None
) -> Answer:
    if shares is None:
        size = objective.data.batch_size
        shares = np.full((layout.round_size, size), 1 / size, jnp.result_type(float))
    return layout.apply((Objective.gradient,), objective, positions, batches, shares)


def origins(layout: Layout, objective: Objective) -> Weights:
    """w*, once for each chain."""
    return layout.apply((_first,), objective.origin, np.zeros(layout.round_size, np.int32))


def for_each_chain(layout: Layout, batch: Batch) -> Batch:
    xp: Any = jnp if is_traced(batch) else np
    copies = jax.tree.map(lambda x: xp.repeat(xp.asarray(x)[None], layout.round_size, 0), batch)
    return layout.constrain(copies)


class Performer:
    def __init__(self, problem: Problem, layout: Layout) -> None:
        self._problem, self._layout = problem, layout
        self._requests: dict[Move, tuple[Request, ...]] = {}

    def __call__(self, move: Move, step: Any, walkers: Walker, tickets: Ticket) -> Any:
        layout, shared, answers = self._layout, (self._problem, step), None
        # A small model's step is quicker with its gradients fused into it.
        if layout.stepwise or layout.large_program or move not in (moves.step, moves.init):
            if move not in self._requests:
                self._requests[move] = _list.eval_shape(move, shared, walkers, tickets).value
            answers = self._answer(move, shared, walkers, tickets)
        return layout.apply((_complete, move), shared, walkers, tickets, answers, own=True)

    def _answer(self, move: Move, shared: Shared, walkers: Walker, tickets: Ticket) -> Any:
        layout, target, requests = self._layout, self._problem.target, self._requests[move]
        gradient = functools.partial(evaluate, layout, target.objective)

        def question(i: int, answers: Sequence[Answer]) -> tuple[Weights, Batch]:
            if requests[i].at_position:
                positions = walkers.position
            elif requests[i].at_origin:
                positions = origins(layout, target.objective)
            else:
                positions = layout.apply((_position, move), shared, walkers, tickets, answers[:i])
            return positions, tickets.batches[requests[i].batch]

        if layout.stepwise:
            answers: list[Answer] = []
            for i in range(len(requests)):
                answers.append(gradient(*question(i, answers)))
            return answers
        if len(requests) < 2:
            return None

        def unstack(stacked: Answer) -> list[Answer]:
            each = [jax.tree.map(lambda x, i=i: x[i], stacked) for i in range(len(requests))]
            return layout.constrain(each)

        def answer_next(stacked: Answer, row: tuple[Array, Array]) -> Answer:
            branches = [lambda i=i: question(i, unstack(stacked)) for i in range(len(requests))]
            used = target.reference.use_gradient
            needed = used is None or used | ~row[1]
            answer = when(
                needed, lambda: gradient(*jax.lax.switch(row[0], branches)), lambda: blank
            )
            return jax.tree.map(lambda old, new: old.at[row[0]].set(new), stacked, answer)

        blank = vary_like(zeros_of(gradient, walkers.position, tickets.batches[0]), walkers)
        stacked = jax.tree.map(lambda x: jnp.broadcast_to(x, (len(requests), *x.shape)), blank)
        rows = np.arange(len(requests)), np.array([request.optional for request in requests])
        return unstack(for_each(answer_next, stacked, rows, traced=True))


def _play(
    move: Move, shared: Shared, walker: Walker, ticket: Ticket, answers: Sequence[Answer] | None
) -> tuple[tuple[Walker, Log], list[tuple[Weights, Request]]]:
    """One chain's move and its requests. With `answers=None` it takes its own gradients."""
    (problem, step), asked, home = shared, [], get_opaque_trace_state()
    objective = problem.target.objective

    def ask(position: Weights, batch: int, needed: Any) -> Answer:
        compute = functools.partial(objective.gradient, position, ticket.batches[batch])

        def blank() -> Answer:
            return vary_like(zeros_of(compute), walker)

        # A request from inside a sampler's own loop cannot be lifted out of it.
        if answers is None or get_opaque_trace_state() != home:
            return when(needed, compute, blank)
        where = position is walker.position, position is objective.origin
        asked.append((position, Request(*where, batch, needed is not True)))
        return answers[len(asked) - 1] if len(asked) <= len(answers) else blank()

    lengths = problem.lengths.value if isinstance(problem.lengths, Static) else problem.lengths
    local = LocalView(problem.target, walker.position, ticket.batches, ask, step, lengths)
    return move(problem.sampler, as_key(ticket.key), walker, local), asked


@functools.partial(jax.jit, static_argnums=0)
def _list(move: Move, shared: Shared, walkers: Walker, tickets: Ticket) -> Static:
    walker, ticket = jax.tree.map(lambda x: x[0], (walkers, tickets))
    return Static(tuple(request for _, request in _play(move, shared, walker, ticket, [])[1]))


def _position(move: Move, shared: Shared, walker: Walker, ticket: Ticket, answers: Any) -> Weights:
    """Where the first request that has no answer yet asks for a gradient."""
    position, _ = _play(move, shared, walker, ticket, answers)[1][len(answers)]
    return optax.tree.cast_like(position, walker.position)


def _complete(move: Move, *args: Any) -> tuple[Walker, Log]:
    return _play(move, *args)[0]


def _first(shared: PyTree, _: Any) -> PyTree:
    return shared
