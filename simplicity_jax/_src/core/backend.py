"""Each XLA backend's habits. Nothing here changes a result beyond rounding."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import psutil
from jaxtyping import Array, PRNGKeyArray, UInt32

_ACCELERATOR_FULL_STEP = 3e10  # products; one chain keeps the whole device busy


def vectorises(convolves: bool, products: int) -> bool:
    """Whether chains are quicker side by side than in turn, for a step of so many products."""
    # Mapped over its weights, a convolution becomes a grouped one, which has slower kernels.
    return not convolves and products < _ACCELERATOR_FULL_STEP


def memory_for(devices: Sequence[Any]) -> int:
    """The bytes that each of these devices can count on. CPU devices share the host's."""
    own = [device for device in devices if device.process_index == jax.process_index()]
    limit = (own[0].memory_stats() or {}).get("bytes_limit")  # another host's cannot be asked
    return int(limit or psutil.virtual_memory().total // len(own))


def compiler_options(device: Any, is_hasty: bool) -> dict[str, Any]:
    """A program `is_hasty` if it takes longer to compile than to run."""
    if device.platform != "cpu":
        return {}
    # The older code generator takes half the time. Level 1 runs as fast as the higher ones.
    older = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
    is_hasty |= jax.config.read("jax_disable_most_optimizations")
    return older | {
        "xla_backend_optimization_level": 0 if is_hasty else 1,
        # With the defaults of these two, a step holds twice the temporary arrays.
        "xla_cpu_copy_insertion_use_region_analysis": True,
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    }


def run_alone(program: Callable[..., Any], *args: Any) -> Any:
    """For a program in which devices exchange data.

    CPU devices share a few threads. One that waits for another can deadlock with queued programs.
    """
    if jax.default_backend() != "cpu":
        return program(*args)
    return jax.block_until_ready(program(*jax.block_until_ready(args)))


def map_tasks(fn: Callable[[Any, Any], Any], shared: Any, tasks: Any) -> Any:
    """`vmap` over `tasks`. At length one it would take products off their fast kernels."""
    if len(jax.tree.leaves(tasks)[0]) > 1:
        return jax.vmap(fn, in_axes=(None, 0))(shared, tasks)
    return jax.tree.map(lambda x: x[None], fn(shared, jax.tree.map(lambda x: x[0], tasks)))


def bulk_key(key: PRNGKeyArray, stream: Any = 0) -> PRNGKeyArray:
    """The key to draw an array with. Each `stream` is independent.

    On CPU the default generator is a loop of a hundred kernels with arrays between them.
    The four-word one fuses into its consumer, but is slow to compile for splitting keys.
    """
    words = jnp.resize(jax.random.key_data(key), (2,))  # some kinds have one word
    words = jnp.pad(words, (0, 2), constant_values=jnp.uint32(stream))
    return jax.random.wrap_key_data(words, impl="threefry4x32")


def random_words(key: PRNGKeyArray, shape: tuple[int, ...]) -> UInt32[Array, "..."]:
    """Ending on a reduction stores the words. Otherwise XLA draws each again for every reader."""
    return jax.random.bits(key, (2, *shape), jnp.uint32).sum(0, jnp.uint32)


def unfused(x: Array) -> Array:
    """JAX 0.10 on CPU fuses a chain of products and a mean into a kernel 25 times slower."""
    bits = jnp.finfo(x.dtype)
    return jax.lax.reduce_precision(x, bits.nexp, bits.nmant)
