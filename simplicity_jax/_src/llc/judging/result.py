"""The result that users read."""

from typing import Any

import jax
import numpy as np
from flax import struct
from flax.core import FrozenDict
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from simplicity_jax._src.core.checks import Scalar
from simplicity_jax._src.core.reporting import flat_metrics
from simplicity_jax._src.io.quantity import as_written
from simplicity_jax._src.llc.judging.advice import explain
from simplicity_jax._src.llc.judging.regime import Regime
from simplicity_jax._src.llc.judging.statistics import resample
from simplicity_jax._src.llc.judging.status import Diagnostics, Status
from simplicity_jax._src.llc.localization import Localization, Relative


class ArrayFlags(struct.PyTreeNode):
    """Facts about each array of `params`."""

    moved: Bool[ArrayLike, " array"]
    finite_gradient: Bool[Array, " array"]
    forceless: Bool[Array, " array"]
    names: tuple[str, ...] = struct.field(pytree_node=False)

    def where(self, flags: Bool[ArrayLike, "... array"]) -> tuple[str, ...]:
        anywhere = np.reshape(flags, (-1, len(self.names))).sum(0)
        return tuple(name for name, flag in zip(self.names, anywhere, strict=True) if flag)


class LLCResult(struct.PyTreeNode):
    """An estimate of the local learning coefficient. Under `vmap` every array gains an axis.

    Attributes:
      llc: the mean of the trace after burn-in, over the chains that did not diverge. Steps
        count by `step_weights`.
      raw_llc: the same, measured from L(w*) as published, whatever the baseline.
      stderr: the standard error of `llc`.
      per_chain: each chain's own mean; NaN where it diverged.
      trace: nbeta (L(w) - `baseline_loss`) at every step, burn-in included, less its known noise.
        Under `jit` it is as long as the longest run allowed, and NaN after the end.
      step_weights: each step's share of its chain's mean: zero in burn-in, and then in
        proportion to the time that the step covers.
      ok: whether every chain has the status `Status.OK`.
      status: a `Status` code per chain.
      regime: a `Regime` code for what the estimate means; None in a file from before it existed.
      diagnostics: the evidence behind the status and the regime.
      observables: name to (chain, draw, ...) array; NaN for a chain that diverged. The draws
        lie evenly in time, at `draw_steps`, so they count alike.
      at_baseline: name to the observable's value at the mode, or at w*.
      plan: what the library chose: "batch_size", "control_variates", "exact_pass", "devices" and
        "chains_at_once"; and "dimension", the number of moving weights.
      sampler: the sampler's numeric arguments.
      tuned: the settings that the sampler chose, per chain.
      gradient_evaluations: per chain, with its share of all that the chains have in common.
      loss: L(w*), on all the data if `plan["exact_pass"]`, and else on a sample.
      nbeta, localization: as used.
      relative: whether `localization` is in units of each array's size.
      settings: the static arguments.
      local_nbeta: where the call chose gamma and none is `LOCAL`, an nbeta at which one is.
        Infinity if none was found, 0 if none was sought, and NaN if gamma was given.
    """

    llc: Scalar
    raw_llc: Scalar
    stderr: Scalar
    per_chain: Float[Array, " chain"]
    trace: Float[Array, "chain step"]
    step_weights: Float[Array, "chain step"]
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
    relative: Bool[Array, ""]
    at_baseline: dict[str, PyTree]
    plan: dict[str, Int[Array, ""]]
    settings: FrozenDict[str, Any] = struct.field(pytree_node=False)
    census: ArrayFlags | None = None
    regime: Int[Array, ""] | None = None
    local_nbeta: Scalar | float = np.nan

    @property
    def moved(self) -> tuple[str, ...] | None:
        """The paths of the arrays that the chains moved; None in a file of format version 1."""
        return self.census.where(self.census.moved) if self.census else None

    @property
    def gamma(self) -> Localization:
        """The `localization` argument that gives this setting again."""
        if isinstance(self.relative, jax.core.Tracer):
            return Relative(self.localization, self.relative)
        strength = float(str(np.ravel(self.localization)[0]))  # as it was written
        return Relative(strength) if np.all(self.relative) else strength

    @property
    def wbic(self) -> Scalar:
        """n E[L]. This is Watanabe's WBIC at the default nbeta, n / log n."""
        return float(self.settings["n"]) * (self.loss + self.raw_llc / self.nbeta)

    @property
    def raw_stderr(self) -> Scalar:
        """The standard error of `raw_llc`."""
        drop = self.diagnostics.drop_stderr * (self.settings["baseline"] == "mode")
        return (self.stderr**2 + drop**2) ** 0.5

    @property
    def wbic_stderr(self) -> Scalar:
        variance = self.diagnostics.loss_stderr**2 + (self.raw_stderr / self.nbeta) ** 2
        return float(self.settings["n"]) * variance**0.5

    @property
    def kept_steps(self) -> range:
        """Those that the estimate is from. Not available inside `jit`."""
        steps = np.flatnonzero(np.any(self.step_weights, 0)).tolist()
        if not steps:  # every chain diverged
            return range(self.settings["burn_in"], self.settings["num_steps"])
        return range(steps[0], steps[-1] + 1)

    @property
    def draw_steps(self) -> Int[np.ndarray, "chain draw"]:
        """The step of each draw. A long step can repeat, and a short one be left out."""
        steps = np.array(self.kept_steps[:: self.settings["thin"]])
        with np.errstate(invalid="ignore"):
            return steps[resample(np.asarray(self.step_weights)[:, steps])]

    @property
    def baseline_loss(self) -> Scalar:
        """The loss that the estimate is measured from: L(m), or L(w*)."""
        return self.loss - (self.llc - self.raw_llc) / self.nbeta

    @property
    def message(self) -> str:
        """What is wrong, and what to change. Not available inside `jit`."""
        return explain(self)

    def check(self) -> "LLCResult":
        """Raise `RuntimeError` unless `ok`; otherwise return the result."""
        if not np.all(self.ok):
            raise RuntimeError(self.message)
        return self

    def metrics(self, prefix: str = "llc/") -> dict[str, Any]:
        """Floats for a logger, or under `jit` arrays. "status" is the chains' highest code.

        A grid or another batch of results gives one entry per point, as in "llc/llc[2,0,1]".
        """
        names = ["llc", "raw_llc", "stderr", "ok", "loss", "wbic"]
        names += ["nbeta", "localization"] if np.ndim(self.llc) else []
        names += [] if self.regime is None else ["regime"]
        scalars = {name: getattr(self, name) for name in names}
        scalars |= {"status": self.status.max(-1), **self.diagnostics.by_name()}
        return flat_metrics(prefix, scalars | {"distance": scalars["distance"].mean(-1)})

    def __repr__(self) -> str:
        if isinstance(self.llc, jax.core.Tracer) or not isinstance(
            self.llc, jax.Array | np.ndarray
        ):
            return f"LLCResult(llc={self.llc!r}, ...)"
        if np.ndim(self.llc):
            shown = ("llc", "stderr", "ok", "regime")
            return f"LLCResult({', '.join(f'{name}={getattr(self, name)}' for name in shown)})"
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
            + ("" if self.settings["baseline"] == "mode" else "baseline=start, ")
            + f"localization={as_written(self.localization, self.relative)}, "
            f"nbeta={self.nbeta:.4g}, {self.trace.shape[0]} chains x {self.kept_steps.stop} steps)"
        )
