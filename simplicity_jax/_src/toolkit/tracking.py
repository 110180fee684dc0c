"""Measuring along a training run."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from inspect import signature
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from simplicity_jax._src.core.checks import check_callable, check_count
from simplicity_jax._src.core.control import is_traced
from simplicity_jax._src.core.keys import check_key
from simplicity_jax._src.core.reporting import flat_metrics, warn
from simplicity_jax._src.io import training
from simplicity_jax._src.io.folder import as_folder
from simplicity_jax._src.io.history import HistoryFile, weights_fingerprint
from simplicity_jax._src.io.quantity import differences
from simplicity_jax._src.io.studies import History, Result, flat_history, flat_row
from simplicity_jax._src.llc.judging.result import LLCResult
from simplicity_jax._src.llc.walk import CHOOSES_GAMMA
from simplicity_jax._src.toolkit.comparison import reading
from simplicity_jax._src.toolkit.repeats import changes, other_settings, reproduces

Row = dict[str, Any]  # name to result


class RefusedError(ValueError):
    """A measurement does not belong in the history. `results` holds it, by name."""

    def __init__(self, message: str, results: Row | None = None) -> None:
        super().__init__(f"{message} The refused measurement is this error's .results.")
        self.results = results


class Tracker:
    """Takes measurements every so many steps, always with the same key.

    Sharing the random numbers keeps the curves smooth. Each measure compiles once, as long as it
    passes the same `loss_fn` or `apply_fn` object on.

    A curve holds one quantity along one run. A measure that takes `**setting` gets the
    `localization` and `baseline` of its last result there, to pass on.
    A measure that has changed is refused by a
    `ValueError`, whose `results` holds what it gave. When training goes back and comes to other
    weights, the steps from there on leave the history, of which a copy is kept.

    Args:
      key: a JAX random key.
      measures: name to a pure `fn(key, params)`, which gives an `LLCResult`, an `EDResult` or a
        scalar; or a dict of them, as from `llc_by_head`, whose curves are named "measure/entry".
      every: `update` measures at the steps that are a multiple of this.
      path: a local file that holds the history, and is saved after every measurement. A restarted
        job carries on from it. The weights that were measured last lie beside it, and are then
        measured once more, to see that the measures are the same.

    Attributes:
      history: step to name to result.
      earlier: the copies of `history` that this tracker set aside.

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
        self._file = None if path is None else HistoryFile(path)
        self.history: History = self._file.history if self._file else {}
        self.earlier: list[History] = []
        self._inherited = set(self.history)  # the stored steps that this job has not come past
        self._first_step: int | None = None
        self._reproduced: set[str] | None = None  # the measures whose stored values still hold

    def update(self, step: int, params: Any) -> dict[str, float]:
        """Measure if it is time to. Returns scalars for a logger, or an empty dict."""
        if is_traced(step, params):
            raise ValueError(
                "A Tracker keeps its history in Python. Call update after the jitted step; or "
                "inside it, return result.metrics()."
            )
        if int(step) != step:
            raise ValueError(f"step must be a whole number; got {step}. Count steps, not epochs.")
        first = self._first_step = int(step) if self._first_step is None else self._first_step
        if int(step) % self._every:
            return {}
        ahead = {old for old in self._inherited if old >= min(first, int(step))}
        return self._take(int(step), params, ahead)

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

        A step in the tracker's `path` is not measured again if its weights are the same, and the
        measure gives again what it gave last.

        Args:
          directory: a local folder or a gs:// address. It is only read.
          like: a tree like the saved one, or the NNX module whose `nnx.state` was saved. Weights
            are never rounded to its dtypes.
          get_params: picks what the measures take from the restored tree.
          item: the name of the item, if several were saved with `Composite`.
          step_prefix: what comes before the step, if the folder holds several runs.
        """
        steps = training.saved_steps(as_folder(directory), step_prefix)
        source = str(steps[min(steps)]).rstrip("0123456789")  # the folder, and the run's prefix
        known = self._file.folders if self._file else []
        doubted = set(self._inherited) if known and source not in known else set()
        metrics, self._reproduced = {}, None
        for step in sorted(step for step in steps if step % self._every == 0):
            params = get_params(training.restore(steps[step], item, like))
            metrics[step], doubted = self._take(step, params, doubted, source), set()
        return metrics

    def curve(self, name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The steps, values, standard errors (0 for a scalar measure) and `ok` flags."""
        return curve(self.history, name)

    def _take(
        self, step: int, params: Any, doubted: set[int], source: str | None = None
    ) -> dict[str, float]:
        """The `doubted` steps are another run's, unless this step has been here before."""
        stored, known = self.history.get(step, {}), self._file and self._file.fingerprints.get(step)
        weights = weights_fingerprint(params) if self._file else None
        is_repeat = bool(known) and weights == known
        others = set() if is_repeat else doubted | {x for x in self.history if stored and x >= step}
        if self._reproduced is None:
            goes_on = self.history.keys() - others
            self._reproduced = self._check_measures(params) if goes_on else set()
        reused = stored.keys() & self._reproduced if source and is_repeat else set()
        results = self._measure(params, self._measures.keys() - reused)
        if not (known and weights) and (shared := stored.keys() & results.keys()):
            # Only the values can tell whether these are the same weights.
            is_repeat = all(reproduces(stored[name], results[name]) for name in shared)
            others = set() if is_repeat else others
        if is_repeat:
            self._check_repeat(step, results)
        self._check_curves(results, others)
        self._record(step, results, others, source, weights)
        if self._file and weights and results:
            self._file.save_weights(params)
        return _metrics({name: self.history[step][name] for name in self._measures})

    def _measure(self, params: Any, names: Collection[str]) -> Row:
        results = {}
        for name in (name for name in self._measures if name in names):
            last = next((row[name] for row in reversed(self.history.values()) if name in row), None)
            measure = self._measures[name]
            takes_setting = any(
                x.kind is x.VAR_KEYWORD for x in signature(measure).parameters.values()
            )
            with _choices_of_gamma() as choices:
                results[name] = measure(
                    self._key, params, **_setting(last) if takes_setting else {}
                )
            if choices and not (takes_setting and _estimates(results[name])):
                warn(
                    f"The measure {name!r} leaves localization to the library, which may choose "
                    "another at each step. Pass localization; or let the measure take **setting, "
                    "pass that on, and return the whole result.",
                    UserWarning,
                )
        return results

    def _check_measures(self, like: Any) -> set[str]:
        """Measures the stored weights again. Returns the measures that give the same as then."""
        if not (self._file and (found := self._file.last_weights(like))):
            return set()
        step, params = found
        self._check_repeat(step, results := self._measure(params, self.history[step]))
        return {name for name in results if reproduces(self.history[step][name], results[name])}

    def _check_repeat(self, step: int, results: Row) -> None:
        for name, old in self.history[step].items():
            if name in results and (changed := changes(old, results[name])):
                raise RefusedError(
                    f"The measure {name!r} has changed: on the weights of step {step} it has "
                    f"another {', '.join(changed)}. Give it a new name, or the tracker a new path.",
                    results,
                )

    def _check_curves(self, results: Row, others: set[int]) -> None:
        rows = [row for step, row in self.history.items() if step not in others]
        for name, result in results.items():
            # The latest, since an older release may have mixed settings before it.
            old = next((row[name] for row in reversed(rows) if name in row), result)
            if changed := other_settings(old, result):
                advice = (
                    "Pass the first result's localization, or sj.calibrate's options, every time."
                    if "localization" in changed
                    else "Use the same settings at every step, or a new name for the measure."
                )
                problem = f"{name!r} was measured before with another {', '.join(changed)}"
                raise RefusedError(f"{problem}, and a curve is of one quantity. {advice}", results)

    def _record(
        self, step: int, results: Row, others: set[int], source: str | None, weights: str | None
    ) -> None:
        file = self._file
        if file and file.was_changed():
            raise RefusedError(
                f"Another tracker has written to {file.path}. Give each its own path.", results
            )
        row = {} if step in others else self.history.get(step, {})
        replaced = [x for x in row.keys() & results.keys() if not reproduces(row[x], results[x])]
        lost = [(step, name) for name in replaced]
        notice = self._set_aside(
            lost + [(old, name) for old in others for name in self.history[old]]
        )
        for old in others:
            del self.history[old]
        self._inherited = {old for old in self._inherited - others if old > step}
        self.history[step] = row | results
        if file:
            file.note(self.history.keys() - {step}, step, weights, source)
            file.save(self.history)
        if notice:
            reason = "are of other weights, and have left it" if others else "are measured again"
            steps = f"Steps of the history from {min(others, default=step)} on"
            warn(f"{steps} {reason}. {notice}", UserWarning)

    def _set_aside(self, lost: list[tuple[int, str]]) -> str | None:
        """Copies the history, unless the last copy holds these entries. Says where it is."""
        copy = self.earlier[-1] if self.earlier else {}
        if all(copy.get(step, {}).get(name) is self.history[step][name] for step, name in lost):
            return None
        self.earlier.append(dict(self.history))
        where = self._file.set_aside(self.history) if self._file else "the tracker's .earlier"
        return f"The history as it was is in {where}."


