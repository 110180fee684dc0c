"""Choosing a driver, and how many chains share a device at a time."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.extend
import optax
from jax.sharding import PartitionSpec
from jaxtyping import PyTree

from simplicity_jax._devices import Placement, spec_of
from simplicity_jax.llc.loss import Loss

# On CPU, vmap pays only while a step is short enough for its fixed costs to matter.
_CPU_VECTORISED_WORK = 100_000  # weights times batch size
_CPU_MEMORY = 2 * 2**30  # allowed for vectorised chains; only small models are vectorised there
_FRUGAL_FROM = 2**23  # weights
_COPIES_PER_CHAIN = 10
_WORK_PER_CALL = 2e10  # weights times examples; a second or two on CPU


@dataclasses.dataclass(frozen=True)
class Layout:
    placement: Placement
    width: int  # chains vectorised on each lane
    stepwise: bool  # one step per call from the host, in place of a compiled loop
    frugal: bool  # have XLA's CPU backend order its work for memory, not for concurrency
    longest_segment: int
    weight_specs: tuple[tuple[str, tuple[int, ...], PartitionSpec], ...]

    @property
    def round_size(self) -> int:
        return self.placement.num_lanes * self.width

    def constrain(self, chains: PyTree) -> PyTree:
        """Shard whatever has a weight's name and shape as that weight is sharded."""
        if self.placement.mesh is None:
            return chains
        specs = {(name, shape): spec for name, shape, spec in self.weight_specs}

        def constrain_leaf(path: Any, leaf: Any) -> Any:
            name = getattr(path[-1], "key", "") if path else ""
            sharding = self.placement.task_sharding(
                specs.get((name, leaf.shape[1:]), PartitionSpec())
            )
            return jax.lax.with_sharding_constraint(leaf, sharding)

        return jax.tree.map_with_path(constrain_leaf, chains)


def choose_layout(
    loss: Loss,
    examples: PyTree,
    placement: Placement,
    num_chains: int,
    driver: str,
    chains_at_once: int | None,
) -> Layout:
    """`examples` is one batch; only its shapes are used."""
    weights = loss.model.weights
    on_cpu = placement.device.platform == "cpu"
    convolves, activation_bytes = _survey(loss, examples).val
    work = optax.tree.size(weights) * len(jax.tree.leaves(examples)[0])
    if chains_at_once is None and on_cpu and (convolves or work > _CPU_VECTORISED_WORK):
        chains_at_once = 1
    elif chains_at_once is None:
        chain_bytes = _COPIES_PER_CHAIN * sum(w.nbytes for w in weights.values())
        chains_at_once = max(1, _memory(placement.device) // 2 // (chain_bytes + activation_bytes))
    per_lane = math.ceil(num_chains / placement.num_lanes)
    rounds = math.ceil(per_lane / chains_at_once)
    # XLA's CPU backend runs convolutions inside loops on kernels that are many times slower.
    stepwise = driver == "host" or (driver == "auto" and on_cpu and convolves)
    return Layout(
        placement,
        math.ceil(per_lane / rounds),
        stepwise,
        on_cpu and optax.tree.size(weights) >= _FRUGAL_FROM,
        int(min(max(_WORK_PER_CALL // work, 1), 2000)),
        tuple((name, w.shape, spec_of(w)) for name, w in weights.items()),
    )


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    val: tuple[bool, int]


@functools.partial(lambda fn: jax.jit(fn).eval_shape)  # cached, and never compiled
def _survey(loss: Loss, examples: PyTree) -> _Static:
    """Whether the loss convolves, and a bound on the bytes that its gradient keeps."""
    pending = [jax.make_jaxpr(loss.values)(loss.model.weights, examples).jaxpr]
    convolves, size = False, 0
    while pending:
        jaxpr = pending.pop()
        pending.extend(jax.extend.core.subjaxprs(jaxpr))
        for equation in jaxpr.eqns:
            convolves |= equation.primitive.name == "conv_general_dilated"
            size += sum(math.prod(getattr(out.aval, "shape", ())) for out in equation.outvars)
    return _Static((convolves, 4 * size))


def _memory(device: Any) -> int:
    """Total bytes, not free ones, so that a resumed run chooses the same layout."""
    limit = (device.memory_stats() or {}).get("bytes_limit")
    return limit or _CPU_MEMORY
