"""A result's message: what is wrong, and the one change that should mend it."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from simplicity_jax._src.llc.judging.reading import MAX_STDERR, is_short_of_equilibrium, scale_of
from simplicity_jax._src.llc.judging.regime import Regime
from simplicity_jax._src.llc.judging.status import Status, gravest

# An option and its new value, as the reader would write them. None is its default.
Spelling = Callable[[str, Any], str]
_MOST_STEPS = 16  # times as many; past that, another change is the better advice
_FEW_STEPS = 2**15  # or up to so many, however short the run was


def as_argument(name: str, value: Any) -> str:
    if name == "relative":
        return f"localization=sj.relative({value:g})"
    if name == "step_size":
        return f"a sampler whose step_size is {value:g}"
    if name == "float64":
        return "params and data in float64, with jax_enable_x64 set"
    return f"{name}={value:g}" if isinstance(value, float) else f"{name}={value!r}"


def explain(result: Any, spell: Spelling = as_argument) -> str:
    """Of a batch of results, for the first that has the gravest status or is not LOCAL."""
    codes = np.asarray(result.status)
    status, regimes = gravest(codes), np.asarray(0 if result.regime is None else result.regime)
    is_shown = (codes == status).any(-1) if status else regimes != Regime.LOCAL
    if not is_shown.any():
        return Status.OK.message
    point = np.unravel_index(is_shown.argmax(), is_shown.shape)
    one = jax.tree.map(lambda x: np.asarray(x)[point], result.replace(observables={}))
    if one.moved == ():
        return "Nothing moved: these arrays are zero and do not matter, so they have no size."
    if status:
        name = f"{status.name} ({np.sum(codes == status)} of {codes.size} chains)"
        finding = f"{name}: {status.message}{_arrays(one, status)}"
    else:
        finding = f"{Regime(one.regime).name}: {Regime(one.regime).message}"
    change = remedy(one)
    return finding if change is None else f"{finding} Pass {spell(*change)}."


def remedy(result: Any) -> tuple[str, Any] | None:
    """For one result: an option, and its new value."""
    status, settings = gravest(result.status), result.settings
    is_default, step = settings["sampler"] == "Adaptive", result.sampler.get("step_size")
    if status in (Status.NON_FINITE_LOSS, Status.NON_FINITE_GRADIENT, Status.NO_GRADIENT):
        return None
    if status in (Status.DIVERGED, Status.STEP_TOO_LARGE, Status.OVERHEATED):
        is_known = step is not None and (is_default or status == Status.STEP_TOO_LARGE)
        return ("step_size", _rounded(step / 10)) if is_known else ("sampler", None)
    if status == Status.DIVERGENT_TRANSITIONS:
        return "sampler", None
    if status == Status.NOISY_GRADIENTS:
        if is_default or result.plan.get("control_variates"):
            return "batch_size", min(4 * settings["batch_size"], settings["n"])
        return "control_variates", True
    if status == Status.NOT_A_MINIMUM and settings["baseline"] == "start":
        return "baseline", "mode"
    if result.regime == Regime.FAR:  # the distance falls as the root of gamma
        return _localization(result, np.fmax(10, 4 * result.diagnostics.relative_distance**2))
    if status == Status.NOT_A_MINIMUM:
        return _localization(result, 10)
    if status == Status.ROUNDING:
        if settings["compute_dtype"]:
            return "compute_dtype", None
        if settings["matmul_precision"] != "highest":
            return "matmul_precision", "highest"
        # Far out, the posterior of a deep network does not fit in float32.
        return (
            _localization(result, 10)
            if result.diagnostics.relative_distance > 1
            else ("float64", True)
        )
    if status == Status.OK:
        # The estimate rises as gamma falls, and the loss holds no direction until it nears 1/2.
        factor = min(0.1, 2 * result.llc) if result.llc > 0 else 0.1
        return _localization(result, factor) if result.regime else None
    most = max(_MOST_STEPS, _FEW_STEPS / result.kept_steps.stop)
    if (factor := _more_steps(result)) <= most or status == Status.IMPRECISE:
        return "num_steps", result.kept_steps.stop * 2 ** math.ceil(math.log2(min(factor, 2**10)))
    return _localization(result, factor) if is_default else ("sampler", None)


def _more_steps(result: Any) -> float:
    """How many times as long a run would do; or as many times the gamma, for equilibrium."""
    found, llc = result.diagnostics, result.llc
    with np.errstate(all="ignore"):
        tolerated = result.settings.get("tolerance", np.inf) * abs(llc)
        allowed = np.fmin(MAX_STDERR * scale_of(llc), tolerated)
        factors = [2, 2 * (result.stderr / allowed) ** 2, 400 / result.kept_steps.stop]
        factors.append(4 * (gravest(result.status) == Status.NOT_SETTLED))
        if is_short_of_equilibrium(found.explored, found.explored_stderr):
            # The soft directions fill as 1 - exp(-t), and the start of the kept half needs t = 3.
            # Half of the run is burn-in, and the start of that is spent on tuning.
            filled = (
                result.localization
                * np.mean(found.distance**2)
                / result.plan.get("dimension", np.nan)
            )
            factors.append(max(8 / np.log1p(filled / (1 - found.explored)), 4))
    return float(np.nanmax(factors))


def _localization(result: Any, factor: float) -> tuple[str, float]:
    gamma = _rounded(result.localization * min(factor, 1e6)) or 1.0
    return "relative" if result.relative else "localization", gamma


def _rounded(value: float) -> float:
    return float(f"{value:.1g}")


def _arrays(result: Any, status: Status) -> str:
    if result.census and status in (Status.NON_FINITE_GRADIENT, Status.NO_GRADIENT):
        flags = ~result.census.finite_gradient | result.census.forceless
        return f" Arrays: {list(result.census.where(flags))}."
    return ""
