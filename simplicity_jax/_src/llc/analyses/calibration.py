"""What `calibrate` returns."""

from typing import Any

import numpy as np
from flax import struct
from jaxtyping import Shaped

from simplicity_jax._src.llc.judging.regime import MAX_SLOPE_ERROR, UNSURE, Regime
from simplicity_jax._src.llc.judging.status import Status
from simplicity_jax._src.llc.localization import Localization, Relative


class Calibration(struct.PyTreeNode):
    """Settings for `estimate_llc`, and the runs that they were chosen from.

    Attributes:
      gamma: the chosen strength of the localization; relative if `relative` is set.
      local_range: the least and the greatest gamma that was `LOCAL` for every model; or None.
      nbeta, batch_size, num_steps: as chosen.
      status: the `Status` code of the run of ordinary length that checked the choice.
      trials: a column for each of "model", "gamma", "nbeta", "num_steps", "llc", "stderr",
        "status", "regime", "temperature_slope", "slope_stderr", "relative_distance", "loss_share"
        and "gradient_evaluations", with a row for each run. Model 0 is `params`.
    """

    gamma: float
    local_range: tuple[float, float] | None
    nbeta: float
    status: int
    trials: dict[str, Shaped[np.ndarray, " trial"]]
    relative: bool = struct.field(pytree_node=False)
    batch_size: int = struct.field(pytree_node=False)
    num_steps: int = struct.field(pytree_node=False)

    @property
    def ok(self) -> bool:
        """Whether the setting is `LOCAL`. If none is, `options` holds the nearest."""
        return self.local_range is not None

    @property
    def localization(self) -> Localization:
        return Relative(self.gamma) if self.relative else self.gamma

    @property
    def options(self) -> dict[str, Any]:
        """For `estimate_llc(key, loss_fn, params, data, **options)`."""
        names = ("localization", "nbeta", "batch_size", "num_steps")
        return {name: getattr(self, name) for name in names}

    @property
    def message(self) -> str:
        if self.ok:
            fault = Status(self.status)
            checked = f" The run that checked it was {fault.name}: {fault.message}" if fault else ""
            return f"This setting is LOCAL for every model.{checked}"
        at_nbeta = np.isclose(self.trials["nbeta"], self.nbeta)

        def models(regime: Regime, on_side: np.ndarray) -> list[int]:
            rows = at_nbeta & on_side & (self.trials["regime"] == regime)
            return np.unique(self.trials["model"][rows]).tolist()

        gammas = self.trials["gamma"] / self.gamma
        flat = at_nbeta & (gammas < 3.3) & (self.trials["regime"] == Regime.CURVATURE_ONLY)
        is_unsure = np.any(self.trials["slope_stderr"][flat] > MAX_SLOPE_ERROR)
        return (
            f"No setting is LOCAL for every model. Around gamma = {self.gamma:.3g}, the chains of "
            f"models {models(Regime.FAR, gammas > 0.3)} leave the minimum, and those of models "
            f"{models(Regime.CURVATURE_ONLY, gammas < 3.3)} see only its curvature; model 0 is "
            "params. Pass nbeta='auto' or a larger nbeta, train for longer, or leave those out."
        ) + f" {UNSURE}" * bool(is_unsure)

    def check(self) -> "Calibration":
        """Raise `RuntimeError` unless `ok`; otherwise return the calibration."""
        if not self.ok:
            raise RuntimeError(self.message)
        return self

    def __repr__(self) -> str:
        found = "never LOCAL"
        if self.local_range is not None:
            found = "LOCAL from {:.3g} to {:.3g}".format(*self.local_range)
        gamma = f"relative({self.gamma:.3g})" if self.relative else f"{self.gamma:.3g}"
        return (
            f"Calibration(localization={gamma}, {found}, nbeta={self.nbeta:.4g}, "
            f"batch_size={self.batch_size}, num_steps={self.num_steps}, ok={self.ok})"
        )
