"""Saving a run in progress, and resuming it on any layout."""

import contextlib
import dataclasses
import os
import re
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import PyTree
from tqdm.auto import tqdm

from simplicity_jax._src.core import interrupts
from simplicity_jax._src.core.checks import check_positive
from simplicity_jax._src.core.control import Switch, settle
from simplicity_jax._src.core.keys import is_key
from simplicity_jax._src.io import upgrade
from simplicity_jax._src.io.folder import Folder
from simplicity_jax._src.io.identity import Identity, differences, identify, name_of
from simplicity_jax._src.llc.arguments import observed
from simplicity_jax._src.llc.chains import BEGIN, Walker
from simplicity_jax._src.llc.judging.summary import Record
from simplicity_jax._src.llc.plan import Plan
from simplicity_jax._src.llc.rounds import Chains, Round
from simplicity_jax._src.llc.run.host import Host
from simplicity_jax._src.llc.sink import Sink
from simplicity_jax._src.llc.stages import State, Tape, section
from simplicity_jax._src.llc.target import Target
from simplicity_jax._src.samplers.stiffness import Stiffness

Arrays = dict[str, Any]  # by the path of each in its tree
_WEIGHTS = "units", "origin", "anchor", "slope"


def open_checkpoint(options: dict[str, Any]) -> tuple["Checkpointer | None", dict[str, Any]]:
    """And the options, with what an older release chose for the run that is stored there."""
    every = check_positive("checkpoint_every", options["checkpoint_every"], allow_zero=True)
    if options["checkpoint_dir"] is None:
        return None, options
    checkpointer = Checkpointer(options["checkpoint_dir"], every)
    chosen = checkpointer.began_with
    return checkpointer, options | {
        name: x for name, x in chosen.items() if options.get(name) is None
    }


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

    def resume(
        self, plan: Plan, sink: Sink | None, prepared: Callable[[Plan, Tape, State], Host]
    ) -> Chains:
        arrays, groups = self.claim(plan), self._header.get("groups", ())
        reached = [group["step"] for group in groups for _ in range(group["count"])]
        if sink and not sink.open(plan.schedule, plan.num_chains, self._name, reached):
            arrays = None
        if arrays is None:
            chains = Chains(plan, prepared(plan, plan.preparation(), plan.start()), sink)
            self._save(chains)
            return chains
        if is_old := self._header["format_version"] < upgrade.MODE_FROM:
            plan = dataclasses.replace(plan, matters_from=0)  # its arrays had no other size
            host = prepared(plan, plan.preparation(), plan.start())
            stiffness = _stiffness(host.state["target"], upgrade.stiffness(arrays))
            host.state["target"] = host.state["target"].replace(**settle(_put(plan, stiffness)))
        else:
            host = Host(
                plan.layout, plan.feed, _restored_state(plan, arrays), self._header["spent"]
            )
        fresh, watched = _fresh_walkers(plan, host), {} if sink else plan.team.observables
        outline = {name: observed(plan.objective, fn) for name, fn in watched.items()}
        if is_old:
            tuned = (
                jax.eval_shape(jax.vmap(plan.team.sampler.report), fresh.state)
                if jax.tree.leaves(fresh.state)
                else {}
            )
            names = (jax.tree.leaves(_names(tree, "")) for tree in (fresh, outline, tuned))
            drop = float(host.state["survey"].drop)
            groups, arrays = upgrade.chains(
                self._header, arrays, *names, plan.schedule, host.state["target"].dimension, drop
            )
        chains = Chains(
            plan,
            host,
            sink,
            _restored_record(arrays, outline, plan),
            self._rounds(plan, groups, arrays, fresh),
        )
        if not chains.is_over:
            self._folder.try_writing()
        return chains

    def run(self, chains: Chains, bar: tqdm, is_enough: Callable[[Record, int], bool]) -> int:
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
        is_due = chains.is_over or time.monotonic() - self._saved_at >= self._every
        flags = np.array([is_due, bool(self._signals)])
        if jax.process_count() > 1:
            flags = multihost_utils.process_allgather(flags).any(0)
        if flags.any():
            self._save(chains)
        if flags[1] and not chains.is_over:
            raise _Interrupted

    def _save(self, chains: Chains) -> None:
        target, begun = chains.host.state["target"], [x for x in chains.rounds if x.step]
        known = {"localization": target.localization, "relative": target.relative}
        known |= {name: np.asarray(getattr(target, name).is_on) for name in ("corrected", "tabled")}
        if not chains.is_over:
            known |= {name: getattr(target, name) for name in (*_WEIGHTS, "table")}
            known |= {} if target.units else {"origin": None}
            known["stiffness"] = target.stiffness and vars(target.stiffness) | {
                "used": np.asarray(target.stiffness.used.is_on)
            }
        trees = {"target": known, "survey": chains.host.state["survey"], "record": chains.record}
        trees |= {f"round{i}": x.walkers for i, x in enumerate(begun)}
        names = [_names(tree, prefix) for prefix, tree in trees.items()]
        arrays = dict(zip(*map(jax.tree.leaves, (names, list(trees.values()))), strict=True))
        groups = [{"step": x.step, "count": x.count, "finished": x.walkers is None} for x in begun]
        self.write({"groups": groups, "spent": int(chains.host.spent)}, arrays)

    def _rounds(self, plan: Plan, groups: Any, arrays: Arrays, fresh: Walker) -> list[Round]:
        """Cut to this layout's size, on the host."""
        rounds, first, size = [], 0, plan.layout.round_size
        for i, group in enumerate(groups):
            for start in range(0, group["count"], size):
                rows = np.minimum(start + np.arange(size), group["count"] - 1)

                def take(name: str, like: Any, rows: np.ndarray = rows) -> Any:
                    if name not in arrays:  # it is empty, or came with a later format
                        return np.zeros(like.shape, like.dtype)
                    x = arrays[name][rows]
                    x = jax.random.wrap_key_data(x, dtype=like.dtype) if is_key(like) else x
                    if x.shape != like.shape:
                        raise ValueError(
                            f"The checkpoint in {self._folder.path} is of another run: its "
                            "sampler's state has other shapes. Use a new checkpoint_dir."
                        )
                    return x

                walkers = (
                    None
                    if group["finished"]
                    else jax.tree.map(take, _names(fresh, f"round{i}"), fresh)
                )
                rounds.append(
                    Round(first + start, min(size, group["count"] - start), group["step"], walkers)
                )
            first += group["count"]
        return rounds


