"""Results as files."""

import dataclasses
import json
import math
import os
import zipfile
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.core import FrozenDict

from simplicity_jax._src.core.checks import is_float, widen
from simplicity_jax._src.core.files import VERSION, local_path, replace_atomically
from simplicity_jax._src.core.keys import is_key
from simplicity_jax._src.degree.result import EDResult
from simplicity_jax._src.io import upgrade
from simplicity_jax._src.io.studies import check_study
from simplicity_jax._src.llc.analyses.calibration import Calibration
from simplicity_jax._src.llc.judging.result import ArrayFlags, LLCResult
from simplicity_jax._src.llc.judging.status import Diagnostics
from simplicity_jax._src.objective.leaves import named_leaves

FORMAT_VERSION = 5
_CLASSES = {
    kind.__name__: kind for kind in (LLCResult, EDResult, Diagnostics, ArrayFlags, Calibration)
}
_MOST_BYTES = 2**36


def save(path: str | os.PathLike[str], result: Any) -> None:
    """Write to `path`, with all settings, as a NumPy archive with a JSON header.

    `result` is one result, a dict of them as from `llc_by_layer`, a `Tracker` or its history, or a
    calibration.
    """
    write(path, result, {})


def load(path: str | os.PathLike[str]) -> Any:
    """Read what `save` wrote; of a tracker, its history. Arrays are NumPy's. No code is run."""
    return read(path)[0]


def write(path: str | os.PathLike[str], result: Any, notes: dict[str, Any]) -> None:
    """`notes` is JSON that the writer keeps for itself."""
    arrays: dict[str, Any] = {}
    header = {"format_version": FORMAT_VERSION, "library_version": VERSION, "notes": notes}
    header["result"] = _encode(check_study(result), arrays)
    _check_bytes(path, sum(x.nbytes for x in arrays.values()))
    with replace_atomically(path) as file:
        np.savez(file, allow_pickle=False, header=json.dumps(header), **arrays)


def read(path: str | os.PathLike[str]) -> tuple[Any, dict[str, Any]]:
    with open(local_path(path), "rb") as file:
        try:
            archive = np.lib.npyio.NpzFile(file, allow_pickle=False)
            entries = zipfile.ZipFile(file)
            size = sum(_declared_bytes(entries, entry) for entry in entries.infolist())
            if size <= _MOST_BYTES:
                header = json.loads(archive["header"].item())
                if (version := header["format_version"]) in range(1, FORMAT_VERSION + 1):
                    return check_study(_decode(header["result"], archive)), header.get("notes", {})
        except (ValueError, LookupError, TypeError, EOFError, RuntimeError, zipfile.error) as error:
            raise ValueError(f"{path} is damaged, or was not written by save: {error}") from error
    _check_bytes(path, size)
    raise ValueError(
        f"{path} has format version {version}; this release reads up to {FORMAT_VERSION}. Upgrade."
    )


def contents(path: str | os.PathLike[str]) -> Any:
    """Equal for files of the same result. It reads no array."""
    with np.load(path, allow_pickle=False) as archive:
        sums = [entry.CRC for entry in archive.zip.infolist() if entry.filename != "header.npy"]
        return json.dumps(json.loads(archive["header"].item())["result"]), sums


def _check_bytes(path: Any, size: int) -> None:
    if size > _MOST_BYTES:
        raise ValueError(f"{path} takes {size:,} bytes of arrays, past the limit of 2^36.")


def _declared_bytes(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> int:
    """NumPy allocates what an entry declares before it reads any of it."""
    with archive.open(entry) as file:
        np.lib.format.read_magic(file)
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    if (size := math.prod(shape) * dtype.itemsize) > entry.file_size:
        raise ValueError(f"{entry.filename} declares {shape}, or {size:,} bytes, and holds fewer.")
    return size


def _encode(node: Any, arrays: dict[str, Any]) -> dict[str, Any]:
    """The tree as JSON, with its arrays moved into `arrays`."""
    if node is None or (isinstance(node, str | int | float) and not isinstance(node, np.generic)):
        return {"value": node}
    node = jax.random.key_data(node) if is_key(node) else node
    if isinstance(node, jax.Array | np.ndarray | np.generic):
        name = f"array_{len(arrays)}"
        arrays[name] = np.asarray(widen(node))  # NumPy's format has no bfloat16
        return {"array": name, "dtype": node.dtype.name}
    if type(node) in _CLASSES.values():
        fields = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
        static = {"settings": dict(fields.pop("settings"))} if "settings" in fields else {}
        return {"class": type(node).__name__, "fields": _encode(fields, arrays)} | static
    if isinstance(node, Mapping):
        return {"dict": [[_encode_key(k), _encode(value, arrays)] for k, value in node.items()]}
    if type(node) in (list, tuple):
        return {type(node).__name__: [_encode(value, arrays) for value in node]}
    if jax.tree_util.all_leaves([node]):
        raise TypeError(f"result holds a {type(node).__name__}, which cannot be saved.")
    # Users' own pytree classes cannot be rebuilt without running their code.
    return _encode({name: leaf.value for name, leaf in named_leaves(node).items()}, arrays)


def _encode_key(key: Any) -> Any:
    key = key.item() if isinstance(key, np.generic) else key
    if isinstance(key, tuple):
        return list(map(_encode_key, key))
    if not isinstance(key, str | int | float | None):
        raise TypeError(f"The key {key!r} cannot be saved. Use strings, numbers or tuples of them.")
    return key


def _decode_key(key: Any) -> Any:
    return tuple(map(_decode_key, key)) if isinstance(key, list) else key


def _decode(node: dict[str, Any], archive: Mapping[str, Any]) -> Any:
    if "value" in node:
        return node["value"]
    if "array" in node:
        array = archive[node["array"]]
        return array.astype(jnp.dtype(node["dtype"]), copy=False) if is_float(array) else array
    if "class" in node:
        static: Any = {"settings": FrozenDict(node["settings"])} if "settings" in node else {}
        kind = _CLASSES[upgrade.CLASS_NAMES.get(node["class"], node["class"])]
        return kind(**upgrade.result_fields(kind, _decode(node["fields"], archive) | static))
    if "dict" in node:
        return {_decode_key(key): _decode(value, archive) for key, value in node["dict"]}
    if "list" in node:
        return [_decode(value, archive) for value in node["list"]]
    return tuple(_decode(value, archive) for value in node["tuple"])
