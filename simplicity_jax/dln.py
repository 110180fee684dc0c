"""Deep linear networks, whose learning coefficient is known exactly."""

from simplicity_jax._src.dln.exact import exact_llc
from simplicity_jax._src.dln.teachers import Teacher, make_teacher
from simplicity_jax._src.dln.theory import jacobian_bound, learning_coefficient

__all__ = ["Teacher", "exact_llc", "jacobian_bound", "learning_coefficient", "make_teacher"]
