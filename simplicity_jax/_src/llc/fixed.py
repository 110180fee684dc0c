"""Chains of a sampler that is given its step size, or of the user's own.

Row 0 stays at the anchor, which is the mode or w*, and every chain is measured against it on the
same batch. This module has the functions of `chains.py`, and a run uses one or the other.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from simplicity_jax._src.core.checks import Scalar
from simplicity_jax._src.core.control import like, vary_like, when
from simplicity_jax._src.llc.layout import Layout
from simplicity_jax._src.llc.target import (
    Census,
    Controls,
    Log,
    Rows,
    Target,
    batches_at,
    new_census,
    step_key,
    take_steps,
)
from simplicity_jax._src.objective.data import Batch
from simplicity_jax._src.objective.model import Weights
from simplicity_jax._src.objective.objective import Losses
from simplicity_jax._src.objective.packing import PACKED
from simplicity_jax._src.samplers.base import StepScales
from simplicity_jax._src.samplers.noise import draw_noise

_ADAPT_FIRST, _ADAPT_EVERY, _INSPECT_EVERY = 5, 25, 100  # steps
Answer = tuple[Losses, Weights]  # and the gradient of their mean


class Chains(NamedTuple):
    group: Int[Array, ""]
    rows: Weights
    states: PyTree
    census: Census


class View:
    """The `Local` that a sampler gets."""

    def __init__(
        self,
        target: Target,
        controls: Controls,
        step: Array,
        batches: tuple[Batch, Batch],
        anchor: tuple[Weights, Answer],
        here: tuple[Weights, Answer],
    ) -> None:
        objective, (position, answer) = target.objective, here
        self.target, self.batches, (self.mode, self.at_mode) = target, batches, anchor
        self.step, self.nbeta, self.localization = step, target.nbeta, target.localization
        lengths: Any = target.lengths or (controls.burn_in, controls.num_steps)
        self.burn_in, self.num_steps = lengths
        self.parts: Mapping[str, Sequence[int]] = {PACKED: objective.packing.sizes}
        self.origin = objective.origin
        self.dimension, self.resolution = objective.model.dimension, objective.resolution
        self.excess, self.loss_gradient = self.paired(position, answer, self.at_mode)
        self.gradient = self.with_prior(position, self.loss_gradient)

    def gradient_at(self, position: Weights, batch: int = 0) -> Weights:
        gradient = functools.partial(self.target.objective.gradient, batch=self.batches[batch])
        at_mode = gradient(self.mode) if batch else self.at_mode
        return self.with_prior(position, self.paired(position, gradient(position), at_mode)[1])

    def inner(self, first: Weights, second: Weights) -> Scalar:
        product = self.target.objective.model.masked(optax.tree.mul(first, second))
        return jnp.asarray(optax.tree.sum(product), self.nbeta.dtype)

    def offset(self, position: Weights, start: Weights) -> Weights:
        return optax.tree.sub(position, start)

    def potential(self, position: Weights) -> Scalar:
        rise = (self.target.objective.losses(position, self.batches[0]) - self.at_mode[0]).mean()
        prior = optax.tree.norm(self.offset(position, self.origin), squared=True)
        return self.nbeta * rise + self.localization / 2 * prior

    def paired(self, position: Weights, here: Answer, at_mode: Answer) -> tuple[Scalar, Weights]:
        """The excess and the gradient of L.

        At the mode the gradient of U is zero on all the data. So what a batch gives there is its
        error, which control variates take off.
        """
        excess, gradient = self.nbeta * (here[0] - at_mode[0]).mean(), here[1]
        if not self.target.corrected:
            return excess, gradient
        error = self.with_prior(self.mode, at_mode[1])
        excess -= self.inner(error, self.offset(position, self.mode))
        return excess, like(gradient, optax.tree.add_scale(gradient, -1 / self.nbeta, error))

    def with_prior(self, position: Weights, loss_gradient: Weights) -> Weights:
        offset = self.target.objective.model.masked(self.offset(position, self.origin))
        pull = optax.tree.scale(self.localization, offset)
        return like(position, optax.tree.add_scale(pull, self.nbeta, loss_gradient))


def start(
    layout: Layout, target: Target, controls: Controls, group: Array, rows: Weights, fed: Any
) -> Chains:
    batches = batches_at(target, controls, group, fed, 0)
    keys = jax.random.split(step_key(target, ~group, 0), layout.chains)

    def begin(own: Any) -> PyTree:
        key, here = own
        local = View(target, controls, jnp.int32(0), batches, anchor, here)
        # A Python number in a state would change its type after one step.
        state = target.sampler.init(key, here[0], local)
        return jax.tree.map(
            lambda x: jnp.asarray(x, jnp.result_type(x)) if _is_weak(x) else x, state
        )

    with target.objective.arithmetic.precision():
        anchor, hot = _evaluate(layout, target, rows, batches[0], False)
        states = layout.each_row(begin, (keys, hot))
    return Chains(group, rows, states, new_census(target.objective))


def block(
    layout: Layout, target: Target, controls: Controls, chains: Chains, fed: Batch | None
) -> tuple[Chains, Rows]:
    advance = functools.partial(_advance, layout, target, controls)
    return take_steps(advance, target, controls, chains, fed, layout)


def _advance(
    layout: Layout,
    target: Target,
    controls: Controls,
    chains: Chains,
    batches: tuple[Batch, Batch],
    key: PRNGKeyArray,
    step: Array,
) -> tuple[Chains, Log]:
    sampler, objective = target.sampler, target.objective
    is_kept = step >= controls.burn_in
    anchor, hot = _evaluate(layout, target, chains.rows, batches[0], is_kept)
    adapts = (step < _ADAPT_FIRST) | (step % _ADAPT_EVERY == 0)
    inspects = ((step + 1) % _INSPECT_EVERY == 0) | (step + 1 == controls.num_steps)

    def advance(own: Any) -> tuple[Weights, PyTree, Log]:
        key, state, (position, answer) = own
        local = View(target, controls, step, batches, anchor, (position, answer))
        keys, offset = jax.random.split(key, 3), local.offset(position, local.mode)
        if sampler.adapts:
            adapt = functools.partial(sampler.adapt, keys[1], position, state, local)
            state = jax.lax.cond(adapts, lambda: like(state, adapt()), lambda: state)
        slope = local.with_prior(local.mode, local.paired(local.mode, anchor[1], anchor[1])[1])
        log = Log(
            gap=local.excess,
            weight=1.0,
            explored=local.inner(offset, local.gradient) / local.dimension,
            distance=optax.tree.norm(objective.model.masked(local.offset(position, local.origin))),
            descent=jnp.where(is_kept, -local.inner(slope, offset) / 2, jnp.nan),
        )
        if (scales := sampler.scales(state)) is not None:
            blank = vary_like(jnp.full(3, jnp.nan, target.nbeta.dtype), position)
            inspect = functools.partial(_inspect, local, scales, keys[2], position)
            found = jax.lax.cond(inspects, lambda: like(blank, inspect()), lambda: blank)
            log = log._replace(noise_bias=found[0], step_bias=found[1], acceptance=found[2])
        moved, state = sampler.step(keys[0], position, state, local)
        return (
            objective.model.masked(moved, objective.origin),
            state,
            jax.tree.map(jnp.asarray, log),
        )

    keys = jax.random.split(key, layout.chains)
    moved, states, log = layout.each_row(advance, (keys, chains.states, hot))
    rows = jax.tree.map(lambda old, new: old.at[1:].set(new), chains.rows, moved)

    see = functools.partial(chains.census.seeing, objective, hot[1][1], step)
    census = jax.lax.cond(adapts | inspects, see, lambda: chains.census)
    return Chains(chains.group, rows, states, census), log


def _evaluate(
    layout: Layout, target: Target, rows: Weights, batch: Batch, is_kept: Any
) -> tuple[Any, Any]:
    """The anchor with its answer, and the chains with theirs.

    Without control variates only `descent` reads the anchor's gradient, and not in burn-in.
    """
    gradient = functools.partial(target.objective.gradient, batch=batch)
    anchor, hot = jax.tree.map(lambda x: x[0], rows), jax.tree.map(lambda x: x[1:], rows)

    def together() -> tuple[Answer, Answer]:
        found = layout.each_row(gradient, rows)
        return jax.tree.map(lambda x: x[0], found), jax.tree.map(lambda x: x[1:], found)

    def apart() -> tuple[Answer, Answer]:
        at_anchor = target.objective.losses(anchor, batch), optax.tree.scale(0, anchor)
        return at_anchor, layout.each_row(gradient, hot)

    at_anchor, answers = when(target.corrected or is_kept, together, apart)
    return (anchor, at_anchor), (hot, answers)


def _inspect(local: View, scales: StepScales, key: PRNGKeyArray, position: Weights) -> Array:
    """The biases from noise and from the step, each exact on a quadratic; MALA's acceptance."""

    def inner(metric: Any, first: Weights, second: Weights) -> Scalar:
        return local.inner(optax.tree.mul(each(metric), first), second)

    def each(scale: Any) -> Weights:
        return scale if isinstance(scale, dict) else dict.fromkeys(position, scale)

    objective, gradient = local.target.objective, local.gradient
    again = gradient if objective.data.whole else local.gradient_at(position, 1)
    noise = optax.tree.sub(gradient, again)
    heat = inner(scales.mobility, noise, noise) / 8 - scales.cooling * local.excess
    euler = local.nbeta / 4 * inner(scales.mobility, local.loss_gradient, again)

    draw = objective.model.masked(draw_noise(key, position, "rademacher"))
    move = jax.tree.map(lambda s, g, z: s**0.5 * z - s / 2 * g, each(scales.stride), gradient, draw)
    proposal = like(position, optax.tree.add(position, move))
    there = objective.gradient(proposal, local.batches[0])
    excess, slope = local.paired(proposal, there, local.at_mode)
    after = local.with_prior(proposal, slope)
    # The prior is quadratic, so the trapezoid rule makes no error on it.
    trapezoid = local.nbeta / 2 * local.inner(move, optax.tree.add(local.loss_gradient, slope))
    forces = inner(scales.stride, after, after) - inner(scales.stride, gradient, gradient)
    log_ratio = trapezoid - (excess - local.excess) - forces / 8
    acceptance = jnp.nan_to_num(jnp.exp(jnp.minimum(log_ratio, 0)))
    return jnp.stack([heat, scales.euler * euler, acceptance])


def positions(layout: Layout, target: Target, chains: Chains) -> tuple[Weights, Weights]:
    return jax.tree.map(lambda x: x[0], chains.rows), chains.rows


def report(layout: Layout, target: Target, chains: Chains) -> dict[str, Array]:
    return jax.vmap(target.sampler.report, axis_size=layout.chains)(chains.states)


def _is_weak(x: Any) -> bool:
    return bool(jax.typeof(x).weak_type)
