"""Saving a run as it goes, and taking it up again."""

import contextlib
import dataclasses
import functools
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import PyTree

from simplicity_jax._src.core import interrupts
from simplicity_jax._src.core.checks import check_positive
from simplicity_jax._src.core.keys import KeyWords, as_key, is_key
from simplicity_jax._src.io import upgrade
from simplicity_jax._src.io.folder import Folder
from simplicity_jax._src.io.identity import Identity, differences, identify, name_of
from simplicity_jax._src.llc.drive import Progress, Run, Sink
from simplicity_jax._src.llc.judging.summary import Facts
from simplicity_jax._src.llc.plan import Plan
from simplicity_jax._src.llc.schedule import Clock
from simplicity_jax._src.llc.site import Setting, Site
from simplicity_jax._src.llc.target import Log
from simplicity_jax._src.objective.data import Batch, Data, fill
from simplicity_jax._src.objective.objective import Objective

Arrays = dict[str, Any]  # by the path of each in its tree, such as "progress.clock.step"


class Scratch(str):
    """A `checkpoint_dir` whose owner stores the result. A short run leaves it untouched."""

    __slots__ = ()


def open_checkpoint(options: dict[str, Any]) -> tuple["Checkpointer | None", dict[str, Any]]:
    """And the options, with what was chosen for the run that is stored there."""
    every = check_positive("checkpoint_every", options["checkpoint_every"], allow_zero=True)
    if options["checkpoint_dir"] is None:
        return None, options
    checkpointer = Checkpointer(options["checkpoint_dir"], every)
    chosen = {name: x for name, x in checkpointer.began_with.items() if options.get(name) is None}
    return checkpointer, options | chosen


def stored_or(directory: str | None, plan: Plan, compute: Callable[[], Arrays]) -> Arrays:
    """For work that is saved only when it is done."""
    if directory is None:
        return compute()
    (checkpointer := Checkpointer(directory, 0)).claim(plan, None)
    if (arrays := checkpointer.arrays) is None:
        checkpointer.write({}, arrays := compute())
        checkpointer.wait()
    return arrays  # type: ignore[no-any-return]


def identify_run(plan: Plan, sampler: Any, settings: Mapping[str, Any]) -> Identity:
    objective, mapped = plan.objective, plan.feed and plan.feed.arrays
    batch = fill(plan.feed, _draw(plan.batch_key, objective.data.replace(source=None)))
    return identify(plan.key, objective, batch, mapped, sampler, plan.observables, settings)


@jax.jit
def _draw(words: KeyWords, data: Data) -> Batch:
    return data.draw(as_key(words))


class _Interrupted(Exception):
    pass


