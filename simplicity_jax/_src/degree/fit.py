"""Nodes on a path, and the polynomial through the outputs there."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from jaxtyping import Array, Float

from simplicity_jax._src.core.checks import check_choice, check_count, check_positive, check_size
from simplicity_jax._src.degree.pca import principal_scores

_matmul = functools.partial(jnp.matmul, precision="highest")
_ZERO_OUTPUT = 1e-30  # dividing by less would overflow the gradient in float32
_FEW_NODES = 4  # plain arithmetic on so few costs less than calling a solver for each path


class PathFit(NamedTuple):
    values: Float[Array, "node output"]  # what was fitted: outputs, or their principal components
    coefficients: Float[Array, "degree output"]
    spectrum: Float[Array, " degree"]
    degree: Float[Array, ""]
    unfitted: Float[Array, ""]  # the least that higher degrees would add to it


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Fit:
    """Where a path is sampled and how it is fitted."""

    num_nodes: int
    max_degree: int
    normalize: bool
    basis: str
    nodes: str
    pca: int | None
    damping: float

    @classmethod
    def checked(
        cls,
        num_nodes: Any,
        max_degree: Any,
        normalize: Any,
        basis: Any,
        nodes: Any,
        pca: Any,
        damping: Any,
    ) -> "Fit":
        num_nodes = check_count("num_nodes", num_nodes)
        max_degree = check_count("max_degree", max_degree)
        check_size(24, num_nodes=num_nodes, max_degree=max_degree)
        if num_nodes <= max_degree:
            raise ValueError(
                f"num_nodes={num_nodes} is too few for max_degree={max_degree}. "
                f"Raise num_nodes to at least {max_degree + 1}, or lower max_degree."
            )
        check_choice("normalize", normalize, (False, True))
        check_choice("basis", basis, ("chebyshev", "legendre"))
        check_choice("nodes", nodes, ("random", "chebyshev", "uniform"))
        if pca is not None and (pca := check_count("pca", pca)) >= num_nodes:
            raise ValueError(
                f"pca={pca} is more components than {num_nodes} centred nodes have. "
                "Lower pca, or raise num_nodes."
            )
        if isinstance(damping, jax.core.Tracer):
            raise TypeError("damping must be a Python number (static under jit).")
        damping = check_positive("damping", damping, allow_zero=True)
        if nodes == "uniform":
            _check_conditioning(num_nodes, max_degree, damping)
        return cls(num_nodes, max_degree, bool(normalize), basis, nodes, pca, damping)

    def place_nodes(self, draws: Float[Array, " node"]) -> Float[Array, " node"]:
        """Positions in [0, 1], ascending, from uniform draws."""
        index = jnp.arange(self.num_nodes)
        if self.nodes == "uniform":
            return index / (self.num_nodes - 1)
        offset = draws if self.nodes == "random" else 0.5
        return (1 - jnp.cos((index + offset) * jnp.pi / self.num_nodes)) / 2

    def __call__(self, nodes: Float[Array, " node"], outputs: Float[Array, "node ..."]) -> PathFit:
        values = outputs.reshape(self.num_nodes, -1)
        values = values.astype(jnp.promote_types(values.dtype, jnp.float32))
        # Fitting around the mean keeps rounding and damping from leaking a large constant into
        # the high degrees. Going by way of the first row makes a constant exactly zero.
        mean = values[0] + (values - values[0]).mean(axis=0)
        centred = values - mean
        if self.pca is not None:
            if self.pca > values.shape[1]:
                raise ValueError(
                    f"pca={self.pca} is more components than the {values.shape[1]} outputs of "
                    "apply_fn. Lower pca, or leave it out."
                )
            values = centred = principal_scores(centred, self.pca, jnp.linalg.norm(values, axis=0))
            mean = jnp.zeros(self.pca, values.dtype)
        design = self._design(2 * nodes.astype(values.dtype) - 1)
        coefficients = self._solve(design, centred)
        residuals = centred - _matmul(design.T, coefficients)
        coefficients = coefficients.at[0].add(mean)

        sizes = coefficients * jnp.sign(coefficients)  # abs, with a zero gradient at zero
        spectrum = (_normalized(sizes) if self.normalize else sizes).mean(axis=1)
        degree = jnp.sum(spectrum * jnp.arange(self.max_degree + 1, dtype=spectrum.dtype))
        # One more polynomial would explain the residuals with a coefficient of this size.
        missed = jnp.sqrt(2 * (residuals**2).sum(0) / max(self.num_nodes - len(design), 1))
        if self.normalize:
            missed /= jnp.maximum(sizes.sum(0), _ZERO_OUTPUT)
        return PathFit(values, coefficients, spectrum, degree, len(design) * missed.mean())

    def _design(self, x: Float[Array, " node"]) -> Float[Array, "degree node"]:
        """The basis at x, by its three-term recurrence."""

        def advance(pair: tuple[Array, Array], k: Array) -> tuple[tuple[Array, Array], Array]:
            previous, current = pair
            damp = 1 if self.basis == "chebyshev" else k / (k + 1)
            return (current, (1 + damp) * x * current - damp * previous), previous

        orders = jnp.arange(1, self.max_degree + 2, dtype=x.dtype)
        return jax.lax.scan(advance, (jnp.ones_like(x), x), orders, unroll=4)[1]

    def _solve(
        self, design: Float[Array, "degree node"], values: Float[Array, "node output"]
    ) -> Float[Array, "degree output"]:
        identity = jnp.eye(self.max_degree + 1, dtype=design.dtype)
        damped = jnp.concatenate([design, self.damping**0.5 * identity], axis=1)
        if self.num_nodes <= _FEW_NODES:
            weights = _dual_rows(damped).T[: self.num_nodes]
            # Term by term, the product fuses with its neighbours.
            return functools.reduce(jnp.add, map(jnp.outer, weights, values))
        if self.nodes != "uniform" and self.num_nodes >= 3 * len(design):
            # The basis is nearly orthogonal on these nodes, so the cheap normal equations are safe.
            gram, sums = self._normal_equations(design, values)
            factor = jax.lax.linalg.cholesky(gram + self.damping * identity, symmetrize_input=False)
            return jax.scipy.linalg.cho_solve((factor, True), sums)
        q, r = jnp.linalg.qr(damped.T)
        return jax.scipy.linalg.solve_triangular(r, _matmul(q[: self.num_nodes].T, values))

    def _normal_equations(
        self, design: Float[Array, "degree node"], values: Float[Array, "node output"]
    ) -> tuple[Float[Array, "degree degree"], Float[Array, "degree output"]]:
        if self.basis != "chebyshev":
            return _matmul(design, design.T), _matmul(design, values)
        # 2 T_j T_k = T_(j+k) + T_|j-k|, so the products with T_0 and T_K give every entry.
        sums = _matmul(design, jnp.column_stack([design[0], design[-1], values]))
        low, k = sums[:, 0], np.arange(len(design))
        moments = jnp.concatenate([low, (2 * sums[:, 1] - low[::-1])[1:]])
        return (moments[k[:, None] + k] + moments[abs(k[:, None] - k)]) / 2, sums[:, 2:]


def _dual_rows(rows: Float[Array, "row column"]) -> Float[Array, "row column"]:
    """The transposed pseudo-inverse, by Greville's method. Stable only for a few rows."""
    index, found = np.arange(len(rows))[:, None], rows
    for k, row in enumerate(rows):
        # Above k are the duals of the rows so far; from k on, what those rows leave unexplained.
        dual = found[k] / (found[k] ** 2).sum()
        overlaps = (found * jnp.where(index < k, row, found[k])).sum(1, keepdims=True)
        found = jnp.where(index == k, dual, found - overlaps * dual)
    return found


