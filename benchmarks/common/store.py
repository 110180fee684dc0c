"""The one store of finished work: a file for each part, which a second run reads back."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from flax import serialization
from jaxtyping import PyTree

from benchmarks.common.files import StudyError, damaged, read_json, write_atomically, write_json
from benchmarks.common.origin import Origin, current_origin, origin_of

FORMAT_VERSION = 2
_READABLE = (1, FORMAT_VERSION)


class Store:
    """With `fresh`, parts are computed again. `origin` is theirs, if not this process's."""

    def __init__(self, folder: Path, fresh: bool = False, origin: Origin | None = None) -> None:
        self.folder, self.fresh = folder, fresh
        self.header = {"format_version": FORMAT_VERSION} | (origin or current_origin())
        self.origins: list[Origin] = []  # of the parts that were used
        self._written: set[str] = set()
        try:  # fail before the work, not after
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise StudyError(f"Cannot write to --out: {error}. Choose another folder.") from error

    def once(self, name: str, compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """`compute(*args, **kwargs)`, or what it gave when this name was first stored."""
        path = self.folder / f"{name}.json"
        if not path.exists() or (self.fresh and name not in self._written):
            write_json(path, self.header | {"value": compute(*args, **kwargs)})
            self._written.add(name)
        content = self._use(path)
        if "format_version" not in content:  # format 1 kept a study's runs bare
            return content
        if "value" not in content:
            raise damaged(path, "it holds no value")
        return content["value"]

    def claim(self, identity: dict[str, Any], decisive: Callable[[dict[str, Any]], Any]) -> None:
        """Refuse a folder whose parts were computed from an identity that differs decisively."""
        path = self.folder / "study.json"
        if not path.exists():
            write_json(path, self.header | identity)
        if decisive(read_versioned(path)) != decisive(identity):
            raise StudyError(
                f"{self.folder} holds runs with other settings or data (see {path.name}). "
                "Choose another --out, or delete the folder."
            )

    def _use(self, path: Path) -> dict[str, Any]:
        content = read_versioned(path)
        if origin_of(content) not in self.origins:
            self.origins.append(origin_of(content))
        return content


def read_versioned(path: Path) -> dict[str, Any]:
    return _checked(path, read_json(path))


def save_arrays(path: Path, tree: PyTree) -> None:
    content = {"format_version": FORMAT_VERSION, **current_origin(), "value": tree}
    write_atomically(path, serialization.to_bytes(content))


def load_arrays(path: Path, like: PyTree) -> Any:
    try:
        content = serialization.msgpack_restore(path.read_bytes())
        if isinstance(content, dict) and "format_version" in content:  # format 1 was bare
            content = _checked(path, content)["value"]
        return serialization.from_state_dict(like, content)
    except StudyError:
        raise
    except (ValueError, TypeError, AttributeError, KeyError) as error:
        raise damaged(path, error) from error


def _checked(path: Path, content: Any) -> dict[str, Any]:
    if not isinstance(content, dict):
        raise damaged(path, "it is not a record")
    if content.get("format_version", 1) not in _READABLE:
        raise StudyError(
            f"{path} has format version {content['format_version']}; these benchmarks read up to "
            f"{FORMAT_VERSION}. Update them, or choose another --out."
        )
    return content
