"""The tables and the plot of the deep linear networks."""

import functools
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common.reports import Report, Results
from benchmarks.common.tables import Table, number
from simplicity_jax._src.cli.report import save_plot
from simplicity_jax._src.dln.suite import Row, relative_error


def summary(rows: Sequence[Row], teachers: str, sampler: str) -> list[Any]:
    errors = np.abs([relative_error(row) for row in rows])
    pairs = [(a, b) for a, b in itertools.permutations(rows, 2) if a["theory"] < b["theory"]]
    in_order = [None not in (a["llc"], b["llc"]) and a["llc"] < b["llc"] for a, b in pairs]
    return [
        rows[0]["trial"]["size_class"],
        teachers,
        sampler,
        len(rows),
        f"{np.median(errors):.1%}",
        f"{errors.max():.1%}",
        (errors <= 0.06).sum(),
        np.isinf(errors).sum(),
        sum(row["status"] == "OK" for row in rows),
        f"{np.mean(in_order):.0%}" if pairs else "",
        f"{max(row['gradient_evaluations'] for row in rows):,}",
    ]


def groups_table(name: str, results: Results) -> dict[str, Table]:
    header = ["Class", "Teachers", "Sampler", "Count", "Median error", "Worst", "Within 6%"]
    header += ["Diverged", "ok", "Pairs in order", "Gradients"]
    return {name: Table(header, (summary(**group) for group in results["groups"]))}


def time_table(results: Results) -> dict[str, Table]:
    def row(sampler: str, steps: int, errors: list[Any], seconds: list[float]) -> list[Any]:
        sizes = np.nan_to_num(np.abs(np.array(errors, float)), nan=np.inf)
        within = f"{(sizes <= 0.05).sum()} of {len(sizes)}"
        return [sampler, f"{steps:,}", f"{np.median(sizes):.1%}", within, f"{np.mean(seconds):.2f}"]

    header = ["Sampler", "Steps", "Median error", "Within 5%", "Mean CPU seconds"]
    return {"dln-time": Table(header, (row(**runs) for runs in results["lengths"]))}


def large_table(results: Results) -> dict[str, Table]:
    rows = (
        [
            f"{row['parameters']:,}",
            len(row["layer_ranks"]),
            row["trial"]["family"],
            f"{row['trial']['num_steps']:,}",
            f"{row['theory']:,}".removesuffix(".0"),
            f"{number(row['llc']):,.0f} ± {number(row['stderr']):,.0f}",
            f"{relative_error(row):+.1%}",
            row["status"],
        ]
        for row in results["teachers"]
    )
    header = ["Parameters", "Layers", "Family", "Steps", "Theory", "Estimate", "Error", "Status"]
    return {"dln-large": Table(header, rows)}


def misses_table(results: Results) -> dict[str, Table]:
    rows = (
        [f"{runs[0]['parameters']:,}", *(f"{relative_error(run):+.1%}" for run in runs[1:])]
        for runs in results["misses"]
    )
    header = ["Parameters", "Error with 3x the steps", "Error with 30x nbeta"]
    return {"dln-misses": Table(header, rows)}


def plot(results: Results, path: Path) -> None:
    save_plot([row for group in results["groups"] for row in group["rows"]], path)


def trim(results: Results) -> Results:
    """Without what the command and a group's labels already say."""

    def short(row: Row) -> Row:
        trial = {name: row["trial"][name] for name in ("size_class", "index")}
        kept = (
            "widths",
            "layer_ranks",
            "theory",
            "llc",
            "stderr",
            "status",
            "gradient_evaluations",
        )
        return {"trial": trial} | {name: row[name] for name in kept}

    groups = [group | {"rows": [*map(short, group["rows"])]} for group in results["groups"]]
    return results | {"groups": groups}


CERTIFIED = Report("dln", functools.partial(groups_table, "dln"), plot, trim)
RIVALS, UNCERTIFIED = (
    Report(name, functools.partial(groups_table, name), trim=trim)
    for name in ("dln-rivals", "dln-uncertified")
)
TIME = Report("dln-time", time_table)
LARGE = Report("dln-large", large_table)
MISSES = Report("dln-misses", misses_table)
