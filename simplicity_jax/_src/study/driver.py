"""Finding which cells of a study are missing, and having them computed."""

import contextlib
import dataclasses
import functools
import itertools
import math
import os
import pathlib
import re
import time
import traceback
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from simplicity_jax._src.core.keys import check_key
from simplicity_jax._src.core.progress import Bar
from simplicity_jax._src.core.reporting import warn
from simplicity_jax._src.io import upgrade
from simplicity_jax._src.io.identity import Identity, Record, fingerprint
from simplicity_jax._src.llc.analyses.calibration import Calibration
from simplicity_jax._src.llc.estimate import quietly, with_defaults
from simplicity_jax._src.llc.judging.advice import Spelling
from simplicity_jax._src.llc.localization import Relative, read_localization
from simplicity_jax._src.llc.plan import Plan, make_plan, read_nbeta, read_sampler
from simplicity_jax._src.llc.resuming import identify_run
from simplicity_jax._src.objective.masks import select_weights
from simplicity_jax._src.study import folder, grid, jobs
from simplicity_jax._src.study.cost import Cost, rehearse
from simplicity_jax._src.study.grid import WHOLE, By, Checkpoint, Label
from simplicity_jax._src.study.jobs import Cell, Job, Outcome
from simplicity_jax._src.study.sending import submitted
from simplicity_jax._src.toolkit.cells import step_name

_FEWEST_JOBS = 64  # past that many cells, a job takes several and so loads and compiles less often
_CALIBRATED_GAMMA = Relative(100.0)  # typical, for a forecast
_POLL = 0.2  # seconds
_LAYOUT = {"devices", "chains_at_once", "checkpoint_dir", "checkpoint_every", "progress"}
_ARITHMETIC = "compute_dtype", "matmul_precision"
_IN_THE_PROBLEM = {"key", "loss_fn", "params", "data", "mask", "n", "observables"}


class Subject(NamedTuple):
    """What is known of a checkpoint without holding its weights."""

    problems: dict[Label, str]  # by data set
    parts: dict[str, str]  # what tells each from others of its name
    programs: dict[str, Any]  # equal for parts that move the same arrays
    shape: Any  # equal for models that share their programs
    probes: str | None
    is_finite: bool
    weights: str  # their digest


