"""Time per chain-step, compile time and peak memory, beside a bare gradient and devinterp."""

import functools
import importlib.util
import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.common.files import StudyError
from benchmarks.common.options import positive
from benchmarks.common.origin import num_cores
from benchmarks.common.reports import Report, Results, finish, write_results
from benchmarks.common.tables import Table, markdown
from benchmarks.speed import cells
from benchmarks.speed.meters import TURNS
from benchmarks.speed.models import Case
from benchmarks.speed.processes import ProcessFailed, in_new_process
from benchmarks.speed.session import command, open_store, timing_parser

CPU_ROWS = {
    "768-32": Case("linear", 16, 32, 10_000),
    "3k-500": Case("linear", 32, 500, 2000),
    "97k-32": Case("linear", 180, 32, 1000),
    "97k-500": Case("linear", 180, 500, 240),
    "1M-32": Case("linear", 576, 32, 160),
    "1M-500": Case("linear", 576, 500, 80),
    "cnn": Case("cnn", 32, 64, 80),
    "transformer": Case("transformer", 64, 16, 80, depth=4, n=512),
    "resnet18": Case("resnet", 64, 8, 24, depth=2, num_chains=2, n=64),
}
ACCELERATOR_ROWS = {
    name: CPU_ROWS[name]._replace(num_steps=max(CPU_ROWS[name].num_steps, 1000))
    for name in ("768-32", "97k-32", "1M-32", "1M-500", "cnn", "transformer")
} | {
    "256-chains": Case("linear", 32, 32, 2000, num_chains=256),
    "resnet18-256": Case("resnet", 64, 256, 200, depth=2, num_chains=2),
    "100M": Case("linear", 2500, 500, 200, depth=16, num_chains=1),
    "gpt2": Case(
        "transformer", 768, 2, 200, 12, num_chains=1, n=64, tokens=1024, vocabulary=50_257
    ),
}
ROWS = ACCELERATOR_ROWS | CPU_ROWS
COLUMNS = {
    "floor": "Floor",
    "plain": "SGLD, plain",
    "best": "SGLD, best",
    "default": "Default",
    "devinterp": "devinterp",
}
# Short runs are seldom ok, but only these statuses can change what a step costs.
_BROKEN = ("DIVERGED", "NON_FINITE_LOSS", "NON_FINITE_GRADIENT")


def measure(column: str, case: Case, repeats: int, **variables: str) -> cells.Cell:
    if column == "devinterp":
        variables["JAX_PLATFORMS"] = "cpu"  # leaves the accelerator's memory to PyTorch
    elif column != "plain":
        variables["JAX_NUM_CPU_DEVICES"] = str(min(num_cores(), case.num_chains))
    return in_new_process(cells.measure, column, case, repeats, **variables)


def tables(name: str, results: Results) -> dict[str, Table]:
    shown = {name: x for name, x in COLUMNS.items() if name in results["rows"][0]["cells"]}
    compiled = {name: x for name, x in shown.items() if name != "devinterp"}

    def cell(row: Results, column: str, field: str, form: str, unit: float = 1) -> str:
        found = row["cells"].get(column, "not run")
        if isinstance(found, str):
            return found
        broken = field == "step" and found.get("status") in _BROKEN
        return format(found[field] / unit, form) + (f" ({found['status']})" if broken else "")

    def ratio(row: Results, above: str, below: str) -> str:
        pair = [row["cells"].get(column) for column in (above, below)]
        measured = all(isinstance(found, dict) for found in pair)
        return f"{pair[0]['step'] / pair[1]['step']:.2f}x" if measured else ""

    def times(row: Results) -> list[Any]:
        return [
            row["name"],
            f"{row['weights']:,}",
            "{batch_size}, {num_chains}, {num_steps:,}".format(**row["case"]),
            *(cell(row, column, "step", ",.1f", 1e-6) for column in shown),
            cell(row, "default", "gradients_per_step", ".2f"),
            ratio(row, "default", "floor"),
            ratio(row, "devinterp", "default"),
        ]

    def costs(row: Results) -> list[Any]:
        compiling = [cell(row, column, "compile", ".1f") for column in compiled]
        memory = [cell(row, column, "peak_bytes", ".2f", 1e9) for column in shown]
        return [row["name"], *compiling, *memory]

    labels = shown.values()
    first = ["Model", "Weights", "Batch, chains, steps", *(f"{x}, µs" for x in labels)]
    first += ["Default's gradients a step", "Default / floor", "devinterp / default"]
    second = ["Model", *(f"{x} compiles, s" for x in compiled.values())]
    second += [f"{x}, GB" for x in labels]
    return {
        name: Table(first, map(times, results["rows"])),
        f"{name}-costs": Table(second, map(costs, results["rows"])),
    }


ON_CPU, ON_ACCELERATOR = (
    Report(name, functools.partial(tables, name)) for name in ("speed", "speed-accelerator")
)
REPORTS = [ON_CPU]  # those that the docs show


def main(argv: Sequence[str]) -> None:
    parser = timing_parser("speed", __doc__)
    parser.add_argument(
        "--rows", nargs="+", choices=ROWS, help="by default, all that suit the device"
    )
    parser.add_argument("--columns", nargs="+", choices=COLUMNS)
    parser.add_argument(
        "--together", type=positive, help="cells that compile side by side, and are timed in turn"
    )
    arguments = parser.parse_args(argv)
    store, backend = open_store("speed", arguments)
    report, suited = (ON_CPU, CPU_ROWS) if backend == "cpu" else (ON_ACCELERATOR, ACCELERATOR_ROWS)
    recorded, failed, sharing = command("speed", arguments, "rows", "columns"), [], {}
    if arguments.together:
        recorded += f" --together {arguments.together}"
        sharing = {TURNS: str(store.folder.resolve() / "turns")}
        sharing["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    names = arguments.rows or (ROWS if arguments.dry_run else suited)
    cases = {name: (ROWS | suited)[name] for name in names}
    cases = {name: case.tiny() if arguments.dry_run else case for name, case in cases.items()}

    def cell(name: str, column: str) -> cells.Cell | str:
        if column == "devinterp" and not importlib.util.find_spec("devinterp"):
            stored = (store.folder / f"{name}-{column}.json").exists()
            if store.fresh or not stored:
                return "not installed"
        try:
            given = column, cases[name], arguments.repeats
            return store.once(f"{name}-{column}", measure, *given, **sharing)
        except ProcessFailed as error:  # such as running out of memory; the other cells go on
            print(f"{name}, {column}: {error}", file=sys.stderr)
            failed.append(f"{name} ({column})")
            return "failed"

    def in_waves(due: list[tuple[str, str]], size: int) -> Iterator[cells.Cell | str]:
        with ThreadPoolExecutor(size) as threads:
            for start in range(0, len(due), size):
                yield from threads.map(lambda place: cell(*place), due[start : start + size])

    rows, columns = [], arguments.columns or COLUMNS
    measured = in_waves(list(itertools.product(cases, columns)), arguments.together or 1)
    for name, case in cases.items():
        row = {"name": name, "weights": sum(map(math.prod, case.shapes())), "case": case._asdict()}
        rows.append(row | {"cells": {column: next(measured) for column in columns}})
        write_results(store, recorded, {"rows": rows})
        for table in report.tables({"rows": rows[-1:]}).values():
            print(markdown(table), end="\n\n", flush=True)
    finish(report, store, recorded, {"rows": rows}, arguments.publish and not failed)
    if failed:
        raise StudyError(f"These cells failed, and a second run tries again: {', '.join(failed)}.")
