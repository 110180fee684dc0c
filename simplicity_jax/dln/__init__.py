"""Deep linear networks, whose learning coefficient is known exactly."""

from simplicity_jax.dln._teachers import Teacher, make_teacher
from simplicity_jax.dln._theory import jacobian_bound, learning_coefficient

__all__ = ["Teacher", "jacobian_bound", "learning_coefficient", "make_teacher"]
