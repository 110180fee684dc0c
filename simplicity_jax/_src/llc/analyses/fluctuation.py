"""The singular fluctuation, and the WAIC that follows from it."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from simplicity_jax._src.core.checks import Scalar, check_callable
from simplicity_jax._src.core.control import is_traced
from simplicity_jax._src.core.reporting import flat_metrics, warn
from simplicity_jax._src.llc.drive import Summed
from simplicity_jax._src.llc.estimate import estimate_llc, quietly, with_defaults
from simplicity_jax._src.llc.judging.reading import MAX_STDERR, scale_of
from simplicity_jax._src.llc.judging.result import LLCResult
from simplicity_jax._src.llc.plan import make_plan
from simplicity_jax._src.objective.data import read_once
from simplicity_jax._src.objective.examples import losses_by_example, spaced_sample
from simplicity_jax._src.objective.objective import LossFn

_MOST_EXAMPLES = 2**16
_FEWEST_DRAWS, _MOST_DRAWS = 100, 1000  # per chain
Sums = Float[Array, "... 4 example"]  # of 1, a loss's rise from w*, its square, and exp(-rise)


class Fluctuation(struct.PyTreeNode):
    """`nu` with its `stderr`, the `waic` per example, and the `run` that they are from."""

    nu: Scalar
    stderr: Scalar
    waic: Scalar
    waic_stderr: Scalar
    ok: Bool[Array, ""]
    run: LLCResult

    @property
    def message(self) -> str:
        if np.all(self.run.ok) and not np.all(self.ok):
            steps = 4 * self.run.kept_steps.stop
            return f"IMPRECISE: The standard error is too large. Pass num_steps={steps}."
        return self.run.message

    def check(self) -> "Fluctuation":
        """Raise `RuntimeError` unless `ok`; otherwise return the result."""
        if not np.all(self.ok):
            raise RuntimeError(self.message)
        return self

    def metrics(self, prefix: str = "fluctuation/") -> dict[str, Any]:
        """Floats for a logger, or under `jit` arrays."""
        return flat_metrics(prefix, {name: x for name, x in vars(self).items() if name != "run"})

    def __repr__(self) -> str:
        if not isinstance(self.nu, jax.Array | np.ndarray) or is_traced(self.nu) or self.nu.ndim:
            return f"Fluctuation(nu={self.nu!r}, ...)"
        nu, waic = (
            f"{self.nu:.4g} +- {self.stderr:.2g}",
            f"{self.waic:.5g} +- {self.waic_stderr:.2g}",
        )
        return f"Fluctuation(nu={nu}, waic={waic}, ok={bool(self.ok)})"


def singular_fluctuation(
    key: PRNGKeyArray, loss_fn: LossFn, params: Any, data: Any, **options: Any
) -> Fluctuation:
    """Watanabe's singular fluctuation, which is half the number of weights in a regular model.

        nu = nbeta / 2 mean_i Var[l_i],    waic = -mean_i log E[exp(-l_i)] + 2 nu / n

    l_i is the loss of example i, which must be a negative log-likelihood for the WAIC to mean
    anything. The arguments are those of `estimate_llc`, but a run takes all its steps.
    Past 65,536 examples a sample serves, and the errors include its own.

    Example:
      >>> x, y = jax.random.normal(jax.random.key(0), (2, 1000, 6))
      >>> loss_fn = lambda w, batch: (batch[0] @ w - batch[1]) ** 2 / 2
      >>> found = sj.singular_fluctuation(jax.random.key(1), loss_fn, jnp.zeros(6), (x, y[:, 0]))
      >>> round(float(found.nu))
      3

    Reference: Watanabe, "Equations of states in singular statistical estimation", 2010.
    """
    if options.get("observables") is not None:
        raise ValueError("observables do not apply here. Pass them to estimate_llc.")
    data, options = read_once(data, options)
    plan = make_plan(key, loss_fn, params, data, with_defaults(options))
    options["num_steps"] = plan.schedule.num_steps
    objective, kept = plan.objective, plan.schedule.num_steps - plan.schedule.burn_in
    n, batch_size = objective.data.n, objective.data.batch_size
    examples = jax.tree.map(jnp.asarray, spaced_sample(data, min(n, _MOST_EXAMPLES)))
    losses = Partial(_of(batch_size), check_callable("loss_fn", loss_fn, ""), examples)
    centre = plan.layout.call(_at_start, objective, losses)
    # The passes over the examples should cost about as much as the steps.
    draws = np.clip(3 * kept * batch_size / len(centre), _FEWEST_DRAWS, _MOST_DRAWS)
    options["thin"] = options.get("thin") or math.ceil(kept / draws)
    options["observables"] = Summed({"sums": Partial(_terms, losses, centre)})
    with quietly():
        run = estimate_llc(key, loss_fn, params, data, **options)
    found = _read(run.replace(observables={}, at_baseline={}), run.observables["sums"])
    if not is_traced(found) and not found.ok:
        warn(f"This singular fluctuation is not reliable. {found.message}")
    return found


@functools.cache  # so that a second call finds the first one's programs
def _of(at_once: int) -> Any:
    def losses(loss_fn: LossFn, examples: PyTree, model: Any) -> Float[Array, " example"]:
        terms, weights = losses_by_example(loss_fn, examples, model, at_once).sums()
        return terms / weights.mean()

    return losses


def _at_start(layout: Any, objective: Any, losses: Any) -> Float[Array, " example"]:
    return layout.placement.gather(objective.observe(losses, objective.origin))  # type: ignore[no-any-return]


def _terms(losses: Any, centre: Float[Array, " example"], model: Any) -> Sums:
    rise = losses(model) - centre
    return jnp.stack([jnp.ones_like(rise), rise, rise**2, jnp.exp(-rise)])


@jax.jit
def _read(run: LLCResult, sums: Float[Array, "chain stretch 4 example"]) -> Fluctuation:
    """By the jackknife over the stretches, which also takes off the bias of few draws."""
    n, size = run.settings["n"], sums.shape[-1]
    sums = jax.lax.collapse(jnp.where(jnp.isnan(run.per_chain)[:, None, None, None], 0, sums), 0, 2)

    def by_example(sums: Sums) -> Float[Array, "2 example"]:
        rise, square, likelihood = sums[1:] / sums[0]
        nu = run.nbeta / 2 * (square - rise**2)
        return jnp.stack([nu, 2 * nu / n - jnp.log(likelihood)])

    whole, is_filled = by_example(total := sums.sum(0)), sums[:, :1, 0] > 0
    shifts = jax.lax.map(lambda own: (by_example(total - own) - whole).mean(1), sums)
    count, shift = is_filled.sum(), shifts.mean(0, where=is_filled)
    nu, excess = whole.mean(1) - (count - 1) * shift
    variance = (count - 1) * shifts.var(0, where=is_filled)
    errors = jnp.sqrt(variance + max(1 / size - 1 / n, 0) * whole.var(1))
    ok = run.ok & (errors[0] <= MAX_STDERR * scale_of(nu))
    waic_stderr = jnp.hypot(errors[1], run.diagnostics.loss_stderr)
    return Fluctuation(nu, errors[0], run.loss + excess, waic_stderr, ok, run)
