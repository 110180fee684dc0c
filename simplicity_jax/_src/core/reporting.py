"""Results as flat numbers for a logger, and warnings."""

import itertools
import pathlib
import sys
import traceback
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

_PACKAGE = str(pathlib.Path(__file__).parents[1])


def flat_metrics(prefix: str, scalars: Mapping[str, Any]) -> dict[str, float]:
    """A batch of results gives one entry for each, as in "llc[2,0,1]"."""
    return {
        prefix + name + (str(list(point)).replace(" ", "") if point else ""): float(value)
        for name, values in scalars.items()
        for point, value in np.ndenumerate(np.asarray(values))
    }


def warn(message: str, category: type[Warning] = RuntimeWarning) -> None:
    """Every warning of the library. It points at the caller's line, however deep it was raised."""
    frames = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    own = itertools.takewhile(lambda file: file.startswith(_PACKAGE), frames)
    warnings.warn(message, category, stacklevel=1 + len(list(own)))
