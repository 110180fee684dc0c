"""What can happen to one chain, and the random numbers for it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from simplicity_jax._src.core.checks import Scalar, is_float
from simplicity_jax._src.core.keys import KeyWords, as_key
from simplicity_jax._src.llc.chains.inspection import Part, Subject
from simplicity_jax._src.llc.chains.schedule import Segment
from simplicity_jax._src.llc.target import LocalView, Target
from simplicity_jax._src.objective.data import Batch, Data
from simplicity_jax._src.objective.model import Weights
from simplicity_jax._src.samplers.base import Sampler

# Each use of randomness has its own stream, keyed by chain and step alone, so that layout,
# chunking and resuming never change a chain.
INIT, STEP, ADAPT, INSPECT = range(4)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Static:
    value: Any


class Problem(struct.PyTreeNode):
    """Everything that the chains share."""

    key: KeyWords
    target: Target
    sampler: Sampler
    observables: dict[str, jax.tree_util.Partial]
    lengths: Static | tuple[Int[Array, ""], Int[Array, ""]]  # burn_in and num_steps
    # JAX 0.10 takes two dataclasses of one shape for equal, and can run one's program on the other.
    sampler_type: type = struct.field(pytree_node=False)


class Walker(NamedTuple):
    position: Weights
    state: PyTree


class Ticket(NamedTuple):
    """The randomness of one move."""

    key: KeyWords
    batches: tuple[Batch, ...]


class Log(NamedTuple):
    """What a move has to record."""

    evaluations: Scalar | None = None
    excess: Scalar | None = None
    baseline: Scalar | None = None
    inspection: dict[str, Scalar] | None = None
    observables: dict[str, PyTree] | None = None


Move = Callable[[Sampler, PRNGKeyArray, Walker, LocalView], tuple[Walker, Log]]


def draw_tickets(
    block: int, shared: tuple[KeyWords, Data, Segment, Any], index: Int[Array, ""]
) -> tuple[Ticket, Ticket, Ticket]:
    """For the move before a segment, for `block` steps, and for the inspection after them.

    They are drawn together, since hashing a key costs as much as a small model's step.
    """
    words, data, segment, first_stream = shared
    counters = jnp.append(
        4 * (segment.start + np.arange(block, dtype=np.int32)) + STEP,
        jnp.stack([4 * segment.start + first_stream, 4 * segment.stop + INSPECT]),
    )
    chain_key = jax.random.fold_in(as_key(words), index)
    keys = jax.vmap(lambda i: jax.random.split(jax.random.fold_in(chain_key, i), 3))(counters)
    batches = jax.vmap(data.draw)(jnp.concatenate([keys[:, 1], keys[block:, 2]]))

    def ticket(*slots: Any) -> Ticket:
        picked = tuple(jax.tree.map(lambda x, i=slot: x[i], batches) for slot in slots)
        return Ticket(jax.random.key_data(keys)[slots[0], 0], picked)

    steps = ticket(slice(block) if block > 1 else 0)
    return ticket(block, block + 2), steps, ticket(block + 1, block + 3)


def init(sampler: Sampler, key: Any, walker: Walker, local: LocalView) -> tuple[Walker, Log]:
    # Python numbers in a state would change type after one step, and compile everything twice.
    state = jax.tree.map(
        lambda x: jnp.asarray(x, jnp.result_type(x)) if jax.typeof(x).weak_type else x,
        sampler.init(key, walker.position, local),
    )
    return Walker(walker.position, state), Log()


def step(sampler: Sampler, key: Any, walker: Walker, local: LocalView) -> tuple[Walker, Log]:
    position, state = sampler.step(key, *walker, local)
    moved = _typed_like(walker, Walker(local.masked(position, local.origin), state))
    readings = optax.tree.cast((local.excess, local.baseline.mean()), local.nbeta.dtype)
    return moved, Log(jnp.asarray(local.evaluations, float), *readings)


def adapt(sampler: Sampler, key: Any, walker: Walker, local: LocalView) -> tuple[Walker, Log]:
    state = sampler.adapt(key, *walker, local)
    return _typed_like(walker, Walker(walker.position, state)), Log(
        jnp.asarray(local.evaluations, float)
    )


@functools.cache
def inspect(parts: tuple[Part, ...]) -> Move:
    def move(sampler: Sampler, key: Any, walker: Walker, local: LocalView) -> tuple[Walker, Log]:
        soften = functools.partial(sampler._soften, walker.state, local)
        subject = Subject(key, walker.position, local, sampler.scales(walker.state), soften)
        found = {
            name: jnp.asarray(value, local.nbeta.dtype)
            for part in parts
            for name, value in part(subject).items()
        }
        return walker, Log(jnp.asarray(local.evaluations, float), inspection=found)

    return move


def observe(problem: Problem, position: Weights) -> Log:
    objective = problem.target.objective
    return Log(
        observables={k: objective.observe(f, position) for k, f in problem.observables.items()}
    )


def _typed_like(old: PyTree, new: PyTree) -> PyTree:
    """With 64-bit types enabled, a float64 loss would otherwise widen a float32 state."""
    return jax.tree.map(lambda a, b: jnp.asarray(b, a.dtype) if is_float(a) else b, old, new)
