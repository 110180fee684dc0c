"""What older releases stored, in today's terms. No other module knows their formats."""

import dataclasses
import hashlib
import pathlib
import re
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from simplicity_jax._src.io.folder import checksum, plain
from simplicity_jax._src.io.identity import DIGEST, Identity, Record, differences
from simplicity_jax._src.objective.data import Batch


def result_fields(kind: Any, stored: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a result's class. Diagnostics that came after the file are NaN."""
    if kind.__name__ != "Diagnostics":
        return stored
    unknown = np.full_like(stored["rhat"], np.nan)
    return {field.name: unknown for field in dataclasses.fields(kind)} | stored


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
