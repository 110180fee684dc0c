"""Measuring along a training run, and telling change from noise."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from simplicity_jax._src.core.checkpoints import as_folder
from simplicity_jax._src.core.checks import check_callable, check_count
from simplicity_jax._src.core.keys import check_key
from simplicity_jax._src.core.reporting import flat_metrics
from simplicity_jax._src.degree.result import EDResult
from simplicity_jax._src.llc.judging.diagnostics import standard_error
from simplicity_jax._src.llc.judging.result import LLCResult


class Tracker:
    """Takes measurements every so many steps, always with the same key.

    Sharing the random numbers keeps the curves smooth. Each measure compiles once, as long as it
    passes the same `loss_fn` or `apply_fn` object on.

    Args:
      key: a JAX random key.
      measures: name to `fn(key, params)`, which gives an `LLCResult`, an `EDResult` or a scalar.
      every: `update` measures at the steps that are a multiple of this.

    Attributes:
      history: step to name to result.

    Example:
      >>> norm = lambda key, params: jnp.linalg.norm(params)
      >>> tracker = sj.Tracker(jax.random.key(0), {"norm": norm}, every=100)
      >>> tracker.update(200, jnp.ones(4)), tracker.update(201, jnp.ones(4))
      ({'norm': 2.0}, {})
    """

    def __init__(
        self,
        key: PRNGKeyArray,
        measures: Mapping[str, Callable[[Any, Any], Any]],
        *,
        every: int = 1,
    ) -> None:
        if not isinstance(measures, Mapping) or not measures:
            raise TypeError("measures must map at least one name to a function of key and params.")
        for name, measure in measures.items():
            check_callable(f"measures[{name!r}]", measure, "of key and params")
        self._key, self._measures = check_key(key), dict(measures)
        self._every = check_count("every", every)
        self.history: dict[int, dict[str, Any]] = {}

    def update(self, step: int, params: Any) -> dict[str, float]:
        """Measure if it is time to. Returns scalars for a logger, or an empty dict."""
        if int(step) % self._every:
            return {}
        results = {name: measure(self._key, params) for name, measure in self._measures.items()}
        self.history[int(step)] = results
        metrics: dict[str, float] = {}
        for name, result in results.items():
            rich = isinstance(result, LLCResult | EDResult)
            metrics |= result.metrics(f"{name}/") if rich else flat_metrics("", {name: result})
        return metrics

    def update_from_checkpoints(
        self,
        directory: str | os.PathLike[str],
        like: Any,
        *,
        get_params: Callable[[Any], Any] = lambda restored: restored,
        item: str | None = None,
        step_prefix: str | None = None,
    ) -> dict[int, dict[str, float]]:
        """`update` at every step that Orbax saved in a folder, such as 100/ or step_000100/.

        Args:
          directory: the folder or bucket. It is only read.
          like: a tree like the saved one, or the NNX module whose `nnx.state` was saved.
          get_params: picks what the measures take from the restored tree.
          item: the name of the item, if several were saved with `Composite`.
          step_prefix: what comes before the step, if the folder holds several runs.
        """
        import orbax.checkpoint as ocp  # slow to import

        steps = _saved_steps(as_folder(directory), step_prefix)
        graphdef, template = nnx.split(like) if isinstance(like, nnx.Module) else (None, like)
        metrics = {}
        with ocp.StandardCheckpointer() as checkpointer:
            for step in sorted(step for step in steps if step % self._every == 0):
                path = _item(steps[step], item)
                try:
                    restored = checkpointer.restore(path, template)
                except Exception as error:  # Orbax raises many types, even bare Exception
                    raise ValueError(
                        f"Cannot restore {path} with this like and item: {str(error)[:300]} "
                        "Earlier steps are in history."
                    ) from error
                restored = restored if graphdef is None else nnx.merge(graphdef, restored)
                metrics[step] = self.update(step, get_params(restored))
        return metrics

    def curve(self, name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The steps, values, standard errors (0 for a scalar measure) and `ok` flags."""
        if name not in self._measures or not self.history:
            raise ValueError(f"Nothing was measured as {name!r}. Call update; see history.")
        rows = [(step, *_reading(self.history[step][name])) for step in sorted(self.history)]
        steps, values, errors, ok = map(np.array, zip(*rows, strict=True))
        return steps, values, errors, ok


