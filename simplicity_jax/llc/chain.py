"""What can happen to one chain. Drivers decide how these moves are compiled and ordered."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from simplicity_jax._checks import is_float
from simplicity_jax._devices import vary_like
from simplicity_jax._model import Weights
from simplicity_jax.llc.data import Arrays, Generated
from simplicity_jax.llc.inspection import Inspection, inspect_position
from simplicity_jax.llc.loss import Batch
from simplicity_jax.llc.schedule import Schedule, Segment
from simplicity_jax.llc.target import LocalView, Target
from simplicity_jax.samplers._base import Sampler, Scalar

# Each use of randomness has its own stream, keyed by chain and step alone, so that layout,
# chunking and resuming never change a chain.
INIT, STEP, ADAPT, INSPECT = range(4)
HostBatches = tuple[Batch, ...] | None


class Problem(struct.PyTreeNode):
    """Everything that the chains share."""

    key: PRNGKeyArray
    target: Target
    source: Arrays | Generated | None  # None where the host feeds the batches
    sampler: Sampler
    observables: dict[str, jax.tree_util.Partial]
    schedule: Schedule = struct.field(pytree_node=False)


class Record(struct.PyTreeNode):
    """What is kept of a chain."""

    trace: Float[Array, " step"]
    baseline: Scalar  # mean of L(w*) over the chain's batches
    inspections: Inspection  # each field has a leading inspection axis
    observables: dict[str, PyTree]
    evaluations: Scalar
    tuned: dict[str, Array]


class Chain(struct.PyTreeNode):
    index: Int[Array, ""]
    position: Weights
    state: PyTree
    record: Record


def stream_keys(key: PRNGKeyArray, index: Any, stream: int, step: Any) -> PRNGKeyArray:
    """Three keys: for the sampler, and for two batches."""
    step_key = jax.random.fold_in(jax.random.fold_in(key, index), 4 * step + stream)
    return jax.random.split(step_key, 3)


def start(problem: Problem, segment: Segment, index: Int[Array, ""], fed: HostBatches) -> Chain:
    origin, schedule = problem.target.loss.model.weights, problem.schedule
    key, local = _view(problem, index, origin, INIT, 0, fed)
    state = problem.sampler.init(key, origin, local)
    dtype = jnp.result_type(*origin.values())
    slots = jnp.zeros(len(schedule.inspection_steps), dtype)
    record = Record(
        trace=jnp.zeros(schedule.num_steps, dtype),
        baseline=jnp.zeros((), dtype),
        inspections=Inspection(*[slots] * len(Inspection._fields)),
        observables=jax.tree.map(
            lambda x: jnp.zeros((len(schedule.draw_steps), *x.shape), x.dtype),
            jax.eval_shape(_observe, problem, origin),
        ),
        evaluations=jnp.zeros(()),
        tuned={},
    )
    # Python numbers in a state would change type after one step, and compile everything twice.
    state = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)) if _weak(x) else x, state)
    return vary_like(Chain(index, origin, state, record), problem.key)


def step_once(problem: Problem, segment: Segment, chain: Chain, fed: HostBatches) -> Chain:
    step, model = segment.start, problem.target.loss.model
    key, local = _view(problem, chain.index, chain.position, STEP, step, fed)
    position, state = problem.sampler.step(key, chain.position, chain.state, local)
    position = optax.tree.cast_like(model.masked(position, model.weights), model.weights)
    record = chain.record
    gain = (local.baseline - record.baseline) / (step + 1)
    record = record.replace(
        trace=record.trace.at[step].set(local.excess.astype(record.trace.dtype)),
        baseline=record.baseline + gain.astype(record.baseline.dtype),
    )
    return _spend(Chain(chain.index, position, _typed_like(chain.state, state), record), local)


def step_through(problem: Problem, segment: Segment, chain: Chain, fed: HostBatches) -> Chain:
    def body(step: Any, chain: Chain) -> Chain:
        return step_once(problem, segment._replace(start=step), chain, fed)

    return jax.lax.fori_loop(segment.start, segment.stop, body, chain)


def adapt(problem: Problem, segment: Segment, chain: Chain, fed: HostBatches) -> Chain:
    key, local = _view(problem, chain.index, chain.position, ADAPT, segment.start, fed)
    state = problem.sampler.adapt(key, chain.position, chain.state, local)
    return _spend(chain.replace(state=_typed_like(chain.state, state)), local)


def inspect(problem: Problem, segment: Segment, chain: Chain, fed: HostBatches) -> Chain:
    key, local = _view(problem, chain.index, chain.position, INSPECT, segment.stop, fed)
    scales = problem.sampler.scales(chain.state)
    found = inspect_position(key, chain.position, local, problem.target.loss.model, scales)
    inspections = _store(chain.record.inspections, segment.inspection, found)
    return _spend(chain.replace(record=chain.record.replace(inspections=inspections)), local)


def draw(problem: Problem, segment: Segment, chain: Chain, fed: HostBatches) -> Chain:
    observables = _store(chain.record.observables, segment.draw, _observe(problem, chain.position))
    return chain.replace(record=chain.record.replace(observables=observables))


def finish(problem: Problem, segment: Segment, chain: Chain, fed: HostBatches) -> Record:
    tuned = {name: jnp.asarray(x) for name, x in problem.sampler.report(chain.state).items()}
    evaluations = chain.record.evaluations + tuned.pop("gradient_evaluations", 0)
    return chain.record.replace(tuned=tuned, evaluations=evaluations)


Move = Callable[[Problem, Segment, Any, HostBatches], Any]


def _view(
    problem: Problem, index: Any, position: Weights, stream: int, step: Any, fed: HostBatches
) -> tuple[PRNGKeyArray, LocalView]:
    keys = stream_keys(problem.key, index, stream, step)

    def batch(number: int) -> Batch:
        if number not in ((0, 1) if stream in (ADAPT, INSPECT) else (0,)):
            raise ValueError("batch must be 0 in a sampler's init and step, and 0 or 1 in adapt.")
        if fed is not None:
            return fed[number]
        assert problem.source is not None
        return problem.source.sample(keys[1 + number])

    schedule = problem.schedule
    return keys[0], LocalView(
        problem.target, position, batch, jnp.asarray(step), schedule.burn_in, schedule.num_steps
    )


def _observe(problem: Problem, position: Weights) -> dict[str, PyTree]:
    loss = problem.target.loss
    weights = loss.packing.unpack(position)
    with loss.precision():
        values = {name: loss.model.call(fn, weights) for name, fn in problem.observables.items()}
    return jax.tree.map(jnp.asarray, values)


def _store(buffers: PyTree, slot: Any, values: PyTree) -> PyTree:
    return jax.tree.map(
        lambda all_, new: all_.at[slot].set(new.astype(all_.dtype)), buffers, values
    )


def _spend(chain: Chain, local: LocalView) -> Chain:
    evaluations = chain.record.evaluations + local.evaluations
    return chain.replace(record=chain.record.replace(evaluations=evaluations))


def _typed_like(old: PyTree, new: PyTree) -> PyTree:
    """With 64-bit types enabled, a float64 loss would otherwise widen a float32 state."""
    return jax.tree.map(lambda a, b: jnp.asarray(b, a.dtype) if is_float(a) else b, old, new)


def _weak(leaf: Any) -> bool:
    return bool(jax.typeof(leaf).weak_type)
