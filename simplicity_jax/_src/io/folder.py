"""A folder of numbered Orbax checkpoints, each a JSON header and named arrays with checksums.

Every process takes part in saving and restoring, and only the first one deletes, as Orbax asks.
"""

import hashlib
import json
import logging
import os
import re
import urllib.parse
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jaxtyping import PyTree

from simplicity_jax._src.core.files import VERSION, local_path
from simplicity_jax._src.core.keys import is_key

FORMAT_VERSION = 3
Header = dict[str, Any]


def as_folder(directory: str | os.PathLike[str]) -> epath.Path:
    """Orbax takes every address but gs:// for a local folder, when it comes to the arrays."""
    if os.fspath(directory).startswith("gs://"):
        return epath.Path(directory)
    return epath.Path(local_path(directory, "a local folder, or a gs:// address")).resolve()


class Folder:
    def __init__(self, directory: str | os.PathLike[str]) -> None:
        import orbax.checkpoint as ocp  # slow to import

        self.path, self._ocp, self._sound = as_folder(directory), ocp, -1
        # OCDBT finds its parts by a pattern, and so loses them under a folder such as "run[1]".
        self._arrays = ocp.PyTreeCheckpointHandler(use_ocdbt=False)
        registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
        for kind in (ocp.args.PyTreeSave, ocp.args.PyTreeRestore):
            registry.add("arrays", kind, self._arrays)
        self._orbax = ocp.Checkpointer(ocp.CompositeCheckpointHandler(handler_registry=registry))
        self._next = 1 + max((number for number, _ in self._numbered()), default=0)

    def newest(self) -> tuple[Header, Any] | None:
        """The newest checkpoint that is whole. Its arrays are NumPy's: in version 1, a list."""
        damaged, found = [], None
        for number, path in self._numbered():
            if "://" in str(path) and not self._ocp.step.is_path_finalized(path):
                continue  # a bucket has no rename, so a save that was cut off bears its final name
            try:
                header = _read_header(path)
                if header["format_version"] in range(1, FORMAT_VERSION + 1):
                    found, self._sound = (header, self._read_arrays(path, header)), number
                    break
            except (MemoryError, PermissionError):
                raise
            except Exception as error:  # Orbax and TensorStore raise many types
                _open_each_file(path)  # one that cannot be opened may be sound, and says why
                damaged.append((path, error))
                continue
            raise ValueError(
                f"The checkpoint {path} has format version {header['format_version']}; this "
                f"release reads up to {FORMAT_VERSION}. Upgrade."
            )
        for path, cause in damaged:
            problem = f"The checkpoint {path} is truncated or damaged ({str(cause)[:200]})."
            if found is None:
                raise ValueError(f"{problem} To start again, name a new checkpoint_dir.") from cause
            warnings.warn(f"{problem} Resuming from the one before.", RuntimeWarning, stacklevel=5)
        return found

    def try_writing(self) -> None:
        """So that a folder which cannot be saved in fails before the work."""
        self.path.mkdir(parents=True, exist_ok=True)
        self._write(trial := self.path / "simplicity_jax_trial", {}, {"trial": np.zeros(1)})
        self._delete(lambda: [trial])

    def save(
        self, header: Header, arrays: dict[str, Any], is_ours: Callable[[Header], bool]
    ) -> None:
        """Keeps the sound checkpoint before this one, and whatever is not known to be ours."""
        arrays = {name: plain(x) for name, x in arrays.items() if x.size}
        # Orbax cannot list the shards of every array that is replicated across hosts.
        whole = [name for name, x in arrays.items() if getattr(x, "is_fully_replicated", True)]
        arrays |= {name: np.asarray(arrays[name]) for name in whole}
        header = header | {"format_version": FORMAT_VERSION, "library_version": VERSION}
        header["checksums"] = {name: int(checksum(x)) for name, x in arrays.items()}
        header["checksum"] = _digest(header)
        entries = dict(zip(_entry_names(arrays), map(arrays.get, sorted(arrays)), strict=True))
        self._write(self.path / f"chains_{self._next}", header, entries)

        def outdated() -> Iterator[epath.Path]:
            for number, path in self._numbered():
                try:
                    if number < self._sound and is_ours(_read_header(path)):
                        yield path
                except (OSError, ValueError, KeyError, TypeError):
                    continue

        self._delete(outdated)
        self._sound, self._next = self._next, self._next + 1

    def _numbered(self) -> list[tuple[int, epath.Path]]:
        paths = self.path.iterdir() if self.path.exists() else ()
        named = ((re.fullmatch(r"chains_([0-9]+)", path.name), path) for path in paths)
        return sorted(((int(match[1]), path) for match, path in named if match), reverse=True)

    def _write(self, path: epath.Path, header: Header, entries: dict[str, Any]) -> None:
        args = self._ocp.args
        items = args.Composite(header=args.JsonSave(header), arrays=args.PyTreeSave(entries))
        logging.getLogger("absl").addFilter(_is_news)
        try:
            self._orbax.save(path, items, force=not header)
        finally:
            logging.getLogger("absl").removeFilter(_is_news)

    def _delete(self, paths: Callable[[], Any]) -> None:
        for path in list(paths()) if jax.process_index() == 0 else ():
            path.rmtree()
        self._ocp.multihost.sync_global_processes("simplicity_jax:deleted")

    def _read_arrays(self, path: epath.Path, header: Header) -> Any:
        def restore(wanted: PyTree) -> PyTree:
            args = self._ocp.args
            items = args.Composite(arrays=args.PyTreeRestore(wanted, restore_args=wanted))
            return self._orbax.restore(path, items)["arrays"]

        as_numpy = self._ocp.RestoreArgs(np.ndarray)
        if header["format_version"] == 1:
            return restore(
                [as_numpy] * len(jax.tree.leaves(self._arrays.metadata(path / "arrays")))
            )
        if header["checksum"] != _digest(header):
            raise ValueError("its header does not match its checksum")
        names = dict(zip(sorted(sums := header["checksums"]), _entry_names(sums), strict=True))
        stored = restore(dict.fromkeys(names.values(), as_numpy))
        if wrong := [name for name in names if checksum(stored[names[name]]) != sums[name]]:
            raise ValueError(f"{wrong[0]} does not match its checksum")
        return {name: stored[entry] for name, entry in names.items()}


