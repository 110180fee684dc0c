"""Results as flat numbers for a logger."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def flat_metrics(prefix: str, scalars: Mapping[str, Any]) -> dict[str, float]:
    """A batch of results gives one entry for each, as in "llc[2,0,1]"."""
    return {
        prefix + name + (str(list(point)).replace(" ", "") if point else ""): float(value)
        for name, values in scalars.items()
        for point, value in np.ndenumerate(np.asarray(values))
    }
