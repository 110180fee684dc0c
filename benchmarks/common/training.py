"""The one training loop, and the parts that its steps are made of."""

import dataclasses
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree
from tqdm.auto import tqdm

from benchmarks.common.data import concatenate, num_examples, take
from benchmarks.common.files import StudyError
from benchmarks.common.store import load_arrays, save_arrays

Scalar = Float[Array, ""]
LossFn = Callable[[PyTree, PRNGKeyArray, PyTree], Scalar]


class State(NamedTuple):
    params: PyTree
    optimizer: optax.OptState
    environment: PyTree = None  # for reinforcement learning


@dataclasses.dataclass(frozen=True)
class Training:
    """`advance(state, step)` depends on nothing else, so a resumed run equals an unbroken one."""

    state: State
    advance: Callable[[State, int], tuple[State, Scalar]]
    num_steps: int


def train(
    training: Training, checkpoint: Path | None, save_every: float = 120
) -> tuple[State, float]:
    """The final state and the last loss. It saves every `save_every` seconds, and resumes."""
    state, start, loss = training.state, 0, np.nan
    if checkpoint is not None and checkpoint.exists():
        state, start, loss = load_arrays(checkpoint, (state, start, loss))
    saved_at = time.monotonic()
    steps = range(start, training.num_steps)
    for step in tqdm(steps, initial=start, total=steps.stop, leave=False, disable=None):
        state, step_loss = training.advance(state, step)
        loss = float(step_loss)
        if checkpoint is not None and time.monotonic() - saved_at >= save_every:
            save_arrays(checkpoint, (state, step + 1, loss))
            saved_at = time.monotonic()
    return state, loss


def on_batches(
    step_fn: Callable[..., tuple[State, Scalar]],
    data: PyTree,
    batch_size: int,
    seed: int,
    groups: Int[np.ndarray, " example"] | None = None,
) -> Callable[[State, int], tuple[State, Scalar]]:
    """Feed `step_fn(state, key, step, batch)` with batches from reshuffled epochs.

    With `groups`, a batch holds examples of one group, or of neighbouring ones where they meet.
    """
    count = num_examples(data)
    if batch_size > count:
        raise StudyError(
            f"batch_size={batch_size} exceeds the {count} training examples. Lower it."
        )
    key = jax.random.key(seed)

    @functools.lru_cache(maxsize=1)
    def batches(epoch: int) -> Int[np.ndarray, "batch row"]:
        shuffler = np.random.default_rng((seed, epoch))
        order = shuffler.permutation(count)[: count - count % batch_size]
        if groups is None:
            return order.reshape(-1, batch_size)
        order = order[np.argsort(groups[order], kind="stable")]
        return shuffler.permutation(order.reshape(-1, batch_size))

    def advance(state: State, step: int) -> tuple[State, Scalar]:
        epoch, position = divmod(step, count // batch_size)
        return step_fn(state, key, step, take(data, batches(epoch)[position]))

    return advance


def adamw(rate: ArrayLike, num_steps: int, weight_decay: ArrayLike) -> optax.GradientTransformation:
    """Clipped AdamW with a linear warm-up over a tenth of the run, then cosine decay."""
    return optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.adamw(_schedule(rate, num_steps), weight_decay=weight_decay, mask=_matrices),
    )


def sgd(
    rate: ArrayLike, num_steps: int, weight_decay: ArrayLike, momentum: ArrayLike
) -> optax.GradientTransformation:
    """SGD on the schedule of `adamw`."""
    return optax.chain(
        optax.add_decayed_weights(weight_decay, mask=_matrices),
        optax.sgd(_schedule(rate, num_steps), momentum),
    )


def _schedule(rate: ArrayLike, num_steps: int) -> optax.Schedule:
    shape = optax.warmup_cosine_decay_schedule(0, 1, num_steps // 10, num_steps)
    return lambda step: rate * shape(step)


def _matrices(params: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.ndim > 1, params)


def loss_and_gradient(
    loss_fn: LossFn, params: PyTree, key: PRNGKeyArray, batch: PyTree, micro_batches: int
) -> tuple[Scalar, PyTree]:
    """The mean over `micro_batches` parts of the batch, taken one at a time to save memory."""
    both = jax.value_and_grad(loss_fn)
    if micro_batches == 1:
        return both(params, key, batch)
    if num_examples(batch) % micro_batches:
        raise StudyError(f"micro_batches={micro_batches} must divide the batch size.")
    parts = jax.tree.map(lambda x: x.reshape(micro_batches, -1, *x.shape[1:]), batch)

    def add(total: PyTree, part: PyTree) -> tuple[PyTree, None]:
        return optax.tree.add_scale(total, 1 / micro_batches, both(params, *part)), None

    zero = (jnp.zeros(()), optax.tree.zeros_like(params))
    return jax.lax.scan(add, zero, (jax.random.split(key, micro_batches), parts))[0]


def descend(
    optimizer: optax.GradientTransformation, state: State, gradient: PyTree, **extra: Any
) -> State:
    updates, optimizer_state = optimizer.update(gradient, state.optimizer, state.params, **extra)
    return State(optax.apply_updates(state.params, updates), optimizer_state, state.environment)


def predict(fn: Callable[[PyTree], PyTree], inputs: PyTree, batch_size: int = 250) -> PyTree:
    """`fn` on every row, in batches of one shape."""
    count = num_examples(inputs)
    batch_size = min(batch_size, count)
    batches = np.arange(count + -count % batch_size).reshape(-1, batch_size) % count
    outputs = concatenate([jax.device_get(fn(take(inputs, rows))) for rows in batches])
    return take(outputs, slice(count))


def accuracy(
    logits: Float[np.ndarray, "example class"], labels: Int[np.ndarray, " example"]
) -> float:
    """In percent; NaN for a diverged model."""
    return (
        100 * float(np.mean(logits.argmax(-1) == labels)) if np.isfinite(logits).all() else np.nan
    )