class Checkpointer:
    """Opens the newest checkpoint, has it claimed by a run, and from then on saves that run."""

    def __init__(self, directory: str | os.PathLike[str], every: float) -> None:
        self._directory, self._every, self._saved_at = directory, every, time.monotonic()
        self._is_idle = isinstance(directory, Scratch) and not os.path.exists(directory)
        self.arrays: Any
        header, self.arrays = (None if self._is_idle else self._folder.newest()) or ({}, None)
        self._header = header and upgrade.checkpoint_header(header)
        self.began_with: dict[str, Any] = self._header.get("began_with", {})
        self._older: upgrade.OlderRun | None = None

    def claim(self, plan: Plan, sink: Sink | None) -> Plan:
        """Refuses another run's checkpoint. The plan comes back with the stored chains' groups."""
        self._plan = plan
        if self._header:
            began_as = upgrade.run_record(self._header["identity"], self._identity)
            if changed := differences(began_as, self._identity.record):
                raise ValueError(
                    f"The checkpoint in {self._folder.path} is of another run: it differs in "
                    f"{', '.join(changed)}. Use the same arguments, or a new checkpoint_dir."
                )
        reached = self._header.get("reached", [])
        if self._header and upgrade.is_older(self._header):
            watched = list(_named(_outline_of_observables(plan), "")) * (not sink)
            origin: Any = plan.objective.origin
            dimension = float(plan.objective.model.dimension)
            self._older = upgrade.older_run(self._header, self.arrays, origin, dimension, watched)
            reached = self._older.reached.tolist()
        if sink and not sink.open(plan.schedule, plan.num_chains, self._name, reached):
            self.arrays, self._older, self._header = None, None, {}
        if not (self._header.get("finished") or self._is_idle):
            self._folder.try_writing()
        self.began_with = self.began_with | {"num_chains": plan.num_chains}
        groups = self._header.get("chain_groups", plan.layout.groups)
        return dataclasses.replace(plan, layout=plan.layout.regrouped(groups, plan.num_chains))

    def finished(self, plan: Plan, sink: Sink | None) -> tuple[Progress, Facts] | None:
        if not self._header.get("finished"):
            return None
        watched = _outline_of_observables(plan)
        draws = {} if sink else _with_draws(plan, watched)
        blank: Any = 0
        progress = Progress(None, Clock(*[blank] * len(Clock._fields)), blank, draws, blank)
        tuned = dict.fromkeys(self._header["tuned"], blank)
        facts = Facts(*[blank] * len(Facts._fields))._replace(tuned=tuned, at_baseline=watched)
        return self._read(progress, "progress"), self._read(facts, "facts")

    def setting(self, site: Site) -> Setting | None:
        if self._older:
            gamma, relative, units = self._older.setting
            sizes = site.sizes(relative) if units is None else site.sizes_of(units)
            sizes = site.survey.extent.sizes if self._older.has_plain_sizes else sizes
            return site.setting(gamma, relative, sizes)
        return self.arrays and self._read(Setting(0, 0, 0), "setting")  # type: ignore[arg-type, no-any-return]

    def restore(self, run: Run) -> Progress | None:
        if self._older or self.arrays is None:
            return None
        progress, self.arrays = self._read(run.start(), "progress"), None
        return progress  # type: ignore[no-any-return]

    def take_over(self, run: Run, anchor: Any) -> Progress | None:
        """From the positions and draws that an older release stored, if it did."""
        if (older := self._older) is None:
            return None
        plan, layout = run.plan, run.plan.layout

        def rows(anchor: Any, chains: np.ndarray) -> np.ndarray:
            anchor = np.asarray(anchor)
            chains = np.resize(
                np.where(np.isnan(chains), anchor, chains),
                (layout.groups, layout.chains, *anchor.shape),
            )
            return np.concatenate([np.broadcast_to(anchor, chains[:, :1].shape), chains], 1)

        progress = run.start(
            jax.tree.map(rows, older.mode or anchor or run.target.objective.origin, older.positions)
        )
        for name, values in older.log.items():
            progress.log[Log._fields.index(name), :, : values.shape[1]] = values
        self.arrays, self._header["drop"] = older.draws, older.drop
        clock = plan.schedule.taking_over(older.reached.min(), older.kept_steps, plan.is_adaptive)
        draws, self.arrays = self._read(progress.draws, "") if older.draws else progress.draws, None
        return progress._replace(clock=clock, draws=draws, inherited=older.reached)

    def play(
        self, run: Run, progress: Progress, setting: Setting, show: Callable[..., Any]
    ) -> Progress:
        """A signal ends the run once it is saved. If the caller's handler returns, it goes on."""

        def save(progress: Progress) -> None:
            self._save(run.plan, progress, {}, _named(setting, "setting"))

        def offer(latest: Progress) -> None:
            nonlocal progress
            is_due: int = time.monotonic() - self._saved_at >= self._every
            is_due, signal = _largest_on_any_host(is_due, max(signals, default=0))
            if signal:
                signals.append(signal)  # so that the hosts all end, or all go on
            if is_due or signal:
                save(latest)
            show(progress := latest)
            if signal:
                raise _Interrupted

        if progress.clock.step == 0 and not self._is_idle:
            save(progress)
        while True:
            with interrupts.deferred() as signals, contextlib.suppress(_Interrupted):
                try:
                    return run.play(progress, offer)
                finally:
                    self.wait()

    def finish(self, plan: Plan, progress: Progress, facts: Facts) -> Facts:
        """An older release's steps get their weights, and are measured from one baseline."""
        log = Log(*progress.log)
        is_old = np.arange(log.gap.shape[1]) < progress.inherited[:, None]
        if is_old.any():
            latest = log.weight[:, progress.clock.step - 1, None]
            np.copyto(log.weight, latest, where=is_old)
            if (drop := self._header.get("drop")) is None:
                log.gap[is_old] += facts.drop
            else:
                facts = facts._replace(drop=facts.drop.dtype.type(drop))
        header = {"finished": True, "tuned": list(facts.tuned)}
        if not self._is_idle:
            self._save(plan, progress._replace(chains=None), header, _named(facts, "facts"))
            self.wait()
        return facts

    def write(self, header: dict[str, Any], arrays: Arrays) -> None:
        identity, self._is_idle = self._identity.record, False
        header = header | {"identity": identity, "name": self._name, "began_with": self.began_with}
        self._folder.save(header, arrays, lambda old: old["identity"]["key"] == identity["key"])
        self._saved_at = time.monotonic()

    def wait(self) -> None:
        if not self._is_idle:
            self._folder.wait()

    @functools.cached_property
    def _folder(self) -> Folder:
        return Folder(self._directory)

    @functools.cached_property
    def _identity(self) -> Identity:
        return _identify(self._plan)

    @functools.cached_property
    def _name(self) -> str:
        """A run keeps the name that it began with, by which its sink knows it."""
        return self._header.get("name") or name_of(
            self._header.get("identity") or self._identity.record
        )

    def _save(self, plan: Plan, progress: Progress, header: dict[str, Any], more: Arrays) -> None:
        reached = np.maximum(progress.inherited, progress.clock.step).tolist()
        known = {
            "reached": reached,
            "chain_groups": plan.layout.groups,
            "drop": self._header.get("drop"),
        }
        self.write(header | known, _named(progress, "progress") | more)

    def _read(self, outline: PyTree, prefix: str) -> Any:
        """Each array goes where its twin in `outline` lies."""

        def read(name: str, like: Any) -> Any:
            if not np.prod(shape := getattr(like, "shape", ())):  # an empty array is not stored
                return np.zeros(shape, like.dtype)
            x = self.arrays.get(name)
            if x is None or (hasattr(like, "shape") and x.shape[: len(shape)] != shape):
                raise ValueError(
                    "The checkpoint is of another run: its sampler's state has other arrays or "
                    "shapes. Use the same sampler, or a new checkpoint_dir."
                )
            if not isinstance(like, jax.Array):
                return np.array(x)[()]
            placed = jax.make_array_from_callback(x.shape, like.sharding, x.__getitem__)
            return (
                jax.random.wrap_key_data(placed, impl=jax.random.key_impl(like))
                if is_key(like)
                else placed
            )

        return jax.tree.map_with_path(
            lambda path, x: read(prefix + jax.tree_util.keystr(path), x), outline
        )


