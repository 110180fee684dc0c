"""The loss and its gradient at one position, over all the data or a large sample of batches."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from simplicity_jax._src.core.checks import Scalar
from simplicity_jax._src.core.control import Switch
from simplicity_jax._src.core.keys import as_key
from simplicity_jax._src.llc.gradients import LIBRARY_KEY, Query
from simplicity_jax._src.llc.preparation.survey import AT_ANCHOR, Survey
from simplicity_jax._src.llc.stages import Ask, Stage, State, Tape, Turn, repeat
from simplicity_jax._src.llc.target import Target
from simplicity_jax._src.objective.data import Batch, Data
from simplicity_jax._src.objective.model import Weights


class Sums(NamedTuple):
    position: Weights
    gradient: Weights
    table: Float[Array, "batch rows"]  # of losses


class Pass(NamedTuple):
    """Which batches a pass takes. They are the same in every pass."""

    num_batches: int
    exact: bool  # they hold every example once; otherwise they are random
    num_losses: int  # that one batch gives

    def batches(
        self, data: Data, numbers: Int[Array | np.ndarray, " count"]
    ) -> tuple[Batch, Float[Array, "count batch"]]:
        """With each example's share of the mean, which is 0 past the last batch."""
        numbers, size = jnp.asarray(numbers)[:, None], data.batch_size
        is_real = jnp.broadcast_to(numbers < self.num_batches, (len(numbers), size))
        if not self.exact:
            keys = jax.vmap(jax.random.fold_in, (None, 0))(as_key(LIBRARY_KEY + 1), numbers[:, 0])
            return jax.vmap(data.draw)(keys), is_real / (self.num_batches * size)
        # Like a chain's, each batch reaches across the data. Example 0 fills the gaps.
        rows = numbers + data.num_batches * np.arange(size, dtype=np.int32)
        is_example = (rows < data.n) & (numbers < data.num_batches)
        if self.num_losses == size:
            shares = is_example / data.n
        else:  # a mean cannot leave those out, so one more batch, of only that example, does
            filling = (data.num_batches * size - data.n) / size
            shares = is_real * jnp.where(numbers < data.num_batches, 1, -filling) / data.n
        return Batch(None if data.whole else jnp.where(is_example, rows, 0)), shares

    def mean(self, data: Data, table: Float[Array, "batch rows"]) -> Scalar:
        shares = self.batches(data, np.arange(self.num_batches, dtype=np.int32))[1]
        return (shares.reshape(*table.shape, -1).sum(2) * table).sum()

    def tape(self, width: int, gate: str) -> Tape:
        """Fills the part "sums", whose position is set."""
        return [repeat(_adding(self), -(-self.num_batches // width), gate)]

    def first(self, width: int) -> Tape:
        """At w*."""
        begin, end = _ends(self)
        return [repeat(begin, 1, "pass"), *self.tape(width, "pass"), repeat(end, 1, "pass")]


def plan_pass(data: Data, num_losses: int, num_steps: int, nbeta: Any) -> Pass:
    """A sample of N examples shifts the mode by nbeta / N of the estimate, so it aims at 2%."""
    if data.indexed and data.num_batches <= 2 * num_steps:
        has_filling = num_losses != data.batch_size and data.n % data.batch_size != 0
        return Pass(data.num_batches + has_filling, True, num_losses)
    wanted = 4 * data.n if isinstance(nbeta, jax.core.Tracer) else 50 * nbeta
    return Pass(min(int(-(-wanted // data.batch_size)), num_steps), False, num_losses)


@functools.cache
def _adding(plan: Pass) -> Stage:
    def numbers(turn: Turn) -> Int[Array, " chain"]:
        return turn.cue.step * turn.width + np.arange(turn.width, dtype=np.int32)

    def next_batches(turn: Turn, target: Target, sums: Sums) -> Query:
        positions = jax.tree.map(
            lambda w: jnp.broadcast_to(w, (turn.width, *w.shape)), sums.position
        )
        return Query(positions, *plan.batches(target.problem.data, numbers(turn)))

    def add_batches(turn: Turn, target: Target, sums: Sums) -> State:
        (found,) = turn.of_round
        gradient = jax.tree.map(lambda total, g: total + g.sum(0), sums.gradient, found.gradient)
        table = sums.table.at[numbers(turn)].set(found.losses, mode="drop")
        return {"sums": Sums(sums.position, gradient, table)}

    return Stage(add_batches, (Ask(next_batches),), ("target", "sums"), owns="sums")


@functools.cache
def _ends(plan: Pass) -> tuple[Stage, Stage]:
    def begin_pass(turn: Turn, target: Target, survey: Survey) -> State:
        table = jnp.zeros((plan.num_batches, plan.num_losses), turn.answers[0].losses.dtype)
        return {"sums": Sums(target.anchor, optax.tree.zeros_like(target.anchor), table)}

    def end_pass(turn: Turn, target: Target, survey: Survey, sums: Sums) -> State:
        data = target.problem.data
        tabled: Any = False
        if plan.exact:
            # Where an example's loss depends on its batch, a looked-up baseline would be wrong.
            looked_up = target.replace(table=sums.table).looked_up(turn.draw.batch)
            matches = jnp.allclose(looked_up, turn.answers[0].losses, 1e-5, 1e-3 / target.nbeta)
            tabled = data.whole or (plan.num_losses == data.batch_size and matches)
        found = {
            "finite_loss": jnp.isfinite(sums.table).all(),
            "finite_gradient": target.problem.finite_arrays(sums.gradient),
            "loss": plan.mean(data, sums.table) if plan.exact else survey.loss,
        }
        known = {"slope": sums.gradient, "table": sums.table, "tabled": Switch(tabled)}
        return {"target": known, "survey": found}

    begin = Stage(begin_pass, (AT_ANCHOR,), owns="sums")
    return begin, Stage(end_pass, (AT_ANCHOR,), ("target", "survey", "sums"))
