"""When a chain adapts, is inspected, has its observables recorded and may stop."""

import bisect
import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from simplicity_jax._src.llc import chains, inspection
from simplicity_jax._src.llc.stages import BLOCK, Cue, Stage
from simplicity_jax._src.samplers.base import Sampler

# Curvature changes fastest just after the chain leaves a singular point.
_ADAPT_FIRST = (0, 1, 2, 3, 4, 6, 8, 11, 14, 18, 25, 32, 40)
_LOOKS = 64, BLOCK  # the most of them, and the fewest steps between two
_INSPECTIONS = 16, 5 * BLOCK  # each costs five gradients
_FIRST_STOP, _INSPECTIONS_PER_STOP = 5, 2
Row = tuple[Stage, Cue]


class Window(NamedTuple):
    """The steps start..stop - 1, and the slots that each log has among them."""

    start: int
    stop: int
    looks: range
    inspections: range
    draws: range


@dataclasses.dataclass(frozen=True)
class Schedule:
    num_steps: int
    burn_in: int
    thin: int | None = None  # None without observables
    tolerance: float | None = None  # with one, the run may end at any of `stops`
    drops_half: bool = False  # whether to leave out half of a run that outlasts two burn-ins
    # The run begins as one of this many steps, and may end as that. If it goes on, it tunes again.
    short_run: int | None = None
    looks_twice: bool = False  # with TF32 products too, to correct the trace

    @functools.cached_property
    def look_steps(self) -> list[int]:
        return sorted({*self._spaced(*_LOOKS), *self.stops, *self._short_steps(*_LOOKS)})

    @functools.cached_property
    def inspection_steps(self) -> list[int]:
        return self._short_steps(*_INSPECTIONS) + self._spaced(*_INSPECTIONS)

    @property
    def draw_steps(self) -> range:
        return range(self.burn_in, self.num_steps, self.thin) if self.thin else range(0)

    @property
    def stops(self) -> list[int]:
        if self.short_run:
            return [self.short_run, self.num_steps]
        early = self.inspection_steps[_FIRST_STOP - 1 : -1 : _INSPECTIONS_PER_STOP]
        return [*(early if self.tolerance else ()), self.num_steps]

    @property
    def slots(self) -> dict[str, int]:
        """Of each log."""
        inspections = dict.fromkeys(("anchor", "step"), len(self.inspection_steps))
        others = {"looks": len(self.look_steps), "observables": len(self.draw_steps)}
        return {"trace": self.num_steps, "tuned": 1, "at_baseline": 1} | inspections | others

    def window(self, stop: int) -> Window:
        """What counts of a run that ends at `stop`."""
        dropped = max(stop // 2 - self.burn_in, 0) * self.drops_half
        skipped = dropped // (self.thin or 1)  # draws, so that the first kept step has one
        start = self._lengths(stop - 1)["burn_in"] + skipped * (self.thin or 1)
        looks, inspections = (
            range(bisect.bisect_right(steps, start), bisect.bisect_right(steps, stop))
            for steps in (self.look_steps, self.inspection_steps)
        )
        draws = range(skipped, bisect.bisect_left(self.draw_steps, stop))
        return Window(start, stop, looks, inspections, draws)

    def rows(self, sampler: Sampler, cue: Cue, start: int, stop: int) -> Iterator[list[Row]]:
        """From step `start` to `stop`, in groups. A run can be saved after any group."""
        after = [(inspection.LOOK_TWICE if self.looks_twice else inspection.LOOK, self.look_steps)]
        after += [
            (stage, self.inspection_steps)
            for stage in (inspection.CHECK_ANCHOR, inspection.CHECK_STEP)
        ]
        slots = [(stage, {step: i for i, step in enumerate(steps)}) for stage, steps in after]
        while start < stop:
            cue = cue._replace(**self._lengths(start))
            group = [(chains.BEGIN, cue)] * (start == 0)
            group += [(chains.OBSERVE_ANCHOR, cue._replace(slot=0))] * (
                start == 0 and bool(self.thin)
            )
            if start in self.draw_steps:
                group.append((chains.OBSERVE, cue._replace(slot=self.draw_steps.index(start))))
            next_draw = self.draw_steps[bisect.bisect_right(self.draw_steps, start) :][:1]
            group += steps_from(sampler, cue, start, min([stop, *next_draw]))
            start += group[-1][1].count
            group += [
                (stage, cue._replace(step=start, slot=at[start]))
                for stage, at in slots
                if start in at
            ]
            yield group

    def _lengths(self, step: int) -> dict[str, int]:
        """Of the run that this step belongs to."""
        if self.short_run and step < self.short_run:
            return {"burn_in": self.short_run // 2, "num_steps": self.short_run}
        return {"burn_in": self.burn_in, "num_steps": self.num_steps}

    def _short_steps(self, most: int, least: int) -> list[int]:
        return Schedule(**self._lengths(0))._spaced(most, least) if self.short_run else []  # type: ignore[arg-type]

    def _spaced(self, most: int, least: int) -> list[int]:
        """Steps after burn-in, at the ends of blocks; the last is `num_steps`."""
        if self.tolerance:
            steps = [self.burn_in]
            while steps[-1] < self.num_steps:
                step = steps[-1] + max(least, (steps[-1] - self.burn_in) // most)
                steps.append(min(step + -step % BLOCK, self.num_steps))
            return steps[1:]
        kept = self.num_steps - self.burn_in
        count = int(np.clip(kept // least, 1, most))
        evenly = [self.burn_in + kept * (i + 1) // count for i in range(count)]
        return sorted({min(step + -step % BLOCK, self.num_steps) for step in evenly})


def steps_from(sampler: Sampler, cue: Cue, start: int, stop: int) -> list[Row]:
    """An adaptation if one is due at `start`, and the steps up to the next, or up to `stop`."""
    early = _ADAPT_FIRST * sampler.adapts
    end = min(cut for cut in (stop, start + BLOCK - start % BLOCK, *early) if cut > start)
    retune = chains.PROBE_AND_RETUNE if sampler.probes else chains.RETUNE
    is_due = sampler.adapts and (start % BLOCK == 0 or start in early)
    move = chains.MOVE, cue._replace(step=start, slot=start, count=end - start)
    return [(retune, cue._replace(step=start)), move] if is_due else [move]
