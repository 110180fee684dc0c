"""The table and the plot of estimate against theory."""

import pathlib
from collections.abc import Sequence

import numpy as np

from simplicity_jax._src.dln.suite import Row, relative_error

_COLUMNS = "{:>10} {:>6} {:>5} {:>12} {:>12} {:>9} {:>8}  {}"
HEADER = _COLUMNS.format(
    "parameters", "layers", "rank", "theory", "estimate", "stderr", "error", "status"
)


def format_row(row: Row) -> str:
    numbers = [
        "-" if row[name] is None else f"{row[name]:.1f}" for name in ("theory", "llc", "stderr")
    ]
    error = "-" if row["llc"] is None else f"{relative_error(row):+.1%}"
    ranks = row["layer_ranks"]
    return _COLUMNS.format(
        f"{row['parameters']:,}", len(ranks), min(ranks), *numbers, error, row["status"]
    )


def format_summary(rows: Sequence[Row]) -> str:
    errors = np.abs([relative_error(row) for row in rows])
    summary = (
        f"Median error {np.median(errors):.1%}, worst {errors.max():.1%}; "
        f"{sum(row['status'] == 'OK' for row in rows)} of {len(rows)} ok."
    )
    if any(row["trial"]["family"] == "paper" for row in rows):
        summary += " For this family, theory is only a lower bound."
    return summary


def save_plot(rows: Sequence[Row], path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((5.5, 5), layout="constrained")
    ax = figure.subplots()
    shown = [row for row in rows if row["llc"] is not None and row["llc"] > 0]
    for name in dict.fromkeys(row["trial"]["size_class"] for row in shown):
        group = [row for row in shown if row["trial"]["size_class"] == name]
        points = np.array([(row["theory"], row["llc"]) for row in group])
        ax.scatter(
            points[:, 0], points[:, 1], s=22, alpha=0.8, label=f"{name} class ({len(group)})"
        )
    if faults := [(row["theory"], row["llc"]) for row in shown if row["status"] != "OK"]:
        ax.plot(*np.array(faults).T, "x", color="black", mew=0.8, label="not ok")
    ends = [min(row["theory"] for row in rows) / 2, max(row["theory"] for row in rows) * 2]
    ax.plot(ends, ends, color="0.5", lw=0.8, zorder=0, label="estimate = theory")
    ax.set(xscale="log", yscale="log", xlabel="theory", ylabel="estimated learning coefficient")
    hidden = len(rows) - len(shown)
    ax.set_title("Deep linear networks" + (f" ({hidden} diverged or negative)" if hidden else ""))
    ax.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
