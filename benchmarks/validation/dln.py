"""Samplers on deep linear networks. Finished teachers are skipped."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax

from benchmarks.common.options import validation_parser
from benchmarks.common.reports import Results, finish
from benchmarks.common.store import Store
from benchmarks.validation import dln_tables
from simplicity_jax._src.cli.report import format_row
from simplicity_jax._src.dln.suite import Row, Trial, relative_error
from simplicity_jax._src.dln.teachers import CLASSES, squared_error

SMALL = ("1k", "10k")
CERTIFIED = ("deepest", "smooth")
COMPARED = 5  # teachers in each row
UNCERTIFIED_SWEEPS = 400
RMSPROP_STEPS = (3e-8, 3e-7, 3e-6)
DEFAULT_RUNS = (250, 500, 1000)
SGLD_RUNS = (2500, 5000, 10_000, 20_000, 40_000, 80_000)


def teacher_row(store: Store, group: str, trial: Trial) -> Row:
    def run() -> Row:
        if trial.index % 5 == 0:
            jax.clear_caches()  # every teacher has its own shapes, and programs pile up
        return trial.run(progress=False)

    name = f"{group}/{trial.name}"
    row: Row = store.listed_teacher(group, trial.as_json()) or store.once(name, run)
    print(format_row(row), flush=True)
    return row


def teachers(store: Store, group: str, first: Trial, count: int) -> list[Row]:
    return [teacher_row(store, group, dataclasses.replace(first, index=i)) for i in range(count)]


def labelled(rows: list[Row], teachers: str, sampler: str = "default") -> Results:
    return {"rows": rows, "teachers": teachers, "sampler": sampler}


def certified(store: Store, seed: int) -> Results:
    groups = []
    for family in CERTIFIED:
        first = Trial("1k", family, seed, protocol="equilibrium")
        found = teachers(store, "certified", first, COMPARED)
        groups.append(labelled(found, family))
    return {"groups": groups}


def rivals(store: Store, seed: int) -> Results:
    def tuning_error(first: Trial) -> float:
        return abs(relative_error(teacher_row(store, "rivals", dataclasses.replace(first, seed=0))))

    groups = []
    for name, family in itertools.product(SMALL, CERTIFIED):
        sgld = Trial(name, family, seed, sampler="sgld")
        groups.append(labelled(teachers(store, "rivals", sgld, COMPARED), family, "paper's SGLD"))
        grid = [Trial(name, family, seed, 0, "rmsprop-sgld", size) for size in RMSPROP_STEPS]
        best = min(grid, key=tuning_error)
        found = teachers(store, "rivals", best, COMPARED)
        groups.append(labelled(found, family, f"RMSProp-SGLD {best.step_size:g}"))
    return {"groups": groups}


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
    student = train(layers, data, rows)
    result = trial.estimate(teacher, student, progress=False)
    exact = trial.exact(student, UNCERTIFIED_SWEEPS)
    return trial.describe(teacher, result) | exact | {"loss": float(result.loss)}


def uncertified(store: Store, seed: int) -> Results:
    groups = []
    for name in SMALL:
        trials = [Trial(name, "paper", seed, index) for index in range(2 * COMPARED)]
        found = [
            teacher_row(store, "paper", trial)
            | store.once(f"exact-{trial.name}", trial.exact, num_sweeps=UNCERTIFIED_SWEEPS)
            for trial in trials
        ]
        trials = [Trial(name, "smooth", seed, index) for index in range(COMPARED)]
        students = [store.once(f"student-{trial.name}", at_sgd_minimum, trial) for trial in trials]
        groups += [labelled(found, "paper"), labelled(students, "SGD minima")]
    return {"groups": groups}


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


def time_to_accuracy(store: Store, seed: int) -> Results:
    def runs(sampler: str, steps: int) -> list[dict[str, Any]]:
        trials = [
            Trial("1k", "deepest", seed, i, sampler, num_steps=steps) for i in range(COMPARED)
        ]
        return [store.once(f"cost-{sampler}-{steps}-{seed}-{t.index}", cost, t) for t in trials]

    lengths = []
    for steps in DEFAULT_RUNS:
        found = runs("default", steps)
        errors, seconds = ([run[name] for run in found] for name in ("error", "seconds"))
        lengths.append({"sampler": "default", "steps": steps, "errors": errors, "seconds": seconds})
    found = runs("sgld", SGLD_RUNS[-1])
    for steps in SGLD_RUNS:
        errors = [run["prefix_errors"][str(steps)] for run in found]
        seconds = [run["seconds"] * steps / SGLD_RUNS[-1] for run in found]
        lengths.append(
            {"sampler": "paper's SGLD", "steps": steps, "errors": errors, "seconds": seconds}
        )
    return {"lengths": lengths}


PARTS = {
    "certified": (certified, dln_tables.CERTIFIED),
    "rivals": (rivals, dln_tables.RIVALS),
    "uncertified": (uncertified, dln_tables.UNCERTIFIED),
    "time_to_accuracy": (time_to_accuracy, dln_tables.TIME),
}
REPORTS = [report for _, report in PARTS.values()]


def main(argv: Sequence[str]) -> None:
    parser = validation_parser("dln", __doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args(argv)
    for name in arguments.parts:
        store, (measure, report) = Store(arguments.out / "llc_dln"), PARTS[name]
        found = measure(store, arguments.seed)
        command = f"dln --parts {name} --seed {arguments.seed}"
        finish(report, store, command, found, arguments.publish, f"results-{name}")
