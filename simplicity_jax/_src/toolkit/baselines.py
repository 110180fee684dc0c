"""Sharpness, norm and curvature of the mean loss."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from simplicity_jax._src.core.checks import Scalar, check_count, check_positive, check_size, widen
from simplicity_jax._src.core.control import is_traced
from simplicity_jax._src.core.devices import vary_like
from simplicity_jax._src.core.keys import check_key
from simplicity_jax._src.objective.cost import count
from simplicity_jax._src.objective.data import Batch, fill, open_data
from simplicity_jax._src.objective.masks import select_weights
from simplicity_jax._src.objective.model import Weights, split_model
from simplicity_jax._src.objective.objective import LossFn, Objective, build_objective
from simplicity_jax._src.objective.passes import fold_over_data
from simplicity_jax._src.samplers.noise import Noise, draw_noise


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
    model = split_model(params).restrict(select_weights(mask, params))
    return optax.tree.norm(widen(model.masked(model.weights)))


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
        return carry, optax.tree.vdot(vector, surface.mean(_hessian_product, vector, vector))

    return surface.scan(probe, None, "num_probes", num_probes).mean()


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
    check_size(14, num_steps=check_count("num_steps", num_steps))
    surface = _Surface(key, loss_fn, params, data, batch_size, mask)

    def iterate(carry: tuple[Weights, Weights], i: Any) -> tuple[Any, tuple[Scalar, Scalar]]:
        vector, previous = carry
        product = surface.mean(_hessian_product, vector, vector)
        alpha = optax.tree.vdot(vector, product)
        rest = optax.tree.sub(optax.tree.add_scale(product, -alpha, vector), previous)
        beta = optax.tree.norm(rest)
        # Once the space is exhausted, going on from the same vector adds only a Rayleigh quotient.
        beta = jnp.where(beta > 1e-5 * optax.tree.norm(product), beta, 0)
        following = optax.tree.where(beta > 0, _unit(rest), vector)
        return (following, optax.tree.scale(beta, vector)), (alpha, beta)

    first = _unit(surface.random(0, "gaussian"))
    start = (first, optax.tree.zeros_like(first))
    alphas, betas = surface.scan(iterate, start, "num_steps", num_steps)
    tridiagonal = jnp.diag(alphas) + jnp.diag(betas[:-1], 1) + jnp.diag(betas[:-1], -1)
    return jnp.linalg.eigvalsh(tridiagonal)[-1]


class _Surface:
    """The mean loss around the weights."""

    def __init__(
        self, key: Any, loss_fn: LossFn, params: Any, data: Any, batch_size: int | None, mask: Any
    ) -> None:
        self.key, (opened, self.feed) = check_key(key), open_data(data, None, batch_size)
        self.objective, _ = build_objective(loss_fn, params, select_weights(mask, params), opened)
        self.origin, self.traced = self.objective.origin, is_traced(self.key, self.objective)
        first = Batch(None if opened.whole else np.arange(opened.batch_size, dtype=np.int32))
        self.per_example = self.objective.survey(fill(self.feed, first))[1]
        self.baseline, slope = self.loss_and_gradient(self.origin)
        if not self.traced:
            finite = jax.jit(Objective.finite_arrays)(self.objective, slope)
            self.objective.check_finite(np.isfinite(self.baseline), finite)

    def mean(self, fn: Callable[..., PyTree], argument: Weights, like: PyTree) -> PyTree:
        """The sum over batches of `fn(objective, argument, batch, shares)`."""
        objective = self.objective
        visit = functools.partial(_accumulate, fn, objective, argument)
        zeros = vary_like(optax.tree.zeros_like(like), (objective, argument))
        options: Any = {"width": 1, "per_example": self.per_example, "traced": self.traced}
        return fold_over_data(visit, zeros, objective.data, self.feed, **options)

    def loss_and_gradient(self, position: Weights) -> tuple[Scalar, Weights]:
        return self.mean(_loss_and_gradient, position, (jnp.zeros(()), position))

    def random(self, number: Any, kind: Noise) -> Weights:
        noise = draw_noise(jax.random.fold_in(self.key, number), self.origin, kind)
        return self.objective.model.masked(noise)

    def scan(self, body: Callable[..., Any], carry: PyTree, name: str, length: int) -> PyTree:
        """The stacked outputs. A host loop keeps convolutions fast on CPU, and compiles once."""
        check_size(24, **{name: check_count(name, length)})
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
        values = self.scan(ascend, start, "num_steps", check_count("num_steps", num_steps) + 1)
        return jnp.maximum(values.max() - self.baseline, 0)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=3)
def _accumulate(
    fn: Callable[..., PyTree], objective: Objective, argument: Weights, total: PyTree, *rows: Any
) -> PyTree:
    return optax.tree.add(total, fn(objective, argument, *jax.tree.map(lambda x: x[0], rows)))


def _loss_and_gradient(objective: Objective, at: Weights, batch: Batch, shares: Array) -> PyTree:
    losses, gradient = objective.gradient(at, batch, shares)
    return (losses * shares).sum(), gradient


def _hessian_product(objective: Objective, vector: Weights, batch: Batch, shares: Array) -> Weights:
    def gradient(weights: Weights) -> Weights:
        return objective.gradient(weights, batch, shares)[1]

    def forward() -> Weights:
        return jax.jvp(gradient, (objective.origin,), (vector,))[1]

    # A custom_vjp, which leaves this primitive, has no forward mode. The Hessian is symmetric.
    if "custom_lin" in count(jax.make_jaxpr(forward)().jaxpr).primitives:
        return jax.vjp(gradient, objective.origin)[1](vector)[0]
    return forward()


def _unit(tree: Weights) -> Weights:
    norm = optax.tree.norm(tree)
    return optax.tree.scale(1 / jnp.where(norm > 0, norm, 1), tree)
