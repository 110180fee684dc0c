"""Writing a file so that a kill leaves the old one or the new one, never a part."""

import contextlib
import os
import pathlib
from collections.abc import Iterator
from typing import BinaryIO

VERSION = "0.3.0"  # of the library; every stored file records it


@contextlib.contextmanager
def replace_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    path = pathlib.Path(path).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
