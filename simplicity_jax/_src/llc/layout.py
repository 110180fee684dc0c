"""How chains are compiled and spread: together or in turn, in loops or step by step.

Nothing here changes a result beyond rounding.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import PyTree

from simplicity_jax._src.core.backend import frugal_options, habits, hasty_options
from simplicity_jax._src.core.control import is_traced
from simplicity_jax._src.core.devices import Placement, spec_of
from simplicity_jax._src.core.keys import is_key
from simplicity_jax._src.core.programs import programs_for
from simplicity_jax._src.objective.cost import Cost
from simplicity_jax._src.objective.objective import Objective

# From here each copy of the gradient is slow to compile, and a step outlasts its dispatch.
_LARGE_PROGRAM = 256  # operations
_LARGE_MODEL = 2**23  # weights; separate programs hold fewer copies of them at once
_SMALL_MODEL = 2**16
_LONG_STEP = 2**23  # weights times examples, from which a gradient costs more than a step's calls
_COPIES_PER_CHAIN, _COPIES_BETWEEN_STEPS = 10, 4


class Layout(NamedTuple):
    placement: Placement
    width: int  # chains vectorised on each lane
    in_lockstep: int  # rounds whose states the devices hold at once
    stepwise: bool  # the host calls the gradient's own program for every step
    stepwise_if_corrected: bool  # only the host can hand on the gradient at the anchor
    frugal: bool  # spend time to hold fewer copies of the weights
    hasty: bool  # leave the programs that seldom run unoptimised
    fixed_count: bool  # only a loop whose length is known when it is compiled is quick
    has_tensor_cores: bool  # TF32 products would make a step quicker
    weight_specs: tuple[tuple[str, tuple[int, ...], PartitionSpec], ...]

    @property
    def round_size(self) -> int:
        return self.placement.num_lanes * self.width

    def goes_stepwise(self, is_corrected: bool) -> bool:
        return self.stepwise or (self.stepwise_if_corrected and is_corrected)

    @staticmethod
    def on_host(*trees: PyTree) -> bool:
        return not is_traced(*trees)

    def call(
        self,
        fn: Any,
        *args: PyTree,
        in_place: bool = False,
        mixes_chains: bool = False,
        seldom: bool = False,
    ) -> Any:
        """`fn(self, *args)`, compiled. `fn` may be a tuple of that and its static arguments.

        With `in_place`, the first of `args` is used up. `seldom` is less than once a step.
        """
        on_host = self.on_host(args)  # only an outermost program takes options, or donations
        wishes = in_place, self.frugal, self.hasty and seldom
        kind, programs = (fn, *(wish and on_host for wish in wishes)), programs_for(args)
        if kind not in programs:
            programs[kind] = _compiled(*kind)
        return self.placement.call(programs[kind], self, *args, mixes_tasks=mixes_chains)

    def on_each_chain(self, fn: Callable[..., Any], shared: PyTree, *each: PyTree) -> Any:
        """`fn(shared, *each)` along the leading axis of `each`."""
        spread = self.placement.spread(lambda shared, task: fn(shared, *task))
        return self.constrain(spread(shared, each))

    def constrain(self, chains: PyTree) -> PyTree:
        """Shard whatever has a weight's name and shape as that weight is sharded."""
        if self.placement.mesh is None:
            return chains
        return jax.lax.with_sharding_constraint(chains, self.shardings(chains))

    def shardings(self, chains: PyTree) -> PyTree:
        mesh = self.placement.mesh
        return self._by_weight(chains, 1, lambda spec: mesh and self.placement.task_sharding(spec))

    def place(self, chains: PyTree) -> PyTree:
        """Chains that were read from a file, on their devices."""

        def place(x: Any, sharding: Any) -> Any:
            # Newer JAX does not move typed keys to other hosts.
            if is_key(x) and x.is_fully_addressable:
                words = place(np.asarray(jax.random.key_data(x)), sharding)
                return jax.random.wrap_key_data(words, impl=jax.random.key_impl(x))
            if not isinstance(x, np.ndarray):
                return x
            if sharding is None:
                return jnp.array(x)
            return jax.make_array_from_callback(x.shape, sharding, lambda part: x[part])

        return jax.tree.map(place, chains, self.shardings(chains))

    def share(self, tree: PyTree) -> PyTree:
        """As `constrain`, for what all the chains read."""
        if (mesh := self.placement.mesh) is None:
            return tree
        shardings = self._by_weight(tree, 0, lambda spec: NamedSharding(mesh, spec))
        return jax.lax.with_sharding_constraint(tree, shardings)

    def _by_weight(self, tree: PyTree, leading: int, make: Callable[..., Any]) -> PyTree:
        specs = {(name, shape): spec for name, shape, spec in self.weight_specs}

        def sharding(path: Any, leaf: Any) -> Any:
            names = [key.key for key in path if hasattr(key, "key")] or [""]
            return make(specs.get((names[-1], leaf.shape[leading:]), PartitionSpec()))

        return jax.tree.map_with_path(sharding, tree)


def _compiled(call: Any, in_place: bool, frugal: bool, hasty: bool) -> Any:
    fn, *static = call if type(call) is tuple else (call,)

    def program(layout: Layout, *args: Any) -> Any:
        return fn(layout, *static, *args)

    program.__name__ = fn.__name__
    chosen = frugal_options(elementwise=in_place) if frugal else hasty and hasty_options()
    options: Any = {"compiler_options": chosen} if chosen else {}
    return jax.jit(program, static_argnums=0, donate_argnums=(1,) * in_place, **options)


def choose_layout(
    objective: Objective,
    cost: Cost,
    placement: Placement,
    driver: str,
    chains_at_once: int | None,
    num_chains: int,
) -> Layout:
    weights, size = objective.origin, optax.tree.size(objective.origin)
    work = max(size * objective.data.batch_size, cost.products)
    backend = habits(placement.device, "conv_general_dilated" in cost.primitives, work)
    size_bytes = sum(w.nbytes for w in weights.values())
    chain_bytes = _COPIES_PER_CHAIN * size_bytes + 4 * cost.values
    fitting = max(1, backend.memory // 2 // chain_bytes) if backend.vectorise else 1
    per_lane = math.ceil(num_chains / placement.num_lanes)
    rounds = math.ceil(per_lane / (chains_at_once or fitting))
    width = math.ceil(per_lane / rounds)
    waiting = max(backend.memory // 2 - width * chain_bytes, 0) // (
        _COPIES_BETWEEN_STEPS * width * size_bytes
    )
    in_lockstep = 1 if chains_at_once else min(rounds, 1 + waiting)
    is_large = cost.operations >= _LARGE_PROGRAM or size >= _LARGE_MODEL
    is_cpu = placement.device.platform == "cpu"
    return Layout(
        placement,
        width,
        in_lockstep,
        driver == "host" or (driver == "auto" and is_large),
        driver == "auto" and in_lockstep > 1 and work >= _LONG_STEP,
        is_cpu and size >= _LARGE_MODEL,
        is_cpu and size <= _SMALL_MODEL,
        backend.branches_are_slow,
        backend.products_are_slow,
        tuple((name, w.shape, spec) for name, w in weights.items() if (spec := spec_of(w))),
    )
