"""How chains are compiled and spread: together or in turn, in loops or step by step."""

import functools
import math
from typing import Any, NamedTuple

import jax
import optax
from jax.sharding import PartitionSpec
from jaxtyping import PyTree

from simplicity_jax._src.core.backend import frugal_options, habits
from simplicity_jax._src.core.control import is_traced
from simplicity_jax._src.core.devices import Placement, spec_of
from simplicity_jax._src.llc.chains.schedule import BLOCK
from simplicity_jax._src.objective.cost import Cost
from simplicity_jax._src.objective.objective import Objective

# From here each copy of the gradient is slow to compile, and a step outlasts its dispatch.
_LARGE_PROGRAM = 256  # operations
_LARGE_MODEL = 2**23  # weights; separate programs hold fewer copies of them at once
_COPIES_PER_CHAIN = 10
_WORK_PER_VISIT = 2e10  # weights times examples; a second or two on CPU
_PAGE = 16


class Execution(NamedTuple):
    """The caller's wishes."""

    driver: str  # "host" where data is fed, and "scan" under a transformation
    chains_at_once: int | None
    traced: bool


class Layout(NamedTuple):
    placement: Placement
    width: int  # chains vectorised on each lane
    stepwise: bool  # the host calls one program for every gradient, and others in between
    large_program: bool
    frugal: bool  # spend time to hold fewer copies of the weights
    fixed_count: bool  # a loop always takes BLOCK steps, and drops those that it does not need
    page: int  # segments in one compiled call
    stride: int  # steps between looks at the clock
    weight_specs: tuple[tuple[str, tuple[int, ...], PartitionSpec], ...]

    @property
    def round_size(self) -> int:
        return self.placement.num_lanes * self.width

    def apply(self, call: tuple[Any, ...], shared: PyTree, *each: PyTree, own: bool = False) -> Any:
        """`fn(*static, shared, *each)` on every chain, where `call` is `(fn, *static)`.

        With `own`, the first of `each` is updated in place.
        """
        # Only an outermost program takes compiler options.
        frugal = self.frugal and not is_traced(shared, each)
        return self.placement.call(_compiled(own, frugal), call, self, shared, *each)

    def constrain(self, chains: PyTree) -> PyTree:
        """Shard whatever has a weight's name and shape as that weight is sharded."""
        if self.placement.mesh is None:
            return chains
        return jax.lax.with_sharding_constraint(chains, self.shardings(chains))

    def shardings(self, chains: PyTree) -> PyTree:
        specs = {(name, shape): spec for name, shape, spec in self.weight_specs}

        def sharding(path: Any, leaf: Any) -> Any:
            names = [key.key for key in path if hasattr(key, "key")] or [""]
            spec = specs.get((names[-1], leaf.shape[1:]), PartitionSpec())
            return self.placement.mesh and self.placement.task_sharding(spec)

        return jax.tree.map_with_path(sharding, chains)


def _on_each_chain(call: tuple[Any, ...], layout: Layout, shared: PyTree, *each: PyTree) -> PyTree:
    spread = layout.placement.spread(lambda shared, task: call[0](*call[1:], shared, *task))
    return layout.constrain(spread(shared, each))


@functools.cache
def _compiled(in_place: bool, frugal: bool) -> Any:
    options: Any = {"compiler_options": frugal_options(elementwise=in_place)} if frugal else {}
    return jax.jit(_on_each_chain, static_argnums=(0, 1), donate_argnums=(3,) * in_place, **options)


def choose_layout(
    objective: Objective,
    cost: Cost,
    placement: Placement,
    execution: Execution,
    num_chains: int,
    observed: bool,
) -> Layout:
    weights, size = objective.origin, optax.tree.size(objective.origin)
    work = max(size * objective.data.batch_size, cost.products)
    backend = habits(placement.device, "conv_general_dilated" in cost.primitives, work)
    chain_bytes = _COPIES_PER_CHAIN * sum(w.nbytes for w in weights.values()) + 4 * cost.values
    fitting = max(1, backend.memory // 2 // chain_bytes) if backend.vectorise else 1
    per_lane = math.ceil(num_chains / placement.num_lanes)
    rounds = math.ceil(per_lane / (execution.chains_at_once or fitting))
    large_program = cost.operations >= _LARGE_PROGRAM
    stepwise = execution.driver == "host" or (
        execution.driver == "auto"
        and (backend.loops_are_slow or large_program or size >= _LARGE_MODEL)
    )
    steps = max(int(_WORK_PER_VISIT // work), 1)
    page = 1 if stepwise or execution.traced or steps < _PAGE * BLOCK else _PAGE
    return Layout(
        placement,
        math.ceil(per_lane / rounds),
        stepwise,
        large_program,
        size >= _LARGE_MODEL,
        backend.branches_are_slow and not observed,  # draws can leave most of a loop idle
        page,
        min(steps, BLOCK) if stepwise else page * BLOCK,
        tuple((name, w.shape, spec) for name, w in weights.items() if (spec := spec_of(w))),
    )
