"""A study, or a selection of one, read as results are."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from simplicity_jax._src.io.quantity import differences
from simplicity_jax._src.llc.judging.result import LLCResult


class Parts(NamedTuple):
    """The estimates of one model on one data set."""

    title: str
    names: list[str]
    llc: np.ndarray
    stderr: np.ndarray
    ok: np.ndarray
    regime: np.ndarray
    source: Any  # has their setting


def is_study(value: Any) -> bool:
    if hasattr(value, "dims") and not {"llc", "stderr", "ok"} <= set(
        getattr(value, "data_vars", ())
    ):
        raise TypeError("Pass a study with all its variables, as in study.sel(step=100).")
    return hasattr(value, "dims")


def parts_of(results: Any) -> Iterator[Parts]:
    """Of a dict of results, or of each step and data set of a study."""
    fields = Parts._fields[2:-1]
    if not is_study(results):
        if not isinstance(results, Mapping) or not results:
            raise TypeError("results must be a study, or come from llc_by_layer or llc_by_head.")
        check_one_setting(results)
        rows = [(x.llc, x.stderr, x.ok, regime_of(x)) for x in results.values()]
        columns = map(np.array, zip(*rows, strict=True))
        yield Parts("", list(map(str, results)), *columns, next(iter(results.values())))  # type: ignore[call-arg]
        return
    study = with_axes(results)
    for step, data in itertools.product(range(study.sizes["step"]), range(study.sizes["data"])):
        cells = study.isel(step=step, data=data)
        title = step_name(cells.step.item()) if "step" in cells.coords else ""
        title += (
            f" on {cells['data'].item()}" * (study.sizes["data"] > 1) if "data" in cells else ""
        )
        names = list(map(str, cells.part.values))
        yield Parts(title, names, *(cells[name].values for name in fields), study)  # type: ignore[call-arg]


def with_axes(study: Any) -> Any:
    """Those that a selection has dropped come back, with one entry."""
    return study.expand_dims([axis for axis in ("step", "part", "data") if axis not in study.dims])


def step_name(step: int | str) -> str:
    return step if isinstance(step, str) else f"step {step}"


def regime_of(result: Any) -> Any:
    """What has none counts as LOCAL, which gets no mark."""
    regime = getattr(result, "regime", None)
    return np.zeros(np.shape(getattr(result, "ok", 0)), int) if regime is None else regime


def check_one_setting(results: Mapping[Any, Any]) -> None:
    names = [name for name, result in results.items() if isinstance(result, LLCResult)]
    for name in names[1:]:
        if changed := differences(results[names[0]], results[name]):
            raise ValueError(
                f"{names[0]} and {name} differ in {', '.join(changed)}, so they are different "
                "quantities. Draw them apart, or measure all at one setting."
            )
