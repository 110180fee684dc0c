"""How a run's chains share the devices, and how its functions are compiled."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.sharding import PartitionSpec
from jaxtyping import PyTree

from simplicity_jax._src.core.backend import compiler_options, map_tasks
from simplicity_jax._src.core.control import is_traced
from simplicity_jax._src.core.devices import Placement
from simplicity_jax._src.core.programs import programs_for
from simplicity_jax._src.llc.matrices import Matrices

_SMALL_MODEL = 2**16  # weights


class Layout(NamedTuple):
    """Chains run in groups, one on each lane of devices. Groups exchange nothing.

    The *rows* of a group are its chains, after row 0, which is what they are measured from.
    """

    placement: Placement
    groups: int
    chains: int  # in each group
    at_once: int  # rows whose gradients are vectorised
    block: int  # the most steps in one call
    matrices: Matrices
    # Of what is sharded: a weight's name, or "" for a stack; its shape; and its mesh axes.
    specs: tuple[tuple[str, tuple[int, ...], tuple[Any, ...]], ...]

    def call(
        self, fn: Callable[..., Any], *args: PyTree, donates: bool = False, seldom: bool = True
    ) -> Any:
        """`fn(self, *args)`, compiled. If it `donates`, the first of `args` is used up."""
        is_outermost = not is_traced(args)  # only such a program takes options and donations
        is_hasty = seldom and self.matrices.size <= _SMALL_MODEL and not self.matrices.uncropped
        programs, kind = programs_for(args), (fn, is_outermost, is_hasty, self.placement)
        if kind not in programs:
            options: Any = {"compiler_options": compiler_options(self.placement.device, is_hasty)}
            options |= {"donate_argnums": 1} if donates else {}
            # JAX keeps a program as long as its function lives.
            own = functools.wraps(fn)(lambda *args: fn(*args))
            programs[kind] = jax.jit(own, static_argnums=0, **options if is_outermost else {})
        return self.placement.call(programs[kind], self, *args, mixes_tasks=True)

    def regrouped(self, groups: int, num_chains: int) -> "Layout":
        """For chains that began on other devices. Groups spread only if the lanes divide them."""
        placement = self.placement
        placement = Placement(placement.mesh) if groups % placement.num_lanes else placement
        return self._replace(placement=placement, groups=groups, chains=-(-num_chains // groups))

    def each_group(
        self, fn: Callable[[PyTree, PyTree], PyTree], shared: PyTree, own: PyTree
    ) -> Any:
        """`fn(shared, own)` along the leading axis of `own`, sharded as the weights are."""
        found = self.placement.spread(fn)(shared, own)
        if self.placement.mesh is None:
            return found
        return jax.lax.with_sharding_constraint(
            found, jax.tree.map_with_path(self._sharding, found)
        )

    def each_row(self, fn: Callable[[PyTree], PyTree], rows: PyTree) -> Any:
        if self.at_once >= len(jax.tree.leaves(rows)[0]):
            return map_tasks(lambda _, row: fn(row), None, rows)
        return jax.lax.map(fn, rows, batch_size=self.at_once if self.at_once > 1 else None)

    def _sharding(self, path: Any, leaf: Any) -> Any:
        own = getattr(path[-1], "key", "")
        for name, shape, spec in self.specs:
            if name == own and leaf.shape[1:][-len(shape) :] == shape:
                between = [None] * (leaf.ndim - 1 - len(shape))
                return self.placement.task_sharding(PartitionSpec(*between, *spec))
        return self.placement.task_sharding(PartitionSpec())
