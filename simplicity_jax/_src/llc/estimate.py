"""`estimate_llc`: from its arguments to a result."""

import contextlib
import inspect
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

from simplicity_jax._src.core.devices import Devices, adopt_callers_mesh
from simplicity_jax._src.core.progress import Bar, progress_bar
from simplicity_jax._src.core.reporting import some, warn
from simplicity_jax._src.llc.drive import Progress, Sink
from simplicity_jax._src.llc.judging.result import LLCResult
from simplicity_jax._src.llc.judging.summary import summarize
from simplicity_jax._src.llc.localization import Localization, Relative
from simplicity_jax._src.llc.plan import Plan, make_plan
from simplicity_jax._src.llc.resuming import Checkpointer, open_checkpoint
from simplicity_jax._src.llc.site import Site
from simplicity_jax._src.llc.walk import choose, local_nbeta
from simplicity_jax._src.objective.objective import LossFn
from simplicity_jax._src.samplers.base import Sampler

UNRELIABLE = "This LLC is not reliable."
MISLEADING = "This LLC is computed correctly, but is not a local learning coefficient."


@adopt_callers_mesh
def estimate_llc(
    key: PRNGKeyArray,
    loss_fn: LossFn,
    params: Any,
    data: Any,
    *,
    localization: Localization | None = None,
    nbeta: ArrayLike | None = None,
    baseline: Literal["mode", "start"] | None = None,
    sampler: Sampler | None = None,
    num_chains: int | None = None,
    num_steps: int | None = None,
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
    matmul_precision: str | None = "auto",
    devices: Devices = None,
    chains_at_once: int | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: float = 300.0,
    progress: bool = True,
) -> LLCResult:
    """Estimate the local learning coefficient at w* = `params`.

        llc = nbeta (E[L(w)] - L(m)),    p(w) ~ exp(-nbeta L(w) - localization/2 |w - w*|^2)

    m is the mode of p that descent from w* finds; at a minimum it is w*. `localization`, `nbeta`
    and `baseline` define the quantity. The other settings only decide how well it is computed.
    The function is pure, and works inside `jit`, `vmap`, `pmap` and `shard_map`.

    Args:
      key: a JAX random key.
      loss_fn: `loss_fn(params, batch)` gives one loss per example, their mean, or `weighted`
        losses. Pass the same function object at every call, or each call compiles again.
      params: a pytree, linen variables or an NNX module. Only trainable weights move.
      data: a pytree of arrays, memory-mapped or not, with one row per example; or, with `n`, a
        pure function from a key to a batch, or an iterable of batches.
      localization: gamma, the strength of the pull towards w*: a number, or `relative(g)`.
        The default is 1 unless that is `FAR`, and then a whole decade of `relative` that is
        `LOCAL`, if one is. `calibrate` chooses one for several models.
      nbeta: the inverse temperature times n. The default is n / log n.
      baseline: "mode", the default; or "start", which takes L(w*) for L(m), as published.
      sampler: from `samplers`. The default, `samplers.adaptive()`, tunes itself.
      num_chains: the default is two for the default sampler, and four where steps are cheap or
        the sampler is another; and at least one for each device.
      num_steps: steps per chain, burn-in included. Without it, the default sampler runs until
        the standard error is 2%. With `observables` or another sampler the default is 4,000.
      burn_in: steps left out of the estimate. By default it ends when the chains have settled,
        or after half of a run of fixed length.
      tolerance: stop once the chains have settled and the standard error is this share of the
        estimate, with `num_steps` as the ceiling. A run that ends above it is `IMPRECISE`.
      batch_size: examples per step. The default grows with the data, from 64, and is all the
        data where that is cheap.
      n: the number of training examples, where `data` does not show it.
      mask: which weights move: a pytree prefix of booleans or boolean arrays, a path pattern
        such as "Dense_0" or "*/kernel", an NNX filter, or a list of patterns and filters.
      observables: name to `fn(params)`, recorded after burn-in.
      thin: steps between draws of the observables. The default keeps at most 1,000 draws.
      control_variates: for a sampler other than the default: subtract each batch's gradient at
        the mode. They are on unless `baseline` is "start".
      microbatches: accumulate each gradient over this many equal parts of the batch.
      compute_dtype: cast weights and data to this for `loss_fn`. Chains stay in float32.
      matmul_precision: for `jax.default_matmul_precision`; None keeps the caller's setting.
        "auto" is "highest", since the estimate multiplies rounding errors by nbeta.
      devices: a list of devices or a mesh to spread the chains over.
      chains_at_once: gradients vectorised on a device; the others wait their turn.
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
    checkpointer, options = open_checkpoint(dict(locals()))
    plan = make_plan(key, loss_fn, params, data, options)
    with progress_bar("LLC", "steps", progress and not plan.traced) as bar:
        result = measure(plan, checkpointer, getattr(observables, "sink", None), bar)
    if not plan.traced:
        warn_of({"": result})
    return result


@np.errstate(all="ignore")  # of NaN, which the status reports
def measure(plan: Plan, saved: Checkpointer | None, sink: Sink | None, bar: Bar) -> LLCResult:
    def show(progress: Progress, total: int = 0) -> None:
        bar.count(progress.clock.step, total)

    if saved:
        plan = saved.claim(plan, sink)
        if finished := saved.finished(plan, sink):
            return jax.device_put(summarize(plan, *finished))  # type: ignore[no-any-return]
    elif sink:
        sink.open(plan.schedule, plan.num_chains, None, ())
    bar.begin("compiling and preparing")
    site, on_block = Site(plan), None if plan.traced else show
    setting = (saved and saved.setting(site)) or choose(site, on_block)
    run = site.run(plan, setting, sink)
    if not (progress := saved and saved.restore(run)):
        anchor = None
        if plan.finds_mode and not plan.is_adaptive:
            anchor, setting = site.find_mode(setting, on_block)
        progress = saved and saved.take_over(run, anchor)
        progress = progress or (site.start(run) if plan.is_adaptive else run.start(anchor))

    def show_run(progress: Progress) -> None:
        bar.begin("burn-in" if progress.clock.step < progress.clock.burn_in else "")
        show(progress, 0 if plan.schedule.precision else plan.schedule.num_steps)

    if saved:
        progress = saved.play(run, progress, setting, show_run)
    else:
        progress = run.play(progress, on_block and show_run)
    facts = site.facts(run, setting, progress)
    if plan.traced:
        return summarize(plan, progress, facts)
    site.check(facts)
    if plan.localization is None and summarize(plan, progress, facts).regime:
        bar.begin("looking for a LOCAL setting")
        facts = facts._replace(local_nbeta=local_nbeta(site, on_block))
    facts = saved.finish(plan, progress, facts) if saved else facts
    return jax.device_put(summarize(plan, progress, facts))  # type: ignore[no-any-return]


def warn_of(results: Mapping[str, LLCResult]) -> None:
    """One warning for all. Each name says where its result is from."""
    if faulty := {name: x for name, x in results.items() if not x.ok or x.regime}:
        is_ok = all(x.ok for x in faulty.values())
        first = next(name for name, x in faulty.items() if is_ok or not x.ok)
        others = [name for name in faulty if name != first]
        where = (
            f"In {first} (see also {some(others)}): " if others else f"In {first}: " * bool(first)
        )
        finding, category = (MISLEADING, UserWarning) if is_ok else (UNRELIABLE, RuntimeWarning)
        warn(f"{finding} {where}{faulty[first].message}", category)


def shared_localization(
    key: Any, loss_fn: LossFn, params: Any, data: Any, options: Mapping[str, Any]
) -> Localization:
    """The one in `options`; or else what the plain call on the whole model would choose."""
    if (options := with_defaults(options))["localization"] is not None:
        return options["localization"]  # type: ignore[no-any-return]
    plan = make_plan(key, loss_fn, params, data, options)
    gamma, relative, *_ = choose(Site(plan))
    if plan.traced:
        return Relative(gamma, relative)
    return Relative(float(str(gamma))) if relative else float(str(gamma))


def with_defaults(options: Mapping[str, Any]) -> dict[str, Any]:
    """All the options of `estimate_llc`, for an analysis that passes some on."""
    bound = inspect.signature(estimate_llc).bind(None, None, None, None, **options)
    bound.apply_defaults()
    return dict(bound.arguments)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """For callers that expect some bad runs, and report them in their own way."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", f"{UNRELIABLE}|{MISLEADING}")
        yield
