"""The one loop of a run: a block of steps, then a look at the log.

A direct call loops in Python over two compiled functions. Inside a caller's transformation, the
same code is one `while_loop`.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from simplicity_jax._src.core.checks import Scalar, check_size
from simplicity_jax._src.core.control import repeat_while, update_if
from simplicity_jax._src.llc import chains, fixed
from simplicity_jax._src.llc.layout import Layout
from simplicity_jax._src.llc.plan import Plan
from simplicity_jax._src.llc.schedule import Clock, Schedule
from simplicity_jax._src.llc.target import Controls, Log, Rows, Target, draw_batch
from simplicity_jax._src.objective.data import Batch
from simplicity_jax._src.objective.model import Weights
from simplicity_jax._src.samplers.adaptive import Adaptive


class Sink(Protocol):
    """Takes observables as they are drawn, so that they need no memory."""

    def open(
        self, schedule: Schedule, num_chains: int, run: str | None, reached: Sequence[int]
    ) -> bool:
        """Whether the draws are all there that came before the steps `reached`.

        `run` names a run that has checkpoints, and `reached` has a step for each chain in the one
        that it resumes. Where draws are missing, the caller starts the chains again.
        """

    def write(self, chain: int, draw: int, values: dict[str, PyTree]) -> None:
        """A resumed run writes again what came after its checkpoint."""


class Streamed(dict[str, Callable[[Any], Any]]):
    """`observables` for `estimate_llc`, with where their draws go."""

    def __init__(self, observables: Mapping[str, Callable[[Any], Any]], sink: Sink) -> None:
        super().__init__(observables)
        self.sink = sink


class Summed(dict[str, Callable[[Any], Any]]):
    """`observables` of which only sums are kept: over stretches of a chain, weighted by time."""

    stretches = 8


class Progress(NamedTuple):
    """All that changes in a run."""

    chains: Any  # on the devices, by group
    clock: Clock
    log: Rows
    draws: dict[str, PyTree]  # (chain, draw, ...)
    inherited: Any  # for each chain, the steps whose log and draws an older release made


class Ending(NamedTuple):
    """What is needed of the chains once they have stopped. The points are the first group's."""

    mode: Weights
    cold: Weights
    hot: Weights
    finite_gradient: Array
    felt: Array
    tuned: dict[str, Array]


