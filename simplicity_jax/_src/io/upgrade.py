"""What older releases stored, in today's terms. No other module knows their formats."""

import dataclasses
import hashlib
import itertools
import pathlib
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from simplicity_jax._src.core.checks import is_float
from simplicity_jax._src.core.reporting import warn
from simplicity_jax._src.io.folder import checksum, plain
from simplicity_jax._src.io.identity import DIGEST, Identity, Record, differences, name_of
from simplicity_jax._src.objective.data import Batch

Arrays = dict[str, np.ndarray]
Header = dict[str, Any]
Group = dict[str, Any]  # of chains that ran together: "step", "count" and "finished"

CLASS_NAMES = {"Census": "ArrayFlags"}
_MODE_FROM = 4  # the first format version of checkpoints that hold a mode
_COUPLED_FROM = 5  # and the first whose chains run beside a cold one
_OLDER = "of an older release"
_SIZES = "num_chains", "num_steps", "burn_in", "batch_size"
_READINGS = {"looks": ("explored", "distance"), "step": ("noise_bias", "step_bias", "acceptance")}
_FIRST_INSPECTIONS = "distance", "descent", "noise_bias", "step_bias", "acceptance"  # version 1's


# Saved results


def result_fields(kind: Any, stored: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a result's class. What came after the file was written is NaN."""
    match kind.__name__:
        case "Diagnostics" if "drop_stderr" not in stored:
            return _diagnostics(kind, stored)
        case "LLCResult" if "step_weights" not in stored:
            return _llc_result(stored)
        case "ArrayFlags":
            return {"forceless": np.zeros_like(stored["finite_gradient"])} | stored
        case "Calibration":
            steps = stored["trials"]["num_steps"]
            return stored | {"trials": {"is_check": steps != steps[0]} | stored["trials"]}
    return stored


def _diagnostics(kind: Any, stored: dict[str, Any]) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(kind)]
    unknown = np.full_like(stored["rhat"], np.nan)
    earlier = stored.get("earlier", {}) | {
        name: x for name, x in stored.items() if name not in names
    }
    return {name: stored.get(name, unknown) for name in names} | {"earlier": earlier}


def _llc_result(stored: dict[str, Any]) -> dict[str, Any]:
    """Its steps counted alike. Before version 4 it was measured from w*."""
    settings, trace = stored["settings"], stored["trace"]
    counts = (np.arange(trace.shape[-1]) >= settings["burn_in"]) & ~np.isnan(stored["per_chain"])[
        ..., None
    ]
    stored = stored | {
        "step_weights": (counts / (trace.shape[-1] - settings["burn_in"])).astype(trace.dtype)
    }
    if "raw_llc" in stored:
        return stored
    relative = np.full(np.shape(stored["ok"]), bool(settings.get("relative")))
    added = {"raw_llc": stored["llc"], "relative": relative, "at_baseline": {}, "plan": {}}
    return stored | added | {"settings": settings.copy({"baseline": "start"})}


# Which run a checkpoint belongs to


def is_older(header: Header) -> bool:
    return bool(header["format_version"] < _COUPLED_FROM)


def checkpoint_header(header: Header) -> Header:
    """With "began_with": the options that the older release chose, and today's might not."""
    if not is_older(header):
        return header
    if header["format_version"] == 1:
        header = _first_header(header)
    record = header["identity"]
    began_with = header.get("began_with", {}) | {name: record[name] for name in _SIZES}
    if header["format_version"] < _MODE_FROM:
        began_with |= {"localization": 1.0, "order of arrays": header.get("first_order")}
    name = header.get("name") or name_of(record)
    return header | {"began_with": began_with, "name": name, "identity": record | {_OLDER: True}}


def _first_header(header: Header) -> Header:
    """Version 1's, as version 2 would have written it."""
    record = header["identity"]
    if header["batches_read"] and record["devices or chains_at_once"] > 1:
        warn(
            "This checkpoint's chains each saw only a part of the iterable of batches, which "
            "can bias the estimate. Name a new checkpoint_dir to run them on all of it."
        )
    masks, *order = record["mask"]
    record = record | {"mask": [masks, *sorted(order)], "probes": [[header["first_loss"]]]}
    return header | {"first_order": order, "identity": record}


