"""The default sampler: hot chains beside one cold chain, on the same batches.

Row 0 gets no thermal noise, so it falls to the mode while the other rows spread out. All rows take
the same batch and the same step, so most of a batch's noise cancels in the gap between a hot row's
loss and the cold row's. The mean gap is the LLC.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from simplicity_jax._src.core.checks import Scalar
from simplicity_jax._src.llc import mass
from simplicity_jax._src.llc.layout import Layout
from simplicity_jax._src.llc.matrices import Stacks
from simplicity_jax._src.llc.target import (
    Census,
    Controls,
    Log,
    Rows,
    Target,
    is_plausible,
    new_census,
    take_steps,
)
from simplicity_jax._src.llc.tuning import Signs, Tuning, first_tuning, retune
from simplicity_jax._src.objective.data import Batch
from simplicity_jax._src.objective.model import Weights
from simplicity_jax._src.samplers.noise import byte_noise, hashed_signs

_HARDEST = 5.0  # kick, in thermal momenta
_FOLDED_FROM = 2**16  # weights in a matrix, whose longer side is then at least 256


class Sketch(NamedTuple):
    """Of a force. Only sums of squares are read from it, so large matrices are folded."""

    cold: Stacks
    hot: Stacks  # less the cold row's
    felt: Stacks  # the part of that which the loss feels; none on all the data


class Chains(NamedTuple):
    """One group. Offsets from w* and forces are whitened, so that every mass is 1."""

    group: Int[Array, ""]
    offset: Stacks
    momentum: Stacks
    force: Sketch  # of the loss alone; the localization's has no noise, and is never too stiff
    change: Sketch  # of the force, in the last step
    mode: Stacks  # the cold row's mean offset since the last refit
    masses: list[mass.Mass]
    tuning: Tuning
    restarts: Float[Array, " chain"]
    census: Census


def start(
    layout: Layout, target: Target, controls: Controls, group: Array, rows: Any, fed: Any
) -> Chains:
    """At w*, or at the positions `rows`."""
    objective, stacks, zero = target.objective, layout.matrices.stacks, 0 * target.nbeta
    masses = [mass.new_mass(stack, _lightest(target)) for stack in stacks]
    offset = zeros = [jnp.zeros((1 + layout.chains, *x.shape), zero.dtype) for x in stacks]
    if rows is not None:
        moved = jax.tree.map(jnp.subtract, rows, objective.origin)
        offset = _stack(layout, target, jax.vmap(objective.packing.unpack)(moved))
        offset = [x / m.scale for x, m in zip(offset, masses, strict=True)]
    no_force = _sketch(target, masses, [x[:1] for x in zeros], [x[1:] for x in zeros])
    return Chains(
        group,
        offset,
        momentum=zeros,
        force=no_force,
        change=no_force,
        mode=[x[0] for x in offset],
        masses=masses,
        tuning=first_tuning(zero),
        restarts=jnp.zeros(layout.chains, zero.dtype),
        census=new_census(objective),
    )


def block(
    layout: Layout, target: Target, controls: Controls, chains: Chains, fed: Batch | None
) -> tuple[Chains, Rows]:
    target = target.replace(objective=target.objective.unpacked())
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
    ahead = (controls.annealed_at - step).clip(0).astype(target.nbeta.dtype)
    target = target.replace(nbeta=target.nbeta * jnp.exp(-ahead / controls.annealing_steps))
    objective, gamma = target.objective, target.localization
    masses, old = chains.masses, chains.tuning
    offsets = _in_weights(layout, target, masses, chains.offset)
    squares, apart = _by_row(jnp.square, offsets), _by_row(lambda d: _gap(d) ** 2, offsets)
    points = _add(layout, target, offsets)
    losses, slopes = layout.each_row(lambda w: objective.gradient(w, batches[0]), points)
    gap = target.nbeta * (losses[1:] - losses[0]).mean(1)
    census = chains.census.seeing(objective, slopes, step)
    gradients = [target.nbeta * g for g in _stack(layout, target, slopes)]
    turned = [mass.rotate(m.bases, g) for m, g in zip(masses, gradients, strict=True)]
    gaps = list(map(_gap, turned))
    cold, hot = (
        [m.scale * g for m, g in zip(masses, rows, strict=True)]
        for rows in ([g[:1] for g in turned], gaps)
    )
    work = _by_row(lambda x, f: _gap(x) * f, chains.offset, hot)
    total = [
        m.scale * (g + m.scale * (gamma * x))
        for m, g, x in zip(masses, turned, chains.offset, strict=True)
    ]
    # Observables are paired with the trace, which must then be the loss alone.
    gap += jnp.where(target.observes, 0, _slope_control(target, chains, total))
    sketch = _sketch(target, masses, cold, hot)
    change = jax.tree.map(lambda f, last: (old.age > 0) * (f - last), sketch, chains.force)
    spreads = list(map(mass.spread, chains.offset))
    signs, is_sane = _read_signs(target, chains, change, spreads, gap)
    tuning = retune(old, signs, target, controls)

    offset, momentum = _baoab(key, chains, total, tuning)
    # A row that has blown up starts again from w*.
    offset, momentum = jax.tree.map(
        lambda x: jnp.where(is_sane[:, None, None, None], x, 0), (offset, momentum)
    )
    sketch, change = jax.tree.map(lambda x: jnp.where(signs.is_sound, x, 0), (sketch, change))
    rate = 2 / (old.age + 2)  # so that the mean forgets its first steps
    mode = jax.tree.map(lambda m, x: m + rate * (x[0] - m), chains.mode, offset)

    # Made inside the branch, this would keep every row's gradient in memory.
    seen = [jnp.where(signs.is_sound, g, 0) for g in gaps]
    masses = jax.lax.cond(
        controls.learns, lambda: list(map(mass.learn, masses, seen)), lambda: masses
    )
    log = Log(
        gap=jnp.where(is_sane[1:], gap, jnp.inf),
        weight=(old.step + tuning.step) / 2,
        explored=(work + gamma * apart) / objective.model.dimension,
        distance=jnp.sqrt(squares[1:]),
        memory=old.memory,
        crossing=old.steps_to_move(jnp.concatenate(spreads).max()),
        heat=jnp.maximum(old.heat, 0),
        mode_pull=gamma / 2 * squares[0],
        step_bias=0.0,
        descent=0.0,
    )
    restarts = chains.restarts + ~is_sane[1:]
    rows = offset, momentum, sketch, change
    return Chains(chains.group, *rows, mode, masses, tuning, restarts, census), log


def _slope_control(target: Target, chains: Chains, force: Stacks) -> Float[Array, " chain"]:
    """Away from a minimum the loss has a slope at the mode, which only adds noise to the gap.

    A force has a mean of zero, and stands in for the offset (Assaraf and Caffarel, 1999).
    """
    pulls = [m.scale * (m.scale * x) for m, x in zip(chains.masses, chains.mode, strict=True)]
    return target.localization * _by_row(lambda pull, f: pull * _gap(f), pulls, force)


def _sketch(target: Target, masses: list[mass.Mass], cold: Stacks, hot: Stacks) -> Sketch:
    def fold(rows: Array) -> Array:
        """A sum with random signs keeps the sum of squares (Alon, Matias and Szegedy, 1996)."""
        if math.prod(sides := rows.shape[2:]) < _FOLDED_FROM:
            return rows
        return jnp.where(hashed_signs(sides), rows, -rows).sum(2 + (sides[1] < sides[0]))[..., None]

    def felt(rows: Array, own: mass.Mass) -> Array:
        """The loss has only its share of the mass."""
        gamma = target.localization + 0 * target.nbeta  # or XLA would store this between steps
        return rows * (1 - gamma * own.scale * own.scale).clip(0) ** 0.5

    noisy = [] if target.objective.data.whole else list(map(felt, hot, masses))
    return jax.tree.map(fold, Sketch(cold, hot, noisy))  # type: ignore[no-any-return]


def _read_signs(
    target: Target, chains: Chains, change: Sketch, spreads: list[Array], gap: Array
) -> tuple[Signs, Bool[Array, " row"]]:
    """And which rows are sane."""
    jerk = jax.tree.map(jnp.subtract, change, chains.change)
    cold, hot, felt = (_by_row(jnp.square, x) for x in jerk)
    sizes = [m.scale.size for m in chains.masses]
    squared = sum(
        (x**2).mean() * (size / sum(sizes)) for x, size in zip(spreads, sizes, strict=True)
    )
    is_bounded = is_plausible(gap, target.objective.model.dimension)
    is_sane = jnp.append(jnp.isfinite(cold), jnp.isfinite(hot) & is_bounded)
    noise = jnp.append(cold, hot.mean()) / 6 * (chains.tuning.age > 0)
    batch_noise = jnp.mean(felt) / 6 * (chains.tuning.age > 1)
    # A batch's noise is new at every step, so it has no part in the product of two forces.
    stiffness = jnp.mean(_by_row(lambda f, d: f * (f + d), chains.force.felt, change.felt))
    spread = jnp.sqrt(squared)
    return Signs(noise, batch_noise, stiffness, spread, gap.mean(), is_sane.all()), is_sane


def _baoab(
    key: PRNGKeyArray, chains: Chains, force: Stacks, tuning: Tuning
) -> tuple[Stacks, Stacks]:
    """The next offsets and momenta (Leimkuhler and Matthews, 2013)."""
    kick, retention = (chains.tuning.step + tuning.step) / 2, jnp.exp(-tuning.friction)
    # One weight that meets a wall is too few to shorten the step, and would blow up.
    kicked = jax.tree.map(
        lambda p, f: p - (kick * f).clip(-_HARDEST, _HARDEST), chains.momentum, force
    )
    thermal = [jnp.pad(z, [(1, 0)] + [(0, 0)] * 3) for z in byte_noise(key, [x[1:] for x in force])]
    momentum = jax.tree.map(
        lambda p, z: retention * p + jnp.sqrt(1 - retention**2) * z, kicked, thermal
    )
    offset = jax.tree.map(
        lambda x, p, q: x + tuning.step / 2 * (p + q), chains.offset, kicked, momentum
    )
    return offset, momentum


def refit(target: Target, chains: Chains) -> Chains:
    with jax.default_matmul_precision("highest"):
        masses, offset = mass.refit(chains.masses, chains.offset, _lightest(target))
    # The momenta point anywhere in the new bases. They need only be brought to temperature 1.
    size = sum(x[0].size for x in offset)
    norms = jnp.sqrt(_by_row(jnp.square, chains.momentum) / size).at[0].set(jnp.inf) + 1e-30
    return chains._replace(
        offset=offset,
        momentum=[p / norms[:, None, None, None] for p in chains.momentum],
        mode=[x[0] for x in offset],
        masses=masses,
        tuning=chains.tuning.after_refit(),
    )


def positions(layout: Layout, target: Target, chains: Chains) -> tuple[Weights, Weights]:
    """The mode, and the rows."""
    objective = target.objective
    target = target.replace(objective=objective.unpacked())
    both = [jnp.concatenate([m[None], x]) for m, x in zip(chains.mode, chains.offset, strict=True)]
    with jax.default_matmul_precision("highest"):
        points = _add(layout, target, _in_weights(layout, target, chains.masses, both))
    points = jax.vmap(objective.packing.pack)(points)
    return jax.tree.map(lambda x: x[0], points), jax.tree.map(lambda x: x[1:], points)


def report(layout: Layout, target: Target, chains: Chains) -> dict[str, Array]:
    tuned = {"step_size": chains.tuning.step**2, "momentum": jnp.exp(-chains.tuning.friction)}
    return {name: jnp.full(layout.chains, x) for name, x in tuned.items()} | {
        "restarts": chains.restarts
    }


def _in_weights(layout: Layout, target: Target, masses: list[mass.Mass], rows: Stacks) -> Stacks:
    """Entries that a mask freezes wander freely in the chain, and never reach the weights."""
    offsets = [mass.rotate(m.bases, m.scale * x, True) for m, x in zip(masses, rows, strict=True)]
    model = target.objective.model
    if not model.masks:
        return offsets
    moving = layout.matrices.stack(
        model.masked(jax.tree.map(jnp.ones_like, model.weights)), target.places
    )
    return jax.tree.map(jnp.multiply, offsets, moving)  # type: ignore[no-any-return]


def _stack(layout: Layout, target: Target, rows: Weights) -> Stacks:
    return jax.vmap(layout.matrices.stack, (0, None))(rows, target.places)


def _add(layout: Layout, target: Target, offsets: Stacks) -> Weights:
    moves = jax.vmap(layout.matrices.unstack, (0, None))(offsets, target.places)
    return jax.tree.map(jnp.add, target.objective.origin, moves)  # type: ignore[no-any-return]


def _lightest(target: Target) -> Scalar:
    """No direction of U is flatter than the localization."""
    return jnp.where(target.localization > 0, target.localization, 1)


def _gap(rows: Array) -> Array:
    return rows[1:] - rows[0]


def _by_row(fn: Any, *stacks: list[Any]) -> Float[Array, " row"]:
    return sum(fn(*each).sum((1, 2, 3)) for each in zip(*stacks, strict=True))  # type: ignore[return-value]
