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
from simplicity_jax._src.llc.judging.result import LLCResult

if TYPE_CHECKING:
    import xarray

_DRAWS = ("chain", "draw")


def influence(
    losses: Float[ArrayLike, "chain draw ..."],
    queries: Float[ArrayLike, "chain draw ..."],
    *,
    correlation: bool = False,
) -> Float[Array, "..."]:
    """Bayesian influence, -Cov(loss_i, query_j), over all draws of the chains that are finite.

    Args:
      losses: (chain, draw, i), such as the recorded loss of each training example.
      queries: (chain, draw, j). Both may have further axes, such as tokens; they are kept.
        In xarray's arrays, "chain" and "draw" may stand anywhere.
      correlation: divide by both standard deviations. A constant then has influence 0.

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
    first, second = _as_array(losses), _as_array(queries)
    if min(first.ndim, second.ndim) < 2 or first.shape[:2] != second.shape[:2]:
        raise ValueError(
            "losses and queries must lead with the same (chain, draw) axes, as observables of one "
            f"run do; got {first.shape} and {second.shape}."
        )
    if first.shape[0] * first.shape[1] < 2:
        raise ValueError("losses must hold at least two draws. Lower thin, or raise num_steps.")
    check_size(33, losses=math.prod(first.shape[2:]), queries=math.prod(second.shape[2:]))
    return _influence(first, second, correlation)


@functools.partial(jax.jit, static_argnums=2)
def _influence(losses: Array, queries: Array, correlation: bool) -> Array:
    kept = _finite_chains(losses) & _finite_chains(queries)
    degrees = kept.sum() * losses.shape[1] - 1

    def centre(x: Array) -> Float[Array, "draws columns"]:
        x = widen(x).reshape(*x.shape[:2], -1)
        x = x - x[kept.argmax(), 0]  # so that a constant column is exactly zero
        x = jnp.where(kept[:, None, None], x - _mean(x, kept), 0).reshape(-1, x.shape[-1])
        spread = jnp.sqrt((x**2).sum(0) / degrees)
        return x / jnp.where(spread > 0, spread, 1) if correlation else x

    covariance = jnp.matmul(centre(losses).T, centre(queries), precision="highest") / degrees
    covariance = jnp.where(kept.any(), covariance, jnp.nan)
    return -covariance.reshape(losses.shape[2:] + queries.shape[2:])


def susceptibility(
    component: "LLCResult | xarray.Dataset",
    full: "LLCResult | xarray.Dataset",
    *,
    loss: str = "loss",
    probes: str = "probes",
    baseline: ArrayLike | None = None,
) -> Float[Array, "..."]:
    """The susceptibility of a component C to each probe example x.

        E_C[f (L - l_x)] - E_C[f] E[L - l_x],    f = L - L(m)

    Args:
      component: a run whose `mask` is C, or the store that `lm.record_losses` wrote of one.
      full: a run in which all weights move.
      loss: the name of both runs' scalar observable L.
      probes: the name of both runs' observable l_x, of any shape. The result has that shape.
      baseline: L(m), where m is what `component` is measured from. By default, the observable's
        own value there.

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

    def draws(mean: Any, each: Any) -> tuple[Array, Array]:
        """L, with axes for the probes, and L - l_x."""
        mean, each = _as_array(mean), _as_array(each, axes)
        mean = mean.reshape(*mean.shape, *[1] * (each.ndim - 2))
        return mean, mean - each

    part, whole = observed(component), observed(full)
    axes = [name for name in getattr(part[1], "dims", ()) if name not in _DRAWS]
    _check_labels(part[1], whole[1], axes)
    (mean, gap), (_, full_gap) = draws(*part), draws(*whole)
    if gap.shape[2:] != full_gap.shape[2:]:
        raise ValueError(
            f"Both runs need the same probes; got {gap.shape[2:]} and {full_gap.shape[2:]}."
        )
    if baseline is None:
        is_run = isinstance(component, LLCResult)
        baseline = (
            component.at_baseline.get(loss, component.baseline_loss)
            if is_run
            else component.baseline
        )
    centred = gap - _mean(full_gap, _finite_chains(full_gap))
    return _mean((mean - baseline) * centred, _finite_chains(gap))


def _as_array(x: Any, further: Sequence[str] = ()) -> Array:
    """With named axes in the order chain, draw, `further`, and the rest as they stand."""
    if not hasattr(x, "dims"):
        return jnp.asarray(x)
    if missing := [name for name in (*_DRAWS, *further) if name not in x.dims]:
        raise ValueError(
            f"An array with the axes {x.dims} has none named {missing[0]!r}. Rename an axis, or "
            "select with a list, which keeps it."
        )
    return jnp.asarray(np.asarray(x.transpose(*_DRAWS, *further, ...)))  # xarray reads lazily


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
