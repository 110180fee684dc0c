"""A direct call's work before its chains, and the errors that it can raise."""

import jax
import numpy as np

from simplicity_jax._src.llc.plan import Plan
from simplicity_jax._src.llc.run.host import Host
from simplicity_jax._src.llc.stages import State, Tape, needed_by
from simplicity_jax._src.objective.objective import NO_GRADIENT


def ready_for_chains(plan: Plan) -> Host:
    return prepared(plan, plan.preparation(), plan.start())


def prepared(plan: Plan, tape: Tape, state: State) -> Host:
    """Raises if no chain could give a number. Each part that the tape adds is freed once spent."""
    host = Host(plan.layout, plan.feed, state)
    for done, section in enumerate(tape, 1):
        host.play([section])
        kept = state.keys() | needed_by(tape[done:])
        host.state = {name: part for name, part in host.state.items() if name in kept}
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
