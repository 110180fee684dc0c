"""What a run will cost, from two blocks of its steps."""

import dataclasses
import sys
import time
from typing import Any, NamedTuple

import jax
import psutil

from simplicity_jax._src.llc.plan import Plan
from simplicity_jax._src.llc.site import Site

_TYPICAL_STEPS = 500  # of a run that ends when it is precise


class Cost(NamedTuple):
    gradients: int
    seconds: float
    compiling: float  # seconds more in the first run of a process
    memory: int  # bytes


def rehearse(plan: Plan) -> Cost:
    """It compiles the steps that the run itself then takes."""
    began, schedule = time.perf_counter(), plan.schedule
    site = Site(plan)
    sizes = site.survey.extent.sizes
    run = site.run(
        dataclasses.replace(plan, observables={}),
        site.setting(plan.localization, plan.relative, sizes),
    )
    progress, times = run.start(), []
    for _ in range(2):
        block = run.start() if progress.clock.step == schedule.num_steps else progress
        started, step = time.perf_counter(), block.clock.step
        progress = jax.block_until_ready(run.advance(block))
        times.append((time.perf_counter() - started) / (progress.clock.step - step))
    steps = min(_TYPICAL_STEPS, schedule.num_steps) if schedule.precision else schedule.num_steps
    compiling = time.perf_counter() - began - 2 * times[1] * (progress.clock.step - step)
    if plan.finds_mode and not plan.is_adaptive:
        steps += min(_TYPICAL_STEPS, schedule.num_steps // 2)
    seconds = steps * times[1]
    if plan.observables:
        seconds += len(schedule.draw_steps) * plan.num_chains * _observing(site, plan)
    gradients = steps * (plan.num_chains + plan.layout.groups)
    memory = _peak_memory(plan.layout.placement.device)
    return Cost(gradients, float(seconds), max(float(compiling), 0), memory)


def _observing(site: Site, plan: Plan) -> float:
    """The seconds for one draw of one chain."""
    run = site.run(plan, site.setting(1, False, site.sizes(False)))
    for _ in range(2):
        began = time.perf_counter()
        jax.block_until_ready(run.observe(run.target.objective.origin))
    return time.perf_counter() - began


def _peak_memory(device: Any) -> int:
    """Of the accelerator, or else of this process."""
    if peak := (device.memory_stats() or {}).get("peak_bytes_in_use"):
        return int(peak)
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource  # absent on Windows

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
