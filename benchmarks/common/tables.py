"""Markdown tables, and the cells that several of them share."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

import simplicity_jax as sj
from simplicity_jax._src.llc.judging.status import gravest


class Table(NamedTuple):
    header: Sequence[str]
    rows: Iterable[Sequence[Any]]


def markdown(table: Table) -> str:
    header, *rows = (f"| {' | '.join(map(str, row))} |" for row in (table.header, *table.rows))
    return "\n".join([header, "|" + "---|" * len(table.header), *rows])


def number(value: float | None) -> float:
    """JSON's null, from a run that diverged, as NaN."""
    return np.nan if value is None else value


def share(hits: Sequence[bool]) -> str:
    return f"{sum(hits)} of {len(hits)}" + (f" ({np.mean(hits):.0%})" if hits else "")


def brief(result: sj.LLCResult) -> dict[str, Any]:
    return {
        "llc": float(result.llc),
        "stderr": float(result.stderr),
        "status": gravest(result.status).name,
        "gradients": int(result.gradient_evaluations.max()),
    }


def judged(result: sj.LLCResult) -> dict[str, Any]:
    regime = sj.Regime(np.asarray(result.regime).item()).name
    others = {"raw_llc": float(result.raw_llc), "loss": float(result.loss), "regime": regime}
    return brief(result) | others


def show(run: dict[str, Any]) -> str:
    if run["llc"] is None:
        return str(run["status"])
    flag = "" if run["status"] == "OK" else f" ({run['status']})"
    return f"{run['llc']:.4g} ± {number(run['stderr']):.2g}{flag}"