def _named(tree: PyTree, prefix: str) -> Arrays:
    leaves = jax.tree.leaves_with_path(tree)
    return {
        prefix + jax.tree_util.keystr(path): x if hasattr(x, "dtype") else np.asarray(x)
        for path, x in leaves
    }


def _outline_of_observables(plan: Plan) -> dict[str, PyTree]:
    objective = plan.objective
    observe = functools.partial(jax.eval_shape, Objective.observe, objective)
    return {name: observe(fn, objective.origin) for name, fn in plan.observables.items()}


def _with_draws(plan: Plan, outline: PyTree) -> PyTree:
    leading = plan.num_chains, plan.schedule.num_records
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(leading + x.shape, x.dtype), outline)


def _largest_on_any_host(*numbers: int) -> list[int]:
    """All the hosts must save together."""
    if jax.process_count() == 1:
        return list(numbers)
    return multihost_utils.process_allgather(np.array(numbers, np.int32)).max(0).tolist()


def _identify(plan: Plan) -> Identity:
    settings = dict.fromkeys(("tolerance", "relative")) | plan.settings
    gamma = None if plan.localization is None else float(plan.localization)
    settings |= {"nbeta": float(plan.nbeta), "localization": gamma}
    settings["control_variates"] = None if plan.is_adaptive else plan.corrected
    settings |= {"burn_in": None} if plan.schedule.settles else {}
    settings |= {"num_steps": None} if plan.schedule.precision and not plan.tolerance else {}
    return identify_run(plan, jax.device_put(plan.sampler), settings)
