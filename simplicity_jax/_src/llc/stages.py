"""The work of an estimate as data: a tape of stages, each of which asks for gradients.

XLA compiles a function again at every place that calls it. So no stage calls the model. It says
where it wants gradients, and `run/` takes them all at one place and hands them back.
"""

from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int, PyTree

from simplicity_jax._src.core.keys import as_key
from simplicity_jax._src.llc.gradients import INSPECT, Draw
from simplicity_jax._src.llc.target import Answer

BLOCK = 25  # the most steps in one compiled loop
NO_SLOT = 2**30  # past the end of every record
State = dict[str, PyTree]  # its parts, by name


class Cue(NamedTuple):
    """The numbers that go with one row of a tape."""

    step: Any = 0
    count: Any = 1  # of steps; only a stage that `moves` takes more than one
    slot: Any = NO_SLOT  # in the record
    first_chain: Any = 0
    spread: Any = 0  # 1 where a round holds different chains, and 0 where it holds copies of one
    burn_in: Any = 0
    num_steps: Any = 0
    release: Any = 1  # how many times too strong the localization starts
    temperature: Any = 1


class Turn(NamedTuple):
    """What a stage is given, beside the parts of the state that it reads."""

    cue: Cue
    draw: Draw
    answers: tuple[Answer, ...]  # to its asks; `where` gets those so far, and only for a chain
    along: Any = 0.0  # of the ask that is being located
    is_between_steps: bool = False
    width: int = 1  # of a round
    of_round: tuple[Answer, ...] = ()  # the answers with a leading axis of that length

    @property
    def key(self) -> Array:
        return as_key(self.draw.key)


class Ask(NamedTuple):
    """One gradient. `where(turn, *parts)` gives a position, or a whole `Query`."""

    where: Callable[..., Any] | Literal["walker", "anchor"] = "walker"
    second_batch: bool = False
    paired: bool = False  # whether to measure against the anchor
    coarse: bool = False  # whether it only steers, so that TF32 products may do
    zeroed: bool = False  # whether the weights that `mask` freezes are zero
    along: float = 0.0  # for `where`, so that points on one line share its program


class Stage(NamedTuple):
    """`then(turn, *parts)` gets the answers to `asks`, and the parts that `reads` names.

    A stage of chains reads the target, a team and its walkers, and is written for one chain. It
    gives the new walker, or None, and what to record. Any other stage gives the parts that change;
    of a part that is given as a dict, only those fields change.
    """

    then: Callable[..., Any]
    asks: tuple[Ask, ...] = ()
    reads: tuple[str, ...] = ("target", "survey")
    owns: str | None = None  # a part that it makes anew or, if it reads it, rewrites in place
    of_chains: bool = False
    moves: bool = False  # `then` is the sampler's step
    frequent: bool = False  # worth a program of its own, with the gradient inside
    stream: int = INSPECT
    log: str | None = None  # the name in the record

    @property
    def runs_sampler(self) -> bool:
        """A sampler may call the loss itself. No other stage is given the loss or the examples."""
        return self.of_chains and self.owns is not None


class Section(NamedTuple):
    """Rows of a tape. They are skipped from the moment that the survey's `gate` is closed."""

    stages: tuple[Stage, ...]
    rows: Int[np.ndarray, "row field"]  # the index of a stage, and its cue
    gate: str | None = None


Tape = list[Section]


def section(rows: Iterable[tuple[Stage, Cue]], gate: str | None = None) -> Section:
    stages: dict[Stage, int] = {}
    table = [(stages.setdefault(stage, len(stages)), *cue) for stage, cue in rows]
    return Section(tuple(stages), np.array(table, np.int32).reshape(-1, 1 + len(Cue())), gate)


def repeat(stage: Stage, count: int = 1, gate: str | None = None, **cue: int) -> Section:
    """With the steps 0 to `count` - 1."""
    rows = np.tile(np.array((0, *Cue(**cue)), np.int32), (count, 1))
    rows[:, 1] += np.arange(count, dtype=np.int32)
    return Section((stage,), rows, gate)


def needed_by(tape: Tape) -> set[str]:
    """The parts that it reads before it has made them anew."""
    needed: set[tuple[str, str | None]] = set()
    for stages, _, gate in reversed(tape):  # under another gate, the maker may be skipped
        for stage in reversed(stages):
            needed = needed - {(stage.owns, gate)} | {(name, gate) for name in stage.reads}
    return {name for name, _ in needed}


def first(chains: PyTree) -> PyTree:
    """Where all chains of a round do the same, the first one speaks for them on every device."""
    return jax.tree.map(lambda x: x[0], chains)