def _is_news(record: logging.LogRecord) -> bool:
    """Orbax warns at every save that it found none of the OCDBT files that we turned off."""
    return "Skipping merge of OCDBT" not in str(record.msg)


def checksum(array: Any) -> Any:
    """Against damage. It is 32 bits, and no host needs the whole array."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return jax.jit(_mix)(array)
    return _mix(np.asarray(array))  # which needs no compiling


def _mix(array: Any) -> Any:
    """Sums of integers wrap around exactly, whatever the order that devices add them in."""
    if jnp.issubdtype(array.dtype, jnp.floating):
        array = array.astype(np.float32, copy=False).view(np.uint32)
    words = array.astype(np.uint32, copy=False)
    for position in np.indices(words.shape, np.uint32, sparse=True):
        words = (words ^ (words >> 15) ^ position * np.uint32(0x9E3779B1)) * np.uint32(0x85EBCA6B)
    return (words ^ (words >> 13)).sum(dtype=np.uint32)


def plain(leaf: Any) -> Any:
    """A random key as its words."""
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def _entry_names(names: Any) -> list[str]:
    """Short enough, and plain enough, for any file system."""
    return [f"{i}.{urllib.parse.quote(name, '')[:150]}" for i, name in enumerate(sorted(names))]


def _digest(header: Header) -> str:
    rest = {name: value for name, value in header.items() if name != "checksum"}
    return hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()


def _read_header(path: epath.Path) -> Header:
    return json.loads((path / "header" / "metadata").read_bytes())


def _open_each_file(path: epath.Path) -> None:
    if not path.is_dir():
        return path.open("rb").close()
    for child in path.iterdir():
        _open_each_file(child)
