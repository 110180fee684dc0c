"""The search for settings at which the estimate is a local learning coefficient."""

import math
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from tqdm.auto import tqdm

from simplicity_jax._src.core.checks import check_choice
from simplicity_jax._src.core.control import is_traced
from simplicity_jax._src.llc.analyses.calibration import Calibration
from simplicity_jax._src.llc.estimate import estimate_llc, quietly, with_defaults
from simplicity_jax._src.llc.judging import regime
from simplicity_jax._src.llc.judging.advice import remedy
from simplicity_jax._src.llc.judging.checks import scale_of
from simplicity_jax._src.llc.judging.regime import Regime
from simplicity_jax._src.llc.judging.result import LLCResult
from simplicity_jax._src.llc.judging.status import Status, gravest
from simplicity_jax._src.llc.localization import Relative
from simplicity_jax._src.llc.plan import Plan, make_plan
from simplicity_jax._src.llc.preparation.ladder import GAMMAS
from simplicity_jax._src.llc.preparing import prepared
from simplicity_jax._src.llc.resuming import stored_or
from simplicity_jax._src.objective.data import read_once
from simplicity_jax._src.objective.leaves import trainable_leaves
from simplicity_jax._src.objective.objective import LossFn

Trials = dict[str, np.ndarray]  # columns
_WANTED_ERROR = 0.02
_FIRST_BATCH = 32  # with control variates, a small batch reaches an answer in the least work
_MOST_NBETAS = 3
_CHOSEN_HERE = {"localization", "burn_in", "tolerance"}
_EVIDENCE = "prior_ratio", "relative_distance", "loss_share", "explored"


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

    One chain for each model walks down the decades of gamma. Among the rungs that reached
    equilibrium, it takes the weakest that is well clear of `FAR` for every model, and checks that
    with a full estimate. It warns if no setting is `LOCAL`.

    Args:
      key, loss_fn, params, data, progress: as for `estimate_llc`.
      others: more checkpoints or models that the one choice must serve.
      nbeta: a number, None for n / log n, or "auto" to raise that tenfold where it helps.
      relative: whether to look for a `relative` localization. Weights that are all zero get a
        plain one.
      num_steps: the length of an ordinary run. The search costs at most two of those.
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
    relative = relative and all(map(_has_size, models))
    data, options = read_once(data, options | {"num_steps": num_steps, "progress": False})
    options["nbeta"] = None if isinstance(nbeta, str) else nbeta
    search = _Search(key, loss_fn, data, options, relative)

    attempts = _MOST_NBETAS if isinstance(nbeta, str) else 1
    hidden, walked = not progress or jax.process_index() > 0, []
    with (
        quietly(),
        tqdm(desc="Calibrating", unit="run", delay=3, leave=False, disable=hidden) as bar,
    ):
        for attempt in range(attempts):
            if attempt:
                search.options["nbeta"] *= 10
            for i, model in enumerate(models):
                walked.append(search.walk(i, model))
                bar.update()
            rungs = _join(walked[-len(models) :])
            gamma, local_range = _choose(rungs, len(models))
            if not local_range and attempt + 1 < attempts:
                continue
            chosen = {name: column[rungs["gamma"] == gamma] for name, column in rungs.items()}
            model = int(chosen["model"][np.argmax(np.nan_to_num(chosen["loss_share"]))])
            spent = rungs["gradient_evaluations"][rungs["model"] == model].sum()
            checks, steps = search.check(model, models[model], gamma, chosen["llc"].min(), spent)
            walked += [_row(model, gamma, result) for result in checks]
            if checks[-1].regime == Regime.LOCAL:
                _, local_range = _choose(_overruled(rungs, model, gamma, checks[-1]), len(models))
                break

    found = Calibration(
        gamma=gamma,
        local_range=local_range if checks[-1].regime == Regime.LOCAL else None,
        nbeta=search.options["nbeta"],
        status=int(gravest(checks[-1].status)),
        trials=_join(walked),
        relative=relative,
        batch_size=search.options["batch_size"],
        num_steps=steps,
    )
    if not found.ok:
        warnings.warn(found.message, RuntimeWarning, stacklevel=2)
    return found


