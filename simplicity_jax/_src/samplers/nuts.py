"""NumPyro's NUTS, as the exact reference for small models."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Int, PRNGKeyArray

from simplicity_jax._src.core.checks import check_count, check_positive
from simplicity_jax._src.objective.model import Weights
from simplicity_jax._src.samplers.base import Local, Sampler


class NutsState(NamedTuple):
    inner: Any
    leapfrogs: Int[Array, ""]
    divergences: Int[Array, ""]


class NUTS(Sampler):
    target_acceptance: float = struct.field(pytree_node=False)
    max_tree_depth: int = struct.field(pytree_node=False)

    full_batch: ClassVar[bool] = True

    def init(self, key: PRNGKeyArray, position: Weights, local: Local) -> NutsState:
        inner, _ = self._kernel(key, position, local)
        return NutsState(inner, jnp.ones((), int), jnp.zeros((), int))

    def step(
        self, key: PRNGKeyArray, position: Weights, state: NutsState, local: Local
    ) -> tuple[Weights, NutsState]:
        _, transition = self._kernel(key, position, local)
        inner = transition(state.inner._replace(rng_key=key))
        diverged = inner.diverging & (local.step >= local.burn_in)
        return inner.z, NutsState(
            inner, state.leapfrogs + inner.num_steps, state.divergences + diverged
        )

    def report(self, state: NutsState) -> dict[str, Array]:
        return {
            "step_size": state.inner.adapt_state.step_size**2,
            "acceptance": state.inner.mean_accept_prob,
            "divergent_transitions": state.divergences,
            "gradient_evaluations": state.leapfrogs,
        }

    def _kernel(
        self, key: PRNGKeyArray, position: Weights, local: Local
    ) -> tuple[Any, Callable[[Any], Any]]:
        from numpyro.infer.hmc import hmc  # slow to import, and rarely needed

        # NumPyro's transition works only after its init has run, so each trace runs both.
        init, transition = hmc(local.potential, algo="NUTS")
        state = init(
            position,
            local.burn_in,
            target_accept_prob=self.target_acceptance,
            max_tree_depth=self.max_tree_depth,
            trajectory_length=None,
            rng_key=key,
        )
        return state, transition


def nuts(*, target_acceptance: float = 0.8, max_tree_depth: int = 10) -> Sampler:
    """The No-U-Turn sampler on all the data, warmed up during burn-in.

    It has no step-size or minibatch bias. One step takes up to 2^max_tree_depth gradients.

    Example:
      >>> sampler = sj.samplers.nuts()

    Reference: Hoffman and Gelman, 2014, through NumPyro.
    """
    return NUTS(
        check_positive("target_acceptance", target_acceptance, below=1),
        check_count("max_tree_depth", max_tree_depth),
    )
