"""The options that the commands share."""

import argparse
import warnings
from pathlib import Path


def parser_for(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m benchmarks {name}", description=description)
    parser.add_argument("--out", type=Path, default=Path("out"), help="keeps finished parts")
    parser.add_argument(
        "--publish", action="store_true", help="also write the results to benchmarks/results"
    )
    return parser


def validation_parser(name: str, description: str | None, seed: int = 2) -> argparse.ArgumentParser:
    # Statuses go into the tables, and many runs here are bad on purpose.
    warnings.filterwarnings("ignore", "This LLC is")
    parser = parser_for(name, description)
    parser.add_argument(
        "--seed", type=int, default=seed, help="the library was tuned on seeds 0 and 1"
    )
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)