class Run:
    def __init__(self, plan: Plan, target: Target, dimension: Scalar, sink: Sink | None) -> None:
        self.plan, self.target, self._dimension, self._sink = plan, target, dimension, sink
        self._call, self._gamma = plan.layout.call, self._on_host(target.localization)
        self._ahead: dict[int, Batch] = {}  # batches from the host, by the step that they begin at

    def start(self, rows: Weights | None = None, clock: Clock | None = None) -> Progress:
        """`rows` has the axes (group, row), or broadcasts to them. By default all are at w*."""
        plan, schedule = self.plan, self.plan.schedule
        controls = schedule.controls(schedule.start(), plan.layout.block)
        clock = clock or schedule.start()
        begun = self._call(_start, self.target, controls, rows, self._fed(controls))
        shape = len(Log._fields), plan.num_chains, schedule.num_steps + plan.layout.block
        log = (jnp if plan.traced else np).full(shape, np.nan, self.target.nbeta.dtype)
        return Progress(begun, clock, log, self._blank_draws(), np.zeros(plan.num_chains, np.int32))

    def play(self, progress: Progress, after_block: Callable[[Progress], Any] | None) -> Progress:
        def body(progress: Progress) -> Progress:
            progress = self.advance(progress)
            if after_block:
                after_block(progress)
            return progress

        with np.errstate(all="ignore"):  # of NaN, which the status reports
            return repeat_while(lambda x: x.clock.step < x.clock.stop, body, progress, self.target)  # type: ignore[no-any-return]

    def advance(self, progress: Progress) -> Progress:
        plan, target, schedule = self.plan, self.target, self.plan.schedule
        if plan.observables:
            progress = update_if(schedule.draws(progress.clock)[0], self._record, progress)
        controls = schedule.controls(clock := progress.clock, plan.layout.block)
        given = progress.chains, target, controls, self._fed(controls)
        later = controls._replace(step=controls.step + controls.count)
        wanted = plan.feed and self._call(_draw_batches, target, later)
        moved, rows = self._call(_block, *given, donates=True, seldom=False)
        if plan.feed and wanted:  # while the devices are busy
            self._ahead = {int(later.step): plan.feed.fill(wanted)}
        log = self._write(progress, rows)
        clock = clock._replace(step=clock.step + controls.count)
        looks = clock.step == clock.next_look

        def refit(moved: Any) -> Any:
            return self._call(_refit, moved, target, donates=True)

        if plan.is_adaptive:
            moved = update_if(looks & controls.learns, refit, moved)
        judge = None
        if plan.is_adaptive or schedule.precision:
            judge = functools.partial(schedule.judge, log, self._dimension, self._gamma)
        clock = update_if(looks, functools.partial(schedule.look, judge=judge), clock)
        return progress._replace(chains=moved, clock=clock, log=log)

    def end(self, progress: Progress) -> Ending:
        return self._call(_end, self.target, progress.chains)  # type: ignore[no-any-return]

    def observe(self, point: Weights) -> dict[str, PyTree]:
        watched = self.plan.observables
        return self._call(_observe_at, self.target.objective, watched, point) if watched else {}

    def _write(self, progress: Progress, rows: Rows) -> Rows:
        """What a short block leaves blank, the next one fills."""
        step, rows = progress.clock.step, self._on_host(rows)[:, : self.plan.num_chains]
        if self.plan.traced:
            return jax.lax.dynamic_update_slice_in_dim(progress.log, rows, step, 2)
        is_new = step + np.arange(rows.shape[2]) >= progress.inherited[:, None]
        np.copyto(np.asarray(progress.log)[..., step : step + rows.shape[2]], rows, where=is_new)
        return progress.log

    def _record(self, progress: Progress) -> Progress:
        plan, number = self.plan, self.plan.schedule.draws(progress.clock)[1]
        found = self._on_host(
            self._call(_observe, self.target, plan.observables, progress.chains, seldom=False)
        )
        if plan.schedule.stretches:
            return progress._replace(draws=self._added(progress, number, found))
        if plan.traced:
            write = lambda old, new: old.at[:, number].set(new[: plan.num_chains])  # noqa: E731
            return progress._replace(draws=jax.tree.map(write, progress.draws, found))
        for chain in np.flatnonzero(progress.clock.step >= progress.inherited).tolist():
            values = jax.tree.map(lambda x, chain=chain: x[chain], found)
            if self._sink:
                self._sink.write(chain, int(number), values)
            for old, new in zip(*map(jax.tree.leaves, (progress.draws, values)), strict=False):
                old[chain, number] = new
        return progress

    def _added(self, progress: Progress, number: Any, found: PyTree) -> PyTree:
        schedule, step, xp = (
            self.plan.schedule,
            progress.clock.step,
            progress.log.__array_namespace__(),
        )
        time = xp.where(step > 0, Log(*progress.log).weight[:, step - 1], 0)
        stretch = number // -(-len(schedule.draw_steps) // schedule.stretches)
        shares = time[:, None] * (np.arange(schedule.stretches) == stretch)

        def add(sums: Array, new: Array) -> Array:
            return sums + xp.einsum("cs,c...->cs...", shares, new[: len(sums)]).astype(sums.dtype)  # type: ignore[no-any-return]

        return jax.tree.map(add, progress.draws, found)

    def _blank_draws(self) -> dict[str, PyTree]:
        plan, xp = self.plan, jnp if self.plan.traced else np
        if self._sink or not plan.observables:
            return {}
        shapes = jax.eval_shape(self.observe, self.target.objective.origin)
        sizes = {"num_chains": plan.num_chains, "draws": plan.schedule.num_records}
        for name, tree in shapes.items():
            size = sum(x.size for x in jax.tree.leaves(tree))
            check_size(33, **sizes, **{f"the size of observables[{name!r}]": size})
        return jax.tree.map(lambda x: xp.zeros((*sizes.values(), *x.shape), x.dtype), shapes)  # type: ignore[no-any-return]

    def _fed(self, controls: Controls) -> Batch | None:
        if (feed := self.plan.feed) is None:
            return None
        ahead = self._ahead.pop(int(controls.step), None)
        return ahead or feed.fill(self._call(_draw_batches, self.target, controls))

    def _on_host(self, tree: PyTree) -> PyTree:
        return tree if self.plan.traced else jax.device_get(tree)


