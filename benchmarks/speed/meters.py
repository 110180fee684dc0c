"""Readings of time and of peak memory."""

import fcntl
import functools
import os
import re
import resource
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

TURNS = "BENCHMARK_TURNS"  # names the file by whose lock processes take turns


class Timing(NamedTuple):
    first: float
    repeats: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.repeats)

    @property
    def compile(self) -> float:
        """How much longer the first call took."""
        return max(self.first - self.median, 0)


def seconds(call: Callable[[], Any], clock: Callable[[], float] = time.perf_counter) -> float:
    started = clock()
    jax.block_until_ready(call())
    return clock() - started


def timed(call: Callable[[], Any], repeats: int) -> Timing:
    return timed_each([call], repeats)[0]


def timed_each(calls: Sequence[Callable[[], Any]], repeats: int) -> list[Timing]:
    firsts = list(map(seconds, calls))
    take_turn(alone=True)
    return [
        Timing(first, [seconds(call) for _ in range(repeats)])
        for first, call in zip(firsts, calls, strict=True)
    ]


def take_turn(alone: bool) -> None:
    """Processes that share a device compile side by side. One that is timed has it to itself."""
    if turns := os.environ.get(TURNS):
        fcntl.flock(_opened(turns), fcntl.LOCK_EX if alone else fcntl.LOCK_SH)


@functools.cache
def _opened(path: str) -> int:
    return os.open(path, os.O_CREAT, 0o600)  # its lock ends with the process


def peak_bytes() -> int:
    """The most that the fullest accelerator has held or, on CPU, this whole process."""
    if jax.default_backend() != "cpu":
        return max(device.memory_stats()["peak_bytes_in_use"] for device in jax.local_devices())
    if sys.platform == "linux":  # where ru_maxrss starts from the parent's
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
