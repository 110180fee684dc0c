"""The posterior that chains sample, what they are told for a block of steps, and what they log."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from simplicity_jax._src.core.checks import Scalar
from simplicity_jax._src.core.control import like, vary_like
from simplicity_jax._src.core.keys import KeyWords, as_key
from simplicity_jax._src.llc.layout import Layout
from simplicity_jax._src.llc.matrices import Places
from simplicity_jax._src.objective.data import Batch
from simplicity_jax._src.objective.model import Weights
from simplicity_jax._src.objective.objective import Objective
from simplicity_jax._src.samplers.base import Sampler


class Target(struct.PyTreeNode):
    """U(w) = nbeta L(w) + gamma/2 |w - w*|^2, with the sampler that explores it."""

    objective: Objective
    nbeta: Scalar
    localization: Scalar
    sampler: Sampler
    key: KeyWords
    places: Places
    observes: Any  # whether draws are recorded, in which the cold row's heat does not cancel
    # JAX 0.10 takes two dataclasses of one shape for equal, and can run one's program on the other.
    sampler_type: type = struct.field(pytree_node=False)
    lengths: tuple[int, int] | None = struct.field(pytree_node=False)  # if they must be static
    corrected: bool = struct.field(pytree_node=False)  # whether control variates are on


class Controls(NamedTuple):
    """Arguments of a block. They are data, so that one compilation serves every phase of a run."""

    step: Any
    count: Any
    burn_in: Any
    num_steps: Any
    learns: Any  # whether the mass gathers statistics
    warmth: Any  # from 1 early in burn-in, where the steps are longest, to 0 after it
    least_friction: Any
    annealed_at: Any  # the step at which nbeta has risen to its value
    annealing_steps: Any  # in which it grows by a factor of e until then


class Log(NamedTuple):
    """Each is a (chain, step) array, which is NaN where nothing was measured."""

    gap: Any  # nbeta (L(w) - L(row 0)), on the step's batch
    weight: Any  # the time that the step covers
    explored: Any  # the virial, over the number of weights
    distance: Any  # from w*
    memory: Any = jnp.nan  # the steps per independent draw, were the posterior Gaussian
    crossing: Any = jnp.nan  # the steps that the slowest matrix needs to move by its own spread
    heat: Any = 0.0  # the energy that the batches' noise has added, if the sampler knows it
    mode_pull: Any = jnp.nan  # gamma/2 |w - w*|^2 at row 0
    noise_bias: Any = jnp.nan
    step_bias: Any = jnp.nan
    descent: Any = jnp.nan
    acceptance: Any = jnp.nan


Rows = Float[Array, "field chain step"]  # a `Log` as one array


class Census(NamedTuple):
    """What the gradients have shown of each array."""

    finite_gradient: Bool[Array, " array"]  # at the start
    felt: Bool[Array, " array"]  # whether it has ever had one

    def seeing(self, objective: Objective, rows: Weights, step: Array) -> "Census":
        sizes = objective.sums(jax.tree.map(lambda g: abs(g[-1]), rows))
        finite = self.finite_gradient & (jnp.isfinite(sizes) | (step > 0))
        return Census(finite, self.felt | (sizes != 0))


def new_census(objective: Objective) -> Census:
    flags = jnp.zeros(len(objective.moving), bool)
    return Census(~flags, flags)


def is_plausible(gap: Any, dimension: Any) -> Any:
    """At equilibrium a gap is near dimension / 2 at most. This bound is met on the way to inf."""
    return abs(gap) < 1e4 * (dimension + 10)


def step_key(target: Target, group: Array, step: Any) -> PRNGKeyArray:
    return jax.random.fold_in(jax.random.fold_in(as_key(target.key), group), step)


def draw_batch(target: Target, group: Array, step: Any) -> Batch:
    return target.objective.data.draw(step_key(target, group, step))


def batches_at(
    target: Target, controls: Controls, group: Array, fed: Batch | None, i: Any
) -> tuple[Batch, Batch]:
    """The batch of a block's step `i`, and an independent one. `fed` is from the host."""
    batches: Any = (
        draw_batch(target, group, controls.step + j)
        if fed is None
        else jax.tree.map(lambda x, j=j: x[j], fed)
        for j in (i, i + 1)
    )
    return tuple(batches)


def take_steps(
    advance: Callable[[PyTree, tuple[Batch, Batch], PRNGKeyArray, Array], tuple[PyTree, Log]],
    target: Target,
    controls: Controls,
    state: Any,
    fed: Batch | None,
    layout: Layout,
) -> tuple[PyTree, Rows]:
    """One group's block of `advance(state, batches, key, step)`."""
    group, dtype = state.group, target.nbeta.dtype

    def body(i: Array, carry: tuple[PyTree, Rows]) -> tuple[PyTree, Rows]:
        step = controls.step + i
        batches = batches_at(target, controls, group, fed, i)
        moved, log = advance(carry[0], batches, step_key(target, group, ~step), step)
        column = jnp.stack([jnp.full(layout.chains, x, dtype) for x in log])
        return like(carry[0], moved), carry[1].at[..., i].set(column)

    blank = jnp.full((len(Log._fields), layout.chains, layout.block), jnp.nan, dtype)
    with target.objective.arithmetic.precision():
        start = vary_like((state, blank), (state, target, controls))
        return jax.lax.fori_loop(0, controls.count, body, start)  # type: ignore[no-any-return]
