"""Results as files, and as xarray data sets."""

import dataclasses
import json
import os
import zipfile
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.core import FrozenDict

from simplicity_jax._checks import widen
from simplicity_jax._files import replace_atomically
from simplicity_jax._model import named_leaves
from simplicity_jax.degree import EDResult
from simplicity_jax.llc.result import LLCResult
from simplicity_jax.llc.status import Diagnostics

if TYPE_CHECKING:
    import xarray

FORMAT_VERSION = 1
_CLASSES = {kind.__name__: kind for kind in (LLCResult, EDResult, Diagnostics)}
Result = LLCResult | EDResult


def save(path: str | os.PathLike[str], result: Result) -> None:
    """Write a result with its settings to `path`, as a NumPy archive with a JSON header."""
    _check_result(result)
    arrays: dict[str, Any] = {}
    header = {"format_version": FORMAT_VERSION, "result": _encode(result, arrays)}
    with replace_atomically(path) as file:
        np.savez(file, header=json.dumps(header), **arrays)


def load(path: str | os.PathLike[str]) -> Result:
    """Read what `save` wrote. Its arrays are NumPy's. No code in the file is ever run."""
    with open(path, "rb") as file:
        try:
            archive = np.lib.npyio.NpzFile(file, allow_pickle=False)
            header = json.loads(archive["header"].item())
            if (version := header["format_version"]) == FORMAT_VERSION:
                return _decode(header["result"], archive)
        except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise ValueError(f"{path} is damaged, or was not written by save.") from error
    raise ValueError(f"{path} has format version {version}; this release reads {FORMAT_VERSION}.")


def to_xarray(result: Result) -> "xarray.Dataset":
    """An `LLCResult` along (chain, draw), for ArviZ; an `EDResult` along path and degree.

    The draws are the steps after burn-in at which observables were recorded, or all of them if
    there are none. `trace` holds the trace at those steps. Scalars and settings are attributes.
    """
    import xarray  # slow to import

    _check_result(result)
    if np.ndim(result.ok):
        raise ValueError("result is a batch. Pick one: jax.tree.map(lambda x: x[i], result).")
    attributes = {
        name: int(value) if isinstance(value, bool) else value
        for name, value in (dict(result.settings) | result.metrics("")).items()
        if value is not None
    } | {"format_version": FORMAT_VERSION}
    result = jax.device_get(widen(result))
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
    draws = {"trace": (("chain", "draw"), result.trace[:, steps])}
    for name, leaf in named_leaves(result.observables).items():
        axes = ("chain", "draw", *(f"{name}_dim_{i}" for i in range(leaf.value.ndim - 2)))
        taken = name == "trace" or name in coordinates
        draws[f"observables.{name}" if taken else name] = (axes, leaf.value)  # type: ignore[assignment]
    numbers = {"nbeta": result.nbeta, "localization": result.localization, **result.sampler}
    return xarray.Dataset(draws, coordinates, attributes | jax.tree.map(float, numbers))


def _check_result(result: Any) -> None:
    if not isinstance(result, LLCResult | EDResult):
        raise TypeError(f"result must be an LLCResult or an EDResult; got {type(result).__name__}.")


def _encode(node: Any, arrays: dict[str, Any]) -> dict[str, Any]:
    """The tree as JSON, with its arrays moved into `arrays`."""
    if isinstance(node, jax.Array | np.ndarray | np.generic):
        name = f"array_{len(arrays)}"
        arrays[name] = np.asarray(widen(node))  # NumPy's format has no bfloat16
        return {"array": name, "dtype": node.dtype.name}
    if type(node) in _CLASSES.values():
        fields = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
        static = {"settings": dict(fields.pop("settings"))} if "settings" in fields else {}
        return {"class": type(node).__name__, "fields": _encode(fields, arrays)} | static
    if isinstance(node, Mapping):
        return {"dict": [[key, _encode(value, arrays)] for key, value in node.items()]}
    if type(node) in (list, tuple):
        return {type(node).__name__: [_encode(value, arrays) for value in node]}
    # Users' own pytree classes cannot be rebuilt without running their code.
    return _encode({name: leaf.value for name, leaf in named_leaves(node).items()}, arrays)


def _decode(node: dict[str, Any], archive: Mapping[str, Any]) -> Any:
    if "array" in node:
        return archive[node["array"]].astype(jnp.dtype(node["dtype"]), copy=False)
    if "class" in node:
        static: Any = {"settings": FrozenDict(node["settings"])} if "settings" in node else {}
        return _CLASSES[node["class"]](**_decode(node["fields"], archive), **static)
    if "dict" in node:
        return {key: _decode(value, archive) for key, value in node["dict"]}
    if "list" in node:
        return [_decode(value, archive) for value in node["list"]]
    return tuple(_decode(value, archive) for value in node["tuple"])
