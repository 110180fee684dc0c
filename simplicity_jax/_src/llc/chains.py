"""The default sampler: hot chains beside one cold chain, on the same batches.

Row 0 gets no thermal noise, so it falls to the mode while the other rows spread out. All rows take
the same batch and the same step, so most of a batch's noise cancels in the gap between a hot row's
loss and the cold row's. The mean gap is the LLC.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from simplicity_jax._src.core.checks import Scalar
from simplicity_jax._src.llc import mass
from simplicity_jax._src.llc.layout import Layout
from simplicity_jax._src.llc.matrices import Stacks
from simplicity_jax._src.llc.target import Controls, Log, Rows, Target, take_steps
from simplicity_jax._src.objective.data import Batch
from simplicity_jax._src.objective.model import Weights
from simplicity_jax._src.samplers.noise import byte_noise

_FIRST_STEP = 1e-7  # it doubles while the force allows
_LEAST_GROWTH, _SMOOTHING = 1.02, 0.1  # per step
_WALL = 16  # times the usual noise
_WARM_HEAT = 0.3  # early in burn-in, as a share of the LLC


class Chains(NamedTuple):
    """One group. Offsets from w* and forces are whitened, so that every mass is 1."""

    group: Int[Array, ""]
    offset: Stacks
    momentum: Stacks
    force: Stacks
    change: Stacks  # of the force, in the last step
    mode: Stacks  # the cold row's mean offset since the last refit
    masses: list[mass.Mass]
    age: Scalar  # steps since the last refit
    step: Scalar  # h
    friction: Scalar  # per step
    noise: Float[Array, " 2"]  # in the cold row's force, and in the hot rows' beyond it
    level: Scalar  # a running LLC
    heat: Scalar  # the energy that the batches have added to it
    restarts: Float[Array, " chain"]
    finite_gradient: Bool[Array, " array"]  # at the start
    felt: Bool[Array, " array"]  # whether an array has ever had a gradient


def start(
    layout: Layout, target: Target, controls: Controls, group: Array, rows: Any, fed: Any
) -> Chains:
    """At w*, or at the positions `rows`."""
    objective, stacks, zero = target.objective, layout.matrices.stacks, 0 * target.nbeta
    masses = [mass.new_mass(stack, _lightest(target)) for stack in stacks]
    offset = zeros = [jnp.zeros((1 + layout.chains, *x.shape), zero.dtype) for x in stacks]
    if rows is not None:
        moved = jax.tree.map(jnp.subtract, rows, objective.origin)
        offset = jax.vmap(lambda w: layout.matrices.stack(objective.packing.unpack(w)))(moved)
        offset = [x / m.scale for x, m in zip(offset, masses, strict=True)]
    flags = jnp.zeros(len(objective.moving), bool)
    return Chains(
        group,
        offset,
        *[zeros] * 3,
        mode=[x[0] for x in offset],
        masses=masses,
        age=zero,
        step=zero + _FIRST_STEP,
        friction=zero + 1,
        noise=zero + jnp.zeros(3, zero.dtype),
        level=zero,
        heat=zero,
        restarts=jnp.zeros(layout.chains, zero.dtype),
        finite_gradient=~flags,
        felt=flags,
    )


def block(
    layout: Layout, target: Target, controls: Controls, chains: Chains, fed: Batch | None
) -> tuple[Chains, Rows]:
    target = target.replace(objective=target.objective.unpacked())
    advance = functools.partial(_advance, layout, target, controls)
    return take_steps(advance, target, controls, chains, fed, layout.chains)


def _advance(
    layout: Layout,
    target: Target,
    controls: Controls,
    chains: Chains,
    batches: tuple[Batch, Batch],
    key: PRNGKeyArray,
    step: Array,
) -> tuple[Chains, Log]:
    """One step of BAOAB (Leimkuhler and Matthews, 2013)."""
    objective, gamma, masses = target.objective, target.localization, chains.masses
    offsets = _in_weights(layout, target, masses, chains.offset)
    points = _add(layout, target, offsets)
    losses, slopes = layout.each_row(lambda w: objective.gradient(w, batches[0]), points)
    gradients = [target.nbeta * g for g in jax.vmap(layout.matrices.stack)(slopes)]
    gap = target.nbeta * (losses[1:] - losses[0]).mean(1)
    dimension = objective.model.dimension
    virial = _by_row(lambda d, g: _gap(d) * _gap(g + gamma * d), offsets, gradients)
    squares = _by_row(jnp.square, offsets)

    turned = [mass.rotate(m.bases, g) for m, g in zip(masses, gradients, strict=True)]
    force = [
        m.scale * (g + gamma * m.scale * x)
        for m, g, x in zip(masses, turned, chains.offset, strict=True)
    ]
    # A row that has blown up starts again from w*. At equilibrium no gap is near this bound.
    is_sane = jnp.append(True, gap < 1e4 * (dimension + 10)) & jnp.isfinite(losses).all(1)
    is_sane &= jnp.isfinite(_by_row(jnp.square, force))
    is_sound = is_sane.all()
    level = jnp.clip(
        chains.level + _SMOOTHING * (gap.mean() - chains.heat - chains.level), 0, dimension / 2
    )
    change = jax.tree.map(lambda f, old: (chains.age > 0) * (f - old), force, chains.force)
    h, friction, noise = _control(target, controls, chains, change, is_sound)
    chains = chains._replace(level=jnp.where(is_sound, level, 0))

    retention, draws = jnp.exp(-friction), byte_noise(key, [x[1:] for x in force])
    kicked = jax.tree.map(lambda p, f: p - (chains.step + h) / 2 * f, chains.momentum, force)
    momentum = jax.tree.map(
        lambda p, z: retention * p + jnp.sqrt(1 - retention**2) * _with_cold(z), kicked, draws
    )
    offset = jax.tree.map(lambda x, p, q: x + h / 2 * (p + q), chains.offset, kicked, momentum)
    rows = jax.tree.map(
        lambda x: jnp.where(is_sane[:, None, None, None], x, 0), (offset, momentum, force, change)
    )

    def learn() -> tuple[Any, ...]:
        sizes = objective.sums(jax.tree.map(abs, slopes))
        seen = [jnp.where(is_sound, _gap(g), 0) for g in turned]
        finite = chains.finite_gradient & (jnp.isfinite(sizes) | (step > 0))
        return list(map(mass.learn, masses, seen)), finite, chains.felt | (sizes != 0)

    known = masses, chains.finite_gradient, chains.felt
    masses, *flags = jax.lax.cond(controls.learns | (step == 0), learn, lambda: known)
    rate = 2 / (chains.age + 2)  # so that the mean forgets its first steps
    mode = jax.tree.map(lambda m, x: m + rate * (x[0] - m), chains.mode, rows[0])
    # The batches' heat comes and goes as slowly as the gap itself.
    memory = 1 / chains.friction + chains.friction / chains.step**2
    inflow = 0 if objective.data.whole else h**2 * noise[2] / (4 * friction)
    heat = jnp.where(is_sound, chains.heat + (inflow - chains.heat) / (1 + memory / 2), 0)
    spread = jnp.concatenate(list(map(mass.spread, chains.offset))).max()
    tuning = chains.age + 1, h, friction, noise, chains.level, heat, chains.restarts + ~is_sane[1:]
    log = Log(
        gap=jnp.where(is_sane[1:] & is_sane[0], gap, jnp.inf),
        weight=(chains.step + h) / 2,
        explored=virial / dimension,
        distance=jnp.sqrt(squares[1:]),
        memory=memory,
        crossing=spread / chains.step + spread**2 * chains.friction / (2 * chains.step**2),
        mode_pull=gamma / 2 * squares[0],
        heat=heat,
        step_bias=0.0,
        descent=0.0,
    )
    return Chains(chains.group, *rows, mode, masses, *tuning, *flags), log


def _control(
    target: Target, controls: Controls, chains: Chains, change: Stacks, is_sound: Array
) -> tuple[Scalar, Scalar, Float[Array, " 2"]]:
    """The longest step whose heat is allowed, with its friction, and the force's noise.

    A noise of variance N adds the energy h^2 N / (4 friction). The force's second difference
    measures N, and so counts a curvature that the step cannot follow as noise too.
    """
    sampler: Any = target.sampler
    jerk = jax.tree.map(jnp.subtract, change, chains.change)
    cold = _by_row(lambda u: u[:1] ** 2, jerk)[0]
    hot = _by_row(lambda u: _gap(u) ** 2, jerk).mean()
    # Of a direction's heat, the gap shows the share that the loss has in its mass.
    hidden = _by_row(lambda u, m: (_gap(u) * m.scale) ** 2, jerk, chains.masses).mean()
    now = jnp.where(
        is_sound & (chains.age > 0),
        jnp.stack([cold, hot, hot - target.localization * hidden]) / 6,
        0,
    )
    # A step that followed its own batch would damp the rare, large kicks. Only a wall cuts it at once.
    noise = jnp.maximum(chains.noise, now / _WALL)

    hot = 2 * sampler.heat * (_WARM_HEAT / (2 * sampler.heat)) ** controls.warmth
    cold = jnp.where(target.observes, 2 * sampler.heat, _WARM_HEAT) ** (1 - controls.warmth)
    allowed = 4 * jnp.stack([cold, hot]) * jnp.maximum(chains.level, 0.5)
    mobility = (allowed / (noise[:2] + 1e-30)).min()  # h^2 / friction
    # Where the curvature limits it, the heat goes as h^6, and the step must grow by that root.
    room = (allowed / (now[:2] + 1e-30)).min() * chains.friction / chains.step**2
    growth = jnp.where(chains.age > 0, jnp.clip(room ** (1 / 6), _LEAST_GROWTH, 2), 1)
    longest = jnp.minimum(jnp.where(is_sound, growth, 1 / 4) * chains.step, sampler.step_size**0.5)
    # Critical damping of a typical direction, whose frequency is one over its spread.
    size = sum(x[0].size for x in chains.offset)
    spread = jnp.sqrt(jnp.maximum(_by_row(lambda x: _gap(x) ** 2, chains.offset).mean() / size, 1))
    friction = jnp.fmax(jnp.minimum(mobility / spread, longest) / spread, controls.least_friction)
    rate = jnp.maximum(_SMOOTHING, 1 / (1 + chains.age / 2))
    return (
        jnp.minimum(jnp.sqrt(friction * mobility), longest),
        friction,
        noise + rate * (now - noise),
    )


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
        age=0 * chains.age,
        step=chains.step / 2,
        noise=0 * chains.noise,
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
    tuned = {"step_size": chains.step**2, "momentum": jnp.exp(-chains.friction)}
    return {name: jnp.full(layout.chains, x) for name, x in tuned.items()} | {
        "restarts": chains.restarts
    }


def _in_weights(layout: Layout, target: Target, masses: list[mass.Mass], rows: Stacks) -> Stacks:
    """Entries that a mask freezes wander freely in the chain, and never reach the weights."""
    offsets = [mass.rotate(m.bases, m.scale * x, True) for m, x in zip(masses, rows, strict=True)]
    model = target.objective.model
    if not model.masks:
        return offsets
    moving = layout.matrices.stack(model.masked(jax.tree.map(jnp.ones_like, model.weights)))
    return jax.tree.map(jnp.multiply, offsets, moving)  # type: ignore[no-any-return]


def _add(layout: Layout, target: Target, offsets: Stacks) -> Weights:
    moves = jax.vmap(layout.matrices.unstack)(offsets)
    return jax.tree.map(jnp.add, target.objective.origin, moves)  # type: ignore[no-any-return]


def _lightest(target: Target) -> Scalar:
    """No direction of U is flatter than the localization."""
    return jnp.where(target.localization > 0, target.localization, 1)


def _gap(rows: Array) -> Array:
    return rows[1:] - rows[0]


def _with_cold(hot: Array) -> Array:
    return jnp.pad(hot, [(1, 0)] + [(0, 0)] * 3)


def _by_row(fn: Any, *stacks: Stacks) -> Float[Array, " row"]:
    return sum(fn(*each).sum((1, 2, 3)) for each in zip(*stacks, strict=True))  # type: ignore[return-value]
