"""From a step's number to its batch, and from there to the one call of the model's gradient."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PyTree

from simplicity_jax._src.core.control import like, vary_like, when, zeros_of
from simplicity_jax._src.core.keys import KeyWords, as_key
from simplicity_jax._src.llc.layout import Layout
from simplicity_jax._src.llc.target import Answer, Target
from simplicity_jax._src.objective.data import Batch
from simplicity_jax._src.objective.model import Weights
from simplicity_jax._src.objective.objective import Objective

# Each use of randomness has its own stream, keyed by chain and step alone, so that layout,
# chunking and resuming never change a chain.
START, STEP, ADAPT, INSPECT = range(4)
# For all that the chains share, so that it is the same on every device of a caller's pmap.
LIBRARY_KEY = np.array([0x51A9, 0x11C], np.uint32)


class Draw(NamedTuple):
    """The random numbers of one step."""

    key: KeyWords
    batch: Batch
    second_batch: Batch


class Query(NamedTuple):
    """Where to take a gradient, for each chain of a round."""

    position: Weights
    batch: Batch
    shares: Float[Array | np.ndarray, "chain batch"] | None = None  # if examples count unequally


def draw(
    layout: Layout, count: int | None, source: Any, chains: Int[Array, " chain"], at: Any
) -> Draw:
    """`source` is a key and the data, and `at` a step and a stream.

    With a `count`, the axes are (chain, step): hashing keys one by one costs as much as a small
    model's step.
    """

    def for_chain(shared: Any, chain: Array) -> Draw:
        (words, data), (step, stream) = shared
        chain_key = jax.random.fold_in(as_key(words), chain)

        def for_step(counter: Array) -> Draw:
            keys = jax.random.split(jax.random.fold_in(chain_key, counter), 3)
            return Draw(jax.random.key_data(keys[0]), data.draw(keys[1]), data.draw(keys[2]))

        if count is None:
            return for_step(4 * step + stream)
        return jax.vmap(for_step)(4 * (step + np.arange(count, dtype=np.int32)) + stream)

    return layout.on_each_chain(for_chain, (source, at), chains)


def evaluate(layout: Layout, target: Target, query: Query, paired: Any) -> Answer:
    """A `paired` answer is measured against the anchor, on the same batch.

    From the host, every call runs the one compiled gradient. Inside a program it stands once.
    """
    objective, (position, batch, shares) = target.objective, query
    if shares is None:
        shares = equal_shares(layout, target)

    def gradient(at: Weights) -> Answer:
        return layout.call(_gradient, objective, at, batch, shares)

    twice = target.corrected.both(paired) if target.slope is not None else False
    if twice is False:
        here, there = gradient(position), None
    elif layout.on_host(position):
        here, there = gradient(position), gradient(layout.call(copies, target.anchor))
    else:
        anchors = copies(layout, target.anchor)

        def take(turn: Array, found: tuple[Answer, Answer]) -> tuple[Answer, Answer]:
            return gradient(optax.tree.where(turn == 0, anchors, position)), found[0]

        blank = vary_like(zeros_of(gradient, position), position)
        first = 0 if twice is True else 1 - twice.astype(np.int32)
        here, there = jax.lax.fori_loop(first, 2, take, (blank, blank))
    if paired is False:
        return here
    needed = None if paired is True else paired
    moved = None if there is None else (position, here.gradient, there)
    *readings, corrected = layout.call(_pair, target, needed, here.losses, batch, moved)
    return Answer(here.losses, here.gradient if there is None else corrected, *readings)


def equal_shares(layout: Layout, target: Target) -> Float[np.ndarray, "chain batch"]:
    size = target.problem.data.batch_size
    return np.full((layout.round_size, size), 1 / size, jnp.result_type(float))


def copies(layout: Layout, tree: PyTree) -> PyTree:
    """One for each chain of a round."""
    size = layout.round_size
    return layout.constrain(jax.tree.map(lambda x: jnp.broadcast_to(x, (size, *x.shape)), tree))


def _gradient(layout: Layout, objective: Objective, *query: Any) -> Answer:
    return Answer(*layout.on_each_chain(Objective.gradient, objective, *query))


def _pair(layout: Layout, target: Target, needed: Array | None, *each: Any) -> Any:
    return layout.on_each_chain(pair, (target, needed), *each)


def pair(shared: tuple[Target, Any], losses: Array, batch: Batch, moved: Any) -> Any:
    """The baseline, the excess and the corrected gradient of one chain.

    With control variates, `moved` is its position, its gradient and the answer at the anchor.
    """
    target, needed = shared

    def at_anchor() -> Array:
        return when(
            target.table is not None and target.tabled.is_on,
            lambda: like(losses, target.looked_up(batch)),
            lambda: like(losses, target.objective.losses(target.anchor, batch)),
        )

    def uncorrected() -> Array:
        return when(needed is None or needed, at_anchor, lambda: losses)

    if moved is None:
        baseline = uncorrected()
        return baseline, _excess(target, losses - baseline, 0), None
    position, gradient, there = moved
    corrected = target.corrected.both(needed is None or needed)
    baseline = when(corrected, lambda: there.losses, uncorrected)
    error = optax.tree.sub(there.gradient, target.slope)
    error = jax.tree.map(lambda e: jnp.where(corrected, e, 0), error)
    # The linear term is most of a batch's noise in the trace, as it is in the gradient.
    tilt = target.inner(error, optax.tree.sub(position, target.anchor))
    return baseline, _excess(target, losses - baseline, tilt), optax.tree.sub(gradient, error)


def _excess(target: Target, rises: Array, tilt: Any) -> Array:
    return (target.nbeta * (rises.mean() - tilt)).astype(target.nbeta.dtype)
