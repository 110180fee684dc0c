"""From a plan to its result: by the host, or inside the caller's program."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.core import FrozenDict

from simplicity_jax._src.core.progress import progress_bar
from simplicity_jax._src.llc import arguments
from simplicity_jax._src.llc.judging.result import ArrayFlags, LLCResult
from simplicity_jax._src.llc.judging.status import Status
from simplicity_jax._src.llc.judging.summary import Facts, Record, summarize
from simplicity_jax._src.llc.plan import Plan
from simplicity_jax._src.llc.preparing import ready_for_chains
from simplicity_jax._src.llc.resuming import Checkpointer
from simplicity_jax._src.llc.rounds import Chains
from simplicity_jax._src.llc.run.program import play_compiled
from simplicity_jax._src.llc.schedule import Schedule
from simplicity_jax._src.llc.sink import Sink
from simplicity_jax._src.llc.stages import State
from simplicity_jax._src.llc.target import Target

# Faults that more steps may cure.
_MAY_PASS = (Status.NOT_SETTLED, Status.OVERHEATED, Status.UNEXPLORED, Status.IMPRECISE)
_SHORT_RUN_ERROR = 0.015  # so that two standard errors are within 3%


def run_in_program(plan: Plan) -> LLCResult:
    rows = plan.num_chains + -plan.num_chains % plan.layout.round_size
    sizes = {log: (rows, slots) for log, slots in plan.schedule.slots.items()}
    tape = plan.preparation() + plan.chains()
    state, record, spent = play_compiled(plan.layout, tape, plan.start(), sizes)
    record = jax.tree.map(lambda x: x[: plan.num_chains], record)
    stop = plan.schedule.num_steps
    return _result(plan, state["target"], _facts(plan, state), record, stop, spent)


def run_from_host(
    plan: Plan, checkpointer: Checkpointer | None, sink: Sink | None, progress: bool
) -> LLCResult:
    with progress_bar(plan.num_chains * plan.schedule.num_steps, progress) as bar:
        chains = checkpointer.resume(plan, sink) if checkpointer else _new_chains(plan, sink)
        host = chains.host
        facts = jax.device_get(_facts(plan, host.state))
        is_enough = functools.partial(_is_enough, plan.schedule, facts)
        if checkpointer:
            stop = checkpointer.run(chains, bar, is_enough)
        else:
            stop = chains.run(lambda _: None, bar, is_enough)
    result = _result(plan, host.state["target"], facts, chains.record, stop, host.spent)
    if result.relative:  # as the library may have chosen
        result = result.replace(settings=result.settings.copy({"relative": True}))
    return jax.device_put(jax.device_get(result))  # type: ignore[no-any-return]


def _new_chains(plan: Plan, sink: Sink | None) -> Chains:
    if sink:
        sink.open(plan.schedule, plan.num_chains, None, ())
    return Chains(plan, ready_for_chains(plan), sink)


def _is_enough(schedule: Schedule, facts: Facts, record: Record, stop: int) -> bool:
    def judged(step: int) -> dict[str, Any]:
        return summarize(record, facts, schedule.window(step), schedule.tolerance)

    if schedule.short_run:
        return bool((found := judged(stop))["ok"]) and _is_precise(found, _SHORT_RUN_ERROR)
    # Two stops in a row must agree. One alone would be picked for an error low by chance.
    index = schedule.stops.index(stop)
    last_two = schedule.stops[index - 1 : index + 1]
    return index > 0 and all(_is_precise(judged(step), schedule.tolerance) for step in last_two)


def _is_precise(found: dict[str, Any], tolerance: Any) -> bool:
    evidence, allowed = found["diagnostics"], tolerance * abs(found["llc"])
    drifting = abs(evidence.drift) > max(2 * evidence.drift_stderr, allowed)
    filling = 1 - evidence.explored > 2 * max(evidence.explored_stderr, tolerance)
    is_due = drifting or filling or found["stderr"] > allowed
    return not (is_due or np.isin(found["status"], _MAY_PASS).any())


def _facts(plan: Plan, state: State) -> Facts:
    target, survey, passes = state["target"], state["survey"], plan.passes
    examples = np.inf if passes.exact else passes.num_batches * plan.objective.data.batch_size
    # A tilt that the control variates share with the mode leaves the estimate alone.
    tilts = (plan.baseline == "mode") ^ target.corrected.is_on
    nbeta, (dimension, norm) = (
        target.nbeta,
        plan.layout.call(_extent, target, mixes_chains=True, seldom=True),
    )
    if not plan.traced:
        survey, nbeta, dimension, norm = jax.device_get((survey, nbeta, dimension, norm))
    bias = survey.gates["pass"] * tilts * nbeta / examples
    return Facts(survey, nbeta, dimension, norm, bias, target.corrected.is_on)


def _extent(layout: Any, target: Target) -> Any:
    return target.dimension, target.norm


def _result(
    plan: Plan, target: Target, facts: Facts, record: Record, stop: int, spent: Any
) -> LLCResult:
    xp: Any = jnp if plan.traced else np
    window, layout, survey = plan.schedule.window(stop), plan.layout, facts.survey
    fields = summarize(record, facts, window, plan.schedule.tolerance)
    own = fields["tuned"].pop("gradient_evaluations")
    if not plan.objective.data.whole:
        fields["tuned"]["control_variates"] = xp.full(plan.num_chains, target.corrected.is_on)
    chosen = {
        "batch_size": plan.objective.data.batch_size,
        "control_variates": target.corrected.is_on,
        "tensor_cores": target.coarse.is_on,
        "exact_pass": plan.passes.exact,
        "dimension": facts.dimension,
        "devices": layout.placement.mesh.size if layout.placement.mesh else 1,
        "chains_at_once": layout.width,
        "stepwise": not plan.traced and layout.goes_stepwise(target.corrected.is_on),
    }
    names = plan.objective.model.array_names
    return LLCResult(
        **fields,
        gradient_evaluations=(own + xp.ceil(spent / plan.num_chains)).astype(int),
        nbeta=target.nbeta,
        localization=target.localization,
        relative=target.relative,
        sampler=jax.tree.map(xp.asarray, arguments.numbers(plan.team.sampler)),
        plan=jax.tree.map(xp.asarray, chosen),
        census=ArrayFlags(survey.moved, survey.finite_gradient, survey.forceless, names),
        settings=FrozenDict(plan.settings | {"num_steps": stop, "burn_in": window.start}),
    )
