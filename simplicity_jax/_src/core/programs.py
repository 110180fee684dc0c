"""Programs that hold a caller's functions are kept only for the latest of those.

JAX would keep them all. On CPU each takes hundreds of memory mappings, so a loop that makes a new
lambda for each checkpoint would abort when the process has none left.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.tree_util import Partial
from jaxtyping import PyTree

_KEPT = 12  # sets of functions, such as a loss alone and a loss with its observables


def programs_for(args: PyTree) -> dict[Any, Any]:
    """The place for the jitted functions that take the `Partial`s in `args`."""
    parts = jax.tree.leaves(args, is_leaf=lambda x: isinstance(x, Partial))
    return _programs(tuple(jax.tree.structure(x) for x in parts if isinstance(x, Partial)))


@functools.lru_cache(_KEPT)
def _programs(functions: tuple[Any, ...]) -> dict[Any, Any]:
    return {}


def jit_for_recent(fn: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jax.jit`, for a function that is passed the caller's."""

    @functools.wraps(fn)
    def call(*args: Any) -> Any:
        programs = programs_for(args)
        if call not in programs:
            # JAX keeps a program as long as its function lives.
            programs[call] = jax.jit(functools.wraps(fn)(lambda *args: fn(*args)), **options)
        return programs[call](*args)

    return call
