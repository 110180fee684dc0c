"""The search for settings at which the estimate is a local learning coefficient."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray
from tqdm.auto import tqdm

from simplicity_jax._src.core.checks import check_choice, check_count
from simplicity_jax._src.core.control import is_traced
from simplicity_jax._src.llc.analyses.calibration import Calibration
from simplicity_jax._src.llc.estimator import estimate_llc, quietly
from simplicity_jax._src.llc.judging import regime as limits
from simplicity_jax._src.llc.judging.regime import Regime
from simplicity_jax._src.llc.judging.result import LLCResult
from simplicity_jax._src.llc.judging.status import Status
from simplicity_jax._src.llc.localization import Relative
from simplicity_jax._src.objective.leaves import trainable_leaves
from simplicity_jax._src.objective.masks import select_weights
from simplicity_jax._src.objective.objective import LossFn

# gamma is 10^(notch / 2). At a relative gamma of 1, ignored weights wander by their own size.
_RELATIVE_NOTCHES, _PLAIN_NOTCHES, _FIRST_NOTCH = range(1, 25), range(-6, 29), 4
_PILOT_SHARE = 0.075  # of an ordinary run
_SHORTEST_PILOT = 60
_KEEPS_SHARE, _KEEPS_DISTANCE = 0.1, 0.5  # the chains then keep the function well
_WANTED_ERROR = 0.02
_MOST_NBETAS = 3
_CHOSEN_HERE = {"localization", "burn_in", "tolerance"}


def calibrate(
    key: PRNGKeyArray,
    loss_fn: LossFn,
    params: Any,
    data: Any,
    *,
    others: Iterable[Any] = (),
    nbeta: float | Literal["auto"] | None = None,
    relative: bool = True,
    num_steps: int = 4000,
    progress: bool = True,
    **options: Any,
) -> Calibration:
    """Find a localization whose regime is `LOCAL`, with a batch size and a number of steps.

    Short runs find where the chains stop leaving the minimum, and where gamma starts to dominate.
    Between those, it takes the least gamma at which the chains keep the function well, and checks
    that with a run of ordinary length. It warns if no setting is `LOCAL`.

    Args:
      key, loss_fn, params, data, progress: as for `estimate_llc`.
      others: more checkpoints or models that the one choice must serve.
      nbeta: a number, None for n / log n, or "auto" to change that tenfold where it helps.
      relative: whether to look for a `relative` localization. Weights that are all zero get a
        plain one.
      num_steps: the length of an ordinary run. The search costs about three of those.
      options: for every run, such as `mask`, `devices`, `n` or a `batch_size` to keep. With
        `checkpoint_dir`, each run has a folder there, and the same call resumes the search.

    Example:
      >>> x = jax.random.normal(jax.random.key(0), (1000, 6))
      >>> loss_fn = lambda w, x: (x @ (w - 1)) ** 2 / 2
      >>> found = sj.calibrate(jax.random.key(1), loss_fn, jnp.ones(6), x)
      >>> result = sj.estimate_llc(jax.random.key(2), loss_fn, jnp.ones(6), x, **found.options)
      >>> round(float(result.llc)), sj.Regime(int(result.regime)).name
      (3, 'LOCAL')
    """
    if isinstance(others, Mapping | str) or not isinstance(others, Iterable):
        raise TypeError(
            f"others must be a list of models like params; got {type(others).__name__}."
        )
    if clash := _CHOSEN_HERE & options.keys():
        raise ValueError(f"{clash.pop()} does not apply to a search. Pass it to estimate_llc.")
    if isinstance(nbeta, str):
        check_choice("nbeta", nbeta, ("auto",))
    check_choice("relative", relative, (True, False))
    models = [params, *others]
    if is_traced(key, models, nbeta):
        raise ValueError("calibrate chooses each run from the last. Call it outside jit and vmap.")
    relative = relative and all(_has_size(model, options.get("mask")) for model in models)

    def run(model: int, gamma: float, **chosen: Any) -> LLCResult:
        given: Any = options | chosen | {"localization": Relative(gamma) if relative else gamma}
        if (folder := options.get("checkpoint_dir")) is not None:
            name = f"model{model}_gamma{gamma}_nbeta{chosen['nbeta']}_steps{chosen['num_steps']}"
            given["checkpoint_dir"] = f"{os.fspath(folder)}/{name}"
        try:
            result = estimate_llc(key, loss_fn, models[model], data, progress=False, **given)
        except Exception as error:
            if model:
                error.add_note(f"Here params is others[{model - 1}].")
            raise
        # What the first run chose holds for the others, which then share its programs.
        options["batch_size"] = result.settings["batch_size"]
        if (corrected := result.tuned.get("control_variates")) is not None:
            options["control_variates"] = bool(corrected[0])
        bar.update()
        return result

    may_grow, hidden = options.get("batch_size") is None, not progress or jax.process_index() > 0
    notches = _RELATIVE_NOTCHES if relative else _PLAIN_NOTCHES
    with (
        quietly(),
        tqdm(desc="Calibrating", unit="run", delay=3, leave=False, disable=hidden) as bar,
    ):
        search = _Search(run, len(models), notches, check_count("num_steps", num_steps))
        best = search.at(None if isinstance(nbeta, str) else nbeta)
        for _ in range(_MOST_NBETAS - 1 if isinstance(nbeta, str) else 0):
            if (
                best.factor == 1
                or (other := search.at(best.nbeta * best.factor)).strain >= best.strain
            ):
                break
            best = other
        best, checked = search.check(best)

    size, n = options["batch_size"], checked.result.settings["n"]
    status = Status(int(checked.result.status.max()))
    grows = may_grow and status == Status.NOISY_GRADIENTS and not callable(data)
    found = Calibration(
        gamma=_gamma(best.notch),
        local_range=(_gamma(best.low), _gamma(best.high)) if best.low <= best.high else None,
        nbeta=best.nbeta,
        status=int(status),
        trials=_columns(search.trials),
        relative=relative,
        batch_size=max(min(4 * size, n - n % size), size) if grows else size,
        num_steps=_enough_steps(checked, search.pilot(checked.model, best.notch, best.nbeta)),
    )
    if not found.ok:
        warnings.warn(found.message, RuntimeWarning, stacklevel=2)
    return found


class _Trial(NamedTuple):
    model: int
    notch: int
    result: LLCResult  # of NumPy arrays

    @property
    def looseness(self) -> float:
        """Up to 1, the chains keep the function well."""
        found = self.result.diagnostics
        ratios = found.loss_share / _KEEPS_SHARE, found.relative_distance / _KEEPS_DISTANCE
        return math.inf if np.isnan(self.result.llc) else float(np.nan_to_num(ratios).max())

    @property
    def is_surely_flat(self) -> bool:
        is_unsure = self.result.diagnostics.slope_stderr > limits.MAX_SLOPE_ERROR
        return bool(self.result.regime == Regime.CURVATURE_ONLY and not is_unsure)

    @property
    def strain(self) -> float:
        """How near it is to an end of the `LOCAL` regime, which is at about 1."""
        slope = float(limits.curvature_slope(self.result.llc, self.result.diagnostics))
        looseness = self.looseness * _KEEPS_SHARE / limits.MAX_SHARE
        is_outside = bool(self.result.regime != Regime.LOCAL)
        return max(slope / limits.MAX_SLOPE, looseness**0.5) + is_outside


class _Choice(NamedTuple):
    nbeta: float
    low: int  # the notches from `low` to `high` are LOCAL
    high: int
    notch: int
    strain: float
    factor: float  # by which to change nbeta for a better choice


class _Search:
    def __init__(
        self, run: Callable[..., LLCResult], num_models: int, notches: range, num_steps: int
    ) -> None:
        self._run, self._models, self._notches = run, range(num_models), notches
        self._num_steps = num_steps
        self._pilot_steps = min(max(round(_PILOT_SHARE * num_steps), _SHORTEST_PILOT), num_steps)
        self._pilots: dict[tuple[int, int, float | None], _Trial] = {}
        self.trials: list[_Trial] = []

    def pilot(self, model: int, notch: int, nbeta: float | None) -> _Trial:
        if (model, notch, nbeta) not in self._pilots:
            trial = self._try(model, notch, nbeta, self._pilot_steps)
            for name in (nbeta, float(trial.result.nbeta)):
                self._pilots[model, notch, name] = trial
        return self._pilots[model, notch, nbeta]

    def at(self, nbeta: float | None) -> _Choice:
        nbeta = float(self.pilot(0, _FIRST_NOTCH, nbeta).result.nbeta)

        def edge(holds: Callable[[_Trial], Any], notches: range, guess: int) -> int:
            """The first of `notches` from which it holds for every model."""
            for model in self._models:
                guess = _first(lambda k, m=model: holds(self.pilot(m, k, nbeta)), notches, guess)  # type: ignore[misc]
                notches = range(guess, notches.stop, notches.step)
            return guess

        top = self._notches[-1]
        low = min(edge(lambda t: t.result.regime != Regime.FAR, self._notches, _FIRST_NOTCH), top)
        high = edge(lambda t: t.result.regime == Regime.LOCAL, range(top, low - 1, -1), low + 2)
        # Where noise alone emptied the range, the edge of FAR is not the nearest to LOCAL.
        is_unsure = high < low and not any(
            self.pilot(model, low, nbeta).is_surely_flat for model in self._models
        )
        last = top if is_unsure else high
        kept = edge(lambda t: t.looseness <= 1, range(low, last), low + 1) if low < last else low

        def strain(notch: int) -> float:
            return max(self.pilot(model, notch, nbeta).strain for model in self._models)

        # The end of the range is in doubt, so there the notch before may be the better one.
        notch = min((kept, kept - 1), key=strain) if low < kept == high else kept
        trials = [self.pilot(model, notch, nbeta) for model in self._models]
        descends = any(Status.NOT_A_MINIMUM in trial.result.status for trial in trials)
        cramped = strain(notch) > 0.7
        factor = 0.1 if descends else 10 if cramped else 1
        return _Choice(nbeta, low, high, notch, strain(notch) + descends / 2, factor)

    def check(self, choice: _Choice) -> tuple[_Choice, _Trial]:
        """By a long run of the model that is hardest. Short ones can mistake where the ends are."""
        while True:
            pilots = [self.pilot(model, choice.notch, choice.nbeta) for model in self._models]
            model = max(pilots, key=lambda trial: trial.strain).model
            trial = self._try(model, choice.notch, choice.nbeta, self._num_steps)
            if trial.result.regime == Regime.LOCAL or choice.low > choice.high:
                return choice, trial
            if trial.result.regime == Regime.FAR:
                choice = choice._replace(low=choice.notch + 1)
            else:
                choice = choice._replace(high=choice.notch - 1)
            if choice.low > choice.high:
                return choice, trial
            choice = choice._replace(notch=min(max(choice.notch, choice.low), choice.high))

    def _try(self, model: int, notch: int, nbeta: float | None, num_steps: int) -> _Trial:
        result = self._run(model, _gamma(notch), nbeta=nbeta, num_steps=num_steps)
        self.trials.append(_Trial(model, notch, jax.device_get(result.replace(observables={}))))
        return self.trials[-1]


def _first(holds: Callable[[int], Any], notches: range, guess: int) -> int:
    """The first notch from which it holds, or the one after the last, in doubling strides."""
    fails, found, stride = -1, len(notches), 1
    index = min(max((guess - notches.start) * notches.step, 0), found - 1)
    while found - fails > 1:
        if holds(notches[index]):
            found, index = index, max(index - stride, 0)
        else:
            fails, index = index, index + stride
        index, stride = index if fails < index < found else (fails + found) // 2, 2 * stride
    return notches.start + found * notches.step


def _enough_steps(checked: _Trial, pilot: _Trial) -> int:
    result, steps = checked.result, checked.result.settings["num_steps"]
    with np.errstate(all="ignore"):
        error = np.nan_to_num(result.stderr / abs(result.llc))
    # A shorter run has a shorter burn-in, which is safe only if even the pilot's was enough.
    settles_early = result.ok and abs(pilot.result.llc - result.llc) < 0.03 * abs(result.llc)
    unsettled = np.isin(result.status, (Status.NOT_SETTLED, Status.UNEXPLORED)).any()
    least = 4 if unsettled else 0.5 if settles_early else 1
    return int(steps * 2 ** math.ceil(math.log2(np.clip((error / _WANTED_ERROR) ** 2, least, 8))))


def _columns(trials: list[_Trial]) -> dict[str, np.ndarray]:
    def row(trial: _Trial) -> dict[str, Any]:
        result = trial.result
        evidence = "temperature_slope", "slope_stderr", "relative_distance", "loss_share"
        return {
            "model": trial.model,
            "gamma": _gamma(trial.notch),
            "num_steps": result.settings["num_steps"],
            **{name: getattr(result, name) for name in ("nbeta", "llc", "stderr", "regime")},
            **{name: getattr(result.diagnostics, name) for name in evidence},
            "status": result.status.max(),
            "gradient_evaluations": result.gradient_evaluations.sum(),
        }

    return jax.tree.map(lambda *values: np.array(values), *map(row, trials))


def _has_size(params: Any, mask: Any) -> bool:
    leaves, chosen = trainable_leaves(params), select_weights(mask, params)
    return any(jnp.any(jnp.asarray(leaves[name].value) != 0) for name in chosen)


def _gamma(notch: int) -> float:
    return float(f"{10 ** (notch / 2):.3g}")
