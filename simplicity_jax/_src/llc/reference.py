"""One look at w* before the chains start: its losses, and its gradient for control variates."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PyTree

from simplicity_jax._src.core.checks import Scalar
from simplicity_jax._src.core.control import for_each, when, zeros_of
from simplicity_jax._src.core.devices import vary_like
from simplicity_jax._src.llc.chains.evaluations import evaluate, for_each_chain, origins
from simplicity_jax._src.llc.chains.layout import Layout
from simplicity_jax._src.llc.curvature import add_curvature
from simplicity_jax._src.llc.target import Reference
from simplicity_jax._src.objective.data import Batch, Feed
from simplicity_jax._src.objective.model import Weights
from simplicity_jax._src.objective.objective import Losses, Objective
from simplicity_jax._src.objective.passes import fold_over_data

_NOT_WORTH_COMPILING = 0.02  # a pass this short takes its losses from the gradient's program


class Look(NamedTuple):
    per_example: bool  # whether loss_fn gives each example's loss
    share_of_run: float  # the examples of one pass, over those that the chains will see
    control_variates: bool | None  # None: where they are affordable and change anything
    directions: int  # how many of the stiffest to find
    for_mass: bool  # whether the sampler can use them
    traced: bool


def prepare_reference(
    look: Look,
    layout: Layout,
    feed: Feed,
    objective: Objective,
    batches: tuple[Batch, ...],
    nbeta: Scalar,
    localization: Scalar,
) -> Reference:
    """Every gradient is taken in the shape of a round of chains, whose program it shares."""
    data, width = objective.data, layout.round_size
    if look.control_variates and not data.indexed:
        raise ValueError("control_variates needs data as arrays, to pass over it exactly once.")
    passes = data.indexed and not data.whole and (look.share_of_run <= 1 or look.control_variates)
    testing = bool(passes) and look.control_variates is None
    fall = _fall(look, layout, objective, batches)
    positions = origins(layout, objective)

    def zeros(like: PyTree) -> PyTree:
        return vary_like(optax.tree.zeros_like(like), nbeta)

    mixing = functools.partial(layout.placement.call, mixes_tasks=True)

    def probe(found: tuple[Any, ...], row: tuple[Any, Batch]) -> tuple[Any, ...]:
        answer = evaluate(layout, objective, positions, layout.constrain(row[1]))
        return *mixing(_subtract, found[1], answer), answer[1] if look.directions else None

    # The gradient on the first batch, less that on the second if their noise is to be judged.
    chosen = batches[1::-1] if testing else batches[:1]
    xp = jnp if look.traced else np
    stacked = jax.tree.map(lambda *x: xp.repeat(xp.stack(x)[:, None], width, 1), *chosen)
    rows = np.arange(len(chosen)), stacked
    losses = zeros_of(objective.losses, objective.origin, batches[0]) if look.traced else None
    blank = zeros(
        (losses, objective.origin, positions if look.traced and look.directions else None)
    )
    losses, difference, slopes = for_each(probe, blank, rows, look.traced)
    reference, useful = _judge(objective, losses, difference, fall, nbeta, localization)
    del blank, difference
    if look.directions:
        given = look.directions, look.for_mass, layout, objective, (batches[0], slopes)
        reference = add_curvature(reference, *given, nbeta, localization)
    if not passes:
        return reference

    def fold(with_gradient: bool) -> tuple[Array, Weights | None]:
        def visit(total: PyTree, batch: Batch, shares: Array) -> PyTree:
            placed = layout.constrain(batch)
            if with_gradient or (layout.stepwise and look.share_of_run < _NOT_WORTH_COMPILING):
                losses, gradient = evaluate(layout, objective, positions, placed, shares)
            else:
                losses = layout.apply((_losses,), objective, placed)
            added = gradient if with_gradient else None
            return mixing(_add, total, batch.rows, shares, losses, added)

        table = np.broadcast_to(np.zeros((), losses.dtype), data.n)
        total = zeros((table, objective.origin if with_gradient else None))
        options = {"width": width, "per_example": look.per_example, "traced": look.traced}
        return fold_over_data(visit, total, data, feed, **options)  # type: ignore[arg-type]

    flag = (useful if look.traced else bool(useful)) if testing else bool(look.control_variates)
    unknown = not isinstance(flag, bool)
    table, gradient = when(
        flag,
        lambda: fold(True),
        lambda: (fold(False)[0], zeros(objective.origin) if unknown else None),
    )
    evaluations = 2.0 * testing + flag * float(-(-data.n // data.batch_size))
    reference, matches = _complete(
        objective, reference, table, gradient, evaluations, batches[0].rows, losses, nbeta
    )
    # Where an example's loss depends on its batch, a looked-up baseline would be wrong.
    if look.per_example and (look.traced or matches):
        reference = reference.replace(table=table, use_table=matches if look.traced else None)
    return reference.replace(
        gradient=gradient,
        use_gradient=flag if unknown else None,
        corrected=xp.asarray(flag),
    )


def _fall(look: Look, layout: Layout, objective: Objective, batches: tuple[Batch, ...]) -> Scalar:
    """L(0) - L(w*), example by example, since a loss can vary by more than it falls."""

    def losses_of(objective: Objective) -> Any:
        if look.traced:
            stacked = jax.tree.map(lambda *x: jnp.stack(x), *batches)
            rows = np.arange(len(batches)), stacked
            return jax.lax.map(lambda row: _losses(objective, row[1]), rows)
        found, positions = [], origins(layout, objective)
        for batch in batches:
            losses = evaluate(layout, objective, positions, for_each_chain(layout, batch))[0]
            found.append(layout.placement.read_first(losses))
        return np.stack(found)

    at_zero, at_origin = losses_of(objective.zeroed()), losses_of(objective)
    xp = at_zero.__array_namespace__()
    with np.errstate(all="ignore"):
        fall, rounding = (at_zero - at_origin).mean(), objective.resolution * abs(at_origin).mean()
        return xp.where((fall > 4 * rounding) & xp.isfinite(fall), fall, np.nan)


def _losses(objective: Objective, batch: Batch) -> Losses:
    return objective.losses(objective.origin, batch)


@functools.partial(jax.jit, donate_argnums=0)
def _subtract(total: Weights, found: tuple[Losses, Weights]) -> tuple[Losses, Weights]:
    return found[0][0], jax.tree.map(lambda old, new: new[0] - old, total, found[1])


@functools.partial(jax.jit, donate_argnums=0)
def _add(total: PyTree, rows: Array, shares: Array, losses: Array, gradient: Any) -> PyTree:
    table, summed = total
    each = jnp.repeat(losses, rows.shape[1] // losses.shape[1], 1)
    table = table.at[jnp.where(shares > 0, rows, len(table))].set(each, mode="drop")
    return table, jax.tree.map(lambda old, new: old + new.sum(0), summed, gradient)


@jax.jit
def _judge(
    objective: Objective,
    losses: Losses,
    difference: Weights,
    fall: Scalar,
    nbeta: Scalar,
    localization: Scalar,
) -> tuple[Reference, Array]:
    reference = Reference(
        jnp.isfinite(losses).all(),
        objective.finite_arrays(difference),
        jnp.zeros(()),
        norm=optax.tree.norm(objective.model.masked(objective.origin)),
        fall=fall,
    )
    if objective.data.whole:
        reference = reference.replace(mean_loss=losses.mean(), table=losses)
    noise = nbeta**2 * optax.tree.norm(difference, squared=True) / 2
    # Noise far below the pull of the localization is not worth a second gradient per step.
    return reference, noise > 0.01 * localization * objective.model.dimension


@jax.jit
def _complete(
    objective: Objective,
    reference: Reference,
    table: Array,
    gradient: Weights | None,
    evaluations: Scalar,
    rows: Array,
    losses: Losses,
    nbeta: Scalar,
) -> tuple[Reference, Array]:
    finite = reference.finite_gradient & (gradient is None or objective.finite_arrays(gradient))
    reference = reference.replace(
        finite_loss=jnp.isfinite(table).all(),
        finite_gradient=finite,
        evaluations=reference.evaluations + evaluations + 0 * nbeta,
        mean_loss=table.mean(),
    )
    return reference, jnp.allclose(table[rows[: len(losses)]], losses, 1e-5, 1e-3 / nbeta)
