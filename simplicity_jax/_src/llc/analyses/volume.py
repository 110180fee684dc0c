"""The learning coefficient from its definition: how low-loss volume shrinks with the threshold."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from simplicity_jax._src.core.checks import (
    Scalar,
    check_choice,
    check_count,
    check_positive,
    check_size,
    count_examples,
    plain_examples,
)
from simplicity_jax._src.core.control import is_traced
from simplicity_jax._src.core.keys import check_key
from simplicity_jax._src.core.programs import jit_for_recent
from simplicity_jax._src.objective.data import Batch, open_data
from simplicity_jax._src.objective.masks import select_weights
from simplicity_jax._src.objective.objective import (
    NON_FINITE_LOSS,
    LossFn,
    Objective,
    build_objective,
)
from simplicity_jax._src.objective.packing import PACKED
from simplicity_jax._src.objective.weighing import weigh

_MAX_WEIGHTS = 16
_GROUPS = 8  # independent populations, for the standard error
_LEVELS = 40
_KEPT = 0.7  # share of the volume that each level keeps
_MOVES = 24
_LEAST_DEPTH = 1e-6  # of the lowest loss that is resolved, over the highest
_DESCENT_STEPS = 200
Levels = Float[Array, " level"]


class VolumeResult(struct.PyTreeNode):
    """A fit of V(t) ~ t^llc (-log t)^(multiplicity - 1).

    Attributes:
      llc, stderr: the exponent and its Monte Carlo error.
      multiplicity: as given, or as fits best.
      thresholds: the levels t of the loss above its baseline.
      volumes: the share of the box below each.
      ok: false if the box holds a lower loss than its centre, or too few levels could be fitted.
    """

    llc: Scalar
    stderr: Scalar
    multiplicity: Int[Array, ""]
    thresholds: Levels
    volumes: Levels
    ok: Bool[Array, ""]

    def __repr__(self) -> str:
        shown = ("llc", "stderr", "multiplicity", "ok")
        return f"VolumeResult({', '.join(f'{name}={getattr(self, name)}' for name in shown)})"


def volume_llc(
    key: PRNGKeyArray,
    loss_fn: LossFn,
    params: Any,
    data: PyTree,
    *,
    radius: ArrayLike = 1.0,
    baseline: Literal["mode", "start"] = "mode",
    multiplicity: int | None = None,
    num_particles: int = 2048,
    mask: Any = None,
) -> VolumeResult:
    """Estimate lambda for up to 16 weights, with no temperature and no chain.

    Particles fill a box around the baseline. At each level those of highest loss are replaced by
    copies of the others, and all take random steps below the new threshold (subset simulation; Au
    and Beck, 2001). Every loss is over all the data.

    Args:
      key, loss_fn, params, data, mask: as for `estimate_llc`.
      radius: half the side of the box. The most singular minimum in the box decides the result.
      baseline: "mode" is the minimum that L-BFGS finds from w*, if that lies within `radius`.
        "start" is w* itself, and takes no gradient.
      multiplicity: the multiplicity, if it is known.
      num_particles: in each of eight independent populations.

    Example:
      >>> loss_fn = lambda w, batch: w[0] ** 2 + w[1] ** 4
      >>> result = sj.volume_llc(jax.random.key(0), loss_fn, jnp.zeros(2), jnp.zeros(1))
      >>> abs(float(result.llc) - (1 / 2 + 1 / 4)) < 0.02
      True
    """
    key, radius = check_key(key), check_positive("radius", radius)
    check_choice("baseline", baseline, ("mode", "start"))
    whole, _ = open_data(data, None, count_examples("data", plain_examples(data)))
    objective, _ = build_objective(loss_fn, params, select_weights(mask, params), whole)
    objective = weigh(objective, None, Batch())
    size = optax.tree.size(objective.origin)
    if size > _MAX_WEIGHTS:
        raise ValueError(
            f"volume_llc takes at most {_MAX_WEIGHTS} weights; params has {size}. Use estimate_llc."
        )
    known = multiplicity is not None
    candidates = (
        (check_count("multiplicity", multiplicity),) if known else tuple(range(1, size + 1))
    )
    particles = check_count("num_particles", num_particles, minimum=16)
    check_size(24, num_particles=particles)
    if (
        not is_traced(objective)
        and not jnp.isfinite(objective.losses(objective.origin, Batch())).all()
    ):
        raise ValueError(NON_FINITE_LOSS)
    centre = objective.origin[PACKED]
    if baseline == "mode" and (is_traced(objective) or _slope(objective).any()):
        centre = _descend(objective, radius)
    return _estimate(key, objective, centre, radius, particles, candidates)


@jit_for_recent
def _slope(objective: Objective) -> Float[Array, " weight"]:
    return objective.gradient(objective.origin, Batch())[1][PACKED]


@jit_for_recent
def _descend(objective: Objective, radius: Scalar) -> Float[Array, " weight"]:
    """The lowest point that L-BFGS visits in the box around w*."""
    origin, solver = objective.origin[PACKED], optax.lbfgs()
    start = objective.losses(objective.origin, Batch())

    def rise(position: Array) -> Scalar:
        return (objective.losses({PACKED: position}, Batch()) - start).mean()

    def step(carry: Any, _: None) -> tuple[Any, tuple[Array, Scalar]]:
        position, state = carry
        value, slope = jax.value_and_grad(rise)(position)
        move, state = solver.update(slope, state, position, value=value, grad=slope, value_fn=rise)
        return (position + move, state), (position, value)

    positions, rises = jax.lax.scan(step, (origin, solver.init(origin)), length=_DESCENT_STEPS)[1]
    inside = (jnp.abs(positions - origin) <= radius).all(1) & jnp.isfinite(rises)
    return positions[jnp.where(inside, rises, jnp.inf).argmin()]


@functools.partial(jit_for_recent, static_argnums=(4, 5))
def _estimate(
    key: PRNGKeyArray,
    objective: Objective,
    origin: Float[Array, " weight"],
    radius: Scalar,
    num_particles: int,
    candidates: tuple[int, ...],
) -> VolumeResult:
    baseline = objective.losses({PACKED: origin}, Batch())

    def excess(offsets: Float[Array, "particle weight"]) -> Float[Array, " particle"]:
        def one(offset: Array) -> Scalar:
            return (objective.losses({PACKED: origin + radius * offset}, Batch()) - baseline).mean()

        return jax.lax.map(one, offsets, batch_size=max(1, 2**20 // objective.data.n))

    shrink = functools.partial(_shrink, excess, (num_particles, origin.size))
    thresholds, highest, lowest = jax.lax.map(shrink, jax.random.split(key, _GROUPS))
    share = int(_KEPT * num_particles) / (num_particles + 1)
    log_volumes = jnp.arange(1, _LEVELS + 1) * math.log(share)

    # The first levels feel the box, and the last ones may be rounding error.
    rounding = jnp.finfo(origin.dtype).eps
    floor = jnp.maximum(300 * rounding * jnp.abs(baseline).mean(), 1e-12 * highest.max())
    resolved = (thresholds > floor).all(0)
    fitted = resolved & (jnp.arange(_LEVELS) >= resolved.sum() // 3)
    log_thresholds = jnp.log(jnp.where(fitted, thresholds / highest.max(), 0.5))
    fit = functools.partial(_fit, log_volumes, fitted)
    fit_each = jax.vmap(jax.vmap(fit, (None, 0)), (0, None))
    every_slope, misfits = fit_each(log_thresholds, jnp.array(candidates))
    # The lowest multiplicity, unless the populations agree that another fits better.
    worse = misfits - misfits[:, misfits.mean(0).argmin(), None]
    is_as_good = worse.mean(0) <= 2 * worse.std(0, ddof=1) / _GROUPS**0.5
    best = jnp.array(candidates)[is_as_good.argmax()]
    slopes = every_slope[:, is_as_good.argmax()]
    undecided = abs(every_slope.mean(0) - slopes.mean()).max(where=is_as_good, initial=0)
    # Where rounding ends the levels early, in volume and in loss, all that are left feel the box.
    is_deep = resolved[_LEVELS // 2] | (floor < _LEAST_DEPTH * highest.max())
    return VolumeResult(
        slopes.mean(),
        jnp.hypot(slopes.std(ddof=1) / _GROUPS**0.5, undecided / 2),
        best,
        jnp.median(thresholds, 0),
        jnp.exp(log_volumes),
        is_deep & (fitted.sum() >= 5) & (lowest.min() >= -floor) & jnp.isfinite(slopes).all(),
    )


def _shrink(
    excess: Callable[[Array], Array], shape: tuple[int, int], key: PRNGKeyArray
) -> tuple[Levels, Scalar, Scalar]:
    """The threshold of every level, and the highest and lowest loss seen."""
    survivors = int(_KEPT * shape[0])

    def level(state: tuple[Array, Array], key: PRNGKeyArray) -> tuple[tuple[Array, Array], Scalar]:
        order = jnp.argsort(state[1])
        threshold = state[1][order[survivors - 1]]

        def move(state: tuple[Array, Array], key: PRNGKeyArray) -> tuple[Any, None]:
            # Each weight draws its own scale, since the set is thin in some directions only.
            direction, scale = jax.random.uniform(key, (2, *shape), minval=-1)
            proposal = state[0] + direction * 10 ** (-5 * scale**2)
            values = excess(proposal)
            accept = (values <= threshold) & (jnp.abs(proposal) <= 1).all(1)
            return (
                jnp.where(accept[:, None], proposal, state[0]),
                jnp.where(accept, values, state[1]),
            ), None

        copy_key, move_key = jax.random.split(key)
        copies = jax.random.randint(copy_key, (shape[0] - survivors,), 0, survivors)
        rows = jnp.concatenate([order[:survivors], order[copies]])
        state = (state[0][rows], state[1][rows])
        return jax.lax.scan(move, state, jax.random.split(move_key, _MOVES))[0], threshold

    keys = jax.random.split(key, _LEVELS + 1)
    offsets = jax.random.uniform(keys[0], shape, minval=-1)
    values = excess(offsets)
    (_, last), thresholds = jax.lax.scan(level, (offsets, values), keys[1:])
    return thresholds, jnp.nanmax(values), last.min()


def _fit(
    log_volumes: Levels, fitted: Bool[Array, " level"], log_thresholds: Levels, multiplicity: Array
) -> tuple[Scalar, Scalar]:
    """The least-squares slope, and the residual."""
    y = log_volumes - (multiplicity - 1) * jnp.log(1 - log_thresholds)
    x, y = (jnp.where(fitted, v - v.mean(where=fitted), 0) for v in (log_thresholds, y))
    slope = (x * y).sum() / (x * x).sum()
    return slope, ((y - slope * x) ** 2).sum()
