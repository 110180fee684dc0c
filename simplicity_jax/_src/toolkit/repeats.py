"""What a second measurement of the same weights shows about the measure, which is opaque."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from simplicity_jax._src.io.quantity import differences
from simplicity_jax._src.io.studies import Result
from simplicity_jax._src.llc.judging.result import LLCResult
from simplicity_jax._src.toolkit.comparison import compare, reading

_SAME_ARITHMETIC = 1e-5  # relative rounding
_OTHER_ARITHMETIC = 1e-2  # as between a CPU and an accelerator's bfloat16 products
_ERRORS = 4  # chains on another device part ways, so their estimates agree only this well


def other_settings(first: Any, second: Any) -> list[str]:
    """The settings by which two measurements, of any weights, are of different quantities."""
    if isinstance(first, Mapping) or isinstance(second, Mapping):
        return _of_entries(other_settings, first, second)
    if isinstance(first, Result) and type(first) is type(second):
        return differences(first, second)
    return ["kind of result"] if isinstance(first, Result) or isinstance(second, Result) else []


def changes(first: Any, second: Any) -> list[str]:
    """Why two measurements of the same weights cannot be of one quantity."""
    if isinstance(first, Mapping) or isinstance(second, Mapping):
        return _of_entries(changes, first, second)
    if names := other_settings(first, second):
        return names
    (old, _, old_ok), (new, _, new_ok) = map(_numbers, (first, second))
    if old.shape != new.shape:
        return ["shape"]
    alike = _computed_alike(first, second)
    rounding = _OTHER_ARITHMETIC * np.nan_to_num(np.abs(old)) + np.finfo(np.float32).eps
    if alike and isinstance(first, LLCResult):
        before, after = (np.asarray(x.nbeta * x.loss) for x in (first, second))
        if not _close(before, after, _OTHER_ARITHMETIC, rounding).all():
            return ["loss or data"]
    # A run that failed may be repeated with other steps, and says nothing of the value.
    comparable = (alike | (old_ok * new_ok > 0)) & np.isfinite(old + new)
    error = np.asarray(compare(first, second).stderr) if isinstance(first, Result) else 0.0
    if (comparable & ~_close(old, new, 0, rounding + _ERRORS * np.nan_to_num(error))).any():
        return [
            f"value ({np.array2string(old, precision=4)}, now {np.array2string(new, precision=4)})"
        ]
    return []


def reproduces(first: Any, second: Any) -> bool:
    """Whether one can stand for the other."""
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(reproduces(first[x], second[x]) for x in first)
    if changes(first, second) or not _computed_alike(first, second):
        return False
    pairs = zip(_numbers(first), _numbers(second), strict=True)
    return all(_close(old, new, _SAME_ARITHMETIC, 0).all() for old, new in pairs)


def _of_entries(check: Callable[[Any, Any], list[str]], first: Any, second: Any) -> list[str]:
    if not (isinstance(first, Mapping) and isinstance(second, Mapping)):
        return ["kind of result"]
    found = (check(first[name], second[name]) for name in first if name in second)
    return next(filter(None, found), [])


def _computed_alike(first: Any, second: Any) -> bool:
    def how(x: Any) -> Any:
        sampler = jax.tree.map(lambda v: np.asarray(v).tolist(), getattr(x, "sampler", None))
        return x.settings, sampler

    return not isinstance(first, Result) or how(first) == how(second)


def _numbers(result: Any) -> list[np.ndarray]:
    return [np.asarray(x, float) for x in reading(result)]


def _close(old: np.ndarray, new: np.ndarray, share: float, floor: Any) -> np.ndarray:
    return np.isclose(new, old, share, floor, equal_nan=True)
