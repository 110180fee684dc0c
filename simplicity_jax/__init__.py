"""How simple is a trained network? The local learning coefficient and the effective degree."""

from simplicity_jax import baselines, dln, plot, samplers
from simplicity_jax.degree import EDResult, degree_penalty, effective_degree, sine_ramp
from simplicity_jax.llc.estimator import estimate_llc
from simplicity_jax.llc.influence import influence, susceptibility
from simplicity_jax.llc.numpyro_models import numpyro_llc
from simplicity_jax.llc.refined import attention_head, llc_by_head, llc_by_layer
from simplicity_jax.llc.result import LLCResult
from simplicity_jax.llc.sensitivity import llc_sensitivity
from simplicity_jax.llc.status import Status
from simplicity_jax.llc.volume import volume_llc
from simplicity_jax.storage import load, save, to_xarray
from simplicity_jax.tracking import Tracker, compare

__all__ = [
    "EDResult",
    "LLCResult",
    "Status",
    "Tracker",
    "attention_head",
    "baselines",
    "compare",
    "degree_penalty",
    "dln",
    "effective_degree",
    "estimate_llc",
    "influence",
    "llc_by_head",
    "llc_by_layer",
    "llc_sensitivity",
    "load",
    "numpyro_llc",
    "plot",
    "samplers",
    "save",
    "sine_ramp",
    "susceptibility",
    "to_xarray",
    "volume_llc",
]
