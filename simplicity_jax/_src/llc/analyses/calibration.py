"""What `calibrate` returns."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np
from flax import struct
from jaxtyping import Shaped

from simplicity_jax._src.io.quantity import as_written
from simplicity_jax._src.llc.judging.advice import Spelling, as_argument, dead_end, higher_nbetas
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
        """Whether the setting is `LOCAL` for all. If none is, `options` suits the most."""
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
    def local_nbeta(self) -> float:
        """A higher one that serves more models. Infinity if none did, and 0 if none was tried."""
        trials = self.trials
        is_local = (trials["status"] == Status.OK) | trials["is_check"]
        is_local &= trials["regime"] == Regime.LOCAL
        runs = zip(*(np.float32(trials[x]) for x in ("nbeta", "gamma", "model")), strict=True)
        verdicts = dict(zip(runs, is_local, strict=True))  # a check comes last, and overrules
        served = collections.Counter(run[:2] for run, verdict in verdicts.items() if verdict)
        best = min(served, key=lambda x: (-served[x], x[0]), default=[0])[0]
        if best > 2 * self.nbeta:
            return float(f"{best:.2g}")
        return np.inf if trials["nbeta"].max() > 2 * self.nbeta else 0

    @property
    def message(self) -> str:
        others = [f"others[{i}]" for i in range(self.trials["model"].max())]
        return self.explain(as_argument, ["params", *others])

    def explain(self, spell: Spelling, names: Sequence[str]) -> str:
        """`names` has one for each model."""
        if self.ok:
            fault = Status(self.status)
            checked = f" The run that checked it was {fault.name}: {fault.message}" if fault else ""
            return f"This setting is LOCAL for every model.{checked}"
        trials, verdicts = self.trials, {}
        for row in np.flatnonzero(
            np.isclose(trials["nbeta"], self.nbeta) & (trials["gamma"] == self.gamma)
        ):
            status, regime = Status(trials["status"][row]), Regime(trials["regime"][row])
            verdicts[names[trials["model"][row]]] = (
                status.name if status and not regime else regime.name
            )
        found = ", ".join(f"{name} is {x}" for name, x in verdicts.items() if x != "LOCAL")
        if 0 < self.local_nbeta < np.inf:
            advice = f"A higher nbeta serves more. Pass {spell('nbeta', self.local_nbeta)}."
        elif not {regime.name for regime in Regime if regime} & set(verdicts.values()):
            advice = f"Pass {spell('num_steps', 4 * (self.num_steps or ORDINARY_STEPS))}."
        elif self.local_nbeta:
            advice = dead_end(self.nbeta, self.local_nbeta, "them all")
        else:
            advice = f"Pass {spell('nbeta', higher_nbetas(self.nbeta)[0])}."
        return (
            f"No gamma is LOCAL for every model at nbeta {self.nbeta:.3g}. The best is "
            f"{as_written(self.gamma, self.relative)}, where {found or 'the runs disagree'}. "
            + advice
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
        gamma = as_written(self.gamma, self.relative)
        return (
            f"Calibration(localization={gamma}, {found}, nbeta={self.nbeta:.4g}, "
            f"batch_size={self.batch_size}, num_steps={self.num_steps}, ok={self.ok})"
        )
