"""What a measurement depends on, and so must be unchanged for stored work to count."""

import dataclasses
import functools
import hashlib
import json
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import multihost_utils
from jaxtyping import Array, Float, PyTree

from simplicity_jax._src.core.backend import bulk_key
from simplicity_jax._src.core.files import VERSION
from simplicity_jax._src.core.keys import KeyWords, as_key, is_key
from simplicity_jax._src.core.programs import jit_for_recent
from simplicity_jax._src.io.programs import digest_program
from simplicity_jax._src.objective.data import Batch
from simplicity_jax._src.objective.objective import Objective

Record = dict[str, Any]  # an identity as JSON
Observables = Mapping[str, Callable[[Any], Any]]
DIGEST = "sha256:"  # how a fingerprint begins
_OF_FUNCTIONS = {"probes", "programs"}  # the entries that may differ between machines
_BYTES_AT_ONCE = 2**24
_REACHES = (0.0, 0.01, 0.1, 1.0)  # of the probes, per weight
# By how much each rise from w* may differ between devices. Far out, a deep network is chaotic.
_TOLERANCES = np.array([0, 1e-3, 3e-3, 5e-2])[:, None]


@dataclasses.dataclass(frozen=True)
class Identity:
    """The names in `arrays` and `settings` are those that a refusal gives."""

    arrays: Mapping[str, PyTree]  # compared bit for bit
    settings: Mapping[str, Any]  # JSON values
    probes: Sequence[Sequence[float]] = ()  # (reach, function), compared up to rounding
    programs: Sequence[str] = ()  # a digest for each function
    # For older records, which knew some data by one batch.
    probed_on: PyTree = None  # the examples, where the host reads them
    probe: Callable[[Batch], Any] | None = None  # gives `probes` for another batch

    @functools.cached_property
    def record(self) -> Record:
        digests = {name: fingerprint(tree) for name, tree in self.arrays.items()}
        functions: Record = {"probes": self.probes}
        if self.programs:
            functions["programs"] = {_tracers(): self.programs}
        return json.loads(json.dumps({**self.settings, **digests, **functions}))


def identify(
    key: KeyWords,
    objective: Objective,
    batch: Batch,
    mapped: PyTree[np.ndarray] | None,
    sampler: PyTree,
    observables: Observables,
    settings: Mapping[str, Any],
) -> Identity:
    """Of a run of chains. `mapped` is the data, where the host holds them and not `objective`."""
    objective = objective.replace(mean_weight=None)  # which follows from the loss and the data
    model, source = objective.model, objective.data.source
    arrays = {
        "key": key,
        "params": model.weights | model.fixed,
        "mask": (model.masks, sorted([*model.weights, *objective.packing.names])),
        "data": source if mapped is None else mapped,
        "the arrays of loss_fn": objective.fn,
        "the arrays of observables": dict(observables),
        "the sampler's arguments": sampler,
    }

    def probe(batch: Batch) -> Any:
        """Values around w* stay the same when a library is upgraded, and a program may not."""
        values = [_probe(key, objective, batch, dict(observables), reach) for reach in _REACHES]
        return np.array(jax.device_get(values), float).tolist()

    named = {**settings, "observables": sorted(observables)}
    traced = objective.trace(batch, [observables[name] for name in sorted(observables)])
    programs = [digest_program(program, _fingerprint_constant) for program in traced]
    if jax.process_count() > 1:  # the hosts must all accept a checkpoint, or all refuse it
        letters = np.array([list(digest.encode()) for digest in programs], np.int32)
        programs = [
            bytes(x).decode() for x in multihost_utils.broadcast_one_to_all(letters).tolist()
        ]
    return Identity(arrays, named, probe(batch), programs, batch.examples, probe)


