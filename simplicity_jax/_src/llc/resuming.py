"""Whose checkpoint a folder holds, and when a run is saved to it."""

import contextlib
import os
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from tqdm.auto import tqdm

from simplicity_jax._src.core import interrupts
from simplicity_jax._src.core.checks import check_positive
from simplicity_jax._src.io import upgrade
from simplicity_jax._src.io.folder import Folder
from simplicity_jax._src.io.identity import Identity, differences, identify, name_of
from simplicity_jax._src.llc import snapshot
from simplicity_jax._src.llc.plan import Plan
from simplicity_jax._src.llc.preparing import ready_for_chains
from simplicity_jax._src.llc.rounds import Chains, IsEnough
from simplicity_jax._src.llc.sink import Sink
from simplicity_jax._src.llc.snapshot import Arrays, Snapshot


def open_checkpoint(options: dict[str, Any]) -> tuple["Checkpointer | None", dict[str, Any]]:
    """And the options, with what an older release chose for the run that is stored there."""
    every = check_positive("checkpoint_every", options["checkpoint_every"], allow_zero=True)
    if options["checkpoint_dir"] is None:
        return None, options
    checkpointer = Checkpointer(options["checkpoint_dir"], every)
    chosen = {name: x for name, x in checkpointer.began_with.items() if options.get(name) is None}
    return checkpointer, options | chosen


def stored_or(directory: str | None, plan: Plan, compute: Callable[[Plan], Arrays]) -> Arrays:
    """For work that is saved only when it is done."""
    if directory is None:
        return compute(plan)
    checkpointer = Checkpointer(directory, 0)
    if (arrays := checkpointer.claim(plan)) is None:
        checkpointer.write({}, arrays := compute(plan))
    return arrays  # type: ignore[no-any-return]


class _Interrupted(Exception):
    pass


class Checkpointer:
    """Opens the newest checkpoint, has it claimed by a run, and from then on saves that run."""

    def __init__(self, directory: str | os.PathLike[str], every: float) -> None:
        self._folder, self._every, self._saved_at = Folder(directory), every, time.monotonic()
        self._arrays: Any
        header, self._arrays = self._folder.newest() or ({}, None)
        self._header = header and upgrade.checkpoint_header(header)
        self.began_with: dict[str, Any] = self._header.get("began_with", {})
        self._signals: list[int] = []

    def claim(self, plan: Plan) -> Any:
        """The stored arrays, or None. Another run's are refused."""
        identity = _identify(plan)
        self._identity, began_as = identity.record, self._header.get("identity", identity.record)
        # A run keeps the name that it began with, by which its sink knows it.
        self._name: str = self._header.get("name") or name_of(began_as)
        if not self._header:
            self._folder.try_writing()
        elif changed := differences(upgrade.run_record(began_as, identity), identity.record):
            raise ValueError(
                f"The checkpoint in {self._folder.path} is of another run: it differs in "
                f"{', '.join(changed)}. Use the same arguments, or a new checkpoint_dir."
            )
        arrays, self._arrays = self._arrays, None
        return arrays

    def resume(self, plan: Plan, sink: Sink | None) -> Chains:
        """The stored chains; or new ones, if there are none or the sink has lost their draws."""
        arrays, header = self.claim(plan), self._header
        groups = header.get("groups", [])
        reached = [group["step"] for group in groups for _ in range(group["count"])]
        has_draws = sink is None or sink.open(plan.schedule, plan.num_chains, self._name, reached)
        if arrays is None or not has_draws:
            chains = Chains(plan, ready_for_chains(plan), sink)
            self._save(chains)
            return chains
        if upgrade.is_older(header):
            chains = snapshot.restore_older(plan, sink, header, arrays)
        else:
            chains = snapshot.restore(plan, sink, Snapshot(groups, header["spent"], arrays))
        if not chains.is_over:
            self._folder.try_writing()
        return chains

    def run(self, chains: Chains, bar: tqdm, is_enough: IsEnough) -> int:
        """A signal ends the run once it is saved. If the caller's handler returns, it goes on."""
        while True:
            with interrupts.deferred() as self._signals, contextlib.suppress(_Interrupted):
                return chains.run(self._offer, bar, is_enough)

    def write(self, header: dict[str, Any], arrays: Arrays) -> None:
        identity = self._identity
        header = header | {"identity": identity, "name": self._name, "began_with": self.began_with}
        self._folder.save(header, arrays, lambda old: old["identity"]["key"] == identity["key"])
        self._saved_at = time.monotonic()

    def _offer(self, chains: Chains) -> None:
        is_due: int = chains.is_over or time.monotonic() - self._saved_at >= self._every
        is_due, signal = _largest_on_any_host(is_due, max(self._signals, default=0))
        if signal:
            self._signals.append(signal)  # so that the hosts all end, or all go on
        if is_due or signal:
            self._save(chains)
        if signal and not chains.is_over:
            raise _Interrupted

    def _save(self, chains: Chains) -> None:
        groups, spent, arrays = snapshot.take(chains)
        self.write({"groups": groups, "spent": spent}, arrays)


def _largest_on_any_host(*numbers: int) -> list[int]:
    """All the hosts must save together."""
    if jax.process_count() == 1:
        return list(numbers)
    return multihost_utils.process_allgather(np.array(numbers, np.int32)).max(0).tolist()


def _identify(plan: Plan) -> Identity:
    objective, batch, data = plan.objective, plan.first_batch, plan.objective.data
    settings = dict.fromkeys(("tolerance", "relative", "short_run")) | plan.settings
    gamma = None if plan.localization is None else float(plan.localization)
    settings |= {"nbeta": float(plan.nbeta), "localization": gamma}
    settings["control_variates"] = None if data.whole else plan.control_variates
    team, mapped = plan.team, plan.feed and plan.feed.arrays
    sampler = jax.device_put(team.sampler)
    return identify(team.key, objective, batch, mapped, sampler, team.observables, settings)
