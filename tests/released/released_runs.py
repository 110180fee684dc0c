"""The runs behind `files/`, written against commit ab37dd6. Do not change them."""

import inspect
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

import simplicity_jax as sj


def _dyadic(count, seed):
    """Numbers in [-2, 2) that are the same bits on every machine and with every NumPy."""
    values = []
    for _ in range(count):
        seed = (seed * 1103515245 + 12345) % 2**31
        values.append((seed >> 16) % 64 / 16 - 2)
    return np.array(values, np.float32)


X = _dyadic(64 * 3, 1).reshape(64, 3)
PARAMS = {"kernel": _dyadic(6, 2).reshape(3, 2), "bias": _dyadic(2, 3)}
DATA = (X, X @ PARAMS["kernel"] + PARAMS["bias"])
NBETA, LOCALIZATION = 100.0, 2.0


def key():
    return jax.random.key(0)


def predict(params, x):
    return x @ params["kernel"] + params["bias"]


def loss_fn(params, batch):
    return jnp.sum((predict(params, batch[0]) - batch[1]) ** 2, axis=1) / 2


def bend(params, x):
    return jnp.tanh(predict(params, x))


def bias(params):
    return {"pair": (params["bias"], [params["bias"][0]])}


def hessian():
    """Of the loss, for one of the two outputs."""
    design = np.column_stack([X, np.ones(len(X))]).astype(float)
    return design.T @ design / len(X)


def exact_llc():
    stiffness = NBETA * np.linalg.eigvalsh(hessian())
    return np.sum(stiffness / (stiffness + LOCALIZATION))


class Heavy(sj.samplers.Sampler):
    """A user's sampler that reads every member of `Local` and defines every method."""

    step_size: float

    adapts: ClassVar[bool] = True
    full_batch: ClassVar[bool] = False
    prefers_control_variates: ClassVar[bool] = True

    def init(self, key, position, local):
        assert isinstance(local.burn_in, int) and isinstance(local.num_steps, int)
        assert isinstance(local.resolution, float) and local.burn_in < local.num_steps
        assert all(sum(sizes) == position[name].size for name, sizes in local.parts.items())
        names = ("probes", "last_step", "noise", "identity_error", "dimension")
        return optax.tree.zeros_like(position), dict.fromkeys(names, jnp.zeros(()))

    def step(self, key, position, state, local):
        momentum, notes = state
        h, noise = self.step_size**0.5, optax.tree.random_like(key, position)
        kicked = optax.tree.add_scale(momentum, -h, local.gradient)
        momentum = optax.tree.add_scale(optax.tree.scale(0.6, kicked), 0.8, noise)
        position = optax.tree.add_scale(position, h / 2, optax.tree.add(kicked, momentum))
        return position, (momentum, notes | {"last_step": 1.0 * local.step})

    def adapt(self, key, position, state, local):
        momentum, notes = state
        offset = local.offset(position, local.origin)
        prior = local.localization / 2 * local.inner(offset, offset)
        force = optax.tree.add_scale(
            optax.tree.scale(local.nbeta, local.loss_gradient), local.localization, offset
        )
        errors = [
            local.potential(position) - local.excess - prior,
            optax.tree.norm(optax.tree.sub(force, local.gradient_at(position))),
            optax.tree.norm(optax.tree.sub(jax.grad(local.potential)(position), local.gradient)),
        ]
        other = optax.tree.sub(local.gradient_at(position, batch=1), local.gradient)
        return momentum, notes | {
            "probes": notes["probes"] + 1,
            "noise": notes["noise"] + local.inner(other, other),
            "identity_error": jnp.maximum(
                notes["identity_error"], jnp.abs(jnp.array(errors)).max()
            ),
            "dimension": 1.0 * jnp.asarray(local.dimension),
        }

    def scales(self, state):
        return sj.samplers.StepScales(2 * self.step_size, self.step_size, euler=False, cooling=0.0)

    def report(self, state):
        return state[1]


def estimate(**options):
    settings = {"nbeta": NBETA, "localization": LOCALIZATION, "num_chains": 2, "num_steps": 600}
    settings |= {"data": DATA, "progress": False}
    if "driver" not in inspect.signature(sj.estimate_llc).parameters:  # it never changed a chain
        options.pop("driver", None)
    return sj.estimate_llc(key(), loss_fn, PARAMS, **settings | options)


def batches():
    return [(X[i : i + 16], DATA[1][i : i + 16]) for i in range(0, 64, 16)]


# Name to the options of `estimate`, and the round and step at which the run was stopped.
CHECKPOINTS = {
    "finished": ({"observables": {"bias": bias}, "thin": 100}, None),
    "half_default": ({"observables": {"bias": bias}, "thin": 100}, (0, 425)),
    "half_burn_in": ({"observables": {"bias": bias}, "thin": 100}, (0, 100)),
    "half_second_round": (
        {"sampler": sj.samplers.underdamped(4e-3), "chains_at_once": 1, "driver": "host"},
        (1, 325),
    ),
    "half_own_sampler": ({"sampler": Heavy(4e-3)}, (0, 350)),
    "half_iterable": ({"sampler": sj.samplers.sgld(1e-3), "data": batches(), "n": 64}, (0, 350)),
}
DLN = ["dln", "--widths", "4", "3", "5", "--steps", "1000", "--batch-size", "50", "--seed", "1"]
