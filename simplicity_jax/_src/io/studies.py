"""The kinds of result, and of collections of them, that can be saved and exported."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from simplicity_jax._src.degree.result import EDResult
from simplicity_jax._src.llc.analyses.calibration import Calibration
from simplicity_jax._src.llc.judging.result import LLCResult

Result = LLCResult | EDResult
History = dict[int, dict[str, Any]]  # step to name to a result, a scalar or a dict of them


def is_history(study: Any) -> bool:
    return isinstance(study, Mapping) and all(
        isinstance(step, int | np.integer) and isinstance(row, Mapping)
        for step, row in study.items()
    )


def flat_row(row: Mapping[str, Any]) -> dict[str, Any]:
    """Each entry of a measure that gave a dict is named as in "heads/head_0"."""
    flat: dict[str, Any] = {}
    for name, value in row.items():
        entries = {name: value}
        if isinstance(value, Mapping):
            entries = flat_row({f"{name}/{part}": x for part, x in value.items()})
        if twice := flat.keys() & entries.keys():
            raise ValueError(f"Two measurements have the name {twice.pop()!r}. Rename one.")
        flat |= entries
    return flat


def flat_history(history: History) -> History:
    return {step: flat_row(row) for step, row in history.items()}


def check_study(study: Any) -> Any:
    """A tracker stands for its history."""
    study = getattr(study, "history", study)
    by_name = isinstance(study, Mapping) and all(isinstance(x, Result) for x in study.values())
    if not (isinstance(study, Result | Calibration) or by_name or is_history(study)):
        raise TypeError(
            "result must be an LLCResult or an EDResult, a dict of them, a Tracker or its "
            f"history, or a calibration; got {type(study).__name__}."
        )
    return study
