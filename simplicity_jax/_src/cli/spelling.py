"""Advice in the `llc` command's flags."""

from typing import Any

from simplicity_jax._src.llc.judging.advice import Spelling
from simplicity_jax._src.llc.judging.result import LLCResult

_FLAGS = {"num_steps": "steps", "num_chains": "chains"}
_DROPPED = {
    "sampler": "no --step-size",
    "num_steps": "no --steps",
    "batch_size": "no --batch-size",
    "localization": "no --localization or --relative",
    "compute_dtype": "no --compute-dtype",
}


def spelling(result: LLCResult | None) -> Spelling:
    """Where an option has no flag, it names the flag that does most of the same for `result`."""

    def spell(name: str, value: Any) -> str:
        if value is None:
            return _DROPPED.get(name, "")
        if name == "control_variates":
            return "--baseline mode, which corrects each batch's gradient"
        if result is not None:
            gamma = "relative" if result.relative else "localization"
            # The default sampler's step has no flag. Closer in, the loss bends less within a step.
            if name == "step_size" and result.settings["sampler"] == "Adaptive":
                name, value = gamma, 10 * float(result.localization) or 1.0
            elif name == "float64":  # further out, the loss rises clear of its rounding
                name, value = gamma, float(result.localization) / 10
        shown = f"{value:g}" if isinstance(value, float) else value
        return f"--{_FLAGS.get(name, name).replace('_', '-')} {shown}"

    return spell
