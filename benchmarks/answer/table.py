"""Time and gradients to an answer within 3%: the plain call, beside devinterp at its best step."""

import argparse
import collections
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.answer import parts, problems, references
from benchmarks.answer.problems import PROBLEMS
from benchmarks.answer.sweep import TOLERANCE
from benchmarks.common.files import StudyError
from benchmarks.common.options import positive
from benchmarks.common.reports import Report, Results, finish
from benchmarks.common.store import Store
from benchmarks.common.tables import Table, number
from benchmarks.speed.processes import in_new_process
from benchmarks.speed.session import command, open_store, timing_parser

PARTS = ("references", "sweeps", "times")
_TINY_SWEEP, _PROTOTYPE_BATCH = 300, 256


def _errors(row: Results) -> np.ndarray:
    found = np.array([number(run["raw_llc"]) for run in row["ours"]["runs"]])
    return found / row["reference"]["value"] - 1  # type: ignore[no-any-return]


def _times(row: Results) -> tuple[float, float]:
    """Of the first call, and the median of the later ones."""
    first, *later = (run["seconds"] for run in row["ours"]["runs"])
    return first, statistics.median(later or [math.nan])


def _seconds(row: Results, steps: int) -> float:
    """That devinterp takes for this many steps of all its chains."""
    return steps * row["sweep"]["num_chains"] * row["devinterp"]["step_seconds"]  # type: ignore[no-any-return]


def _problem(row: Results) -> list[Any]:
    reference = row["reference"]
    error = f" ± {reference['stderr']:,.2g}" if reference["stderr"] else ""
    flag = "" if reference["status"] == "OK" else f" ({reference['status']})"
    sizes = (f"{row[field]:,.0f}" for field in ("weights", "n", "gamma"))
    return [row["title"], *sizes, f"{reference['value']:,.5g}{error}{flag}", reference["source"]]


def _race(row: Results) -> list[Any]:
    times, found = _times(row), row["sweep"]
    theirs, bound = _seconds(row, found["steps"]), "" if found["reached"] else "over "
    errors = [run["error"] for run in found["runs"] if run["dropped"] != "diverged"]
    closest = min(errors, key=abs, default=math.nan)
    is_right = np.sqrt(np.mean(_errors(row) ** 2)) <= TOLERANCE
    return [
        row["title"],
        "{:.1f}, {:.2g}".format(*times),
        f"{row['traced_seconds']:.1f}",
        f"{theirs:,.1f}" if found["reached"] else f"never in {theirs:,.0f} ({closest:+.1%})",
        bound + ", ".join(f"{theirs / x:.1f}x" for x in times) if is_right else "ours missed",
        f"{_seconds(row, sum(run['steps'] for run in found['runs'])):,.0f}",
    ]


def _ours(row: Results) -> list[Any]:
    runs, reference, errors = row["ours"]["runs"], row["reference"], _errors(row)
    allowed = 2 * np.hypot([number(run["raw_stderr"]) for run in runs], reference["stderr"])
    statuses = collections.Counter(run["status"] for run in runs)
    return [
        row["title"],
        f"{errors.mean():+.1%}",
        f"{np.sqrt(np.mean(errors**2)):.1%}",
        f"{np.sum(abs(errors) * reference['value'] <= allowed)} of {len(runs)}",
        ", ".join(f"{count} {status}" for status, count in statuses.items()),
        "{batch_size}, {num_chains}".format(**runs[0]),
        *(f"{statistics.median(run[x] for run in runs):,.0f}" for x in ("steps", "gradients")),
    ]


def _theirs(row: Results) -> list[Any]:
    def outcome(run: Results) -> str:
        return f"{run['step_size']:g}: {run['error']:+.1%} at {run['steps']:,}"

    found, bound = row["sweep"], "" if row["sweep"]["reached"] else "over "
    gradients = found["steps"] * found["num_chains"]
    stable = [run for run in found["runs"] if run["dropped"] != "diverged"]
    return [
        row["title"],
        found["batch_size"],
        f"{found['step_size']:g}",
        f"{bound}{found['steps']:,}",
        f"{bound}{gradients:,}",
        f"{bound}{gradients * found['batch_size'] / 1e6:.2f}",
        "; ".join(map(outcome, stable[-3:])),
    ]


