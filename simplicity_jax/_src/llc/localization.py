"""gamma, as one number for every weight or in units of each array's size."""

from typing import Any

from flax import struct
from jaxtyping import ArrayLike


class Relative(struct.PyTreeNode):
    strength: Any

    def __repr__(self) -> str:
        return f"relative({self.strength})"


Localization = ArrayLike | Relative


def relative(strength: ArrayLike) -> Relative:
    """A `localization` that gives each array gamma = `strength` / its mean square at w*.

    A weight that the loss ignores then wanders by `strength`^(-1/2) of its array's size, and
    rescaling arrays in a way that keeps the function keeps the LLC. An array of zeros, such as a
    fresh bias, has no size and stays where it is. One that is nearly zero hardly moves.

    Example:
      >>> sj.relative(100.0)
      relative(100.0)
    """
    if isinstance(strength, Relative):
        raise TypeError("strength is relative already. Pass a plain number.")
    return Relative(strength)


def read_localization(localization: Any) -> tuple[Any, bool]:
    """Its strength, and whether that is relative."""
    is_relative = isinstance(localization, Relative)
    return localization.strength if is_relative else localization, is_relative
