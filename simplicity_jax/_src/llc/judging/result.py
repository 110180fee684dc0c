"""The result that users read."""

from typing import Any

import jax
import numpy as np
from flax import struct
from flax.core import FrozenDict
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from simplicity_jax._src.core.checks import Scalar
from simplicity_jax._src.core.reporting import flat_metrics
from simplicity_jax._src.llc.judging.regime import MAX_SLOPE_ERROR, UNSURE, Regime
from simplicity_jax._src.llc.judging.status import Diagnostics, Status


class Census(struct.PyTreeNode):
    """Two facts about each array of `params`."""

    moved: Bool[ArrayLike, " array"]
    finite_gradient: Bool[Array, " array"]
    names: tuple[str, ...] = struct.field(pytree_node=False)

    def where(self, flags: Bool[ArrayLike, "... array"]) -> tuple[str, ...]:
        anywhere = np.reshape(flags, (-1, len(self.names))).sum(0)
        return tuple(name for name, flag in zip(self.names, anywhere, strict=True) if flag)


class LLCResult(struct.PyTreeNode):
    """An estimate of the local learning coefficient. Under `vmap` every array gains an axis.

    Attributes:
      llc: the mean of the trace after burn-in, over the chains that did not diverge.
      stderr: its standard error.
      per_chain: each chain's own mean; NaN where it diverged.
      trace: nbeta (L(w) - L(w*)) at every step, burn-in included.
      ok: whether every chain has the status `Status.OK`.
      status: a `Status` code per chain.
      regime: a `Regime` code for what the estimate means; None in a file from before it existed.
      diagnostics: the evidence behind the status and the regime.
      observables: name to (chain, draw, ...) array; NaN for a chain that diverged.
      sampler: the sampler's numeric arguments.
      tuned: the settings that the sampler chose, per chain.
      gradient_evaluations: per chain, with tuning, control variates and diagnostics.
      loss: L(w*). Exact for data given as arrays no longer than the run; otherwise the mean
        over the chains' batches.
      nbeta, localization: as used. `settings["relative"]` is set for a relative localization.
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
    census: Census | None = None
    regime: Int[Array, ""] | None = None

    @property
    def moved(self) -> tuple[str, ...] | None:
        """The paths of the arrays that the chains moved; None in a file of format version 1."""
        return self.census.where(self.census.moved) if self.census else None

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
        if self.census and Status.NON_FINITE_GRADIENT in status:
            faults.append(f"Arrays: {list(self.census.where(~self.census.finite_gradient))}.")
        if self.settings.get("relative") and self.moved == ():
            return " ".join([*faults, "Nothing moved: these arrays are zero, and so have no size."])
        regimes = () if self.regime is None else np.asarray(self.regime)[np.isfinite(self.llc)]
        if faults and np.any(regimes):
            faults.append("Such a fault can distort the regime, which reads")
        faults += [f"{Regime(x).name}: {Regime(x).message}" for x in np.unique(regimes) if x]
        is_flat = np.asarray(self.regime) == Regime.CURVATURE_ONLY
        if np.any(is_flat & (np.asarray(self.diagnostics.slope_stderr) > MAX_SLOPE_ERROR)):
            faults.append(UNSURE)
        return " ".join(faults) or Status.OK.message

    def check(self) -> "LLCResult":
        """Raise `RuntimeError` unless `ok`; otherwise return the result."""
        if not np.all(self.ok):
            raise RuntimeError(self.message)
        return self

    def metrics(self, prefix: str = "llc/") -> dict[str, float]:
        """Python scalars for a logger. "status" is the highest code among the chains.

        A grid or another batch of results gives one entry per point, as in "llc/llc[2,0,1]".
        """
        names = ["llc", "stderr", "ok", "loss", "wbic"]
        names += ["nbeta", "localization"] if np.ndim(self.llc) else []
        names += [] if self.regime is None else ["regime"]
        scalars = {name: getattr(self, name) for name in names}
        scalars |= {"status": np.max(self.status, -1), **vars(self.diagnostics)}
        return flat_metrics(prefix, scalars | {"distance": np.mean(scalars["distance"], -1)})

    def __repr__(self) -> str:
        if isinstance(self.llc, jax.core.Tracer) or not isinstance(
            self.llc, jax.Array | np.ndarray
        ):
            return f"LLCResult(llc={self.llc!r}, ...)"
        if np.ndim(self.llc):
            shown = ("llc", "stderr", "ok", "regime")
            return f"LLCResult({', '.join(f'{name}={getattr(self, name)}' for name in shown)})"
        gamma = f"{self.localization:.4g}"
        gamma = f"relative({gamma})" if self.settings.get("relative") else gamma
        faults, moved = [Status(code).name for code in np.unique(self.status) if code], self.moved
        return (
            f"LLCResult(llc={self.llc:.5g} +- {self.stderr:.2g}, ok={bool(self.ok)}, "
            + (f"status={'|'.join(faults)}, " if faults else "")
            + ("" if self.regime is None else f"regime={Regime(int(self.regime)).name}, ")
            + (
                f"moved {len(moved)} of {len(self.census.names)} arrays, "
                if moved is not None and self.census
                else ""
            )
            + f"localization={gamma}, nbeta={self.nbeta:.4g}, "
            f"{self.trace.shape[0]} chains x {self.trace.shape[1]} steps)"
        )
