"""Differences between methods, paired by seed, and what their intervals decide."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import stats

from benchmarks.common.reports import Results
from benchmarks.common.tables import Table

_CONFIDENCE, _POWER = 0.95, 0.8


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


def paired(gains: Float[np.ndarray, " seed"]) -> Difference:
    """Student's interval. It is NaN with one seed, or if a run diverged."""
    if len(gains) < 2:
        return Difference(gains.mean(), np.nan, np.nan, np.nan)
    reach, margin = stats.t.ppf([(1 + _CONFIDENCE) / 2, _POWER], len(gains) - 1) * stats.sem(gains)
    return Difference(gains.mean(), gains.mean() - reach, gains.mean() + reach, reach + margin)


def gains_table(
    results: Results, claims: Sequence[tuple[str, str]], metric: str, worthwhile: float, places: int
) -> Table:
    """Each claim is that its first method beats its second."""
    methods = results["methods"]

    def row(*names: str) -> list[str]:
        first, second = (
            np.array([run["test"][metric] for run in methods[name]["runs"]], float)
            for name in names
        )
        gain = paired(first - second)
        interval = "{:+.{n}f} ({:+.{n}f}, {:+.{n}f})".format(*gain[:3], n=places)
        labels = (methods[name]["label"] for name in names)
        return [*labels, interval, f"{gain.detectable:.{places}f}", gain.verdict(worthwhile)]

    header = ["Method", "Against", "Gain (95% interval)", "Least detectable", "Verdict"]
    return Table(header, (row(*claim) for claim in claims if methods.keys() >= set(claim)))
