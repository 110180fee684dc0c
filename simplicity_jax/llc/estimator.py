"""`estimate_llc`: reads the arguments, picks a driver and returns the result."""

import math
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax.core import FrozenDict
from jaxtyping import ArrayLike, PRNGKeyArray

from simplicity_jax._checks import (
    check_callable,
    check_choice,
    check_count,
    check_key,
    check_positive,
    is_traced,
)
from simplicity_jax._devices import Devices, adopt_callers_mesh, vary_like
from simplicity_jax._random import derive_keys
from simplicity_jax.llc.chain import Problem
from simplicity_jax.llc.checkpoint import Checkpointer, identify
from simplicity_jax.llc.data import HostSource, Source, open_source, sample_batch
from simplicity_jax.llc.drivers import run_from_host, run_traced
from simplicity_jax.llc.layout import choose_layout
from simplicity_jax.llc.loss import build_loss
from simplicity_jax.llc.reference import losses_at_origin, prepare_reference
from simplicity_jax.llc.result import LLCResult, summarize
from simplicity_jax.llc.schedule import Schedule
from simplicity_jax.llc.status import Status
from simplicity_jax.llc.target import Target
from simplicity_jax.samplers import Sampler, adaptive

_DEFAULT_DRAWS = 1000


@adopt_callers_mesh
def estimate_llc(
    key: PRNGKeyArray,
    loss_fn: Callable[[Any, Any], ArrayLike],
    params: Any,
    data: Any,
    *,
    localization: ArrayLike = 1.0,
    nbeta: ArrayLike | None = None,
    sampler: Sampler | None = None,
    num_chains: int = 4,
    num_steps: int = 4000,
    burn_in: int | None = None,
    batch_size: int | None = None,
    n: int | None = None,
    mask: Any = None,
    observables: Mapping[str, Callable[[Any], Any]] | None = None,
    thin: int | None = None,
    control_variates: bool | None = None,
    microbatches: int = 1,
    compute_dtype: Any = None,
    matmul_precision: str | None = "highest",
    devices: Devices = None,
    chains_at_once: int | None = None,
    driver: Literal["auto", "scan", "host"] = "auto",
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: float = 300.0,
    progress: bool = True,
) -> LLCResult:
    """Estimate the local learning coefficient at w* = `params`.

        llc = nbeta (E[L(w)] - L(w*)),    p(w) ~ exp(-nbeta L(w) - localization/2 |w - w*|^2)

    `localization` and `nbeta` define the quantity. The other settings only decide how well it
    is computed. The function is pure, and works inside `jit`, `vmap`, `pmap` and `shard_map`.

    Args:
      key: a JAX random key.
      loss_fn: `loss_fn(params, batch)` gives one loss per example, or their mean. Pass the same
        function object at every call, or each call compiles again.
      params: a pytree, linen variables or an NNX module. Only trainable weights move.
      data: a pytree of arrays, memory-mapped or not, with one row per example; or, with `n`, a
        pure function from a key to a batch, or an iterable of batches.
      localization: gamma, the strength of the pull towards w*.
      nbeta: the inverse temperature times n. The default is n / log n.
      sampler: from `samplers`. The default, `samplers.adaptive()`, tunes itself.
      num_chains: independent chains.
      num_steps: steps per chain, burn-in included.
      burn_in: steps left out of the estimate. The default is half of them.
      batch_size: examples per step. The default is all the data up to 2,048 examples, else 512.
      n: the number of training examples, where `data` does not show it.
      mask: which weights move: a pytree prefix of booleans or boolean arrays, a path pattern
        such as "Dense_0" or "*/kernel", an NNX filter, or a list of patterns and filters.
      observables: name to `fn(params)`, recorded after burn-in.
      thin: steps between draws of the observables. The default keeps at most 1,000 draws.
      control_variates: subtract each batch's gradient error at w*, at a second gradient per
        step. By default only the default sampler does, and only where there is such an error.
      microbatches: accumulate each gradient over this many equal parts of the batch.
      compute_dtype: cast weights and data to this for `loss_fn`. Chains stay in float32.
      matmul_precision: for `jax.default_matmul_precision`; None keeps the caller's setting.
      devices: a list of devices or a mesh to spread the chains over.
      chains_at_once: chains vectorised per device; the others wait their turn.
      driver: "scan" compiles loops of steps, and "host" calls one compiled step at a time.
      checkpoint_dir: a folder to save the run in, and to resume it from.
      checkpoint_every: seconds between saves.
      progress: whether a direct call that takes over three seconds shows a progress bar.

    Returns:
      An `LLCResult`. A direct call warns if it is not `ok`.

    Example:
      >>> x = jax.random.normal(jax.random.key(0), (1000, 6))
      >>> loss_fn = lambda w, x: (x @ w) ** 2 / 2
      >>> result = sj.estimate_llc(jax.random.key(1), loss_fn, jnp.zeros(6), x)
      >>> round(float(result.llc))  # a regular model: half the number of weights
      3

    Reference: Lau, Furman, Wang, Murfet and Wei, arXiv 2308.12108.
    """
    key = check_key(key)
    sampler = adaptive() if sampler is None else sampler
    if not isinstance(sampler, Sampler):
        raise TypeError(f"sampler must be a Sampler, such as samplers.sgld(1e-4); got {sampler!r}.")
    num_chains = check_count("num_chains", num_chains)
    watched = _check_observables(observables)
    schedule = _check_schedule(num_steps, burn_in, thin, bool(watched), sampler.adapts)
    check_choice("driver", driver, ("auto", "scan", "host"))
    check_choice("control_variates", control_variates, (None, True, False))
    check_positive("checkpoint_every", checkpoint_every, allow_zero=True)
    if chains_at_once is not None:
        chains_at_once = check_count("chains_at_once", chains_at_once)
    source = open_source(data, n, batch_size, sampler.full_batch)
    if nbeta is None and source.n < 2:
        raise ValueError("nbeta defaults to n / log n, which needs two examples. Pass nbeta.")
    nbeta = check_positive("nbeta", source.n / math.log(source.n) if nbeta is None else nbeta)
    localization = check_positive("localization", localization, allow_zero=True)
    microbatches = _check_microbatches(microbatches, source.batch_size)
    loss, placement = build_loss(
        loss_fn, params, mask, devices, microbatches, _check_dtype(compute_dtype), matmul_precision
    )

    feed = source if isinstance(source, HostSource) else None
    arrays = (key, loss, None if feed else source, sampler, watched)
    traced = is_traced(arrays, nbeta, localization)
    if traced and (feed or checkpoint_dir is not None or driver == "host"):
        raise ValueError(
            "A host source of data, checkpoint_dir and driver='host' need a direct call. "
            "Call estimate_llc outside jit, vmap and pmap; it compiles its own steps."
        )
    chain_key, reference_key = derive_keys(key)
    chain_key, loss, on_device, sampler, watched = placement.put((chain_key, *arrays[1:]))
    dtype = jnp.result_type(*loss.model.weights.values())
    nbeta, localization = jnp.asarray(nbeta, dtype), jnp.asarray(localization, dtype)
    if traced:
        inputs = (chain_key, loss, on_device, sampler, nbeta, localization)
        chain_key, loss, on_device, sampler, nbeta, localization = vary_like(inputs, inputs)
    batch = sample_batch(feed or on_device, reference_key)

    if control_variates is None and not sampler.prefers_control_variates:
        control_variates = False
    reference = prepare_reference(
        reference_key,
        loss,
        feed or on_device,
        batch,
        nbeta,
        localization,
        examples_to_see=num_chains * schedule.num_steps * source.batch_size,
        control_variates=control_variates,
        traced=traced,
    )
    if not traced and not reference.finite:
        raise ValueError(Status.NON_FINITE_LOSS.message)
    target = Target(loss, *placement.put((reference, nbeta, localization)))
    problem = Problem(chain_key, target, on_device, sampler, watched, schedule)
    layout = choose_layout(loss, batch[0], placement, num_chains, driver, chains_at_once)
    settings = _settings(problem, source, num_chains)

    if traced:
        record = run_traced(problem, layout, num_chains)
    else:
        checkpointer = None
        if checkpoint_dir is not None:
            identity = settings | identify(problem, layout.round_size, batch[0])
            first_loss = float(losses_at_origin(loss, batch[0]).mean())
            checkpointer = Checkpointer(
                checkpoint_dir, checkpoint_every, identity, first_loss, feed
            )
        record = run_from_host(problem, layout, num_chains, feed, checkpointer, progress)
    result = summarize(record, target, _numbers(sampler), FrozenDict(settings))
    if not traced and not result.ok:
        warnings.warn(f"This LLC is not reliable. {result.message}", RuntimeWarning, stacklevel=3)
    return result


