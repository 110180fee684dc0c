"""A study as an xarray data set."""

import itertools
from typing import TYPE_CHECKING, Any

import numpy as np

from simplicity_jax._src.core.files import VERSION
from simplicity_jax._src.io import results
from simplicity_jax._src.llc.estimate import with_defaults
from simplicity_jax._src.llc.judging.regime import Regime
from simplicity_jax._src.llc.judging.result import LLCResult
from simplicity_jax._src.llc.judging.status import gravest
from simplicity_jax._src.llc.localization import read_localization
from simplicity_jax._src.study import folder
from simplicity_jax._src.study.driver import Study
from simplicity_jax._src.study.grid import WHOLE
from simplicity_jax._src.study.jobs import Cell, failure
from simplicity_jax._src.study.probes import read_draws, susceptibilities

if TYPE_CHECKING:
    import xarray

AXES = "step", "part", "data"
NO_CODE = -1  # the status and the regime of a cell that has no result
_NUMBERS = "llc", "raw_llc", "stderr", "loss"
_BLANK: dict[str, Any] = {  # in the order of the table's columns
    **dict.fromkeys(("llc", "stderr"), np.nan),
    **dict.fromkeys(("status_name", "regime_name"), ""),
    **dict.fromkeys(("ok", "failed"), False),
    **dict.fromkeys(("raw_llc", "loss", "seconds"), np.nan),
    **dict.fromkeys(("status", "regime"), NO_CODE),
    "gradient_evaluations": 0,
    "file": "",
    "message": "This model has no such part.",
}
Rows = dict[Cell, dict[str, Any]]


def read_cell(study: Study, cell: Cell) -> tuple[LLCResult | None, dict[str, Any]]:
    """Its result and notes. A file that cannot be read counts among the study's failures."""
    if cell not in study.failures:
        try:
            result, notes = results.read(folder.file_of(study.stem(cell), ".npz"))
            if study.calibration:  # its advice is for all the cells together
                result = result.replace(local_nbeta=0 * result.nbeta)
            return result, notes
        except (ValueError, OSError) as error:
            study.failures[cell] = f"{error} Delete that file to compute the cell again."
    return None, {}


def results_table(study: Study) -> "xarray.Dataset":
    """Reads one cell at a time, beside that of the whole model."""
    rows: Rows = {}
    maps: dict[Cell, Any] = {}
    for (step, _), group in itertools.groupby(study.cells, lambda x: (x.step, x.data)):
        probes, whole = study.checkpoints[step].probes, None
        for cell in group:
            result, notes = read_cell(study, cell)
            if result is None:
                rows[cell] = {"failed": True, "message": study.failures[cell]}
                continue
            stem = study.stem(cell)
            rows[cell] = _row(result) | {"seconds": notes.get("seconds", np.nan)}
            rows[cell]["file"] = folder.file_of(stem, ".npz").name if study.work.stores else ""
            if probes:
                draws = read_draws(result, *probes.draws(stem, result))
                whole = draws if cell.part == WHOLE else whole
                if whole is not None:
                    maps[cell] = susceptibilities(draws, whole)
    for step, error in study.unread.items():
        for cell in itertools.starmap(Cell, itertools.product([step], study.parts, study.data)):
            rows[cell] = {"failed": True, "message": failure(cell, error).cause}
    table = _table(study, rows, _BLANK)
    return table.assign(_maps(study, maps)) if maps else table


def cost_table(study: Study) -> "xarray.Dataset":
    study.bar.begin("rehearsing")
    rows: Rows = {cell: {"stored": True} for cell in study.cells if study.is_stored(cell)}
    costs = {cell: study.cost(cell) for cell in study.cells if cell not in rows}
    rows |= {cell: {"gradients": x.gradients, "seconds": x.seconds} for cell, x in costs.items()}
    gradients, seconds = study.search_cost()
    seconds += sum(study.compiling(list(costs)).values())
    totals = {
        "cells": len(study.cells),
        "cells_left": len(costs),
        "total_gradients": gradients + sum(x.gradients for x in costs.values()),
        "total_seconds": seconds + sum(x.seconds for x in costs.values()),
        "memory": max((x.memory for x in costs.values()), default=0),
        "will_calibrate": int(not study.is_settled),
    }
    table = _table(study, rows, {"stored": False, "gradients": 0, "seconds": 0.0})
    return table.assign_attrs(totals | {"message": _forecast(totals, study)})


