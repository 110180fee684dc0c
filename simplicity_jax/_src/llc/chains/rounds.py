"""Running any number of chains, a round of `layout.round_size` at a time."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

from simplicity_jax._src.core.keys import is_key
from simplicity_jax._src.llc.chains.checkpoint import Checkpointer
from simplicity_jax._src.llc.chains.layout import Layout
from simplicity_jax._src.llc.chains.loop import Chains, Record, Run
from simplicity_jax._src.llc.chains.moves import Problem
from simplicity_jax._src.llc.chains.schedule import Schedule

_BAR_DELAY = 3  # seconds


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def run_traced(problem: Problem, layout: Layout, schedule: Schedule, num_chains: int) -> Record:
    run, size = Run(problem, layout, schedule, None), layout.round_size

    def run_round(index: Any) -> Record:
        return run.finish(run.advance(run.start(index, size), schedule.num_steps)).record

    indices = np.arange(num_chains + -num_chains % size, dtype=np.int32)
    records = jax.lax.map(run_round, indices.reshape(-1, size))
    return jax.tree.map(lambda x: x.reshape(len(indices), *x.shape[2:])[:num_chains], records)


def run_directly(
    run: Run,
    num_chains: int,
    checkpointer: Checkpointer | None,
    bar: tqdm,
    is_enough: Callable[[Record, int], bool],
) -> tuple[Record, int]:
    """A record of NumPy arrays, and the step at which it ends.

    The host waits only to save, to feed data, or to ask at an early stop whether it `is_enough`.
    """
    groups = checkpointer.resume(run) if checkpointer else []
    bar.update(sum(chains.count * chains.step for chains in groups))
    reached = max((chains.step for chains in groups), default=0)
    was_over = sum(chains.count for chains in groups if chains.walkers is None) == num_chains
    for stop in (stop for stop in run.schedule.stops if stop >= reached):
        groups = _bring_to(stop, run, groups, num_chains, checkpointer, bar)
        ended = [chains if chains.walkers is None else run.finish(chains) for chains in groups]
        parts = [jax.tree.map(lambda x, c=c: np.asarray(x)[: c.count], c.record) for c in ended]
        record = jax.tree.map(lambda *parts: np.concatenate(parts), *parts)
        if was_over or stop == run.schedule.num_steps or is_enough(record, stop):
            break
    if checkpointer and not was_over:
        checkpointer.save(ended)
    return record, stop


def _bring_to(
    stop: int,
    run: Run,
    groups: list[Chains],
    num_chains: int,
    checkpointer: Checkpointer | None,
    bar: tqdm,
) -> list[Chains]:
    """Every chain at `stop`. `groups` is used up."""
    size, stride, is_last = run.layout.round_size, run.layout.stride, stop == run.schedule.num_steps
    there: list[Chains] = []
    while (done := sum(chains.count for chains in there)) < num_chains:
        if not groups:
            chains = run.start(done + np.arange(size, dtype=np.int32), min(size, num_chains - done))
        elif (chains := groups.pop(0)).walkers and isinstance(chains.record.trace, np.ndarray):
            chains, groups[:0] = _take_round(run.layout, chains)
        while (step := chains.step) < stop:
            chains = run.advance(chains, min(stride - step % stride, stop - step))
            bar.set_postfix_str("", refresh=False)
            bar.update((chains.step - step) * chains.count)
            if is_last and chains.step == stop:
                chains = run.finish(chains)  # which frees its memory for the next round
            is_over = chains.walkers is None and done + chains.count == num_chains
            if checkpointer and not is_over and checkpointer.is_due():
                checkpointer.save([*there, chains, *groups])
        there.append(chains)
    return there


@contextlib.contextmanager
def progress_bar(total: int, shown: bool) -> Iterator[tqdm]:
    hidden = not shown or jax.process_index() > 0
    options = {"delay": _BAR_DELAY, "mininterval": 1, "leave": False, "postfix": "compiling"}
    with tqdm(total=total, desc="LLC", unit="step", disable=hidden, **options) as bar:
        # Nothing else updates the bar until the first steps have compiled.
        (reveal := threading.Timer(_BAR_DELAY + 0.1, bar.update, [0])).start()
        try:
            yield bar
        finally:
            reveal.cancel()


def _take_round(layout: Layout, stored: Chains) -> tuple[Chains, list[Chains]]:
    """The first of some restored chains, on their devices, and the others."""
    count = min(layout.round_size, stored.count)
    rows = np.minimum(np.arange(layout.round_size), count - 1)
    first = jax.tree.map(lambda x: x[rows], stored).replace(count=count)

    def place(x: Any, sharding: Any) -> jax.Array:
        if is_key(x):  # newer JAX does not move typed keys to other hosts
            words = place(np.asarray(jax.random.key_data(x)), sharding)
            return jax.random.wrap_key_data(words, impl=jax.random.key_impl(x))
        if sharding is None:
            return jnp.array(x)
        return jax.make_array_from_callback(x.shape, sharding, lambda part: x[part])

    others = jax.tree.map(lambda x: x[count:], stored).replace(count=stored.count - count)
    placed = jax.tree.map(place, first, layout.shardings(first)).replace(index=first.index)
    return placed, [others] if others.count else []
