"""What `effective_degree` returns."""

from typing import Any

import jax
import numpy as np
from flax import struct
from flax.core import FrozenDict
from jaxtyping import Array, Bool, Float

from simplicity_jax._src.core.reporting import flat_metrics

ROUNDING_SHARE = 0.01  # of the degree. The true error is often twice the measured one
UNFITTED_SHARE = 0.25  # a ReLU's kink leaves 3% at the default degree
_UNFITTED = (
    "Polynomials of max_degree={} do not fit the outputs along the paths, so the effective degree "
    "is too low. Raise max_degree, and num_nodes to five times that."
)
_ROUNDED = (
    "Rounding errors inside apply_fn inflate the effective degree. Build the model with a wider "
    "dtype: float32 in place of bfloat16 or float16, and float64 in place of float32."
)
_NOT_FINITE = (
    "apply_fn returned NaN or infinity on some paths (see per_path). Check params and inputs, "
    "and that the model is defined between two examples."
)
ROWS_INTERACT = (
    "apply_fn gave one input different outputs depending on the rest of its batch, as Dropout "
    "and BatchNorm do in training mode. Call the model in evaluation mode (train=False, "
    "deterministic=True, use_running_average=True)."
)


class EDResult(struct.PyTreeNode):
    """An effective degree with its error and diagnostics. `vmap` adds leading axes to each array.

    Attributes:
      ed: The mean over paths.
      stderr: Its standard error over paths; NaN for a single path.
      per_path: The effective degree of each path.
      spectrum: Mean |c_k| for k = 0..max_degree, normalised if the degree is, so that
        `ed` is the sum of k * spectrum[k].
      tail_share: The part of `ed` that the top quarter of the degrees carries.
      ok: Whether every path was finite, the model treated its inputs independently, `rounding`
        is within 1% of `ed`, and `unfitted` within 25%.
      example_nodes: The positions a of the first path's nodes.
      example_outputs: What was fitted there, for the (up to four) outputs that vary most.
      example_coefficients: Their coefficients in `settings["basis"]`, as polynomials of 2a - 1.
      settings: The arguments that the value depends on.
      rounding: About how much the network's rounding errors add to a typical path's degree.
      unfitted: The least that degrees above `max_degree` would add to `ed`, from the residuals.
    """

    ed: Float[Array, ""]
    stderr: Float[Array, ""]
    per_path: Float[Array, " path"]
    spectrum: Float[Array, " degree"]
    tail_share: Float[Array, ""]
    ok: Bool[Array, ""]
    example_nodes: Float[Array, " node"]
    example_outputs: Float[Array, "node output"]
    example_coefficients: Float[Array, "degree output"]
    settings: FrozenDict[str, Any] = struct.field(pytree_node=False)
    rounding: Float[Array, ""] | float = np.nan  # older files have none
    unfitted: Float[Array, ""] | float = np.nan

    def check(self) -> "EDResult":
        """Raise `RuntimeError` with the cause unless `ok`. Call it outside `jit`."""
        if not np.all(self.ok):
            raise RuntimeError(failure(self))
        return self

    def metrics(self, prefix: str = "ed/") -> dict[str, Any]:
        """Floats for a logger, or under `jit` arrays."""
        names = ("ed", "stderr", "tail_share", "ok")
        return flat_metrics(prefix, {name: getattr(self, name) for name in names})

    def __repr__(self) -> str:
        shown = ("num_paths", "num_nodes", "max_degree", "normalize", "basis", "pca")
        settings = ", ".join(f"{name}={self.settings.get(name)!r}" for name in shown)
        if isinstance(self.ed, jax.core.Tracer) or not isinstance(self.ed, jax.Array | np.ndarray):
            return f"EDResult(ed={self.ed!r}, {settings})"
        ed, stderr = (
            np.array2string(np.asarray(value), formatter={"float_kind": style.format})
            for value, style in ((self.ed, "{:.4g}"), (self.stderr, "{:.2g}"))
        )
        return f"EDResult(ed={ed} +/- {stderr}, ok={np.asarray(self.ok)}, {settings})"


def failure(result: EDResult) -> str:
    """Why a result is not ok."""
    if not np.isfinite(result.ed).all():
        return _NOT_FINITE
    if np.any(result.unfitted > np.maximum(UNFITTED_SHARE * result.ed, 10 * result.rounding)):
        return _UNFITTED.format(result.settings["max_degree"])  # and not for rounding alone
    return _ROUNDED if np.any(result.rounding > ROUNDING_SHARE * result.ed) else ROWS_INTERACT
