"""One chain of the default sampler that goes ahead of the others, with the library's own key."""

from collections.abc import Iterator

from simplicity_jax._src.llc.chains import BEGIN, Team
from simplicity_jax._src.llc.gradients import LIBRARY_KEY
from simplicity_jax._src.llc.schedule import Row, steps_from
from simplicity_jax._src.llc.stages import Cue, Stage
from simplicity_jax._src.samplers.adaptive import adaptive

TEAM = Team(LIBRARY_KEY + 2, adaptive(), {}, None, type(adaptive()))


def _of_scouts(stage: Stage) -> Stage:
    reads = "target", "scout team", "scouts"
    return stage._replace(reads=reads[: len(stage.reads)], owns="scouts", log=None)


START_SCOUT = _of_scouts(BEGIN)


def scout_rows(cue: Cue, start: int, stop: int) -> Iterator[Row]:
    while start < stop:
        rows = steps_from(TEAM.sampler, cue, start, stop)
        yield from ((_of_scouts(stage), cue) for stage, cue in rows)
        start += rows[-1][1].count
