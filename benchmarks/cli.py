"""`python -m benchmarks NAME [options]`."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from types import ModuleType

from benchmarks.common.files import StudyError

COMMANDS = {
    "ladder": "validation.ladder",
    "deep": "validation.deep",
    "singular": "validation.singular",
    "real-data": "validation.real_data",
    "rescaling": "validation.rescaling",
    "hard": "validation.hard",
    "advice": "validation.advice",
    "induction": "validation.induction",
    "influence": "validation.influence",
    "agreement": "validation.agreement",
    "language": "validation.language",
    "speed": "speed.table",
    "degree-speed": "speed.degree",
    "memory": "speed.memory",
    "h100": "speed.h100",
    "answer": "answer.table",
    "llc-sweep": "studies.llc_sweep",
    "generalization": "studies.generalization",
    "grokking": "studies.grokking",
    "penalty-images": "studies.penalty_images",
    "penalty-text": "studies.penalty_text",
    "penalty-shift": "studies.penalty_shift",
    "penalty-ppo": "studies.penalty_ppo",
    "accelerator": "accelerator",
    "redraw": "redraw",
}


def load(name: str) -> ModuleType:
    """On demand, so that a command needs only its own dependencies."""
    try:
        return importlib.import_module(f"benchmarks.{COMMANDS[name]}")
    except ModuleNotFoundError as error:
        raise StudyError(f'{name} needs {error.name}: pip install ".[studies]"') from error


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        usage="%(prog)s NAME [options]",
        description="NAME --help lists a command's options; benchmarks/README.md its cost.",
    )
    parser.add_argument("name", choices=COMMANDS, metavar="NAME", help=", ".join(COMMANDS))
    try:
        load(parser.parse_args(argv[:1]).name).main(argv[1:])
    except StudyError as error:
        sys.exit(f"error: {error}")
