"""Spreading independent work, chains or paths, over devices."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import PyTree

from simplicity_jax._src.core.backend import map_tasks, run_alone
from simplicity_jax._src.core.control import is_traced
from simplicity_jax._src.core.keys import is_key

Devices = Sequence[Any] | Mesh | None
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class Placement:
    """A mesh, and those of its axes that carry tasks because no weight is sharded along them."""

    mesh: Mesh | None = None
    task_axes: tuple[str, ...] = ()

    @property
    def num_lanes(self) -> int:
        """How many groups of devices work side by side."""
        return math.prod(self.mesh.shape[axis] for axis in self.task_axes) if self.mesh else 1

    @property
    def shards_model(self) -> bool:
        return self.mesh is not None and self.mesh.size > self.num_lanes

    @property
    def device(self) -> Any:
        return (self.mesh.local_devices if self.mesh else jax.local_devices())[0]

    def put(self, tree: PyTree, weights: dict[str, Any] | None = None) -> PyTree:
        """Move shared inputs to the mesh. Arrays sharded over the model axes stay sharded.

        Those with the name of one of `weights` are sharded as it is.
        """
        mesh = self.mesh
        if mesh is None:
            return jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, tree)

        def put_leaf(path: Any, leaf: Any) -> Any:
            if is_key(leaf):
                # Newer JAX does not move typed keys to other hosts.
                bits = put_leaf((), jax.random.key_data(leaf))
                return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(leaf))
            leaf = jnp.asarray(leaf)  # hosts compare their values, which fails for a float64
            name = getattr(path[-1], "key", "") if path else ""
            spec = spec_of((weights or {}).get(name, leaf))
            keep = _axes(spec) <= set(mesh.axis_names) - set(self.task_axes)
            return _put(leaf, NamedSharding(mesh, spec if keep else P()))

        return jax.tree.map_with_path(put_leaf, tree)

    def spread(self, fn: Callable[[PyTree, PyTree], PyTree]) -> Callable[[PyTree, PyTree], PyTree]:
        """Map `fn(shared, task)` over the tasks' leading axis, a multiple of `num_lanes` long."""
        lane = functools.partial(map_tasks, fn)
        if self.mesh is None:
            return lane
        if self.shards_model:
            return jax.vmap(fn, in_axes=(None, 0), spmd_axis_name=self.task_axes or None)
        # check_vma would sum the gradient of the replicated weights across independent tasks.
        tasks = P(self.task_axes)
        return jax.shard_map(
            lane, mesh=self.mesh, in_specs=(P(), tasks), out_specs=tasks, check_vma=False
        )

    def call(self, program: Callable[..., Any], *args: Any, mixes_tasks: bool = False) -> Any:
        """`program(*args)`. Devices exchange data in it if it `mixes_tasks` or shards a model."""
        exchanges = self.shards_model or (mixes_tasks and self.num_lanes > 1)
        return run_alone(program, *args) if exchanges and not is_traced(args) else program(*args)

    def task_sharding(self, spec: P) -> NamedSharding:
        """The sharding of an array with a leading task axis and `spec` for the others."""
        assert self.mesh is not None
        return NamedSharding(self.mesh, P(self.task_axes or None, *spec))

    def gather(self, tree: PyTree) -> PyTree:
        """Replicate small results, so that every process can read them."""
        if self.mesh is None:
            return tree
        return jax.lax.with_sharding_constraint(tree, NamedSharding(self.mesh, P()))


def _put(array: jax.Array, sharding: NamedSharding) -> jax.Array:
    """JAX checks that all hosts give equal values, and NaN equals nothing. Its bits do."""
    is_local = not is_traced(array) and array.is_fully_addressable
    if is_local and not sharding.is_fully_addressable and np.isnan(array).any():
        bits = np.asarray(array).view(f"uint{8 * array.dtype.itemsize}")
        return jax.device_put(bits, sharding).view(array.dtype)  # type: ignore[no-any-return]
    return jax.device_put(array, sharding)  # type: ignore[no-any-return]


def plan_placement(devices: Devices, weights: PyTree) -> Placement:
    """Read `devices=`. Without it, weights that lie on a mesh bring that mesh along."""
    leaves = jax.tree.leaves(weights)
    model_axes = set().union(*(_axes(spec_of(leaf)) for leaf in leaves))
    if devices is None:
        meshes = [sharding.mesh for sharding in map(_named_sharding, leaves) if sharding]
        if not meshes or meshes[0].size == 1:
            return Placement()
        devices = meshes[0]
    if isinstance(devices, Mesh):
        mesh = Mesh(devices.devices, devices.axis_names)  # Auto axes accept unplaced inputs
    else:
        listed = list(devices) if isinstance(devices, Sequence | np.ndarray) else [None]
        if not all(isinstance(device, jax.Device) for device in listed):
            raise TypeError(
                f"devices must be a list such as jax.devices(), or a Mesh; got {devices!r}."
            )
        if not listed or len(set(listed)) < len(listed):
            raise ValueError("devices must name at least one device, and each only once.")
        mesh = Mesh(np.array(listed), ("tasks",))
    if not model_axes <= set(mesh.axis_names):
        raise ValueError(
            f"params are sharded along {sorted(model_axes)}, which devices lacks. "
            "Pass the mesh that they lie on as devices, or leave devices out."
        )
    return Placement(mesh, tuple(axis for axis in mesh.axis_names if axis not in model_axes))


def adopt_callers_mesh(estimator: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Let a direct call work inside `jax.set_mesh`, whose mesh is then the default `devices`."""

    @functools.wraps(estimator)
    def call(*args: Any, **options: Any) -> Result:
        if jax.sharding.get_abstract_mesh().empty or is_traced(args, options):
            return estimator(*args, **options)
        if options.get("devices") is None:
            options["devices"] = jax.sharding.get_mesh()
        placement = plan_placement(options["devices"], ())
        given = inspect.signature(estimator).bind(*args, **options).arguments
        with jax.set_mesh(placement.mesh):
            # Arrays made on a mesh with Explicit axes cannot be used on its Auto twin.
            for name in given.keys() & {"key", "data", "inputs", "endpoints"}:
                given[name] = jax.tree.map(
                    lambda x: placement.put(x) if _named_sharding(x) else x, given[name]
                )
            return estimator(**given)  # type: ignore[call-arg]

    return call


def spec_of(leaf: Any) -> P:
    sharding = _named_sharding(leaf)
    return sharding.spec if sharding and not sharding.is_fully_replicated else P()


def _named_sharding(leaf: Any) -> Any:
    if isinstance(leaf, jax.core.Tracer):
        return None
    sharding = getattr(leaf, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


def _axes(spec: P) -> set[str]:
    return set(jax.tree.leaves(tuple(spec)))