def run_record(stored: Record, identity: Identity) -> Record:
    """A checkpoint's record, with today's entry wherever its older one fits `identity`.

    The older records knew memory-mapped data and iterables by one batch, and a function by its
    values alone.
    """
    record = identity.record
    if _OLDER in stored:  # its control variates were of another kind
        stored = stored | {"control_variates": record["control_variates"]}
    if stored["key"].startswith(DIGEST):
        return stored
    fitting = [name for name in identity.arrays if _fits(stored, identity, name)]
    # These two were stored after rounding to the weights' type.
    for name in ("nbeta", "localization"):
        fitting += [name] if np.float32(stored[name]) == np.float32(record[name]) else []
    fitting.append("baseline")  # either can take over the chains
    found = stored | {name: record[name] for name in fitting}
    if differences(found, record) == ["data"] and (probes := _as_iterable(stored, identity)):
        found["data"] = record["data"]
        return found if differences(found, record | {"probes": probes}) else record
    return found


def _fits(stored: Record, identity: Identity, name: str) -> bool:
    tree = identity.arrays[name]
    if name == "mask":
        masks, names = tree
        return bool(stored[name] == [short_fingerprint(masks), *names])
    if name == "data" and identity.probed_on is not None:
        tree = identity.probed_on
    return name not in stored or stored[name] == short_fingerprint(tree)


def _as_iterable(stored: Record, identity: Identity) -> Any:
    """The probes on the first rows, if those were the first batch of the stored run's iterable."""
    data, rows = identity.arrays["data"], np.arange(stored["batch_size"], dtype=np.int32)
    if callable(data) or identity.probe is None:
        return None
    first = jax.tree.map(lambda x: np.asarray(x[rows]), data)
    is_same = short_fingerprint(first) == stored["data"]
    return is_same and identity.probe(Batch(rows, examples=first))


# A checkpoint's chains


class OlderRun(NamedTuple):
    """All that is kept of it. Arrays lead with the chains, and are NaN where it has nothing."""

    reached: np.ndarray  # each chain's step
    kept_steps: range
    positions: Arrays
    mode: Arrays | None
    log: Arrays  # by the fields of today's
    draws: Arrays  # by path
    drop: float | None  # from w* to the mode; None if the trace is measured from w*
    setting: tuple[Any, bool, Arrays | None]  # gamma, whether it is relative, and its units
    has_plain_sizes: bool  # whether those were each array's root mean square, however small


