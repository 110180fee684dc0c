"""gamma, as one number for every weight or in units of each array's size."""

from typing import Any

import numpy as np
from flax import struct
from jaxtyping import ArrayLike

from simplicity_jax._src.core.checks import check_positive


class Relative(struct.PyTreeNode):
    strength: Any

    def __repr__(self) -> str:
        return f"relative({self.strength})"


Localization = ArrayLike | Relative


def relative(strength: Any) -> Relative:
    """A `localization` that gives each array gamma = `strength` / its mean square at w*.

    A weight that the loss ignores then wanders by `strength`^(-1/2) of its array's size, and
    rescaling arrays in a way that keeps the function keeps the LLC. An array of zeros, such as a
    fresh bias, has no size and stays where it is. One that is nearly zero hardly moves.
    `llc_sensitivity` takes a list of strengths.

    Example:
      >>> sj.relative(100.0)
      relative(100.0)
    """
    is_grid = isinstance(strength, list | tuple) or np.ndim(strength) == 1
    for value in strength if is_grid else [strength]:
        check_positive("A relative localization", value, allow_zero=True)
    return Relative(strength)


def read_localization(localization: Any) -> tuple[Any, bool]:
    """Its strength, and whether that is relative."""
    is_relative = isinstance(localization, Relative)
    return localization.strength if is_relative else localization, is_relative
