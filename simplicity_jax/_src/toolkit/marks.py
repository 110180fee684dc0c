"""What all plots share: their axes, and the marks on estimates that need care."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from simplicity_jax._src.io.quantity import differences
from simplicity_jax._src.llc.judging.regime import Regime
from simplicity_jax._src.llc.judging.result import LLCResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes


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


def regime_of(result: Any) -> Any:
    """What has none gets no mark."""
    regime = getattr(result, "regime", None)
    return np.zeros(np.shape(getattr(result, "ok", 0)), int) if regime is None else regime


def add_legend(ax: "Axes") -> None:
    if ax.get_legend_handles_labels()[0]:
        ax.legend(fontsize="small")


def check_one_setting(results: Mapping[Any, Any]) -> None:
    names = [name for name, result in results.items() if isinstance(result, LLCResult)]
    for name in names[1:]:
        if changed := differences(results[names[0]], results[name]):
            raise ValueError(
                f"{names[0]} and {name} differ in {', '.join(changed)}, so they are different "
                "quantities. Draw them apart, or measure all at one setting."
            )
