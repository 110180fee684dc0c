"""What a worker does: some cells of one model and data set, or the calibration."""

import collections
import dataclasses
import functools
import pathlib
import shutil
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from simplicity_jax._src.core.progress import Bar
from simplicity_jax._src.io import results
from simplicity_jax._src.llc.analyses.calibrate import find_setting
from simplicity_jax._src.llc.analyses.calibration import Calibration
from simplicity_jax._src.llc.estimate import estimate_llc, quietly
from simplicity_jax._src.llc.resuming import Scratch
from simplicity_jax._src.study import folder
from simplicity_jax._src.study.grid import (
    WHOLE,
    By,
    Checkpoint,
    DataSet,
    Label,
    parts_of,
    probing_plan,
)
from simplicity_jax._src.study.probes import Probes

_REMEMBERED = 4  # studies


class Cell(NamedTuple):
    step: Label
    part: str
    data: Label


class Outcome(NamedTuple):
    cell: Cell
    result: Any = None  # only where the worker has no folder to store it in
    seconds: float = 0.0
    cause: str | None = None  # of a failure
    traceback: str = ""


@dataclasses.dataclass
class _Memory:
    """What a worker's process keeps between the jobs of one study."""

    loss_fn: Any  # each job unpickles another copy, which would compile again
    sampler: Any


_MEMORIES: collections.OrderedDict[str, _Memory] = collections.OrderedDict()


def _has_float64() -> bool:
    return bool(jax.dtypes.canonicalize_dtype(float).itemsize == 8)


@dataclasses.dataclass(frozen=True)
class Work:
    """What all the jobs of a study share."""

    token: str  # tells this call from others
    key: Any
    loss_fn: Any
    by: By
    options: dict[str, Any]
    stores: bool  # whether workers write to the folder
    has_float64: bool = dataclasses.field(default_factory=_has_float64)

    @property
    def memory(self) -> _Memory:
        found = _MEMORIES.setdefault(self.token, _Memory(self.loss_fn, self.options.get("sampler")))
        while len(_MEMORIES) > _REMEMBERED:
            _MEMORIES.popitem(last=False)
        return found

    def options_for(self, model: Any, part: str, data: DataSet) -> dict[str, Any]:
        if _has_float64() != self.has_float64:
            raise ValueError("jax_enable_x64 differs on this worker. Set JAX_ENABLE_X64 for all.")
        if self.by == "head":  # a PyTorch model learns its heads from its first call
            probing_plan(self.key, self.memory.loss_fn, model, data, self.options)
        mask = parts_of(model, self.by, None, True)[part]()
        given = {"mask": self.options.get("mask") if mask is None else mask, "progress": False}
        return data.fit(self.options) | given | {"sampler": self.memory.sampler}

    def forget(self) -> None:
        _MEMORIES.pop(self.token, None)


@dataclasses.dataclass(frozen=True)
class Job:
    work: Work
    source: Any
    data: DataSet
    probes: Probes | None
    cells: dict[Cell, tuple[pathlib.Path, dict[str, Any]]]  # each one's stem, and its notes

    def run(self) -> list[Outcome]:
        return list(self.outcomes())

    def outcomes(self) -> Iterator[Outcome]:
        load = functools.cache(Checkpoint(self.source, {}, None).load)
        for cell, (stem, notes) in self.cells.items():
            try:
                yield self._run(cell, stem, notes, load())
            except Exception as error:  # whatever it is, the other cells go on
                if type(error).__module__.startswith("submitit"):  # the job's time is up
                    raise
                yield failure(cell, error)

    def _run(self, cell: Cell, stem: pathlib.Path, notes: dict[str, Any], model: Any) -> Outcome:
        work, memory, began = self.work, self.work.memory, time.monotonic()
        options = work.options_for(model, cell.part, self.data)
        problem = work.key, memory.loss_fn, model, self.data.examples

        def compute(chains: Scratch | None) -> Any:
            given: Any = options | {"checkpoint_dir": chains}
            with quietly():
                if self.probes is None:
                    return estimate_llc(*problem, **given)
                return self.probes.estimate(stem, *problem, options=given)

        if not work.stores:
            return Outcome(cell, jax.device_get(compute(None)), time.monotonic() - began)
        _once(stem, notes, compute, lambda: is_stored(stem, self.probes))
        return Outcome(cell, None, time.monotonic() - began)


@dataclasses.dataclass(frozen=True)
class Search:
    """The calibration, on a few of the models."""

    work: Work
    sources: list[Any]
    data: DataSet
    stem: pathlib.Path
    notes: dict[str, Any]

    def run(self) -> Calibration:
        work = self.work

        def compute(chains: Scratch | None) -> Calibration:
            models = [Checkpoint(x, {}, None).load() for x in self.sources]
            options = work.options_for(models[0], WHOLE, self.data) | {"checkpoint_dir": chains}
            options |= dict.fromkeys(("localization", "burn_in", "tolerance", "thin"))
            problem = work.key, work.memory.loss_fn, self.data.examples
            return find_setting(problem, models, options, True, Bar(), is_thorough=False)

        if not work.stores:
            return compute(None)
        _once(self.stem, self.notes, compute, lambda: is_stored(self.stem, None))
        return results.load(folder.file_of(self.stem, ".npz"))  # type: ignore[no-any-return]


def is_stored(stem: pathlib.Path, probes: Probes | None) -> bool:
    return folder.file_of(stem, ".npz").exists() and (probes is None or probes.is_whole(stem))


def failure(cell: Cell, error: BaseException) -> Outcome:
    lines = "".join(traceback.format_exception(error))
    return Outcome(cell, cause=f"{type(error).__name__}: {error}", traceback=lines)


def _once(
    stem: pathlib.Path,
    notes: dict[str, Any],
    compute: Callable[[Scratch | None], Any],
    is_done: Callable[[], bool],
) -> None:
    """Computes and stores, unless another worker has."""
    chains = folder.file_of(stem, ".chains")
    with folder.locked(stem) as is_alone:
        if not is_done():
            began = time.monotonic()
            result = compute(Scratch(chains) if is_alone else None)
            folder.save(stem, result, notes | {"seconds": time.monotonic() - began})
        if is_alone:
            shutil.rmtree(chains, ignore_errors=True)
