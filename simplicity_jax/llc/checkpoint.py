"""Saving a run in progress with Orbax, and resuming it."""

import hashlib
import os
import pathlib
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from simplicity_jax.llc.chain import Chain, Problem, Record
from simplicity_jax.llc.data import Arrays, HostSource, Stream

FORMAT_VERSION = 1


class Checkpointer:
    """Keeps the newest state of one run in a folder. Orbax makes each save atomic."""

    def __init__(
        self,
        directory: str | os.PathLike[str],
        every: float,
        identity: Mapping[str, Any],
        first_loss: float,
        feed: HostSource | None,
    ) -> None:
        import orbax.checkpoint as ocp  # slow to import

        self._args = ocp.args
        self._directory = pathlib.Path(directory).resolve()
        self._every, self._identity, self._first_loss = every, dict(identity), first_loss
        self._stream = feed if isinstance(feed, Stream) else None
        self._saved_at = time.monotonic()
        options = ocp.CheckpointManagerOptions(
            max_to_keep=2,
            step_prefix="chains",
            enable_async_checkpointing=False,
            cleanup_tmp_directories=True,
        )
        try:
            self._manager = ocp.CheckpointManager(self._directory, options=options)
        except (ValueError, KeyError) as error:
            raise self._damaged() from error

    def resume(
        self, fresh: Chain, finish: Callable[[Chain], Record]
    ) -> tuple[list[Record], Chain, int]:
        """The finished rounds, the round in progress and how many segments it has run."""
        step = self._manager.latest_step()
        if step is None:
            return [], fresh, 0
        header = self._restore(step, header=self._args.JsonRestore())["header"]
        self._check(header)
        like = ([finish(fresh)] * header["rounds"], fresh)
        leaves, structure = jax.tree.flatten(like)
        key_kinds = [_is_key(leaf) and jax.random.key_impl(leaf) for leaf in leaves]
        shapes = [
            jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for x in _storable(leaves)
        ]
        for leaf in jax.tree.leaves((fresh.position, fresh.state)):
            leaf.delete()  # or both states would be in memory at once
        stored = self._restore(step, arrays=self._args.StandardRestore(shapes))["arrays"]
        restored = [
            jax.random.wrap_key_data(x, impl=impl) if impl else x
            for x, impl in zip(stored, key_kinds, strict=True)
        ]
        while self._stream is not None and self._stream.num_read < header["batches_read"]:
            self._stream.sample()
        records, chains = jax.tree.unflatten(structure, restored)
        return records, chains, header["segments"]

    def offer(
        self, records: list[Record], chains: Chain, segments: int, per_round: int, force: bool
    ) -> None:
        """Save if it is time to."""
        due = time.monotonic() - self._saved_at >= self._every
        if jax.process_count() > 1:
            from jax.experimental import multihost_utils

            due = bool(multihost_utils.broadcast_one_to_all(np.asarray(due)))
        if not (due or force):
            return
        header = {
            "format_version": FORMAT_VERSION,
            "identity": self._identity,
            "first_loss": self._first_loss,
            "rounds": len(records),
            "segments": segments,
            "batches_read": self._stream.num_read if self._stream else 0,
        }
        arrays = _storable(jax.tree.leaves((records, chains)))
        self._manager.save(
            len(records) * per_round + segments,
            args=self._args.Composite(
                header=self._args.JsonSave(header), arrays=self._args.StandardSave(arrays)
            ),
        )
        self._saved_at = time.monotonic()

    def _check(self, header: Mapping[str, Any]) -> None:
        if header.get("format_version") != FORMAT_VERSION:
            raise ValueError(
                f"The checkpoint in {self._directory} has format version "
                f"{header.get('format_version')}; this release reads {FORMAT_VERSION}. Upgrade."
            )
        saved = header["identity"]
        changed = [name for name, value in self._identity.items() if saved.get(name) != value]
        if not changed and not np.isclose(header["first_loss"], self._first_loss, 1e-4, 1e-7):
            changed = ["loss_fn or data"]
        if changed:
            raise ValueError(
                f"The checkpoint in {self._directory} is of another run: it differs in "
                f"{', '.join(changed)}. Use the same arguments, or a new checkpoint_dir."
            )

    def _restore(self, step: int, **items: Any) -> Any:
        try:
            return self._manager.restore(step, args=self._args.Composite(**items))
        except Exception as error:  # Orbax and TensorStore raise many types, even bare Exception
            raise self._damaged(f"chains_{step}") from error

    def _damaged(self, part: str = "") -> ValueError:
        return ValueError(
            f"The checkpoint {self._directory / part} is truncated or damaged. Delete that folder "
            "to resume from the checkpoint before it, or from the start."
        )


def identify(problem: Problem, round_size: int, examples: Any) -> dict[str, Any]:
    """What must be unchanged for a checkpoint to continue the same run."""
    target, model = problem.target, problem.target.loss.model
    return {
        "key": fingerprint(problem.key),
        "params": fingerprint(model.weights | model.fixed),
        "mask": [fingerprint(model.masks), *model.weights, *target.loss.packing.names],
        "data": fingerprint(
            problem.source.data if isinstance(problem.source, Arrays) else examples
        ),
        "nbeta": float(target.nbeta),
        "localization": float(target.localization),
        "the sampler's arguments": fingerprint(problem.sampler),
        "observables": sorted(problem.observables),
        "control_variates": target.reference.gradient is not None,
        "devices or chains_at_once": round_size,
    }


def fingerprint(tree: PyTree) -> str:
    """A digest of names, shapes and values that gathers no sharded array."""
    digest = hashlib.sha256()
    for path, leaf in jax.tree.leaves_with_path(tree):
        (array,) = _storable([jnp.asarray(leaf)])
        digest.update(f"{jax.tree_util.keystr(path)}{array.shape}{array.dtype}".encode())
        digest.update(np.asarray(_checksum(array)).tobytes())
    return digest.hexdigest()


@jax.jit
def _checksum(array: Array) -> Array:
    """Sums of integers wrap around exactly, whatever the order that devices add them in."""
    if jnp.issubdtype(array.dtype, jnp.floating):
        array = jax.lax.bitcast_convert_type(array.astype(jnp.float32), jnp.uint32)
    words = array.astype(jnp.uint32)
    for axis in range(words.ndim):
        position = jax.lax.broadcasted_iota(jnp.uint32, words.shape, axis)
        words = (words ^ (words >> 15) ^ position * np.uint32(0x9E3779B1)) * np.uint32(0x85EBCA6B)
    return (words ^ (words >> 13)).sum()


def _is_key(leaf: Array) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _storable(leaves: list[Array]) -> list[Array]:
    return [jax.random.key_data(leaf) if _is_key(leaf) else leaf for leaf in leaves]
