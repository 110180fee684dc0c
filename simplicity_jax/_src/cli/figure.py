"""The `llc` command's picture."""

import argparse
import functools
import math
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from simplicity_jax._src.llc.judging.result import LLCResult
from simplicity_jax._src.toolkit import plot
from simplicity_jax._src.toolkit.curves import along_training
from simplicity_jax._src.toolkit.token_map import susceptibilities

if TYPE_CHECKING:
    import xarray

Panels = dict[str, dict[str, LLCResult]]  # title to part to result
_WIDTH, _HEIGHT = 11, 4  # inches, of a row


def save_figure(panels: Panels, table: "xarray.Dataset", arguments: argparse.Namespace) -> None:
    """Curves through several revisions or models, each model's parts, and the susceptibilities."""
    from matplotlib.figure import Figure

    def parts(title: str, ax: Any) -> None:
        draw = plot.by_head if arguments.by == "head" else plot.by_layer
        draw(panels[title], ax=ax).set_title(title, parse_math=False)

    rows: list[tuple[Callable[..., Any], float]] = []
    if table.sizes["step"] > 1 and (arguments.by != "model" or len(arguments.revisions) > 1):
        height = max(math.sqrt(table.sizes["part"] * table.sizes["data"]) / 2.5, 1)
        rows.append((functools.partial(along_training, _by_step(table, arguments)), height))
    rows += [(functools.partial(parts, title), 1) for title in panels]
    if "susceptibility" in table:
        rows.append((functools.partial(susceptibilities, table), max(table.sizes["part"] / 20, 1)))
    heights = [height for _, height in rows]
    figure = Figure((_WIDTH, _HEIGHT * sum(heights)), layout="constrained")
    spaces = figure.subfigures(len(rows), squeeze=False, height_ratios=heights)[:, 0]
    for space, (draw, _) in zip(spaces, rows, strict=True):
        draw(ax=space.add_subplot())
    figure.savefig(arguments.plot, dpi=110)


def _by_step(table: "xarray.Dataset", arguments: argparse.Namespace) -> "xarray.Dataset":
    """Revisions of one model such as "step1000" give the training steps."""
    found = [re.search(r"@(?:.*-)?step(\d+)[^@]*$", str(name)) for name in table.step.values]
    steps = [int(match[1]) for match in found if match]
    is_one_run = len(arguments.models) == 1 and len(set(steps)) == len(found)
    return table.assign_coords(step=steps) if is_one_run else table
