"""Telling change from noise."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from simplicity_jax._src.core.checks import Scalar
from simplicity_jax._src.core.control import is_traced
from simplicity_jax._src.core.reporting import warn
from simplicity_jax._src.degree.result import EDResult
from simplicity_jax._src.io.quantity import agreements
from simplicity_jax._src.io.studies import Result
from simplicity_jax._src.llc.judging.result import LLCResult
from simplicity_jax._src.llc.judging.statistics import Draws, mean, standard_error
from simplicity_jax._src.toolkit.cells import is_study

_TWO_ERRORS = 0.0455  # the chance of a normal value beyond two standard errors


class Comparison(NamedTuple):
    difference: Float[Array, ""]  # second - first
    stderr: Float[Array, ""]
    differs: Bool[Array, ""]  # by more than two standard errors
    ok: Bool[Array, ""]  # every result is ok, and all measure one quantity


def compare(first: Any, second: Any) -> Comparison:
    """Whether two results, or two groups of them, differ by more than their errors.

    Runs of equal length are compared draw by draw or path by path, so the noise that they share
    through a common key cancels. Grids and other batches are compared point by point.
    So are studies and selections of them, such as `study.sel(step=100)`, whose errors count as
    independent.

    A group is a list with one result for each training seed. Its error includes the spread
    between seeds, and `differs` allows for how few they are, by Welch's test.

    Results at another gamma, nbeta, baseline or ED setting are of another quantity. The comparison
    is then not `ok`, and a direct call warns.
    """
    groups: list[Any] = [list(x) if isinstance(x, list | tuple) else [x] for x in (first, second)]
    every = [*groups[0], *groups[1]]
    labels = None
    if studies := list(filter(is_study, every)):
        labels = _shared_axes(studies)
        groups = [[_Cells.of(x, labels) if is_study(x) else x for x in group] for group in groups]
    if {LLCResult if is_study(x) else type(x) for x in every} not in ({LLCResult}, {EDResult}):
        raise TypeError("compare takes two LLCs or studies, or two results of effective_degree.")
    settings, every = every, [*groups[0], *groups[1]]
    if (grouped := list(map(len, groups)) != [1, 1]) and min(map(len, groups)) < 2:
        raise ValueError("Each group needs two results or more, to show the spread between seeds.")
    if len(shapes := {np.shape(x.ok) for x in every} - {()}) > 1:
        raise ValueError(f"The batches differ in shape: {', '.join(map(str, shapes))}.")
    readings = ([reading(x)[:2] for x in group] for group in groups)
    difference, stderr, differs = _welch(*readings) if grouped else _of_pair(*every)

    alike, agreed = jnp.asarray(True), [agreements(settings[0], x) for x in settings[1:]]
    for same in jax.tree.leaves(agreed):
        alike &= same
    if not is_traced(every) and not alike.all():
        changed = dict.fromkeys(name for x in agreed for name in x if not np.all(x[name]))
        problem = f"These results differ in {', '.join(changed)}, so they cannot be compared."
        warn(f"{problem} Measure all at the same settings.")
    ok = jnp.stack(jnp.broadcast_arrays(alike, *(x.ok for x in every))).all(0)
    found = difference, stderr, differs, ok
    return Comparison(
        *(found if labels is None else (labels.copy(data=np.asarray(x)) for x in found))
    )


class _Cells(NamedTuple):
    llc: np.ndarray
    stderr: np.ndarray
    ok: np.ndarray

    @classmethod
    def of(cls, study: Any, labels: Any) -> "_Cells":
        columns = (study[name].squeeze(drop=True).broadcast_like(labels) for name in cls._fields)
        return cls(*(x.transpose(*labels.dims).values for x in columns))


def _shared_axes(studies: list[Any]) -> Any:
    """An array over the axes that the selections keep."""
    import xarray  # slow to import

    arrays = [study.llc.squeeze(drop=True).reset_coords(drop=True) for study in studies]
    try:
        return xarray.broadcast(*xarray.align(*arrays, join="exact"))[0].rename(None)
    except ValueError as error:
        raise ValueError(f"Select the same steps, parts and data of each study: {error}") from error


def reading(result: Any) -> tuple[Any, Any, Any]:
    """The value, its standard error and `ok`."""
    if isinstance(result, Result | _Cells):
        return result.ed if isinstance(result, EDResult) else result.llc, result.stderr, result.ok
    return result, 0.0, True


def _of_pair(first: Any, second: Any) -> tuple[Scalar, Scalar, Bool[Array, ""]]:
    are_runs = isinstance(first, Result) and isinstance(second, Result)
    if are_runs and (np.ndim(first.ok) or np.ndim(second.ok)):
        axes = tuple(0 if np.ndim(result.ok) else None for result in (first, second))
        return jax.vmap(_of_pair, axes)(first, second)
    stderr = jnp.hypot(first.stderr, second.stderr)
    if isinstance(first, EDResult) and first.per_path.shape == second.per_path.shape:
        stderr = jnp.std(second.per_path - first.per_path, ddof=1) / len(first.per_path) ** 0.5
    elif are_runs and isinstance(first, LLCResult) and first.trace.shape == second.trace.shape:
        stderr *= _unshared((first.trace, first.step_weights), (second.trace, second.step_weights))
    difference = jnp.asarray(reading(second)[0] - reading(first)[0])
    return difference, stderr, jnp.abs(difference) > 2 * stderr


@jax.jit
def _unshared(*runs: tuple[Draws, Draws]) -> Scalar:
    """The share of two runs' errors that does not cancel through their common key.

    Each is a trace with its weights. Steps that only one of them keeps share nothing.
    """
    misses = [jnp.where(weights > 0, x - mean(x, weights), 0) * weights for x, weights in runs]
    counts = runs[0][1] + runs[1][1] > 0
    first, second, both = (standard_error(x, counts) for x in (*misses, misses[1] - misses[0]))
    share = both / jnp.hypot(first, second)
    return jnp.where(jnp.isfinite(share), share, 1)


@jax.jit
def _welch(*groups: list[tuple[Scalar, Scalar]]) -> tuple[Scalar, Scalar, Bool[Array, ""]]:
    means, variances = [], []
    for group in groups:
        values, errors = (jnp.stack(jnp.broadcast_arrays(*x)) for x in zip(*group, strict=True))
        means.append(values.mean(0))
        # The spread holds each run's own error, unless a shared key or chance hides that.
        variances.append(jnp.maximum(values.var(0, ddof=1), (errors**2).mean(0)) / len(group))
    difference, variance = means[1] - means[0], variances[0] + variances[1]
    shares = (jnp.where(variance > 0, v / variance, 0.5) for v in variances)
    degrees = 1 / sum(s**2 / (len(group) - 1) for s, group in zip(shares, groups, strict=True))
    chance = jax.scipy.special.betainc(
        degrees / 2, 0.5, degrees / (degrees + difference**2 / variance)
    )
    return difference, jnp.sqrt(variance), chance < _TWO_ERRORS
