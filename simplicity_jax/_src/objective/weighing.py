"""Making the loss a mean over examples: weighted losses are divided, and a sum is refused."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from simplicity_jax._src.core.checks import Scalar
from simplicity_jax._src.core.control import for_each, is_traced, like, vary_like
from simplicity_jax._src.core.convolutions import with_plain_convolutions
from simplicity_jax._src.core.programs import jit_for_recent
from simplicity_jax._src.objective.data import Batch, Feed
from simplicity_jax._src.objective.model import depends
from simplicity_jax._src.objective.objective import Objective
from simplicity_jax._src.objective.passes import fold_over_data

_MOST_SAMPLED = 2**16  # examples, where data cannot be passed over
_EXAMPLES_DOUBLED = 4


def weigh(objective: Objective, feed: Feed, first: Batch) -> Objective:
    """The objective with its `mean_weight`, if its loss is weighted. `first` is any batch."""
    if objective.mean_weight is not None:
        return objective
    if not (survey := objective.survey(first)).weighted:
        is_reduced = survey.num_losses != objective.data.batch_size
        return _refuse_a_sum(objective, first) if is_reduced else objective
    if depends(lambda w: objective.example_weights(w, first), objective.origin):
        raise ValueError("The weights of sj.weighted depend on params. Take them from the batch.")
    mean = _mean_weight(objective, feed) if feed else _compiled_mean_weight(objective, None)
    if not is_traced(mean) and not 0 < mean < np.inf:
        raise ValueError(
            "The weights of sj.weighted must be finite, never negative, and not all zero."
        )
    return objective.replace(mean_weight=mean)


def _refuse_a_sum(objective: Objective, batch: Batch) -> Objective:
    try:
        is_sum = _grows_with_batch(objective, batch)
    except (TypeError, ValueError):  # loss_fn takes only one size of batch
        return objective
    if is_traced(is_sum):
        return objective.replace(mean_weight=jnp.where(is_sum, np.nan, 1))
    if is_sum:
        raise ValueError(
            "loss_fn returns a sum over its batch, so the result would depend on the batch's size. "
            "Return one loss for each example, or their mean."
        )
    return objective


@jit_for_recent
def _grows_with_batch(objective: Objective, batch: Batch) -> Bool[Array, ""]:
    """Whether a move of the weights changes the loss more if each example is there twice."""
    once = jax.tree.map(lambda x: x[:_EXAMPLES_DOUBLED], objective.data.examples(batch))
    twice = jax.tree.map(lambda x: jnp.concatenate([x, x]), once)
    losses_of = with_plain_convolutions(objective.losses_of)

    def losses(reach: Scalar) -> Float[Array, " 2"]:
        moved = jax.tree.map(
            lambda w: w + reach * jnp.cos(jnp.arange(w.size, dtype=w.dtype)).reshape(w.shape),
            objective.origin,
        )
        moved = like(objective.origin, moved)
        return jnp.stack([losses_of(moved, x)[0] for x in (once, twice)])

    here, there = jax.lax.map(losses, np.array([0, 0.1], np.float32))
    rise, rounding = abs(there - here), 16 * objective.resolution * abs(there).max()
    return (rise[1] > 1.2 * rise[0] + rounding) & jnp.isfinite(rise).all()


def _mean_weight(objective: Objective, feed: Feed) -> Scalar:
    data, traced = objective.data, feed is None
    zero = vary_like(np.zeros((), jnp.result_type(float)), objective)

    def visit(total: Scalar, batches: Batch, shares: Float[Array, "1 batch"]) -> Scalar:
        return _add(total, objective, *jax.tree.map(lambda x: x[0], (batches, shares)))

    def sample(total: Scalar, number: Any) -> Scalar:
        key = jax.random.key_data(jax.random.fold_in(jax.random.key(0), number))
        return _add(total, objective, Batch(key=key), 1 / (count * data.batch_size))

    if data.indexed:
        return fold_over_data(visit, zero, data, feed, width=1, per_example=True, traced=traced)
    count = -(-_MOST_SAMPLED // data.batch_size)
    return for_each(sample, zero, np.arange(count), traced)


_compiled_mean_weight = jit_for_recent(_mean_weight)


@jit_for_recent  # which drops the model from the program, as the weights do not depend on it
def _add(total: Scalar, objective: Objective, batch: Batch, shares: Any) -> Scalar:
    weights = objective.example_weights(objective.origin, batch)
    return total + (weights * shares).sum().astype(total.dtype)
