"""Files that survive a kill, and the error for those that cannot be used."""

import json
from pathlib import Path
from typing import Any


class StudyError(ValueError):
    """A problem that the user can fix; the command line prints it without a traceback."""


def write_atomically(path: Path, content: bytes) -> None:
    """Afterwards `path` holds the old content or the new, never a part of it."""
    # Imported here, so that timing processes can load this module beside another release.
    from simplicity_jax._src.core.files import replace_atomically

    with replace_atomically(path) as file:
        file.write(content)


def strict(content: Any) -> Any:
    """As strict JSON holds it: the NaN of a diverged run becomes None."""
    return json.loads(json.dumps(content), parse_constant=lambda _: None)


def write_json(path: Path, content: Any) -> None:
    write_atomically(path, json.dumps(strict(content), separators=(",", ":")).encode() + b"\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise StudyError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise damaged(path, error) from error


def damaged(path: Path, reason: object) -> StudyError:
    return StudyError(f"{path} is damaged ({reason}). Delete it and run again.")
