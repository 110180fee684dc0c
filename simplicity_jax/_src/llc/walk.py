"""The one walk over the decades of gamma, which the plain call, `calibrate` and `study` share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from simplicity_jax._src.core.control import repeat_while, update_if
from simplicity_jax._src.llc.judging import regime
from simplicity_jax._src.llc.judging.reading import is_short_of_equilibrium
from simplicity_jax._src.llc.judging.result import LLCResult
from simplicity_jax._src.llc.judging.summary import summarize
from simplicity_jax._src.llc.schedule import Schedule
from simplicity_jax._src.llc.site import Setting, Site

DECADES = range(-3, 10)  # only whole ones: a finer choice would fix the answer
CHOOSES_GAMMA = "/simplicity_jax/chooses_gamma"  # an event for `jax.monitoring`
_FIRST_DECADE = 2
_RUNG_ERROR = 0.1
# So that the choice is the same for every key, and on every device of a caller's pmap.
_LIBRARY_KEY = np.array([0x51A9, 0x11C], np.uint32)


class Rung(NamedTuple):
    """A short, rough run at one gamma."""

    result: LLCResult
    is_settled: Any
    is_far: Any
    is_clear: Any  # well clear of FAR, and at equilibrium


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
    evidence = found.loss_share, reach, facts.scale_free
    return Rung(
        result, is_settled, regime.is_far(*evidence), is_settled & regime.is_clear(*evidence)
    )


def walk(
    test: Callable[[Any, Any], tuple[Any, Any]], tries_plain: Any, like: Any
) -> tuple[Any, ...]:
    """The weakest decade that `test(gamma, relative)` passes, whether it is relative, and the cost.

    `test` gives a verdict and its cost. If it `tries_plain`, a plain gamma of 1 comes first.
    """

    def step(carry: Any) -> Any:
        decade, relative, heading, _, spent = carry
        xp = decade.__array_namespace__()
        passes, cost = test(10.0**decade, relative)
        onward = xp.where(passes, -1, 1)
        has_turned, is_at_end = (
            heading == -onward,
            decade == xp.where(passes, DECADES[0], DECADES[-1]),
        )
        decade = xp.where(is_at_end | (has_turned & passes), decade, decade + onward)
        return (
            xp.where(relative, decade, xp.where(passes, 0, _FIRST_DECADE)),
            relative | ~passes,
            onward * relative,
            xp.where(relative, has_turned | is_at_end, passes),
            spent + cost,
        )

    start = np.int32(_FIRST_DECADE) * ~tries_plain, ~tries_plain, 0, np.False_, 0
    decade, relative, _, _, spent = repeat_while(lambda x: ~x[3], step, start, like)
    return 10.0**decade, relative, spent


@np.errstate(all="ignore")  # of NaN, which the status reports
def choose(site: Site, on_block: Callable[..., Any] | None = None) -> Setting:
    """The caller's localization, or else the plain call's."""
    plan, extent, xp = site.plan, site.survey.extent, site.xp
    if plan.localization is not None:
        return site.setting(plan.localization, plan.relative, site.sizes(plan.relative))
    jax.monitoring.record_event(CHOOSES_GAMMA)
    # The most that the chains could rise and travel. A scale-free minimum cannot be left.
    bounds = regime.shares(
        extent.dimension / 2, extent.dimension**0.5, plan.nbeta * site.fall, extent.norm
    )
    may_leave = regime.is_far(*bounds, np.False_) & ~site.scale_free
    sizes = site.sizes(may_leave)

    def test(gamma: Any, relative: Any) -> tuple[Any, Any]:
        rung = try_rung(site, site.setting(gamma, relative, sizes), on_block)
        return xp.where(
            relative, rung.is_clear, ~rung.is_far
        ), rung.result.gradient_evaluations.sum()

    kept = xp.ones((), site.dtype), np.False_, 0
    gamma, relative, spent = update_if(
        may_leave, lambda _: walk(test, np.True_, plan.objective), kept
    )
    return site.setting(gamma, relative, sizes)._replace(spent=spent)
