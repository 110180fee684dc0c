"""The LLCs of many models, from one `sj.study`, as records for a result file."""

import collections
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jaxtyping import PyTree

import simplicity_jax as sj
from benchmarks.common.files import StudyError
from benchmarks.common.study import Metrics, Study

TOLERANCE = 0.05  # the standard error that the status asks for by default
HEADINGS = ["Relative gamma", "nbeta", "Batch", "Regimes", "Statuses"]
MISSING: Metrics = dict.fromkeys(("llc", "estimate", "stderr", "seconds"))
MISSING |= {"status": "no result", "regime": "none"}


def estimate_all(
    study: Study, name: str, loss_fn: Callable[..., Any], models: Mapping[str, PyTree], data: PyTree
) -> tuple[Metrics, dict[str, Metrics]]:
    """The setting, and a record for each model. Its "llc" is None unless the estimate is ok."""
    if not models:
        raise StudyError("Every model diverged in training. Lower the learning rates.")
    options: Any = {"num_steps": study.scale.chain_steps, "tolerance": TOLERANCE}
    options["path"] = study.folder / f"{name}-llcs"
    with warnings.catch_warnings(action="ignore"):  # the statuses and the regimes are kept
        found = sj.study(jax.random.key(1), loss_fn, dict(models), data, **options)

    def record(cell: Any) -> Metrics:
        if cell.failed:
            return MISSING
        return {
            "llc": float(cell.llc) if cell.ok else None,
            "estimate": float(cell.llc),
            "stderr": float(cell.stderr),
            "seconds": float(cell.seconds),
            "status": sj.Status(int(cell.status)).name,
            "regime": sj.Regime(int(cell.regime)).name,
        }

    records = {model: record(found.sel(step=model).squeeze()) for model in models}
    counts = {
        field: collections.Counter(x[field] for x in records.values()).most_common()
        for field in ("regime", "status")
    }
    return found.attrs | counts, records


def summary(setting: Metrics) -> list[str]:
    """The cells under `HEADINGS`."""
    return [
        f"{setting['localization']:g}",
        f"{setting['nbeta']:.0f}",
        str(setting["batch_size"]),
        *(", ".join(f"{n} {name}" for name, n in setting[x]) for x in ("regime", "status")),
    ]
