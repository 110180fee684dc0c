"""One stored row per finished teacher."""

import contextlib
import itertools
import json
import pathlib
import shutil
from collections.abc import Iterable, Iterator
from typing import Any

import jax

from simplicity_jax._src.core.files import VERSION, lock, replace_atomically
from simplicity_jax._src.dln.suite import Row, Trial

FORMAT_VERSION = 2
_READABLE = (1, FORMAT_VERSION)  # version 2 only adds fields


def run_trials(
    trials: Iterable[Trial], store: pathlib.Path | None, exact: bool | None, **overrides: Any
) -> Iterator[Row]:
    """Each trial's row: from `store` if it is there, otherwise computed and added to it.

    `exact` is whether to add the exact value; None does where that is affordable.
    """
    count = itertools.count(1)

    def locked(name: str) -> contextlib.AbstractContextManager[Any]:
        """Several commands may share a store."""
        if store is None:
            return contextlib.nullcontext()
        return lock(store.with_name(f".{store.name}.locks") / name)

    def stored() -> list[Row]:
        return read_rows(store) if store is not None and store.exists() else []

    def save(*new: Row) -> None:
        if store is not None:
            with locked("rows"):
                rows = {json.dumps(row["trial"], sort_keys=True): row for row in (*stored(), *new)}
                write_rows(store, list(rows.values()))

    def complete(trial: Trial) -> Row:
        with locked(trial.name):
            if (row := find_row(stored(), trial)) is None:
                checkpoints = store and store.with_name(f"{store.name}.{trial.name}")
                save(row := trial.run(checkpoints=checkpoints, **overrides))
                if checkpoints and checkpoints.exists():
                    shutil.rmtree(checkpoints)
                if next(count) % 10 == 0:
                    jax.clear_caches()  # every teacher has its own shapes, and programs pile up
            if "exact" not in row and (trial.exact_is_affordable if exact is None else exact):
                save(row := row | trial.exact())
        return row

    save()  # an unwritable path should fail before the work, not after
    return map(complete, trials)


def find_row(rows: Iterable[Row], trial: Trial) -> Row | None:
    settings = trial.as_json()
    return next((row for row in rows if row["trial"] == settings), None)


def read_rows(path: pathlib.Path) -> list[Row]:
    try:
        stored = json.loads(path.read_bytes())
        version, rows = stored["format_version"], stored["teachers"]
        if version in _READABLE and not all("trial" in row for row in rows):
            raise KeyError("trial")
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{path} is damaged, or is not a file of DLN results. Move it away or name another."
        ) from error
    if version not in _READABLE:
        raise ValueError(
            f"{path} has format version {version}; this release reads up to {FORMAT_VERSION}."
        )
    return list(rows)


def write_rows(path: pathlib.Path, rows: list[Row]) -> None:
    stored = {"format_version": FORMAT_VERSION, "library_version": VERSION, "teachers": rows}
    with replace_atomically(path) as file:
        file.write(json.dumps(stored, indent=1).encode())
