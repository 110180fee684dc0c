"""A study's folder. Files are named by what they depend on, and appear whole or not at all."""

import contextlib
import errno
import json
import os
import pathlib
import re
import sys
from collections.abc import Iterator
from typing import Any

from simplicity_jax._src.core.files import VERSION, replace_atomically
from simplicity_jax._src.io import results
from simplicity_jax._src.io.identity import Record, differences, name_of

if sys.platform != "win32":
    import fcntl

FORMAT_VERSION = 1
_VERSIONS = {"study_format_version": FORMAT_VERSION, "library_version": VERSION}
_CELL = re.compile(r"(llc(?:-.*)?-([0-9a-f]{16}))\.(npz|chains)")


def digest_of(record: Record) -> str:
    return name_of(record)[:16]


class StudyFolder:
    """No file is overwritten by a different one, so any number of studies can share it."""

    def __init__(self, path: pathlib.Path) -> None:
        self.path = path
        if (marker := path / "study.json").exists():
            _read_json(marker)
        names = sorted(os.listdir(path)) if path.exists() else []
        self._stems = {found[2]: found[1] for name in names if (found := _CELL.fullmatch(name))}

    def create(self) -> None:
        """So that a folder which cannot be written fails before the work."""
        if not (self.path / "study.json").exists():
            _write_json(self.path / "study.json", {})

    def problem(self, record: Record, keep: bool) -> str:
        """The name of a model with its loss and data.

        A function is known by its values, which differ between devices by rounding. So the first
        record that agrees with this one gives the name.
        """
        exact = digest_of(record)
        for path in sorted(self.path.glob(f"problems/{exact}-*.json")):
            if not differences(_read_json(path)["identity"], record):
                return path.stem
        name = f"{exact}-{digest_of({'values': record['probes']})}"
        if keep:
            _write_json(self.path / "problems" / f"{name}.json", {"identity": record})
        return name

    def stem(self, digest: str, *labels: Any) -> pathlib.Path:
        """Of a cell's files. Its digest finds them, whatever the axes were called."""
        name = "-".join(["llc", *map(_plain, labels), digest])
        return self.path / self._stems.setdefault(digest, name)

    def holds(self, digest: str) -> bool:
        return digest in self._stems

    def calibration(self, digest: str, problems: set[str]) -> Any:
        """One that was made with these options on any of these problems, or None."""
        for path in sorted(self.path.glob(f"calibration-{digest}-*.npz"), key=os.path.getmtime):
            found, notes = results.read(path)
            if problems & set(notes["problems"]):
                return found
        return None

    def calibration_stem(self, digest: str, problems: list[str]) -> pathlib.Path:
        return self.path / f"calibration-{digest}-{digest_of({'problems': problems})}"


def file_of(stem: pathlib.Path, suffix: str) -> pathlib.Path:
    return stem.with_name(stem.name + suffix)


def save(stem: pathlib.Path, result: Any, notes: dict[str, Any]) -> None:
    results.write(file_of(stem, ".npz"), result, notes | _VERSIONS)
    file_of(stem, ".failed.json").unlink(missing_ok=True)


def save_failure(stem: pathlib.Path, cause: str, traceback: str) -> None:
    _write_json(file_of(stem, ".failed.json"), {"cause": cause, "traceback": traceback})


@contextlib.contextmanager
def locked(stem: pathlib.Path) -> Iterator[bool]:
    """Waits for any other worker on this cell. A lock ends with its process, however that ends.

    Gives False on a file system that has no locks.
    """
    path = stem.parent / ".locks" / stem.name[-16:]
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        yield _lock(file)


def _lock(file: Any) -> bool:
    if sys.platform == "win32":
        return False
    try:
        fcntl.flock(file, fcntl.LOCK_EX)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        return False
    return True


def _plain(label: Any) -> str:
    """Plain and short enough for any file system. The end of a path says most."""
    name = re.sub(r"[^\w.@=-]+", "_", str(label)).strip("_.")
    return name.encode()[-56:].decode(errors="ignore")


def _write_json(path: pathlib.Path, content: dict[str, Any]) -> None:
    with replace_atomically(path) as file:
        file.write(json.dumps(_VERSIONS | content).encode())


def _read_json(path: pathlib.Path) -> dict[str, Any]:
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        version = content["study_format_version"]
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{path} is damaged, or is not a study's. Move it away.") from error
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}; this release reads {FORMAT_VERSION}. Upgrade."
        )
    return content