def _forecast(totals: dict[str, Any], study: Study) -> str:
    seconds = totals["total_seconds"]
    time = f"{seconds:.0f} seconds" if seconds < 120 else f"{seconds / 60:.0f} minutes"
    time = f"{seconds / 3600:.1f} hours" if seconds > 7200 else time
    message = (
        f"{totals['cells_left']:,} of {totals['cells']:,} cells are left: about "
        f"{totals['total_gradients']:,} gradients, {time} on one worker like this process, and "
        f"{totals['memory'] / 2**30:.1f} GiB of memory."
    )
    if totals["will_calibrate"]:
        message += " That includes the calibration."
    if study.work.options.get("num_steps") is None:
        message += " A run ends when it is precise, so it may be several times shorter or longer."
    if study.unread:
        message += f" These models could not be read: {list(study.unread)}."
    return message


def _row(result: LLCResult) -> dict[str, Any]:
    row: dict[str, Any] = {name: float(getattr(result, name)) for name in _NUMBERS}
    row |= {"ok": bool(result.ok), "status": int(gravest(result.status)), "message": result.message}
    row["regime"] = NO_CODE if result.regime is None else int(result.regime)
    row["status_name"] = gravest(result.status).name
    row["regime_name"] = "" if result.regime is None else Regime(row["regime"]).name
    return row | {"gradient_evaluations": int(result.gradient_evaluations.sum())}


def _labels(study: Study) -> list[list[Any]]:
    return [list(study.checkpoints), study.parts, study.data]


def _table(study: Study, rows: Rows, blank: dict[str, Any]) -> "xarray.Dataset":
    import xarray  # slow to import

    labels = _labels(study)
    every = [blank | rows.get(Cell(*cell), {}) for cell in itertools.product(*labels)]
    columns = {
        name: np.array([row[name] for row in every], object if isinstance(x, str) else None)
        for name, x in blank.items()
    }
    variables = {name: (AXES, x.reshape(list(map(len, labels)))) for name, x in columns.items()}
    return xarray.Dataset(variables, dict(zip(AXES, labels, strict=True)), _settings(study))


def _settings(study: Study) -> dict[str, Any]:
    found: dict[str, Any] = {"format_version": 1, "library_version": VERSION}
    if not study.is_settled:
        return found
    options = with_defaults(study.work.options)
    gamma, is_relative = read_localization(options["localization"])
    found |= {"localization": float(gamma), "relative": int(is_relative)}
    found |= {"nbeta": float(options["nbeta"]), "baseline": options["baseline"] or "mode"}
    sizes = "num_chains", "num_steps", "batch_size"
    return found | {name: int(options[name]) for name in sizes if options[name]}


def _maps(study: Study, maps: dict[Cell, Any]) -> dict[str, Any]:
    """Probes that another tokenizer made shorter are padded with NaN."""
    labels, shape = _labels(study), np.max([x.shape for x, _ in maps.values()], 0)
    found = np.full((2, *map(len, labels), *shape), np.nan, np.float32)
    for cell, pair in maps.items():
        place: Any = [axis.index(label) for axis, label in zip(labels, cell, strict=True)]
        found[(slice(None), *place, *map(slice, pair[0].shape))] = pair
    further = ["probe", "position", *(f"dim_{i}" for i in range(2, len(shape)))][: len(shape)]
    axes = *AXES, *further
    return {"susceptibility": (axes, found[0]), "susceptibility_stderr": (axes, found[1])}
