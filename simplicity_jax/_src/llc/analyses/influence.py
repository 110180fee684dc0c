"""Influence and susceptibility, from observables that were recorded along the chains."""

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from simplicity_jax._src.core.checks import check_size, widen
from simplicity_jax._src.core.control import is_traced
from simplicity_jax._src.io.quantity import agreements
from simplicity_jax._src.llc.judging.result import LLCResult
from simplicity_jax._src.llc.judging.statistics import resample, standard_error

if TYPE_CHECKING:
    import xarray

_DRAWS = ("chain", "draw")
_BATCHES = 12  # few and long, so that they show slow changes and chains that disagree
Estimate = Float[Array, "..."]


def influence(
    losses: Float[ArrayLike, "chain draw ..."],
    queries: Float[ArrayLike, "chain draw ..."],
    *,
    correlation: bool = False,
    return_stderr: bool = False,
) -> Any:
    """Bayesian influence, -Cov(loss_i, query_j), over all draws of the chains that are finite.

    Args:
      losses: (chain, draw, i), such as the recorded loss of each training example.
      queries: (chain, draw, j). Both may have further axes, such as tokens; they are kept.
        In xarray's arrays, "chain" and "draw" may stand anywhere.
      correlation: divide by both standard deviations. A constant then has influence 0.
      return_stderr: also return each entry's standard error, by batch means.

    Returns:
      (i, j). A negative entry means that more weight on example i lowers query j. A loss or
      query that is NaN in every draw, as at padding, makes only its own entries NaN.

    Example:
      >>> draws = jnp.array([[[1.0], [2.0], [3.0]]])
      >>> sj.influence(draws, 2 * draws)
      Array([[-2.]], dtype=float32)

    Reference: Kreer et al., arXiv 2509.26544.
    """
    _check_labels(losses, queries, _DRAWS)
    first, second = as_draws(losses), as_draws(queries)
    if min(first.ndim, second.ndim) < 2 or first.shape[:2] != second.shape[:2]:
        raise ValueError(
            "losses and queries must lead with the same (chain, draw) axes, as observables of one "
            f"run do; got {first.shape} and {second.shape}."
        )
    if first.shape[0] * first.shape[1] < 2:
        raise ValueError("losses must hold at least two draws. Lower thin, or raise num_steps.")
    check_size(33, losses=math.prod(first.shape[2:]), queries=math.prod(second.shape[2:]))
    return _influence(first, second, correlation, return_stderr)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _influence(losses: Array, queries: Array, correlation: bool, return_stderr: bool) -> Any:
    kept = _finite_chains(losses) & _finite_chains(queries)
    degrees = kept.sum() * losses.shape[1] - 1

    def centre(x: Array) -> Float[Array, "chain draw columns"]:
        x = widen(x).reshape(*x.shape[:2], -1)
        x = x - x[kept.argmax(), 0]  # so that a constant column is exactly zero
        x = jnp.where(kept[:, None, None], x - _mean(x, kept), 0)
        spread = jnp.sqrt((x**2).sum((0, 1)) / degrees)
        return x / jnp.where(spread > 0, spread, 1) if correlation else x

    first, second, shape = centre(losses), centre(queries), losses.shape[2:] + queries.shape[2:]
    covariance = _products(first, second) / degrees
    covariance = jnp.where(kept.any(), covariance, jnp.nan)
    if not return_stderr:
        return -covariance.reshape(shape)
    error = _covariance_error(first, second, kept, covariance, correlation)
    return -covariance.reshape(shape), error.reshape(shape)


def _products(first: Array, second: Array) -> Float[Array, "i j"]:
    """Summed over all axes but the last."""
    first, second = (x.reshape(-1, x.shape[-1]) for x in (first, second))
    return jnp.matmul(first.T, second, precision="highest")


