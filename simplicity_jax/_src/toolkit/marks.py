"""What all plots share: their axes, and the marks on estimates that need care."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from simplicity_jax._src.io.quantity import describe
from simplicity_jax._src.llc.judging.regime import Regime

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PANEL_SIZE = 4.4, 3.2  # inches


def axes_or_new(ax: "Axes | None", size: tuple[float, float] | None = None) -> "Axes":
    from matplotlib import pyplot  # slow to import, and picks a backend

    return pyplot.subplots(figsize=size, layout="constrained")[1] if ax is None else ax


def mark_faults(ax: "Axes", x: np.ndarray, y: np.ndarray, ok: np.ndarray) -> None:
    _mark(ax, x[~ok], y[~ok], "x", "not ok")


def mark_regimes(ax: "Axes", x: np.ndarray, y: np.ndarray, regimes: Any) -> None:
    for regime, marker in ((Regime.FAR, "^"), (Regime.CURVATURE_ONLY, "s")):
        rows = np.asarray(regimes) == regime
        _mark(ax, x[rows], y[rows], marker, regime.name)


def _mark(ax: "Axes", x: np.ndarray, y: np.ndarray, marker: str, label: str) -> None:
    if len(x):
        new = None if label in ax.get_legend_handles_labels()[1] else label
        ax.plot(x, y, marker, color="black", fillstyle="none", ms=9, zorder=5, label=new)


def add_legend(ax: "Axes") -> None:
    if ax.get_legend_handles_labels()[0]:
        ax.legend(fontsize="small")


def state_setting(ax: "Axes", *sources: Any) -> None:
    """Under the axis. Only estimates and studies have one."""
    if text := "; ".join(filter(None, dict.fromkeys(map(describe, sources)))):
        place: Any = {"xycoords": ax.xaxis.label, "textcoords": "offset points"}
        ax.annotate(text, (0.5, 0), (0, -3), ha="center", va="top", size="small", c="0.35", **place)


def split(ax: "Axes | None", count: int) -> list["Axes"]:
    """`ax` becomes the first of so many panels."""
    if count == 1:
        return [axes_or_new(ax)]
    columns = count if count <= 3 else math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    ax = axes_or_new(ax, (_PANEL_SIZE[0] * columns, _PANEL_SIZE[1] * rows))
    if (space := ax.get_subplotspec()) is None:
        raise ValueError(f"This needs {count} panels. Pass an ax from subplots, or select fewer.")
    grid = space.subgridspec(rows, columns)
    ax.set_subplotspec(grid[0])
    return [ax, *(ax.figure.add_subplot(grid[i]) for i in range(1, count))]
