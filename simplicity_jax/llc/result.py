"""From the chains' records to the result that users read."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from flax.core import FrozenDict
from jaxtyping import Array, Bool, Float, Int, PyTree

from simplicity_jax.llc import diagnostics
from simplicity_jax.llc.chain import Record
from simplicity_jax.llc.status import Diagnostics, Status, judge
from simplicity_jax.llc.target import Target
from simplicity_jax.samplers._base import Scalar


class LLCResult(struct.PyTreeNode):
    """An estimate of the local learning coefficient. Under `vmap` every array gains an axis.

    Attributes:
      llc: the mean of the trace after burn-in, over the chains that did not diverge.
      stderr: its standard error.
      per_chain: each chain's own mean; NaN where it diverged.
      trace: nbeta (L(w) - L(w*)) at every step, burn-in included.
      ok: whether every chain has the status `Status.OK`.
      status: a `Status` code per chain.
      diagnostics: the evidence behind the status.
      observables: name to (chain, draw, ...) array; NaN for a chain that diverged.
      sampler: the sampler's numeric arguments.
      tuned: the settings that the sampler chose, per chain.
      gradient_evaluations: per chain, with tuning, control variates and diagnostics.
      loss: L(w*). Exact for data given as arrays no longer than the run; otherwise the mean
        over the chains' batches.
      nbeta, localization: as used.
      settings: the static arguments.
    """

    llc: Scalar
    stderr: Scalar
    per_chain: Float[Array, " chain"]
    trace: Float[Array, "chain step"]
    ok: Bool[Array, ""]
    status: Int[Array, " chain"]
    diagnostics: Diagnostics
    observables: dict[str, PyTree]
    sampler: dict[str, Scalar]
    tuned: dict[str, Float[Array, " chain"]]
    gradient_evaluations: Int[Array, " chain"]
    loss: Scalar
    nbeta: Scalar
    localization: Scalar
    settings: FrozenDict[str, Any] = struct.field(pytree_node=False)

    @property
    def wbic(self) -> Scalar:
        """n E[L]. This is Watanabe's WBIC at the default nbeta, n / log n."""
        return float(self.settings["n"]) * (self.loss + self.llc / self.nbeta)

    @property
    def message(self) -> str:
        """What is wrong and which setting to change. Not available inside `jit`."""
        status = np.asarray(self.status)
        faults = [
            f"{Status(code).name} ({np.sum(status == code)} of {status.size} chains): "
            + Status(code).message
            for code in np.unique(status[status != Status.OK])
        ]
        return " ".join(faults) or Status.OK.message

    def check(self) -> "LLCResult":
        """Raise `RuntimeError` unless `ok`; otherwise return the result."""
        if not np.all(self.ok):
            raise RuntimeError(self.message)
        return self

    def metrics(self, prefix: str = "llc/") -> dict[str, float]:
        """Python scalars for a logger. "status" is the highest code among the chains."""
        scalars = {name: getattr(self, name) for name in ("llc", "stderr", "ok", "loss", "wbic")}
        scalars["status"] = np.max(self.status)
        for name, value in (scalars | vars(self.diagnostics)).items():
            scalars[name] = float(np.mean(value))
        return {prefix + name: value for name, value in scalars.items()}

    def __repr__(self) -> str:
        if isinstance(self.llc, jax.core.Tracer) or not isinstance(
            self.llc, jax.Array | np.ndarray
        ):
            return f"LLCResult(llc={self.llc!r}, ...)"
        if np.ndim(self.llc):
            return f"LLCResult(llc={self.llc}, stderr={self.stderr}, ok={self.ok})"
        faults = [Status(code).name for code in np.unique(self.status) if code]
        return (
            f"LLCResult(llc={self.llc:.5g} +- {self.stderr:.2g}, ok={bool(self.ok)}, "
            + (f"status={'|'.join(faults)}, " if faults else "")
            + f"localization={self.localization:.4g}, nbeta={self.nbeta:.4g}, "
            f"{self.trace.shape[0]} chains x {self.trace.shape[1]} steps)"
        )


def summarize(
    record: Record, target: Target, given: dict[str, Any], settings: FrozenDict[str, Any]
) -> LLCResult:
    """`given` holds the sampler's numeric arguments."""
    reference = target.reference
    shared = (reference.mean_loss, reference.finite, reference.evaluations)
    scalars = (target.nbeta, target.localization, target.loss.model.dimension)
    fields = _summarize(record, *shared, *scalars, given, burn_in=settings["burn_in"])
    return LLCResult(**fields, settings=settings)


@functools.partial(jax.jit, static_argnames="burn_in")
def _summarize(
    record: Record,
    mean_loss: Scalar | None,
    finite: Array,
    shared_evaluations: Scalar,
    nbeta: Scalar,
    localization: Scalar,
    dimension: Scalar,
    given: dict[str, Any],
    burn_in: int,
) -> dict[str, Any]:
    draws = record.trace[:, burn_in:]
    # An equilibrium trace is near dimension / 2 at most, so this is reached only on the way to inf.
    kept = (draws < 1e4 * (dimension + 10)).all(1) & jnp.isfinite(draws).all(1)
    kept &= jnp.isfinite(record.inspections.distance[:, -1])
    draws = jnp.where(kept[:, None], draws, 0)
    llc, stderr = draws.mean(1).mean(where=kept), diagnostics.standard_error(draws, kept)

    inspected = record.inspections
    mean = jax.tree.map(lambda x: x.mean(where=kept[:, None]), inspected)
    num_inspected = kept.sum() * inspected.descent.shape[1]
    descent_variance = inspected.descent.var(where=kept[:, None]) / jnp.maximum(
        num_inspected - 1, 1
    )
    found = Diagnostics(
        diagnostics.split_rhat(draws, kept),
        diagnostics.effective_sample_size(draws, kept),
        *diagnostics.drift(draws, kept),
        distance=inspected.distance[:, -1],
        acceptance=mean.acceptance,
        step_bias=mean.step_bias,
        noise_bias=mean.noise_bias,
        descent=mean.descent,
        descent_stderr=jnp.sqrt(descent_variance),
    )
    status = judge(llc, stderr, found, ~kept, finite & jnp.isfinite(record.baseline).all())

    def blank_diverged(x: Array) -> Array:
        rows = kept.reshape(-1, *[1] * (x.ndim - 1))
        return jnp.where(rows, x, jnp.nan) if jnp.issubdtype(x.dtype, jnp.floating) else x

    return {
        "llc": llc,
        "stderr": stderr,
        "per_chain": blank_diverged(draws.mean(1)),
        "trace": record.trace,
        "ok": (status == Status.OK).all(),
        "status": status,
        "diagnostics": found,
        "observables": jax.tree.map(blank_diverged, record.observables),
        "sampler": given,
        "tuned": record.tuned,
        "gradient_evaluations": (record.evaluations + shared_evaluations).astype(int),
        "loss": record.baseline.mean() if mean_loss is None else mean_loss,
        "nbeta": nbeta,
        "localization": localization,
    }
