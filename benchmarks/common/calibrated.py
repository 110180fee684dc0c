"""The LLCs of many models at one calibrated setting, since only such values can be compared."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

import simplicity_jax as sj
from benchmarks.common.files import StudyError
from benchmarks.common.study import Metrics
from benchmarks.common.tables import judged


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChainScale:
    num_chains: int = 2
    chain_steps: int
    chain_batch_size: int
    calibration_steps: int = 4000  # of the search's long run


@dataclasses.dataclass(frozen=True)
class Chains:
    """Every model gets the same key, so the same batches and noise. The search has another."""

    scale: ChainScale
    loss_fn: Callable[..., Any]
    data: PyTree

    def calibrate(self, models: Sequence[PyTree]) -> Metrics:
        if not models:
            raise StudyError("Every model diverged in training. Lower the learning rates.")
        options = self._options(self.scale.calibration_steps)
        with warnings.catch_warnings(action="ignore"):  # the range is kept
            found = sj.calibrate(
                jax.random.key(0), self.loss_fn, models[0], self.data, others=models[1:], **options
            )
        return {"gamma": found.gamma, "nbeta": found.nbeta, "local_range": found.local_range}

    def estimate(self, calibration: Metrics, model: PyTree) -> Metrics:
        options = self._options(self.scale.chain_steps) | quantity(calibration)
        with warnings.catch_warnings(action="ignore"):  # the status and the regime are kept
            result = sj.estimate_llc(jax.random.key(1), self.loss_fn, model, self.data, **options)
        return judged(result)

    def _options(self, num_steps: int) -> dict[str, Any]:
        return {
            "num_steps": num_steps,
            "num_chains": self.scale.num_chains,
            "batch_size": self.scale.chain_batch_size,
            "progress": False,
        }


def quantity(calibration: Metrics) -> dict[str, Any]:
    return {"localization": sj.relative(calibration["gamma"]), "nbeta": calibration["nbeta"]}


HEADINGS = ["Relative gamma", "nbeta", "`LOCAL` in the search", "Regimes", "Statuses"]


def summary(calibration: Metrics, estimates: Sequence[Metrics]) -> list[str]:
    """The cells under `HEADINGS`."""

    def counts(field: str) -> str:
        names, numbers = np.unique([run[field] for run in estimates], return_counts=True)
        return ", ".join(f"{numbers[i]} {names[i]}" for i in np.argsort(-numbers, kind="stable"))

    found = calibration["local_range"]
    local = "{:g} to {:g}".format(*found) if found else "not for all models at once"
    settings = f"{calibration['gamma']:g}", f"{calibration['nbeta']:.0f}"
    return [*settings, local, counts("regime"), counts("status")]
