"""How simple is a trained network? The local learning coefficient and the effective degree."""

from simplicity_jax import dln, samplers
from simplicity_jax.llc.estimator import estimate_llc
from simplicity_jax.llc.result import LLCResult
from simplicity_jax.llc.status import Status
