"""A tracker's files: its history, the weights that it measured last, and the curves set aside."""

import itertools
import numbers
import os
import pathlib
import tempfile
import zipfile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from simplicity_jax._src.core.checks import widen
from simplicity_jax._src.core.files import VERSION, local_path, replace_atomically
from simplicity_jax._src.io import results
from simplicity_jax._src.io.folder import plain
from simplicity_jax._src.io.identity import fingerprint, is_array, on_host
from simplicity_jax._src.io.studies import History, is_history


class HistoryFile:
    """Every process reads, and the first one writes.

    Attributes:
      history: as found at the start.
      fingerprints: of the weights at each step, where they are known.
      folders: the folders of checkpoints that steps came from.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = local_path(path)
        self.weights_path = self.path.with_suffix(f".weights{self.path.suffix}")
        self.history: History
        self.history, notes = results.read(self.path) if self.path.exists() else ({}, {})
        self._contents = self._read_contents()
        if not is_history(self.history):
            raise ValueError(
                f"{path} holds something other than a tracker's history. Name another."
            )
        self.fingerprints: dict[int, str | None] = dict(notes.get("fingerprints", ()))
        self.folders: list[str] = notes.get("folders", [])
        # A path that cannot be written fails before the work.
        self.path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=self.path.parent).close()
        if not self.path.exists():
            self.save({})

    def was_changed(self) -> bool:
        """Whether the file holds measurements that came from elsewhere since the start."""
        return jax.process_index() == 0 and self._read_contents() not in (None, self._contents)

    def note(self, kept: set[int], step: int, weights: str | None, folder: str | None) -> None:
        """Where a step came from, which follows the steps `kept`."""
        self.fingerprints = {old: self.fingerprints.get(old) for old in kept} | {step: weights}
        self.folders = sorted({*(self.folders if kept else ()), *filter(None, [folder])})

    def save(self, history: History) -> None:
        if jax.process_index() == 0:
            results.write(self.path, history, self._notes(history))
            self._contents = self._read_contents()

    def set_aside(self, history: History) -> pathlib.Path:
        """Under the first free name of history.earlier1.npz, history.earlier2.npz, ..."""
        names = (
            self.path.with_suffix(f".earlier{i}{self.path.suffix}") for i in itertools.count(1)
        )
        path = next(name for name in names if not name.exists())
        if jax.process_index() == 0:
            results.write(path, history, self._notes(history))
        return path

    def save_weights(self, params: PyTree) -> None:
        arrays = [widen(on_host(plain(x))) for x in jax.tree.leaves(params) if _is_numeric(x)]
        if jax.process_index() == 0:
            versions: Any = {"format_version": results.FORMAT_VERSION, "library_version": VERSION}
            with replace_atomically(self.weights_path) as file:
                np.savez(file, *arrays, allow_pickle=False, **versions)

    def last_weights(self, like: PyTree) -> tuple[int, PyTree] | None:
        """A step of the history and its weights, if they are there and of a model like this."""
        names = (f"arr_{i}" for i in itertools.count())
        try:
            with np.load(self.weights_path, allow_pickle=False) as archive:
                params = jax.tree.map(
                    lambda x: _placed_like(x, archive[next(names)]) if _is_numeric(x) else x, like
                )
        except (FileNotFoundError, ValueError, KeyError, EOFError, zipfile.error):
            return None
        steps = {digest: step for step, digest in self.fingerprints.items()}
        return (steps[digest], params) if (digest := fingerprint(params)) in steps else None

    def _notes(self, history: History) -> dict[str, Any]:
        known = [[int(step), self.fingerprints.get(step)] for step in history]
        return {"fingerprints": known, "folders": self.folders}

    def _read_contents(self) -> Any:
        return results.contents(self.path) if self.path.exists() else None


def weights_fingerprint(params: Any) -> str | None:
    """None where weights may hide from it: in anything but numbers, names and functions."""
    leaves = jax.tree.leaves(params)
    others = [x for x in leaves if not _is_numeric(x)]
    is_visible = all(isinstance(x, str) or hasattr(x, "__name__") for x in others)
    return fingerprint(params) if is_visible and len(others) < len(leaves) else None


def _is_numeric(leaf: Any) -> bool:
    return is_array(leaf) or isinstance(leaf, numbers.Number)


def _placed_like(leaf: Any, stored: np.ndarray) -> Any:
    if not is_array(leaf):
        return stored.item()
    words = plain(leaf)
    array: Any = stored.astype(words.dtype).reshape(words.shape)
    if isinstance(words, jax.Array) and words.committed:
        array = jax.make_array_from_callback(array.shape, words.sharding, array.__getitem__)
    elif isinstance(words, jax.Array):
        array = jnp.asarray(array)
    return array if words is leaf else jax.random.wrap_key_data(array, dtype=leaf.dtype)
