"""Samplers for `estimate_llc`. Subclass `Sampler` to add your own."""

from simplicity_jax.samplers._adaptive import adaptive
from simplicity_jax.samplers._base import Local, Sampler, StepScales
from simplicity_jax.samplers._momentum import sgnht, underdamped
from simplicity_jax.samplers._nuts import nuts
from simplicity_jax.samplers._sgld import rmsprop_sgld, sgld

__all__ = [
    "Local",
    "Sampler",
    "StepScales",
    "adaptive",
    "nuts",
    "rmsprop_sgld",
    "sgld",
    "sgnht",
    "underdamped",
]
