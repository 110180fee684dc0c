"""Differences with their intervals, and what those decide."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import stats

from benchmarks.common.reports import Results
from benchmarks.common.tables import Table

_CONFIDENCE, _POWER = 0.95, 0.8
_QUANTILES = [(1 + _CONFIDENCE) / 2, _POWER]
HEADINGS = ["Gain (95% interval)", "Least detectable", "Verdict"]


class Difference(NamedTuple):
    mean: float
    low: float
    high: float
    detectable: float  # the least true gain that would be found four times in five

    def verdict(self, worthwhile: float) -> str:
        """A claimed gain has failed only if the interval rules out one that is `worthwhile`."""
        if self.low > 0:
            return "held"
        return "did not hold" if self.high < worthwhile else "undecided"

    def cells(self, worthwhile: float, places: int) -> list[str]:
        """Under `HEADINGS`."""
        return [interval(self, places), f"{self.detectable:.{places}f}", self.verdict(worthwhile)]


def restored(stored: Sequence[float | None]) -> Difference:
    return Difference(*np.array(stored, float))


def interval(found: Sequence[float | None], places: int = 2) -> str:
    return "{:+.{n}f} ({:+.{n}f}, {:+.{n}f})".format(*restored(found), n=places)


def paired(gains: Float[np.ndarray, " seed"]) -> Difference:
    """Student's interval. It is NaN with one seed, or if a run diverged."""
    if len(gains) < 2:
        return Difference(next(iter(gains), np.nan), np.nan, np.nan, np.nan)
    reach, margin = stats.t.ppf(_QUANTILES, len(gains) - 1) * stats.sem(gains)
    return Difference(gains.mean(), gains.mean() - reach, gains.mean() + reach, reach + margin)


def from_resamples(value: float, resampled: Float[np.ndarray, " resample"]) -> Difference:
    """The bootstrap's percentile interval."""
    low, high = np.nanquantile(resampled, [1 - _QUANTILES[0], _QUANTILES[0]])
    return Difference(value, low, high, stats.norm.ppf(_QUANTILES).sum() * np.nanstd(resampled))


def gain(results: Results, method: str, rival: str, metric: str) -> Difference:
    """Of one training method over another, paired by seed."""
    first, second = (
        np.array([run["test"][metric] for run in results["methods"][name]["runs"]], float)
        for name in (method, rival)
    )
    return paired(first - second)


def gains_table(
    results: Results, claims: Sequence[tuple[str, str]], metric: str, worthwhile: float, places: int
) -> Table:
    """Each claim is that its first method beats its second."""
    methods = results["methods"]
    rows = (
        [methods[name]["label"] for name in claim]
        + gain(results, *claim, metric).cells(worthwhile, places)
        for claim in claims
        if methods.keys() >= set(claim)
    )
    return Table(["Method", "Against", *HEADINGS], rows)