def _sampler(target: Target) -> Any:
    return chains if isinstance(target.sampler, Adaptive) else fixed


def _start(layout: Layout, target: Target, controls: Controls, rows: Any, fed: Any) -> Any:
    if rows is None and not isinstance(target.sampler, Adaptive):
        rows = target.objective.origin
    leading, origin = (layout.groups, 1 + layout.chains), target.objective.origin
    rows = rows and jax.tree.map(lambda x, w: jnp.broadcast_to(x, leading + w.shape), rows, origin)
    own = jnp.arange(layout.groups, dtype=np.int32), rows, fed
    start = _sampler(target).start
    return layout.each_group(
        lambda shared, own: start(layout, *shared, *own), (target, controls), own
    )


def _block(layout: Layout, state: Any, target: Target, controls: Controls, fed: Any) -> Any:
    block = _sampler(target).block
    state, rows = layout.each_group(
        lambda shared, own: block(layout, *shared, *own), (target, controls), (state, fed)
    )
    return state, layout.placement.gather(jnp.concatenate(rows, 1))


def _refit(layout: Layout, state: Any, target: Target) -> Any:
    return layout.each_group(chains.refit, target, state)


def _end(layout: Layout, target: Target, state: Any) -> Ending:
    sampler, first = _sampler(target), jax.tree.map(lambda x: x[0], state)
    mode, rows = sampler.positions(layout, target, first)
    tuned = jax.vmap(functools.partial(sampler.report, layout, target))(state)
    small = (
        state.census.finite_gradient.all(0),
        state.census.felt.any(0),
        jax.tree.map(jnp.ravel, tuned),
    )
    cold, hot = (jax.tree.map(lambda x, i=i: x[i], rows) for i in (0, 1))
    return Ending(mode, cold, hot, *layout.placement.gather(small))


def _observe(layout: Layout, target: Target, observables: Any, state: Any) -> dict[str, PyTree]:
    def of_group(shared: Any, state: Any) -> dict[str, PyTree]:
        target, observables = shared
        rows = jax.tree.map(lambda x: x[1:], _sampler(target).positions(layout, target, state)[1])
        return layout.each_row(functools.partial(_observed, target.objective, observables), rows)  # type: ignore[no-any-return]

    found = layout.placement.spread(of_group)((target, observables), state)
    return layout.placement.gather(jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), found))  # type: ignore[no-any-return]


def _observe_at(layout: Layout, objective: Any, observables: Any, point: Weights) -> Any:
    return layout.placement.gather(_observed(objective, observables, point))


def _observed(objective: Any, observables: Any, point: Weights) -> dict[str, PyTree]:
    return {name: objective.observe(fn, point) for name, fn in observables.items()}


def _draw_batches(layout: Layout, target: Target, controls: Controls) -> Batch:
    """With the axes (group, step)."""
    draw = jax.vmap(jax.vmap(functools.partial(draw_batch, target), (None, 0)), (0, None))
    steps = controls.step + jnp.arange(layout.block + 1)
    return layout.placement.gather(draw(jnp.arange(layout.groups), steps))  # type: ignore[no-any-return]