def _saved_steps(directory: Any, step_prefix: str | None) -> dict[int, Any]:
    runs: dict[str, dict[int, Any]] = {}
    for path in directory.iterdir() if directory.is_dir() else ():
        match = re.fullmatch(r"(.*?)_?([0-9]+)", path.name)
        if match and "orbax-checkpoint-tmp" not in path.name and path.is_dir() and _items(path):
            runs.setdefault(match[1], {})[int(match[2])] = path
    if step_prefix is not None:
        runs = {prefix: run for prefix, run in runs.items() if prefix == step_prefix.rstrip("_")}
    if not runs:
        raise ValueError(f"directory {directory} holds no Orbax checkpoint, such as 100/.")
    if len(runs) > 1:
        raise ValueError(f"{directory} holds several runs. Pass a step_prefix of {sorted(runs)}.")
    return runs.popitem()[1]


def _items(step: Any) -> list[Any]:
    return [path for path in (step, *step.iterdir()) if (path / "_METADATA").exists()]


def _item(step: Any, name: str | None) -> Any:
    items = _items(step)
    if name is None and len(items) > 1 and step / "default" not in items:
        raise ValueError(f"{step} holds several trees. Pass an item of {[x.name for x in items]}.")
    return items[0] if name is None and len(items) == 1 else step / (name or "default")


class Comparison(NamedTuple):
    difference: Float[Array, ""]  # second - first
    stderr: Float[Array, ""]
    differs: Bool[Array, ""]  # by more than two standard errors
    ok: Bool[Array, ""]  # both results are ok


def compare(first: LLCResult | EDResult, second: LLCResult | EDResult) -> Comparison:
    """Whether two results differ by more than their errors.

    Runs of equal length are compared draw by draw or path by path, so the noise that they share
    through a common key cancels. Grids and other batches are compared point by point.
    """
    if type(first) is not type(second) or not isinstance(first, LLCResult | EDResult):
        raise TypeError("compare takes two results of estimate_llc, or two of effective_degree.")
    if np.ndim(first.ok) or np.ndim(second.ok):
        if np.shape(first.ok) != np.shape(second.ok) and np.ndim(first.ok) and np.ndim(second.ok):
            raise ValueError(f"The batches differ in shape: {first.ok.shape}, {second.ok.shape}.")
        axes = tuple(0 if np.ndim(result.ok) else None for result in (first, second))
        return jax.vmap(compare, axes)(first, second)
    (before, _, _), (after, _, _) = _reading(first), _reading(second)
    stderr = jnp.hypot(first.stderr, second.stderr)
    one, other = _draws(first), _draws(second)
    if one.shape == other.shape and isinstance(first, EDResult):
        stderr = jnp.std(other - one, ddof=1) / len(one) ** 0.5
    elif one.shape == other.shape:
        change = jnp.asarray(other) - one
        paired = jax.jit(standard_error)(change, jnp.ones(len(change), bool))
        stderr = jnp.where(jnp.isfinite(paired), paired, stderr)
    difference = jnp.asarray(after - before)
    return Comparison(difference, stderr, jnp.abs(difference) > 2 * stderr, first.ok & second.ok)


def _draws(result: LLCResult | EDResult) -> jax.Array:
    if isinstance(result, EDResult):
        return result.per_path
    return result.trace[:, result.settings["burn_in"] :]


def _reading(result: Any) -> tuple[Any, Any, Any]:
    if isinstance(result, LLCResult | EDResult):
        return result.ed if isinstance(result, EDResult) else result.llc, result.stderr, result.ok
    return result, 0.0, True
