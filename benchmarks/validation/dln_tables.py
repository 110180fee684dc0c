"""The tables of the deep linear networks."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from benchmarks.common.reports import Report, Results
from benchmarks.common.tables import Table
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


def uncertified_table(results: Results) -> dict[str, Table]:
    def row(rows: list[Row], teachers: str, sampler: str) -> list[Any]:
        known = [row for row in rows if row["exact"]]
        passed = [row for row in known if row["status"] == "OK"]
        return [
            rows[0]["trial"]["size_class"],
            teachers,
            f"{len(known)} of {len(rows)}",
            median_and_worst(known, "llc", "exact"),
            len(passed),
            sum(abs(relative_error(row, "llc", "exact")) > 0.06 for row in passed),
            median_and_worst(known),
            median_and_worst(known, "exact", "theory"),
        ]

    header = ["Class", "Teachers", "With an exact value", "Estimate against exact", "ok"]
    header += ["ok and off by over 6%", "Estimate against theory", "Exact against theory"]
    return {"dln-uncertified": Table(header, (row(**group) for group in results["groups"]))}


def median_and_worst(rows: Sequence[Row], of: str = "llc", against: str = "theory") -> str:
    """The median size of the errors, and in brackets the largest, with its sign."""
    errors = [relative_error(row, of, against) for row in rows]
    return f"{np.median(np.abs(errors)):.1%} ({max(errors, key=abs):+.1%})" if rows else ""


def short(row: Row) -> Row:
    """Without what the command already says."""
    settings = ("size_class", "index", "num_steps", "gradients")
    kept = {name: x for name, x in row.items() if name not in ("library_version", "device")}
    return kept | {"trial": {name: x for name, x in row["trial"].items() if name in settings}}


def trim(results: Results) -> Results:
    groups = [group | {"rows": [*map(short, group["rows"])]} for group in results["groups"]]
    return results | {"groups": groups}


CERTIFIED, RIVALS = (
    Report(name, functools.partial(groups_table, name), trim=trim) for name in ("dln", "dln-rivals")
)
UNCERTIFIED = Report("dln-uncertified", uncertified_table, trim=trim)
TIME = Report("dln-time", time_table)
