"""Curves along training, from a tracker or a study."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from simplicity_jax._src.io.studies import History, flat_history, flat_row
from simplicity_jax._src.toolkit.cells import check_one_setting, regime_of, with_axes
from simplicity_jax._src.toolkit.marks import (
    add_legend,
    axes_or_new,
    mark_faults,
    mark_regimes,
    split,
    state_setting,
)
from simplicity_jax._src.toolkit.tracking import Tracker, curve

if TYPE_CHECKING:
    import xarray
    from matplotlib.axes import Axes

_COLOURS = 10  # that Matplotlib tells apart, and so the most curves in a panel


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray
    errors: np.ndarray
    ok: np.ndarray
    regimes: Any
    source: Any  # has the setting


class Panel(NamedTuple):
    title: str
    quantity: str
    curves: dict[str, Curve]

    @property
    def source(self) -> Any:
        return next(iter(self.curves.values())).source


def along_training(
    tracker: "Tracker | History | xarray.Dataset",
    names: str | Sequence[str] | None = None,
    *,
    ax: "Axes | None" = None,
) -> "Axes":
    """Every curve of a tracker or of a `study`, or the measures or parts in `names`.

    Two measures share one panel, with an axis each. Otherwise each measure, data set and layer of
    heads has a panel, in the space of `ax`. The first is returned, and its `figure` holds them all.
    Steps that are spaced logarithmically get such an axis.
    """
    names = [names] if isinstance(names, str) else names
    source: Any = getattr(tracker, "history", tracker)
    is_study = hasattr(tracker, "data_vars")
    panels = _of_study(tracker, names) if is_study else _of_history(source, names)
    if not panels:
        raise ValueError("There is no curve to draw: nothing has been measured, or names is empty.")
    steps = np.concatenate([x.steps for panel in panels for x in panel.curves.values()])
    if not is_study and len(panels) == 2 and not any(panel.title for panel in panels):
        ax = axes_or_new(ax)
        for i, (side, panel) in enumerate(zip((ax, ax.twinx()), panels, strict=True)):
            _draw(side, panel, first_colour=i)  # type: ignore[arg-type]
            side.yaxis.label.set_color(f"C{i}")
        _set_step_axis(ax, steps)
        state_setting(ax, *(panel.source for panel in panels))
        return ax
    every = split(ax, len(panels))
    for side, panel in zip(every, panels, strict=True):
        _draw(side, panel)
        _set_step_axis(side, steps)
        state_setting(side, panel.source)
    return every[0]


def _of_history(history: History, names: Sequence[str] | None) -> list[Panel]:
    flat = flat_history(history)

    def measured(name: str) -> Curve:
        steps, *readings = curve(flat, name)
        results = {f"step {step}": flat[step][name] for step in steps}
        check_one_setting(results)
        return Curve(steps, *readings, list(map(regime_of, results.values())), flat[steps[0]][name])  # type: ignore[call-arg]

    panels = []
    every = dict.fromkeys(name for row in history.values() for name in row)
    for name in every if names is None else names:
        rows = [flat_row({name: row[name]}) for row in history.values() if name in row]
        entries = {entry: result for row in rows for entry, result in row.items()}
        if entries.keys() <= {name}:
            panels.append(Panel("", name, {"": measured(name)}))
            continue
        parts = {entry.removeprefix(f"{name}/"): measured(entry) for entry in entries}
        for panel in _grouped(parts, name, name):
            panels += _by_setting(panel, entries)
    return panels


def _by_setting(panel: Panel, entries: dict[str, Any]) -> list[Panel]:
    """Entries of one measure that are different quantities get a panel each."""
    try:
        check_one_setting(entries)
    except ValueError:
        return [
            Panel(f"{panel.title} {x}", panel.quantity, {"": panel.curves[x]}) for x in panel.curves
        ]
    return [panel]


def _of_study(study: Any, names: Sequence[str] | None) -> list[Panel]:
    if "llc" not in study or "step" not in study.llc.dims:
        raise ValueError("This data set must come from study, and keep its axis step.")
    study = with_axes(study)
    parts = list(map(str, study.part.values)) if "part" in study.coords else [""]
    if unknown := [name for name in names or () if name not in parts]:
        raise ValueError(f"The study has no part {unknown[0]!r}. Its parts are {parts[:20]}.")
    if study.step.dtype.kind in "iuf":
        study = study.sortby("step")

    def measured(part: str, data: int) -> Curve:
        cells = study.isel(part=parts.index(part), data=data)
        columns = (cells[name].values for name in ("step", "llc", "stderr", "ok", "regime"))
        return Curve(*columns, study)  # type: ignore[call-arg]

    panels = []
    for data in range(study.sizes["data"]):
        title = f"on {study['data'].values[data]}" if study.sizes["data"] > 1 else ""
        curves = {part: measured(part, data) for part in (parts if names is None else names)}
        panels += _grouped(curves, title, "LLC")
    return panels


def _grouped(curves: dict[str, Curve], title: str, quantity: str) -> list[Panel]:
    """The heads of a layer go together, and the whole model, which dwarfs its parts, alone."""
    groups: dict[str, dict[str, Curve]] = {}
    for name, found in curves.items():
        head = re.fullmatch(r"(.*)/(head_\d+)", name, re.DOTALL)
        layer, label = head.groups() if head else ("all", "") if name == "all" else ("", name)
        groups.setdefault(layer, {})[label] = found
    panels = []
    for layer, group in groups.items():
        count = math.ceil(len(group) / _COLOURS)
        left, size = iter(group.items()), math.ceil(len(group) / count)
        heading = f"{layer} {title}".strip() if title != quantity else layer or title
        panels += [
            Panel(heading, quantity, dict(itertools.islice(left, size))) for _ in range(count)
        ]
    return panels


def _draw(ax: "Axes", panel: Panel, first_colour: int = 0) -> None:
    curves = {label: x._replace(steps=_positions(x.steps)) for label, x in panel.curves.items()}
    for i, (label, (steps, values, errors, *_)) in enumerate(curves.items()):
        colour = f"C{first_colour + i}"
        # A legend leaves out a label that begins with an underscore.
        shown = _as_text(f" {label}" if label.startswith("_") else label) or None
        ax.plot(steps, values, "o-", ms=3, color=colour, label=shown)
        ax.fill_between(steps, values - 2 * errors, values + 2 * errors, color=colour, alpha=0.2)
    for steps, values, _, ok, regimes, _ in curves.values():  # last in the legend
        mark_faults(ax, steps, values, ok)
        mark_regimes(ax, steps, values, regimes)
    ax.set_ylabel(panel.quantity, parse_math=False)
    ax.set_title(panel.title, parse_math=False, fontsize="medium")
    add_legend(ax)


def _positions(steps: np.ndarray) -> np.ndarray:
    return steps if steps.dtype.kind in "iuf" else np.array([_as_text(str(x)) for x in steps])


def _as_text(label: str) -> str:
    return label.replace("$", r"\$")


def _set_step_axis(ax: "Axes", steps: np.ndarray) -> None:
    if steps.dtype.kind not in "iuf":
        ax.tick_params("x", labelrotation=20, labelsize="small")
        return
    ax.set_xlabel("training step")
    steps = np.unique(steps)
    if len(positive := steps[steps > 0]) < 3:
        return
    # Whichever axis spreads the steps more evenly, by a clear margin.
    linear, logarithmic = (
        np.diff(x).std() / np.diff(x).mean() for x in (positive, np.log(positive))
    )
    crowded = np.median(positive) - positive[0] < (positive[-1] - positive[0]) / 3
    if logarithmic < linear / 2 or (crowded and positive[-1] >= 100 * positive[0]):
        if len(positive) == len(steps):
            ax.set_xscale("log", subs=(2, 5))  # the labels of all eight would overlap
        else:
            ax.set_xscale("symlog", linthresh=positive[0], linscale=0.5)
