"""What must be unchanged for a checkpoint to continue the same run."""

import hashlib
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from simplicity_jax._src.core.checkpoints import fingerprint
from simplicity_jax._src.core.checks import Scalar
from simplicity_jax._src.core.keys import KeyWords, as_key
from simplicity_jax._src.objective.data import Batch
from simplicity_jax._src.objective.objective import Objective
from simplicity_jax._src.samplers.base import Sampler
from simplicity_jax._src.samplers.noise import draw_noise

_REACHES = (0.0, 0.01, 0.1, 1.0)  # of the probes, per weight
# By how much each rise from w* may differ between devices. Far out, a deep network is chaotic.
_TOLERANCES = np.array([0, 1e-3, 3e-3, 5e-2])[:, None]


def identify(
    key: KeyWords,
    objective: Objective,
    batch: Batch,
    sampler: Sampler,
    observables: dict[str, Any],
    nbeta: Scalar,
    localization: Scalar,
) -> dict[str, Any]:
    model, data = objective.model, objective.data
    exact = {
        "key": fingerprint(key),
        "params": fingerprint(model.weights | model.fixed),
        "mask": [fingerprint(model.masks), *sorted([*model.weights, *objective.packing.names])],
        "nbeta": float(nbeta),
        "localization": float(localization),
        "the sampler's arguments": fingerprint(sampler),
        "observables": sorted(observables),
    }
    if not callable(data.source):  # its examples are rounded otherwise on another device
        exact["data"] = fingerprint(batch.examples if data.source is None else data.source)
    # Functions cannot be compared, but their values around w* can.
    offsets = [_probe(key, objective, batch, observables, reach) for reach in _REACHES]
    return exact | {"probes": np.array(jax.device_get(offsets), float).tolist()}


def differences(stored: dict[str, Any], identity: dict[str, Any]) -> list[str]:
    names = [name for name in identity if name != "probes" and stored.get(name) != identity[name]]
    if names:
        return names
    old, new = np.array(stored["probes"]), np.array(identity["probes"])
    new = new[: len(old), : old.shape[1]]
    coarse = identity["compute_dtype"] or identity["matmul_precision"] != "highest"
    rounding, share = 1e-2 if coarse else 1e-5, _TOLERANCES[: len(old)] * (10 if coarse else 1)
    with np.errstate(invalid="ignore"):
        # Rises from w* are compared, since a large constant would hide them.
        rise = np.nan_to_num(np.abs(old - old[0]))
        floor = rounding * np.nan_to_num(rise[min(1, len(old) - 1)]) + 1e-7 * (len(old) == 1)
        close = np.isclose(new, old, rounding, share * rise + floor, equal_nan=True).all(0)
    functions = ["loss_fn or data", *(f"observables[{k!r}]" for k in identity["observables"])]
    return [name for name, same in zip(functions, close, strict=False) if not same]


@jax.jit
def _probe(
    key: KeyWords, objective: Objective, batch: Batch, observables: dict[str, Any], reach: float
) -> Float[Array, " function"]:
    noise = objective.model.masked(draw_noise(as_key(key), objective.origin, "gaussian"))
    position = optax.tree.add_scale(objective.origin, reach, noise)
    seen = [objective.observe(observables[name], position) for name in sorted(observables)]
    sizes = [sum(jnp.abs(1.0 * x).sum() for x in jax.tree.leaves(tree)) for tree in seen]
    return jnp.stack([objective.losses(position, batch).mean(), *sizes])


def name_of(identity: dict[str, Any]) -> str:
    """The same for the same run on any device."""
    exact = {name: value for name, value in identity.items() if name != "probes"}
    return hashlib.sha256(json.dumps(exact, sort_keys=True).encode()).hexdigest()
