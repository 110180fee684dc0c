"""`estimate_llc`: from its arguments to a result."""

import contextlib
import inspect
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

from jaxtyping import ArrayLike, PRNGKeyArray

from simplicity_jax._src.core.devices import Devices, adopt_callers_mesh
from simplicity_jax._src.llc.judging.regime import Regime
from simplicity_jax._src.llc.judging.result import LLCResult
from simplicity_jax._src.llc.localization import Localization, with_held_setting
from simplicity_jax._src.llc.outcome import run_from_host, run_in_program
from simplicity_jax._src.llc.plan import make_plan
from simplicity_jax._src.llc.resuming import open_checkpoint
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
    num_chains: int = 4,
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
    driver: Literal["auto", "scan", "host"] = "auto",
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
        The default is 1 unless that is `FAR`, and then the weakest whole decade of `relative`
        that is well clear of it. `calibrate` chooses one for several models.
      nbeta: the inverse temperature times n. The default is n / log n.
      baseline: "mode", the default; or "start", which takes L(w*) for L(m), as published.
      sampler: from `samplers`. The default, `samplers.adaptive()`, tunes itself.
      num_chains: independent chains.
      num_steps: steps per chain, burn-in included. The default is 4,000. With no `burn_in`,
        `tolerance` or `observables`, a direct call ends after 1,000 if it is then `ok`, with a
        standard error within 1.5%.
      burn_in: steps left out of the estimate. The default is half of them.
      tolerance: stop once the trace has settled and the standard error is this share of the
        estimate, with `num_steps` as the ceiling. A run that ends above it is `IMPRECISE`.
        Under `jit` every step is taken.
      batch_size: examples per step. The default is 512, or down to 64 where an example is
        costly; or all the data, if they are no more than four such batches.
      n: the number of training examples, where `data` does not show it.
      mask: which weights move: a pytree prefix of booleans or boolean arrays, a path pattern
        such as "Dense_0" or "*/kernel", an NNX filter, or a list of patterns and filters.
      observables: name to `fn(params)`, recorded after burn-in.
      thin: steps between draws of the observables. The default keeps at most 1,000 draws.
      control_variates: subtract each batch's gradient error at the baseline. The chains then share
        their batches, and that one more gradient per step. They are on where there is such an
        error, except for a fixed sampler from "start".
      microbatches: accumulate each gradient over this many equal parts of the batch.
      compute_dtype: cast weights and data to this for `loss_fn`. Chains stay in float32.
      matmul_precision: for `jax.default_matmul_precision`; None keeps the caller's setting.
        "auto" is "highest", but on an accelerator the steps take TF32 if a trial shows no harm.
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
    options = with_held_setting(locals())
    checkpointer, options = open_checkpoint(options)
    plan = make_plan(key, loss_fn, params, data, options)
    if plan.traced:
        return run_in_program(plan)
    result = run_from_host(plan, checkpointer, getattr(observables, "sink", None), progress)
    if not result.ok:
        warnings.warn(f"{UNRELIABLE} {result.message}", RuntimeWarning, stacklevel=3)
    elif result.regime.item() != Regime.LOCAL:  # type: ignore[union-attr]
        warnings.warn(f"{MISLEADING} {result.message}", UserWarning, stacklevel=3)
    return result


def with_defaults(options: Mapping[str, Any]) -> dict[str, Any]:
    """All the options of `estimate_llc`, for an analysis that passes some on."""
    bound = inspect.signature(estimate_llc).bind(None, None, None, None, **options)
    bound.apply_defaults()
    return with_held_setting(bound.arguments)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """For callers that expect some bad runs, and report them in their own way."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", f"{UNRELIABLE}|{MISLEADING}")
        yield
