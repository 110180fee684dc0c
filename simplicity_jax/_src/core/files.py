"""Local files, written so that a kill leaves the old one or the new one, never a part."""

import contextlib
import errno
import os
import pathlib
import re
import shutil
import sys
import uuid
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

if sys.platform != "win32":
    import fcntl

VERSION = "0.4.0"  # of the library; every stored file records it


def local_path(path: str | os.PathLike[str], wanted: str = "a local path") -> pathlib.Path:
    # pathlib turns "s3://" into "s3:/". A single letter is a drive.
    if address := re.match(r"([a-z][\w+.:-]+):[/\\]", os.fspath(path), re.IGNORECASE):
        raise ValueError(f"{address[1]}:// addresses are not supported here. Pass {wanted}.")
    return pathlib.Path(path).expanduser()


@contextlib.contextmanager
def replace_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    path = local_path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:12]}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)  # a full disk's names none
        raise
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def replace_folder(path: pathlib.Path) -> Iterator[pathlib.Path]:
    """Gives a folder to fill, which then takes the place of `path` and of all that it holds."""
    path = path.resolve()
    partial, old = (path.with_name(f".{path.name}.{kind}") for kind in ("partial", "old"))
    for leftover in (partial, old):
        shutil.rmtree(leftover, ignore_errors=True)
    partial.mkdir(parents=True)
    yield partial
    if path.exists():
        path.rename(old)
    partial.rename(path)
    shutil.rmtree(old, ignore_errors=True)


@contextlib.contextmanager
def lock(path: pathlib.Path) -> Iterator[bool]:
    """Waits for whoever holds it. A lock ends with its process, however that ends.

    Gives False on a file system that has no locks.
    """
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


def netcdf_attributes(values: Mapping[str, Any]) -> dict[str, Any]:
    """netCDF has neither None nor booleans."""
    return {k: int(x) if isinstance(x, bool) else x for k, x in values.items() if x is not None}
