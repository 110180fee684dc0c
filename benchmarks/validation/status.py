"""How often the status is right, on good and deliberately bad settings with known answers."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

import simplicity_jax as sj
from benchmarks.common import exact
from benchmarks.common.options import validation_parser
from benchmarks.common.reports import Report, Results, finish
from benchmarks.common.store import Store
from benchmarks.common.tables import Table

PROBLEMS = {
    "regression": functools.partial(exact.regression, 1, 0.0),
    "noisy regression": functools.partial(exact.regression, 10, 2.0),
    "ill-conditioned regression": functools.partial(exact.regression, 1000, 0.5),
    "(ab)^2": functools.partial(exact.singular, 1.0, 0.0, 0.0),
    "(ab - 1)^2": functools.partial(exact.singular, 1.0, 1.0, 0.0),
    "a^2 + b^4": functools.partial(exact.singular, 0.0, 0.0, 1.0),
}
SAMPLERS: dict[str, Any] = {
    "sgld": sj.samplers.sgld,
    "rmsprop_sgld": sj.samplers.rmsprop_sgld,
    "underdamped": sj.samplers.underdamped,
    "sgnht": sj.samplers.sgnht,
    "adaptive": sj.samplers.adaptive,
}
RELATIVE_STEPS = np.geomspace(1e-4, 10, 11)  # times the top curvature
KEYS_PER_SETTING, KEYS_FOR_COVERAGE = 2, 44
NUM_STEPS = 8000
FIELDS = ("step_size", "error", "stderr", "status")


@functools.cache
def compiled(sampler: str, loss_fn: Any) -> Any:
    def run(key: Any, step_size: Any, params: Any, data: Any, nbeta: Any) -> tuple[Any, ...]:
        result = sj.estimate_llc(
            key,
            loss_fn,
            params,
            data,
            nbeta=nbeta,
            localization=1.0,
            sampler=SAMPLERS[sampler](step_size),
            num_steps=NUM_STEPS,
            batch_size=32 if loss_fn is exact.squared_error else 1,
        )
        return result.llc, result.stderr, result.status.max(), result.diagnostics

    return jax.jit(jax.vmap(run, (0, 0, None, None, None)))


def runs(name: str, sampler: str, step_sizes: np.ndarray, key: Any) -> list[dict[str, Any]]:
    problem = PROBLEMS[name]()
    if sampler != "adaptive":
        step_sizes = step_sizes / problem.curvature
    keys = jax.random.split(key, len(step_sizes))
    *found, evidence = jax.device_get(
        compiled(sampler, problem.loss_fn)(keys, step_sizes, *problem[1:4])
    )
    return [
        {
            "problem": name,
            "sampler": sampler,
            "step_size": float(size),
            "error": float(llc / problem.llc - 1),
            "stderr": float(stderr / problem.llc),
            "status": sj.Status(int(status)).name,
            "exact": float(problem.llc),
            "diagnostics": {field: float(x[i].mean()) for field, x in evidence.by_name().items()},
        }
        for i, (size, llc, stderr, status) in enumerate(zip(step_sizes, *found, strict=True))
    ]


def size_of_error(run: dict[str, Any]) -> float:
    return np.inf if run["error"] is None else abs(run["error"])


def share(hits: list[bool]) -> str:
    return f"{sum(hits)} of {len(hits)}" + (f" ({np.mean(hits):.0%})" if hits else "")


def measure(store: Store, seed: int) -> Results:
    """By problem and sampler, each run as a list of FIELDS; the store has its diagnostics too."""
    keys = iter(jax.random.split(jax.random.key(seed), 100))
    steps = np.repeat(RELATIVE_STEPS, KEYS_PER_SETTING)
    default = np.full(len(steps), sj.samplers.adaptive().step_size)  # type: ignore[attr-defined]
    problems = {}
    for i, name in enumerate(PROBLEMS):
        found = {s: store.once(f"{i}-{s}", runs, name, s, steps, next(keys)) for s in SAMPLERS}
        found["default"] = [
            run
            for part in range(KEYS_FOR_COVERAGE // len(steps))
            for run in store.once(
                f"{i}-default-{part}", runs, name, "adaptive", default, next(keys)
            )
        ]
        problems[name] = {
            sampler: [[run[field] for field in FIELDS] for run in group]
            for sampler, group in found.items()
        }
        print(f"{name}: done", flush=True)
    return {"fields": FIELDS, "problems": problems}


def tables(results: Results) -> dict[str, Table]:
    every = [
        dict(zip(results["fields"], run, strict=True), problem=problem, sampler=sampler)
        for problem, groups in results["problems"].items()
        for sampler, group in groups.items()
        for run in group
    ]
    grid = [run for run in every if run["sampler"] != "default"]
    sound = [run for run in every if run["sampler"] == "default"]

    def verdicts() -> Iterator[list[str]]:
        groups = {f"sweep of {s}": [run for run in grid if run["sampler"] == s] for s in SAMPLERS}
        groups |= {"all sweeps": grid, "default": sound, "all": grid + sound}
        for sampler, group in groups.items():
            caught = [run["status"] != "OK" for run in group if size_of_error(run) > 0.15]
            passed = [run["status"] == "OK" for run in group if size_of_error(run) <= 0.03]
            yield [sampler, str(len(group)), share(caught), share(passed)]

    def coverage() -> Iterator[list[str]]:
        for name in (*PROBLEMS, "all"):
            group = [run for run in sound if name in (run["problem"], "all")]
            covered = [size_of_error(r) <= 2 * r["stderr"] for r in group if r["status"] == "OK"]
            median = np.median([size_of_error(run) for run in group])
            yield [
                name,
                f"{median:.1%}",
                share([r["status"] == "OK" for r in group]),
                share(covered),
            ]

    return {
        "status": Table(
            ["Sampler", "Runs", "Off by over 15%: caught", "Within 3%: passed"], verdicts()
        ),
        "status-coverage": Table(
            ["Problem", "Median error", "ok", "Of those, within 2 stderr"], coverage()
        ),
    }


REPORTS = [Report("status", tables)]


def main(argv: Sequence[str]) -> None:
    arguments = validation_parser("status", __doc__, seed=3).parse_args(argv)
    store, seed = Store(arguments.out / "llc_status" / str(arguments.seed)), arguments.seed
    finish(REPORTS[0], store, f"status --seed {seed}", measure(store, seed), arguments.publish)
