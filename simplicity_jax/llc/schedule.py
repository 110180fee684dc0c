"""When a chain adapts, is inspected and has its observables recorded."""

import dataclasses
from typing import NamedTuple

import numpy as np

_ADAPT_EVERY = 25
# Curvature changes fastest just after the chain leaves a singular point.
_ADAPT_FIRST = (0, 1, 2, 3, 4, 6, 8, 11, 14, 18, 25, 32, 40)
_MAX_INSPECTIONS = 16
_STEPS_PER_INSPECTION = 80  # at least; an inspection costs four gradients


class Segment(NamedTuple):
    """Steps start..stop - 1, and what happens around them. A slot of -1 means nothing."""

    start: int
    stop: int
    adapt: bool  # before the steps
    inspection: int  # after them
    draw: int


@dataclasses.dataclass(frozen=True)
class Schedule:
    num_steps: int
    burn_in: int
    thin: int | None  # None without observables
    adapts: bool

    @property
    def inspection_steps(self) -> list[int]:
        kept = self.num_steps - self.burn_in
        count = int(np.clip(kept // _STEPS_PER_INSPECTION, 1, _MAX_INSPECTIONS))
        return [self.burn_in + kept * (i + 1) // count for i in range(count)]

    @property
    def draw_steps(self) -> range:
        """A draw at step t sees the position that trace[t] was computed at."""
        return range(self.burn_in, self.num_steps, self.thin) if self.thin else range(0)

    def segments(self, longest: int) -> list[Segment]:
        adapt = {*_ADAPT_FIRST, *range(0, self.num_steps, _ADAPT_EVERY)} if self.adapts else set()
        inspections = {step: slot for slot, step in enumerate(self.inspection_steps)}
        draws = {step: slot for slot, step in enumerate(self.draw_steps)}
        cuts = {*adapt, *inspections, *draws, *range(0, self.num_steps, longest)}
        stops = sorted(cut for cut in cuts if 0 < cut <= self.num_steps)
        segments = [
            Segment(start, stop, start in adapt, inspections.get(stop, -1), draws.get(stop, -1))
            for start, stop in zip([0, *stops], stops, strict=False)
        ]
        return [Segment(0, 0, False, -1, 0), *segments] if 0 in draws else segments
