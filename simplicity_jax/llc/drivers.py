"""Running chains: from the host in a direct call, or as one program under a transformation.

Chains run in rounds of `layout.round_size`. Spare places in the last round are filled with
further chains, which are then dropped.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree
from tqdm.auto import tqdm

from simplicity_jax.llc import chain as moves
from simplicity_jax.llc.chain import Chain, Move, Problem, Record
from simplicity_jax.llc.checkpoint import Checkpointer
from simplicity_jax.llc.data import HostSource
from simplicity_jax.llc.layout import Layout
from simplicity_jax.llc.schedule import Segment

_NO_SEGMENT = Segment(0, 0, False, -1, -1)
# The random stream of each move that needs batches, and how many it needs.
_NEEDS: dict[Move, tuple[int, int]] = {
    moves.start: (moves.INIT, 1),
    moves.step_once: (moves.STEP, 1),
    moves.adapt: (moves.ADAPT, 2),
    moves.inspect: (moves.INSPECT, 2),
}


def _apply(
    move: Move, layout: Layout, problem: Problem, segment: Segment, chains: Any, fed: PyTree = None
) -> Any:
    spread = layout.placement.spread(lambda shared, task: move(*shared, *task))
    result = spread((problem, segment), (chains, fed))
    return layout.placement.gather(result) if move is moves.finish else layout.constrain(result)


@functools.cache
def _compiled_apply(in_place: bool, frugal: bool) -> Any:
    options = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"} if frugal else None
    donated = (4,) if in_place else ()
    return jax.jit(_apply, static_argnums=(0, 1), donate_argnums=donated, compiler_options=options)


@functools.partial(jax.jit, static_argnums=(1, 2))
def run_traced(problem: Problem, layout: Layout, num_chains: int) -> Record:
    schedule = problem.schedule
    segments = jax.tree.map(lambda *x: np.array(x), *schedule.segments(schedule.num_steps))

    def run_segment(chains: Chain, segment: Segment) -> tuple[Chain, None]:
        def when(due: Any, move: Move, chains: Chain) -> Chain:
            apply = functools.partial(_apply, move, layout, problem, segment)
            return jax.lax.cond(due, apply, lambda chains: chains, chains)

        if schedule.adapts:
            chains = when(segment.adapt, moves.adapt, chains)
        chains = _apply(moves.step_through, layout, problem, segment, chains)
        chains = when(segment.inspection >= 0, moves.inspect, chains)
        if schedule.thin:
            chains = when(segment.draw >= 0, moves.draw, chains)
        return chains, None

    def run_round(indices: Any) -> Record:
        chains = _apply(moves.start, layout, problem, _NO_SEGMENT, indices)
        chains, _ = jax.lax.scan(run_segment, chains, segments)
        return _apply(moves.finish, layout, problem, _NO_SEGMENT, chains)

    records = jax.lax.map(run_round, _rounds(layout, num_chains))
    return jax.tree.map(
        lambda x: x.reshape(math.prod(x.shape[:2]), *x.shape[2:])[:num_chains], records
    )


def run_from_host(
    problem: Problem,
    layout: Layout,
    num_chains: int,
    feed: HostSource | None,
    checkpointer: Checkpointer | None,
    progress: bool,
) -> Record:
    schedule = problem.schedule
    rounds = _rounds(layout, num_chains)
    stepwise = layout.stepwise or feed is not None

    def apply(move: Move, segment: Segment, chains: Any, indices: np.ndarray) -> Any:
        fed = None
        if feed is not None and move in _NEEDS:
            step = segment.stop if move is moves.inspect else segment.start
            fed = _fetch(feed, problem, indices, step, *_NEEDS[move])
        call = _compiled_apply(move not in (moves.start, moves.finish), layout.frugal)
        return call(move, layout, problem, segment, chains, fed)

    def run_segment(segment: Segment, chains: Chain, indices: np.ndarray) -> Chain:
        if segment.adapt:
            chains = apply(moves.adapt, segment, chains, indices)
        if stepwise:
            for step in range(segment.start, segment.stop):
                chains = apply(moves.step_once, segment._replace(start=step), chains, indices)
        else:
            chains = apply(moves.step_through, segment, chains, indices)
        if segment.inspection >= 0:
            chains = apply(moves.inspect, segment, chains, indices)
        if segment.draw >= 0:
            chains = apply(moves.draw, segment, chains, indices)
        return jax.block_until_ready(chains)

    segments = schedule.segments(
        min(layout.longest_segment, 25 if stepwise else schedule.num_steps)
    )
    records: list[Record] = []
    chains, done = apply(moves.start, _NO_SEGMENT, rounds[0], rounds[0]), 0
    if checkpointer is not None:
        finish = functools.partial(apply, moves.finish, _NO_SEGMENT, indices=rounds[0])
        records, chains, done = checkpointer.resume(chains, finish)
    first_round = len(records)
    with tqdm(
        total=len(rounds) * schedule.num_steps,
        initial=first_round * schedule.num_steps + (segments[done - 1].stop if done else 0),
        desc="LLC",
        unit="step",
        delay=3,
        mininterval=1,
        leave=False,
        disable=not progress or jax.process_index() > 0,
    ) as bar:
        for indices in rounds[first_round:]:
            if chains is None:
                chains = apply(moves.start, _NO_SEGMENT, indices, indices)
            for segment in segments[done:]:
                chains, done = run_segment(segment, chains, indices), done + 1
                bar.update(segment.stop - segment.start)
                if checkpointer is not None:
                    last = done == len(segments) and len(records) == len(rounds) - 1
                    checkpointer.offer(records, chains, done, len(segments), force=last)
            records.append(apply(moves.finish, _NO_SEGMENT, chains, indices))
            chains, done = None, 0
    return _join(records, num_chains)


@functools.partial(jax.jit, static_argnums=1)
def _join(records: list[Record], num_chains: int) -> Record:
    return jax.tree.map(lambda *x: jnp.concatenate(x)[:num_chains], *records)


def _rounds(layout: Layout, num_chains: int) -> np.ndarray:
    count = math.ceil(num_chains / layout.round_size)
    return np.arange(count * layout.round_size, dtype=np.int32).reshape(count, -1)


_stream_keys = jax.jit(moves.stream_keys, static_argnums=2)


def _fetch(
    feed: HostSource, problem: Problem, indices: np.ndarray, step: int, stream: int, count: int
) -> PyTree:
    """Each chain's own batches, stacked along a leading chain axis."""
    # A copy of the key on this host alone, since the mesh may span several.
    key = jax.random.wrap_key_data(
        jax.device_get(jax.random.key_data(problem.key)), impl=jax.random.key_impl(problem.key)
    )
    per_chain = []
    for index in indices:
        keys = _stream_keys(key, index, stream, step)
        per_chain.append(tuple(feed.sample(keys[1 + number]) for number in range(count)))
    return jax.tree.map(lambda *x: np.stack(x), *per_chain)
