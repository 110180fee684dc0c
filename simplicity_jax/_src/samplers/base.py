"""The interface between a sampler and the chain that runs it."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

from flax import struct
from jaxtyping import Array, ArrayLike, Int, PRNGKeyArray, PyTree

from simplicity_jax._src.core.checks import Scalar
from simplicity_jax._src.objective.model import Weights


class Local(Protocol):
    """What a sampler may know of U(w) = nbeta L(w) + gamma/2 |w - w*|^2 at the current step.

    The loop has taken the gradients among these. Only `gradient_at` and `potential` run the model.
    """

    step: Int[Array, ""]
    burn_in: int
    num_steps: int
    origin: Weights  # w*
    mode: Weights  # where the chain started, and what the trace is measured from
    parts: Mapping[str, Sequence[int]]  # for a vector that joins small arrays, their sizes
    nbeta: Scalar
    localization: Scalar
    dimension: Scalar | float  # how many weights move
    resolution: float  # machine epsilon of the dtype that the loss is computed in

    # On this step's batch:
    excess: Scalar  # nbeta (L(w) - L(mode))
    loss_gradient: Weights  # of L alone
    gradient: Weights  # of U

    def gradient_at(self, position: Weights, batch: int = 0) -> Weights:
        """The gradient of U anywhere. Batch 1 is a second, independent batch.

        Each call compiles the model again.
        """

    def inner(self, first: Weights, second: Weights) -> Scalar:
        """The inner product over the weights that move."""

    def offset(self, position: Weights, start: Weights) -> Weights:
        """position - start."""

    def potential(self, position: Weights) -> Scalar:
        """U, less a constant, on this step's batch, as a differentiable function."""


class StepScales(NamedTuple):
    """What the bias check needs to know of a sampler. Each is a scalar, or like the weights.

    Attributes:
      mobility: the mean move per step under a constant unit force (eps / 2 for SGLD).
      stride: the variance of one step's random move (eps for SGLD).
      euler: whether the step is of first order, and so is biased on a quadratic.
      cooling: the share of the injected noise that is left out to offset minibatch noise.
    """

    mobility: ArrayLike | Weights
    stride: ArrayLike | Weights
    euler: bool
    cooling: ArrayLike = 0.0


class Sampler(struct.PyTreeNode):
    """Dynamics for one chain. Subclasses are frozen dataclasses whose fields are pytree leaves.

    Only `step` is required. A position is a flat dict of arrays in float32 or wider,
    in which the model's small arrays are joined into one vector.

    Example:
      >>> class Langevin(sj.samplers.Sampler):
      ...     step_size: float
      ...
      ...     def step(self, key, position, state, local):
      ...         noise = optax.tree.random_like(key, position)
      ...         move = lambda w, g, z: w - self.step_size / 2 * g + self.step_size**0.5 * z
      ...         return jax.tree.map(move, position, local.gradient, noise), state
    """

    adapts: ClassVar[bool] = False  # whether to call `adapt`
    full_batch: ClassVar[bool] = False  # whether every step needs all the data
    prefers_control_variates: ClassVar[bool] = False  # also with baseline="start"
    # False lets `burn_in` and `num_steps` be traced, so that other lengths share a program.
    static_lengths: ClassVar[bool] = True

    def init(self, key: PRNGKeyArray, position: Weights, local: Local) -> PyTree:
        """The state that a chain carries beside its position."""
        return ()

    def step(
        self, key: PRNGKeyArray, position: Weights, state: Any, local: Local
    ) -> tuple[Weights, PyTree]:
        """The next position and state."""
        raise NotImplementedError(f"{type(self).__name__} must define step.")

    def adapt(self, key: PRNGKeyArray, position: Weights, state: Any, local: Local) -> PyTree:
        """Retune the state. Called before each of the first few steps, then before every 25th."""
        return state

    def scales(self, state: Any) -> StepScales | None:
        """Define this to have step-size and minibatch-noise bias checked."""
        return None

    def report(self, state: Any) -> dict[str, Array]:
        """Scalars for `result.tuned`.

        "gradient_evaluations" counts the gradients that the sampler took for itself, and any
        "divergent_transitions" set the chain's status.
        """
        return {}
