"""Results as xarray data sets."""

import re
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from simplicity_jax._src.core.checks import widen
from simplicity_jax._src.core.files import VERSION
from simplicity_jax._src.degree.result import EDResult
from simplicity_jax._src.llc.judging.result import LLCResult
from simplicity_jax._src.objective.leaves import named_leaves

if TYPE_CHECKING:
    import xarray

Result = LLCResult | EDResult


def to_xarray(result: Result) -> "xarray.Dataset":
    """An `LLCResult` along (chain, draw), for ArviZ; an `EDResult` along path and degree.

    The draws are the steps after burn-in at which observables were recorded, or all of them if
    there are none. `trace` holds the trace at those steps. Scalars and settings are attributes.
    An observable whose name netCDF forbids is renamed, as "loss/test" is to "loss.test", and
    keeps its own as the attribute "long_name".
    """
    import xarray  # slow to import

    if np.ndim(check_result(result).ok):
        raise ValueError("result is a batch. Pick one: jax.tree.map(lambda x: x[i], result).")
    attributes = {
        name: int(value) if isinstance(value, bool) else value
        for name, value in (dict(result.settings) | result.metrics("")).items()
        if value is not None
    } | {"format_version": 1, "library_version": VERSION}
    result = widen(jax.device_get(result))
    if isinstance(result, EDResult):
        variables = {"per_path": ("path", result.per_path), "spectrum": ("degree", result.spectrum)}
        return xarray.Dataset(variables, {"degree": np.arange(len(result.spectrum))}, attributes)

    settings = result.settings
    steps = np.arange(settings["burn_in"], settings["num_steps"], settings["thin"] or 1)
    coordinates = {
        "chain": np.arange(settings["num_chains"]),
        "draw": np.arange(len(steps)),
        "step": ("draw", steps),
        "status": ("chain", result.status),
    }
    draws: dict[str, Any] = {"trace": (("chain", "draw"), result.trace[:, steps])}
    leaves = named_leaves(result.observables)
    for path, leaf in leaves.items():
        name = re.sub(r"^(?!\w)", "_", re.sub(r"[/\x00-\x1f\x7f]| $", ".", path))
        while name in draws or name in coordinates or (name != path and name in leaves):
            name = f"observables.{name}"
        axes = ("chain", "draw", *(f"{name}_dim_{i}" for i in range(leaf.value.ndim - 2)))
        draws[name] = (axes, leaf.value, {"long_name": path})
    numbers = {"nbeta": result.nbeta, "localization": result.localization, **result.sampler}
    attributes |= {"moved": "\n".join(result.moved)} if result.moved else {}
    return xarray.Dataset(draws, coordinates, attributes | jax.tree.map(float, numbers))


def check_result(result: Any) -> Result:
    if not isinstance(result, LLCResult | EDResult):
        raise TypeError(f"result must be an LLCResult or an EDResult; got {type(result).__name__}.")
    return result
