"""Figures from a study's results."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.common.study import Metrics


def plot_methods(results: Metrics, axis_labels: Mapping[str, str], path: Path) -> None:
    """One panel per metric: a dot for each seed, and a bar at their mean."""
    methods = list(results["methods"].values())
    size = (1.8 + 2.6 * len(axis_labels), 1.1 + 0.32 * len(methods))
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(1, len(axis_labels), sharey=True, squeeze=False)[0]
    for panel, (metric, label) in zip(panels, axis_labels.items(), strict=True):
        for row, method in enumerate(methods):
            values = np.array([run["test"][metric] for run in method["runs"]], float)
            panel.plot(values, np.full(len(values), row), "o", color="C0", alpha=0.6)
            panel.plot(values.mean(), row, "|", color="black", markersize=14)
        panel.set_xlabel(label)
        panel.grid(axis="y", alpha=0.3)
    panels[0].set_yticks(range(len(methods)), [method["label"] for method in methods])
    panels[0].set_ylim(len(methods) - 0.5, -0.5)
    figure.savefig(path, dpi=100)
