"""Reading the arguments of `estimate_llc` into a few named values."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from simplicity_jax._src.core.checks import (
    check_callable,
    check_choice,
    check_count,
    check_positive,
    check_size,
)
from simplicity_jax._src.core.devices import Devices, Placement
from simplicity_jax._src.core.keys import KeyWords, as_key
from simplicity_jax._src.llc.chains.layout import Execution
from simplicity_jax._src.llc.chains.moves import Static
from simplicity_jax._src.llc.chains.schedule import Schedule
from simplicity_jax._src.objective.data import Batch, Data, Feed, fill
from simplicity_jax._src.objective.masks import select_weights
from simplicity_jax._src.objective.objective import Arithmetic, Objective, build_objective
from simplicity_jax._src.samplers.adaptive import adaptive
from simplicity_jax._src.samplers.base import Sampler

Observables = dict[str, jax.tree_util.Partial]
_DEFAULT_DRAWS = 1000
_LONGEST_TUNING = 2000  # steps, where num_steps is only a ceiling
_MOST_BATCHES = 8  # on which L(0) is taken
_EXAMPLES_FOR_ZERO = 2048
_STEPS_PER_BATCH = 400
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


def read_schedule(
    num_chains: Any, lengths: tuple[Any, ...], watched: Observables, sampler: Sampler
) -> Schedule:
    """`lengths` is `num_steps`, `burn_in`, `thin` and `tolerance`."""
    num_steps, burn_in, thin, tolerance = lengths
    num_steps = check_count("num_steps", num_steps)
    check_size(28, num_steps=num_steps)
    check_size(20, num_chains=check_count("num_chains", num_chains))
    check_size(30, num_steps=num_steps, num_chains=int(num_chains))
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
    return Schedule(num_steps, burn_in, thin, sampler.adapts, tolerance, drops_half)


def read_arithmetic(microbatches: Any, dtype: Any, matmul_precision: str | None) -> Arithmetic:
    if dtype is not None and not jnp.issubdtype(dtype := jnp.dtype(dtype), jnp.floating):
        raise TypeError(f"compute_dtype must be a float type such as jnp.bfloat16; got {dtype!r}.")
    return Arithmetic(check_count("microbatches", microbatches), dtype, matmul_precision)


def read_quantity(nbeta: Any, localization: Any, n: int) -> tuple[Any, ...]:
    if nbeta is None and n < 2:
        raise ValueError("nbeta defaults to n / log n, which needs two examples. Pass nbeta.")
    nbeta = check_positive("nbeta", n / math.log(n) if nbeta is None else nbeta)
    return nbeta, check_positive("localization", localization, allow_zero=True)


def read_execution(driver: Any, at_once: Any, feed: Feed, saving: bool, traced: bool) -> Execution:
    check_choice("driver", driver, ("auto", "scan", "host"))
    if traced and (feed is not None or saving or driver == "host"):
        raise ValueError(
            "A host source of data, checkpoint_dir and driver='host' need a direct call. "
            "Call estimate_llc outside jit, vmap and pmap; it compiles its own steps."
        )
    driver = "scan" if traced else driver if feed is None else "host"
    return Execution(
        driver, at_once if at_once is None else check_count("chains_at_once", at_once), traced
    )


def read_objective(
    key: KeyWords,
    model: tuple[Any, Any, Any],
    opened: tuple[Data, Feed],
    arithmetic: Arithmetic,
    devices: Devices,
    may_shrink: bool,
    first_order: list[str] | None,
) -> tuple[Objective, Placement]:
    """`model` is `loss_fn`, `params` and `mask`."""
    (loss_fn, params, mask), (data, feed), parts = model, opened, arithmetic.microbatches
    if data.batch_size % parts:
        raise ValueError(f"microbatches ({parts}) must divide batch_size ({data.batch_size}).")
    selection = select_weights(mask, params, 0 if first_order else _MOST_IDLE)
    if first_order:
        selection = {name: selection[name] for name in first_order if name in selection} | selection
    objective, placement = build_objective(loss_fn, params, selection, data, arithmetic, devices)
    if may_shrink and data.indexed:
        first = fill(feed, _draw_some(key, objective.data.replace(source=None))[0])
        size = objective.survey(first).cost.affordable_batch(data.batch_size)
        smaller = objective.data.replace(batch_size=size + -size % parts)
        objective = objective.replace(data=smaller)
    return objective, placement


def first_batches(key: KeyWords, data: Data, feed: Feed, num_steps: int) -> tuple[Batch, ...]:
    """Those on which w* is looked at: two, and more where they are small and the run is long."""
    count = max(min(_EXAMPLES_FOR_ZERO // data.batch_size, num_steps // _STEPS_PER_BATCH), 2)
    drawn = _draw_some(key, data.replace(source=None))[: 1 if data.whole else count]
    return tuple(fill(feed, batch) for batch in drawn)


@jax.jit
def _draw_some(words: KeyWords, data: Data) -> list[Batch]:
    others = jax.vmap(jax.random.fold_in, (None, 0))(as_key(words), np.arange(1, _MOST_BATCHES))
    drawn = jax.vmap(data.draw)(jnp.concatenate([as_key(words)[None], others]))
    return [jax.tree.map(lambda x, i=i: x[i], drawn) for i in range(_MOST_BATCHES)]


def as_arrays(
    key: KeyWords,
    sampler: Sampler,
    watched: Observables,
    quantity: tuple[Any, ...],
    schedule: Schedule,
    objective: Objective,
    traced: bool,
) -> tuple[Any, ...]:
    """The first five, as arrays whose other values need no other program."""
    dtype = jnp.result_type(*objective.origin.values())
    quantity = tuple(jnp.asarray(x, dtype) if traced else dtype.type(x) for x in quantity)
    steps = schedule.burn_in, schedule.num_steps
    lengths = Static(steps) if sampler._needs_static_lengths else tuple(map(np.int32, steps))
    shared = key, sampler, watched, quantity, lengths
    return shared if traced else jax.device_put(shared)


def check_draws(
    objective: Objective, watched: Observables, schedule: Schedule, chains: int
) -> None:
    for name, fn in watched.items():
        size = sum(x.size for x in jax.tree.leaves(_observe.eval_shape(objective, fn)))
        sizes = {"num_chains": chains, "draws": len(schedule.draw_steps)}
        check_size(33, **sizes, **{f"the size of observables[{name!r}]": size})


@jax.jit
def _observe(objective: Objective, fn: jax.tree_util.Partial) -> Any:
    return objective.observe(fn, objective.origin)


def numbers(sampler: Sampler) -> dict[str, Any]:
    """The sampler's scalar fields that may be traced."""
    leaves = jax.tree.leaves_with_path(sampler)
    return {path[0].name: x for path, x in leaves if len(path) == 1 and np.ndim(x) == 0}


def describe(
    sampler: Sampler, objective: Objective, schedule: Schedule, chains: int, is_relative: bool
) -> dict[str, Any]:
    """The arguments that are never traced, which a result keeps as plain values."""
    arithmetic = objective.arithmetic
    return {
        "sampler": type(sampler).__name__,
        "n": objective.data.n,
        "batch_size": objective.data.batch_size,
        "num_chains": chains,
        "num_steps": schedule.num_steps,
        "burn_in": schedule.burn_in,
        "thin": schedule.thin,
        "microbatches": arithmetic.microbatches,
        "compute_dtype": arithmetic.compute_dtype and arithmetic.compute_dtype.name,
        "matmul_precision": arithmetic.matmul_precision,
        **({"tolerance": schedule.tolerance} if schedule.tolerance else {}),
        **({"relative": True} if is_relative else {}),
    } | {
        name: value
        for name, value in vars(sampler).items()
        if name not in numbers(sampler) and isinstance(value, str | int | float)
    }
