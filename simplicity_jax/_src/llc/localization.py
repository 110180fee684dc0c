"""gamma, as one number for every weight or in units of each array's size."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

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


class _Hold(NamedTuple):
    setting: Mapping[str, Any]
    choices: list[bool]  # an entry for each call that chose its own gamma all the same


_HELD: contextvars.ContextVar[_Hold | None] = contextvars.ContextVar("held setting", default=None)


@contextlib.contextmanager
def holding(setting: Mapping[str, Any]) -> Iterator[list[bool]]:
    """Inside, a call that leaves these options to the library gets the values given here.

    The list that it gives is no longer empty once a call has been left to choose its gamma.
    """
    token = _HELD.set(hold := _Hold(setting, []))
    try:
        yield hold.choices
    finally:
        _HELD.reset(token)


def with_held_setting(options: Mapping[str, Any]) -> dict[str, Any]:
    if (hold := _HELD.get()) is None:
        return dict(options)
    found = {**options, **{name: x for name, x in hold.setting.items() if options[name] is None}}
    if found["localization"] is None:
        hold.choices.append(True)
    return found
