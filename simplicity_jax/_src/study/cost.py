"""What a run will cost, from a rehearsal of its tape."""

import sys
import time
from typing import Any, NamedTuple

import jax
import numpy as np
import psutil

from simplicity_jax._src.llc.plan import Plan
from simplicity_jax._src.llc.run.host import Host, Listener, Shared
from simplicity_jax._src.llc.stages import Cue, Stage

_TIMINGS = 2  # of each kind of row; the shortest counts


class Cost(NamedTuple):
    gradients: int
    seconds: float
    compiling: float  # seconds more in the first run of a process
    memory: int  # bytes


class _Rehearsal(Host):
    """Plays the first rows of each kind, and only counts the others."""

    def __init__(self, plan: Plan, timings: int) -> None:
        super().__init__(plan.layout, plan.feed, plan.start())
        self._timings = timings
        self._played: dict[Any, list[tuple[float, int]]] = {}  # seconds and gradients
        self._counts: dict[Any, int] = {}
        self._shared: dict[Any, Any] = {}  # stale answers at the anchor, which cost the same to use
        self.play(plan.preparation())
        self.play(plan.chains())

    def play_row(self, stage: Stage, cue: Cue, listener: Listener, shared: Shared = None) -> None:
        # Where the host calls for every step, one step tells the cost of any number.
        repeats = int(cue.count) if self.stepwise else 1
        cue = cue._replace(count=cue.count // np.int32(repeats))
        shares = cue.spread and self.shares_between_rounds
        follows = shares and cue.first_chain // self.layout.round_size % self.layout.in_lockstep
        kind = stage, int(cue.count), bool(follows)
        self._counts[kind] = self._counts.get(kind, 0) + repeats
        if len(played := self._played.setdefault(kind, [])) < self._timings:
            began, spent, logs = time.perf_counter(), self.spent, []
            shared = self._shared if follows else {} if shares else None
            super().play_row(stage, cue, lambda *found: logs.append(found[2]), shared)
            self._shared |= shared or {}
            jax.block_until_ready((self.state, logs))
            played.append((time.perf_counter() - began, self.spent - spent))

    def total(self) -> tuple[float, int]:
        least = {kind: min(played) for kind, played in self._played.items()}
        seconds = sum(count * least[kind][0] for kind, count in self._counts.items())
        return seconds, int(sum(count * least[kind][1] for kind, count in self._counts.items()))


def rehearse(plan: Plan) -> Cost:
    """It takes some hundred gradients, and compiles the programs that the run itself then uses."""
    began = time.perf_counter()
    _Rehearsal(plan, _TIMINGS)
    cold = time.perf_counter()
    seconds, gradients = _Rehearsal(plan, _TIMINGS).total()
    compiling = max(2 * cold - began - time.perf_counter(), 0)
    return Cost(gradients, seconds, compiling, _peak_memory(plan.layout.placement.device))


def _peak_memory(device: Any) -> int:
    """Of the accelerator, or else of this process."""
    if peak := (device.memory_stats() or {}).get("peak_bytes_in_use"):
        return int(peak)
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource  # absent on Windows

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