def _check_schedule(
    num_steps: int, burn_in: int | None, thin: int | None, observed: bool, adapts: bool
) -> Schedule:
    num_steps = check_count("num_steps", num_steps)
    burn_in = num_steps // 2 if burn_in is None else check_count("burn_in", burn_in, minimum=0)
    if burn_in >= num_steps:
        raise ValueError(
            f"burn_in ({burn_in}) leaves no step of num_steps ({num_steps}), which includes it. "
            "Lower burn_in or raise num_steps."
        )
    default_thin = math.ceil((num_steps - burn_in) / _DEFAULT_DRAWS)
    thin = default_thin if thin is None else check_count("thin", thin)
    return Schedule(num_steps, burn_in, thin if observed else None, adapts)


def _check_observables(observables: Any) -> dict[str, jax.tree_util.Partial]:
    observables = {} if observables is None else observables
    if not isinstance(observables, Mapping) or not all(isinstance(k, str) for k in observables):
        raise TypeError("observables must map names to functions, as in {'norm': fn}.")
    return {
        name: check_callable(f"observables[{name!r}]", fn, "of params")
        for name, fn in observables.items()
    }


def _check_microbatches(microbatches: int, batch_size: int) -> int:
    if batch_size % check_count("microbatches", microbatches):
        raise ValueError(f"microbatches ({microbatches}) must divide batch_size ({batch_size}).")
    return int(microbatches)


