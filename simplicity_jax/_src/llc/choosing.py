"""The parts of a run that other analyses need alone: its choice of gamma, and the arrays' sizes."""

from collections.abc import Mapping
from typing import Any

import jax

from simplicity_jax._src.llc.estimate import with_defaults
from simplicity_jax._src.llc.localization import Localization, Relative
from simplicity_jax._src.llc.plan import Plan, make_plan
from simplicity_jax._src.llc.preparation.ladder import CHOOSE
from simplicity_jax._src.llc.preparing import prepared
from simplicity_jax._src.llc.run.program import play_compiled
from simplicity_jax._src.llc.stages import Tape, repeat
from simplicity_jax._src.llc.target import Target
from simplicity_jax._src.objective.objective import LossFn, Objective


def shared_localization(
    key: Any, loss_fn: LossFn, params: Any, data: Any, options: Mapping[str, Any]
) -> Localization:
    """The one in `options`; or else what the plain call on the whole model would choose."""
    if (options := with_defaults(options))["localization"] is not None:
        return options["localization"]  # type: ignore[no-any-return]
    plan = make_plan(key, loss_fn, params, data, options)
    target = _play(plan, [*plan.survey(), *plan.choice(), repeat(CHOOSE)])
    if plan.traced:
        return Relative(target.localization, target.relative)
    gamma = float(f"{target.localization:.1g}")
    return Relative(gamma) if target.relative else gamma


def in_own_units(loss_fn: LossFn, params: Any, data: Any, **options: Any) -> Objective:
    """The objective in the units that `estimate_llc` gives a relative localization."""
    given = with_defaults(
        options | {"localization": Relative(1.0), "nbeta": 1.0, "baseline": "start"}
    )
    plan = make_plan(jax.random.key(0), loss_fn, params, data, given)
    return _play(plan, plan.survey() + plan.choice()).objective


def _play(plan: Plan, tape: Tape) -> Target:
    if plan.traced:
        return play_compiled(plan.layout, tape, plan.start(), {})[0]["target"]  # type: ignore[no-any-return]
    return prepared(plan, tape, plan.start()).state["target"]  # type: ignore[no-any-return]
