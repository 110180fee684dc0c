"""gamma, as one number for every weight or in units of each array's size."""

from typing import Any

import numpy as np
from flax import struct
from jaxtyping import ArrayLike

from simplicity_jax._src.core.checks import check_positive


class Relative(struct.PyTreeNode):
    strength: Any
    applies: Any = None  # where the library chose under a transformation: whether it is relative

    def __repr__(self) -> str:
        return f"relative({self.strength})"


Localization = ArrayLike | Relative


def relative(strength: Any) -> Relative:
    """A `localization` that gives each array gamma = `strength` / its mean square at w*.

    A weight that the loss ignores then wanders by `strength`^(-1/2) of its array's size, and
    rescaling arrays in a way that keeps the function keeps the LLC. An array that is nearly zero,
    such as a fresh bias, takes the size from which it matters to the loss.
    `llc_sensitivity` takes a list of strengths.

    Example:
      >>> sj.relative(100.0)
      relative(100.0)
    """
    is_grid = isinstance(strength, list | tuple) or np.ndim(strength) == 1
    for value in strength if is_grid else [strength]:
        check_positive("A relative localization", value, allow_zero=True)
    return Relative(strength)


def read_localization(localization: Any) -> tuple[Any, Any]:
    """Its strength, and whether that is relative."""
    if not isinstance(localization, Relative):
        return localization, False
    return localization.strength, True if localization.applies is None else localization.applies
