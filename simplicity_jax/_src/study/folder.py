"""A study's folder. Files are named by what they depend on, and appear whole or not at all."""

import contextlib
import json
import os
import pathlib
import re
from typing import Any

from simplicity_jax._src.core.files import VERSION, lock, replace_atomically
from simplicity_jax._src.io import results
from simplicity_jax._src.io.identity import Record, differences, name_of

FORMAT_VERSION = 1
_VERSIONS = {"study_format_version": FORMAT_VERSION, "library_version": VERSION}
_CELL = re.compile(r"(llc(?:-.*)?-([0-9a-f]{16}))\.(npz|chains)")


def digest_of(record: Record) -> str:
    return name_of(record)[:16]


class StudyFolder:
    """No result is overwritten by a different one, so any number of studies can share it."""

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

        A function's values differ between devices, and its program between releases of JAX. So
        the first record that agrees with this one gives the name, and learns its program.
        """
        exact, programs = digest_of(record), record["programs"]
        functions = digest_of({"values": record["probes"], "traced": programs})
        for path in sorted(self.path.glob(f"problems/{exact}-*.json")):
            if not differences(stored := _read_json(path)["identity"], record):
                known = stored.get("programs", {})
                if keep and programs.keys() - known:
                    _write_json(path, {"identity": stored | {"programs": known | programs}})
                return path.stem
        if keep:
            _write_json(self.path / "problems" / f"{exact}-{functions}.json", {"identity": record})
        return f"{exact}-{functions}"

    def stem(self, digest: str, *labels: Any) -> pathlib.Path:
        """Of a cell's files. Its digest finds them, whatever the axes were called."""
        name = "-".join(["llc", *map(_plain, labels), digest])
        return self.path / self._stems.setdefault(digest, name)

    def holds(self, digest: str) -> bool:
        return digest in self._stems

    def calibration(self, digest: str, problems: set[str]) -> Any:
        """One that was made with these options on any of these problems, with its notes."""
        for path in sorted(self.path.glob(f"calibration-{digest}-*.npz"), key=os.path.getmtime):
            found, notes = results.read(path)
            if problems & set(notes["problems"]):
                return found, notes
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


def locked(stem: pathlib.Path) -> contextlib.AbstractContextManager[bool]:
    """Waits for any other worker on this cell."""
    return lock(stem.parent / ".locks" / stem.name[-16:])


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
