"""A sweep of step sizes that spends its steps on the best. It only reads traces."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from benchmarks.common.reports import Results

TOLERANCE = 0.03
# A biased run passes through the band on its way up. So a run is within the tolerance from t only
# if it stays there until 4t; or, where the budget ends first, to its end and at least until 2t.
HOLD, CONFIRM = 2, 4
_FIRST_READING, _READINGS_PER_DOUBLING = 16, 4
Trace = Float[np.ndarray, "chain step"]  # nbeta (L(w) - L(w*)); NaN once a chain has diverged


class Run(NamedTuple):
    step_size: float
    steps: int = 0
    error: float = math.nan  # of the estimate at `steps`, as a share of the reference
    stderr: float = math.nan
    within_from: int | None = None  # the first such t, however little of the run follows it
    dropped: str | None = None  # the reason

    def holds(self, factor: int) -> bool:
        return self.within_from is not None and self.steps >= factor * self.within_from

    @property
    def earliest(self) -> int:
        """The fewest steps that this step size can still turn out to need."""
        return self.within_from or self.steps


def estimates(trace: Trace, steps: int) -> Float[np.ndarray, " chain"]:
    """What each chain would give if it ended after `steps`: the mean of its second half."""
    return trace[:, steps // 2 : steps].mean(1)


def readings(steps: int) -> list[int]:
    grid = (round(_FIRST_READING * 2 ** (k / _READINGS_PER_DOUBLING)) for k in itertools.count())
    return [*itertools.takewhile(lambda t: t < steps, grid), steps]


def judge(step_size: float, trace: Trace, reference: float) -> Run:
    steps, errors = trace.shape[1], trace / reference - 1
    if not (finite := np.isfinite(trace).all(0)).all():
        return Run(step_size, int(finite.argmin()) + 1, dropped="diverged")
    last = estimates(errors, steps)
    error, stderr = float(last.mean()), float(last.std(ddof=1) / len(last) ** 0.5)
    grid = readings(steps)
    outside = [t for t in grid if abs(estimates(errors, t).mean()) > TOLERANCE]
    within_from = next((t for t in grid if not any(t <= u <= CONFIRM * t for u in outside)), None)
    # Away from a minimum a trace overshoots, since noise lifts it faster than descent lowers it.
    falling = max(estimates(errors, steps // 2).mean() - error, 0)
    is_biased = within_from is None and error - 2 * stderr - falling > TOLERANCE
    return Run(step_size, steps, error, stderr, within_from, "biased" if is_biased else None)


def best(runs: Sequence[Run], factor: int = HOLD) -> Run | None:
    return min((r for r in runs if r.holds(factor)), key=lambda r: r.earliest, default=None)


def contenders(runs: Sequence[Run]) -> list[Run]:
    """Those that may yet be the quickest, of runs in falling order of step size.

    SGLD's bias is upwards, and a smaller step climbs more slowly. So the list ends with the first
    run that does not read high or, once one is confirmed, with the run after that one.
    """
    live = [run for run in runs if not run.dropped]
    if winner := best(live, CONFIRM):
        return [run for run in live[: live.index(winner) + 2] if run.earliest < winner.earliest]
    high = list(itertools.takewhile(lambda run: run.error > TOLERANCE, live))
    return live[: len(high) + 1]


def sweep(
    sample: Callable[[float, int, int], Trace],
    reference: float,
    gamma: float,
    epoch: int,
    budget: int,
) -> Results:
    """`sample(step_size, start, stop)` continues the chains of a step size, by whole epochs.

    The step sizes are half-decades, down from the one at which the localization alone gives a bias
    of about the tolerance. The shortest contender goes next, until `budget` steps are spent.
    """
    runs = [Run(float(f"{0.1 / gamma / 10 ** (k / 2):.2g}")) for k in range(24)]
    stretches: dict[float, list[Any]] = {run.step_size: [] for run in runs}
    while (left := contenders(runs)) and sum(run.steps for run in runs) < budget:
        run = min(left, key=lambda run: run.steps)
        stop = epoch * math.ceil(max(run.steps * 2**0.5, 2 * _FIRST_READING) / epoch)
        stretches[run.step_size].append(sample(run.step_size, run.steps, stop))
        runs[runs.index(run)] = judge(run.step_size, np.hstack(stretches[run.step_size]), reference)
    found = best(runs) or min(left or runs, key=lambda run: run.earliest)
    return {
        "reached": found.holds(HOLD),
        "step_size": found.step_size,
        "steps": found.earliest,  # a lower bound, unless it was reached
        "runs": [run._asdict() for run in runs if run.steps],
    }
