"""What the `llc` command keeps in `--out` beside a study's cells."""

import argparse
import functools
import itertools
import pathlib
from typing import TYPE_CHECKING, Any

from simplicity_jax._src.core.files import replace_folder
from simplicity_jax._src.io import results as storage
from simplicity_jax._src.io import upgrade
from simplicity_jax._src.io.identity import fingerprint
from simplicity_jax._src.llc.judging.result import LLCResult
from simplicity_jax._src.study.driver import Study
from simplicity_jax._src.study.folder import locked
from simplicity_jax._src.study.grid import WHOLE, Label
from simplicity_jax._src.study.jobs import Cell

if TYPE_CHECKING:
    import xarray

_OLDER_OPTIONS = "nbeta", "num_chains", "num_steps", "batch_size", "sampler", "localization"


def add_results(out: pathlib.Path, new: dict[tuple[str, str], LLCResult]) -> None:
    """The newest result has the plain name, and those that had it before add their settings.

    Each comes with its name, and the one that an older release gave it.
    """
    path = out / "results.npz"
    with locked(path):
        stored = storage.load(path) if path.exists() else {}
        if not (
            isinstance(stored, dict) and all(isinstance(x, LLCResult) for x in stored.values())
        ):
            raise ValueError(f"{path} holds something other than results by name. Move it away.")
        for names, result in new.items():
            for name in (name for name in names if name in stored):
                old = stored.pop(name)
                labels = (f"{names[0]} ({_setting(old)}, run {i})" for i in itertools.count(1))
                stored[next(x for x in labels if x not in stored)] = old
            for other in [x for x in stored if x.startswith(f"{names[0]} (")]:
                if fingerprint(stored[other]) == fingerprint(result):
                    del stored[other]
        storage.save(path, stored | {names[0]: result for names, result in new.items()})


def _setting(result: LLCResult) -> str:
    gamma = f"{'relative' if result.relative else 'localization'} {result.localization:.4g}"
    return f"{gamma}, nbeta {result.nbeta:.4g}, baseline {result.settings['baseline']}"


def save_table(table: "xarray.Dataset", out: pathlib.Path) -> pathlib.Path:
    """It follows from the cells, so each command may write its own over the last."""
    with locked(path := out / "study.zarr"), replace_folder(path) as partial:
        table.to_zarr(partial, mode="w", zarr_format=2)
    return path


def reuse_older_runs(study: Study, arguments: argparse.Namespace) -> None:
    """Release 0.2 measured from the start, so its files serve only that baseline."""
    out = arguments.out
    if arguments.baseline != "start" or not (
        out and out.exists() and upgrade.has_unnamed_runs(out)
    ):
        return
    checkpoints = study.checkpoints
    load = functools.lru_cache(1)(lambda step: checkpoints[step].load())

    def digest(steps: list[Label], part: str, tokens: Any) -> str:
        options = {name: study.work.options[name] for name in _OLDER_OPTIONS}
        options["num_steps"] = options["num_steps"] or 1000
        if not study.is_settled:
            del options["localization"]
        part = "" if part == WHOLE else part
        return upgrade.unnamed_run(map(load, steps), part, tokens, arguments.seed, options)

    @functools.cache
    def of_cell(cell: Cell) -> str:
        data, probes = checkpoints[cell.step].data[cell.data], checkpoints[cell.step].probes
        return digest([cell.step], cell.part, (data.examples, probes and probes.examples))

    if not study.is_settled:
        part = next((name for name in study.parts if name.startswith("blocks")), WHOLE)
        tokens = next(iter(checkpoints.values())).data[study.data[0]].examples
        if (path := out / f"calibration-{digest(list(checkpoints), part, tokens)}.npz").exists():
            study.adopt(storage.load(path), list(checkpoints))
    study.older_digest = of_cell
