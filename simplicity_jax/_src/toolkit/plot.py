"""The plots of results."""

import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from simplicity_jax._src.core.checks import check_choice
from simplicity_jax._src.core.reporting import some
from simplicity_jax._src.degree.result import EDResult
from simplicity_jax._src.llc.analyses.calibration import Calibration
from simplicity_jax._src.llc.judging.regime import Regime
from simplicity_jax._src.llc.judging.result import LLCResult
from simplicity_jax._src.llc.judging.status import Status
from simplicity_jax._src.toolkit.cells import Parts, parts_of, regime_of
from simplicity_jax._src.toolkit.marks import (
    add_legend,
    axes_or_new,
    mark_faults,
    mark_regimes,
    split,
    state_setting,
)

if TYPE_CHECKING:
    import xarray
    from matplotlib.axes import Axes

    Results = Mapping[str, LLCResult] | xarray.Dataset


def traces(result: LLCResult, *, ax: "Axes | None" = None) -> "Axes":
    """Each chain's trace with its status, the burn-in and the estimate."""
    ax, trace, burn_in = axes_or_new(ax), np.asarray(result.trace), result.kept_steps.start
    if trace.ndim != 2:
        raise ValueError("result is a batch. Pick one: jax.tree.map(lambda x: x[i], result).")
    status, labelled = np.asarray(result.status), len(trace) <= 8
    for chain, values in enumerate(trace):
        label = f"chain {chain}: {Status(status[chain]).name}" if labelled else None
        ax.plot(np.where(np.abs(values) < 1e30, values, np.nan), lw=0.6, alpha=0.7, label=label)
    ax.axvspan(0, burn_in, color="0.9", zorder=0, label="burn-in")
    if np.isfinite(result.llc):
        ax.hlines(float(result.llc), burn_in, trace.shape[1], "black", label="estimate")
        # A diverged chain or a restart would flatten everything else.
        settled = trace[status != Status.DIVERGED, burn_in:]
        low, high = min(settled.min(), 0), max(settled.max(), 0)
        ax.set_ylim(low - 0.05 * (high - low), high + 0.45 * (high - low) + 1e-9)
    verdict = ", ".join(Status(code).name for code in np.unique(status))
    verdict += "" if result.regime is None else f", {Regime(int(result.regime)).name}"
    anchor = "m" if result.settings["baseline"] == "mode" else "w*"
    ax.set(xlabel="step", ylabel=f"nbeta (L(w) - L({anchor}))", xlim=(0, trace.shape[1]))
    ax.set_title(f"LLC {float(result.llc):.4g} ± {float(result.stderr):.2g}: {verdict}")
    ax.legend(fontsize="small", ncols=2, loc="upper right")
    state_setting(ax, result)
    return ax


def sensitivity(
    result: LLCResult, *, against: str = "localization", ax: "Axes | None" = None
) -> "Axes":
    """A result of `llc_sensitivity` against "localization", "nbeta" or "step_size"."""
    if np.ndim(result.llc) != 3:
        raise ValueError("result must come from llc_sensitivity.")
    grids = {"localization": result.localization, "nbeta": result.nbeta}
    grids["step_size"] = result.sampler.get("step_size", np.nan * result.nbeta)
    check_choice("against", against, grids)
    ax, axis = axes_or_new(ax), list(grids).index(against)

    def lines(values: Any) -> np.ndarray:
        return np.moveaxis(np.asarray(values), axis, -1).reshape(-1, result.llc.shape[axis])

    others = [name for name in grids if name != against and not np.isnan(grids[name]).all()]
    for i, x in enumerate(lines(grids[against])):
        label = ", ".join(f"{name} {lines(grids[name])[i, 0]:.3g}" for name in others)
        llc, stderr, ok = (lines(v)[i] for v in (result.llc, result.stderr, result.ok))
        ax.errorbar(x, llc, 2 * stderr, marker="o", ms=4, capsize=2, label=label or None)
        mark_faults(ax, x, llc, ok)
        mark_regimes(ax, x, llc, lines(regime_of(result))[i])
    relative = against == "localization" and np.all(result.relative)
    ax.set(
        xlabel="relative localization" if relative else against,
        ylabel="LLC",
        xscale="log" if np.min(grids[against]) > 0 else "symlog",
    )
    add_legend(ax)
    return ax


def by_layer(results: "Results", *, ax: "Axes | None" = None) -> "Axes":
    """A bar for each part of a study, or entry of `llc_by_layer` or `llc_by_head`.

    A study gets a panel for each of its steps and data sets. The first is returned.
    """
    return _in_panels(_bars, results, ax)


def by_head(results: "Results", *, ax: "Axes | None" = None) -> "Axes":
    """A map of the heads of a study or of `llc_by_head`, with a row for each layer.

    A study gets a panel for each of its steps and data sets. The first is returned.
    """
    return _in_panels(_map, results, ax)


def _in_panels(draw: Callable[["Axes", Parts, float], None], results: Any, ax: Any) -> "Axes":
    every = list(parts_of(results))
    values = np.concatenate([x.llc[np.array(x.names) != "all"] for x in every])
    panels, largest = split(ax, len(every)), np.nanmax(values, initial=0)
    for panel, parts in zip(panels, every, strict=True):
        panel.set_title(parts.title, parse_math=False, fontsize="medium")
        draw(panel, parts, largest)
        state_setting(panel, parts.source)
    return panels[0]


