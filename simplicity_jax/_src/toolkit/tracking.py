"""Measuring along a training run."""

import os
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx
from jaxtyping import PRNGKeyArray

from simplicity_jax._src.core.checks import check_callable, check_count
from simplicity_jax._src.core.keys import check_key
from simplicity_jax._src.core.reporting import flat_metrics
from simplicity_jax._src.io.folder import as_folder
from simplicity_jax._src.io.results import load, save
from simplicity_jax._src.io.studies import History, Result, is_history
from simplicity_jax._src.toolkit.comparison import differences, reading


class Tracker:
    """Takes measurements every so many steps, always with the same key.

    Sharing the random numbers keeps the curves smooth. Each measure compiles once, as long as it
    passes the same `loss_fn` or `apply_fn` object on.

    Args:
      key: a JAX random key.
      measures: name to `fn(key, params)`, which gives an `LLCResult`, an `EDResult` or a scalar.
      every: `update` measures at the steps that are a multiple of this.
      path: a file that holds the history, and is saved after every measurement. A restarted job
        carries on from it.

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
        path: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(measures, Mapping) or not measures:
            raise TypeError("measures must map at least one name to a function of key and params.")
        for name, measure in measures.items():
            check_callable(f"measures[{name!r}]", measure, "of key and params")
        self._key, self._measures = check_key(key), dict(measures)
        self._every = check_count("every", every)
        self._path = path
        self.history: History = {}
        if path is not None:
            self.history = _stored_history(path)
            self._save()  # a path that cannot be written fails before the work
        self._stored = set(self.history)

    def update(self, step: int, params: Any) -> dict[str, float]:
        """Measure if it is time to. Returns scalars for a logger, or an empty dict."""
        if int(step) % self._every:
            return {}
        results = {name: measure(self._key, params) for name, measure in self._measures.items()}
        before = self.history[max(self.history)] if self.history else {}
        self.history[int(step)] = self.history.get(int(step), {}) | results
        self._save()
        for name, result in results.items():
            if isinstance(result, Result) and (changed := differences(before.get(name), result)):
                problem = f"{name!r} was measured before with another {', '.join(changed)}"
                warnings.warn(f"{problem}, so its curve mixes quantities.", stacklevel=2)
        return _metrics(results)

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

        Steps that were read from the tracker's `path` are not measured again.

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
                if step in self._stored and self._measures.keys() <= self.history[step].keys():
                    metrics[step] = _metrics(self.history[step])
                    continue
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
        return curve(self.history, name)

    def _save(self) -> None:
        if self._path is not None and jax.process_index() == 0:
            save(self._path, self.history)


def _stored_history(path: str | os.PathLike[str]) -> History:
    if not os.path.exists(os.path.expanduser(path)):
        return {}
    if not is_history(stored := load(path)):
        raise ValueError(f"{path} holds something other than a tracker's history. Name another.")
    return stored


def _metrics(results: dict[str, Any]) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for name, result in results.items():
        rich = isinstance(result, Result)
        metrics |= result.metrics(f"{name}/") if rich else flat_metrics("", {name: result})
    return metrics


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


def curve(history: History, name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    rows = [(step, *reading(row[name])) for step, row in sorted(history.items()) if name in row]
    if not rows:
        raise ValueError(f"Nothing was measured as {name!r}. Call update; see history.")
    steps, values, errors, ok = map(np.array, zip(*rows, strict=True))
    return steps, values, errors, ok
