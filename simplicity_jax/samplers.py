"""Samplers for `estimate_llc`. Subclass `Sampler` to add your own."""

from simplicity_jax._src.samplers.adaptive import adaptive
from simplicity_jax._src.samplers.base import Local, Sampler, StepScales
from simplicity_jax._src.samplers.momentum import sgnht, underdamped
from simplicity_jax._src.samplers.nuts import nuts
from simplicity_jax._src.samplers.sgld import rmsprop_sgld, sgld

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