def _bars(ax: "Axes", parts: Parts, largest: float) -> None:
    rows = np.arange(len(parts.names))
    colours = ["0.6" if name == "all" else "C0" for name in parts.names]
    ax.barh(rows, parts.llc, xerr=2 * parts.stderr, capsize=2, color=colours)
    mark_faults(ax, np.nan_to_num(parts.llc), rows, parts.ok)
    mark_regimes(ax, np.nan_to_num(parts.llc), rows, parts.regime)
    ax.set_yticks(rows, parts.names, parse_math=False)
    ax.set(xlabel="LLC", ylim=(len(rows) - 0.4, -0.6))
    add_legend(ax)


def _map(ax: "Axes", parts: Parts, largest: float) -> None:
    found = [re.fullmatch(r"(?:(.*)/)?head_(\d+)", name, re.DOTALL) for name in parts.names]
    places = [(match[1] or "", int(match[2])) for match in found if match]
    if not places:
        raise ValueError('results must be by head, with names like "layer/head_0".')
    layers, is_head = list(dict.fromkeys(layer for layer, _ in places)), np.array(found, bool)
    rows, columns = np.array([(layers.index(layer), head) for layer, head in places]).T
    grid = np.full((len(layers), columns.max() + 1), np.nan)
    grid[rows, columns] = parts.llc[is_head]
    image = ax.imshow(grid, cmap="YlOrRd", aspect="auto", vmin=0, vmax=largest or None)
    ax.figure.colorbar(image, ax=ax, label="LLC")
    mark_faults(ax, columns, rows, parts.ok[is_head])
    mark_regimes(ax, columns, rows, parts.regime[is_head])
    ax.set_yticks(range(len(layers)), layers, parse_math=False)
    rest = [f"{parts.names[i]}: {parts.llc[i]:.4g}" for i in np.flatnonzero(~is_head)]
    ax.set_xlabel("head" + f" ({some(rest, 3)})" * bool(rest), parse_math=False)
    ax.set_xticks(range(grid.shape[1]))
    if ax.get_legend_handles_labels()[0]:
        ax.legend(fontsize="small", ncols=3, loc="upper center", bbox_to_anchor=(0.5, -0.3))


def calibration(found: Calibration, *, ax: "Axes | None" = None) -> "Axes":
    """Each model's short runs against gamma, with the `LOCAL` range and the choice."""
    ax, trials = axes_or_new(ax), found.trials
    short = np.isclose(trials["nbeta"], found.nbeta) & ~trials["is_check"]
    for model in (models := np.unique(trials["model"])):
        rows = np.flatnonzero(short & (trials["model"] == model))
        rows = rows[np.argsort(trials["gamma"][rows])]
        gamma, llc, stderr, regime = (trials[x][rows] for x in ("gamma", "llc", "stderr", "regime"))
        label = f"model {model}" if 1 < len(models) <= 8 else None
        ax.errorbar(gamma, llc, 2 * stderr, marker="o", ms=4, capsize=2, label=label)
        mark_regimes(ax, gamma, llc, regime)
    if found.local_range is not None:
        low, high = found.local_range
        ax.axvspan(low / 1.3, high * 1.3, color="C2", alpha=0.15, zorder=0, label="LOCAL")
    ax.axvline(found.gamma, color="black", lw=1, label="chosen" if found.ok else "nearest")
    ax.set(xscale="log", yscale="log" if np.any(trials["llc"] > 0) else "linear", ylabel="LLC")
    ax.set_xlabel("relative localization" if found.relative else "localization")
    ax.set_title(f"nbeta = {found.nbeta:.4g}" + ("" if found.ok else ": no setting is LOCAL"))
    add_legend(ax)
    return ax


def path_fit(result: EDResult, *, ax: "Axes | None" = None) -> "Axes":
    """The outputs that vary most along the first path, and the polynomials fitted to them."""
    ax, position = axes_or_new(ax), np.linspace(0, 1, 400)
    series = {"chebyshev": np.polynomial.Chebyshev, "legendre": np.polynomial.Legendre}
    for i, coefficients in enumerate(np.asarray(result.example_coefficients).T):
        fitted = series[result.settings["basis"]](coefficients, domain=[0, 1])(position)
        ax.plot(result.example_nodes, result.example_outputs[:, i], ".", ms=4, color=f"C{i}")
        ax.plot(position, fitted, lw=1, color=f"C{i}")
    ax.set(xlabel="position a on the path a x1 + (1 - a) x2", ylabel="output")
    ax.set_title(f"Outputs (dots) and their fits of degree {result.settings['max_degree']}")
    return ax


def spectrum(result: EDResult, *, ax: "Axes | None" = None) -> "Axes":
    """The mean size of the coefficients of each degree."""
    ax, sizes = axes_or_new(ax), np.asarray(result.spectrum)
    ax.bar(np.arange(len(sizes)), sizes, log=bool(np.any(sizes > 0)))
    ax.set(xlabel="degree k", ylabel="mean |c_k|")
    ax.locator_params(axis="x", integer=True)
    ax.set_title(
        f"ED {float(result.ed):.4g} ± {float(result.stderr):.2g}, "
        f"{float(result.tail_share):.0%} in the tail"
    )
    return ax
