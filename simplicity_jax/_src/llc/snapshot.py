"""A run in progress as named arrays, and back again on any layout."""

import ast
import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from simplicity_jax._src.core.control import Switch, settle
from simplicity_jax._src.core.keys import is_key
from simplicity_jax._src.io import upgrade
from simplicity_jax._src.llc.arguments import observed
from simplicity_jax._src.llc.chains import BEGIN, Walker
from simplicity_jax._src.llc.judging.summary import Record
from simplicity_jax._src.llc.plan import Plan
from simplicity_jax._src.llc.preparing import ready_for_chains
from simplicity_jax._src.llc.rounds import Chains, Round
from simplicity_jax._src.llc.run.host import Host
from simplicity_jax._src.llc.sink import Sink
from simplicity_jax._src.llc.stages import section
from simplicity_jax._src.llc.target import Target
from simplicity_jax._src.samplers.stiffness import Stiffness

Arrays = dict[str, Any]  # by the path of each in its tree, such as "record['trace']['excess']"
_SHARDED_AS_WEIGHTS = "origin", "anchor", "slope"
_FOR_STEPS_ONLY = (*_SHARDED_AS_WEIGHTS, "units", "table", "stiffness")
_OF_OBSERVABLES = "observables", "at_baseline"  # logs


class Snapshot(NamedTuple):
    groups: list[dict[str, Any]]  # for each round that has begun: "step", "count" and "finished"
    spent: int  # gradients
    arrays: Arrays


