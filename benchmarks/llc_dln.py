"""Samplers against Aoyagi's values on deep linear networks. Finished teachers are skipped."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import simplicity_jax as sj
from benchmarks.common.measurements import parser_for, print_table, stored
from simplicity_jax._src.cli import report
from simplicity_jax._src.dln.suite import Row, Trial, read_rows, relative_error, run_trials
from simplicity_jax._src.dln.teachers import CLASSES, squared_error

SMALL = ("1k", "10k")
CERTIFIED = ("deepest", "smooth")
COMPARED = 5  # teachers in each row but the default's on certified teachers
RMSPROP_STEPS = (3e-8, 3e-7, 3e-6)
DEFAULT_RUNS = (250, 500, 1000)
SGLD_RUNS = (2500, 5000, 10_000, 20_000, 40_000, 80_000)
HEADER = ["Class", "Teachers", "Sampler", "Count", "Median error", "Worst", "Within 6%"]
HEADER += ["Diverged", "ok", "Pairs in order", "Gradients"]


def summary(rows: Sequence[Row], teachers: str, sampler: str) -> list[Any]:
    errors = np.abs([relative_error(row) for row in rows])
    pairs = [(a, b) for a, b in itertools.permutations(rows, 2) if a["theory"] < b["theory"]]
    in_order = [None not in (a["llc"], b["llc"]) and a["llc"] < b["llc"] for a, b in pairs]
    return [
        rows[0]["trial"]["size_class"],
        teachers,
        sampler,
        len(rows),
        f"{np.median(errors):.1%}",
        f"{errors.max():.1%}",
        (errors <= 0.06).sum(),
        np.isinf(errors).sum(),
        sum(row["status"] == "OK" for row in rows),
        f"{np.mean(in_order):.0%}",
        f"{max(row['gradient_evaluations'] for row in rows):,}",
    ]


def teachers(store: Path, first: Trial, count: int) -> list[Row]:
    trials = [dataclasses.replace(first, index=index) for index in range(count)]
    return list(run_trials(trials, store, progress=False))


def certified(out: Path, seed: int) -> None:
    def rows() -> Iterator[list[Any]]:
        for name, family in itertools.product((*SMALL, "100k"), CERTIFIED):
            first = Trial(name, family, seed, num_steps=None if name in SMALL else 2000)
            found = teachers(out / "certified.json", first, 20 if name in SMALL else 5)
            yield summary(found, family, "default")

    print_table(HEADER, rows())


def rivals(out: Path, seed: int) -> None:
    store = out / "rivals.json"

    def tuning_error(first: Trial) -> float:
        found = teachers(store, dataclasses.replace(first, seed=0), 1)
        return float(np.mean(np.abs([relative_error(row) for row in found])))

    def rows() -> Iterator[list[Any]]:
        for name, family in itertools.product(SMALL, CERTIFIED):
            sgld = Trial(name, family, seed, sampler="sgld")
            yield summary(teachers(store, sgld, COMPARED), family, "paper's SGLD")
            grid = [Trial(name, family, seed, 0, "rmsprop-sgld", size) for size in RMSPROP_STEPS]
            best = min(grid, key=tuning_error)
            yield summary(
                teachers(store, best, COMPARED), family, f"RMSProp-SGLD {best.step_size:g}"
            )

    print_table(HEADER, rows())


def at_sgd_minimum(trial: Trial) -> Row:
    """A student of the teacher's shape, trained from a random start."""
    teacher = trial.teacher()
    _, data = teacher.regression(jax.random.key(trial.index), CLASSES[trial.size_class].n)
    keys = jax.random.split(jax.random.key(trial.seed), len(teacher.layers))
    xavier = jax.nn.initializers.xavier_normal()
    layers = [xavier(key, w.shape) for key, w in zip(keys, teacher.layers, strict=True)]
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.005, momentum=0.95))

    @jax.jit
    def train(layers: Any, data: Any, rows: Any) -> Any:
        def step(carry: Any, rows: Any) -> tuple[Any, None]:
            batch = jax.tree.map(lambda x: x[rows], data)
            gradient = jax.grad(lambda w: squared_error(w, batch).mean())(carry[0])
            updates, state = optimizer.update(gradient, carry[1])
            return (optax.apply_updates(carry[0], updates), state), None

        return jax.lax.scan(step, (layers, optimizer.init(layers)), rows)[0][0]

    rows = np.random.default_rng(trial.seed).integers(len(data[0]), size=(20_000, 64))
    result = trial.estimate(teacher, train(layers, data, rows), progress=False)
    return trial.describe(teacher, result) | {"loss": float(result.loss)}


def uncertified(out: Path, seed: int) -> None:
    def against_aoyagi(row: Row) -> Row:
        value, _ = sj.dln.learning_coefficient(row["widths"], min(row["layer_ranks"]))
        return row | {"theory": float(value)}

    def against_jacobian(row: Row) -> Row:
        return row | {"theory": float(sj.dln.jacobian_bound(row["widths"], row["layer_ranks"]))}

    def rows() -> Iterator[list[Any]]:
        for name in SMALL:
            found = teachers(out / "paper.json", Trial(name, "paper", seed), COMPARED)
            yield summary(found, "paper, against the larger bound", "default")
            yield summary([*map(against_aoyagi, found)], "paper, against Aoyagi", "default")
            bounded = [row for row in map(against_jacobian, found) if row["theory"]]
            yield summary(bounded, "paper, against a nonzero Jacobian bound", "default")
            trials = [Trial(name, "smooth", seed, index) for index in range(COMPARED)]
            found = [
                stored(out / f"sgd-{name}-{seed}-{t.index}.json", at_sgd_minimum, t) for t in trials
            ]
            yield summary(found, "SGD minima, against Aoyagi", "default")

    print_table(HEADER, rows())


