"""Correlations across a pool of models, with bootstrap intervals.

Arrays have a row for each recipe and a column for each seed. Whole rows are resampled, because the
seeds of one recipe are not independent evidence.
"""

import warnings
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float
from scipy import stats

from benchmarks.common.study import Metrics
from benchmarks.common.verdicts import Difference, from_resamples

Values = Float[np.ndarray, " model"]
Grid = Float[np.ndarray, "recipe *seed"]


def column(rows: Sequence[Metrics], name: str) -> Float[np.ndarray, " row"]:
    """NaN where a run diverged."""
    return np.array([row[name] for row in rows], float)


def kendall(x: Values, y: Values) -> float:
    return float(stats.kendalltau(x, y).statistic)


def pearson(x: Values, y: Values) -> float:
    return float(np.corrcoef(x, y)[0, 1])


def partial(x: Values, y: Values, *given: Values) -> float:
    """Spearman's correlation of what the ranks of `given` leave unexplained."""
    ranks = stats.rankdata([x, y, *given], axis=1).T
    ranks -= ranks.mean(axis=0)
    pair, controls = ranks[:, :2], ranks[:, 2:]
    rest = pair - controls @ np.linalg.lstsq(controls, pair)[0]
    return pearson(*rest.T) if np.all(rest.std(axis=0) > 1e-9) else np.nan


def lead(x: Values, rival: Values, y: Values) -> float:
    """By how much x follows y more closely than a rival, which may do so with either sign."""
    return kendall(x, y) - abs(kendall(rival, y))


def bootstrap(statistic: Callable[..., float], *grids: Grid, resamples: int) -> Difference:
    """Over the models whose values are all finite; NaN if those are fewer than three."""
    values = np.array(grids, float)

    def on(rows: np.ndarray) -> float:
        models = values[:, rows].reshape(len(grids), -1)
        models = models[:, np.isfinite(models).all(axis=0)]
        return statistic(*models) if models.shape[1] >= 3 else np.nan

    count = values.shape[1]
    draws = np.random.default_rng(0).integers(count, size=(resamples, count))
    with warnings.catch_warnings(action="ignore"):  # a constant resample has no correlation
        return from_resamples(on(np.arange(count)), np.array([on(rows) for rows in draws]))
