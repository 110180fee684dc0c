"""The LLC of a small transformer through training, at one calibrated setting, with two keys."""

import time
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

import simplicity_jax as sj
from benchmarks.common import induction
from benchmarks.common.options import validation_parser
from benchmarks.common.reports import Report, Results, finish
from benchmarks.common.store import Store
from benchmarks.common.tables import Table, judged, show


def measure(seed: int) -> Results:
    checkpoints, data = induction.train(seed)
    *others, last = checkpoints.values()

    def curve(key: jax.Array) -> list[Results]:
        return [
            judged(sj.estimate_llc(key, induction.loss_fn, model, data, **found.options))
            for model in checkpoints.values()
        ]

    key, started = jax.random.key(seed), time.perf_counter()
    found = sj.calibrate(key, induction.loss_fn, last, data, others=others)
    calibrating, first = time.perf_counter() - started, curve(key)
    seconds = {"calibrating": calibrating, "in all": time.perf_counter() - started}
    setting = {name: getattr(found, name) for name in ("gamma", "nbeta", "batch_size")}
    curves = [first, curve(jax.random.fold_in(key, 1))]
    return {"steps": list(checkpoints), "curves": curves, "setting": setting, "seconds": seconds}


def tables(results: Results) -> dict[str, Table]:
    def row(step: int, first: Results, second: Results) -> list[str]:
        gap = (second["llc"] - first["llc"]) / np.hypot(first["stderr"], second["stderr"])
        return [
            f"{step:,}",
            f"{first['loss']:.3f}",
            show(first),
            first["regime"],
            f"{show(second)} ({gap:+.1f} s.e.)",
            f"{first['raw_llc']:.1f}",
        ]

    header = ["Training step", "Loss", "LLC", "Regime", "With another key", "`raw_llc`"]
    chosen = [f"{x:,.0f}" for x in (*results["setting"].values(), *results["seconds"].values())]
    names = ["Relative gamma", "nbeta", "Batch", "Seconds to calibrate", "With one curve"]
    return {
        "induction": Table(header, map(row, results["steps"], *results["curves"])),
        "induction-setting": Table(names, [chosen]),
    }


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure, steps, curve = (
        Figure((6, 3.4), layout="constrained"),
        results["steps"],
        results["curves"][0],
    )
    ax, errors = figure.subplots(), [2 * run["stderr"] for run in curve]
    labels = {"llc": "llc: from the mode", "raw_llc": "raw_llc: from the weights, as published"}
    for name, label in labels.items():
        ax.errorbar(steps, [run[name] for run in curve], errors, marker="o", ms=4, label=label)
    ax.set(xscale="log", xlabel="training step", ylabel="LLC, with two standard errors")
    ax.set_xticks(steps, [f"{step:,}" for step in steps])
    ax.minorticks_off()
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)


REPORTS = [Report("induction", tables, plot)]


def main(argv: Sequence[str]) -> None:
    arguments = validation_parser("induction", __doc__).parse_args(argv)
    store, seed = Store(arguments.out / "induction"), arguments.seed
    found = store.once(str(seed), measure, seed)
    finish(REPORTS[0], store, f"induction --seed {seed}", found, arguments.publish)
