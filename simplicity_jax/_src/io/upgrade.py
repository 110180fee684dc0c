"""What older releases stored, in today's terms. No other module knows their formats."""

import bisect
import dataclasses
import hashlib
import pathlib
import re
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from simplicity_jax._src.core.checks import is_float
from simplicity_jax._src.io.folder import checksum, plain
from simplicity_jax._src.io.identity import DIGEST, Identity, Record, differences, name_of
from simplicity_jax._src.objective.data import Batch

Arrays = dict[str, np.ndarray]
Header = dict[str, Any]
Group = dict[str, Any]  # of chains that ran together: "step", "count" and "finished"

CLASS_NAMES = {"Census": "ArrayFlags"}
_MODE_FROM = 4  # the first format version of checkpoints that hold a mode
_FIRST_INSPECTIONS = "distance", "descent", "noise_bias", "step_bias", "acceptance"  # version 1's


# Saved results


def result_fields(kind: Any, stored: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a result's class. What came after the file was written is NaN."""
    match kind.__name__:
        case "Diagnostics" if "earlier" not in stored:
            return _diagnostics(kind, stored)
        case "LLCResult" if "raw_llc" not in stored:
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
    earlier = {name: x for name, x in stored.items() if name not in names}
    return {name: stored.get(name, unknown) for name in names} | {"earlier": earlier}


def _llc_result(stored: dict[str, Any]) -> dict[str, Any]:
    """It was measured from w*."""
    settings = stored["settings"].copy({"baseline": "start"})
    relative = np.full(np.shape(stored["ok"]), bool(settings.get("relative")))
    added = {"raw_llc": stored["llc"], "relative": relative, "at_baseline": {}, "plan": {}}
    return stored | added | {"settings": settings}


# Which run a checkpoint belongs to


def is_older(header: Header) -> bool:
    return bool(header["format_version"] < _MODE_FROM)


def checkpoint_header(header: Header) -> Header:
    """With "began_with": the options that the older release chose, and today's might not."""
    if not is_older(header):
        return header
    if header["format_version"] == 1:
        header = _first_header(header)
    record, corrected = header["identity"], header["control_variates"]
    began_with = {
        "localization": 1.0,
        "num_steps": 4000,
        "batch_size": record["batch_size"],
        "control_variates": corrected,
        "order of arrays": header.get("first_order"),
    }
    name, record = header.get("name") or name_of(record), record | {"control_variates": corrected}
    return header | {"identity": record, "began_with": began_with, "name": name}


def _first_header(header: Header) -> Header:
    """Version 1's, as version 2 would have written it."""
    record = header["identity"]
    if header["batches_read"] and record["devices or chains_at_once"] > 1:
        warnings.warn(
            "This checkpoint's chains each saw only a part of the iterable of batches, which "
            "can bias the estimate. Name a new checkpoint_dir to run them on all of it.",
            RuntimeWarning,
            stacklevel=7,
        )
    masks, *order = record["mask"]
    record = record | {"mask": [masks, *sorted(order)], "probes": [[header["first_loss"]]]}
    moved = {"first_order": order, "control_variates": record["control_variates"]}
    return header | moved | {"identity": record}


def run_record(stored: Record, identity: Identity) -> Record:
    """A checkpoint's record, with today's entry wherever its older one fits `identity`.

    The older records knew memory-mapped data and iterables by one batch, and a function by its
    values alone.
    """
    if stored["key"].startswith(DIGEST):
        return stored
    record = identity.record
    fitting = [name for name in identity.arrays if _fits(stored, identity, name)]
    # These two were stored after rounding to the weights' type.
    for name in ("nbeta", "localization"):
        fitting += [name] if np.float32(stored[name]) == np.float32(record[name]) else []
    fitting.append("baseline")  # either can take over the chains
    if stored["batch_size"] == stored["n"]:  # control variates then do nothing
        fitting.append("control_variates")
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


class Today(NamedTuple):
    """What today's run says of itself. The first three name the leaves of a tree."""

    walker: list[str]
    observables: list[str]
    tuned: list[str]
    look_steps: list[int]
    inspection_steps: list[int]
    dimension: float
    drop: float  # by how much w*, which the old trace was measured from, lies above the baseline


def stiffness(arrays: Arrays | list[np.ndarray]) -> Arrays:
    """The stored low-rank mass, to which a chain's step is tuned, under today's names."""
    if isinstance(arrays, list) or not (old := _under("reference.stiffness.", arrays)):
        return {}
    found = {"['curvatures']": old["curvatures"], "['rest']": old["rest"]}
    found["['used']"] = np.asarray(old["curvatures"].any())
    for name, x in _under("directions", old).items():
        found[f"['directions']{name}"] = np.moveaxis(x, -1, 0)
    return {f"target['stiffness']{name}": x for name, x in found.items()}


def chains(
    header: Header, arrays: Arrays | list[np.ndarray], today: Today
) -> tuple[list[Group], Arrays]:
    """The groups of chains, with their walkers and their record under today's names."""
    groups, identity = header.get("groups", []), header["identity"]
    if isinstance(arrays, list):
        groups, arrays = _name_first_arrays(header, arrays, today)
    found: Arrays = {}
    first_chain = 0
    for i, group in enumerate(groups):
        own = {name: x[: group["count"]] for name, x in _under(f"chains{i}.", arrays).items()}
        record = _under("record.", own)
        found |= {f"round{i}{name}": x for name, x in _under("walkers", own).items()}
        found[f"round{i}.spent"] = record["evaluations"].astype(np.int32)
        logs = _trace(record, today.drop, identity["nbeta"]) | _inspections(record, group, today)
        logs |= {f"['observables']{name}": x for name, x in _under("observables", record).items()}
        logs |= _tuned(record) if group["finished"] else {}
        for name, x in logs.items():
            blank = _blank((identity["num_chains"], *x.shape[1:]), x)
            found.setdefault(f"record{name}", blank)[first_chain : first_chain + len(x)] = x
        first_chain += group["count"]
    return groups, found


def _trace(record: Arrays, drop: float, nbeta: float) -> Arrays:
    excess = record["trace"] + drop
    baseline = np.broadcast_to(record["baseline"][:, None] - drop / nbeta, excess.shape)
    return {"['trace']['excess']": excess, "['trace']['baseline']": baseline}


def _tuned(record: Arrays) -> Arrays:
    spent = {"['gradient_evaluations']": record["evaluations"].astype(np.int32)}
    return {f"['tuned']{name}": x[:, None] for name, x in (_under("tuned", record) | spent).items()}


def _inspections(record: Arrays, group: Group, today: Today) -> Arrays:
    """They were made at other steps. The latest fill the slots that today's run would have."""
    old = _under("inspections.", record)
    made = int((old["distance"] != 0).any(0).sum())
    unknown = np.full_like(old["distance"], np.nan)
    logs = {
        "looks": {
            "distance": old["distance"],
            "explored": old.get("virial", unknown) / today.dimension,
            "blur": old.get("blur", unknown),
            "cooling": np.zeros_like(unknown),
            "correction": np.zeros_like(unknown),
        },
        "anchor": {
            "descent": unknown if today.drop else old["descent"],  # it was of the slope at w*
            "rounding": old.get("rounding", unknown),
        },
        "step": {name: old[name] for name in ("noise_bias", "step_bias", "acceptance")},
    }
    found = {}
    for log, readings in logs.items():
        steps = today.look_steps if log == "looks" else today.inspection_steps
        due = bisect.bisect_right(steps, group["step"])
        count = min(made, due)
        for name, x in readings.items():
            slots = found[f"[{log!r}][{name!r}]"] = _blank((len(x), len(steps)), x)
            slots[:, due - count : due] = x[:, made - count : made]
    return found


def _name_first_arrays(
    header: Header, arrays: list[np.ndarray], today: Today
) -> tuple[list[Group], Arrays]:
    """Version 1 is one list: the records of the finished rounds, and then all of the last round."""
    record = ["trace", "baseline", *(f"inspections.{name}" for name in _FIRST_INSPECTIONS)]
    record += [*(f"observables{name}" for name in today.observables), "evaluations"]
    tuned = [f"tuned{name}" for name in today.tuned if name != "['gradient_evaluations']"]
    walker = [f"walkers{name}" for name in today.walker if name != ".spent"]
    last, identity = header["rounds"], header["identity"]
    names = [f"chains{i}.record.{name}" for i in range(last) for name in record + tuned]
    names += [f"chains{last}.{name}" for name in ("index", *walker)]
    names += [f"chains{last}.record.{name}" for name in record]
    named = dict(zip(names, arrays, strict=True))

    running, num_steps = _under(f"chains{last}.", named), identity["num_steps"]
    # The header counts segments, whose lengths it does not give. The trace is zero past the step.
    step = 1 + int(np.flatnonzero(running["record.trace"].any(0)).max(initial=-1))
    if running["record.inspections.distance"][:, -1].any():
        step = num_steps
    finished = {"step": num_steps, "count": len(running["index"]), "finished": True}
    count = int((running["index"] < identity["num_chains"]).sum())
    return [*[finished] * last, {"step": step, "count": count, "finished": False}], named


def _under(prefix: str, arrays: Arrays) -> Arrays:
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}


def _blank(shape: tuple[int, ...], like: np.ndarray) -> np.ndarray:
    return np.full(shape, np.nan if is_float(like) else 0, like.dtype)


# The names of stored work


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
