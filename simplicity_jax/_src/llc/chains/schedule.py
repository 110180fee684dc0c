"""When a chain adapts, is inspected, has its observables recorded and may stop."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

BLOCK = 25  # steps between adaptations, and in one compiled loop
NO_SLOT = 2**30  # past the end of every record, so that a write to it is dropped
# Curvature changes fastest just after the chain leaves a singular point.
_ADAPT_FIRST = (0, 1, 2, 3, 4, 6, 8, 11, 14, 18, 25, 32, 40)
_MAX_INSPECTIONS = 16
_STEPS_PER_INSPECTION = 80  # at least; an inspection costs five gradients
_FEWEST_INSPECTIONS, _INSPECTIONS_PER_STOP = 6, 3


class Segment(NamedTuple):
    """Steps start..stop - 1, and what happens around them."""

    start: Any = 0
    stop: Any = 0
    adapt: Any = False  # before the steps
    draw: Any = NO_SLOT  # before them too, so that it sees the position of trace[start]
    inspection: Any = NO_SLOT  # after them


class Window(NamedTuple):
    """The steps start..stop - 1, and the inspections and draws among them."""

    start: int
    stop: int
    first_inspection: int
    inspection_steps: tuple[int, ...]
    first_draw: int
    num_draws: int


@dataclasses.dataclass(frozen=True)
class Schedule:
    num_steps: int
    burn_in: int
    thin: int | None  # None without observables
    adapts: bool
    tolerance: float | None = None  # with one, the run may end at any of `stops`
    drops_half: bool = False  # whether to leave out half of a run that outlasts two burn-ins

    @functools.cached_property
    def inspection_steps(self) -> list[int]:
        if self.tolerance:
            steps = [self.burn_in]
            while steps[-1] < self.num_steps:
                step = steps[-1] + max(3 * BLOCK, (steps[-1] - self.burn_in) // _MAX_INSPECTIONS)
                steps.append(min(step + -step % BLOCK, self.num_steps))
            return steps[1:]
        kept = self.num_steps - self.burn_in
        count = int(np.clip(kept // _STEPS_PER_INSPECTION, 1, _MAX_INSPECTIONS))
        evenly = [self.burn_in + kept * (i + 1) // count for i in range(count)]
        return [min(step + -step % BLOCK, self.num_steps) for step in evenly]

    @property
    def draw_steps(self) -> range:
        return range(self.burn_in, self.num_steps, self.thin) if self.thin else range(0)

    @property
    def stops(self) -> list[int]:
        early = self.inspection_steps[_FEWEST_INSPECTIONS - 1 : -1 : _INSPECTIONS_PER_STOP]
        return [*(early if self.tolerance else ()), self.num_steps]

    def window(self, stop: int) -> Window:
        """What counts of a run that ends at `stop`."""
        dropped = max(stop // 2 - self.burn_in, 0) * self.drops_half
        skipped = dropped // (self.thin or 1)  # draws, so that the first kept step has one
        start = self.burn_in + skipped * (self.thin or 1)
        inspected = [i for i, step in enumerate(self.inspection_steps) if start < step <= stop]
        steps = tuple(self.inspection_steps[i] for i in inspected)
        return Window(
            start, stop, inspected[0], steps, skipped, len(range(start, stop, self.thin or 1))
        )

    def pages(self, start: int, stop: int, longest: int, page: int) -> Segment:
        """The segments from step `start` to `stop`, as arrays with `page` of them in each row."""
        segments, draws, inspections = [], self.draw_steps, self.inspection_steps
        while start < stop:
            cuts = [stop, start + longest - start % longest, *(_ADAPT_FIRST * self.adapts)]
            if self.thin:
                cuts.append(max(start + 1 + (self.burn_in - start - 1) % self.thin, self.burn_in))
            end = min(cut for cut in cuts if cut > start)
            adapt = self.adapts and (start % BLOCK == 0 or start in _ADAPT_FIRST)
            draw = draws.index(start) if start in draws else NO_SLOT
            inspection = inspections.index(end) if end in inspections else NO_SLOT
            segments.append(Segment(start, end, adapt, draw, inspection))
            start = end
        segments += [Segment(stop, stop)] * (-len(segments) % page)
        return Segment(*np.array(segments, np.int32).reshape(-1, page, 5).transpose(2, 0, 1))