def differences(stored: Record, record: Record) -> list[str]:
    """The names of what has changed."""
    names = [
        name for name in record if name not in _OF_FUNCTIONS and stored.get(name) != record[name]
    ]
    if names or not record["probes"]:
        return names
    old, new = np.array(stored["probes"]), np.array(record["probes"])
    new = new[: len(old), : old.shape[1]]
    coarse = record["compute_dtype"] or record["matmul_precision"] != "highest"
    rounding, share = 1e-2 if coarse else 1e-5, _TOLERANCES[: len(old)] * (10 if coarse else 1)
    with np.errstate(invalid="ignore"):
        # Rises from w* are compared, since a large constant would hide them.
        rise = np.nan_to_num(np.abs(old - old[0]))
        floor = rounding * np.nan_to_num(rise[min(1, len(old) - 1)]) + 1e-7 * (len(old) == 1)
        close = np.isclose(new, old, rounding, share * rise + floor, equal_nan=True).all(0)
    # One batch may hold none of the examples whose loss has changed.
    for tracers, programs in record.get("programs", {}).items():
        close &= np.equal(stored.get("programs", {}).get(tracers, programs), programs)[: len(close)]
    functions = ["loss_fn or data", *(f"observables[{k!r}]" for k in record["observables"])]
    return [name for name, same in zip(functions, close, strict=False) if not same]


def name_of(record: Record) -> str:
    """The same for the same measurement on any device."""
    exact = {name: value for name, value in record.items() if name not in _OF_FUNCTIONS}
    return hashlib.sha256(json.dumps(exact, sort_keys=True).encode()).hexdigest()


def fingerprint(tree: PyTree) -> str:
    """A digest of every path, shape, dtype and bit, wherever the arrays lie."""
    digest = hashlib.sha256()
    for path, leaf in jax.tree.leaves_with_path(tree):
        digest.update(jax.tree_util.keystr(path).encode())
        if is_array(leaf):
            array = jax.random.key_data(leaf) if is_key(leaf) else leaf
            digest.update(f"{array.shape}{array.dtype.name}".encode())
            for part in _parts(array):
                native = np.ascontiguousarray(on_host(part), part.dtype.newbyteorder("="))
                digest.update(native.reshape(-1).view(np.uint8).data)
        elif isinstance(leaf, numbers.Number | str | bytes):
            digest.update(repr(leaf).encode())
    return DIGEST + digest.hexdigest()


def _fingerprint_constant(value: Any) -> str:
    return fingerprint(value if isinstance(value, jax.Array) else np.asarray(value))


def _tracers() -> str:
    """What a function's traced program depends on, beside the function."""
    versions = jax.__version__, flax.__version__, optax.__version__, VERSION, jax.default_backend()
    return "jax {}, flax {}, optax {}, simplicity_jax {}, {}".format(*versions)


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def on_host(array: Any) -> np.ndarray:
    """Every process must take part, if the array is spread over several."""
    if getattr(array, "is_fully_addressable", True):
        return np.asarray(array)
    return multihost_utils.process_allgather(array, tiled=True)


def _parts(array: Any) -> Iterator[Any]:
    """In order, and small enough that memory need not hold the array."""
    if array.nbytes <= _BYTES_AT_ONCE:
        yield array
    elif rows := _BYTES_AT_ONCE * len(array) // array.nbytes:
        yield from (array[start : start + rows] for start in range(0, len(array), rows))
    else:
        for row in range(len(array)):
            yield from _parts(array[row])


@jit_for_recent
def _probe(
    key: KeyWords, objective: Objective, batch: Batch, observables: Observables, reach: float
) -> Float[Array, " function"]:
    # Checkpoints hold these values, so the noise must stay as it is, whatever samplers draw.
    origin = objective.origin
    keys = jax.random.split(as_key(key), len(origin)) if len(origin) > 1 else [as_key(key)]
    noise = {
        name: jax.random.normal(bulk_key(own), origin[name].shape, origin[name].dtype)
        for own, name in zip(keys, sorted(origin), strict=True)
    }
    position = optax.tree.add_scale(origin, reach, objective.model.masked(noise))
    seen = [objective.observe(observables[name], position) for name in sorted(observables)]
    sizes = [sum(jnp.abs(1.0 * x).sum() for x in jax.tree.leaves(tree)) for tree in seen]
    return jnp.stack([objective.losses(position, batch).mean(), *sizes])