def _estimates(result: Any) -> list[LLCResult]:
    return [x for x in flat_row({"": result}).values() if isinstance(x, LLCResult)]


def _setting(result: Any) -> dict[str, Any]:
    """What all the estimates of a measurement share."""
    if not (found := _estimates(result)) or any(np.ndim(x.llc) for x in found):
        return {}
    first = found[0].replace(relative=np.asarray(found[0].relative))  # NumPy compiles nothing
    setting = {"localization": first.gamma, "baseline": first.settings["baseline"]}
    varied = {name for other in found[1:] for name in differences(found[0], other)}
    return {name: x for name, x in setting.items() if name not in varied}


@contextlib.contextmanager
def _choices_of_gamma() -> Iterator[list[str]]:
    choices: list[str] = []

    def listen(event: str, **_: Any) -> None:
        choices.extend([event] * (event == CHOOSES_GAMMA))

    jax.monitoring.register_event_listener(listen)
    try:
        yield choices
    finally:
        jax.monitoring.unregister_event_listener(listen)


def _metrics(results: Row) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for name, result in flat_row(results).items():
        rich = isinstance(result, Result)
        metrics |= result.metrics(f"{name}/") if rich else flat_metrics("", {name: result})
    return metrics


def curve(history: History, name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    history = flat_history(history)
    rows = [(step, *reading(row[name])) for step, row in sorted(history.items()) if name in row]
    if not rows:
        known = list(dict.fromkeys(name for row in history.values() for name in row))
        raise ValueError(f"Nothing was measured as {name!r}. The curves so far are {known[:20]}.")
    steps, values, errors, ok = map(np.array, zip(*rows, strict=True))
    return steps, values, errors, ok