def _check_dtype(dtype: Any) -> Any:
    if dtype is not None and not jnp.issubdtype(jnp.dtype(dtype), jnp.floating):
        raise TypeError(f"compute_dtype must be a float type such as jnp.bfloat16; got {dtype!r}.")
    return None if dtype is None else jnp.dtype(dtype)


def _numbers(sampler: Sampler) -> dict[str, Any]:
    """The sampler's scalar fields that may be traced."""
    leaves = jax.tree.leaves_with_path(sampler)
    return {path[0].name: x for path, x in leaves if len(path) == 1 and np.ndim(x) == 0}


def _settings(problem: Problem, source: Source, num_chains: int) -> dict[str, Any]:
    """The arguments that are never traced, which a result keeps as plain values."""
    loss, sampler, schedule = problem.target.loss, problem.sampler, problem.schedule
    return {
        "sampler": type(sampler).__name__,
        "n": source.n,
        "batch_size": source.batch_size,
        "num_chains": num_chains,
        "num_steps": schedule.num_steps,
        "burn_in": schedule.burn_in,
        "thin": schedule.thin,
        "microbatches": loss.microbatches,
        "compute_dtype": loss.compute_dtype and loss.compute_dtype.name,
        "matmul_precision": loss.matmul_precision,
    } | {
        name: value
        for name, value in vars(sampler).items()
        if name not in _numbers(sampler) and isinstance(value, str | int | float)
    }
