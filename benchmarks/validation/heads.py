"""A study of a small transformer's heads at two checkpoints, and one head against NUTS."""

from collections.abc import Sequence
from typing import Any

import jax

import simplicity_jax as sj
from benchmarks.common import induction
from benchmarks.common.options import validation_parser
from benchmarks.common.reports import Report, Results, finish
from benchmarks.common.store import Store
from benchmarks.common.tables import Table, judged, show

STEPS = (400, 3200)
NUTS_ROWS = 256  # each of its gradients reads them all
RUNS: dict[str, dict[str, Any]] = {
    "NUTS": {"sampler": sj.samplers.nuts(), "num_chains": 2, "num_steps": 800, "burn_in": 200},
    "default, batch 32": {"batch_size": 32},
}


def every_head(seed: int, store: Store) -> Results:
    checkpoints, data = induction.train(seed)
    models = {step: checkpoints[step] for step in STEPS}
    found = sj.study(
        jax.random.key(seed), induction.loss_fn, models, data, by="head", path=store.folder / "run"
    )
    cells = found[["llc", "stderr", "status", "regime", "seconds"]].to_dataframe().reset_index()
    return {"cells": cells.to_dict("records"), "setting": found.attrs}


def one_head(seed: int, run: str) -> Results:
    checkpoints, data = induction.train(seed)
    model = checkpoints[STEPS[-1]]
    options: Any = RUNS[run] | {
        "mask": sj.attention_head(model, "second/heads", 0),
        "nbeta": 2000.0,
    }
    problem = induction.loss_fn, model, data[:NUTS_ROWS]
    gamma = sj.relative(100.0)
    return judged(sj.estimate_llc(jax.random.key(seed), *problem, localization=gamma, **options))


def tables(results: Results) -> dict[str, Table]:
    heads: dict[str, list[str]] = {}
    for cell in results["cells"]:
        run = cell | {"status": sj.Status(cell["status"]).name}
        heads.setdefault(cell["part"], []).append(f"{show(run)}, {sj.Regime(cell['regime']).name}")
    rivals = ([name, show(run), f"{run['raw_llc']:.4g}"] for name, run in results["runs"].items())
    return {
        "heads": Table(
            ["Head", *(f"Step {step:,}" for step in STEPS)], ([k, *v] for k, v in heads.items())
        ),
        "heads-nuts": Table(["Sampler", "LLC", "`raw_llc`"], rivals),
    }


REPORTS = [Report("heads", tables)]


def main(argv: Sequence[str]) -> None:
    arguments = validation_parser("heads", __doc__).parse_args(argv)
    seed = arguments.seed
    store = Store(arguments.out / "heads" / str(seed))
    runs = {run: store.once(f"one-{i}", one_head, seed, run) for i, run in enumerate(RUNS)}
    found = store.once("every", every_head, seed, store) | {"runs": runs}
    finish(REPORTS[0], store, f"heads --seed {seed}", found, arguments.publish)
