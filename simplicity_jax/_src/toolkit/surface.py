"""The mean loss over all the data around the weights, with its gradient and Hessian."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jaxtyping import Array, Float, PyTree
from matfree import decomp

from simplicity_jax._src.core.checks import Scalar, check_count, check_size
from simplicity_jax._src.core.control import is_traced, vary_like
from simplicity_jax._src.core.keys import check_key
from simplicity_jax._src.core.programs import jit_for_recent
from simplicity_jax._src.llc.estimate import with_defaults
from simplicity_jax._src.llc.localization import Relative
from simplicity_jax._src.llc.plan import make_plan
from simplicity_jax._src.llc.site import Site
from simplicity_jax._src.objective.cost import count
from simplicity_jax._src.objective.data import Batch, Feed, fill, open_data
from simplicity_jax._src.objective.masks import select_weights
from simplicity_jax._src.objective.model import Weights
from simplicity_jax._src.objective.objective import LossFn, Objective, build_objective
from simplicity_jax._src.objective.passes import fold_over_data
from simplicity_jax._src.objective.weighing import weigh
from simplicity_jax._src.samplers.noise import Noise, draw_noise

Tridiagonal = tuple[Float[Array, " step"], Float[Array, " step"]]  # its diagonal, and what is below
_MOST_STORED = 2**26  # entries of Lanczos's basis; past that it is not kept orthogonal


class _Source(struct.PyTreeNode):
    objective: Objective
    feed: Feed = struct.field(pytree_node=False)
    per_example: bool = struct.field(pytree_node=False)
    compiled: bool = struct.field(pytree_node=False)  # whether a pass is one loop in a program


class Surface:
    """The mean loss around the weights."""

    def __init__(
        self,
        key: Any,
        loss_fn: LossFn,
        params: Any,
        data: Any,
        batch_size: int | None,
        mask: Any,
        in_own_units: bool = False,
    ) -> None:
        self.key, (opened, feed) = check_key(key), open_data(data, None, batch_size)
        selection = select_weights(mask, params)
        self.objective, _ = build_objective(loss_fn, params, selection, opened)
        if in_own_units:
            options = {"localization": Relative(1.0), "nbeta": 1.0, "mask": mask}
            options = with_defaults(options | {"batch_size": opened.batch_size})
            site = Site(make_plan(self.key, loss_fn, params, data, options))
            self.objective = site.objective_in(site.sizes())
        self.origin, self.traced = self.objective.origin, is_traced(self.key, self.objective)
        first = Batch(None if opened.whole else np.arange(opened.batch_size, dtype=np.int32))
        num_losses = self.objective.survey(first := fill(feed, first)).num_losses
        self.objective = weigh(self.objective, feed, first)
        self._source = _Source(self.objective, feed, num_losses == opened.batch_size, self.traced)
        self.baseline, self.slope = self.loss_and_gradient(self.origin)
        if not self.traced:
            finite = jax.jit(Objective.finite_arrays)(self.objective.without_loss(), self.slope)
            self.objective.check_finite(np.isfinite(self.baseline), finite)

    def loss_and_gradient(self, position: Weights) -> tuple[Scalar, Weights]:
        return _mean(self._source, _loss_and_gradient, position, (jnp.zeros(()), position))

    def hessian_product(self, vector: Weights) -> Weights:
        return _mean(self._source, _hessian_product, vector, vector)

    def random(self, number: Any, kind: Noise) -> Weights:
        noise = draw_noise(jax.random.fold_in(self.key, number), self.origin, kind)
        return self.objective.model.masked(noise)

    def scan(self, body: Callable[..., Any], carry: PyTree, name: str, length: int) -> PyTree:
        """The stacked outputs. A direct call loops on the host, and so compiles once."""
        check_size(24, **{name: check_count(name, length)})
        if self.traced:
            return jax.lax.scan(body, carry, jnp.arange(length))[1]
        outputs = []
        for i in range(length):
            carry, output = body(carry, i)
            outputs.append(output)
        return jax.tree.map(lambda *x: jnp.stack(x), *outputs)

    def lanczos(self, start: Weights, num_steps: int) -> Tridiagonal:
        """The Hessian on the space that `start` spans with its products, for up to `num_steps`."""
        steps = min(num_steps, optax.tree.size(start))
        if self._source.feed is None:
            return _lanczos_compiled(steps, self._source.replace(compiled=True), start)
        with jax.disable_jit():
            return _lanczos(steps, self._source, start)


def _lanczos(steps: int, source: _Source, start: Weights) -> Tridiagonal:
    objective = source.objective

    def product(vector: Weights) -> Weights:
        with jax.disable_jit(False):
            return _mean(source, _hessian_product, vector, vector)

    with jax.default_matmul_precision("highest"):
        if steps * optax.tree.size(start) <= _MOST_STORED:
            # Arnoldi's form, because matfree's symmetric one hides where the space ran out.
            found = decomp.hessenberg(steps, reortho="full", custom_vjp=False)(product, start)
        else:
            found = decomp.tridiag_sym(steps, reortho="none", custom_vjp=False)(product, start)
    diagonal, below = jnp.diag(found.J_small), jnp.diag(found.J_small, -1)
    below = jnp.append(below, optax.tree.norm(found.residual))
    # Once the space is exhausted, what follows is rounding or NaN.
    noise = 8 * objective.resolution * jax.lax.cummax(jnp.hypot(diagonal, below))
    alive = jnp.cumprod((below > noise) & (jnp.arange(steps) + 1.5 < objective.model.dimension)) > 0
    reached = jnp.append(True, alive[:-1])
    return jnp.where(reached, diagonal, diagonal[0]), jnp.where(alive, below, 0)


_lanczos_compiled = jit_for_recent(_lanczos, static_argnums=0)


def _mean(source: _Source, fn: Callable[..., PyTree], argument: Weights, like: PyTree) -> PyTree:
    """The sum over batches of `fn(objective, argument, batch, shares)`."""
    objective, traced = source.objective, source.compiled
    visit = functools.partial(_accumulate, fn, objective, argument)
    zeros = vary_like(optax.tree.zeros_like(like), (objective, argument))
    return fold_over_data(
        visit,
        zeros,
        objective.data,
        source.feed,
        width=1,
        per_example=source.per_example,
        traced=traced,
    )


@functools.partial(jit_for_recent, static_argnums=0, donate_argnums=3)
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