def cost(trial: Trial) -> dict[str, Any]:
    """A run's trace, as errors against theory, and its CPU time once compiled."""
    teacher = trial.teacher()
    run = functools.partial(trial.estimate, teacher, progress=False)
    run()
    started = time.process_time()
    result = run()
    seconds = time.process_time() - started
    errors = np.asarray(result.trace[0]) / float(teacher.theory) - 1
    # SGLD has no schedule, so a prefix of its trace is a shorter run.
    prefixes = {n: float(errors[n * 9 // 10 : n].mean()) for n in SGLD_RUNS if n <= len(errors)}
    error = float(result.llc) / float(teacher.theory) - 1
    return {"error": error, "prefix_errors": prefixes, "seconds": seconds}


def time_to_accuracy(out: Path, seed: int) -> None:
    def runs(sampler: str, steps: int) -> list[dict[str, Any]]:
        trials = [
            Trial("1k", "deepest", seed, i, sampler, num_steps=steps) for i in range(COMPARED)
        ]
        return [
            stored(out / f"cost-{sampler}-{steps}-{seed}-{t.index}.json", cost, t) for t in trials
        ]

    def row(sampler: str, steps: int, errors: list[Any], seconds: list[float]) -> list[Any]:
        sizes = np.nan_to_num(np.abs(np.array(errors, float)), nan=np.inf)
        within = f"{(sizes <= 0.05).sum()} of {len(sizes)}"
        return [sampler, f"{steps:,}", f"{np.median(sizes):.1%}", within, f"{np.mean(seconds):.2f}"]

    def rows() -> Iterator[list[Any]]:
        for steps in DEFAULT_RUNS:
            found = runs("default", steps)
            yield row("default", steps, [r["error"] for r in found], [r["seconds"] for r in found])
        found = runs("sgld", SGLD_RUNS[-1])
        for steps in SGLD_RUNS:
            errors = [r["prefix_errors"][str(steps)] for r in found]
            seconds = [r["seconds"] * steps / SGLD_RUNS[-1] for r in found]
            yield row("paper's SGLD", steps, errors, seconds)

    print_table(["Sampler", "Steps", "Median error", "Within 5%", "Mean CPU seconds"], rows())


def large_trials(seed: int) -> list[Trial]:
    """Depth, batch and steps are cut to what a CPU does in minutes."""
    short = functools.partial(Trial, seed=seed, batch_size=128, num_steps=1600)
    widths = np.random.default_rng(seed).integers(400, 1000, (5, 4), endpoint=True).tolist()
    return [
        *(short("1M", CERTIFIED[i % 2], index=i, widths=tuple(w)) for i, w in enumerate(widths)),
        short("10M", "deepest", num_steps=1200, widths=(2400, 2000, 2500)),
        short("10M", "smooth", index=1, num_steps=1200, widths=(1800, 2600, 2100)),
        short("100M", "deepest", num_steps=400, widths=(3000,) * 12),
    ]


def large(out: Path, seed: int) -> None:
    print(report.HEADER)
    for row in run_trials(large_trials(seed), out / "large.json", progress=False):
        print(report.format_row(row), f"({row['seconds']:.0f} s)", flush=True)


def large_misses(out: Path, seed: int) -> None:
    """Whether more steps or a larger nbeta closes the gap, where a teacher misses by 4% or more."""

    def rows() -> Iterator[list[Any]]:
        trials = [trial for trial in large_trials(seed) if trial.size_class != "100M"]
        first_runs = run_trials(trials, out / "large.json", progress=False)
        for trial, first in zip(trials, first_runs, strict=True):
            if abs(relative_error(first)) < 0.04:
                continue
            name, n = f"{trial.size_class}-{seed}-{trial.index}.json", CLASSES[trial.size_class].n
            longer = dataclasses.replace(trial, num_steps=3 * (trial.num_steps or 0))
            colder = {"nbeta": 30 * n / np.log(n)}
            runs = [
                first,
                stored(out / f"longer-{name}", longer.run, progress=False),
                stored(out / f"colder-{name}", trial.run, progress=False, **colder),
            ]
            yield [f"{first['parameters']:,}", *(f"{relative_error(run):+.1%}" for run in runs)]

    print_table(["Parameters", "Error", "With 3x the steps", "With 30x nbeta"], rows())


def plot(out: Path, seed: int) -> None:
    stores = [path for path in (out / "certified.json", out / "large.json") if path.exists()]
    rows = [row for path in stores for row in read_rows(path) if row["trial"]["seed"] == seed]
    if rows:
        report.save_plot(rows, out / "dln.png")


PARTS = {
    part.__name__: part
    for part in (certified, rivals, uncertified, time_to_accuracy, large, large_misses)
}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args()
    for name in arguments.parts:
        PARTS[name](arguments.out / "llc_dln", arguments.seed)
    plot(arguments.out / "llc_dln", arguments.seed)


if __name__ == "__main__":
    main()
