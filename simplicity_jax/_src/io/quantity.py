"""Whether two finished measurements, of any weights, are of the same quantity."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from simplicity_jax._src.core.control import is_traced

_ED_PRECISION = {"num_paths", "matmul_precision"}  # the other settings define the quantity


def agreements(first: Any, second: Any) -> dict[str, Any]:
    """For each setting that defines it. Either may be a data set that has them as attributes."""
    if hasattr(first, "per_path"):  # an effective degree
        names = sorted(first.settings.keys() - _ED_PRECISION)
        return {name: first.settings[name] == second.settings.get(name) for name in names}
    one, other = _setting(first), _setting(second)
    xp = jnp if is_traced(one, other) else np  # which has nothing to compile

    def agree(name: str) -> Any:
        if one[name] is None or other[name] is None:
            return np.True_
        if isinstance(one[name], str):
            return np.bool_(one[name] == other[name])
        return xp.isclose(1.0 * one[name], 1.0 * other[name], 1e-5, 0)

    return {
        "localization": agree("relative") & agree("localization"),
        "nbeta": agree("nbeta"),
        "baseline": agree("baseline"),
    }


def differences(first: Any, second: Any) -> list[str]:
    """The settings by which two results are of different quantities."""
    if type(first) is not type(second) or len({np.shape(x.ok) for x in (first, second)} - {()}) > 1:
        return []
    return [name for name, same in agreements(first, second).items() if not np.all(same)]


def describe(run: Any) -> str:
    """The setting of one estimate, or of a study; empty for anything else."""
    gamma, is_relative, nbeta, baseline = _setting(run).values()
    if gamma is None or np.ndim(gamma):
        return ""
    origin = ", from w*" * (baseline == "start")
    return f"gamma = {as_written(gamma, is_relative)}, nbeta = {nbeta:.4g}{origin}"


def as_written(strength: Any, is_relative: Any) -> str:
    return f"relative({strength:g})" if is_relative else f"{strength:g}"


def _setting(run: Any) -> dict[str, Any]:
    found = {name: getattr(run, name, None) for name in ("localization", "relative", "nbeta")}
    # A store of losses holds the loss at the baseline under this name.
    baseline = getattr(run, "settings", getattr(run, "attrs", {})).get("baseline")
    return found | {"baseline": baseline if isinstance(baseline, str) else None}
