"""The default sampler's arguments. Its rows are coupled, so its steps are in `llc/chains.py`."""

from typing import ClassVar

from jaxtyping import ArrayLike

from simplicity_jax._src.core.checks import Scalar, check_positive
from simplicity_jax._src.samplers.base import Sampler


class Adaptive(Sampler):
    step_size: Scalar
    heat: Scalar

    static_lengths: ClassVar[bool] = False


def adaptive(step_size: ArrayLike = 0.4, *, heat: ArrayLike = 0.02) -> Sampler:
    """The default sampler: underdamped Langevin dynamics that tunes its mass, step and friction.

    A chain with no thermal noise runs beside the others, on the same batches, and finds the mode.
    The step is the longest at which changes of the force add no more heat than is allowed.

    Args:
      step_size: a ceiling on the squared step times the curvature. The dynamics are stable below 4.
      heat: about the share of the estimate that minibatch noise may supply. It is taken off again.

    Example:
      >>> careful = sj.samplers.adaptive(0.1, heat=0.005)
    """
    return Adaptive(check_positive("step_size", step_size), check_positive("heat", heat, below=1))