class _Search:
    def __init__(
        self, key: PRNGKeyArray, loss_fn: LossFn, data: Any, options: dict[str, Any], relative: bool
    ) -> None:
        self._key, self._loss_fn, self._data, self._relative = key, loss_fn, data, relative
        self._folder, self.options = options.pop("checkpoint_dir", None), options
        self._may_grow = options.get("batch_size") is None and not callable(data)

    def walk(self, index: int, model: Any) -> Trials:
        """A row for each rung that was walked."""
        try:
            plan = self._plan(model)
            if self.options.get("batch_size") is None:
                self.options["batch_size"] = (
                    first_batch_size(plan) if self._may_grow else plan.objective.data.batch_size
                )
                plan = self._plan(model)
            self.options["nbeta"] = float(plan.nbeta)
            rungs = stored_or(self._place(f"walk_model{index}_nbeta{plan.nbeta}"), plan, _walk)
        except Exception as error:
            if index:
                error.add_note(f"Here params is others[{index - 1}].")
            raise
        count = len(rungs["gamma"])
        return rungs | {"model": np.full(count, index), "nbeta": np.full(count, plan.nbeta)}

    def check(
        self, index: int, model: Any, gamma: float, least: float, spent: int
    ) -> tuple[list[LLCResult], int]:
        """Estimates of growing length until one is good, and the steps that would be.

        `least` is the smallest estimate among the models, which has the largest relative error.
        `spent` is what this model's walk took of the gradients of two ordinary runs.
        """
        longest, results = self.options["num_steps"], []
        steps, is_affordable = -(-longest // 4), True
        while is_affordable:
            name = f"model{index}_gamma{gamma}_nbeta{self.options['nbeta']}_steps{steps}"
            given = {"num_steps": steps, "checkpoint_dir": self._place(name)}
            given |= {"localization": Relative(gamma) if self._relative else gamma}
            result = estimate_llc(
                self._key, self._loss_fn, model, self._data, **self.options | given
            )
            results.append(result := jax.device_get(result.replace(observables={})))
            error = result.stderr / np.sqrt(
                scale_of(result.llc) * scale_of(np.fmin(least, result.llc))
            )
            option, value = remedy(result) or ("", 0)
            if option == "batch_size" and self._may_grow:
                self.options["batch_size"] = value
            elif result.ok and error <= _WANTED_ERROR:
                break
            cost = result.gradient_evaluations.sum()
            spent, per_step = spent + cost, cost / steps
            factor = np.nan_to_num((error / _WANTED_ERROR) ** 2, nan=2)
            wanted = max(
                steps * 2 ** math.ceil(math.log2(np.clip(factor, 2, 32))),
                value if option == "num_steps" else 0,
            )
            # A run too long to check is only advised, once one of ordinary length has been tried.
            steps = min(wanted, 8 * longest if steps >= longest else longest)
            is_affordable = spent + per_step * steps <= 1.8 * per_step * longest
        return results, steps

    def _plan(self, model: Any) -> Plan:
        given = self.options | {"localization": Relative(1.0) if self._relative else 1.0}
        return make_plan(self._key, self._loss_fn, model, self._data, with_defaults(given))

    def _place(self, name: str) -> str | None:
        return None if self._folder is None else f"{os.fspath(self._folder)}/{name}"


def first_batch_size(plan: Plan) -> int:
    data, parts = plan.objective.data, plan.objective.arithmetic.microbatches
    return data.n if data.whole else min(data.batch_size, _FIRST_BATCH + -_FIRST_BATCH % parts)


def _walk(plan: Plan) -> Trials:
    host = prepared(plan, plan.survey() + plan.choice(walks=True), plan.start(walks=True))
    rungs, survey = jax.device_get((host.state["ladder"].rungs, host.state["survey"]))
    columns: dict[str, Any] = {
        name: getattr(rungs, name) for name in ("llc", "stderr", *_EVIDENCE)
    } | {
        "gamma": GAMMAS,
        "num_steps": rungs.num_steps.astype(int),
        "status": np.where(rungs.is_settled, int(Status.OK), int(Status.UNEXPLORED)),
        "regime": regime.classify(rungs.llc, rungs, survey.scale_free),
        "is_clear": rungs.is_clear > 0,
        "gradient_evaluations": np.ceil(
            host.spent * rungs.num_steps / rungs.num_steps.sum()
        ).astype(int),
    }
    return {name: column[rungs.num_steps > 0] for name, column in columns.items()}


def _choose(rungs: Trials, num_models: int) -> tuple[float, tuple[float, float] | None]:
    """From rungs at equilibrium alone: gamma, and the range that is LOCAL for every model."""
    is_sound, gammas = rungs["status"] == Status.OK, rungs["gamma"]

    def weakest_clear(model: int) -> float:
        own = rungs["model"] == model
        return float(gammas[own & is_sound & rungs["is_clear"]].min(initial=gammas[own].max()))

    values, counts = np.unique(
        gammas[is_sound & (rungs["regime"] == Regime.LOCAL)], return_counts=True
    )
    local, gamma = values[counts == num_models].tolist(), max(map(weakest_clear, range(num_models)))
    if not local:
        return gamma, None
    return min(max(gamma, local[0]), local[-1]), (local[0], local[-1])


def _overruled(rungs: Trials, model: int, gamma: float, check: LLCResult) -> Trials:
    """A sound estimate that is LOCAL is a better judge of its rung than the scout's short run."""
    own = (rungs["model"] == model) & (rungs["gamma"] == gamma) & check.ok
    verdict = {"status": int(Status.OK), "regime": int(Regime.LOCAL)}
    return rungs | {name: np.where(own, x, rungs[name]) for name, x in verdict.items()}


def _row(model: int, gamma: float, result: LLCResult) -> Trials:
    row = {name: getattr(result, name) for name in ("nbeta", "llc", "stderr", "regime")}
    row |= {name: getattr(result.diagnostics, name) for name in _EVIDENCE}
    row |= {"model": model, "gamma": gamma, "num_steps": result.settings["num_steps"]}
    row |= {
        "status": int(gravest(result.status)),
        "gradient_evaluations": result.gradient_evaluations.sum(),
    }
    return {name: np.array([value]) for name, value in row.items()}


def _join(tables: list[Trials]) -> Trials:
    """The columns that the last one has. "is_check" tells full estimates from rungs."""
    joined = {name: np.concatenate([table[name] for table in tables]) for name in tables[-1]}
    flags = [np.full(len(table["gamma"]), "is_clear" not in table) for table in tables]
    return joined | {"is_check": np.concatenate(flags)}


def _has_size(params: Any) -> bool:
    return any(np.any(leaf.value != 0) for leaf in trainable_leaves(params).values())