def older_run(
    header: Header, arrays: Any, origin: Arrays, dimension: float, observables: list[str]
) -> OlderRun:
    """`observables` names the leaves of today's."""
    identity, groups = header["identity"], header.get("groups", [])
    if isinstance(arrays, list):
        groups, arrays = _name_first_arrays(header, arrays, sorted(origin), observables)
    has_mode, size = header["format_version"] >= _MODE_FROM, identity["num_chains"]

    def of_chains(prefix: str) -> Arrays:
        """Of each group's arrays under the prefix, in which {} stands for its number."""
        found, first = dict[str, Any](), 0
        for i, group in enumerate(groups):
            for name, x in _under(prefix.format(i), arrays).items():
                found.setdefault(name, _blank((size, *x.shape[1:]), x))
                found[name][first : first + group["count"]] = x[: group["count"]]
            first += group["count"]
        return found

    steps = [group["step"] for group in groups for _ in range(group["count"])]
    reached = np.pad(np.array(steps, np.int32), (0, size - len(steps)))
    is_over = len(groups) and reached.min() and all(group["finished"] for group in groups)
    stop = int(reached.max()) if is_over else identity["num_steps"]
    kept = range(identity["burn_in"] if identity["burn_in"] < stop else stop // 2, stop)
    if has_mode:
        moved, draws = of_chains("round{}.position"), _under("record['observables']", arrays)
        trace = arrays.get("record['trace']['excess']", np.zeros((size, 0)))
        looks = {
            name: arrays[place]
            for log, names in _READINGS.items()
            for name in names
            if (place := f"record[{log!r}][{name!r}]") in arrays
        }
        units, mode = (
            {name: arrays[x] for name in origin if (x := f"target[{field!r}][{name!r}]") in arrays}
            for field in ("units", "anchor")
        )
        gamma, relative = arrays["target['localization']"], arrays["target['relative']"]
    else:
        moved, record = of_chains("chains{}.walkers.position"), of_chains("chains{}.record.")
        trace, draws, looks = (
            record["trace"],
            _under("observables", record),
            _under("inspections.", record),
        )
        if "virial" in looks:
            looks["explored"] = looks["virial"] / dimension
        units, mode, gamma, relative = {}, {}, identity["localization"], identity.get("relative")
    positions = {
        name: moved.get(f"[{name!r}]", _blank((size, *w.shape), w)) for name, w in origin.items()
    }
    drop = float(arrays["survey.drop"]) if has_mode and identity["baseline"] == "mode" else None
    log = _log(trace, looks, reached, kept)
    setting = gamma, bool(relative), units or None
    return OlderRun(reached, kept, positions, mode or None, log, draws, drop, setting, not has_mode)


def _log(trace: np.ndarray, looks: Arrays, reached: np.ndarray, kept: range) -> Arrays:
    """The readings were taken at even intervals after burn-in."""
    is_made = np.arange(trace.shape[1]) < reached[:, None]
    log = {"gap": np.where(is_made, trace, np.nan), "weight": np.where(is_made, 1.0, np.nan)}
    for name in itertools.chain(*_READINGS.values()):
        if name in looks and trace.size:
            count = looks[name].shape[1]
            if kept.stop < trace.shape[1]:  # it ended early, and the later slots are blank
                count = max(int(np.nan_to_num(looks[name]).any(0).sum()), 1)
            log[name] = _blank(trace.shape, trace)
            steps = kept.start + len(kept) * np.arange(1, count + 1) // count - 1
            log[name][:, steps] = np.where(is_made[:, steps], looks[name][:, :count], np.nan)
    return log


def _name_first_arrays(
    header: Header, arrays: list[np.ndarray], weights: list[str], observables: list[str]
) -> tuple[list[Group], Arrays]:
    """Version 1 is one list.

    Each finished round has its record and its tuned values. The last round has its chains' numbers,
    their positions and states, and its record.
    """
    record = ["trace", "baseline", *(f"inspections.{name}" for name in _FIRST_INSPECTIONS)]
    record += [*(f"observables{name}" for name in observables), "evaluations"]
    last, identity, width = header["rounds"], header["identity"], len(arrays[0])
    numbers = last * width + np.arange(width)
    place = next(
        i for i, x in enumerate(arrays) if x.dtype.kind == "i" and np.array_equal(x, numbers)
    )
    named = {
        f"chains{last}.walkers.position[{x!r}]": arrays[place + 1 + i]
        for i, x in enumerate(weights)
    }
    for i, start in enumerate(
        [*(i * place // last for i in range(last)), len(arrays) - len(record)]
    ):
        named |= {f"chains{i}.record.{name}": arrays[start + j] for j, name in enumerate(record)}

    running, num_steps = _under(f"chains{last}.", named), identity["num_steps"]
    # The header counts segments, whose lengths it does not give. The trace is zero past the step.
    step = 1 + int(np.flatnonzero(running["record.trace"].any(0)).max(initial=-1))
    if running["record.inspections.distance"][:, -1].any():
        step = num_steps
    finished = {"step": num_steps, "count": width, "finished": True}
    count = int((numbers < identity["num_chains"]).sum())
    return [*[finished] * last, {"step": step, "count": count, "finished": False}], named


def _under(prefix: str, arrays: Arrays) -> Arrays:
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}


def _blank(shape: tuple[int, ...], like: np.ndarray) -> np.ndarray:
    return np.full(shape, np.nan if is_float(like) else 0, like.dtype)


# The names of stored work


def study_records(record: Record) -> list[Record]:
    """That of a study's cell or calibration; and with the defaults that 0.3.0 filled in.

    Those were 4,000 steps in Python, and 1,000 in the command.
    """
    older = record | {"num_chains": record["num_chains"] or 4}
    return [record, *(older | {"num_steps": record["num_steps"] or x} for x in (4000, 1000))]


def calibrations_on_a_part(records: list[Record]) -> list[Record]:
    """In 0.3.0, a study of parts calibrated on one of them."""
    return [record | {"on the whole": False} for record in records]


def store_run(run: str, probes: PyTree) -> str:
    """The attribute "run" in a store of losses of format version 1."""
    return run + short_fingerprint(probes)


def has_unnamed_runs(out: pathlib.Path) -> bool:
    """Whether a folder of `llc --out` holds files whose names are only a digest."""
    return any(re.match(r"(llc|calibration)-[0-9a-f]{16}\.", path.name) for path in out.iterdir())


def unnamed_run(
    models: Iterable[Any], part: str, tokens: PyTree, seed: int, options: dict[str, Any]
) -> str:
    """That digest."""
    settings = {name: jax.tree.leaves(value) for name, value in sorted(options.items())}
    is_relative = type(options.get("localization")).__name__ == "Relative"
    weights = [(model.architecture, short_fingerprint(model)) for model in models]
    decided_by = (weights, part, short_fingerprint(tokens)), seed, settings, is_relative
    return hashlib.sha256(repr(decided_by).encode()).hexdigest()[:16]


def short_fingerprint(tree: PyTree) -> str:
    """Up to format version 3: 32 bits for each array, of its values rounded to float32."""
    digest = hashlib.sha256()
    for path, leaf in jax.tree.leaves_with_path(tree):
        array = plain(jnp.asarray(leaf))
        digest.update(f"{jax.tree_util.keystr(path)}{array.shape}{array.dtype}".encode())
        digest.update(np.asarray(checksum(array)).tobytes())
    return digest.hexdigest()