class Study:
    """`sj.study` in steps: `survey`, `settle`, and then `run` or `forecast`."""

    def __init__(
        self,
        key: Any,
        loss_fn: Any,
        checkpoints: dict[Label, Checkpoint],
        by: By,
        options: dict[str, Any],
        store: folder.StudyFolder,
        *,
        is_shared: bool,  # whether workers store their cells themselves
        executor: Any,
        bar: Bar,
    ) -> None:
        self.checkpoints, self.store, self._executor, self.bar = checkpoints, store, executor, bar
        words = np.asarray(jax.random.key_data(check_key(key)))
        self.work = jobs.Work(uuid.uuid4().hex, words, loss_fn, by, options, is_shared)
        self.subjects: dict[Label, Subject] = {}
        self.unread: dict[Label, Exception] = {}
        self.calibration: Calibration | None = None
        self.calibrated_on: list[Label] = []
        self.failures: dict[Cell, str] = {}
        # The digest under which an older release may have stored a cell, or None.
        self.older_digest: Callable[[Cell], str | None] = lambda cell: None
        self._load = functools.lru_cache(1)(lambda step: checkpoints[step].load())
        self._costs: dict[Any, Cost] = {}

    @property
    def parts(self) -> list[str]:
        return list(dict.fromkeys(part for x in self.subjects.values() for part in x.parts))

    @property
    def data(self) -> list[Label]:
        return list(next(iter(self.checkpoints.values())).data)

    @property
    def cells(self) -> list[Cell]:
        """Those of the models that could be read."""
        return [
            Cell(step, part, data)
            for step, subject in self.subjects.items()
            for data in self.data
            for part in subject.parts
        ]

    @property
    def is_settled(self) -> bool:
        return self.work.options.get("localization") is not None

    def survey(self, keep: bool) -> None:
        """Reads each model once. Arguments that do not suit the first one raise."""
        self.bar.begin("reading the models")
        for step in self.checkpoints:
            is_loaded = False
            try:
                self._load(step)
                is_loaded = True
                self.subjects[step] = self._read(step, keep)
            except Exception as error:  # whatever the user's functions raise
                if is_loaded and not self.subjects:
                    raise
                traceback.clear_frames(error.__traceback__)  # they hold the model
                self.unread[step] = error
            self.bar.count(0, len(self.checkpoints) * len(self.parts) * len(self.data))
        if not self.subjects:
            raise next(iter(self.unread.values()))
        alike: dict[str, list[str]] = {}
        for step, subject in self.subjects.items():
            alike.setdefault(subject.weights, []).append(str(step))
        if repeats := [" = ".join(steps) for steps in alike.values() if len(steps) > 1]:
            warn(f"These models hold the same weights: {'; '.join(repeats)}. Check their files.")
        first = next(iter(self.subjects))
        for data in self.data:
            self._plan(Cell(first, next(iter(self.subjects[first].parts)), data), self.work.options)

    def settle(self, may_search: bool) -> None:
        """One gamma and one nbeta for all cells. Without `may_search`, only stored ones count."""
        options = self.work.options
        if self.is_settled:
            first = Cell(next(iter(self.subjects)), WHOLE, self.data[0])
            given = {"nbeta": read_nbeta(options.get("nbeta"), self._plan(first).objective.data.n)}
            self.work = dataclasses.replace(self.work, options=options | given)
            return
        search = self._search()
        problems = {name for x in self.subjects.values() for name in x.problems.values()}
        records = upgrade.study_records(search.notes["identity"])
        if self.work.by is not None:
            records = upgrade.calibrations_on_a_part(records) + records
        stored = (self.store.calibration(folder.digest_of(x), problems) for x in records)
        found, notes = next(filter(None, stored), (None, search.notes))
        if found is None and may_search:
            self.bar.begin("compiling")
            if seconds := sum(self._seconds_if_shown(self.cells).values()):
                self.bar.expect(seconds + self.search_cost()[1])
            self.bar.begin("calibrating")
            self._load.cache_clear()
            with quietly():
                if self._executor:
                    with submitted(self._executor, [search]) as (future,):
                        found = future.result()
                else:
                    found = search.run()
        if found is not None:
            self.adopt(found, notes["steps"])

    def adopt(self, found: Calibration, steps: list[Label]) -> None:
        options, self.calibrated_on = self.work.options, steps
        chosen = {name: x for name, x in found.options.items() if options.get(name) is None}
        if (options.get("burn_in") or 0) >= (chosen.get("num_steps") or math.inf):
            chosen["num_steps"] = 2 * options["burn_in"]
        self.calibration, self._costs = found, {}
        self.work = dataclasses.replace(self.work, options=options | chosen)

    def explain_setting(self, spell: Spelling) -> str:
        assert self.calibration
        return self.calibration.explain(spell, list(map(step_name, self.calibrated_on)))

    def stem(self, cell: Cell) -> pathlib.Path:
        record = self._record(cell)
        digests = map(folder.digest_of, upgrade.study_records(record))
        for older in (self.older_digest(cell), *digests):
            if older and self.store.holds(older):
                return self.store.stem(older)
        labels = cell.step, cell.data, *([] if cell.part == WHOLE else [cell.part])
        return self.store.stem(folder.digest_of(record), *labels)

    def is_stored(self, cell: Cell) -> bool:
        probes = self.checkpoints[cell.step].probes
        return self.is_settled and jobs.is_stored(self.stem(cell), probes)

    def run(self) -> Iterator[Cell]:
        """Each cell as it is found stored, finishes or fails."""
        missing: dict[pathlib.Path, list[Cell]] = {}  # cells that differ only in name share a stem
        for cell in self.cells:
            if self.is_stored(cell):
                yield cell
            else:
                missing.setdefault(self.stem(cell), []).append(cell)
        due = [cells[0] for cells in missing.values()]
        self.bar.count(len(self.cells) - len(due), len(self.cells))
        self.bar.begin("compiling")
        for outcome in self._on_executor(due) if self._executor and due else self._in_turn(due):
            stem = self.stem(outcome.cell)
            if outcome.result is not None:
                folder.save(stem, outcome.result, {"seconds": outcome.seconds})
            elif not self.is_stored(outcome.cell):
                cause = outcome.cause or f"The worker's {self.store.path} is not this machine's."
                folder.save_failure(stem, cause, outcome.traceback)
                self.failures |= dict.fromkeys(missing[stem], cause)
            yield from missing[stem]
        self._load.cache_clear()

    def cost(self, cell: Cell) -> Cost:
        """Rehearsed once for each shape of model and data set, on the whole or a typical part."""
        subject, is_whole = self.subjects[cell.step], cell.part == WHOLE
        if (kind := (subject.shape, cell.data, is_whole)) not in self._costs:
            typical = cell if is_whole else cell._replace(part=_middle(subject.parts))
            self._costs[kind] = rehearse(self._plan(typical, self._likely_options()))
        return self._costs[kind]

    def compiling(self, cells: list[Cell]) -> dict[Cell, float]:
        """The seconds that the first cell to run each program takes for that."""
        first: dict[Any, Cell] = {}
        for cell in cells:
            subject = self.subjects[cell.step]
            first.setdefault((subject.shape, subject.programs[cell.part], cell.data), cell)
        return {cell: self.cost(cell).compiling for cell in first.values()}

    def search_cost(self) -> tuple[int, float]:
        """The gradients and seconds of a calibration still to be made."""
        if self.is_settled:
            return 0, 0.0
        search = self._search()
        cost = self.cost(Cell(self._calibrated_on()[0], WHOLE, self.data[0]))
        runs = 2 * len(search.sources)  # a rung is about half a run
        return int(runs * cost.gradients), runs * cost.seconds

    def _read(self, step: Label, keep: bool) -> Subject:
        work, checkpoint, model = self.work, self.checkpoints[step], self._load(step)
        problems, is_finite = {}, True
        for name, data in checkpoint.data.items():
            plan = grid.probing_plan(work.key, work.loss_fn, model, data, work.options)
            settings = {name: plan.settings[name] for name in ("n", *_ARITHMETIC)}
            record = identify_run(plan, None, settings).record
            problems[name] = self.store.problem(record, keep)
            is_finite &= bool(np.isfinite(record["probes"][0][0]))
        masks = grid.parts_of(
            model, work.by, work.options.get("mask"), checkpoint.probes is not None
        )

        parts, programs = {}, dict[str, Any]()
        for part, mask in masks.items():
            if part == WHOLE or not isinstance(work.by, Mapping):
                parts[part] = part if part == WHOLE else f"{work.by} {part}"
                programs[part] = re.sub(r"\[\d+\]|head_\d+$", "", part)
            else:
                parts[part] = fingerprint(chosen := select_weights(mask(), model))
                programs[part] = tuple(chosen)
        shape = tuple((np.shape(x), getattr(x, "dtype", None)) for x in jax.tree.leaves(model))
        probes = checkpoint.probes
        drawn = f"{type(probes).__name__} {fingerprint(probes.examples)}" if probes else None
        return Subject(problems, parts, programs, shape, drawn, is_finite, record["params"])

    def _plan(self, cell: Cell, options: dict[str, Any] | None = None) -> Plan:
        """With no `options`, only the problem's."""
        work, checkpoint, model = self.work, self.checkpoints[cell.step], self._load(cell.step)
        data = checkpoint.data[cell.data]
        if options is None:
            return grid.probing_plan(work.key, work.loss_fn, model, data, work.options)
        given = dataclasses.replace(work, options=options).options_for(model, cell.part, data)
        if checkpoint.probes:
            given = checkpoint.probes.watching(work.loss_fn, data.examples, given)
        return make_plan(work.key, work.loss_fn, model, data.examples, with_defaults(given))

    def _likely_options(self) -> dict[str, Any]:
        return self.work.options | ({} if self.is_settled else {"localization": _CALIBRATED_GAMMA})

    def _record(self, cell: Cell) -> Record:
        subject, data = self.subjects[cell.step], self.checkpoints[cell.step].data[cell.data]
        own = {"problem": subject.problems[cell.data], "part": subject.parts[cell.part]}
        return _identity(data.fit(self.work.options)) | own | {"recorded": subject.probes}

    def _calibrated_on(self) -> list[Label]:
        """The first, the middle and the last model, so that memory holds no more than three."""
        steps = [step for step, x in self.subjects.items() if x.is_finite] or list(self.subjects)
        steps = steps if isinstance(steps[0], str) else sorted(steps)
        return list(dict.fromkeys([steps[0], _middle(steps), steps[-1]]))

    def _search(self) -> jobs.Search:
        steps, name = self._calibrated_on(), self.data[0]
        subjects, data = [self.subjects[x] for x in steps], self.checkpoints[steps[0]].data[name]
        record = _identity(data.fit(self.work.options)) | {"on the whole": True}
        problems = [x.problems[name] for x in subjects]
        stem = self.store.calibration_stem(folder.digest_of(record), problems)
        sources = [self.checkpoints[x].source for x in steps]
        notes = {"identity": record, "problems": problems, "steps": steps}
        return jobs.Search(self.work, sources, data, stem, notes)

    def _jobs(self, cells: list[Cell], size: int) -> Iterator[Job]:
        for (step, data), group in itertools.groupby(cells, lambda x: (x.step, x.data)):
            checkpoint = self.checkpoints[step]
            while own := list(itertools.islice(group, size)):
                notes = [{"cell": x._asdict(), "identity": self._record(x)} for x in own]
                given = {x: (self.stem(x), note) for x, note in zip(own, notes, strict=True)}
                data_set, probes = checkpoint.data[data], checkpoint.probes
                yield Job(self.work, checkpoint.source, data_set, probes, given)

    def _in_turn(self, due: list[Cell]) -> Iterator[Outcome]:
        seconds = self._seconds_if_shown(due)
        self._load.cache_clear()
        self.bar.begin("")
        self.bar.expect(left := sum(seconds.values()))
        expected, taken, done = 0.0, 0.0, len(self.cells) - len(due)
        for job in self._jobs(due, len(due)):
            for outcome in job.outcomes():
                if outcome.cause is None:
                    expected, taken = expected + seconds[outcome.cell], taken + outcome.seconds
                left, done = left - seconds[outcome.cell], done + 1
                self.bar.count(done, len(self.cells))
                self.bar.expect(left * (taken / expected if expected else 1))
                yield outcome

    def _on_executor(self, due: list[Cell]) -> Iterator[Outcome]:
        """It asks a future only for `done` and `result`, which submitit's jobs have too."""
        self._load.cache_clear()
        self.bar.begin("waiting for workers")
        began, total, done = time.monotonic(), len(self.cells), 0
        files = {folder.file_of(self.stem(cell), ".npz").name for cell in due}
        sent = list(self._jobs(due, math.ceil(len(due) / _FEWEST_JOBS)))
        # Threads that share the warning filters can leave them changed.
        with quietly(), submitted(self._executor, sent) as futures:
            running = [(future, list(job.cells)) for future, job in zip(futures, sent, strict=True)]
            while running:
                for entry in [entry for entry in running if entry[0].done()]:
                    running.remove(entry)
                    yield from _outcomes(*entry)
                ended = len(due) - sum(len(cells) for _, cells in running)
                if (now := max(ended, len(files & set(os.listdir(self.store.path))))) > done:
                    done = now
                    self.bar.begin("")
                    self.bar.count(total - len(due) + done, total)
                    self.bar.expect((time.monotonic() - began) * (len(due) / done - 1))
                time.sleep(min(_POLL + (time.monotonic() - began) / 100, 5) if running else 0)

    def _seconds_if_shown(self, cells: list[Cell]) -> dict[Cell, float]:
        """For the bar. A cell that cannot be rehearsed fails in its turn, with its cause."""
        seconds = dict.fromkeys(cells, 0.0)
        if not self._executor and self.work.options.get("progress", True):
            with contextlib.suppress(Exception):
                total = 0.0
                for count, cell in enumerate(cells, 1):
                    seconds[cell] = self.cost(cell).seconds
                    total += seconds[cell]
                    self.bar.expect(total / count * len(cells))  # until the others are rehearsed
                # The rehearsals have compiled as many programs as there were of them.
                for cell, more in list(self.compiling(cells).items())[len(self._costs) :]:
                    seconds[cell] += more
        return seconds


