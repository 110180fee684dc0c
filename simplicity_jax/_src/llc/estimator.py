"""`estimate_llc`: from its arguments to a result."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax.core import FrozenDict
from jaxtyping import ArrayLike, PRNGKeyArray

from simplicity_jax._src.core.checks import check_choice, check_positive
from simplicity_jax._src.core.control import is_traced
from simplicity_jax._src.core.devices import Devices, adopt_callers_mesh, vary_like
from simplicity_jax._src.core.keys import check_key, derive_keys
from simplicity_jax._src.io.identity import identify
from simplicity_jax._src.llc import arguments
from simplicity_jax._src.llc.chains.checkpoint import Checkpointer
from simplicity_jax._src.llc.chains.layout import choose_layout
from simplicity_jax._src.llc.chains.loop import Run
from simplicity_jax._src.llc.chains.moves import Problem
from simplicity_jax._src.llc.chains.rounds import progress_bar, run_directly, run_traced
from simplicity_jax._src.llc.chains.sink import Streamed
from simplicity_jax._src.llc.curvature import count_directions
from simplicity_jax._src.llc.judging.regime import Regime
from simplicity_jax._src.llc.judging.result import Census, LLCResult
from simplicity_jax._src.llc.judging.stopping import is_enough
from simplicity_jax._src.llc.judging.summary import facts_of, summarize
from simplicity_jax._src.llc.localization import Localization, read_localization
from simplicity_jax._src.llc.reference import Look, prepare_reference
from simplicity_jax._src.llc.target import Target
from simplicity_jax._src.objective.data import open_data
from simplicity_jax._src.objective.objective import LossFn
from simplicity_jax._src.objective.weighing import weigh
from simplicity_jax._src.samplers.adaptive import Adaptive
from simplicity_jax._src.samplers.base import Sampler

UNRELIABLE = "This LLC is not reliable."
_MISLEADING = "This LLC is computed correctly, but is not a local learning coefficient."
_prepare_compiled = jax.jit(prepare_reference, static_argnums=(0, 1, 2))


@adopt_callers_mesh
def estimate_llc(
    key: PRNGKeyArray,
    loss_fn: LossFn,
    params: Any,
    data: Any,
    *,
    localization: Localization = 1.0,
    nbeta: ArrayLike | None = None,
    sampler: Sampler | None = None,
    num_chains: int = 4,
    num_steps: int = 4000,
    burn_in: int | None = None,
    tolerance: float | None = None,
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
      loss_fn: `loss_fn(params, batch)` gives one loss per example, their mean, or `weighted`
        losses. Pass the same function object at every call, or each call compiles again.
      params: a pytree, linen variables or an NNX module. Only trainable weights move.
      data: a pytree of arrays, memory-mapped or not, with one row per example; or, with `n`, a
        pure function from a key to a batch, or an iterable of batches.
      localization: gamma, the strength of the pull towards w*: a number, or `relative(g)`.
        `calibrate` chooses one.
      nbeta: the inverse temperature times n. The default is n / log n.
      sampler: from `samplers`. The default, `samplers.adaptive()`, tunes itself.
      num_chains: independent chains.
      num_steps: steps per chain, burn-in included.
      burn_in: steps left out of the estimate. The default is half of them.
      tolerance: stop once the trace has settled and the standard error is this share of the
        estimate, with `num_steps` as the ceiling. A run that ends above it is `IMPRECISE`.
        Under `jit` every step is taken.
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
      An `LLCResult`. A direct call warns if it is not `ok`, or its regime is not `LOCAL`.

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
    sink = observables.sink if isinstance(observables, Streamed) else None
    lengths: Any = num_steps, burn_in, thin, tolerance
    schedule = arguments.read_schedule(num_chains, lengths, watched, sampler)
    num_chains = int(num_chains)
    arithmetic = arguments.read_arithmetic(microbatches, compute_dtype, matmul_precision)
    check_choice("control_variates", control_variates, (None, True, False))
    if control_variates is None and not sampler.prefers_control_variates:
        control_variates = False
    check_positive("checkpoint_every", checkpoint_every, allow_zero=True)
    opened, feed = open_data(data, n, batch_size, sampler.full_batch)
    gamma, is_relative = read_localization(localization)
    quantity = arguments.read_quantity(nbeta, gamma, opened.n)
    given = (key, loss_fn, params, opened, mask, sampler, watched, quantity)
    saving, traced = checkpoint_dir is not None, is_traced(given)
    execution = arguments.read_execution(driver, chains_at_once, feed, saving, traced)

    checkpointer = (
        None if checkpoint_dir is None else Checkpointer(checkpoint_dir, checkpoint_every)
    )
    first_order = checkpointer.first_order if checkpointer else None
    chain_key, batch_key = derive_keys(key)
    may_shrink = batch_size is None and not sampler.full_batch and first_order is None
    objective, placement = arguments.read_objective(
        batch_key,
        (loss_fn, params, mask),
        (opened, feed),
        arithmetic,
        devices,
        may_shrink,
        first_order,
    )
    batches = arguments.first_batches(batch_key, objective.data, feed, schedule.num_steps)
    # A checkpoint knows the weights as given, whose sizes another device would round otherwise.
    as_given, objective = objective, objective.in_own_units(placement) if is_relative else objective
    arguments.check_draws(objective, {} if sink else watched, schedule, num_chains)
    cost, per_example, _ = objective.survey(batches[0])
    objective = weigh(objective, feed, batches[0])
    layout = choose_layout(objective, cost, placement, execution, num_chains, bool(watched))
    settings = arguments.describe(sampler, objective, schedule, num_chains, is_relative)

    shared = arguments.as_arrays(chain_key, sampler, watched, quantity, schedule, objective, traced)
    inputs = placement.put(shared), objective, batches
    shared, objective, batches = vary_like(inputs, inputs) if traced else inputs
    chain_key, sampler, watched, quantity, lengths = shared

    total = num_chains * schedule.num_steps
    with progress_bar(total, progress and not traced) as bar:
        reference = None
        if checkpointer:
            fixed = dict.fromkeys(("tolerance", "relative")) | settings
            fixed |= {"nbeta": float(quantity[0]), "localization": float(quantity[1])}
            mapped = getattr(feed, "arrays", batches[0].examples)
            identity = identify(chain_key, as_given, batches[0], mapped, sampler, watched, fixed)
            checkpointer.claim(identity, None if objective.data.whole else control_variates)
            if sink and not sink.open(
                schedule, num_chains, checkpointer.name, checkpointer.reached
            ):
                checkpointer.start_again()
            reference = checkpointer.reference(objective.origin)
        elif sink:
            sink.open(schedule, num_chains, None, ())
        if reference is None:
            share = objective.data.n / (total * objective.data.batch_size)
            directions = 0 if first_order else count_directions(objective, schedule.num_steps)
            for_mass = isinstance(sampler, Adaptive)
            look = Look(per_example, share, control_variates, directions, for_mass, traced)
            prepare = _prepare_compiled if traced else prepare_reference
            reference = prepare(look, layout, feed, objective, batches, *quantity)
        target = Target(objective, placement.put(reference, objective.origin), *quantity)
        problem = Problem(chain_key, target, sampler, watched, lengths, type(sampler))
        facts = facts_of(target, cost.polynomial)
        if traced:
            record, stop = run_traced(problem, layout, schedule, num_chains), schedule.num_steps
        else:
            objective.check_finite(reference.finite_loss, reference.finite_gradient)
            run = Run(problem, layout, schedule, feed, sink)
            enough = partial(is_enough, facts, schedule)
            record, stop = run_directly(run, num_chains, checkpointer, bar, enough)
    fields: Any = summarize(record, facts, schedule, stop) | {
        "nbeta": target.nbeta,
        "localization": target.localization,
        "sampler": arguments.numbers(sampler),
        "census": Census(objective.moving, reference.finite_gradient, objective.model.array_names),
    }
    if sampler.prefers_control_variates and reference.corrected is not None:
        xp: Any = jnp if traced else np
        fields["tuned"] |= {"control_variates": xp.full(num_chains, target.reference.corrected)}
    fields = jax.tree.map(jnp.asarray, fields) if traced else jax.device_put(jax.device_get(fields))
    settings |= {"num_steps": stop, "burn_in": schedule.window(stop).start}
    result = LLCResult(**fields, settings=FrozenDict(settings))
    if not traced and not result.ok:
        warnings.warn(f"{UNRELIABLE} {result.message}", RuntimeWarning, stacklevel=3)
    elif not traced and int(fields["regime"]) != Regime.LOCAL:
        warnings.warn(f"{_MISLEADING} {result.message}", UserWarning, stacklevel=3)
    return result


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """For callers that expect some bad runs, and report them in their own way."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", f"{UNRELIABLE}|{_MISLEADING}")
        yield
