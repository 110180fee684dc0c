"""A low-rank mass, for directions that are far stiffer than the rest and lie off the axes."""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from simplicity_jax._src.core.checks import Scalar
from simplicity_jax._src.core.control import Switch, when
from simplicity_jax._src.objective.model import Weights


class Stiffness(struct.PyTreeNode):
    """Orthonormal directions at w*. In a small model they span every direction."""

    directions: dict[str, Float[Array, "rank ..."]]
    curvatures: Float[Array, " rank"]  # of nbeta L
    rest: Scalar  # the curvature of nbeta L that is left when those are taken out
    used: Switch  # whether they are stiff enough to be worth the work

    def along(self, tree: Weights) -> Float[Array, " rank"]:
        parts = (
            jnp.tensordot(self.directions[name], x, x.ndim, precision="highest")
            for name, x in tree.items()
        )
        return sum(parts)  # type: ignore[return-value]

    def add(self, tree: Weights, amounts: Float[Array, " rank"]) -> Weights:
        return jax.tree.map(
            lambda x, v: x + jnp.tensordot(amounts, v, 1, precision="highest").astype(x.dtype),
            tree,
            self.directions,
        )

    def soften(self, tree: Weights, level: Scalar, power: float = 0.5) -> Weights:
        """A symmetric map A, such that A H A has about `level` along each stiffer direction."""
        change = (level / (level + self.curvatures)) ** power - 1
        return when(
            self.used.is_on, lambda: self.add(tree, change * self.along(tree)), lambda: tree
        )
