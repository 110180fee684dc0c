"""When a run learns its mass, cools, records draws and stops.

Burn-in is *warm* at first: long steps fill the slow directions, and the mass is refitted at each
look at the log. Once the gap has stopped rising the run cools, and samples until it is precise.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from simplicity_jax._src.core.checks import Scalar, check_count, check_positive, check_size
from simplicity_jax._src.core.control import update_if
from simplicity_jax._src.llc.judging.reading import MAX_STDERR, Reading, read, scale_of
from simplicity_jax._src.llc.target import Controls, Rows

BLOCK = 20  # the fewest steps between two looks
ORDINARY_STEPS = 4000
DEFAULT_TOLERANCE = 0.02
_DEFAULT_DRAWS = 1000
_LONGEST_BURN_IN = 2000  # where it cannot end by itself, and num_steps is only a ceiling
_FEWEST_WARM, _FEWEST_KEPT = 3 * BLOCK, 4 * BLOCK
_SETTLED_WITHIN = 4  # times the precision; a vaguer gap cannot show that it has stopped rising
# Steps for a factor of e in nbeta. Chains lag a quick rise, and need time after it to catch up.
_QUICKEST_RISE, _SLOWEST_RISE, _CATCHING_UP = 20, 140, 750
_RETUNING = 9 * BLOCK
_FRICTION, _FRICTION_TIMES = 0.05, 50  # the least per step; and over the run, short of equilibrium


class Clock(NamedTuple):
    step: Any
    cool_at: Any
    burn_in: Any
    first_kept: Any
    stop: Any
    next_look: Any
    least_friction: Any = np.float32(_FRICTION)
    annealed_at: Any = np.int32(0)
    annealing_steps: Any = np.float32(1)


@dataclasses.dataclass(frozen=True)
class Schedule:
    num_steps: int
    burn_in: int
    thin: int | None = None  # None without observables
    precision: float | None = None  # with one, the run stops at this relative error
    settles: bool = False  # whether burn-in ends when the chains have settled
    stretches: int = 0  # if the draws are summed, into so many sums

    @property
    def draw_steps(self) -> range:
        return range(self.burn_in, self.num_steps, self.thin) if self.thin else range(0)

    @property
    def num_records(self) -> int:
        return self.stretches or len(self.draw_steps)

    def start(self) -> Clock:
        cool_at = 2 * self.burn_in // 3
        steps = 0, cool_at, self.burn_in, self.burn_in, self.num_steps, min(BLOCK, cool_at) or BLOCK
        return Clock(*map(np.int32, steps))

    @property
    def can_anneal(self) -> bool:
        """Chains that have no time to catch up would read many times too high."""
        return self.burn_in >= _CATCHING_UP

    def annealing(self, factor: Scalar) -> Clock:
        """A start at nbeta / `factor`, or as near that as the warm phase has room for."""
        xp, clock = factor.__array_namespace__(), self.start()
        depth = xp.log(factor)
        room = (clock.cool_at - _CATCHING_UP) / xp.maximum(depth, 1)
        pace = xp.clip(room, _QUICKEST_RISE, _SLOWEST_RISE).astype(np.float32)
        steps = xp.minimum(pace * depth, 3 * clock.cool_at // 4).astype(np.int32)
        return clock._replace(annealed_at=steps, annealing_steps=pace)

    def taking_over(self, reached: int, kept: range, tunes: bool) -> Clock:
        """For stored chains without a sampler's state. One that `tunes` does so off the record."""
        step = max(reached - _RETUNING if tunes else min(reached, kept.stop - 2 * BLOCK), 0)
        cool_at = max(self.start().cool_at, step + 2 * _RETUNING // 3)
        steps = step, cool_at, max(kept.start, reached), kept.start, kept.stop, step + BLOCK
        is_fresh = not step and kept.stop == self.num_steps
        return self.start() if is_fresh else Clock(*map(np.int32, steps))

    def controls(self, clock: Clock, longest: int) -> Controls:
        """For the next block, which ends at the next look or draw."""
        xp, step = _namespace(clock), clock.step
        end = xp.minimum(xp.minimum(step + longest, clock.next_look), clock.stop)
        if self.thin:
            late = step + self.thin - (step - self.burn_in) % self.thin
            end = xp.minimum(end, xp.where(step < self.burn_in, self.burn_in, late))
        left = (clock.burn_in - end) / xp.maximum(clock.burn_in - clock.cool_at, 1)
        return Controls(
            step=xp.asarray(step, np.int32),
            count=xp.asarray(end - step, np.int32),
            burn_in=xp.asarray(clock.burn_in, np.int32),
            num_steps=xp.asarray(self.num_steps, np.int32),
            learns=step < clock.cool_at,
            warmth=xp.clip(left, 0, 1).astype(np.float32),
            least_friction=xp.asarray(clock.least_friction, np.float32),
            annealed_at=xp.asarray(clock.annealed_at, np.int32),
            annealing_steps=xp.asarray(clock.annealing_steps, np.float32),
        )

    def draws(self, clock: Clock) -> tuple[Any, Any]:
        """Whether a draw is due before this step, and its number."""
        number, rest = divmod(clock.step - self.burn_in, self.thin or 1)
        return (number >= 0) & (rest == 0), number

    def look(self, clock: Clock, judge: Callable[[Any, Clock], Clock] | None) -> Clock:
        """Sets the next look, after `judge(start, clock)` has read the log from that step on."""
        xp, step = _namespace(clock), clock.step
        if self.settles:  # it may have ended early, so more is left out as the run grows
            after, cooling = step - clock.burn_in, clock.burn_in - clock.cool_at
            left_out = xp.maximum(after // 8, xp.minimum(after - clock.burn_in, cooling))
            clock = clock._replace(first_kept=clock.burn_in + left_out)
        if judge:
            is_warm = step <= clock.cool_at
            is_ready = xp.where(
                is_warm,
                step >= clock.annealed_at + _FEWEST_WARM,
                step >= clock.first_kept + _FEWEST_KEPT,
            )
            start = xp.where(is_warm, (clock.annealed_at + step) // 2, clock.first_kept)
            clock = update_if(is_ready, functools.partial(judge, start), clock)
        later = xp.minimum(step + BLOCK * (1 + step // (8 * BLOCK)), clock.stop)
        for boundary in (clock.burn_in, clock.cool_at):
            later = xp.where(step < boundary, xp.minimum(later, boundary), later)
        return clock._replace(next_look=later)

    def judge(self, log: Rows, dimension: Scalar, gamma: Scalar, start: Any, clock: Clock) -> Clock:
        """Lowers the friction, ends the warm phase, or ends the run."""
        xp, step = _namespace(clock), clock.step
        found = read(log, start, step, clock.cool_at, dimension)
        waits = found.is_unexplored & _may_fill(found, step, self.num_steps, dimension, gamma)
        lowest = xp.minimum(clock.least_friction, _FRICTION_TIMES / step)
        clock = clock._replace(least_friction=xp.where(waits, lowest, clock.least_friction))
        if self.precision is None:
            return clock
        allowed = self.precision * scale_of(found.llc)
        is_moving = abs(found.drift) > xp.maximum(2 * found.drift_stderr, allowed)
        is_settled = ~(waits | is_moving | found.has_not_mixed)
        cools = is_settled & (found.stderr <= _SETTLED_WITHIN * allowed) & found.kept.all()
        cools &= self.settles & (step <= clock.cool_at)
        stops = is_settled & ~(found.is_drifting | found.is_overheated | (found.stderr > allowed))
        if self.settles:  # slow directions cool as late as they filled, and a short run hides that
            stops &= found.is_unexplored | (step >= 3 * clock.burn_in - clock.cool_at)
        return clock._replace(
            cool_at=xp.where(cools, step, clock.cool_at),
            burn_in=xp.where(cools, step + BLOCK * (step // 2 // BLOCK), clock.burn_in),
            stop=xp.where(stops & (step > clock.burn_in), step, clock.stop),
        )


def _may_fill(found: Reading, step: Any, last: int, dimension: Scalar, gamma: Scalar) -> Any:
    """Whether the run could reach equilibrium by its `last` step.

    Flat directions are the slowest, and the squared distance says what share of them is filled.
    """
    filled = gamma * found.mean(found.log.distance**2) / dimension
    will_fill = (last / step * filled > 1 - found.explored) | (gamma == 0)
    return will_fill & ~(found.steps_to_cross > 2 * last)


def _namespace(clock: Clock) -> Any:
    return jax.numpy if isinstance(clock.step, jax.Array) else np


def read_schedule(options: Mapping[str, Any], ceiling: int | None, is_pinned: bool) -> Schedule:
    """`ceiling` is for a run that stops by itself, and None if it does so only at a `tolerance`.

    A burn-in that `is_pinned` must be known beforehand.
    """
    num_steps, burn_in, thin, tolerance = map(
        options.get, ("num_steps", "burn_in", "thin", "tolerance")
    )
    if isinstance(tolerance, jax.core.Tracer):
        raise TypeError("tolerance must be a Python number (static under jit).")
    precision = tolerance if tolerance is None else check_positive("tolerance", tolerance, below=1)
    if num_steps is None and ceiling:
        num_steps, precision = ceiling, precision or DEFAULT_TOLERANCE
    num_steps = check_count("num_steps", ORDINARY_STEPS if num_steps is None else num_steps)
    check_size(28, num_steps=num_steps)
    precision = precision and min(precision, MAX_STDERR)
    settles = bool(precision) and burn_in is None and not is_pinned
    if burn_in is None:
        burn_in = num_steps // 2
        burn_in = min(burn_in, _LONGEST_BURN_IN) if precision and is_pinned else burn_in
    if (burn_in := check_count("burn_in", burn_in, minimum=0)) >= num_steps:
        raise ValueError(
            f"burn_in ({burn_in}) leaves no step of num_steps ({num_steps}), which includes it. "
            "Lower burn_in or raise num_steps."
        )
    default_thin = math.ceil((num_steps - burn_in) / _DEFAULT_DRAWS)
    thin = default_thin if thin is None else check_count("thin", thin)
    thin, stretches = (
        options["observables"] and thin,
        getattr(options["observables"], "stretches", 0),
    )
    return Schedule(num_steps, burn_in, thin or None, precision, settles, stretches)
