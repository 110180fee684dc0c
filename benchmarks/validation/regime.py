"""Whether the regime is right, and what `calibrate` chooses, on networks of several kinds."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax

import simplicity_jax as sj
from benchmarks.common.options import validation_parser
from benchmarks.common.reports import Report, Results, finish
from benchmarks.common.store import Store
from benchmarks.common.tables import Table, judged, number, show
from benchmarks.common.trained import NETWORKS, Trained, train

GAMMAS = (1.0, 10.0, 100.0, 1e3, 1e4)
SHORT: dict[str, Any] = {"num_chains": 2, "num_steps": 1600, "thin": 40, "progress": False}
CALIBRATED = ("ReLU MLP", "CNN with BatchNorm", "transformer")
_WARMER = 2.0  # the second run's nbeta, over the first's
_CHANCE = 0.1
Row = dict[str, Any]


def _weights(variables: Any) -> Any:
    return variables["params"]


def described(result: sj.LLCResult) -> Row:
    return judged(result) | {
        "prior_ratio": float(result.diagnostics.prior_ratio),
        "share": float(result.diagnostics.loss_share),
        "accuracy": float(np.mean(result.observables["accuracy"])),
    }


def at_gamma(network: Trained, gamma: float, key: Any) -> Row:
    """The second verdict uses none of the three diagnostics."""
    params, watched = network.checkpoints[-1], {"accuracy": network.accuracy, "w": _weights}
    run = functools.partial(
        sj.estimate_llc, key, network.loss_fn, params, network.data, localization=gamma, **SHORT
    )
    first = run(observables=watched)
    second = run(observables=watched, nbeta=_WARMER * first.nbeta)
    last = jax.tree.map(lambda x: x[0, -1], first.observables["w"])
    moved = optax.tree.norm(optax.tree.sub(last, params["params"]))
    with np.errstate(invalid="ignore"):
        slope = np.log(np.float64(second.llc / first.llc)) / np.log(_WARMER)
    row = described(first) | {"gamma": gamma, "second_slope": slope}
    row["distance"] = float(moved / optax.tree.norm(params["params"]))
    far = row["distance"] > 1 or row["accuracy"] < (network.accuracy(params) + _CHANCE) / 2
    return row | {"verdict": "FAR" if far else "LOCAL" if slope <= 0.75 else "CURVATURE_ONLY"}


def calibrated(network: Trained, key: Any) -> Row:
    *others, params = network.checkpoints
    problem = network.loss_fn, params, network.data
    found = sj.calibrate(key, *problem, others=others, progress=False)
    watched, key = {"accuracy": network.accuracy}, jax.random.fold_in(key, 1)
    result = sj.estimate_llc(
        key, *problem, observables=watched, thin=50, progress=False, **found.options
    )
    # Where gamma dominates, the quadratic value is the Hessian's trace in these units.
    dominant: Any = {"localization": sj.relative(1e6 * found.gamma), "nbeta": found.nbeta}
    trace = sj.quadratic_llc(key, *problem, num_steps=2, num_probes=64, **dominant).llc
    ordinary = result.gradient_evaluations.sum()
    return described(result) | {
        "gamma": found.gamma,
        "range": found.local_range,
        "num_steps": result.trace.shape[1],
        "cost": float(found.trials["gradient_evaluations"].sum() / ordinary),
        "trace_formula": 1e6 * float(trace),
    }


def tables(results: Results) -> dict[str, Table]:
    def regime(name: str, row: Row) -> list[str]:
        slopes = (f"{number(row[field]):.2f}" for field in ("prior_ratio", "second_slope"))
        others = (f"{number(row[field]):.2f}" for field in ("distance", "share", "accuracy"))
        verdict = "" if row["verdict"] == row["regime"] else row["verdict"]
        return [name, f"{row['gamma']:,.0f}", show(row), *slopes, *others, row["regime"], verdict]

    def choice(name: str, row: Row) -> list[str]:
        return [
            name,
            f"{row['gamma']:g}",
            "{:g} to {:g}".format(*row["range"]) if row["range"] else "none",
            f"{row['num_steps']:,}",
            f"{row['cost']:.1f}",
            show(row),
            row["regime"],
            f"{row['accuracy']:.2f}",
            f"{row['trace_formula']:.3g}",
        ]

    first = ["Network", "gamma", "LLC", "Prior ratio", "Slope in nbeta", "Relative distance"]
    first += ["Loss share", "Accuracy", "Regime", "Second verdict, if other"]
    second = ["Network", "Relative gamma", "LOCAL for all five", "Steps", "Cost, in estimates"]
    second += ["LLC", "Regime", "Accuracy", "nbeta tr(H) / 2 gamma"]
    rows = (regime(name, row) for name, rows in results["regimes"].items() for row in rows)
    return {
        "regime": Table(first, rows),
        "calibration": Table(second, (choice(*x) for x in results["calibrations"].items())),
    }


REPORTS = [Report("regime", tables)]


def measure(store: Store, seed: int) -> Results:
    regimes, calibrations = {}, {}
    for i, name in enumerate(NETWORKS):
        network: Any = functools.cache(functools.partial(train, name, seed))
        key = jax.random.fold_in(jax.random.key(seed), i)

        def part(fn: Any, *args: Any, network: Any = network) -> Row:
            return fn(network(), *args)

        regimes[name] = [store.once(f"{seed}/{i}-{g:g}", part, at_gamma, g, key) for g in GAMMAS]
        if name in CALIBRATED:
            calibrations[name] = store.once(f"{seed}/{i}-calibrated", part, calibrated, key)
        print(f"{name}: done", flush=True)
    return {"regimes": regimes, "calibrations": calibrations}


def main(argv: Sequence[str]) -> None:
    arguments = validation_parser("regime", __doc__).parse_args(argv)
    store, seed = Store(arguments.out / "regime"), arguments.seed
    finish(REPORTS[0], store, f"regime --seed {seed}", measure(store, seed), arguments.publish)
