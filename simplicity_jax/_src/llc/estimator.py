"""`estimate_llc`: from its arguments to a result."""

import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
from flax.core import FrozenDict
from jaxtyping import ArrayLike, PRNGKeyArray

from simplicity_jax._src.core.checks import check_choice, check_positive
from simplicity_jax._src.core.control import is_traced
from simplicity_jax._src.core.devices import Devices, adopt_callers_mesh, vary_like
from simplicity_jax._src.core.keys import check_key, derive_keys
from simplicity_jax._src.llc import arguments
from simplicity_jax._src.llc.chains.checkpoint import Checkpointer
from simplicity_jax._src.llc.chains.identity import identify
from simplicity_jax._src.llc.chains.layout import choose_layout
from simplicity_jax._src.llc.chains.loop import Run
from simplicity_jax._src.llc.chains.moves import Problem
from simplicity_jax._src.llc.chains.rounds import progress_bar, run_directly, run_traced
from simplicity_jax._src.llc.curvature import count_directions
from simplicity_jax._src.llc.judging.result import LLCResult
from simplicity_jax._src.llc.judging.summary import summarize
from simplicity_jax._src.llc.reference import Look, prepare_reference
from simplicity_jax._src.llc.target import Target
from simplicity_jax._src.objective.data import open_data
from simplicity_jax._src.objective.objective import LossFn
from simplicity_jax._src.samplers.base import Sampler

UNRELIABLE = "This LLC is not reliable."
_prepare_compiled = jax.jit(prepare_reference, static_argnums=(0, 1, 2))


@adopt_callers_mesh
def estimate_llc(
    key: PRNGKeyArray,
    loss_fn: LossFn,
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
      batch_size: examples per step. The default is all the data up to 2,048 examples, else 512,
        and fewer where an example is costly.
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
      driver: "scan" compiles loops of steps, and "host" calls the gradient step by step.
      checkpoint_dir: a folder or a bucket to save the run in, and to resume it from.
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
    key, sampler = check_key(key), arguments.read_sampler(sampler)
    watched = arguments.read_observables(observables)
    schedule = arguments.read_schedule(num_chains, num_steps, burn_in, thin, watched, sampler)
    num_chains = int(num_chains)
    arithmetic = arguments.read_arithmetic(microbatches, compute_dtype, matmul_precision)
    check_choice("control_variates", control_variates, (None, True, False))
    if control_variates is None and not sampler.prefers_control_variates:
        control_variates = False
    check_positive("checkpoint_every", checkpoint_every, allow_zero=True)
    opened, feed = open_data(data, n, batch_size, sampler.full_batch)
    quantity = arguments.read_quantity(nbeta, localization, opened.n)
    given = (key, loss_fn, params, opened, mask, sampler, watched, quantity)
    saving, traced = checkpoint_dir is not None, is_traced(given)
    execution = arguments.read_execution(driver, chains_at_once, feed, saving, traced)

    checkpointer = (
        None if checkpoint_dir is None else Checkpointer(checkpoint_dir, checkpoint_every)
    )
    first_order = checkpointer.first_order if checkpointer else None
    chain_key, batch_key = derive_keys(key)
    may_shrink = batch_size is None and not sampler.full_batch and first_order is None
    objective, placement, batches = arguments.read_objective(
        batch_key,
        (loss_fn, params, mask),
        (opened, feed),
        arithmetic,
        devices,
        may_shrink,
        first_order,
    )
    arguments.check_draws(objective, watched, schedule, num_chains)
    cost, per_example = objective.survey(batches[0])
    layout = choose_layout(objective, cost, placement, execution, num_chains, bool(watched))
    settings = arguments.describe(sampler, objective, schedule, num_chains)

    shared = arguments.as_arrays(chain_key, sampler, watched, quantity, schedule, objective, traced)
    inputs = placement.put(shared), objective, batches
    shared, objective, batches = vary_like(inputs, inputs) if traced else inputs
    chain_key, sampler, watched, quantity, lengths = shared

    total = num_chains * schedule.num_steps
    with progress_bar(total, progress and not traced) as bar:
        reference = None
        if checkpointer:
            identity = identify(chain_key, objective, batches[0], sampler, watched, *quantity)
            checkpointer.claim(
                settings | identity, None if objective.data.whole else control_variates
            )
            reference = checkpointer.reference(objective.origin)
        if reference is None:
            share = objective.data.n / (total * objective.data.batch_size)
            directions = 0 if first_order else count_directions(objective, schedule.num_steps)
            look = Look(per_example, share, control_variates, directions, sampler._softens, traced)
            prepare = _prepare_compiled if traced else prepare_reference
            reference = prepare(look, layout, feed, objective, batches, *quantity)
        target = Target(objective, placement.put(reference, objective.origin), *quantity)
        problem = Problem(chain_key, target, sampler, watched, lengths, type(sampler))
        if traced:
            record = run_traced(problem, layout, schedule, num_chains)
        else:
            objective.check_finite(reference.finite_loss, reference.finite_gradient)
            run = Run(problem, layout, schedule, feed)
            record = run_directly(run, num_chains, checkpointer, bar)
    result = summarize(record, target, arguments.numbers(sampler), FrozenDict(settings))
    if not traced and not result.ok:
        warnings.warn(f"{UNRELIABLE} {result.message}", RuntimeWarning, stacklevel=3)
    return result
