"""The one pass that finds the mean weight of an example, by which weighted losses are divided."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from simplicity_jax._src.core.checks import Scalar
from simplicity_jax._src.core.control import for_each, is_traced, vary_like
from simplicity_jax._src.core.programs import jit_for_recent
from simplicity_jax._src.objective.data import Batch, Feed
from simplicity_jax._src.objective.model import depends
from simplicity_jax._src.objective.objective import Objective
from simplicity_jax._src.objective.passes import fold_over_data

_MOST_SAMPLED = 2**16  # examples, where data cannot be passed over


def weigh(objective: Objective, feed: Feed, first: Batch) -> Objective:
    """The objective with its `mean_weight`, if its loss is weighted. `first` is any batch."""
    if objective.mean_weight is not None or not objective.survey(first).weighted:
        return objective
    if depends(lambda w: objective.example_weights(w, first), objective.origin):
        raise ValueError("The weights of sj.weighted depend on params. Take them from the batch.")
    mean = _mean_weight(objective, feed) if feed else _compiled_mean_weight(objective, None)
    if not is_traced(mean) and not 0 < mean < np.inf:
        raise ValueError(
            "The weights of sj.weighted must be finite, never negative, and not all zero."
        )
    return objective.replace(mean_weight=mean)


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
