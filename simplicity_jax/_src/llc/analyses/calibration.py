"""What `calibrate` returns."""

from typing import Any

import numpy as np
from flax import struct
from jaxtyping import Shaped

from simplicity_jax._src.llc.judging.advice import Spelling, as_argument
from simplicity_jax._src.llc.judging.regime import Regime
from simplicity_jax._src.llc.judging.status import Status
from simplicity_jax._src.llc.localization import Localization, Relative
from simplicity_jax._src.llc.schedule import ORDINARY_STEPS


class Calibration(struct.PyTreeNode):
    """Settings for `estimate_llc`, and the runs that they were chosen from.

    Attributes:
      gamma: the chosen strength of the localization; relative if `relative` is set.
      local_range: the least and the greatest gamma that was `LOCAL` for every model; or None.
      nbeta, batch_size: as chosen.
      num_steps: as given; None lets each estimate run until it is precise.
      status: the `Status` code of the last estimate that checked the choice.
      trials: a column for each of "model", "gamma", "nbeta", "num_steps", "llc", "stderr",
        "status", "regime", "prior_ratio", "relative_distance", "loss_share", "explored",
        "gradient_evaluations" and "is_check". Model 0 is `params`. A row is a rung of a walk,
        whose "llc" is a rough reading; or, where "is_check" is set, a full estimate.
    """

    gamma: float
    local_range: tuple[float, float] | None
    nbeta: float
    status: int
    trials: dict[str, Shaped[np.ndarray, " trial"]]
    relative: bool = struct.field(pytree_node=False)
    batch_size: int = struct.field(pytree_node=False)
    num_steps: int | None = struct.field(pytree_node=False)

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
        return self.explain(as_argument)

    def explain(self, spell: Spelling) -> str:
        if self.ok:
            fault = Status(self.status)
            checked = f" The run that checked it was {fault.name}: {fault.message}" if fault else ""
            return f"This setting is LOCAL for every model.{checked}"
        trials = self.trials
        verdicts = {}
        for row in np.flatnonzero(
            np.isclose(trials["nbeta"], self.nbeta) & (trials["gamma"] == self.gamma)
        ):
            status, regime = Status(trials["status"][row]), Regime(trials["regime"][row])
            verdicts[trials["model"][row].item()] = (
                status.name if status and not regime else regime.name
            )
        found = ", ".join(f"model {i} is {name}" for i, name in verdicts.items() if name != "LOCAL")
        is_unsettled = not {regime.name for regime in Regime if regime} & set(verdicts.values())
        change = (
            ("num_steps", 4 * (self.num_steps or ORDINARY_STEPS))
            if is_unsettled
            else ("nbeta", float(f"{10 * self.nbeta:.2g}"))
        )
        return (
            f"No setting is LOCAL for every model. At gamma = {self.gamma:.3g}, "
            f"{found or 'the runs disagree'}; model 0 is the first. Pass {spell(*change)}."
        )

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
