"""The default sampler against Aoyagi's values, from a thousand weights to a hundred million."""

import dataclasses
import itertools
import shutil
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from benchmarks.common.options import validation_parser
from benchmarks.common.reports import Report, Results, finish
from benchmarks.common.store import Store
from benchmarks.common.tables import Table, number
from benchmarks.validation.dln_tables import median_and_worst, short
from simplicity_jax._src.cli.report import format_row, save_plot
from simplicity_jax._src.dln.suite import Row, Trial, relative_error

# Class to the number of teachers, and of steps.
EXACT_GRADIENTS = {"1k": (20, 40_000), "10k": (20, 24_000), "100k": (10, 6000), "1M": (5, 3000)}
MINIBATCHES = {"1k": (20, 8000), "10k": (20, 8000), "100k": (5, 4000)}
MISS = 0.05
# A step costs the number of weights times the narrowest width. Each has three widths so alike that
# its coefficient depends on the rank, and is below that of a regular model of the same map.
CHOSEN_WIDTHS = [
    ("10M", 1000, (600, 2000, 2000, 500, 2000, 1800, 550)),
    ("10M", 1000, (700, 1500, 1800, 1200, 500, 1600, 1400, 1100, 650)),
    ("10M", 1000, (800, 2000, 2000, 2000, 500, 700)),
    ("100M", 1600, (256, 5000, 5000, 5000, 256, 5000, 5000, 5000, 256)),
]


def trials(seed: int) -> list[Trial]:
    first = Trial(seed=seed, protocol="scaled", gradients="exact")
    drawn = [
        dataclasses.replace(first, size_class=name, index=i, num_steps=steps, gradients=gradients)
        for gradients, rungs in (("exact", EXACT_GRADIENTS), ("minibatch", MINIBATCHES))
        for name, (count, steps) in rungs.items()
        for i in range(count)
    ]
    return drawn + [
        dataclasses.replace(first, size_class=name, index=i, num_steps=steps, widths=widths)
        for i, (name, steps, widths) in enumerate(CHOSEN_WIDTHS)
    ]


def measure(store: Store, trial: Trial) -> Row:
    def run() -> Row:
        jax.clear_caches()  # every teacher has its own shapes, and programs pile up
        return trial.run(checkpoints=checkpoints, progress=False)

    checkpoints = store.folder / f"chains-{trial.name}"
    row: Row = store.once(trial.name, run)
    shutil.rmtree(checkpoints, ignore_errors=True)
    if trial.exact_is_affordable:
        teacher = dataclasses.replace(trial, num_steps=None, gradients="exact")
        row |= store.once(f"exact-{teacher.name}", teacher.exact)
    print(format_row(row), flush=True)
    return row


def lengthening(trial: Trial, row: Row) -> int:
    """How many times as long a second run is, which shows whether a miss is slow mixing; or 0."""
    if trial.gradients != "exact" or abs(relative_error(row)) <= MISS:
        return 0
    return 3 if trial.size_class.endswith("M") else 8


def gradients_of(row: Row) -> str:
    return str(row["trial"].get("gradients", "minibatch"))


def tables(results: Results) -> dict[str, Table]:
    def summary(name: str, gradients: str, rows: list[Row]) -> list[object]:
        sizes, known = [row["parameters"] for row in rows], [r for r in rows if r.get("exact")]
        return [
            name,
            gradients,
            f"{min(sizes):,}" + f" to {max(sizes):,}" * (len(rows) > 1),
            f"{rows[0]['trial']['num_steps']:,}",
            f"{sum(row['status'] == 'OK' for row in rows)} of {len(rows)}",
            median_and_worst(rows),
            len(known),
            median_and_worst(known, "exact", "theory"),
            median_and_worst(known, "llc", "exact"),
        ]

    rows = sorted(results["teachers"], key=gradients_of)
    groups = itertools.groupby(rows, lambda row: (row["trial"]["size_class"], gradients_of(row)))
    header = ["Class", "Gradients", "Weights", "Steps", "ok", "Error against Aoyagi"]
    header += ["With an exact value", "The protocol's error", "The sampler's error"]
    largest = (
        [
            f"{row['parameters']:,}",
            ", ".join(map(str, row["widths"])),
            min(row["layer_ranks"]),
            f"{row['theory']:,}".removesuffix(".0"),
            f"{number(row['llc']):,.0f} ± {number(row['stderr']):,.0f}",
            f"{relative_error(row):+.1%}",
            row["status"],
        ]
        for row in rows
        if row["trial"]["size_class"].endswith("M")
    )
    misses = (
        [
            ", ".join(map(str, runs[0]["widths"])),
            min(runs[0]["layer_ranks"]),
            f"{relative_error(runs[0], 'exact'):+.1%}" if runs[0].get("exact") else "",
            *(
                f"{relative_error(run):+.1%}, {run['status']}, {run['trial']['num_steps']:,} steps"
                for run in runs
            ),
        ]
        for runs in results["misses"]
    )
    columns = ["Widths", "Rank", "The protocol's error", "First run", "Longer run"]
    return {
        "ladder": Table(header, [summary(*key, list(group)) for key, group in groups]),
        "ladder-misses": Table(columns, misses),
        "ladder-largest": Table(
            ["Weights", "Widths", "Rank", "Aoyagi", "Estimate", "Error", "Status"], largest
        ),
    }


def plot(results: Results, path: Path) -> None:
    save_plot([row for row in results["teachers"] if gradients_of(row) == "exact"], path)


def trim(results: Results) -> Results:
    misses = [[*map(short, runs)] for runs in results["misses"]]
    return results | {"teachers": [*map(short, results["teachers"])], "misses": misses}


REPORTS = [Report("ladder", tables, plot, trim)]


def main(argv: Sequence[str]) -> None:
    parser = validation_parser("ladder", __doc__, seed=3)
    names = np.unique([trial.size_class for trial in trials(0)]).tolist()
    parser.add_argument("--classes", nargs="+", choices=names, default=names)
    arguments = parser.parse_args(argv)
    store = Store(arguments.out / "ladder")
    chosen = [trial for trial in trials(arguments.seed) if trial.size_class in arguments.classes]
    rows = [measure(store, trial) for trial in chosen]
    misses = [
        [row, measure(store, dataclasses.replace(trial, num_steps=times * (trial.num_steps or 0)))]
        for trial, row in zip(chosen, rows, strict=True)
        if (times := lengthening(trial, row))
    ]
    found = {"teachers": rows, "misses": misses}
    command = f"ladder --seed {arguments.seed}"
    command += "" if arguments.classes == names else f" --classes {' '.join(arguments.classes)}"
    finish(REPORTS[0], store, command, found, arguments.publish)
