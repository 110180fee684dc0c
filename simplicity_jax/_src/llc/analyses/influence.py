"""Influence and susceptibility, from observables that were recorded along the chains."""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from simplicity_jax._src.core.checks import check_size, widen
from simplicity_jax._src.llc.judging.result import LLCResult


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
      correlation: divide by both standard deviations. A constant then has influence 0.

    Returns:
      (i, j). A negative entry means that more weight on example i lowers query j.

    Example:
      >>> draws = jnp.array([[[1.0], [2.0], [3.0]]])
      >>> sj.influence(draws, 2 * draws)
      Array([[-2.]], dtype=float32)

    Reference: Kreer et al., arXiv 2509.26544.
    """
    first, second = jnp.asarray(losses), jnp.asarray(queries)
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
    component: LLCResult,
    full: LLCResult,
    *,
    loss: str = "loss",
    probes: str = "probes",
    baseline: ArrayLike | None = None,
) -> Float[Array, "..."]:
    """The susceptibility of a component C to each probe example x.

        E_C[f (L - l_x)] - E_C[f] E[L - l_x],    f = L - L(w*)

    Args:
      component: a run whose `mask` is C.
      full: a run in which all weights move.
      loss: the name of both runs' scalar observable L.
      probes: the name of both runs' observable l_x, of any shape. The result has that shape.
      baseline: L(w*). Give it if the observable L is not the mean loss over `data`.

    Reference: Baker et al., arXiv 2504.18274, in the form that devinterp computes.
    """
    for result in (component, full):
        if not {loss, probes} <= set(result.observables) or result.observables[loss].ndim != 2:
            raise ValueError(
                f"Both runs need the observables {loss!r}, the scalar mean loss, and {probes!r}, "
                f"the loss of each probe; one has {sorted(result.observables)}."
            )

    def per_probe(x: Array) -> Array:
        return x.reshape(*x.shape, *[1] * (component.observables[probes].ndim - 2))

    def gap(result: LLCResult) -> Array:
        return per_probe(result.observables[loss]) - result.observables[probes]

    f = per_probe(component.observables[loss] - (component.loss if baseline is None else baseline))
    centred = gap(component) - _mean(gap(full), _finite_chains(gap(full)))
    return _mean(f * centred, _finite_chains(gap(component)))


def _finite_chains(x: Array) -> Array:
    return jnp.isfinite(x).reshape(len(x), -1).all(1)


def _mean(x: Array, kept: Array) -> Array:
    return jnp.mean(x, (0, 1), where=kept.reshape(-1, *[1] * (x.ndim - 1)))
