"""The options and the store that the timing commands share."""

import argparse

import jax

from benchmarks.common.files import StudyError
from benchmarks.common.options import parser_for, positive
from benchmarks.common.origin import Origin, current_origin
from benchmarks.common.store import Store
from benchmarks.speed.processes import in_new_process

REPEATS = 5


def timing_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = parser_for(name, description)
    parser.add_argument(
        "--repeats", type=positive, help=f"warm calls, whose median counts (default {REPEATS})"
    )
    parser.add_argument("--fresh", action="store_true", help="measure again what is stored")
    parser.add_argument("--dry-run", action="store_true", help="tiny sizes; the times mean nothing")
    return parser


def survey() -> tuple[str, Origin]:
    return jax.default_backend(), current_origin()


def open_store(name: str, arguments: argparse.Namespace) -> tuple[Store, str]:
    """The store and the backend. Releases, backends and dry runs never share a folder."""
    if arguments.dry_run and arguments.publish:
        raise StudyError("A dry run cannot be published.")
    arguments.repeats = arguments.repeats or (1 if arguments.dry_run else REPEATS)
    # This process must leave the accelerator free, and may hold another release.
    backend, origin = in_new_process(survey)
    size = "dry-run" if arguments.dry_run else f"{arguments.repeats}-repeats"
    folder = arguments.out / name / f"{origin['library_version']}-{backend}-{size}"
    return Store(folder, arguments.fresh, origin), backend


def command(name: str, arguments: argparse.Namespace, *lists: str) -> str:
    """With the repeats, and with those of the named options that were given."""
    words = [name, "--dry-run"] if arguments.dry_run else [name]
    for option in lists:
        words += [f"--{option}", *chosen] if (chosen := getattr(arguments, option)) else []
    return " ".join([*words, "--repeats", str(arguments.repeats)])
