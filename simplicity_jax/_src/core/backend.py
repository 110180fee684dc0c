"""Each XLA backend's habits. Nothing here changes a result beyond rounding."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import psutil
from jaxtyping import Array, PRNGKeyArray, UInt32

# On CPU, vmap pays only while a step is short enough for its fixed costs to matter.
_CPU_VECTORISED_WORK = 100_000  # weights times batch size
_CPU_MEMORY = 2 * 2**30  # allowed for vectorised chains; only small models are vectorised there
_ACCELERATOR_SHORT_STEP = 2e9  # weights times examples: less than a visit to the host takes
_ACCELERATOR_FULL_STEP = 3e10  # one chain keeps the whole device busy


class Habits(NamedTuple):
    vectorise: bool  # run chains side by side, not in turn
    branches_are_slow: bool
    products_are_slow: bool  # in float32, against TF32
    memory: int  # all the bytes, not the free ones, so that a choice does not depend on the moment


def habits(device: Any, convolves: bool, work: int) -> Habits:
    """For a step of `work`, in weights times examples."""
    memory = (device.memory_stats() or {}).get("bytes_limit") or _CPU_MEMORY
    # Mapped over its weights, a convolution becomes a grouped one, which has slower kernels.
    if device.platform == "cpu":
        vectorise = not convolves and work <= _CPU_VECTORISED_WORK
        return Habits(vectorise, False, False, memory)
    # A branch, or a loop of unknown length, has the host read its condition from the device.
    is_short = work < _ACCELERATOR_SHORT_STEP
    vectorise = not convolves and work < _ACCELERATOR_FULL_STEP
    return Habits(vectorise, is_short, not is_short, memory)


def memory_for(devices: Sequence[Any]) -> int:
    """The bytes that each of these devices can count on. CPU devices share the host's."""
    own = [device for device in devices if device.process_index == jax.process_index()]
    limit = (own[0].memory_stats() or {}).get("bytes_limit")  # another host's cannot be asked
    return int(limit or psutil.virtual_memory().total // len(own))


def frugal_options(elementwise: bool) -> dict[str, str]:
    """Options of the CPU's compiler, for a program on large weights.

    By default XLA orders work on CPU for concurrency, which keeps every temporary alive. It also
    hands sums to YNNPACK, and stores each term for it; that library pays only for products.
    """
    options = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
    return options | ({"xla_cpu_experimental_ynn_fusion_type": ""} if elementwise else {})


def hasty_options() -> dict[str, Any]:
    """Options of the CPU's compiler, for a program that takes longer to compile than to run."""
    # The older code generator takes half the time.
    older = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
    return {"xla_backend_optimization_level": 0, **older}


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


def bulk_key(key: PRNGKeyArray) -> PRNGKeyArray:
    """The key to draw an array with.

    On CPU the default generator is a loop of a hundred kernels with arrays between them.
    The four-word one fuses into its consumer, but is slow to compile for splitting keys.
    """
    words = jnp.pad(jnp.resize(jax.random.key_data(key), (2,)), (0, 2))  # some kinds have one word
    return jax.random.wrap_key_data(words, impl="threefry4x32")


def random_words(key: PRNGKeyArray, shape: tuple[int, ...]) -> UInt32[Array, "..."]:
    """Ending on a reduction stores the words. Otherwise XLA draws each again for every reader."""
    return jax.random.bits(key, (2, *shape), jnp.uint32).sum(0, jnp.uint32)


def unfused(x: Array) -> Array:
    """JAX 0.10 on CPU fuses a chain of products and a mean into a kernel 25 times slower."""
    bits = jnp.finfo(x.dtype)
    return jax.lax.reduce_precision(x, bits.nexp, bits.nmant)
