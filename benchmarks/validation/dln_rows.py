"""Summaries of the records of deep linear networks."""

from collections.abc import Sequence

import numpy as np

from simplicity_jax._src.dln.suite import Row, relative_error


def median_and_worst(rows: Sequence[Row], of: str = "llc", against: str = "theory") -> str:
    """The median size of the errors, and in brackets the largest, with its sign."""
    errors = [relative_error(row, of, against) for row in rows]
    return f"{np.median(np.abs(errors)):.1%} ({max(errors, key=abs):+.1%})" if rows else ""


def short(row: Row) -> Row:
    """Without what the command already says."""
    settings = ("size_class", "index", "num_steps", "batch_size")
    kept = {name: x for name, x in row.items() if name not in ("library_version", "device")}
    return kept | {"trial": {name: x for name, x in row["trial"].items() if name in settings}}
