"""What a figure was measured with."""

import os
import platform
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

import simplicity_jax as sj

Origin = dict[str, Any]
# Release 0.1.0 has no __version__, and its files name neither it nor the machine.
_UNRECORDED: Origin = {"library_version": "0.1.0", "jax": None, "hardware": None}


def current_origin() -> Origin:
    version = getattr(sj, "__version__", _UNRECORDED["library_version"])
    return {"library_version": version, "jax": jax.__version__, "hardware": _hardware()}


def origin_of(content: Mapping[str, Any]) -> Origin:
    return {name: content.get(name, default) for name, default in _UNRECORDED.items()}


def describe(origin: Origin) -> str:
    return (
        f"simplicity_jax {origin['library_version']}, JAX {origin['jax'] or 'not recorded'}, "
        f"{origin['hardware'] or 'hardware not recorded'}"
    )


def num_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _hardware() -> str:
    if jax.default_backend() != "cpu":
        return f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    details = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    model = re.search(r"model name\s*: (.*)", details)
    name = model[1] if model else platform.machine()
    name += " virtual machine" if "hypervisor" in details else ""
    return f"{num_cores()} core{'s' if num_cores() > 1 else ''} of {name}"
