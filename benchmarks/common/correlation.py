"""Correlations across a pool of models, with bootstrap intervals."""

import warnings
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from scipy import stats

from benchmarks.common.study import Metrics

_STATISTICS = {"pearson": stats.pearsonr, "kendall": stats.kendalltau}
_FEWEST = 3


def column(rows: Sequence[Metrics], name: str) -> Float[np.ndarray, " row"]:
    """NaN where a run diverged."""
    return np.array([row[name] for row in rows], float)


def correlate(
    x: Float[np.ndarray, " model"], y: Float[np.ndarray, " model"], resamples: int
) -> Metrics:
    """Each statistic as [value, low, high], a 95% interval, where both are finite."""
    finite = np.isfinite(x + y)
    x, y = x[finite], y[finite]
    found: Metrics = {"count": len(x)} | {name: [np.nan] * 3 for name in _STATISTICS}
    if len(x) < _FEWEST:
        return found
    draws = np.random.default_rng(0).integers(len(x), size=(resamples, len(x)))
    with warnings.catch_warnings(action="ignore"):  # a constant resample has no correlation
        for name, statistic in _STATISTICS.items():
            resampled = [statistic(x[rows], y[rows]).statistic for rows in draws]
            interval = np.nanpercentile(resampled, [2.5, 97.5])
            found[name] = [float(value) for value in (statistic(x, y).statistic, *interval)]
    return found


def show_interval(values: Sequence[float | None]) -> str:
    return "{:+.2f} ({:+.2f}, {:+.2f})".format(*np.array(values, float))
