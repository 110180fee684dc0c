"""The effective degree as a term of the training loss."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, Shaped, UInt32

from simplicity_jax._src.core.backend import bulk_key, random_words
from simplicity_jax._src.core.checks import (
    check_count,
    check_positive,
    check_size,
    count_examples,
    plain_examples,
)
from simplicity_jax._src.core.keys import check_key
from simplicity_jax._src.degree.fit import Fit
from simplicity_jax._src.degree.paths import ApplyFn, Network, PathFn, Rows, count_inputs, num_rows

Labels = Shaped[Array | np.ndarray, "row ..."]


def degree_penalty(
    key: PRNGKeyArray,
    apply_fn: ApplyFn,
    params: Any,
    inputs: Rows,
    *,
    labels: Labels | None = None,
    num_paths: int | None = None,
    num_nodes: int = 4,
    max_degree: int = 3,
    normalize: bool = False,
    basis: Literal["chebyshev", "legendre"] = "chebyshev",
    nodes: Literal["random", "chebyshev", "uniform"] = "random",
    pca: int | None = None,
    damping: float = 1e-6,
    endpoints: Rows | None = None,
    endpoint_labels: Labels | None = None,
    embed_fn: ApplyFn | None = None,
    path_fn: PathFn | None = None,
) -> Float[Array, ""]:
    """The effective degree on paths within a batch: a differentiable scalar to add to a loss.

        loss = task_loss + weight * mean over paths and outputs of sum_k k |c_k|

    The arguments are those of `effective_degree`, with defaults cheap enough for every step.

    Args:
      key: A fresh random key for each step.
      apply_fn: `apply_fn(params, inputs)` returns one row of outputs per input. With classes as
        `labels`, it should return probabilities.
      params: A pytree, linen variables or an NNX module. Its batch statistics are left unchanged.
      inputs: The batch.
      labels: Anchor each path: its end nodes move to a = 0 and 1 and take these in place of the
        outputs. Either rows shaped like the outputs, or integer classes for their last axis.
      num_paths: By default half the batch, or one per row of `endpoints`.
      endpoint_labels: The labels of `endpoints`, to anchor paths whose ends are given.

    Example:
      >>> import jax, jax.numpy as jnp, simplicity_jax as sj
      >>> def penalty(w):
      ...     inputs = jnp.array([-1.0, 1.0])
      ...     return sj.degree_penalty(jax.random.key(0), lambda w, x: w * x**3, w, inputs)
      >>> round(float(jax.grad(penalty)(2.0)), 1)
      1.5

    Reference:
      Zhang, Li, Xiao, Chen and Chen, arXiv:2605.29823.
    """
    key = check_key(key)
    fit = Fit.checked(num_nodes, max_degree, normalize, basis, nodes, pca, damping)
    network = Network.checked(params, apply_fn, embed_fn, path_fn)
    inputs, endpoints = plain_examples((inputs, endpoints))
    count = count_inputs(inputs, endpoints)
    if num_paths is None:
        num_paths = count // 2 if endpoints is None else count
    num_paths = check_count("num_paths", num_paths)
    check_size(28, num_paths=num_paths, num_nodes=fit.num_nodes)
    _check_anchors(fit, count, labels, endpoints, endpoint_labels)

    def penalty(key: PRNGKeyArray, network: Network, batch: Rows, given: Rows | None) -> Array:
        # One draw for everything: on CPU each split of a key costs as much as a small layer.
        words = random_words(bulk_key(key), (num_paths, 2 + fit.num_nodes))
        (first, first_labels), (second, second_labels) = _pair(words[:, :2], batch, given)
        positions = jax.vmap(fit.place_nodes)(words[:, 2:].astype(float) / 2.0**32)
        if labels is not None:
            positions = positions.at[:, 0].set(0).at[:, -1].set(1)
        points = network.points(first, second, positions if labels is None else positions[:, 1:-1])
        # Mapped over nodes, a model that holds a Dropout key draws one mask for a whole path.
        outputs = jax.vmap(network.outputs, in_axes=1, out_axes=1)(points)
        if labels is not None:
            _check_classes("labels", labels, outputs)
            _check_classes("endpoint_labels", endpoint_labels, outputs)
            start, end = _as_outputs(second_labels, outputs), _as_outputs(first_labels, outputs)
            outputs = jnp.concatenate([start, outputs.astype(start.dtype), end], axis=1)
        return jax.vmap(fit)(positions, outputs).degree.mean()

    given = None if endpoints is None else (endpoints, endpoint_labels)
    batch, given = jax.tree.map(jnp.asarray, ((inputs, labels), given))
    mesh = jax.typeof(jax.tree.leaves(batch)[0]).sharding.mesh
    if mesh.explicit_axes:  # pairs cross devices, so let the compiler place them
        automatic = jax.sharding.auto_axes(penalty, out_sharding=NamedSharding(mesh, P()))
        return automatic(key, network, batch, given)
    return penalty(key, network, batch, given)


def sine_ramp(peak_value: float, ramp_steps: int) -> optax.Schedule:
    """A schedule for the penalty's weight: peak_value * sin(pi/2 * min(step / ramp_steps, 1)).

    Args:
      peak_value: The weight from `ramp_steps` on.
      ramp_steps: The length of the ramp, usually a third of training; 0 for none.

    Example:
      >>> import simplicity_jax as sj
      >>> weight = sj.sine_ramp(2.0, ramp_steps=300)
      >>> [round(float(weight(step)), 3) for step in (0, 100, 300, 900)]
      [0.0, 1.0, 2.0, 2.0]
    """
    peak_value = check_positive("peak_value", peak_value, allow_zero=True)
    ramp_steps = check_count("ramp_steps", ramp_steps, minimum=0)
    if ramp_steps == 0:
        return optax.constant_schedule(peak_value)

    def schedule(step: ArrayLike) -> Float[Array, ""]:
        return peak_value * jnp.sin(jnp.pi / 2 * jnp.clip(jnp.divide(step, ramp_steps), 0, 1))

    return schedule


def _pair(words: UInt32[Array, "path 2"], batch: Rows, given: Rows | None) -> tuple[Rows, Rows]:
    count, num_paths = num_rows(batch), len(words)
    if given is not None:
        if num_paths == count:
            return batch, given
        return jax.tree.map(lambda x: x[np.arange(num_paths) % count], (batch, given))
    if count % num_paths:
        rows = words[:, 0] % count
        first = jax.tree.map(lambda x: x[rows], batch)
    else:
        # One row from each run of neighbours: the paths of a sharded batch stay sharded.
        run = count // num_paths
        offsets = words[:, 0] % run
        rows = run * jnp.arange(num_paths, dtype=words.dtype) + offsets
        pick = jax.vmap(lambda neighbours, offset: neighbours[offset])
        first = jax.tree.map(lambda x: pick(x.reshape(-1, run, *x.shape[1:]), offsets), batch)
    partners = (rows + 1 + words[:, 1] % (count - 1)) % count  # any other row
    return first, jax.tree.map(lambda x: x[partners], batch)


def _check_anchors(fit: Fit, count: int, labels: Any, endpoints: Any, endpoint_labels: Any) -> None:
    if (endpoint_labels is not None) != (labels is not None and endpoints is not None):
        raise ValueError(
            "Anchoring paths with given ends takes labels, endpoints and endpoint_labels. "
            "Pass all three, or no endpoint_labels and at most one of the others."
        )
    for name, value in (("labels", labels), ("endpoint_labels", endpoint_labels)):
        if value is None:
            continue
        if not hasattr(value, "shape"):
            raise TypeError(
                f"{name} must be one array; got {type(value).__name__}. Use numpy.asarray."
            )
        if count_examples(name, value) != count:
            raise ValueError(f"{name} has {len(value)} rows for {count} inputs. Give one for each.")
    if labels is not None and fit.num_nodes < 3:
        raise ValueError(
            "With labels at both ends, num_nodes must be at least 3 to reach the model."
        )


def _are_classes(labels: Labels, outputs: Float[Array, "path node ..."]) -> bool:
    integers = jnp.issubdtype(labels.dtype, jnp.integer)
    return integers and outputs.ndim > 2 and labels.shape[1:] == outputs.shape[2:-1]


def _check_classes(name: str, labels: Labels | None, outputs: Array) -> None:
    if labels is None or isinstance(labels, jax.core.Tracer) or not _are_classes(labels, outputs):
        return
    lowest, highest = np.min(np.asarray(labels)), np.max(np.asarray(labels))
    if lowest < 0 or highest >= outputs.shape[-1]:
        raise ValueError(
            f"{name} holds classes from {lowest} to {highest}, but apply_fn has "
            f"{outputs.shape[-1]} outputs. Number the classes from 0, or pass target rows."
        )


def _as_outputs(
    labels: Shaped[Array, "path ..."], outputs: Float[Array, "path node ..."]
) -> Float[Array, "path 1 ..."]:
    dtype = jnp.promote_types(outputs.dtype, jnp.float32)
    if _are_classes(labels, outputs):
        if outputs.shape[-1] == 1:
            raise ValueError(
                "labels are integer classes, but apply_fn has one output. Pass target rows "
                "instead, such as labels[..., None].astype(float)."
            )
        rows = jax.nn.one_hot(labels, outputs.shape[-1], dtype=dtype)
        # Under jit a class out of range cannot raise, and must not pass as a row of zeros.
        return jnp.where(rows.any(axis=-1, keepdims=True), rows, jnp.nan)[:, None]
    if labels.shape[1:] != outputs.shape[2:]:
        raise ValueError(
            f"labels has {labels.dtype} rows of shape {labels.shape[1:]}, but apply_fn returns "
            f"rows of shape {outputs.shape[2:]}. Pass rows of that shape, or integer classes."
        )
    return labels.astype(dtype)[:, None]
