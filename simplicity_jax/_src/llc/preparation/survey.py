"""What is learnt of the loss before the chains start, beginning with a first look at w*."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from simplicity_jax._src.core.checks import Scalar
from simplicity_jax._src.core.control import Switch
from simplicity_jax._src.llc.stages import Ask, Stage, State, Turn
from simplicity_jax._src.llc.target import Target
from simplicity_jax._src.objective.model import Weights
from simplicity_jax._src.samplers.noise import draw_noise

Flag = Bool[Array, ""]
Flags = Bool[Array, " array"]  # in the order of `model.array_names`
GATES = "shape", "pass", "trial", "relative", "size", "walk", "rung", "first rung", "longer rung"
GATES += "stiffness", "direction", "descent", "prior"  # type: ignore[assignment]


class Mean(NamedTuple):
    """Of the values so far."""

    count: Any
    total: Any
    squares: Any

    def add(self, value: Any) -> "Mean":
        value = jnp.asarray(value, self.total.dtype)
        return Mean(self.count + 1, self.total + value, self.squares + value**2)

    @property
    def value(self) -> Any:
        return self.total / self.count

    @property
    def stderr(self) -> Any:
        return (abs(self.squares / self.count - self.value**2) / (self.count - 1)) ** 0.5

    def emptied(self) -> "Mean":
        return Mean(*map(jnp.zeros_like, self))


class Survey(struct.PyTreeNode):
    gates: dict[str, Flag]  # which sections of the tape are due
    wishes: dict[str, Any]  # of the plan
    moved: Flags
    finite_gradient: Flags
    forceless: Flags  # the loss changes with these arrays, and their gradient is zero
    finite_loss: Flag
    is_still: Flag  # every batch's gradient at w* is only rounding
    scale_free: Flag  # the loss is quadratic in each array, so its minimum reaches any distance
    cursor: Int[Array, ""]  # the array that is being examined
    fall: Mean  # L(0) - L(w*), with every trainable weight zero in L(0)
    prior: Mean  # of the trace under the localization alone
    loss: Scalar  # L(w*), or NaN if no pass was made over all the data
    drop: Scalar  # nbeta (L(w*) - L(anchor))
    mode_error: Scalar  # by how much the last part of the descent changed that
    least_estimate: Scalar  # roughly, from the curvatures that the search for stiffness met


def new_survey(moved: Any, dtype: Any, wishes: dict[str, Any], opened: set[str]) -> Survey:
    no, zero = np.zeros(np.shape(moved), bool), dtype.type(0)
    gates: Any = {name: np.bool_(name in opened) for name in GATES}
    empty, flags = Mean(zero, zero, zero), (np.True_, np.False_, np.True_)
    given: Any = moved, ~no, no, *flags, np.int32(0), empty, empty, zero + np.nan
    return Survey(gates, wishes, *given, zero, zero, zero)  # type: ignore[call-arg]


def next_array(flags: Flags, after: Any = -1) -> tuple[Int[Array, ""], Flag]:
    """The first that is flagged, and whether there is one."""
    left = flags & (np.arange(len(flags)) > after)
    return left.argmax().astype(np.int32), left.any()


def signs(turn: Turn, target: Target, sizes: Float[Array, " array"], number: int = 0) -> Weights:
    """Random signs, times a size for each array."""
    noise = draw_noise(jax.random.fold_in(turn.key, number), target.origin, "rademacher")
    return target.masked(optax.tree.mul(noise, target.problem.spread(sizes)))


def own_sizes(target: Target) -> tuple[Float[Array, " array"], Scalar]:
    """The root mean square of each array, and that of all the trainable weights."""
    problem, weights = target.problem, (target.origin, target.problem.frozen_weights)
    squares = problem.means(jax.tree.map(jnp.square, target.origin))
    overall = optax.tree.norm(weights) / float(optax.tree.size(weights)) ** 0.5
    return jnp.sqrt(squares), overall.astype(squares.dtype)


def _nudged(turn: Turn, target: Target, survey: Survey) -> Weights:
    noise = draw_noise(turn.key, target.origin, "rademacher")
    return jax.tree.map(lambda w, z: w + 2 * jnp.finfo(w.dtype).eps * w * z, target.origin, noise)


def _glance(turn: Turn, target: Target, survey: Survey) -> State:
    """Whether batches differ, and w* has a slope, by more than rounding the weights gives."""
    (here, again, nudged), wishes = turn.answers, survey.wishes

    def gap(other: Weights) -> Scalar:
        return optax.tree.norm(optax.tree.sub(here.gradient, other))

    rounding = 10 * gap(nudged.gradient)
    is_noisy = gap(again.gradient) > rounding
    is_still = ~is_noisy & ~(optax.tree.norm(here.gradient) > rounding)
    corrected = target.corrected.both(wishes["must correct"] | is_noisy)
    finite_gradient = target.problem.finite_arrays(here.gradient)
    finite_loss = jnp.isfinite(here.losses).all()
    cursor, _ = next_array(survey.moved)
    gates = {"pass": wishes["exact pass"] | corrected | (wishes["mode"] & ~is_still)}
    gates = {
        name: is_due & finite_loss & finite_gradient.all()
        for name, is_due in (survey.gates | gates).items()
    }
    found = {"finite_loss": finite_loss, "finite_gradient": finite_gradient, "is_still": is_still}
    return {
        "target": {"corrected": target.corrected if corrected is False else Switch(corrected)},
        "survey": found | {"gates": gates, "cursor": cursor},
    }


def _zeros(turn: Turn, target: Target, survey: Survey) -> Weights:
    return optax.tree.zeros_like(target.origin)


def _add_fall(turn: Turn, target: Target, survey: Survey) -> State:
    """Example by example, since a loss can vary by more than it falls."""
    at_zero, here = (answer.losses for answer in turn.answers)
    fall, rounding = (at_zero - here).mean(), 4 * target.problem.resolution * abs(here).mean()
    return {"survey": {"fall": survey.fall.add(jnp.where(abs(fall) <= rounding, 0, fall))}}


def _on_line(turn: Turn, target: Target, survey: Survey) -> Weights:
    """Near w*, with one array moved as far as a plain gamma of 1 would let it go."""
    move = _far_move(turn, target, survey)
    return optax.tree.add_scale(_jittered(turn, target), turn.along, move)


def _jittered(turn: Turn, target: Target) -> Weights:
    own, overall = own_sizes(target)
    sizes = jnp.where(own > 0, own, jnp.where(overall > 0, overall, 1))
    return optax.tree.add(target.origin, signs(turn, target, 0.3 * sizes))


def _far_move(turn: Turn, target: Target, survey: Survey) -> Weights:
    own = own_sizes(target)[0]
    return signs(turn, target, (np.arange(len(own)) == survey.cursor) * jnp.maximum(own, 1), 1)


def _examine_array(turn: Turn, target: Target, survey: Survey) -> State:
    """By values and gradients alone, so that it does not matter how the loss is written."""
    (_, before, after), problem = turn.answers, target.problem
    move = _far_move(turn, target, survey)
    slopes = [1.5 * target.inner(move, end.gradient) for end in (before, after)]
    rise = (after.losses - before.losses).mean()
    rounding = 8 * problem.resolution * (abs(after.losses) + abs(before.losses)).mean()
    # The trapezoid rule is exact for a quadratic alone.
    miss = abs(rise - (slopes[0] + slopes[1]) / 2)
    scale_free = survey.scale_free & (miss <= 1e-3 * (abs(slopes[0]) + abs(slopes[1])) + rounding)
    silent = jnp.stack([problem.sums(jax.tree.map(abs, x.gradient)) == 0 for x in turn.answers])
    is_this = np.arange(len(survey.moved)) == survey.cursor
    changes = abs(after.losses - before.losses).mean() > rounding
    forceless = survey.forceless | (is_this & silent.all(0) & changes)
    cursor, goes_on = next_array(survey.moved & (scale_free | silent[0]), survey.cursor)
    found = {"scale_free": scale_free, "forceless": forceless, "cursor": cursor}
    return {"survey": found | {"gates": {"shape": goes_on}}}


AT_ANCHOR = Ask("anchor")
GLANCE = Stage(_glance, (AT_ANCHOR, Ask("anchor", second_batch=True), Ask(_nudged)))
ADD_FALL = Stage(_add_fall, (Ask(_zeros, zeroed=True), AT_ANCHOR))
EXAMINE_ARRAY = Stage(_examine_array, tuple(Ask(_on_line, along=x) for x in (0.0, -0.5, 1.0)))
