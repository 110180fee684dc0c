"""The effective degree (Zhang, Li, Xiao, Chen and Chen, arXiv:2605.29823): measure and penalty."""

from simplicity_jax.degree.measure import effective_degree
from simplicity_jax.degree.penalty import degree_penalty, sine_ramp
from simplicity_jax.degree.result import EDResult

__all__ = ["EDResult", "degree_penalty", "effective_degree", "sine_ramp"]
