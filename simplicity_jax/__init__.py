"""How simple is a trained network? The local learning coefficient and the effective degree."""

from simplicity_jax import baselines, dln, lm, plot, samplers
from simplicity_jax._src.core.files import VERSION as __version__
from simplicity_jax._src.degree.measure import effective_degree
from simplicity_jax._src.degree.penalty import degree_penalty, sine_ramp
from simplicity_jax._src.degree.result import EDResult
from simplicity_jax._src.io.results import load, save
from simplicity_jax._src.llc.analyses.calibrate import calibrate
from simplicity_jax._src.llc.analyses.fluctuation import singular_fluctuation
from simplicity_jax._src.llc.analyses.influence import influence, susceptibility
from simplicity_jax._src.llc.analyses.numpyro_models import numpyro_llc
from simplicity_jax._src.llc.analyses.refined import attention_head, llc_by_head, llc_by_layer
from simplicity_jax._src.llc.analyses.sensitivity import llc_sensitivity
from simplicity_jax._src.llc.analyses.volume import volume_llc
from simplicity_jax._src.llc.estimate import estimate_llc
from simplicity_jax._src.llc.judging.regime import Regime
from simplicity_jax._src.llc.judging.result import LLCResult
from simplicity_jax._src.llc.judging.status import Status
from simplicity_jax._src.llc.localization import relative
from simplicity_jax._src.objective.weighted import weighted
from simplicity_jax._src.study.call import study
from simplicity_jax._src.toolkit.comparison import compare
from simplicity_jax._src.toolkit.export import to_xarray
from simplicity_jax._src.toolkit.pytorch import from_torch
from simplicity_jax._src.toolkit.quadratic import quadratic_llc
from simplicity_jax._src.toolkit.tracking import Tracker

__all__ = [
    "EDResult",
    "LLCResult",
    "Regime",
    "Status",
    "Tracker",
    "__version__",
    "attention_head",
    "baselines",
    "calibrate",
    "compare",
    "degree_penalty",
    "dln",
    "effective_degree",
    "estimate_llc",
    "from_torch",
    "influence",
    "llc_by_head",
    "llc_by_layer",
    "llc_sensitivity",
    "lm",
    "load",
    "numpyro_llc",
    "plot",
    "quadratic_llc",
    "relative",
    "samplers",
    "save",
    "sine_ramp",
    "singular_fluctuation",
    "study",
    "susceptibility",
    "to_xarray",
    "volume_llc",
    "weighted",
]
