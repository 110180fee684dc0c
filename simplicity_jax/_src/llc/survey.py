"""What the values of the loss alone say: the arrays' sizes, the regime's yardsticks, and rounding.

Everything here compares the loss at two points, on the same batches, through one compiled function.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float

from simplicity_jax._src.core.checks import Scalar
from simplicity_jax._src.core.control import repeat_while, vary_like
from simplicity_jax._src.llc.layout import Layout
from simplicity_jax._src.llc.plan import Plan
from simplicity_jax._src.objective.data import Batch, fill
from simplicity_jax._src.objective.model import Weights
from simplicity_jax._src.objective.objective import Objective
from simplicity_jax._src.objective.passes import fold_over_data
from simplicity_jax._src.samplers.noise import draw_noise

_WIDTH = 16  # batches in one call
_EXAMPLES_FOR_FALL = 1024
_CHEAP_PASS = 2**32  # operations
# The share of |L(0) - L(w*)| by which noise of an array's size raises the loss.
_MATTERS_FROM = 1e-3
_TRIES, _GROWTH = 4, 100  # of that size: from 1e-4 of a typical weight to 100 of them
_FEWEST_PAIRS, _MOST_PAIRS, _WANTED_ERROR = 4, 64, 0.05

Sizes = Float[Array, " array"]  # in the order of `model.array_names`
Pairs = Float[Array, "2 batch loss"]  # at the centre, and after the move


class Move(NamedTuple):
    """From a centre, part of the way to another point, and then by random signs."""

    along: Any = 0.0
    sizes: Any = 0.0  # of the signs, for each array
    jolt: Any = 0.0  # and in proportion to each weight
    seed: Any = 0.0  # of the signs
    scale: Any = 1.0  # of all trainable weights, frozen ones too


class Extent(NamedTuple):
    sizes: Sizes  # each array's root mean square
    shares: Sizes  # of each array's entries that move
    typical: Scalar  # the root mean square of all trainable weights
    norm: Scalar  # of the weights that move
    dimension: Scalar


class Drop(NamedTuple):
    loss: Scalar  # L(w*)
    loss_stderr: Scalar
    drop: Scalar  # L(w*) - L(mode)
    drop_stderr: Scalar


class Survey:
    def __init__(self, plan: Plan, objective: Objective) -> None:
        self.objective, self._plan, self._xp = objective, plan, jnp if plan.traced else np
        self._width = 1 if plan.feed or objective.data.whole else _WIDTH
        self.moving = self._on_host(objective.moving)
        self.extent: Extent = self._on_host(plan.layout.call(_extent, objective.without_loss()))

    @property
    def is_exact(self) -> bool:
        """Whether `drop` takes all the data."""
        data = self.objective.data
        return data.indexed and data.num_batches <= self._most_batches

    def fall(self) -> Scalar:
        """L(0) - L(w*), with every trainable weight zero in L(0). NaN unless L(w*) is finite."""
        count = int(np.clip(_EXAMPLES_FOR_FALL // self.objective.data.batch_size, 1, self._width))
        here, zero = self._compare(self.objective.origin, Move(scale=0.0), count=count)[:, :count]
        fall, rounding = (zero - here).mean(), 4 * self.objective.resolution * abs(here).mean()
        fall = self._xp.where(abs(fall) > rounding, fall, 0)
        return self._xp.where(self._xp.isfinite(here).all(), fall, np.nan)

    def drop(self, mode: Weights, roughly: bool = False) -> Drop:
        """On all the data if that costs no more than a run; else on a sample, with its error."""
        data, xp = self.objective.data, self._xp

        def visit(sums: Any, batches: Batch, shares: Any) -> Any:
            count = (shares.sum(1) > 0).sum()
            here, there = self._call(self.objective.origin, mode, Move(along=1.0), batches, count)
            shares = shares.reshape(*here.shape, -1).sum(2)
            values = xp.stack([here, here - there])
            means = xp.where(shares > 0, values * shares, 0).sum(2)
            return sums + xp.stack([means.sum(1), (means**2).sum(1)]).astype(sums.dtype)

        sums = vary_like(xp.zeros((2, 2), float), (self.objective, mode))
        if self.is_exact and not roughly:
            how: Any = {"per_example": self._plan.num_losses == data.batch_size}
            how |= {"width": self._width, "traced": self._plan.traced}
            (loss, drop), _ = fold_over_data(visit, sums, data, self._plan.feed, **how)
            return Drop(loss, 0 * loss, drop, 0 * drop)
        calls = 1 if roughly else -(-self._most_batches // self._width)
        count = calls * self._width
        shares = np.full((self._width, data.batch_size), 1 / (count * data.batch_size))

        def sample(carry: Any) -> Any:
            return carry[0] + 1, visit(carry[1], self._batches(carry[0] * self._width), shares)

        _, (means, squares) = repeat_while(
            lambda x: x[0] < calls, sample, (0, sums), (self.objective, mode)
        )
        errors = xp.sqrt(abs(count * squares - means**2) / max(count - 1, 1))
        return Drop(means[0], errors[0], means[1], errors[1])

    def prior_rise(self, centre: Weights, gamma: Scalar, enough: Scalar) -> Scalar:
        """The mean rise of the loss if only the localization held the chains.

        Once it is surely above `enough`, more digits decide nothing.
        """
        xp = self._xp

        def add(sums: Any) -> Any:
            rise = self._curve(centre, Move(sizes=gamma**-0.5, seed=sums[0]))
            rise = xp.where(xp.isnan(rise), np.inf, rise)
            return sums + xp.stack([1 + 0 * gamma, rise, rise**2])

        def goes_on(sums: Any) -> Any:
            count, (mean, square) = sums[0], sums[1:] / xp.maximum(sums[0], 1)
            error = xp.sqrt(abs(square - mean**2) / xp.maximum(count - 1, 1))
            is_open = (error > _WANTED_ERROR * mean) & (mean - 2 * error < enough)
            return (count < _FEWEST_PAIRS) | (is_open & (count < _MOST_PAIRS))

        count, total, _ = repeat_while(
            goes_on, add, xp.zeros(3, float), (self.objective, centre, gamma)
        )
        return total / count

    def steep_rise(self, gamma: Scalar) -> Scalar:
        """What one draw of `prior_rise` has beyond a parabola."""
        origin, reaches = self.objective.origin, np.array([1, 0.5])
        far, near = self._each(lambda x: self._curve(origin, Move(sizes=x * gamma**-0.5)), reaches)
        return self._xp.where(far > 4.1 * near, far - 4 * near, 0)

    def rounding(self, cold: Weights, hot: Weights) -> Scalar:
        """By how much rounding may shift the mean loss of a chain against row 0's."""
        xp, resolution = self._xp, self.objective.resolution
        # Just beside row 0 every rounding falls anew, and the true rise is next to nothing.
        near = [Move(along=x / 64) for x in (1, -1, 2, -2)]
        jolted = [Move(jolt=8 * x * resolution) for x in (1, -1)]
        moves = jax.tree.map(lambda *x: np.array(x), Move(along=1.0), *near, *jolted)
        pairs = self._each(lambda move: self._compare(cold, move, hot)[:, 0], moves)
        rises = (pairs[:, 1] - pairs[:, 0]).mean(1)
        # These weights cancel a parabola, and leave a kink 1/64 of its rise.
        frozen = abs(2 * (rises[1] + rises[2]) - (rises[3] + rises[4]) / 2) / 3
        blur = abs(rises[5] + rises[6]) / 2 * 0.75**2 / (12 * 8**2)
        unchanged = xp.where(pairs[0, 0] == pairs[0, 1], abs(pairs[0, 0]), 0).mean()
        return frozen + blur + resolution * unchanged / 2

    def is_quadratic_in_each_array(self) -> Bool[Array, ""]:
        xp = self._xp

        def curves_further(array: Any) -> Any:
            losses, rounding = self._along(array)
            steps = xp.diff(losses.mean(1))
            return ~(abs(xp.diff(steps, 2)[0]) <= 1e-3 * abs(steps).sum() + rounding)

        return ~self._find(curves_further, self.moving, stops_at_first=True).any()

    def changes_with(self, arrays: Bool[Array, " array"]) -> Bool[Array, " array"]:
        def changes(array: Any) -> Any:
            losses, rounding = self._along(array)
            return abs(losses[3] - losses[0]).mean() > rounding / 2

        return self._find(changes, arrays, stops_at_first=False)

    def own_sizes(self, fall: Scalar) -> Sizes:
        """What a relative localization is measured in: each array's root mean square.

        An array that is so near zero that it has no size of its own takes the size from which it
        matters to the loss. Both rescale as the array does.
        """
        xp, (own, shares, typical, _, _) = self._xp, self.extent
        places = np.arange(len(own))

        def due(carry: Any) -> Any:
            return self.moving & (places >= carry[0])

        def try_next(carry: Any) -> Any:
            _, tries, growth, sizes = carry
            array = due(carry).argmax()
            tried = (places == array) * growth * xp.maximum(own, 1e-4 * typical)
            rise = abs(self._curve(self.objective.origin, Move(sizes=tried)))
            factor = xp.sqrt(_MATTERS_FROM * abs(fall) * shares[array] / rise)
            is_over = (factor < 3) | xp.isnan(factor) | (tries == _TRIES)
            return (
                array + is_over,
                xp.where(is_over, 1, tries + 1),
                xp.where(is_over, 1, growth * xp.minimum(factor, _GROWTH)),
                xp.maximum(sizes, xp.where(factor < 3, factor * tried, 0)),
            )

        start = 0, 1, xp.ones((), own.dtype), own
        return repeat_while(lambda x: due(x).any(), try_next, start, self.objective)[3]  # type: ignore[no-any-return]

    @property
    def _most_batches(self) -> int:
        cheap = _CHEAP_PASS / max(self._plan.work * self.objective.data.batch_size, 2**16)
        return int(max(min(self._plan.schedule.num_steps, 1024), cheap))

    def _find(
        self, test: Callable[[Any], Any], arrays: Bool[Array, " array"], stops_at_first: bool
    ) -> Bool[Array, " array"]:
        """Those of the `arrays` that pass the test, which takes one as a mask."""
        places = np.arange(len(arrays))

        def try_next(carry: Any) -> Any:
            is_this = places == (due := carry[0]).argmax()
            passes = test(is_this)
            return due & ~is_this & ~(passes & stops_at_first), carry[1] | (is_this & passes)

        start = arrays, np.zeros(len(places), bool)
        return repeat_while(lambda x: x[0].any(), try_next, start, self.objective)[1]  # type: ignore[no-any-return]

    def _along(self, array: Bool[Array, " array"]) -> tuple[Float[Array, "4 loss"], Scalar]:
        """Losses, and their rounding, as one array moves as far as a gamma of 1 would let it."""
        xp, (own, _, typical, _, _) = self._xp, self.extent
        jitter = 0.3 * xp.where(own > 0, own, xp.where(typical > 0, typical, 1))

        def losses_at(reach: Scalar) -> Array:
            move = Move(sizes=jitter + reach * array * xp.maximum(own, 1))
            return self._compare(self.objective.origin, move)[1, 0]

        losses = self._each(losses_at, np.array([-0.7, -0.1, 0.5, 1.1]))
        return losses, 8 * self.objective.resolution * abs(losses).mean(1).sum()

    def _curve(self, centre: Weights, move: Move) -> Scalar:
        """The rise on either side of the centre, between which its slope cancels."""

        def rise(sign: Scalar) -> Scalar:
            here, there = self._compare(centre, move._replace(sizes=sign * move.sizes))[:, 0]
            return (there - here).mean()

        return self._each(rise, np.array([1.0, -1.0])).mean()

    def _compare(self, centre: Weights, move: Move, other: Any = None, count: int = 1) -> Pairs:
        batches = self._batches(move.seed)
        return self._call(centre, centre if other is None else other, move, batches, count)

    def _call(
        self, centre: Weights, other: Weights, move: Move, batches: Batch, count: Any
    ) -> Pairs:
        xp, like = self._xp, self.extent.sizes
        move = Move(
            *(xp.asarray(x, like.dtype) for x in move._replace(sizes=move.sizes + 0 * like))
        )
        given = self.objective, centre, other, move, batches, xp.asarray(count, np.int32)
        return self._on_host(self._plan.layout.call(_compare, *given, seldom=False))

    def _batches(self, number: Any) -> Batch:
        """The same for every model: a row from each of equal stretches of the data, never twice."""
        data, xp = self.objective.data, self._xp
        turns = xp.asarray(number, np.int32) + np.arange(self._width, dtype=np.int32)[:, None]
        if not data.indexed:
            return Batch(key=xp.tile(turns, 2).astype(np.uint32))
        if data.whole:
            return Batch()
        edges = (np.arange(data.batch_size + 1) * data.n // data.batch_size).astype(np.int32)
        offsets = np.random.default_rng(0).integers(np.diff(edges), dtype=np.int32)
        return fill(self._plan.feed, Batch(edges[:-1] + (offsets + turns) % np.diff(edges)))

    def _each(self, fn: Any, rows: Any) -> Array:
        if self._plan.traced:
            return jax.lax.map(fn, rows)  # type: ignore[no-any-return]
        leaves, tree = jax.tree.flatten(rows)
        found = [fn(jax.tree.unflatten(tree, row)) for row in zip(*leaves, strict=True)]
        return np.stack(found)  # type: ignore[return-value]

    def _on_host(self, tree: Any) -> Any:
        return tree if self._plan.traced else jax.device_get(tree)


def _extent(layout: Layout, objective: Objective) -> Extent:
    model, origin = objective.model, objective.origin
    every = origin, objective.frozen_weights
    sizes = jnp.sqrt(objective.means(jax.tree.map(jnp.square, origin)))
    found = Extent(
        sizes,
        objective.means(model.masked(optax.tree.ones_like(origin)))
        if model.masks
        else 1 + 0 * sizes,
        optax.tree.norm(every) / float(optax.tree.size(every)) ** 0.5,
        optax.tree.norm(model.masked(origin)),
        jnp.asarray(model.dimension),
    )
    return layout.placement.gather(jax.tree.map(lambda x: x.astype(sizes.dtype), found))  # type: ignore[no-any-return]


def _compare(
    layout: Layout,
    objective: Objective,
    centre: Weights,
    other: Weights,
    move: Move,
    batches: Batch,
    count: Array,
) -> Pairs:
    signs = draw_noise(jax.random.key(move.seed.astype(np.int32)), centre, "rademacher")
    moves = jax.tree.map(
        lambda w, far, size, z: move.along * (far - w) + (size + move.jolt * w) * z,
        centre,
        other,
        objective.spread(move.sizes),
        signs,
    )

    def evaluate(i: Array, losses: Pairs) -> Pairs:
        side, place = i % 2, i // 2
        scale = jnp.where(side, move.scale, 1)
        shrink = lambda w: (scale * w).astype(w.dtype)  # noqa: E731
        point = jax.tree.map(
            lambda w, d: shrink(jnp.where(side, w + d, w).astype(w.dtype)), centre, moves
        )
        model = objective.model.replace(weights=jax.tree.map(shrink, objective.origin))
        scaled = objective.replace(model=model).with_frozen(
            jax.tree.map(shrink, objective.frozen_weights)
        )
        return losses.at[side, place].set(
            scaled.losses(point, jax.tree.map(lambda x: x[place], batches))
        )

    first = jax.eval_shape(objective.losses, centre, jax.tree.map(lambda x: x[0], batches))
    width = max(map(len, jax.tree.leaves(batches)), default=1)
    blank = vary_like(
        jnp.zeros((2, width, *first.shape), first.dtype), (objective, centre, other, move)
    )
    return layout.placement.gather(jax.lax.fori_loop(0, 2 * count, evaluate, blank))  # type: ignore[no-any-return]