def tables(results: Results) -> dict[str, Table]:
    """Those for which the parts have been measured."""
    race = ["Ours: first and later call, s", "First inside `jit`, s", "devinterp, s"]
    race += ["devinterp / ours", "devinterp's sweep, s"]
    known = ["Weights", "Examples", "gamma", "Reference", "From"]
    work = ["Gradients", "Examples, millions"]
    ours = ["Mean error", "Root mean square", "Within 2 stderr", "Status", "Batch, chains"]
    ours += ["Median steps", "Median gradients"]
    theirs = ["Batch", "Best step", "Steps to 3%", *work, "Smallest steps: error at the last step"]
    layouts = {
        "answer": ("ours", race, _race),
        "answer-problems": ("reference", known, _problem),
        "answer-ours": ("ours", ours, _ours),
        "answer-devinterp": ("sweep", theirs, _theirs),
    }
    return {
        name: Table(["Problem", *header], map(cells, results["rows"]))
        for name, (needed, header, cells) in layouts.items()
        if all(needed in row for row in results["rows"])
    }


REPORTS = [Report("answer", tables)]


def measure(name: str, lasting: Store, times: Store, arguments: argparse.Namespace) -> Results:
    """A part needs those before it, and so measures them unless they are stored."""
    problem, tiny, folder = PROBLEMS[name], arguments.dry_run, lasting.folder
    problems.prepare(name, folder, None if tiny else arguments.data_dir)
    arrays = problems.load(name, folder)
    runs = [
        lasting.once(f"{name}/reference-{seed}", parts.reference, name, arrays, seed, tiny)
        for seed in problem.reference_seeds
    ]
    reference = references.pooled(runs)
    row: Results = {"title": problem.title, "weights": sum(w.size for w in arrays.weights)}
    row["n"] = arrays.n
    row |= {"gamma": problem.gamma, "nbeta": arrays.nbeta, "reference": reference}
    if {"sweeps", "times"} & set(arguments.parts):
        budget = _TINY_SWEEP if tiny else problem.sweep_steps
        row["sweep"] = found = parts.devinterp_sweep(
            name, arrays, lasting, reference["value"], budget
        )
    if "times" in arguments.parts:
        given = name, str(folder.absolute())
        keys = 2 if tiny else arguments.keys
        ours = in_new_process, parts.time_ours, *given, tiny, keys
        row["ours"] = times.once(f"{name}-ours-{keys}-keys", *ours)
        traced = in_new_process, parts.time_traced, *given, tiny
        row["traced_seconds"] = times.once(f"{name}-traced", *traced)
        if arguments.prototype:
            size = min(row["ours"]["runs"][0]["batch_size"], _PROTOTYPE_BATCH)
            first, *later = in_new_process(parts.time_prototype, *given, arguments.prototype, size)
            print(f"{name}: the prototype takes {first:.2f} s, then {statistics.median(later):.2f}")
        row["devinterp"] = times.once(
            f"{name}-devinterp",
            in_new_process,
            parts.time_devinterp,
            *given,
            found["step_size"],
            arguments.repeats,
        )
    return row


def main(argv: Sequence[str]) -> None:
    parser = timing_parser("answer", __doc__)
    parser.add_argument(
        "--parts", nargs="+", choices=PARTS, default=PARTS, help="only times is timed"
    )
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS)
    parser.add_argument(
        "--keys", type=positive, default=20, help="calls of ours, each with its own"
    )
    parser.add_argument("--prototype", help="also time the estimator in this Python file")
    parser.add_argument(
        "--data-dir", type=Path, default=Path("data"), help="holds cifar-10-batches-bin/"
    )
    arguments = parser.parse_args(argv)
    if arguments.publish and "times" not in arguments.parts:
        raise StudyError("Only a run with the part times can be published.")
    times, _ = open_store("answer", arguments)
    # No release of ours changes the problems, their answers or devinterp's chains.
    lasting = Store(arguments.out / "answer" / ("dry-run" if arguments.dry_run else "full"))
    rows = []
    for name in arguments.problems or PROBLEMS:
        rows.append(measure(name, lasting, times, arguments))
        print(f"{name}: done", flush=True)
    recorded = command("answer", arguments, "problems") + f" --keys {arguments.keys}"
    times.origins += [origin for origin in lasting.origins if origin not in times.origins]
    finish(REPORTS[0], times, recorded, {"rows": rows}, arguments.publish)
