"""`simplicity-jax dln` against Aoyagi's value, from a thousand weights to a hundred million."""

import itertools
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.common.options import validation_parser
from benchmarks.common.origin import current_origin
from benchmarks.common.reports import Report, Results, finish
from benchmarks.common.store import Store
from benchmarks.common.tables import Table
from simplicity_jax._src.cli import main as command_line
from simplicity_jax._src.cli.report import save_plot
from simplicity_jax._src.dln.exact import exact_llc
from simplicity_jax._src.dln.store import read_rows
from simplicity_jax._src.dln.suite import Row, Trial, relative_error
from simplicity_jax._src.dln.teachers import CLASSES, aligned_layers
from simplicity_jax._src.dln.theory import learning_coefficient, regular_share

WITH_SGLD = ("1k", "10k", "100k", "1M")
SHORT = ["--steps", "500", "--batch-size", "500"]  # too short to be annealed
_TWIN_WIDTH = 48


def commands(name: str) -> list[list[str]]:
    """Two teachers of a class are very singular, and the others nearly or wholly regular."""
    families = [["--family", "deepest", "--teachers", "2", "--max-regular", "0.8"]]
    short = [] if name in WITH_SGLD else SHORT
    if name == "100M":  # its smooth teachers are shallow, and so far smaller than its name
        families.append(["--family", "deepest", "--teachers", "1", *short])
    families.append(["--family", "smooth", "--teachers", "1" if name == "100M" else "3", *short])
    samplers = ["default", "sgld"] if name in WITH_SGLD else ["default"]
    return [["--class", name, *x, "--sampler", y, "--no-exact"] for y in samplers for x in families]


def error_of_setting(row: Row) -> float:
    """Of the exact sampler on a narrow twin of a `deepest` teacher, at the twin's own setting."""
    scale = min(_TWIN_WIDTH / statistics.geometric_mean(row["widths"]), 1)
    widths = tuple(round(scale * width) for width in row["widths"])
    rank = round(scale * min(row["layer_ranks"]))
    layers = aligned_layers(np.random.default_rng(0), widths, rank)
    setting: Any = Trial(widths=widths, protocol="limit").quantity
    found = exact_llc(jax.random.key(0), layers, **setting)
    return float(found.llc) / learning_coefficient(widths, rank)[0] - 1


def of_sampler(results: Results, sampler: str) -> dict[tuple[int, str, int], Row]:
    rows = ((row["trial"], row) for row in results["teachers"])
    found = {
        (list(CLASSES).index(trial["size_class"]), trial["family"], trial["index"]): row
        for trial, row in rows
        if trial["sampler"] == sampler
    }
    return dict(sorted(found.items()))


def tables(results: Results) -> dict[str, Table]:
    ours, theirs = (of_sampler(results, name) for name in ("default", "sgld"))

    def errors_and_time(rows: list[Row]) -> list[str]:
        if not (errors := list(map(relative_error, rows))):
            return ["not run", ""]
        spread = f"{np.median(np.abs(errors)):.1%} ({max(errors, key=abs):+.1%})"
        return [spread, f"{np.median([row['seconds'] for row in rows]):.0f}"]

    def summary(places: list[tuple[int, str, int]]) -> list[str]:
        rows = [ours[place] for place in places]
        return [
            rows[0]["trial"]["size_class"],
            f"{max(row['parameters'] for row in rows):,}",
            f"{sum(row['status'] == 'OK' for row in rows)} of {len(rows)}",
            *errors_and_time(rows),
            *errors_and_time([theirs[place] for place in places if place in theirs]),
        ]

    def each(row: Row, sgld: Row | None) -> list[str]:
        ranks = row["layer_ranks"]
        return [
            f"{row['parameters']:,}, {len(ranks)}, {regular_share(row['widths'], ranks):.2f}",
            f"{row['setting_error']:+.0%}" if "setting_error" in row else "",
            *(f"{relative_error(x):+.1%}, {x['seconds']:.0f} s" if x else "" for x in (row, sgld)),
        ]

    classes = (summary(list(x)) for _, x in itertools.groupby(ours, lambda place: place[0]))
    header = ["Class", "Most weights", "ok", "Our error", "Seconds", "SGLD's error", "Seconds"]
    columns = ["Weights, layers, regular share", "The setting", "Ours", "SGLD"]
    return {
        "ladder": Table(header, classes),
        "ladder-teachers": Table(columns, (each(row, theirs.get(x)) for x, row in ours.items())),
    }


def plot(results: Results, path: Path) -> None:
    save_plot(list(of_sampler(results, "default").values()), path)


REPORTS = [Report("ladder", tables, plot)]


def main(argv: Sequence[str]) -> None:
    parser = validation_parser("ladder", __doc__, seed=4)
    parser.add_argument("--classes", nargs="*", choices=CLASSES, default=list(CLASSES))
    arguments = parser.parse_args(argv)
    store, seed = Store(arguments.out / "ladder"), arguments.seed
    path = store.folder / "teachers.json"
    for flags in itertools.chain(*map(commands, arguments.classes)):
        command_line.main(["dln", *flags, "--seed", str(seed), "--json", str(path)])
    # Whatever the command has stored there counts, since the large classes take hours on a CPU.
    rows = [row for row in read_rows(path) if row["trial"]["seed"] == seed]
    for row in rows:
        if row["trial"]["family"] == "deepest" and row["trial"]["sampler"] == "default":
            name = "twin-{size_class}-{seed}-{index}".format(**row["trial"])
            row["setting_error"] = store.once(name, error_of_setting, row)
    store.origins.append(current_origin())
    finish(REPORTS[0], store, f"ladder --seed {seed}", {"teachers": rows}, arguments.publish)
