"""The call with no options, on networks early, midway and late in training."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

import simplicity_jax as sj
from benchmarks.common.options import validation_parser
from benchmarks.common.reports import Report, Results, finish
from benchmarks.common.store import Store
from benchmarks.common.tables import Table, judged, show
from benchmarks.common.trained import EVERY_NETWORK, train

STEPS = (10, 50, 800)
_trained = functools.lru_cache(1)(train)


def measure(name: str, stage: int, seed: int) -> Results:
    network = _trained(name, seed, STEPS)
    problem = network.loss_fn, network.checkpoints[stage], network.data
    result = sj.estimate_llc(jax.random.key(seed), *problem)
    print(f"{name}, step {STEPS[stage]}: {result}", flush=True)
    return judged(result) | {"network": name, "step": STEPS[stage], "gamma": str(result.gamma)}


def tables(results: Results) -> dict[str, Table]:
    def row(run: Results) -> list[Any]:
        found = run["gamma"], show(run), run["regime"], f"{run['raw_llc']:.3g}"
        return [run["network"], run["step"], f"{run['loss']:.2g}", *found, f"{run['gradients']:,}"]

    header = ["Network", "Step", "Loss", "Chosen gamma", "LLC", "Regime", "`raw_llc`", "Gradients"]
    return {"plain": Table(header, map(row, results["runs"]))}


REPORTS = [Report("plain", tables)]


def main(argv: Sequence[str]) -> None:
    arguments = validation_parser("plain", __doc__).parse_args(argv)
    store, seed = Store(arguments.out / "plain"), arguments.seed
    runs = [
        store.once(f"{seed}/{name}-{step}", measure, name, stage, seed)
        for name in EVERY_NETWORK
        for stage, step in enumerate(STEPS)
    ]
    finish(REPORTS[0], store, f"plain --seed {seed}", {"runs": runs}, arguments.publish)
