"""A result's message: what is wrong, and the change that should mend it."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from simplicity_jax._src.llc.judging.reading import MAX_STDERR, is_short_of_equilibrium, scale_of
from simplicity_jax._src.llc.judging.regime import MAX_PRIOR_RATIO, Regime
from simplicity_jax._src.llc.judging.status import Status, gravest

# An option and its new value, as the reader would write them. None is its default.
Spelling = Callable[[str, Any], str]
Changes = dict[str, Any]
_MOST_STEPS = 16  # times as many; past that, another change is the better advice
_FEW_STEPS = 2**15  # or up to so many, however short the run was
_FEWEST = 400  # steps that can be ok
_AUTOMATIC: Changes = {"sampler": None, "num_steps": None, "burn_in": None}
_FATAL = Status.NON_FINITE_LOSS, Status.NON_FINITE_GRADIENT, Status.NO_GRADIENT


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
    if changes := remedy(one):
        spelled = dict.fromkeys(filter(None, itertools.starmap(spell, changes.items())))
        return f"{finding} Pass {', '.join(spelled)}."
    return finding if status in _FATAL else f"{finding} {dead_end(one.nbeta, one.local_nbeta)}"


def higher_nbetas(nbeta: float) -> list[float]:
    """Those to try where no gamma is LOCAL, rounded for the reader.

    The regime goes mostly by nbeta / gamma, and the second puts that between the decades.
    """
    return [float(f"{factor * nbeta:.2g}") for factor in (10, 300)]


def dead_end(nbeta: float, local_nbeta: float, subject: str = "this") -> str:
    if local_nbeta:
        tried = "{:g} or {:g}".format(*higher_nbetas(nbeta))
        return f"Nothing will make {subject} LOCAL: no decade of gamma, here or at nbeta {tried}."
    return "To find a LOCAL setting, if there is one, calibrate on this model and part alone."


def remedy(result: Any) -> Changes:
    """For one result. It never guesses a LOCAL gamma, since guesses go round in circles."""
    status, settings, found = gravest(result.status), result.settings, result.diagnostics
    if status in _FATAL:
        return {}
    is_default = settings["sampler"] == "Adaptive"
    is_misplaced, changes = bool(result.regime) and not np.isnan(result.llc), Changes()
    is_short = bool(is_short_of_equilibrium(found.explored, found.explored_stderr))
    if is_short := is_short and status != Status.DIVERGED:
        # Chains that are still spreading may be on their way to CURVATURE_ONLY, or to anywhere.
        is_misplaced |= found.prior_ratio > MAX_PRIOR_RATIO * found.explored > 0
        is_misplaced |= not is_default and _more_steps(result) > _MOST_STEPS
    is_below = status == Status.NOT_A_MINIMUM
    if not is_default and (is_misplaced or (is_below and is_short)):
        changes = _AUTOMATIC | {"batch_size": None}  # its step suits only this gamma
    if settings["baseline"] == "start" and (is_below or is_misplaced):
        changes["baseline"] = "mode"
    if is_misplaced and status != Status.ROUNDING:
        if np.isnan(result.local_nbeta):
            return {"localization": None} | changes
        if 0 < result.local_nbeta < np.inf:
            return {"nbeta": float(result.local_nbeta)} | changes
        if result.regime and (status == Status.OK or result.local_nbeta):
            return {}
    return changes or _mend(result, status, is_default)


def _mend(result: Any, status: Status, is_default: bool) -> Changes:
    settings, step = result.settings, result.sampler.get("step_size")
    if status in (Status.DIVERGED, Status.STEP_TOO_LARGE, Status.OVERHEATED):
        is_known = step is not None and (is_default or status == Status.STEP_TOO_LARGE)
        return {"step_size": _rounded(step / 10)} if is_known else _AUTOMATIC
    if status == Status.DIVERGENT_TRANSITIONS:
        return _AUTOMATIC
    if status == Status.NOISY_GRADIENTS:
        if result.plan.get("control_variates"):
            return {"batch_size": min(4 * settings["batch_size"], settings["n"])}
        return {"control_variates": True}
    if status == Status.NOT_A_MINIMUM:
        return _localization(result, 10)
    if status == Status.ROUNDING:
        if settings["compute_dtype"]:
            return {"compute_dtype": None}
        if settings["matmul_precision"] != "highest":
            return {"matmul_precision": "highest"}
        # Far out, the posterior of a deep network does not fit in float32.
        is_far_out = result.diagnostics.relative_distance > 1
        return _localization(result, 10) if is_far_out else {"float64": True}
    factor, steps = _more_steps(result), result.kept_steps.stop
    if factor > max(_MOST_STEPS, _FEW_STEPS / steps) and status != Status.IMPRECISE:
        if not is_default:
            return _AUTOMATIC
        ratio = result.diagnostics.prior_ratio  # at most this grows as a single curvature's does
        if factor * ratio < MAX_PRIOR_RATIO * (1 - ratio + factor * ratio):
            return _localization(result, factor) | ({"num_steps": None} if steps < _FEWEST else {})
    return {"num_steps": steps * 2 ** math.ceil(math.log2(min(factor, 2**10)))}


def _more_steps(result: Any) -> float:
    """How many times as long a run would do; or as many times the gamma, for equilibrium."""
    found, llc = result.diagnostics, result.llc
    with np.errstate(all="ignore"):
        tolerated = result.settings.get("tolerance", np.inf) * abs(llc)
        allowed = np.fmin(MAX_STDERR * scale_of(llc), tolerated)
        factors = [2, 2 * (result.stderr / allowed) ** 2, _FEWEST / result.kept_steps.stop]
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


def _localization(result: Any, factor: float) -> Changes:
    gamma = _rounded(result.localization * min(factor, 1e6)) or 1.0
    return {"relative" if result.relative else "localization": gamma}


def _rounded(value: float) -> float:
    return float(f"{value:.1g}")


def _arrays(result: Any, status: Status) -> str:
    if result.census and status in (Status.NON_FINITE_GRADIENT, Status.NO_GRADIENT):
        flags = ~result.census.finite_gradient | result.census.forceless
        return f" Arrays: {list(result.census.where(flags))}."
    return ""
