"""A low-rank mass, for directions that are far stiffer than the rest and lie off the axes."""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float

from simplicity_jax._src.core.checks import Scalar
from simplicity_jax._src.core.control import when
from simplicity_jax._src.objective.model import Weights


class Stiffness(struct.PyTreeNode):
    """Orthonormal directions at w*. In a small model they span every direction."""

    directions: dict[str, Float[Array, "... rank"]]
    curvatures: Float[Array, " rank"]  # of nbeta L
    rest: Scalar  # the curvature of U that is left when those are taken out
    used: Bool[Array, ""] | None = None  # false where the curvatures are zero, to skip the work

    def soften(self, tree: Weights, level: Scalar, power: float = 0.5) -> Weights:
        """A symmetric map A, such that A H A has about `level` along each stiffer direction."""

        def rescale() -> Weights:
            along = sum(
                jnp.tensordot(x, self.directions[name], x.ndim, precision="highest")
                for name, x in tree.items()
            )
            change = ((level / (level + self.curvatures)) ** power - 1) * along
            return jax.tree.map(
                lambda x, v: x + jnp.matmul(v, change, precision="highest").astype(x.dtype),
                tree,
                self.directions,
            )

        return when(self.used is None or self.used, rescale, lambda: tree)
