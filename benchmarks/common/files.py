"""Files that survive a kill, and the error for those that cannot be used."""

import json
from pathlib import Path
from typing import Any

from simplicity_jax._src.core.files import replace_atomically


class StudyError(ValueError):
    """A problem that the user can fix; the command line prints it without a traceback."""


def write_atomically(path: Path, content: bytes) -> None:
    """Afterwards `path` holds the old content or the new, never a part of it."""
    with replace_atomically(path) as file:
        file.write(content)


def write_json(path: Path, content: Any) -> None:
    """Strict JSON: the NaN of a diverged run becomes null."""
    strict = json.loads(json.dumps(content), parse_constant=lambda _: None)
    write_atomically(path, json.dumps(strict, indent=1).encode())


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise StudyError(f"{path} is damaged ({error}). Delete it and run again.") from error
