"""The tests, the speed table and the large DLN classes on an accelerator, within ten minutes.

A part that runs out of time is cut off. What it finished is kept, so a second run goes further.
"""

import argparse
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.common.files import StudyError

_LARGE = ["--class", "1M", "10M", "100M", "--teachers", "1", "--max-regular", "0.8", "--seed", "4"]
_QUICK = ["--columns", "floor", "default", "devinterp", "--repeats", "1", "--together", "12"]


def succeeds(module: Sequence[str], seconds: float) -> bool:
    # In a group of its own, so that its workers end with it.
    with subprocess.Popen(
        [sys.executable, "-m", *module],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
        start_new_session=True,
    ) as process:
        try:
            return process.wait(seconds) == 0
        except subprocess.TimeoutExpired:
            return False
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks accelerator", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out"), help="keeps finished parts")
    out = parser.parse_args(argv).out.resolve()
    files = ["--json", str(out / "dln.json"), "--plot", str(out / "dln.png")]
    parts = {
        "tests": (["pytest", "-q", "-n", "8", "--ignore=tests/studies"], 150),
        "speed": (["benchmarks", "speed", *_QUICK, "--out", str(out)], 190),
        "dln": (["simplicity_jax", "dln", *_LARGE, *files], 180),
    }
    if failed := [name for name, part in parts.items() if not succeeds(*part)]:
        raise StudyError(f"These failed or ran out of time: {', '.join(failed)}.")
