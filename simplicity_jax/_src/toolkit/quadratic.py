"""The LLC that the Hessian alone would give, by stochastic Lanczos quadrature."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree

from simplicity_jax._src.core.checks import (
    Scalar,
    check_choice,
    check_count,
    check_positive,
    check_size,
)
from simplicity_jax._src.core.reporting import warn
from simplicity_jax._src.llc.localization import Localization, read_localization
from simplicity_jax._src.llc.plan import read_nbeta
from simplicity_jax._src.objective.objective import LossFn
from simplicity_jax._src.toolkit.surface import Surface, Tridiagonal

_TOLERANCE = 0.03  # share of the value that each fault may reach


class QuadraticResult(struct.PyTreeNode):
    """The quadratic value, and what limits it. All but `ok` are in units of the LLC.

    Attributes:
      llc: halfway between an upper and a lower quadrature rule.
      stderr: from the spread of the probes, and from `truncation`.
      truncation: half the gap between the two rules.
      rounding: how far rounding in the products could move the value.
      unstable: half the number of directions whose negative curvature is over gamma / 2 nbeta.
      ok: whether `truncation` and `rounding` are within 3% of the value, and `unstable` is 0.
    """

    llc: Scalar
    stderr: Scalar
    truncation: Scalar
    rounding: Scalar
    unstable: Scalar
    ok: Bool[Array, ""]

    def check(self) -> "QuadraticResult":
        """Raise `RuntimeError` with the cause unless `ok`."""
        if np.all(self.ok):
            return self
        if np.any(self.rounding > _TOLERANCE * abs(self.llc)):
            raise RuntimeError(
                "The curvatures differ by more than the floats resolve. Centre and scale the "
                "inputs, or set jax_enable_x64 and pass params and data in float64."
            )
        if np.any(self.unstable > 0):
            raise RuntimeError("The loss curves downwards. Train longer, or raise localization.")
        if not np.isfinite(self.llc).all():
            raise RuntimeError("The Hessian of loss_fn is not finite at params.")
        raise RuntimeError("The quadrature has not converged. Raise num_steps.")


def quadratic_llc(
    key: PRNGKeyArray,
    loss_fn: LossFn,
    params: Any,
    data: PyTree,
    *,
    localization: Localization = 1.0,
    nbeta: ArrayLike | None = None,
    baseline: Literal["mode", "start"] = "mode",
    num_probes: int = 16,
    num_steps: int = 48,
    batch_size: int | None = None,
    mask: Any = None,
) -> QuadraticResult:
    """1/2 tr[nbeta H (nbeta H + gamma)^-1], with H the Hessian of the mean loss at `params`.

    It is the LLC of a quadratic loss with any slope, and of any loss where gamma keeps the chains
    close. To set it beside a `result`, pass `localization=result.gamma`.

    Slight negative curvature lowers it, as it lowers the LLC. Towards -gamma / nbeta the formula
    has a pole, so one direction past half of that can outweigh all others. It counts as -1/2, goes
    into `unstable`, and the result is not `ok`.

    Args:
      key, loss_fn, params, localization, nbeta, mask: as for `estimate_llc`.
      baseline: "start" takes off nbeta times the quadratic's drop from w* to the mode.
      data: arrays. Each step passes over all of them, `batch_size` examples at a time.
      num_probes: vectors of random signs.
      num_steps: of Lanczos's iteration, for each probe.

    Example:
      >>> loss_fn = lambda w, h: h @ w**2 / 2
      >>> curvatures = jnp.array([[3.0, 1.0, 0.0]])
      >>> found = sj.quadratic_llc(jax.random.key(0), loss_fn, jnp.zeros(3), curvatures, nbeta=1)
      >>> round(float(found.llc), 3)  # 3/8 + 1/4
      0.625

    Reference: Ubaru, Chen and Saad, 2017; the two rules are Gauss's and Radau's.
    """
    check_size(14, num_steps=check_count("num_steps", num_steps))
    check_count("num_probes", num_probes, minimum=2)
    check_choice("baseline", baseline, ("mode", "start"))
    gamma, is_relative = read_localization(localization)
    surface = Surface(key, loss_fn, params, data, batch_size, mask, is_relative)
    nbeta = read_nbeta(nbeta, surface.objective.data.n)
    gamma = check_positive("localization", gamma, allow_zero=True)

    def probe(carry: None, i: Any) -> tuple[None, Float[Array, " 4"]]:
        start = surface.random(i, "rademacher")
        found = optax.tree.scale(nbeta, surface.lanczos(start, num_steps))
        return carry, _integrate(found, gamma, surface.objective.resolution, _share)

    probes = surface.objective.model.dimension * surface.scan(probe, None, "num_probes", num_probes)
    drop = jnp.zeros(4, probes.dtype)
    if baseline == "start":
        force = optax.tree.scale(nbeta, surface.slope)
        size = optax.tree.norm(force, squared=True)
        found = optax.tree.scale(nbeta, surface.lanczos(force, num_steps))
        per_force = _integrate(found, gamma, surface.objective.resolution, _drop)
        drop = jnp.where(size > 0, size * per_force, 0)
    result = _summarize(probes, drop)
    if not isinstance(result.ok, jax.core.Tracer):
        try:
            result.check()
        except RuntimeError as cause:
            warn(f"This value is not reliable. {cause}")
    return result


def _share(curvatures: Array, gamma: Scalar) -> Array:
    """What a direction adds to the LLC."""
    return jnp.where(curvatures == 0, 0, curvatures / (2 * (curvatures + gamma)))


def _drop(curvatures: Array, gamma: Scalar) -> Array:
    """By how much nbeta L falls from w* to the mode along a direction, at a slope of 1."""
    return (1 - _share(curvatures, gamma)) / (curvatures + gamma)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _integrate(
    matrix: Tridiagonal, gamma: Scalar, resolution: float, fn: Callable[[Array, Scalar], Array]
) -> Float[Array, " 4"]:
    """The mean of `fn`: Gauss's rule, Radau's, the effect of rounding, and the unstable share."""
    diagonal, below = matrix

    def spectrum(diagonal: Array, below: Array) -> tuple[Array, Array]:
        return jnp.linalg.eigh(jnp.diag(diagonal) + jnp.diag(below, -1), symmetrize_input=False)

    def value(nodes: Array, vectors: Array) -> Scalar:
        return jnp.sum(vectors[0] ** 2 * fn(jnp.maximum(nodes, -gamma / 2), gamma))

    nodes, vectors = spectrum(diagonal, below[:-1])
    noise = resolution * jnp.abs(nodes).max()
    # One more row, chosen so that a node lies just below the spectrum.
    lowest = jnp.minimum(nodes[0], 0) - noise - 1e-3 * gamma
    last = lowest + jnp.sum(jnp.nan_to_num((below[-1] * vectors[-1]) ** 2 / (nodes - lowest)))
    radau = value(*spectrum(jnp.append(diagonal, last), below))
    rounding = (value(nodes + noise, vectors) - value(nodes - noise, vectors)) / 2
    unstable = jnp.sum(vectors[0] ** 2 * (nodes < -gamma / 2 - noise)) / 2
    return jnp.stack([value(nodes, vectors), radau, rounding, unstable])


@jax.jit
def _summarize(probes: Float[Array, "probe 4"], drop: Float[Array, " 4"]) -> QuadraticResult:
    gauss, radau, rounding, unstable = probes.mean(0)
    llc, rounding = (gauss + radau - drop[0] - drop[1]) / 2, rounding + jnp.abs(drop[2])
    truncation = (jnp.abs(gauss - radau) + jnp.abs(drop[0] - drop[1])) / 2
    stderr = jnp.hypot(probes[:, :2].mean(1).std(ddof=1) / len(probes) ** 0.5, truncation)
    ok = (jnp.maximum(truncation, rounding) <= _TOLERANCE * jnp.abs(llc)) & (unstable == 0)
    return QuadraticResult(llc, stderr, truncation, rounding, unstable, ok)