@functools.lru_cache(64)
def _check_conditioning(num_nodes: int, max_degree: int, damping: float) -> None:
    """Between evenly spaced nodes, a polynomial of high degree can swing wildly unseen."""
    design = np.polynomial.chebyshev.chebvander(np.linspace(-1, 1, num_nodes), max_degree)
    largest, smallest = np.linalg.svd(design, compute_uv=False)[[0, -1]]
    decided_by_damping = largest > 30 * smallest and damping > 5e-4 * smallest**2
    if decided_by_damping or largest > 2e4 * smallest:  # or by float32's rounding
        raise ValueError(
            f"A fit of max_degree={max_degree} to num_nodes={num_nodes} uniform nodes is "
            f"ill-posed. Use nodes='chebyshev', or {max(max_degree**2 // 12, 2 * num_nodes)} nodes."
        )


def _normalized(sizes: Float[Array, "degree output"]) -> Float[Array, "degree output"]:
    """Each column over its sum, and zero for a zero column."""
    scale = jax.lax.stop_gradient(sizes.sum(axis=0))
    zero = scale < _ZERO_OUTPUT
    # The quotient's gradient squares the divisor, which underflows unless it is first made 1.
    sizes = sizes / jnp.where(zero, 1, scale)
    return jnp.where(zero, 0, sizes / jnp.where(zero, 1, sizes.sum(axis=0)))