def _outcomes(future: Any, cells: list[Cell]) -> list[Outcome]:
    try:
        return future.result()  # type: ignore[no-any-return]
    except Exception as error:  # its worker died, or it could not be sent there
        return [jobs.failure(cell, error) for cell in cells]


def _middle(names: Any) -> Any:
    names = [name for name in names if name != WHOLE] or list(names)
    return names[len(names) // 2]


def _identity(options: dict[str, Any]) -> Record:
    """Of the options that can change a number by more than rounding."""
    given = {k: x for k, x in with_defaults(options).items() if k not in _LAYOUT | _IN_THE_PROBLEM}
    sampler, dtype = read_sampler(given.pop("sampler")), given["compute_dtype"]
    gamma, is_relative = read_localization(given["localization"])
    given |= {"localization": gamma, "relative": bool(is_relative)}
    given |= {
        "baseline": given["baseline"] or "mode",
        "compute_dtype": dtype and jnp.dtype(dtype).name,
    }
    for name in ("localization", "nbeta", "tolerance"):
        given[name] = given[name] if given[name] is None else float(f"{given[name]:.6g}")
    settings = {name: x.item() if isinstance(x, np.generic) else x for name, x in given.items()}
    fields = {name: x for name, x in vars(sampler).items() if isinstance(x, str | int | float)}
    settings["sampler"] = [type(sampler).__name__, fields]
    return Identity({"the sampler's arguments": sampler}, settings).record
