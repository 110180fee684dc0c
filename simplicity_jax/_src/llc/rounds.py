"""A direct call's chains, a round of `layout.round_size` at a time, with stops and saves."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree
from tqdm.auto import tqdm

from simplicity_jax._src.core.checks import is_float
from simplicity_jax._src.core.keys import is_key
from simplicity_jax._src.io.identity import on_host
from simplicity_jax._src.llc.chains import REPORT, Walker
from simplicity_jax._src.llc.judging.summary import Record
from simplicity_jax._src.llc.plan import Plan
from simplicity_jax._src.llc.run.host import Host, Shared, single_steps
from simplicity_jax._src.llc.sink import Sink
from simplicity_jax._src.llc.stages import Cue, Stage

Offer = Callable[["Chains"], None]  # called wherever the run could be saved
IsEnough = Callable[[Record, int], bool]  # whether the run may end at this step
_MOST_UNREAD = 64  # logs; reading one waits for the devices


@dataclasses.dataclass
class Round:
    first_chain: int
    count: int  # of real chains; others fill the round up
    step: int = 0
    walkers: Walker | None = None  # None before the start and after the end


class Chains:
    """All the chains of a run, and their record in NumPy arrays."""

    def __init__(
        self,
        plan: Plan,
        host: Host,
        sink: Sink | None,
        record: Record | None = None,
        begun: Sequence[Round] = (),
    ) -> None:
        self.plan, self.host, self._sink, self._record = plan, host, sink, record or {}
        self._unread: list[tuple[str, Round, Cue, PyTree]] = []
        size, total = plan.layout.round_size, plan.num_chains
        firsts = range(sum(chains.count for chains in begun), total, size)
        self.rounds = [*begun, *(Round(first, min(size, total - first)) for first in firsts)]

    @property
    def is_over(self) -> bool:
        return all(chains.step and chains.walkers is None for chains in self.rounds)

    @property
    def record(self) -> Record:
        self._read_logs()
        return self._record

    def run(self, offer: Offer, bar: tqdm, is_enough: IsEnough) -> int:
        """Returns the step at which the run ends."""
        reached, stops = max(chains.step for chains in self.rounds), self.plan.schedule.stops
        bar.update(sum(chains.count * chains.step for chains in self.rounds) - bar.n)
        if self.is_over:
            return reached
        for stop in (stop for stop in stops if stop >= reached):
            for group in (groups := self._groups()):
                self.advance(group, stop, offer, bar)
                for chains in group * (len(groups) > 1):  # the devices have room for one group
                    chains.walkers = jax.tree.map(_parked, chains.walkers)
            if stop == stops[-1] or is_enough(self.record, stop):
                break
        for chains in self.rounds:
            chains.walkers = None
        offer(self)
        return stop

    def advance(self, group: list[Round], stop: int, offer: Offer, bar: tqdm) -> None:
        """Rounds that are at the same step."""
        plan = self.plan
        for chains in group:
            chains.walkers = plan.layout.place(chains.walkers)
        for rows in plan.schedule.rows(plan.team.sampler, plan.cue(0), group[0].step, stop):
            for stage, cue in rows:
                self._play(group, stage, cue)
            steps = sum(cue.count for stage, cue in rows if stage.moves)
            for chains in group:
                chains.step += steps
                bar.update(steps * chains.count)
            bar.set_postfix_str("", refresh=False)
            offer(self)
        self._play([x for x in group if x.walkers is not None], REPORT, Cue(slot=0, spread=1))
        for chains in group * (stop == plan.schedule.num_steps):
            chains.walkers = None  # which frees its memory for the next group

    def _groups(self) -> list[list[Round]]:
        size = self.plan.layout.in_lockstep
        alike = [list(rounds) for _, rounds in itertools.groupby(self.rounds, lambda x: x.step)]
        return [rounds[i : i + size] for rounds in alike for i in range(0, len(rounds), size)]

    def _play(self, group: Sequence[Round], stage: Stage, cue: Cue) -> None:
        """Step by step where that lets the rounds share the gradient at the anchor."""
        host, cue = self.host, Cue(*np.array(cue, np.int32))
        shares = host.shares_between_rounds
        for part in single_steps(cue) if shares else [cue]:
            shared: Shared = {} if shares else None
            for chains in group:
                own = part._replace(first_chain=np.int32(chains.first_chain))
                # The host holds the only reference to the walkers, so that a step can use them up.
                host.state["walkers"], chains.walkers = chains.walkers, None
                host.play_row(stage, own, functools.partial(self._note, chains), shared)
                chains.walkers = host.state.pop("walkers")

    def _note(self, chains: Round, stage: Stage, cue: Cue, log: PyTree) -> None:
        if stage.log:
            self._unread.append((stage.log, chains, cue, log))
        if len(self._unread) > _MOST_UNREAD or (self._sink and stage.log == "observables"):
            self._read_logs()

    def _read_logs(self) -> None:
        for name, chains, cue, log in self._unread:
            self._write(name, chains, cue, jax.tree.map(on_host, log))
        self._unread = []

    def _write(self, name: str, chains: Round, cue: Cue, log: dict[str, PyTree]) -> None:
        if self._sink and name == "observables":
            for i in range(chains.count):
                values = jax.tree.map(lambda x, i=i: x[i, 0], log)
                self._sink.write(chains.first_chain + i, int(cue.slot), values)
            return
        if name not in self._record:
            shape = self.plan.num_chains, self.plan.schedule.slots[name]
            self._record[name] = jax.tree.map(lambda x: _blank(shape, x), log)
        real = slice(chains.first_chain, chains.first_chain + chains.count)
        slots = slice(cue.slot, cue.slot + cue.count)
        for rows, x in zip(*map(jax.tree.leaves, (self._record[name], log)), strict=True):
            rows[real, slots] = x[: chains.count, : cue.count]


def _parked(x: Any) -> Any:
    return x if is_key(x) else on_host(x)


def _blank(shape: tuple[int, int], like: Any) -> np.ndarray:
    return np.full(shape + like.shape[2:], np.nan if is_float(like) else 0, like.dtype)