def _identify(plan: Plan) -> Identity:
    objective, batch, data = plan.objective, plan.first_batch, plan.objective.data
    settings = dict.fromkeys(("tolerance", "relative")) | plan.settings
    gamma = None if plan.localization is None else float(plan.localization)
    settings |= {"nbeta": float(plan.nbeta), "localization": gamma}
    settings["control_variates"] = None if data.whole else plan.control_variates
    team, mapped = plan.team, plan.feed and plan.feed.arrays
    sampler = jax.device_put(team.sampler)
    return identify(team.key, objective, batch, mapped, sampler, team.observables, settings)


def _fresh_walkers(plan: Plan, host: Host) -> Walker:
    """Only for their shapes."""
    scratch = Host(plan.layout, plan.feed, host.state)
    scratch.play([section([(BEGIN, plan.cue(0))])])
    return jax.eval_shape(lambda walkers: walkers, scratch.state["walkers"])  # type: ignore[no-any-return]


def _restored_state(plan: Plan, arrays: Arrays) -> State:
    state = plan.start()
    target: Target = state["target"]
    fields = {
        name: arrays.get(f"target[{name!r}]") for name in ("localization", "relative", "table")
    }
    fields |= {name: _weights(target, arrays, f"target[{name!r}]") for name in _WEIGHTS}
    fields = _put(
        plan, {name: x for name, x in fields.items() if x is not None} | _stiffness(target, arrays)
    )
    fields |= {name: Switch(arrays[f"target[{name!r}]"]) for name in ("corrected", "tabled")}
    survey = jax.tree.map(arrays.get, _names(state["survey"], "survey"))
    return state | {"target": target.replace(**fields), "survey": survey}


def _stiffness(target: Target, arrays: Arrays) -> dict[str, Stiffness | None]:
    if not (directions := _weights(target, arrays, "target['stiffness']['directions']")):
        return {"stiffness": None}
    curvatures, rest, used = (
        arrays[f"target['stiffness'][{name!r}]"] for name in ("curvatures", "rest", "used")
    )
    return {"stiffness": Stiffness(directions, curvatures, rest, Switch(used))}


def _weights(target: Target, arrays: Arrays, prefix: str) -> Any:
    found = jax.tree.map(arrays.get, _names(target.origin, prefix))
    return found if jax.tree.leaves(found) else None


def _put(plan: Plan, fields: dict[str, Any]) -> Any:
    placement = plan.layout.placement
    like_weights = {name: x for name, x in fields.items() if name in _WEIGHTS[1:]}
    others = {name: x for name, x in fields.items() if name not in like_weights}
    return placement.put(others) | placement.put(like_weights, plan.objective.origin)


def _restored_record(arrays: Arrays, observables: PyTree, plan: Plan) -> Record:
    record: Record = {}
    for name, x in arrays.items():
        if match := re.fullmatch(r"record\['(trace|looks|anchor|step|tuned)'\]\['(.*)'\]", name):
            record.setdefault(match[1], {})[match[2]] = np.array(x)
    at_baseline = {name: observed(plan.objective, fn) for name, fn in plan.team.observables.items()}
    for log, like in {"observables": observables, "at_baseline": at_baseline}.items():
        names, shape = _names(like, f"record[{log!r}]"), (plan.num_chains, plan.schedule.slots[log])
        if any(name in arrays for name in jax.tree.leaves(names)):
            record[log] = jax.tree.map(
                lambda name, x, s=shape: np.array(arrays.get(name, np.zeros(s + x.shape, x.dtype))),
                names,
                like,
            )
    return record


def _names(tree: PyTree, prefix: str) -> PyTree:
    return jax.tree.map_with_path(lambda path, _: prefix + jax.tree_util.keystr(path), tree)
