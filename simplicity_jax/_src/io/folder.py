"""A folder of numbered Orbax checkpoints, each a JSON header and named arrays with checksums.

Every process takes part in saving, restoring and deleting, as Orbax asks.
"""

import functools
import hashlib
import json
import logging
import os
import urllib.parse
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jaxtyping import PyTree

from simplicity_jax._src.core.files import VERSION, local_path
from simplicity_jax._src.core.keys import is_key
from simplicity_jax._src.core.reporting import warn

FORMAT_VERSION = 5
_COMPILED_FROM = 2**22  # entries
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
        self._writing: Future[None] | None = None
        # OCDBT finds its parts by a pattern, and so loses them under a folder such as "run[1]".
        self._arrays = ocp.PyTreeCheckpointHandler(use_ocdbt=False)

    @functools.cached_property
    def _manager(self) -> Any:
        return self._open("chains")

    def newest(self) -> tuple[Header, Any] | None:
        """The newest checkpoint that is whole. Its arrays are NumPy's: in version 1, a list."""
        damaged, found = [], None
        for number in sorted(self._manager.all_steps() if self.path.exists() else (), reverse=True):
            path = self._path_of(number)
            try:
                header = _read_header(path)
                if header["format_version"] in range(1, FORMAT_VERSION + 1):
                    found, self._sound = (header, self._read_arrays(number, header)), number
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
            warn(f"{problem} Resuming from the one before.")
        return found

    def try_writing(self) -> None:
        """So that a folder which cannot be saved in fails before the work."""
        self.path.mkdir(parents=True, exist_ok=True)
        with self._open("simplicity_jax_trial") as trials:
            self._write(trials, {}, {"trial": np.zeros(1)})
            for number in list(trials.all_steps()):
                trials.delete(number)

    def save(
        self, header: Header, arrays: dict[str, Any], is_ours: Callable[[Header], bool]
    ) -> None:
        """Copies the arrays, and writes them while the caller goes on. See `wait`."""
        self.wait()
        arrays = {name: plain(x) for name, x in arrays.items() if x.size}
        header = header | {"format_version": FORMAT_VERSION, "library_version": VERSION}
        header["checksums"] = {name: int(checksum(x)) for name, x in arrays.items()}
        header["checksum"] = _digest(header)
        # Orbax cannot list the shards of every array that is replicated across hosts.
        is_alone = jax.process_count() == 1
        whole = [
            n for n, x in arrays.items() if is_alone or getattr(x, "is_fully_replicated", True)
        ]
        arrays |= {name: np.array(arrays[name]) for name in whole}
        if not is_alone:  # the hosts' barriers must not cross the chains' exchanges
            return self._replace(header, arrays, is_ours)
        pool = ThreadPoolExecutor(1)
        self._writing = pool.submit(self._replace, header, arrays, is_ours)
        return pool.shutdown(wait=False)

    def wait(self) -> None:
        """Until the last checkpoint is written. It raises whatever went wrong with that."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _replace(
        self, header: Header, arrays: dict[str, Any], is_ours: Callable[[Header], bool]
    ) -> None:
        """Keeps the sound checkpoint before this one, and whatever is not known to be ours."""
        self.path.mkdir(parents=True, exist_ok=True)
        entries = dict(zip(_entry_names(arrays), map(arrays.get, sorted(arrays)), strict=True))
        # Every process reads these headers before the save, so before the first deletes any.
        older = [number for number in self._manager.all_steps() if number < self._sound]
        outdated = [number for number in older if _holds(self._path_of(number), is_ours)]
        self._sound = self._write(self._manager, header, entries)
        for number in outdated:
            self._manager.delete(number)

    def _open(self, prefix: str) -> Any:
        """Its own `max_to_keep` would delete by number alone, whoever wrote a checkpoint."""
        ocp = self._ocp
        registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
        registry.add("header", ocp.args.JsonSave, ocp.JsonCheckpointHandler())
        for kind in (ocp.args.PyTreeSave, ocp.args.PyTreeRestore):
            registry.add("arrays", kind, self._arrays)
        options = ocp.CheckpointManagerOptions(
            step_prefix=prefix, create=False, enable_async_checkpointing=False
        )
        return ocp.CheckpointManager(self.path, options=options, handler_registry=registry)

    def _path_of(self, number: int) -> epath.Path:
        return self.path / f"chains_{number}"

    def _write(self, manager: Any, header: Header, entries: dict[str, Any]) -> int:
        args, number = self._ocp.args, 1 + (manager.latest_step() or 0)
        items = args.Composite(header=args.JsonSave(header), arrays=args.PyTreeSave(entries))
        logging.getLogger("absl").addFilter(_is_news)
        try:
            manager.save(number, args=items, force=True)
        finally:
            logging.getLogger("absl").removeFilter(_is_news)
        return number

    def _read_arrays(self, number: int, header: Header) -> Any:
        def restore(wanted: PyTree) -> PyTree:
            args = self._ocp.args
            items = args.Composite(arrays=args.PyTreeRestore(wanted, restore_args=wanted))
            return self._manager.restore(number, args=items)["arrays"]

        as_numpy = self._ocp.RestoreArgs(np.ndarray)
        if header["format_version"] == 1:
            listed = self._arrays.metadata(self._path_of(number) / "arrays")
            return restore([as_numpy] * len(jax.tree.leaves(listed)))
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
    if array.size > _COMPILED_FROM or not getattr(array, "is_fully_addressable", True):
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


def _holds(path: epath.Path, test: Callable[[Header], bool]) -> bool:
    try:
        return test(_read_header(path))
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _open_each_file(path: epath.Path) -> None:
    if not path.is_dir():
        return path.open("rb").close()
    for child in path.iterdir():
        _open_each_file(child)
