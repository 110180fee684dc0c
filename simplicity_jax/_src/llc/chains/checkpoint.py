"""Saving a run in progress, and resuming it on any layout."""

import dataclasses
import os
import time
from typing import Any

import chex
import jax
import numpy as np
from jaxtyping import PyTree

from simplicity_jax._src.core.keys import is_key
from simplicity_jax._src.io import upgrade
from simplicity_jax._src.io.folder import Folder
from simplicity_jax._src.io.identity import Identity, differences, name_of
from simplicity_jax._src.llc.chains import migration
from simplicity_jax._src.llc.chains.loop import Chains, Run
from simplicity_jax._src.llc.target import Reference
from simplicity_jax._src.objective.model import Weights
from simplicity_jax._src.samplers.stiffness import Stiffness


class Checkpointer:
    """Opens the newest checkpoint, has it `claim`ed by a run, and from then on saves that run."""

    def __init__(self, directory: str | os.PathLike[str], every: float) -> None:
        self._folder, self._every, self._saved_at = Folder(directory), every, time.monotonic()
        self._arrays: Any
        self._header, self._arrays = self._folder.newest() or ({}, None)
        if self._header.get("format_version") == 1:
            self._header = migration.upgrade_header(self._header)
        # Set for a run that began in format version 1, whose weights must be laid out as then.
        self.first_order: list[str] | None = self._header.get("first_order")

    def claim(self, identity: Identity, control_variates: bool | None) -> None:
        self._identity = identity.record
        # A run keeps the name that it began with, by which its sink knows it.
        began_as = self._header.get("identity", identity.record)
        self.name: str = self._header.get("name") or name_of(began_as)
        if not self._header:
            return self._folder.try_writing()
        changed = differences(upgrade.run_record(began_as, identity), identity.record)
        if control_variates not in (None, self._header["control_variates"]):
            changed.append("control_variates")
        if changed:
            raise ValueError(
                f"The checkpoint in {self._folder.path} is of another run: it differs in "
                f"{', '.join(changed)}. Use the same arguments, or a new checkpoint_dir."
            )

    @property
    def reached(self) -> list[int]:
        """The step of each stored chain."""
        return [g["step"] for g in self._header.get("groups", ()) for _ in range(g["count"])]

    def start_again(self) -> None:
        self._arrays = None

    def reference(self, origin: Weights) -> Reference | None:
        if not isinstance(self._arrays, dict):
            return None
        leaf: Any = 0
        shapes = {field.name: leaf for field in dataclasses.fields(Reference)}
        shapes |= {"gradient": origin, "stiffness": Stiffness(origin, leaf, leaf, leaf)}
        found = jax.tree.map(self._arrays.get, _names(Reference(**shapes), "reference"))
        absent = [name for name, value in vars(found).items() if not jax.tree.leaves(value)]
        return found.replace(**dict.fromkeys(absent))

    def resume(self, run: Run) -> list[Chains]:
        """The stored chains in order, on the host, with no filling."""
        self._reference, arrays, self._arrays = run.problem.target.reference, self._arrays, None
        if arrays is None:
            return []
        running, finished = run.outline()
        if isinstance(arrays, list):
            groups = migration.read_chains(self._header, arrays, running, finished)
        else:
            groups = []
            for i, group in enumerate(self._header["groups"]):
                like = finished if group["finished"] else running
                stored = jax.tree.map(arrays.get, _names(like, f"chains{i}"))
                stored = migration.with_all_inspections(stored)
                groups.append((like, stored, group["step"], group["count"]))
        chains = [self._rebuild(*group) for group in groups]
        if sum(c.count for c in chains if c.walkers is None) < self._identity["num_chains"]:
            self._folder.try_writing()
        return chains

    def is_due(self) -> bool:
        due = time.monotonic() - self._saved_at >= self._every
        if jax.process_count() == 1:
            return due
        from jax.experimental import multihost_utils

        return bool(multihost_utils.broadcast_one_to_all(np.asarray(due)))

    def save(self, groups: list[Chains]) -> None:
        reference, identity = self._reference, self._identity
        header = {
            "identity": identity,
            "name": self.name,
            "first_order": self.first_order,
            "control_variates": reference.gradient is not None,
            "groups": [
                {"step": c.step, "count": c.count, "finished": c.walkers is None} for c in groups
            ],
        }
        if sum(c.count for c in groups if c.walkers is None) == identity["num_chains"]:
            reference = reference.replace(table=None, gradient=None, stiffness=None)
        trees = {"reference": reference} | {f"chains{i}": c for i, c in enumerate(groups)}
        names = [_names(tree, prefix) for prefix, tree in trees.items()]
        arrays = dict(zip(*map(jax.tree.leaves, (names, list(trees.values()))), strict=True))
        self._folder.save(header, arrays, lambda old: old["identity"]["key"] == identity["key"])
        self._saved_at = time.monotonic()

    def _rebuild(self, like: Chains, stored: Chains, step: int, count: int) -> Chains:
        def rebuild(shape: Any, x: Any) -> Any:
            if x is None:  # an empty array is not stored
                return np.zeros((count, *shape.shape[1:]) if not shape.size else 0, shape.dtype)
            return (
                jax.random.wrap_key_data(x[:count], dtype=shape.dtype)
                if is_key(shape)
                else x[:count]
            )

        chains = jax.tree.map(rebuild, like, stored)
        try:
            rows = jax.tree.map(lambda x: np.broadcast_to(0, (count, *x.shape[1:])), like)
            chex.assert_trees_all_equal_shapes(chains, rows)
        except AssertionError as error:
            raise ValueError(
                f"The checkpoint in {self._folder.path} is of another run: its sampler's state "
                "or its observables have other shapes. Use a new checkpoint_dir."
            ) from error
        return chains.replace(step=step, count=count)


def _names(tree: PyTree, prefix: str) -> PyTree:
    return jax.tree.map_with_path(lambda path, _: prefix + jax.tree_util.keystr(path), tree)
