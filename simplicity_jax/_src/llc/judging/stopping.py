"""Whether a run with a tolerance has gone on for long enough."""

import numpy as np

from simplicity_jax._src.llc.chains.loop import Record
from simplicity_jax._src.llc.chains.schedule import Schedule
from simplicity_jax._src.llc.judging.status import Status
from simplicity_jax._src.llc.judging.summary import Facts, summarize

_MAY_PASS = (Status.NOT_SETTLED, Status.OVERHEATED, Status.UNEXPLORED, Status.IMPRECISE)


def is_enough(facts: Facts, schedule: Schedule, record: Record, stop: int) -> bool:
    """Two stops in a row must agree. One alone would be picked for an error low by chance."""
    if not (index := schedule.stops.index(stop)):
        return False
    for step in (stop, schedule.stops[index - 1]):
        found = summarize(record, facts, schedule, step)
        evidence, allowed = found["diagnostics"], schedule.tolerance * abs(found["llc"])
        drifting = abs(evidence.drift) > max(2 * evidence.drift_stderr, allowed)
        if np.isin(found["status"], _MAY_PASS).any() or drifting or found["stderr"] > allowed:
            return False
    return True
