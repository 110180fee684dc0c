"""The `simplicity-jax` command."""

import argparse
import pathlib
import sys
from collections.abc import Sequence

import jax

from simplicity_jax._src.cli import report
from simplicity_jax._src.core.checks import check_size
from simplicity_jax._src.core.files import VERSION
from simplicity_jax._src.dln.suite import SAMPLERS, Trial, run_trials
from simplicity_jax._src.dln.teachers import CLASSES, FAMILIES


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    arguments = parser.parse_args(argv)
    try:
        _run_dln(arguments)
    except (ValueError, OSError) as error:
        parser.exit(1, f"simplicity-jax: error: {error}\n")
    except KeyboardInterrupt:
        sys.exit(130)


def _run_dln(arguments: argparse.Namespace) -> None:
    if arguments.plot and arguments.plot.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise ValueError("--plot must end in .png, .pdf or .svg.")
    classes = list(CLASSES) if "all" in arguments.size_class else arguments.size_class
    check_size(20, teachers=arguments.teachers)
    trials = [
        Trial(
            size_class,
            arguments.family,
            arguments.seed,
            index,
            arguments.sampler,
            arguments.step_size,
            arguments.steps,
            arguments.batch_size,
            arguments.chains,
            arguments.widths and tuple(arguments.widths),
        )
        for size_class in classes
        for index in range(arguments.teachers)
    ]
    devices = jax.devices()[: arguments.chains]
    pending = run_trials(trials, arguments.json, devices=devices if len(devices) > 1 else None)
    print(report.HEADER, flush=True)
    rows = []
    for row in pending:
        rows.append(row)
        print(report.format_row(row), flush=True)
    print(report.format_summary(rows))
    if arguments.plot:
        report.save_plot(rows, arguments.plot)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="simplicity-jax")
    parser.add_argument("--version", action="version", version=VERSION)
    about = "Estimate the learning coefficients of deep linear networks, beside Aoyagi's values."
    dln = parser.add_subparsers(required=True, dest="command").add_parser(
        "dln", help=about, description=about
    )
    add = dln.add_argument
    add("--class", dest="size_class", nargs="+", choices=[*CLASSES, "all"], default=["1k"])
    add("--family", choices=FAMILIES, default="deepest")
    add("--teachers", type=_count, default=5, help="per class (default: 5)")
    add("--sampler", choices=SAMPLERS, default="default")
    add("--seed", type=_seed, default=0)
    add("--step-size", type=float, help="default: tuned, or the paper's for the other samplers")
    add("--steps", type=_count, help="per chain (default: within the paper's count of gradients)")
    add("--batch-size", type=_count, default=500)
    add("--chains", type=_count, default=1, help="spread over the devices that JAX sees")
    add("--widths", type=_count, nargs="+", help="fixed widths, the input first")
    add("--json", type=pathlib.Path, help="store each finished teacher here; a rerun skips it")
    add("--plot", type=pathlib.Path, help="write estimate against theory to this image")
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, got {text!r}")
    return int(text)


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(
            f"expected a whole number from 0 to 2^32 - 1, got {text!r}"
        )
    return int(text)
