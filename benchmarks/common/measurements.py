"""Resumable measurements for the benchmarks that validate the library."""

import argparse
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import simplicity_jax as sj
from benchmarks.common.files import read_json, write_json

FORMAT_VERSION = 1


def parser_for(description: str | None, stores: bool = True) -> argparse.ArgumentParser:
    # Statuses go into the tables, and many runs here are bad on purpose.
    warnings.filterwarnings("ignore", "This LLC is not reliable")
    parser = argparse.ArgumentParser(description=description)
    if stores:
        parser.add_argument("--out", type=Path, default=Path("out"), help="keeps finished parts")
    parser.add_argument(
        "--seed", type=int, default=2, help="the library was tuned on seeds 0 and 1"
    )
    return parser


def stored(path: Path, compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`compute(*args, **kwargs)`, or what it gave when this path was first written."""
    if not path.exists():
        write_json(path, {"format_version": FORMAT_VERSION, "value": compute(*args, **kwargs)})
    return read_json(path)["value"]


def brief(result: sj.LLCResult) -> dict[str, Any]:
    return {
        "llc": float(result.llc),
        "stderr": float(result.stderr),
        "status": sj.Status(int(result.status.max())).name,
        "gradients": int(result.gradient_evaluations.max()),
    }


def show(run: dict[str, Any]) -> str:
    if run["llc"] is None:
        return str(run["status"])
    flag = "" if run["status"] == "OK" else f" ({run['status']})"
    return f"{run['llc']:.4g} ± {run['stderr']:.2g}{flag}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """As Markdown, each row as soon as it is ready."""
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
