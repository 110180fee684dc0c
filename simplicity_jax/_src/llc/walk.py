"""The one walk over the decades of gamma, which the plain call, `calibrate` and `study` share."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from simplicity_jax._src.core.control import repeat_while, update_if
from simplicity_jax._src.llc.judging import regime
from simplicity_jax._src.llc.judging.advice import higher_nbetas
from simplicity_jax._src.llc.judging.reading import is_short_of_equilibrium
from simplicity_jax._src.llc.judging.regime import Regime
from simplicity_jax._src.llc.judging.result import LLCResult
from simplicity_jax._src.llc.judging.summary import summarize
from simplicity_jax._src.llc.schedule import Schedule
from simplicity_jax._src.llc.site import Setting, Site
from simplicity_jax._src.llc.survey import Sizes

DECADES = range(-3, 10)  # only whole ones: a finer choice would fix the answer
CHOOSES_GAMMA = "/simplicity_jax/chooses_gamma"  # an event for `jax.monitoring`
_FIRST_DECADE = 2
_RUNG_ERROR = 0.1
_CLOSE = 0.99  # what a rung counts that a full run may overturn
_TIE = 1e-5  # decides between gammas that suit as many models
# So that the choice is the same for every key, and on every device of a caller's pmap.
_LIBRARY_KEY = np.array([0x51A9, 0x11C], np.uint32)


class Rung(NamedTuple):
    """A short, rough run at one gamma."""

    result: LLCResult
    is_settled: Any
    is_clear: Any  # well clear of FAR, and at equilibrium
    local: Any  # 1 if it is LOCAL and at equilibrium, `_CLOSE` if only just, and else 0
    at_worst: Any  # the regime that a full run may find


class Tally(NamedTuple):
    """What the rungs of some models say of one gamma."""

    local: Any  # the share of them that are LOCAL, and at equilibrium
    stiff: Any  # the share that are CURVATURE_ONLY
    is_clear: Any  # for all of them
    cost: Any = 0


class Choice(NamedTuple):
    gamma: Any
    relative: Any
    local: Any
    cost: Any


class _Walker(NamedTuple):
    decade: Any
    heading: Any  # -1 on the way down, and then 1; 0 at the start
    goes_up: Any  # whether there is anything to find above the start
    best: Choice
    score: Any
    is_done: Any


def try_rung(site: Site, setting: Setting, on_block: Callable[..., Any] | None) -> Rung:
    steps = int(np.clip(site.plan.schedule.num_steps // 5, 160, 1600))
    plan = site.plan.quick(Schedule(steps, steps // 2, None, _RUNG_ERROR, True), _LIBRARY_KEY)
    run = site.run(plan, setting)
    progress = run.play(site.start(run), on_block)
    facts = site.facts(run, setting, progress, roughly=True)
    if not plan.traced:
        site.check(facts)
    found = (result := summarize(plan, progress, facts)).diagnostics
    # As far as anyone knows, the directions that are not filled yet are flat.
    unfilled = site.xp.clip(1 - found.explored - 2 * found.explored_stderr, 0, 1) * facts.dimension
    reach = site.xp.sqrt(found.relative_distance**2 + unfilled / setting.gamma / facts.norm**2)
    is_settled = ~is_short_of_equilibrium(found.explored, found.explored_stderr)
    is_clear = is_settled & regime.is_clear(found.loss_share, reach, facts.scale_free)
    # Chains that are short of their spread, if only by chance, read as much too low.
    ratio = regime.highest_ratio(result.llc, result.stderr, facts.prior_rise)
    found = found.replace(prior_ratio=ratio / site.xp.clip(found.explored, 0.5, 1))
    result = result.replace(regime=regime.classify(result.llc, found, facts.scale_free))
    close = found.replace(
        loss_share=(1 + _RUNG_ERROR) * found.loss_share,
        relative_distance=(1 + _RUNG_ERROR) * reach,
        prior_ratio=(1 + _RUNG_ERROR) * found.prior_ratio,
    )
    at_worst = regime.classify(result.llc, close, facts.scale_free)
    is_seen = is_settled & (result.llc > 2 * result.stderr)
    local = (is_seen & (result.regime == Regime.LOCAL)) * site.xp.where(at_worst, _CLOSE, 1)
    return Rung(result, is_settled, is_clear, local, at_worst)


def walk(test: Callable[[Any, Any], Tally], tries_plain: Any, like: Any) -> Choice:
    """The decade at which most models are LOCAL, by `test(gamma, relative)`.

    Among equals it is the weakest that is well clear of FAR, or else the strongest. If it
    `tries_plain`, a plain gamma of 1 comes first, and is kept if its tally is clear.
    """

    def step(old: _Walker) -> _Walker:
        xp, decade, relative = old.decade.__array_namespace__(), old.decade, old.best.relative
        local, stiff, is_clear, cost = test(10.0**decade, relative)
        score = local + _TIE * (20 * is_clear + xp.where(is_clear, -decade, decade - 20))
        is_best = score > old.score
        best = Choice(
            xp.where(is_best, 10.0**decade, old.best.gamma),
            relative | ~is_clear,
            xp.where(is_best, local, old.best.local),
            old.best.cost + cost,
        )
        # A weaker gamma mends only the stiff models, and a stronger one only the others.
        down = (old.heading <= 0) & (is_clear | (stiff > 0)) & (decade > DECADES[0])
        goes_up = ~is_clear & (1 - stiff >= best.local) & (decade < DECADES[-1])
        goes_up = xp.where(old.heading < 0, old.goes_up, goes_up)
        onward = xp.where(down, decade - 1, xp.maximum(decade, _FIRST_DECADE) + 1)
        return _Walker(
            xp.where(relative, onward, _FIRST_DECADE),
            xp.where(down, -1, 1) * relative,
            goes_up,
            best,
            xp.where(relative & is_best, score, old.score),
            xp.where(relative, ~(down | goes_up), is_clear),
        )

    first, no = np.int32(_FIRST_DECADE) * ~tries_plain, np.False_
    start = _Walker(first, 0, no, Choice(1.0, ~tries_plain, 0.0, 0), -np.inf, no)
    return repeat_while(lambda x: ~x.is_done, step, start, like).best  # type: ignore[no-any-return]


def choose(site: Site, on_block: Callable[..., Any] | None = None) -> Setting:
    """The caller's localization, or else the plain call's."""
    plan = site.plan
    if plan.localization is not None:
        return site.setting(plan.localization, plan.relative, site.sizes(plan.relative))
    jax.monitoring.record_event(CHOOSES_GAMMA)
    choice, sizes = _search(site, on_block)
    return site.setting(choice.gamma, choice.relative, sizes)._replace(spent=choice.cost)


def local_nbeta(site: Site, on_block: Callable[..., Any] | None) -> float:
    """A higher nbeta at which the plain call is LOCAL; infinity if there is none."""
    for nbeta in higher_nbetas(site.plan.nbeta):
        colder = Site(dataclasses.replace(site.plan, nbeta=nbeta))
        if _search(colder, on_block, always=True)[0].local:
            return nbeta
    return np.inf


def _may_leave(site: Site) -> Any:
    """At a gamma of 1, by the most that the chains could rise and travel."""
    extent, fall = site.survey.extent, site.plan.nbeta * site.fall
    bounds = regime.shares(extent.dimension / 2, extent.dimension**0.5, fall, extent.norm)
    return regime.is_far(*bounds, np.False_) & ~site.scale_free


@np.errstate(all="ignore")  # of NaN, which the status reports
def _search(
    site: Site, on_block: Callable[..., Any] | None, always: bool = False
) -> tuple[Choice, Sizes]:
    """Where a gamma of 1 cannot be FAR it is kept untried, unless the search must `always` run."""
    xp, may_leave = site.xp, _may_leave(site)
    sizes = site.sizes(may_leave)

    def test(gamma: Any, relative: Any) -> Tally:
        rung = try_rung(site, site.setting(gamma, relative, sizes), on_block)
        verdict = rung.at_worst
        return Tally(
            rung.local,
            1.0 * (verdict == Regime.CURVATURE_ONLY),
            xp.where(relative, rung.is_clear, ~(may_leave & (verdict == Regime.FAR))),
            rung.result.gradient_evaluations.sum(),
        )

    kept = Choice(xp.ones((), site.dtype), np.False_, 0.0, 0)
    walks = always or may_leave
    return update_if(walks, lambda _: walk(test, np.True_, site.plan.objective), kept), sizes
