"""Reading older checkpoints. Version 1 is one list of the finished records and the last round."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from simplicity_jax._src.llc.chains.inspection import Inspection
from simplicity_jax._src.llc.chains.loop import Chains


def upgrade_header(header: dict[str, Any]) -> dict[str, Any]:
    identity = header["identity"]
    masks, *order = identity["mask"]
    if header["batches_read"] and identity["devices or chains_at_once"] > 1:
        warnings.warn(
            "This checkpoint's chains each saw only a part of the iterable of batches, which can "
            "bias the estimate. Name a new checkpoint_dir to run them on all of it.",
            RuntimeWarning,
            stacklevel=5,
        )
    identity = identity | {"mask": [masks, *sorted(order)], "probes": [[header["first_loss"]]]}
    found = {"first_order": order, "control_variates": identity["control_variates"]}
    return header | found | {"identity": identity}


def read_chains(
    header: dict[str, Any], arrays: list[np.ndarray], running: Chains, finished: Chains
) -> list[tuple[Chains, Chains, int, int]]:
    """For each round: its outline, its arrays, its step and how many of its chains are real."""
    identity, outline = header["identity"], ([finished.record] * header["rounds"], running)
    added: Any = dict.fromkeys(Inspection._fields[Inspection._fields.index("acceptance") + 1 :])
    old = _map_inspections(lambda node: node._replace(**added), outline)
    stored = jax.tree.unflatten(jax.tree.structure(old), arrays)
    records, last = with_all_inspections(stored)
    size, num_steps = len(last.index), identity["num_steps"]
    groups = [
        (
            finished,
            finished.replace(index=i * size + np.arange(size), record=record),
            num_steps,
            size,
        )
        for i, record in enumerate(records)
    ]
    # The header counts segments, whose lengths it does not give. The trace is zero past the step.
    step = 1 + np.flatnonzero(last.record.trace.any(0)).max(initial=-1)
    step = num_steps if last.record.inspections.distance[:, -1].any() else int(step)
    return [*groups, (running, last, step, int((last.index < identity["num_chains"]).sum()))]


def with_all_inspections(tree: PyTree) -> PyTree:
    """NaN for what an older version did not measure."""

    def fill(node: Inspection) -> Inspection:
        return Inspection(*(np.full_like(node[0], np.nan) if x is None else x for x in node))

    return _map_inspections(fill, tree)


def _map_inspections(fn: Callable[[Inspection], Inspection], tree: PyTree) -> PyTree:
    def is_inspection(node: Any) -> bool:
        return isinstance(node, Inspection)

    return jax.tree.map(lambda x: fn(x) if is_inspection(x) else x, tree, is_leaf=is_inspection)
