"""The estimate over a grid of localization, nbeta and step size."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray

from simplicity_jax._src.core.checks import check_positive
from simplicity_jax._src.core.control import is_traced
from simplicity_jax._src.io.folder import as_folder
from simplicity_jax._src.llc.estimate import estimate_llc, quietly, shared_localization
from simplicity_jax._src.llc.judging.result import LLCResult
from simplicity_jax._src.llc.localization import Relative, read_localization
from simplicity_jax._src.llc.schedule import ORDINARY_STEPS
from simplicity_jax._src.objective.data import read_once
from simplicity_jax._src.objective.objective import LossFn
from simplicity_jax._src.samplers.base import Sampler

Grid = Sequence[float] | ArrayLike
_MAX_POINTS = 4096


def llc_sensitivity(
    key: PRNGKeyArray,
    loss_fn: LossFn,
    params: Any,
    data: Any,
    *,
    localization: Grid | Relative | Sequence[Relative] | None = (1.0, 10.0, 100.0),
    nbeta: Grid | None = None,
    step_size: Grid | None = None,
    sampler: Sampler | None = None,
    **options: Any,
) -> LLCResult:
    """`estimate_llc` at every point of a grid, with one key and one compilation.

    Args:
      key, loss_fn, params, data, sampler, options: as for `estimate_llc`. Each point has its own
        folder in `checkpoint_dir`.
      localization: values of gamma, or `relative` of such values. With None, all points get the
        one that `estimate_llc` would choose at the lowest nbeta.
      nbeta: values of nbeta, or None for n / log n.
      step_size: values to put in place of the `step_size` of `sampler`, or None to keep it.

    Returns:
      An `LLCResult` whose arrays lead with the axes (localization, nbeta, step_size).

    Example:
      >>> x = jax.random.normal(jax.random.key(0), (100, 2))
      >>> loss_fn = lambda w, x: (x @ w) ** 2
      >>> sj.llc_sensitivity(jax.random.key(1), loss_fn, jnp.zeros(2), x).llc.shape
      (3, 1, 1)
    """
    if step_size is not None and not hasattr(sampler, "step_size"):
        raise ValueError(
            "step_size needs a sampler that has one, such as sampler=samplers.sgld(1e-4), or "
            "samplers.adaptive(), whose step_size is relative to the curvature."
        )
    if options.get("tolerance") is not None:
        raise ValueError("The runs of a grid have one length. Pass num_steps, not tolerance.")
    steps = ORDINARY_STEPS if options.get("num_steps") is None else options["num_steps"]
    data, options = read_once(data, options | {"num_steps": steps})
    folder = options.pop("checkpoint_dir", None)
    if localization is None:
        lowest = None if nbeta is None else _axis("nbeta", nbeta).min()
        plain = options | {"nbeta": lowest, "sampler": sampler}
        localization = shared_localization(key, loss_fn, params, data, plain)
    gammas, is_relative = _strengths(localization)
    given = {"localization": gammas, "nbeta": nbeta, "step_size": step_size}
    axes = {name: _axis(name, values) for name, values in given.items() if values is not None}
    shape = tuple(len(axes[name]) if name in axes else 1 for name in given)
    if math.prod(shape) > _MAX_POINTS:
        raise ValueError(f"The grid has {math.prod(shape)} points. Use at most {_MAX_POINTS}.")
    points = dict(
        zip(axes, np.indices(shape).reshape(3, -1)[[name in axes for name in given]], strict=True)
    )

    def at(point: dict[str, Any], saved: Any = folder) -> LLCResult:
        values = {name: axes[name][i] for name, i in point.items()}
        if is_relative is not False:
            values["localization"] = Relative(values["localization"], is_relative)
        chosen: Any = sampler
        if "step_size" in values:
            chosen = chosen.replace(step_size=values.pop("step_size"))
        run = values | options | {"sampler": chosen, "checkpoint_dir": saved}
        return estimate_llc(key, loss_fn, params, data, **run)

    if is_traced(key, loss_fn, params, data, axes, sampler, options):
        axes = jax.tree.map(jnp.asarray, axes)
        results = jax.lax.map(at, points) if points else jax.tree.map(lambda x: x[None], at({}))
        return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), results)
    with quietly():
        runs = [
            at(
                {name: rows[i] for name, rows in points.items()},
                folder and as_folder(folder) / f"point_{i}",
            )
            for i in range(math.prod(shape))
        ]
    return jax.tree.map(lambda *x: jnp.asarray(np.stack(x).reshape(shape + x[0].shape)), *runs)


def _strengths(localization: Any) -> tuple[Any, Any]:
    if not isinstance(localization, list | tuple) or not localization:
        return read_localization(localization)
    strengths, kinds = zip(*map(read_localization, localization), strict=True)
    if len(set(kinds)) > 1:
        raise ValueError("localization mixes relative values with plain ones. Use one kind.")
    return strengths, kinds[0]


def _axis(name: str, values: Grid) -> Any:
    if isinstance(values, jax.core.Tracer):
        return jnp.atleast_1d(values)
    listed = np.atleast_1d(np.asarray(values))
    if listed.ndim != 1 or not listed.size:
        raise ValueError(f"{name} must be a number or a flat list of at least one.")
    zero = name == "localization"
    return np.array([check_positive(name, x.item(), allow_zero=zero) for x in listed])
