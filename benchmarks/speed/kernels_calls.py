"""The programs that a direct call runs for its steps, caught without running the model."""

import collections
import contextlib
import warnings
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from benchmarks.speed import cells
from benchmarks.speed.models import Case
from simplicity_jax._src.core.control import is_traced
from simplicity_jax._src.core.devices import Placement
from simplicity_jax._src.llc.rounds import Chains

STEPS = range(100, 200)  # after burn-in, with the probes and inspections that fall among them
# All that the library asks of a device when it chooses its programs.
H100 = SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": 60 * 2**30})


class Program(NamedTuple):
    jitted: Any
    static: Any
    structure: Any
    shapes: tuple[jax.ShapeDtypeStruct, ...]

    def arguments(self, sharding: Any = None) -> tuple[Any, ...]:
        shapes = [shape.update(sharding=sharding) for shape in self.shapes]
        return self.static, *jax.tree.unflatten(self.structure, shapes)


class Calls(NamedTuple):
    counts: collections.Counter[Program]  # during `STEPS`
    chains: int  # that take these steps together
    width: int  # of those, how many one program takes side by side


class _Enough(Exception):
    pass


def catch_calls(case: Case, device: Any = None, run: bool = False, **settings: Any) -> Calls:
    """Of the first group of chains, as the library would run them on `device`.

    Without `run`, only the programs that return a flag are run, since the host reads those to
    choose its way. The others give made-up values, from which no batch looks noisy and no
    direction stiff. So `settings` must say whether control variates are on.
    """
    call, advance = Placement.call, Chains.advance
    counts: collections.Counter[Program] = collections.Counter()
    rounds: list[Any] = []
    sizes: list[int] = []

    def watched_advance(owner: Chains, group: Any, *rest: Any) -> None:
        rounds.append(group[0])
        sizes.append(sum(chains.count for chains in group))
        advance(owner, group, *rest)
        if group[0].step >= STEPS.stop:
            raise _Enough

    def watched_call(placement: Placement, jitted: Any, *args: Any, **options: Any) -> Any:
        if is_traced(args):
            return call(placement, jitted, *args, **options)
        if rounds and rounds[-1] is rounds[0] and rounds[0].step in STEPS:
            leaves, structure = jax.tree.flatten(args[1:])
            counts[Program(jitted, args[0], structure, tuple(map(_shape_of, leaves)))] += 1
        results = jitted.eval_shape(*args)
        if run or any(result.dtype == bool for result in jax.tree.leaves(results)):
            return call(placement, jitted, *args, **options)
        return _made_up(results)

    with (
        mock.patch.object(Placement, "call", watched_call),
        mock.patch.object(Placement, "device", device or Placement.device),
        mock.patch.object(Chains, "advance", watched_advance),
        warnings.catch_warnings(action="ignore"),
        contextlib.suppress(_Enough),
    ):
        cells.estimate(case._replace(num_steps=STEPS.stop), tolerance=None, **settings)()
    return Calls(counts, sizes[0], rounds[0].count)


def _shape_of(x: Any) -> jax.ShapeDtypeStruct:
    kind = jax.typeof(x)
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type)


def _made_up(results: PyTree) -> PyTree:
    """Ones, and zeros for indices. Broadcast, they take no memory."""

    def fill(x: jax.ShapeDtypeStruct) -> np.ndarray:
        return np.broadcast_to(np.array(jnp.issubdtype(x.dtype, jnp.floating), x.dtype), x.shape)

    return jax.tree.map(fill, results)