def _covariance_error(
    first: Float[Array, "chain draw i"],
    second: Float[Array, "chain draw j"],
    kept: Bool[Array, " chain"],
    covariance: Float[Array, "i j"],
    correlation: bool,
) -> Float[Array, "i j"]:
    """Of centred draws. The batches take turns, so memory holds a few results and no more."""
    chains, length = first.shape[:2]
    each = min(max(-(-_BATCHES // chains), 2), length)

    def batches(x: Array) -> Float[Array, "batch draw columns"]:
        return x[:, length % each :].reshape(chains * each, -1, x.shape[-1])

    def add(total: Array, batch: tuple[Array, Array, Array]) -> tuple[Array, None]:
        x, y, counts = batch
        # A batch's larger spread raises its products, and leaves the correlation as it is.
        spread = ((x**2).mean(0)[:, None] + (y**2).mean(0)) / 2 if correlation else 1
        miss = _products(x, y) / len(x) - covariance * spread
        return total + jnp.where(counts, miss**2, 0), None

    every = batches(first), batches(second), jnp.repeat(kept, each)
    squares, count = jax.lax.scan(add, 0 * covariance, every)[0], kept.sum() * each
    return jnp.sqrt(squares / (count * (count - 1))) * (1 + 1.5 / (count - 1))  # as Student's t


def susceptibility(
    component: "LLCResult | xarray.Dataset",
    full: "LLCResult | xarray.Dataset",
    *,
    loss: str = "loss",
    probes: str = "probes",
    baseline: ArrayLike | None = None,
    return_stderr: bool = False,
) -> Any:
    """The susceptibility of a component C to each probe example x.

        E_C[f (L - l_x)] - E_C[f] E[L - l_x],    f = L - L(m)

    Args:
      component: a run whose `mask` is C, or the store that `lm.record_losses` wrote of one.
      full: a run in which all weights move, at the same localization, nbeta and baseline.
      loss: the name of both runs' scalar observable L.
      probes: the name of both runs' observable l_x, of any shape. The result has that shape.
      baseline: L(m), where m is what `component` is measured from. By default, the observable's
        own value there.
      return_stderr: also return each entry's standard error, by batch means. Noise that the two
        runs share through a common key cancels in it.

    Reference: Baker et al., arXiv 2504.18274, in the form that devinterp computes.
    """

    def observed(run: Any) -> tuple[Any, Any]:
        found = run.observables if isinstance(run, LLCResult) else run
        if not {loss, probes} <= set(found) or found[loss].ndim != 2:
            raise ValueError(
                f"Both runs need the observables {loss!r}, the scalar mean loss, and {probes!r}, "
                f"the loss of each probe; one has {sorted(found)}."
            )
        if not getattr(run, "attrs", {}).get("complete", True):
            raise ValueError("The run that writes this store has not finished. Resume it.")
        return found[loss], found[probes]

    part, whole = observed(component), observed(full)
    _check_one_posterior(component, full)
    axes = [name for name in getattr(part[1], "dims", ()) if name not in _DRAWS]
    _check_labels(part[1], whole[1], axes)
    part, whole = ((as_draws(mean), as_draws(each, axes)) for mean, each in (part, whole))
    if part[1].shape[2:] != whole[1].shape[2:]:
        raise ValueError(
            f"Both runs need the same probes; got {part[1].shape[2:]} and {whole[1].shape[2:]}."
        )
    baseline = _at_baseline(component, loss) if baseline is None else baseline
    found = susceptibility_from(part[0] - baseline, part, whole)
    return found if return_stderr else found[0]


@jax.jit
def susceptibility_from(
    rise: Float[Array, "chain draw"],
    part: tuple[Array, Array],
    whole: tuple[Array, Array],
    correction: Float[ArrayLike, "chain draw"] = 0.0,
) -> tuple[Estimate, Estimate]:
    """With its standard error. `rise` is f, and the pairs hold each run's draws of L and l_x.

    `correction` is added to each draw of f L.
    """
    shape = part[1].shape[2:]
    gap, full_gap = (
        mean[..., None] - each.reshape(*mean.shape, -1) for mean, each in widen((part, whole))
    )
    kept, full_kept = _finite_chains(gap), _finite_chains(full_gap)
    terms = rise[..., None] * (gap - _mean(full_gap, full_kept)) + jnp.expand_dims(correction, -1)
    # To first order, this is what each draw of the full run adds through its mean.
    full_terms = -_mean(rise, kept) * full_gap
    error = jnp.hypot(_error(terms, kept), _error(full_terms, full_kept))
    if terms.shape == full_terms.shape:
        error = jnp.where((kept == full_kept).all(), _error(terms + full_terms, kept), error)
    return _mean(terms, kept).reshape(shape), error.reshape(shape)


def _error(draws: Float[Array, "chain draw columns"], kept: Array) -> Float[Array, " columns"]:
    return jax.vmap(standard_error, (2, None))(draws, kept[:, None])


def _at_baseline(run: Any, loss: str) -> Any:
    if isinstance(run, LLCResult):
        return run.at_baseline.get(loss, run.baseline_loss)
    # `to_xarray` gives the first two. A store of losses holds a number as "baseline".
    known = run[loss].attrs.get("at_baseline"), *map(run.attrs.get, ("baseline_loss", "baseline"))
    for value in known:
        if not isinstance(value, str | None):
            return value
    raise ValueError("These draws do not say what the loss is at their baseline. Pass baseline.")


def _check_one_posterior(component: Any, full: Any) -> None:
    """The plain call chooses gamma for each mask anew."""
    for name, same in agreements(component, full).items():
        if not is_traced(same) and not np.all(same):
            raise ValueError(
                f"The two runs differ in {name}. Run the component with localization=full.gamma, "
                "nbeta=full.nbeta and the same baseline."
            )


def as_draws(x: Any, further: Sequence[str] = ()) -> Array:
    """With named axes in the order chain, draw, `further`, and the rest as they stand."""
    if not hasattr(x, "dims"):
        return jnp.asarray(x)
    if missing := [name for name in (*_DRAWS, *further) if name not in x.dims]:
        raise ValueError(
            f"An array with the axes {x.dims} has none named {missing[0]!r}. Rename an axis, or "
            "select with a list, which keeps it."
        )
    values = np.asarray(x.transpose(*_DRAWS, *further, ...))  # xarray reads lazily
    if "weight" in x.coords:  # a store of losses holds its draws as they came
        with np.errstate(invalid="ignore"):
            picks = resample(np.asarray(x.coords["weight"].transpose(*_DRAWS)))
        values = values[np.arange(len(values))[:, None], picks]
    return jnp.asarray(values)


def _check_labels(first: Any, second: Any, axes: Sequence[str]) -> None:
    """Entries along these axes are paired by position."""
    one, other = getattr(first, "indexes", {}), getattr(second, "indexes", {})
    for name in axes:
        if name in one and name in other and not one[name].equals(other[name]):
            raise ValueError(f"The two arrays' labels along {name!r} differ. Select the same ones.")


def _finite_chains(x: Float[Array, "chain draw ..."]) -> Bool[Array, " chain"]:
    finite = jnp.isfinite(x)
    padding = ~finite.any((0, 1))
    return (finite.all(1) | padding).reshape(len(x), -1).all(1)


def _mean(x: Array, kept: Array) -> Array:
    return jnp.mean(x, (0, 1), where=kept.reshape(-1, *[1] * (x.ndim - 1)))
