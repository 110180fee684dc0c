"""Results as flat numbers for a logger, and warnings."""

import pathlib
import sys
import traceback
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from simplicity_jax._src.core.control import is_traced

_PACKAGE = str(pathlib.Path(__file__).parents[1])


def flat_metrics(prefix: str, scalars: Mapping[str, Any]) -> dict[str, Any]:
    """A batch of results gives one entry for each, as in "llc[2,0,1]". Traced ones stay arrays."""
    prefix += "/" * prefix[-1:].isalnum()
    if is_traced(scalars):
        arrays = {name: jnp.asarray(x, float) for name, x in scalars.items()}
        number: Any = jnp.asarray
    else:
        arrays, number = {name: np.asarray(x) for name, x in scalars.items()}, float  # type: ignore[misc]
    return {
        prefix + name + (str(list(point)).replace(" ", "") if point else ""): number(values[point])
        for name, values in arrays.items()
        for point in np.ndindex(values.shape)
    }


def some(names: Sequence[Any], most: int = 6) -> str:
    return ", ".join(map(str, names[:most])) + f" and {len(names) - most} more" * (
        len(names) > most
    )


def warn(message: str, category: type[Warning] = RuntimeWarning) -> None:
    """Every warning of the library. It points at the caller's line, however deep it was raised."""
    frames = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    own = [depth for depth, file in enumerate(frames) if file.startswith(_PACKAGE)]
    warnings.warn(message, category, stacklevel=own[-1] + 2)
