"""From a plan to its result: by the host, or inside the caller's program."""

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
from simplicity_jax._src.llc.resuming import Checkpointer
from simplicity_jax._src.llc.rounds import Chains
from simplicity_jax._src.llc.run.host import Host
from simplicity_jax._src.llc.run.program import play_compiled
from simplicity_jax._src.llc.sink import Sink
from simplicity_jax._src.llc.stages import State, Tape
from simplicity_jax._src.llc.target import Target
from simplicity_jax._src.objective.objective import NO_GRADIENT

_MAY_PASS = (Status.NOT_SETTLED, Status.OVERHEATED, Status.UNEXPLORED, Status.IMPRECISE)


def run_in_program(plan: Plan) -> LLCResult:
    size, stop = plan.layout.round_size, plan.schedule.num_steps
    sizes = {
        log: (plan.num_chains + -plan.num_chains % size, slots)
        for log, slots in plan.schedule.slots.items()
    }
    state, record, spent = play_compiled(
        plan.layout, plan.preparation() + plan.chains(), plan.start(), sizes
    )
    record = jax.tree.map(lambda x: x[: plan.num_chains], record)
    return _result(plan, state["target"], _facts(plan, state), record, stop, spent)


def run_from_host(
    plan: Plan, checkpointer: Checkpointer | None, sink: Sink | None, progress: bool
) -> LLCResult:
    schedule = plan.schedule
    with progress_bar(plan.num_chains * schedule.num_steps, progress) as bar:
        if checkpointer:
            chains = checkpointer.resume(plan, sink, prepared)
        else:
            if sink:
                sink.open(schedule, plan.num_chains, None, ())
            chains = Chains(plan, prepared(plan, plan.preparation(), plan.start()), sink)
        facts = jax.device_get(_facts(plan, chains.host.state))

        def is_precise(record: Record, stop: int) -> bool:
            found = summarize(record, facts, schedule.window(stop), schedule.tolerance)
            evidence, allowed = found["diagnostics"], schedule.tolerance * abs(found["llc"])
            drifting = abs(evidence.drift) > max(2 * evidence.drift_stderr, allowed)
            return not (
                np.isin(found["status"], _MAY_PASS).any() or drifting or found["stderr"] > allowed
            )

        def is_enough(record: Record, stop: int) -> bool:
            """Two stops in a row must agree. One alone would be picked for an error low by chance."""
            index = schedule.stops.index(stop)
            return index > 0 and all(
                is_precise(record, step) for step in schedule.stops[index - 1 : index + 1]
            )

        stop = (
            checkpointer.run(chains, bar, is_enough)
            if checkpointer
            else chains.run(lambda _: None, bar, is_enough)
        )
    result = _result(
        plan, chains.host.state["target"], facts, chains.record, stop, chains.host.spent
    )
    is_relative: Any = {"relative": True} if result.relative else {}
    return jax.device_put(jax.device_get(result)).replace(
        settings=result.settings.copy(is_relative)
    )


def prepared(plan: Plan, tape: Tape, state: State) -> Host:
    """Raises if no chain could give a number. Only what chains need is kept."""
    host = Host(plan.layout, plan.feed, state)
    host.play(tape)
    host.state = {name: host.state[name] for name in state}
    survey, objective = jax.device_get(host.state["survey"]), plan.objective
    objective.check_finite(survey.finite_loss, survey.finite_gradient)
    if names := np.array(objective.model.array_names)[survey.forceless].tolist():
        raise ValueError(f"{NO_GRADIENT} They are {names}.")
    if not (survey.moved.any() or objective.frozen or objective.model.masks):
        raise ValueError(
            "relative localization needs weights that have a size, and all of params "
            "are zero. Pass localization as a plain number."
        )
    return host


def _facts(plan: Plan, state: State) -> Facts:
    target, survey, passes = state["target"], state["survey"], plan.passes
    examples = np.inf if passes.exact else passes.num_batches * plan.objective.data.batch_size
    # A tilt that the control variates share with the mode leaves the estimate alone.
    tilts = (plan.baseline == "mode") ^ target.corrected.is_on
    given = target.nbeta, *plan.layout.call(_extent, target, mixes_chains=True)
    if not plan.traced:
        survey, given = jax.device_get((survey, given))
    return Facts(survey, *given, survey.gates["pass"] * tilts * given[0] / examples)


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
        "exact_pass": plan.passes.exact,
        "dimension": facts.dimension,
        "devices": layout.placement.mesh.size if layout.placement.mesh else 1,
        "chains_at_once": layout.width,
        "stepwise": layout.stepwise and not plan.traced,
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