def take(chains: Chains) -> Snapshot:
    host, begun = chains.host, [each for each in chains.rounds if each.step]
    trees = {"survey": host.state["survey"], "record": chains.record}
    trees["target"] = _worth_saving(host.state["target"], chains.is_over)
    trees |= {f"round{i}": each.walkers for i, each in enumerate(begun)}
    arrays = {
        prefix + jax.tree_util.keystr(path): leaf
        for prefix, tree in trees.items()
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
    groups = [{"step": x.step, "count": x.count, "finished": x.walkers is None} for x in begun]
    return Snapshot(groups, int(host.spent), arrays)


def restore(plan: Plan, sink: Sink | None, snapshot: Snapshot) -> Chains:
    """Nothing of the preparation is done again."""
    state, arrays = plan.start(), snapshot.arrays
    state["target"] = _read_target(plan, state["target"], arrays)
    state["survey"] = jax.tree.map(arrays.get, _names(state["survey"], "survey"))
    return _read_chains(plan, Host(plan.layout, plan.feed, state, snapshot.spent), sink, snapshot)


def restore_older(plan: Plan, sink: Sink | None, header: dict[str, Any], arrays: Any) -> Chains:
    """An older release kept no mode, so its run is prepared again, in the units that it had."""
    plan = dataclasses.replace(plan, matters_from=0)
    host = ready_for_chains(plan)
    host.state["survey"].wishes["weigh chains"] = np.False_  # so that its estimate stays
    stiffness = _read_stiffness(plan, upgrade.stiffness(arrays))
    target = host.state["target"] = host.state["target"].replace(stiffness=settle(stiffness))

    walkers = _outline_of_walkers(plan, host)
    report = jax.vmap(plan.team.sampler.report, axis_size=plan.layout.round_size)
    today = upgrade.Today(
        walker=_leaf_names(walkers),
        observables=_leaf_names({} if sink else _outline_of_observables(plan)),
        tuned=_leaf_names(jax.eval_shape(report, walkers.state)),
        look_steps=plan.schedule.look_steps,
        inspection_steps=plan.schedule.inspection_steps,
        dimension=float(target.dimension),
        drop=float(host.state["survey"].drop),
    )
    groups, arrays = upgrade.chains(header, arrays, today)
    return _read_chains(plan, host, sink, Snapshot(groups, host.spent, arrays))


def _worth_saving(target: Target, is_over: bool) -> dict[str, PyTree]:
    """What the preparation found, with each switch as an array."""
    left_out = {"problem", "nbeta", *(_FOR_STEPS_ONLY if is_over else ())}
    if target.units is None:
        left_out.add("origin")  # it is `params`
    fields = {name: x for name, x in vars(target).items() if name not in left_out}
    if fields.get("stiffness") is not None:
        fields["stiffness"] = dict(vars(fields["stiffness"]))
    return jax.tree.map(
        lambda x: np.asarray(x.is_on) if isinstance(x, Switch) else x,
        fields,
        is_leaf=lambda x: isinstance(x, Switch),
    )


def _read_target(plan: Plan, target: Target, arrays: Arrays) -> Target:
    put, found = plan.layout.placement.put, {"stiffness": _read_stiffness(plan, arrays)}
    for name, blank in vars(target).items():
        prefix = f"target[{name!r}]"
        if isinstance(blank, Switch) and blank.is_on is False:  # this plan rules it out
            continue
        if (value := arrays.get(prefix, _read_weights(plan, arrays, prefix))) is not None:
            value = put(value, target.origin if name in _SHARDED_AS_WEIGHTS else None)
            found[name] = Switch(value) if isinstance(blank, Switch) else value  # type: ignore[assignment]
    return target.replace(**found)


def _read_stiffness(plan: Plan, arrays: Arrays) -> Stiffness | None:
    prefixes = {x.name: f"target['stiffness'][{x.name!r}]" for x in dataclasses.fields(Stiffness)}
    if (directions := _read_weights(plan, arrays, prefixes.pop("directions"))) is None:
        return None
    fields = {name: arrays[prefix] for name, prefix in prefixes.items()}
    fields |= {"directions": directions, "used": Switch(fields["used"])}
    return plan.layout.placement.put(Stiffness(**fields))  # type: ignore[no-any-return]


def _read_weights(plan: Plan, arrays: Arrays, prefix: str) -> Any:
    found = jax.tree.map(arrays.get, _names(plan.objective.origin, prefix))
    return found if jax.tree.leaves(found) else None


def _read_chains(plan: Plan, host: Host, sink: Sink | None, snapshot: Snapshot) -> Chains:
    """The stored groups are cut to this layout's rounds. Their walkers wait on the host."""
    groups, _, arrays = snapshot
    is_running = not all(group["finished"] for group in groups)
    outline = _outline_of_walkers(plan, host) if is_running else None
    rounds, first_chain, size = [], 0, plan.layout.round_size
    for i, group in enumerate(groups):
        for start in range(0, group["count"], size):
            count, walkers = min(size, group["count"] - start), None
            if not group["finished"]:
                rows = start + np.minimum(np.arange(size), count - 1)
                walkers = _read_walkers(arrays, f"round{i}", rows, outline)
            rounds.append(Round(first_chain, count, group["step"], walkers))
            first_chain += count
    return Chains(plan, host, sink, _read_record(plan, arrays), rounds)


def _read_walkers(arrays: Arrays, prefix: str, rows: np.ndarray, outline: PyTree) -> Walker:
    def read(name: str, like: jax.ShapeDtypeStruct) -> Any:
        if not like.size:  # an empty array is not stored
            return np.zeros(like.shape, like.dtype)
        x = arrays[name][rows] if name in arrays else None
        if x is not None and is_key(like):
            x = jax.random.wrap_key_data(x, dtype=like.dtype)
        if x is None or x.shape != like.shape:
            raise ValueError(
                "The checkpoint is of another run: its sampler's state has other arrays or shapes. "
                "Use the same sampler, or a new checkpoint_dir."
            )
        return x

    return jax.tree.map(read, _names(outline, prefix), outline)  # type: ignore[no-any-return]


def _read_record(plan: Plan, arrays: Arrays) -> Record:
    """In arrays that the chains can write to."""
    record: Record = {}
    for log, slots in plan.schedule.slots.items():
        prefix = f"record[{log!r}]"
        stored = {k.removeprefix(prefix): x for k, x in arrays.items() if k.startswith(prefix)}
        if stored and log in _OF_OBSERVABLES:
            record[log] = _read_draws(plan, stored, slots)
        elif stored:  # each name is like "['excess']"
            record[log] = {ast.literal_eval(name)[0]: np.array(x) for name, x in stored.items()}
    return record


def _read_draws(plan: Plan, stored: Arrays, slots: int) -> dict[str, PyTree]:
    def read(name: str, like: jax.ShapeDtypeStruct) -> np.ndarray:
        shape = plan.num_chains, slots, *like.shape
        return np.array(stored[name]) if like.size else np.zeros(shape, like.dtype)

    outline = _outline_of_observables(plan)
    return jax.tree.map(read, _names(outline, ""), outline)  # type: ignore[no-any-return]


def _outline_of_walkers(plan: Plan, host: Host) -> Walker:
    """The shapes of a round, from one that is started and dropped."""
    scratch = Host(plan.layout, plan.feed, host.state)
    scratch.play([section([(BEGIN, plan.cue(0))])])
    return jax.eval_shape(lambda walkers: walkers, scratch.state["walkers"])  # type: ignore[no-any-return]


def _outline_of_observables(plan: Plan) -> dict[str, PyTree]:
    return {name: observed(plan.objective, fn) for name, fn in plan.team.observables.items()}


def _names(tree: PyTree, prefix: str) -> PyTree:
    return jax.tree.map_with_path(lambda path, _: prefix + jax.tree_util.keystr(path), tree)


def _leaf_names(tree: PyTree) -> list[str]:
    return jax.tree.leaves(_names(tree, ""))
