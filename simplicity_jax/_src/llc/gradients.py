"""From a step's number to its batch, and from there to the one call of the model's gradient."""

import operator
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
    layout: Layout, count: int | None, source: Any, chains: Int[Array, "chain 2"], at: Any
) -> Draw:
    """`source` is a key and the data, and `at` a step and a stream.

    Each chain has its own number, and that of the chain whose batches it takes. With a `count`,
    the axes are (chain, step): hashing keys one by one costs as much as a small model's step.
    """

    def for_chain(shared: Any, numbers: Array) -> Draw:
        (words, data), (step, stream) = shared
        chain_keys = jax.vmap(jax.random.fold_in, (None, 0))(as_key(words), numbers)

        def for_step(counter: Array) -> Draw:
            split = jax.vmap(lambda key: jax.random.split(jax.random.fold_in(key, counter), 3))
            keys = split(chain_keys)
            batches = jax.vmap(data.draw)(keys[1, 1:])
            first, second = (jax.tree.map(operator.itemgetter(i), batches) for i in range(2))
            return Draw(jax.random.key_data(keys[0, 0]), first, second)

        if count is None:
            return for_step(4 * step + stream)
        return jax.vmap(for_step)(4 * (step + np.arange(count, dtype=np.int32)) + stream)

    return layout.on_each_chain(for_chain, (source, at), chains)


def evaluate(
    layout: Layout, target: Target, query: Query, paired: Any, coarse: Any, there: Any = None
) -> Answer:
    """A `paired` answer is measured against the anchor, on the same batch.

    With control variates all chains take one batch, so one gradient at the anchor serves them
    all. The host gives it as `there`, unless the anchor `rides_along`.
    From the host, every call runs the one compiled gradient. Inside a program it stands once.
    """
    twice = is_twice(target, paired)
    if rides_along(layout, target):
        here, there = _call_gradient(layout, target, query, coarse, target.anchor)
    elif twice is False or there is not None:
        here = _call_gradient(layout, target, query, coarse)
    else:
        anchors = copies(layout, target.anchor)

        def gradient(position: Weights) -> Answer:
            return _call_gradient(layout, target, query._replace(position=position), coarse)  # type: ignore[no-any-return]

        def take(turn: Array, found: tuple[Answer, Answer]) -> tuple[Answer, Answer]:
            return gradient(optax.tree.where(turn == 0, anchors, query.position)), found[0]

        blank = vary_like(zeros_of(gradient, query.position), query.position)
        first = 0 if twice is True else 1 - twice.astype(np.int32)
        here, there = jax.lax.fori_loop(first, 2, take, (blank, blank))
    if paired is False:
        return here  # type: ignore[no-any-return]
    needed = None if paired is True else paired
    moved = None if twice is False else (query.position, there)
    given = here.gradient if moved else None, target, needed, here.losses, query.batch, moved
    *readings, corrected = layout.call(_pair, *given, in_place=bool(moved))
    return Answer(here.losses, corrected if moved else here.gradient, *readings)


def at_anchor(layout: Layout, target: Target, query: Query, coarse: Any) -> Answer:
    anchors = layout.call(copies, target.anchor)
    return _call_gradient(layout, target, query._replace(position=anchors), coarse)  # type: ignore[no-any-return]


def is_twice(target: Target, paired: Any) -> Any:
    """Whether an answer needs the gradient at the anchor too."""
    return target.corrected.both(paired) if target.slope is not None else False


def rides_along(layout: Layout, target: Target) -> bool:
    """Whether the anchor is vectorised with the chains of each lane, as one more of them."""
    return layout.width > 1 and target.corrected.is_on is not False


def count_gradients(layout: Layout, target: Target, paired: Any) -> Any:
    """That `evaluate` takes on each lane, if it is not given one."""
    return layout.width + (rides_along(layout, target) or is_twice(target, paired))


def equal_shares(layout: Layout, target: Target) -> Float[np.ndarray, "chain batch"]:
    size = target.problem.data.batch_size
    return np.full((layout.round_size, size), 1 / size, jnp.result_type(float))


def copies(layout: Layout, tree: PyTree) -> PyTree:
    """One for each chain of a round."""
    size = layout.round_size
    return layout.constrain(jax.tree.map(lambda x: jnp.broadcast_to(x, (size, *x.shape)), tree))


def _call_gradient(
    layout: Layout, target: Target, query: Query, coarse: Any, rider: Weights | None = None
) -> Any:
    if query.shares is None:
        query = query._replace(shares=equal_shares(layout, target))
    return when(
        target.coarse.both(coarse),
        lambda: layout.call(_gradient, target.objective.coarsened(), query, rider),
        lambda: layout.call(_gradient, target.objective, query, rider),
    )


def _gradient(layout: Layout, objective: Objective, query: Query, rider: Weights | None) -> Any:
    """With a `rider`, also its answer on each lane."""
    if rider is None:
        return Answer(*layout.on_each_chain(Objective.gradient, objective, *query))
    lanes, width = layout.placement.num_lanes, layout.width

    def by_lane(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: x.reshape(lanes, len(x) // lanes, *x.shape[1:]), tree)

    def joined(tree: PyTree, places: slice = slice(None)) -> PyTree:
        flat = jax.tree.map(lambda x: jax.lax.collapse(x[:, places], 0, 2), tree)
        return layout.constrain(flat)

    chains = by_lane(query)
    extra = jax.tree.map(lambda x: x[:, :1], chains)._replace(
        position=jax.tree.map(lambda w: jnp.broadcast_to(w, (lanes, 1, *w.shape)), rider)
    )
    everyone = joined(jax.tree.map(lambda *parts: jnp.concatenate(parts, 1), chains, extra))
    found = by_lane(_gradient(layout, objective, everyone, None))
    return joined(found, slice(width)), joined(found, slice(width, None))


def _pair(
    layout: Layout,
    gradient: Weights | None,
    target: Target,
    needed: Array | None,
    losses: Array,
    batch: Batch,
    moved: tuple[Weights, Answer] | None,
) -> Any:
    ends = moved and (
        moved[0],
        gradient,
        jax.tree.map(lambda x: x.repeat(layout.width, 0), moved[1]),
    )
    return layout.on_each_chain(pair, (target, needed), losses, batch, ends)


def pair(shared: tuple[Target, Any], losses: Array, batch: Batch, moved: Any) -> Any:
    """The baseline, the excess and the corrected gradient of one chain.

    With control variates, `moved` is its position, its gradient and the answer at the anchor.
    """
    target, needed = shared

    def anchors_losses() -> Array:
        return when(
            target.table is not None and target.tabled.is_on,
            lambda: like(losses, target.looked_up(batch)),
            lambda: like(losses, target.objective.losses(target.anchor, batch)),
        )

    def uncorrected() -> Array:
        return when(needed is None or needed, anchors_losses, lambda: losses)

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
