"""Older measures of simplicity, to set beside the LLC and the ED.

Each takes `(key, loss_fn, params, data)` as `estimate_llc` does, with data as arrays, and returns
a scalar. The loss is the mean over all the data, taken `batch_size` examples at a time, and
`mask` restricts the weights. All work under `jit` and `vmap`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from simplicity_jax._checks import check_count, check_key, check_positive, is_traced
from simplicity_jax._model import Weights
from simplicity_jax.llc.data import open_arrays
from simplicity_jax.llc.loss import Loss, build_loss
from simplicity_jax.llc.passes import fold_over_data
from simplicity_jax.llc.status import Status
from simplicity_jax.samplers._noise import Noise, draw_noise

__all__ = ["adaptive_sharpness", "hessian_trace", "parameter_norm", "sharpness", "top_eigenvalue"]

LossFn = Callable[[Any, Any], ArrayLike]
Scalar = Float[Array, ""]


def sharpness(
    key: PRNGKeyArray,
    loss_fn: LossFn,
    params: Any,
    data: PyTree,
    *,
    radius: ArrayLike = 0.05,
    num_steps: int = 30,
    batch_size: int | None = None,
    mask: Any = None,
) -> Scalar:
    """max L(w + e) - L(w) over |e| <= radius, by projected ascent, so a lower bound.

    Reference: Foret et al., arXiv 2010.01412.
    """
    surface = _Surface(key, loss_fn, params, data, batch_size, mask)
    return surface.climb(optax.tree.ones_like(surface.origin), radius, num_steps)


def adaptive_sharpness(
    key: PRNGKeyArray,
    loss_fn: LossFn,
    params: Any,
    data: PyTree,
    *,
    radius: ArrayLike = 0.5,
    num_steps: int = 30,
    batch_size: int | None = None,
    mask: Any = None,
) -> Scalar:
    """As `sharpness`, over |e / w| <= radius, which rescaling layers does not change.

    Reference: Kwon et al., arXiv 2102.11600.
    """
    surface = _Surface(key, loss_fn, params, data, batch_size, mask)
    return surface.climb(jax.tree.map(jnp.abs, surface.origin), radius, num_steps)


def parameter_norm(
    key: PRNGKeyArray, loss_fn: LossFn, params: Any, data: PyTree, *, mask: Any = None
) -> Scalar:
    """The Euclidean norm of the trainable weights. `key`, `loss_fn` and `data` play no part."""
    model = build_loss(loss_fn, params, mask)[0].model
    return optax.tree.norm(model.masked(model.weights))


def hessian_trace(
    key: PRNGKeyArray,
    loss_fn: LossFn,
    params: Any,
    data: PyTree,
    *,
    num_probes: int = 32,
    batch_size: int | None = None,
    mask: Any = None,
) -> Scalar:
    """Hutchinson's estimate: the mean of v'Hv over vectors v of random signs.

    For a positive semidefinite H its relative error is at most sqrt(2 / num_probes).
    """
    surface = _Surface(key, loss_fn, params, data, batch_size, mask)

    def probe(carry: None, i: Any) -> tuple[None, Scalar]:
        vector = surface.random(i, "rademacher")
        return carry, optax.tree.vdot(vector, surface.mean(_add_hessian_product, vector, vector))

    return surface.scan(probe, None, check_count("num_probes", num_probes)).mean()


def top_eigenvalue(
    key: PRNGKeyArray,
    loss_fn: LossFn,
    params: Any,
    data: PyTree,
    *,
    num_steps: int = 30,
    batch_size: int | None = None,
    mask: Any = None,
) -> Scalar:
    """The Hessian's largest eigenvalue, by `num_steps` of Lanczos's iteration."""
    surface = _Surface(key, loss_fn, params, data, batch_size, mask)

    def iterate(carry: tuple[Weights, Weights], i: Any) -> tuple[Any, tuple[Scalar, Scalar]]:
        vector, previous = carry
        product = surface.mean(_add_hessian_product, vector, vector)
        alpha = optax.tree.vdot(vector, product)
        rest = optax.tree.sub(optax.tree.add_scale(product, -alpha, vector), previous)
        beta = optax.tree.norm(rest)
        # Once the space is exhausted, going on from the same vector adds only a Rayleigh quotient.
        beta = jnp.where(beta > 1e-5 * optax.tree.norm(product), beta, 0)
        following = optax.tree.where(beta > 0, _unit(rest), vector)
        return (following, optax.tree.scale(beta, vector)), (alpha, beta)

    first = _unit(surface.random(0, "gaussian"))
    start = (first, optax.tree.zeros_like(first))
    alphas, betas = surface.scan(iterate, start, check_count("num_steps", num_steps))
    tridiagonal = jnp.diag(alphas) + jnp.diag(betas[:-1], 1) + jnp.diag(betas[:-1], -1)
    return jnp.linalg.eigvalsh(tridiagonal)[-1]


class _Surface:
    """The mean loss around the weights."""

    def __init__(
        self, key: Any, loss_fn: LossFn, params: Any, data: Any, batch_size: int | None, mask: Any
    ) -> None:
        self.key, self.source = check_key(key), open_arrays(data, batch_size)
        self.loss, _ = build_loss(loss_fn, params, mask)
        self.origin = self.loss.model.weights
        self.traced = is_traced(self.key, self.loss, self.source.data)
        self.baseline, _ = self.loss_and_gradient(self.origin)
        if not self.traced and not jnp.isfinite(self.baseline):
            raise ValueError(Status.NON_FINITE_LOSS.message)

    def mean(self, update: Callable[..., PyTree], argument: Weights, like: PyTree) -> PyTree:
        zeros = optax.tree.zeros_like(like)
        return fold_over_data(update, zeros, (self.loss, argument), self.source, self.traced)

    def loss_and_gradient(self, position: Weights) -> tuple[Scalar, Weights]:
        return self.mean(_add_loss_and_gradient, position, (jnp.zeros(()), position))

    def random(self, number: Any, kind: Noise) -> Weights:
        noise = draw_noise(jax.random.fold_in(self.key, number), self.origin, kind)
        return self.loss.model.masked(noise)

    def scan(self, body: Callable[..., Any], carry: PyTree, length: int) -> PyTree:
        """The stacked outputs. A host loop keeps convolutions fast on CPU, and compiles once."""
        if self.traced:
            return jax.lax.scan(body, carry, jnp.arange(length))[1]
        outputs = []
        for i in range(length):
            carry, output = body(carry, i)
            outputs.append(output)
        return jax.tree.map(lambda *x: jnp.stack(x), *outputs)

    def climb(self, scale: Weights, radius: ArrayLike, num_steps: int) -> Scalar:
        scale = optax.tree.scale(check_positive("radius", radius), scale)

        def ascend(offset: Weights, i: Any) -> tuple[Weights, Scalar]:
            position = optax.tree.add(self.origin, optax.tree.mul(scale, offset))
            value, gradient = self.loss_and_gradient(position)
            # Long strides find the steepest direction; shorter ones then settle on the maximum.
            stride = 4 * (1 - i / num_steps)
            offset = optax.tree.add_scale(offset, stride, _unit(optax.tree.mul(scale, gradient)))
            return optax.projections.projection_l2_ball(offset), value

        start = _unit(self.random(0, "gaussian"))
        values = self.scan(ascend, start, check_count("num_steps", num_steps) + 1)
        return jnp.maximum(values.max() - self.baseline, 0)


def _add_loss_and_gradient(
    total: PyTree, shared: tuple[Loss, Weights], examples: PyTree, start: Any, share: float
) -> PyTree:
    losses, gradient = shared[0].values_and_gradient(shared[1], examples)
    return optax.tree.add_scale(total, share, (losses.mean(), gradient))


def _add_hessian_product(
    total: Weights, shared: tuple[Loss, Weights], examples: PyTree, start: Any, share: float
) -> Weights:
    loss, vector = shared
    _, product = jax.jvp(
        lambda w: loss.values_and_gradient(w, examples)[1], (loss.model.weights,), (vector,)
    )
    return optax.tree.add_scale(total, share, product)


def _unit(tree: Weights) -> Weights:
    norm = optax.tree.norm(tree)
    return optax.tree.scale(1 / jnp.where(norm > 0, norm, 1), tree)
