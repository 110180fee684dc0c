"""The search for one setting at which several models' estimates are local."""

import functools
import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np
from jaxtyping import PRNGKeyArray

from simplicity_jax._src.core.checks import check_choice
from simplicity_jax._src.core.control import is_traced
from simplicity_jax._src.core.progress import Bar, progress_bar
from simplicity_jax._src.core.reporting import warn
from simplicity_jax._src.llc.analyses.calibration import Calibration
from simplicity_jax._src.llc.estimate import estimate_llc, quietly, with_defaults
from simplicity_jax._src.llc.judging.advice import higher_nbetas
from simplicity_jax._src.llc.judging.regime import Regime
from simplicity_jax._src.llc.judging.result import LLCResult
from simplicity_jax._src.llc.judging.status import Status, gravest
from simplicity_jax._src.llc.localization import Relative
from simplicity_jax._src.llc.plan import make_plan
from simplicity_jax._src.llc.resuming import stored_or
from simplicity_jax._src.llc.site import Site
from simplicity_jax._src.llc.walk import DECADES, Choice, Tally, try_rung, walk
from simplicity_jax._src.objective.data import read_once
from simplicity_jax._src.objective.leaves import trainable_leaves
from simplicity_jax._src.objective.objective import LossFn

Row = dict[str, Any]  # of `Calibration.trials`
_CHOSEN_HERE = {"localization", "burn_in", "tolerance"}
_OWN = "is_clear", "local", "at_worst"  # of a rung, for the walk alone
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
    num_steps: int | None = None,
    progress: bool = True,
    **options: Any,
) -> Calibration:
    """Find a localization whose regime is `LOCAL` for every model.

    Short runs walk over the decades of gamma, as in the plain call. It takes the one at which most
    models are `LOCAL`, and checks that with one full estimate. Unless all are, it warns, and names
    an nbeta at which more are.

    Args:
      key, loss_fn, params, data, progress: as for `estimate_llc`.
      others: more checkpoints or models that the one choice must serve.
      nbeta: a number, None for n / log n, or "auto" to take the higher one where that is needed.
      relative: whether to look for a `relative` localization. Weights that are all zero get a
        plain one.
      num_steps: a fixed length for the estimates, which by default run until they are precise.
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
    options |= {"nbeta": nbeta, "num_steps": num_steps}
    with progress_bar("Calibrating", "runs", progress) as bar:
        found = find_setting((key, loss_fn, data), models, options, relative, bar, is_thorough=True)
    if not found.ok:
        warn(found.message)
    return found


def find_setting(
    problem: Any, models: list[Any], options: Any, relative: bool, bar: Bar, is_thorough: bool
) -> Calibration:
    """`problem` is the key, the loss and the data.

    Unless it `is_thorough`, it makes no run that cannot change the choice: no full estimate, and
    no rung for the ends of the range.
    """
    relative, may_raise = (
        relative and all(map(_has_size, models)),
        isinstance(options.get("nbeta"), str),
    )
    data, options = read_once(problem[2], options | {"progress": False})
    options |= {"nbeta": None} if may_raise else {}
    searches = [search := _Search((*problem[:2], data), models, options, relative, bar)]
    for higher in higher_nbetas(search.options["nbeta"]):
        if searches[-1].choice.local < 1:
            searches.append(search.at(higher))
    search = max(searches, key=lambda x: x.choice.local) if may_raise else search
    local_range = search.local_range(is_thorough)
    with quietly():
        checks = [search.check(search.gamma)] if is_thorough else []
    rows = [*(row for each in searches for row in each.rows.values()), *checks]
    return Calibration(
        gamma=search.gamma,
        local_range=None if any(x["regime"] for x in checks) else local_range,
        nbeta=search.options["nbeta"],
        status=checks[0]["status"] if checks else int(Status.OK),
        trials={
            name: np.array([row[name] for row in rows]) for name in rows[-1] if name not in _OWN
        },
        relative=relative,
        batch_size=search.options["batch_size"],
        num_steps=options.get("num_steps"),
    )


class _Search:
    """At one nbeta. A rung is run when a verdict first depends on it."""

    def __init__(
        self, problem: Any, models: list[Any], options: dict[str, Any], relative: bool, bar: Bar
    ) -> None:
        self._problem, self._models, self._relative, self._bar = problem, models, relative, bar
        self.options, self.rows = dict(options), dict[tuple[int, float], Row]()
        self._site = functools.cache(self._new_site)
        plan = self._site(0).plan
        self.options |= {"nbeta": float(plan.nbeta), "batch_size": plan.objective.data.batch_size}

    def at(self, nbeta: float) -> "_Search":
        options = self.options | {"nbeta": nbeta}
        return _Search(self._problem, self._models, options, self._relative, self._bar)

    @functools.cached_property
    def choice(self) -> Choice:
        tallies: list[Tally] = []

        def test(gamma: float, _: Any) -> Tally:
            rows, is_served = [], any(tally.local == 1 for tally in tallies)
            for row in self._rungs(gamma):
                rows.append(row)
                if is_served and not (row["is_clear"] and row["local"]):  # it cannot be better
                    break
            stiff = sum(row["at_worst"] == Regime.CURVATURE_ONLY for row in rows)
            shares = np.array([sum(row["local"] for row in rows), stiff]) / len(self._models)
            tallies.append(Tally(shares[0], shares[1], np.all([row["is_clear"] for row in rows])))
            return tallies[-1]

        return walk(test, np.False_, None)

    @property
    def gamma(self) -> float:
        return _decade(self.choice.gamma)

    def local_range(self, runs_more: bool) -> tuple[float, float] | None:
        """That is LOCAL for every model."""

        def is_local(gamma: float) -> bool:
            is_known = (len(self._models) - 1, _decade(gamma)) in self.rows
            may_run = runs_more and DECADES[0] <= round(np.log10(gamma)) <= DECADES[-1]
            return (is_known or may_run) and all(row["local"] for row in self._rungs(gamma))

        if not is_local(self.gamma):
            return None
        low = high = self.gamma
        while is_local(low / 10):
            low /= 10
        while is_local(high * 10):
            high *= 10
        return _decade(low), _decade(high)

    def check(self, gamma: float) -> Row:
        """A full estimate, on the model that is nearest to losing its function."""
        shares = [np.nan_to_num(row["loss_share"]) for row in self._rungs(gamma)]
        key, loss_fn, data = self._problem
        index = int(np.argmax(shares))
        given = {"localization": self._localization(gamma)}
        given |= {"checkpoint_dir": self._place("check", index, gamma)}
        result = estimate_llc(key, loss_fn, self._models[index], data, **self.options | given)
        return _row(index, gamma, result) | {"is_check": True}

    def _rungs(self, gamma: float) -> Iterable[Row]:
        for index in range(len(self._models)):
            if (place := (index, gamma := _decade(gamma))) not in self.rows:
                run = functools.partial(self._try, *place)
                self.rows[place] = stored_or(
                    self._place("rung", *place), self._site(index).plan, run
                )
                self._bar.count(len(self.rows))
            yield self.rows[place]

    @np.errstate(all="ignore")  # of NaN, which the status reports
    def _try(self, index: int, gamma: float) -> Row:
        site = self._site(index)
        rung = try_rung(site, site.setting(gamma, self._relative, site.sizes(self._relative)), None)
        status = Status.OK if rung.is_settled else Status.UNEXPLORED
        if rung.is_settled and rung.result.regime == Regime.LOCAL and not rung.local:
            status = Status.IMPRECISE
        verdicts = {"status": int(status), "is_clear": rung.is_clear, "is_check": False}
        verdicts |= {"local": rung.local, "at_worst": rung.at_worst}
        return {
            name: np.asarray(x) for name, x in (_row(index, gamma, rung.result) | verdicts).items()
        }

    def _new_site(self, index: int) -> Site:
        key, loss_fn, data = self._problem
        given = self.options | {"localization": self._localization(1.0), "checkpoint_dir": None}
        try:
            return Site(make_plan(key, loss_fn, self._models[index], data, with_defaults(given)))
        except Exception as error:
            if index:
                error.add_note(f"Here params is others[{index - 1}].")
            raise

    def _localization(self, gamma: float) -> Any:
        return Relative(gamma) if self._relative else gamma

    def _place(self, kind: str, index: int, gamma: float) -> str | None:
        name = f"{kind}_model{index}_gamma{gamma:g}_nbeta{self.options['nbeta']}"
        return (folder := self.options.get("checkpoint_dir")) and f"{os.fspath(folder)}/{name}"


def _row(model: int, gamma: float, result: LLCResult) -> Row:
    named = "nbeta", "llc", "stderr", "regime"
    row: Row = {name: np.asarray(getattr(result, name)) for name in named}
    row |= {name: np.asarray(getattr(result.diagnostics, name)) for name in _EVIDENCE}
    row |= {"model": model, "gamma": gamma, "num_steps": result.settings["num_steps"]}
    spent = np.sum(np.asarray(result.gradient_evaluations))
    return row | {"status": int(gravest(result.status)), "gradient_evaluations": spent}


def _decade(gamma: Any) -> float:
    return float(f"{gamma:.0e}")


def _has_size(params: Any) -> bool:
    return any(np.any(leaf.value != 0) for leaf in trainable_leaves(params).values())
