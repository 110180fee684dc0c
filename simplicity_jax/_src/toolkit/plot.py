"""The plots of results."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from simplicity_jax._src.core.checks import check_choice
from simplicity_jax._src.degree.result import EDResult
from simplicity_jax._src.llc.analyses.calibration import Calibration
from simplicity_jax._src.llc.judging.regime import Regime
from simplicity_jax._src.llc.judging.result import LLCResult
from simplicity_jax._src.llc.judging.status import Status
from simplicity_jax._src.toolkit.marks import (
    add_legend,
    axes_or_new,
    check_one_setting,
    mark_faults,
    mark_regimes,
    regime_of,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes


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

    varied = [name for i, name in enumerate(grids) if i != axis and result.llc.shape[i] > 1]
    for i, x in enumerate(lines(grids[against])):
        label = ", ".join(f"{name} {lines(grids[name])[i, 0]:.3g}" for name in varied)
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


def by_layer(results: Mapping[str, LLCResult], *, ax: "Axes | None" = None) -> "Axes":
    """A bar for each entry of `llc_by_layer` or `llc_by_head`."""
    check_one_setting(results)
    ax, rows = axes_or_new(ax), np.arange(len(results))
    llc, stderr, ok = (
        np.array([getattr(result, field) for result in results.values()])
        for field in ("llc", "stderr", "ok")
    )
    ax.barh(rows, llc, xerr=2 * stderr, capsize=2)
    mark_faults(ax, np.nan_to_num(llc), rows, ok)
    mark_regimes(ax, np.nan_to_num(llc), rows, list(map(regime_of, results.values())))
    ax.set_yticks(rows, [str(name) for name in results], parse_math=False)
    ax.set(xlabel="LLC", ylim=(len(rows) - 0.4, -0.6))
    add_legend(ax)
    return ax


def by_head(results: Mapping[str, LLCResult], *, ax: "Axes | None" = None) -> "Axes":
    """A map of `llc_by_head`, with a row for each layer and a column for each head."""
    found = [re.fullmatch(r"(?:(.*)/)?head_(\d+)", str(name), re.DOTALL) for name in results]
    places = [(match[1] or "", int(match[2])) for match in found if match]
    if not places or len(places) < len(results):
        raise ValueError('results must come from llc_by_head, with names like "layer/head_0".')
    check_one_setting(results)
    ax, layers = axes_or_new(ax), list(dict.fromkeys(layer for layer, _ in places))
    rows, columns = np.array([(layers.index(layer), head) for layer, head in places]).T
    grid = np.full((len(layers), columns.max() + 1), np.nan)
    grid[rows, columns] = [result.llc for result in results.values()]
    ax.figure.colorbar(ax.imshow(grid, cmap="YlOrRd", aspect="auto"), ax=ax, label="LLC")
    mark_faults(ax, columns, rows, np.array([result.ok for result in results.values()]))
    mark_regimes(ax, columns, rows, list(map(regime_of, results.values())))
    ax.set_yticks(range(len(layers)), layers, parse_math=False)
    ax.set(xlabel="head", xticks=range(grid.shape[1]))
    if ax.get_legend_handles_labels()[0]:
        ax.legend(fontsize="small", ncols=3, loc="upper center", bbox_to_anchor=(0.5, -0.15))
    return ax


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
