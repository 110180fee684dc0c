"""Each timing runs in a process of its own, which has its own devices, caches and peak memory."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.common.files import StudyError

# The benchmarks come from this clone, and then PYTHONPATH has the first say on the library.
_CHILD = """
import importlib, json, sys, warnings
import benchmarks
paths, module, name, arguments = json.loads(sys.argv[1])
sys.path[:0] = paths
warnings.filterwarnings("ignore", "This LLC is")  # the runs are far too short to be ok
print("\\n" + json.dumps(getattr(importlib.import_module(module), name)(*arguments)))
"""


class ProcessFailed(StudyError):
    pass


def in_new_process(fn: Callable[..., Any], *arguments: Any, **variables: str) -> Any:
    """`fn(*arguments)` under these environment variables. Arguments and result travel as JSON."""
    environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    paths = [os.path.abspath(p) for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p]
    done = subprocess.run(
        [sys.executable, "-c", _CHILD, json.dumps([paths, fn.__module__, fn.__name__, arguments])],
        cwd=Path(__file__).parents[2],
        env=environment | variables,
        stdout=subprocess.PIPE,
        check=False,
    )
    if done.returncode:
        raise ProcessFailed(f"{fn.__name__} ended with status {done.returncode}; see above.")
    return json.loads(done.stdout.splitlines()[-1])
