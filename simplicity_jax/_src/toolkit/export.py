"""Results as xarray data sets."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from simplicity_jax._src.core.checks import widen
from simplicity_jax._src.core.files import VERSION, netcdf_attributes
from simplicity_jax._src.degree.result import EDResult
from simplicity_jax._src.io.studies import History, Result, check_study, flat_history, is_history
from simplicity_jax._src.llc.analyses.calibration import Calibration
from simplicity_jax._src.objective.leaves import named_leaves

if TYPE_CHECKING:
    import xarray

_VERSIONS = {"format_version": 1, "library_version": VERSION}


def to_xarray(result: Any) -> "xarray.Dataset":
    """An `LLCResult` along (chain, draw), for ArviZ; an `EDResult` along path and degree.

    The draws are the steps after burn-in at which observables were recorded, or all of them if
    there are none. `trace` holds the trace at those steps. Scalars and settings are attributes.
    An observable whose name netCDF forbids is renamed, as "loss/test" is to "loss.test", and
    keeps its own as the attribute "long_name". A scalar one has its value at the baseline, the mode
    or w*, as the attribute "at_baseline".

    A dict of results lies along `part`, a tracker or its history along `step`, and a calibration
    along `trial`. Each result's scalars and settings are then variables; in a history their names
    begin with the measure's, as in "llc.stderr", and its value has the measure's name alone. Each
    entry of a measure that gave a dict is a measure of its own, as in "heads.head_0".
    """
    import xarray  # slow to import

    study = check_study(result)
    if isinstance(study, Result):
        return _of_result(study)
    if isinstance(study, Calibration):
        ends = dict(zip(("low", "high"), study.local_range or (), strict=False))
        names = ("gamma", "relative", "nbeta", "batch_size", "num_steps", "status", "ok")
        columns = {name: ("trial", values) for name, values in study.trials.items()}
        chosen = netcdf_attributes({name: getattr(study, name) for name in names})
        return xarray.Dataset(columns, attrs=chosen | ends | _VERSIONS)
    found = _of_history(flat_history(study)) if is_history(study) else _stacked(study, "part")
    return found.assign_attrs(_VERSIONS)


def _of_history(history: History) -> "xarray.Dataset":
    import xarray

    parts, taken = [], {"step"}
    for measure in dict.fromkeys(name for row in history.values() for name in row):
        values = {step: row[measure] for step, row in sorted(history.items()) if measure in row}
        name = _allowed(str(measure))
        while any(_overlap(name, other) for other in taken):
            name = f"_{name}"
        taken.add(name)
        if all(isinstance(value, Result) for value in values.values()):
            part = _stacked(values, "step")
            own = "llc" if "llc" in part else "ed"
            inner = {*part.variables, *part.dims} - {"step", own}
            part = part.rename({x: f"{name}.{x}" for x in inner} | {own: name})
        else:
            stacked = widen(np.stack(jax.device_get(list(values.values()))))
            axes = ("step", *(f"{name}.dim_{i}" for i in range(stacked.ndim - 1)))
            part = xarray.Dataset({name: (axes, stacked)}, {"step": list(values)})
        part[name].attrs["long_name"] = str(measure)
        parts.append(part)
    return xarray.merge(parts, join="outer", compat="no_conflicts")


def _overlap(name: str, other: str) -> bool:
    return f"{other}.".startswith(f"{name}.") or name.startswith(f"{other}.")


def _stacked(results: Mapping[Any, Result], axis: str) -> "xarray.Dataset":
    """Shorter runs are padded with NaN."""
    import xarray

    def with_scalars(result: Result) -> "xarray.Dataset":
        found = _of_result(result).reset_coords()
        scalars = {k: v for k, v in found.attrs.items() if k not in _VERSIONS and k != "status"}
        found = found.rename({"step": "chain_step"} if "step" in found else {})
        clashing = {
            name: f"observables.{name}" for name in found.variables if name in (*scalars, axis)
        }
        return found.rename(clashing).drop_attrs(deep=False).assign(scalars)

    parts = list(map(with_scalars, results.values()))
    labels = [key if isinstance(key, str | int | float) else str(key) for key in results]
    return xarray.concat(parts, axis, data_vars="all", join="outer").assign_coords({axis: labels})


def _allowed(name: str) -> str:
    return re.sub(r"^(?!\w)", "_", re.sub(r"[/\x00-\x1f\x7f]| $", ".", name))


def _of_result(result: Result) -> "xarray.Dataset":
    import xarray

    if np.ndim(result.ok):
        raise ValueError("result is a batch. Pick one: jax.tree.map(lambda x: x[i], result).")
    attributes = netcdf_attributes(dict(result.settings) | result.metrics("")) | _VERSIONS
    result = widen(jax.device_get(result))
    if isinstance(result, EDResult):
        variables = {"per_path": ("path", result.per_path), "spectrum": ("degree", result.spectrum)}
        return xarray.Dataset(variables, {"degree": np.arange(len(result.spectrum))}, attributes)

    settings = result.settings
    steps = np.array(result.kept_steps[:: settings["thin"]])
    coordinates = {
        "chain": np.arange(settings["num_chains"]),
        "draw": np.arange(len(steps)),
        "step": ("draw", steps),
        "status": ("chain", result.status),
    }
    trace = np.take_along_axis(np.asarray(result.trace), np.asarray(result.draw_steps), 1)
    draws: dict[str, Any] = {"trace": (("chain", "draw"), trace)}
    leaves, anchors = named_leaves(result.observables), named_leaves(result.at_baseline)
    for path, leaf in leaves.items():
        name = _allowed(path)
        while name in draws or name in coordinates or (name != path and name in leaves):
            name = f"observables.{name}"
        axes = ("chain", "draw", *(f"{name}_dim_{i}" for i in range(leaf.value.ndim - 2)))
        notes: dict[str, Any] = {"long_name": path}
        if path in anchors and leaf.value.ndim == 2:
            notes["at_baseline"] = float(anchors[path].value)
        draws[name] = (axes, leaf.value, notes)
    numbers = {"nbeta": result.nbeta, "localization": result.localization, **result.sampler}
    numbers["baseline_loss"], attributes["relative"] = result.baseline_loss, int(result.relative)
    attributes |= {"moved": "\n".join(result.moved)} if result.moved else {}
    return xarray.Dataset(draws, coordinates, attributes | jax.tree.map(float, numbers))
