"""The table and the plot of estimate against theory."""

import pathlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from simplicity_jax._src.dln.suite import Row, relative_error
from simplicity_jax._src.dln.theory import regular_share

_COLUMNS = "{:>11} {:>6} {:>5} {:>7} {:>11} {:>11} {:>11} {:>8} {:>9} {:>8} {:>7}  {}"
HEADER = _COLUMNS.format(
    *("parameters", "layers", "rank", "regular", "theory", "exact", "estimate", "stderr"),
    *("protocol", "sampler", "error", "status"),
)
# The protocol's error, the sampler's, and both together.
_ERRORS = (("exact", "theory"), ("llc", "exact"), ("llc", "theory"))


def format_row(row: Row) -> str:
    numbers = [
        "-" if row.get(name) is None else f"{row[name]:.1f}"
        for name in ("theory", "exact", "llc", "stderr")
    ]
    errors = [
        f"{relative_error(row, *pair):+.1%}" if all(map(row.get, pair)) else "-" for pair in _ERRORS
    ]
    ranks = row["layer_ranks"]
    teacher = f"{row['parameters']:,}", len(ranks), min(ranks)
    share = f"{regular_share(row['widths'], ranks):.2f}"
    return _COLUMNS.format(*teacher, share, *numbers, *errors, row["status"])


def format_summary(rows: Sequence[Row]) -> str:
    errors = np.abs([relative_error(row) for row in rows])
    summary = (
        f"Median error {np.median(errors):.1%}, worst {errors.max():.1%}; "
        f"{sum(row['status'] == 'OK' for row in rows)} of {len(rows)} ok."
    )
    if any(row["trial"]["family"] == "paper" for row in rows):
        summary += " For this family, theory is only a lower bound."
    if known := [row for row in rows if row.get("exact")]:
        protocol, sampler = (
            np.median([abs(relative_error(row, *pair)) for row in known]) for pair in _ERRORS[:2]
        )
        summary += (
            f"\nOf {len(known)} with an exact value at their nbeta: the protocol's median error "
            f"(exact against theory) is {protocol:.1%}, and the sampler's (estimate against "
            f"exact) {sampler:.1%}."
        )
    return summary


def save_plot(rows: Sequence[Row], path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((10, 4.2), layout="constrained")
    values, errors = figure.subplots(1, 2)
    shown = [row for row in rows if row["llc"] is not None and row["llc"] > 0]

    def mark(group: list[Row], name: str, **style: Any) -> None:
        if group:
            values.plot(*np.array([(x["theory"], x[name]) for x in group]).T, ls="", **style)
            points = [(x["parameters"], 100 * relative_error(x, name)) for x in group]
            errors.plot(*np.array(points).T, ls="", **style)

    for name in dict.fromkeys(row["trial"]["size_class"] for row in shown):
        group = [row for row in shown if row["trial"]["size_class"] == name]
        mark(group, "llc", marker="o", ms=5, alpha=0.8, label=f"{name} class ({len(group)})")
    known = [row for row in shown if row.get("exact")]
    mark(known, "exact", marker="_", color="0.2", label="exact at this nbeta")
    faults = [row for row in shown if row["status"] != "OK"]
    mark(faults, "llc", marker="x", color="black", mew=0.8, label="not ok")
    ends = [min(row["theory"] for row in rows) / 2, max(row["theory"] for row in rows) * 2]
    values.plot(ends, ends, color="0.5", lw=0.8, zorder=0)
    errors.axhline(0, color="0.5", lw=0.8, zorder=0)
    values.set(xscale="log", yscale="log", xlabel="theory", ylabel="learning coefficient")
    errors.set(xscale="log", xlabel="weights", ylabel="error against theory (%)")
    hidden = len(rows) - len(shown)
    figure.suptitle("Deep linear networks" + (f" ({hidden} diverged or negative)" * bool(hidden)))
    values.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
