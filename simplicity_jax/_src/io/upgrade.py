"""What older releases stored, in today's terms. No other module knows their formats."""

import bisect
import dataclasses
import hashlib
import pathlib
import re
import warnings
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from simplicity_jax._src.core.checks import is_float
from simplicity_jax._src.io.folder import checksum, plain
from simplicity_jax._src.io.identity import DIGEST, Identity, Record, differences, name_of
from simplicity_jax._src.objective.data import Batch

MODE_FROM = 4  # the first format version of checkpoints that hold a mode
CLASS_NAMES = {"Census": "ArrayFlags"}
_INSPECTIONS = "distance", "descent", "noise_bias", "step_bias", "acceptance"  # of version 1
_LOGS = {
    "looks": {"distance": "distance", "explored": "virial", "blur": "blur", "cooling": None},
    "anchor": {"descent": "descent", "rounding": "rounding"},
    "step": {name: name for name in _INSPECTIONS[2:]},
}
Arrays = dict[str, np.ndarray]


def result_fields(kind: Any, stored: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a result's class. What came after the file was written is NaN."""
    names = {field.name for field in dataclasses.fields(kind)}
    if kind.__name__ == "Diagnostics" and "earlier" not in stored:
        earlier = {name: x for name, x in stored.items() if name not in names}
        unknown = dict.fromkeys(names, np.full_like(stored["rhat"], np.nan))
        return (
            unknown | {name: stored[name] for name in names & stored.keys()} | {"earlier": earlier}
        )
    if kind.__name__ == "LLCResult" and "raw_llc" not in stored:
        settings, added = (
            stored["settings"].copy({"baseline": "start"}),
            {"at_baseline": {}, "plan": {}},
        )
        relative = np.full(np.shape(stored["ok"]), bool(settings.get("relative")))
        return (
            stored | added | {"raw_llc": stored["llc"], "relative": relative, "settings": settings}
        )
    if kind.__name__ == "ArrayFlags":
        return {"forceless": np.zeros_like(stored["finite_gradient"])} | stored
    if kind.__name__ == "Calibration":
        steps = stored["trials"]["num_steps"]
        return stored | {"trials": {"is_check": steps != steps[0]} | stored["trials"]}
    return stored


def checkpoint_header(header: dict[str, Any]) -> dict[str, Any]:
    """With "began_with": the options that an older release would have chosen, and others would not."""
    if header["format_version"] >= MODE_FROM:
        return header
    record, order = header["identity"], header.get("first_order")
    if header["format_version"] == 1:
        if header["batches_read"] and record["devices or chains_at_once"] > 1:
            warnings.warn(
                "This checkpoint's chains each saw only a part of the iterable of batches, which "
                "can bias the estimate. Name a new checkpoint_dir to run them on all of it.",
                RuntimeWarning,
                stacklevel=6,
            )
        masks, *order = record["mask"]
        record = record | {"mask": [masks, *sorted(order)], "probes": [[header["first_loss"]]]}
    corrected = header.get("control_variates", record.get("control_variates"))
    options = {
        "batch_size": record["batch_size"],
        "control_variates": corrected,
        "order of arrays": order,
    }
    options["localization"] = 1.0  # was the default
    name, record = header.get("name") or name_of(record), record | {"control_variates": corrected}
    return header | {"identity": record, "began_with": options, "name": name}


def stiffness(arrays: Any) -> Arrays:
    """The stored low-rank mass, to which a chain's step is tuned, under today's names."""
    old, new = "reference.stiffness.", "target['stiffness']"
    if isinstance(arrays, list) or f"{old}rest" not in arrays:
        return {}
    found = {f"{new}[{name!r}]": arrays[old + name] for name in ("curvatures", "rest")}
    for name, x in arrays.items():
        if name.startswith(f"{old}directions"):
            found[name.replace(f"{old}directions", f"{new}['directions']")] = np.moveaxis(x, -1, 0)
    return found | {f"{new}['used']": arrays[f"{old}curvatures"].any()}


def chains(
    header: dict[str, Any],
    arrays: Any,
    walker: list[str],
    observables: list[str],
    tuned: list[str],
    schedule: Any,
    dimension: Any,
    drop: float,
) -> tuple[list[dict[str, Any]], Arrays]:
    """The groups of chains and their arrays. The lists name the leaves that today's run has.

    The trace was measured from w*, which lies `drop` above the mode.
    """
    groups, record = header.get("groups"), header["identity"]
    if isinstance(arrays, list):
        groups, arrays = _name_version_1(header, arrays, walker, observables, tuned)
    found: Arrays = {}

    def write(
        name: str, rows: slice, values: np.ndarray, slots: int | None = None, end: int = 0
    ) -> None:
        """Into the slots before `end`, if the two releases count their slots differently."""
        shape = record["num_chains"], slots or values.shape[1], *values.shape[2:]
        blank = np.full(shape, np.nan if is_float(values) else 0, values.dtype)
        count = min(end, values.shape[1]) if slots else values.shape[1]
        end = end if slots else count
        found.setdefault(f"record{name}", blank)[rows, end - count : end] = values[
            :, values.shape[1] - count :
        ]

    first = 0
    for i, group in enumerate(groups):
        count, step = group["count"], group["step"]
        own = {
            name.split(".", 1)[1]: x[:count]
            for name, x in arrays.items()
            if name.startswith(f"chains{i}.")
        }
        rows, trace, first = slice(first, first + count), own["record.trace"], first + count
        found |= {
            f"round{i}{name}": own[f"walkers{name}"] for name in walker if f"walkers{name}" in own
        }
        found[f"round{i}.spent"] = own["record.evaluations"].astype(np.int32)
        write("['trace']['excess']", rows, trace + trace.dtype.type(drop))
        baseline = own["record.baseline"][:, None] - trace.dtype.type(drop / record["nbeta"])
        write("['trace']['baseline']", rows, np.broadcast_to(baseline, trace.shape))
        for name in (name for name in observables if f"record.observables{name}" in own):
            write(f"['observables']{name}", rows, own[f"record.observables{name}"])
        if group["finished"]:
            write("['tuned']['gradient_evaluations']", rows, found[f"round{i}.spent"][:, None])
            for name in (name for name in tuned if f"record.tuned{name}" in own):
                write(f"['tuned']{name}", rows, own[f"record.tuned{name}"][:, None])
        made = int((own["record.inspections.distance"] != 0).any(0).sum())
        for log, names in _LOGS.items():
            steps = schedule.look_steps if log == "looks" else schedule.inspection_steps
            for new, old in names.items():
                unknown = np.full((count, made), 0 if old is None else np.nan, trace.dtype)
                values = own.get(f"record.inspections.{old}", unknown)[:, :made]
                values = values / trace.dtype.type(dimension) if old == "virial" else values
                is_stale = new == "descent" and drop != 0  # it was of the slope at w*
                write(
                    f"[{log!r}][{new!r}]",
                    rows,
                    unknown if is_stale else values,
                    len(steps),
                    bisect.bisect_right(steps, step),
                )
    return groups, found


def _name_version_1(
    header: dict[str, Any],
    arrays: list[np.ndarray],
    walker: list[str],
    observables: list[str],
    tuned: list[str],
) -> tuple[list[dict[str, Any]], Arrays]:
    """It is one list: the records of the finished rounds, and then all of the last round."""
    record = ["record.trace", "record.baseline", *(f"record.inspections.{x}" for x in _INSPECTIONS)]
    record += [*(f"record.observables{name}" for name in observables), "record.evaluations"]
    finished = record + [
        f"record.tuned{name}" for name in tuned if "gradient_evaluations" not in name
    ]
    running = ["index", *(f"walkers{name}" for name in walker if name != ".spent"), *record]
    last, identity = header["rounds"], header["identity"]
    names = [
        f"chains{i}.{name}" for i in range(last + 1) for name in (finished if i < last else running)
    ]
    named = dict(zip(names, arrays, strict=True))
    index, trace, distance = (named[f"chains{last}.{x}"] for x in ("index", record[0], record[2]))
    # The header counts segments, whose lengths it does not give. The trace is zero past the step.
    step = (
        identity["num_steps"]
        if distance[:, -1].any()
        else 1 + np.flatnonzero(trace.any(0)).max(initial=-1)
    )
    groups = [{"step": identity["num_steps"], "count": len(index), "finished": True}] * last
    count = int((index < identity["num_chains"]).sum())
    return [*groups, {"step": int(step), "count": count, "finished": False}], named


def run_record(stored: Record, identity: Identity) -> Record:
    """A checkpoint's record, with today's fingerprint wherever its older one fits `identity`.

    The older records knew memory-mapped data and iterables by one batch, and a function by its
    values alone.
    """
    if stored["key"].startswith(DIGEST):
        return stored

    def fits(name: str, tree: PyTree) -> bool:
        if name == "mask":
            return bool(stored[name] == [short_fingerprint(tree[0]), *tree[1]])
        if name == "data" and identity.probed_on is not None:
            tree = identity.probed_on
        return name not in stored or stored[name] == short_fingerprint(tree)

    record = identity.record
    found = stored | {name: record[name] for name, x in identity.arrays.items() if fits(name, x)}
    # Either baseline can take over the chains. Without batches, control variates do nothing.
    found["baseline"] = record["baseline"]
    found |= {"control_variates": None} if stored["batch_size"] == stored["n"] else {}
    if differences(found, record) == ["data"] and (probes := _as_iterable(stored, identity)):
        found["data"] = record["data"]
        return found if differences(found, record | {"probes": probes}) else record
    return found


def _as_iterable(stored: Record, identity: Identity) -> Any:
    """The probes on the first rows, if those were the first batch of the stored run's iterable."""
    data, rows = identity.arrays["data"], np.arange(stored["batch_size"], dtype=np.int32)
    if callable(data) or identity.probe is None:
        return None
    first = jax.tree.map(lambda x: np.asarray(x[rows]), data)
    is_same = short_fingerprint(first) == stored["data"]
    return is_same and identity.probe(Batch(rows, examples=first))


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
