"""Reading the arguments of `estimate_llc` into a few named values."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from simplicity_jax._src.core.checks import check_callable, check_count, check_positive, check_size
from simplicity_jax._src.core.devices import Placement
from simplicity_jax._src.core.keys import KeyWords, as_key
from simplicity_jax._src.core.programs import jit_for_recent
from simplicity_jax._src.llc.schedule import Schedule
from simplicity_jax._src.objective.data import Batch, Data
from simplicity_jax._src.objective.masks import select_weights
from simplicity_jax._src.objective.objective import Arithmetic, Objective, build_objective
from simplicity_jax._src.samplers.adaptive import adaptive
from simplicity_jax._src.samplers.base import Sampler

Observables = dict[str, jax.tree_util.Partial]
DEFAULT_STEPS, _SHORT_RUN = 4000, 1000
_DEFAULT_DRAWS = 1000
_LONGEST_TUNING = 2000  # steps, where num_steps is only a ceiling
_MOST_IDLE = 2**22  # frozen weights that a chain carries, to spare another compilation


def read_sampler(sampler: Any) -> Sampler:
    if not isinstance(sampler, Sampler | None):
        raise TypeError(f"sampler must be a Sampler, such as samplers.sgld(1e-4); got {sampler!r}.")
    return adaptive() if sampler is None else sampler


def read_observables(observables: Any) -> Observables:
    observables = {} if observables is None else observables
    if not isinstance(observables, Mapping) or not all(isinstance(k, str) for k in observables):
        raise TypeError("observables must map names to functions, as in {'norm': fn}.")
    return {
        name: check_callable(f"observables[{name!r}]", fn, "of params")
        for name, fn in observables.items()
    }


def read_schedule(options: Mapping[str, Any], watched: Observables, sampler: Sampler) -> Schedule:
    names = "num_chains", "num_steps", "burn_in", "thin", "tolerance"
    num_chains, num_steps, burn_in, thin, tolerance = map(options.get, names)
    is_open = num_steps is None and burn_in is None and tolerance is None
    # Observables need the draws, and some samplers a program for each length.
    short_run = _SHORT_RUN if is_open and not watched and not sampler.static_lengths else None
    num_steps = check_count("num_steps", DEFAULT_STEPS if num_steps is None else num_steps)
    check_size(28, num_steps=num_steps)
    check_size(20, num_chains=(num_chains := check_count("num_chains", num_chains)))
    check_size(30, num_steps=num_steps, num_chains=num_chains)
    if isinstance(tolerance, jax.core.Tracer):
        raise TypeError("tolerance must be a Python number (static under jit).")
    tolerance = tolerance if tolerance is None else check_positive("tolerance", tolerance, below=1)
    drops_half = tolerance is not None and burn_in is None
    if burn_in is None:
        burn_in = min(num_steps // 2, _LONGEST_TUNING) if drops_half else num_steps // 2
    if (burn_in := check_count("burn_in", burn_in, minimum=0)) >= num_steps:
        raise ValueError(
            f"burn_in ({burn_in}) leaves no step of num_steps ({num_steps}), which includes it. "
            "Lower burn_in or raise num_steps."
        )
    default_thin = math.ceil((num_steps - burn_in) / _DEFAULT_DRAWS)
    thin = default_thin if thin is None else check_count("thin", thin)
    thin = thin if watched else None
    return Schedule(num_steps, burn_in, thin, tolerance, drops_half, short_run)


def with_fixed_length(options: Mapping[str, Any]) -> dict[str, Any]:
    """For runs that must all be of one length."""
    return (
        {**options, "num_steps": DEFAULT_STEPS} if options.get("num_steps") is None else {**options}
    )


def read_nbeta(nbeta: Any, n: int) -> Any:
    if nbeta is None and n < 2:
        raise ValueError("nbeta defaults to n / log n, which needs two examples. Pass nbeta.")
    return check_positive("nbeta", n / math.log(n) if nbeta is None else nbeta)


def read_objective(
    loss_fn: Any, params: Any, data: Data, options: Mapping[str, Any]
) -> tuple[Objective, Placement]:
    dtype, parts = options["compute_dtype"], check_count("microbatches", options["microbatches"])
    if dtype is not None and not jnp.issubdtype(dtype := jnp.dtype(dtype), jnp.floating):
        raise TypeError(f"compute_dtype must be a float type such as jnp.bfloat16; got {dtype!r}.")
    if data.batch_size % parts:
        raise ValueError(f"microbatches ({parts}) must divide batch_size ({data.batch_size}).")
    order = options.get("order of arrays")  # a checkpoint may need its own
    selection = select_weights(options["mask"], params, 0 if order else _MOST_IDLE)
    selection = {name: selection[name] for name in order or () if name in selection} | selection
    precision = "highest" if options["matmul_precision"] == "auto" else options["matmul_precision"]
    arithmetic = Arithmetic(parts, dtype, precision)
    return build_objective(loss_fn, params, selection, data, arithmetic, options["devices"])


def first_batch(key: KeyWords, data: Data) -> Batch:
    return _draw(key, data.replace(source=None))


@jax.jit
def _draw(words: KeyWords, data: Data) -> Batch:
    return data.draw(as_key(words))


def check_draws(
    objective: Objective, watched: Observables, schedule: Schedule, chains: int
) -> None:
    for name, fn in watched.items():
        size = sum(x.size for x in jax.tree.leaves(observed(objective, fn)))
        sizes = {"num_chains": chains, "draws": len(schedule.draw_steps)}
        check_size(33, **sizes, **{f"the size of observables[{name!r}]": size})


def observed(objective: Objective, fn: jax.tree_util.Partial) -> Any:
    """The shapes of an observable."""
    return jax.eval_shape(_observe, objective, fn)


@jit_for_recent
def _observe(objective: Objective, fn: jax.tree_util.Partial) -> Any:
    return objective.observe(fn, objective.origin)


def numbers(sampler: Sampler) -> dict[str, Any]:
    """The sampler's scalar fields that may be traced."""
    leaves = jax.tree.leaves_with_path(sampler)
    return {path[0].name: x for path, x in leaves if len(path) == 1 and np.ndim(x) == 0}
