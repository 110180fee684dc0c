"""The default call, and bad settings of every sampler, on hard problems with known answers."""

import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

import simplicity_jax as sj
from benchmarks.common import hard_problems
from benchmarks.common.files import StudyError
from benchmarks.common.hard_problems import Problem
from benchmarks.common.options import validation_parser
from benchmarks.common.reports import Report, Results, finish
from benchmarks.common.store import Store
from benchmarks.common.tables import Table, brief, number, share

HALVES = {"tuning": hard_problems.TUNING, "reporting": hard_problems.REPORTING}
FIXED = ("sgld", "rmsprop_sgld", "underdamped", "sgnht")
GROUPS = ("default", "one chain", "adaptive", *FIXED, "nuts")
RELATIVE_STEPS = (1e-3, 0.03, 0.3, 1.5)  # times the top curvature at w*
_COSTLY = 5000  # weights; such a problem gets three default runs and no others
FIELDS = ("setting", "llc", "stderr", "status")
Run = dict[str, Any]


def settings(problem: Problem, group: str) -> dict[str, dict[str, Any]]:
    size = sum(np.size(x) for x in jax.tree.leaves(problem.params))
    n = len(jax.tree.leaves(problem.data)[0])
    if group == "default":
        return {f"key {i}": {} for i in range(3 if size > _COSTLY else 8)}
    if size > _COSTLY or (group == "nuts" and (size > 64 or n > 2048)):
        return {}
    if group == "one chain":
        return {f"key {i}": {"num_chains": 1} for i in range(4)}
    if group == "nuts":
        short = {"sampler": sj.samplers.nuts(max_tree_depth=5), "num_steps": 1000}
        return {"depth 5, 1,000 steps": short}
    if group == "adaptive":
        steps = {f"step {s:g}": {"sampler": sj.samplers.adaptive(s)} for s in (1e-4, 0.01, 3.5)}
        lengths = {f"{count} steps": {"num_steps": count} for count in (100, 600)}
        return steps | lengths | {"no burn-in": {"burn_in": 0}}
    top = float(sj.baselines.top_eigenvalue(jax.random.key(0), *problem[:3]))
    # At a singular point the Hessian says nothing of what the chain will meet.
    curvature = hard_problems.default_nbeta(n) * (top if top > 1e-3 else 30) + problem.localization
    make = getattr(sj.samplers, group)
    found = {f"step {s:g}": {"sampler": make(s / curvature)} for s in RELATIVE_STEPS}
    return found | {"step 0.03, last tenth": found["step 0.03"] | {"burn_in": 3600}}


def runs(problem: Problem, group: str, key: Any) -> list[list[Any]]:
    found, fixed = [], dict[str, Any](localization=problem.localization, progress=False)
    for i, (name, options) in enumerate(settings(problem, group).items()):
        result = sj.estimate_llc(
            jax.random.fold_in(key, i),
            problem.loss_fn,
            problem.params,
            problem.data,
            **fixed | options,
        )
        outcome = brief(result) | {"setting": name}
        found.append([outcome[field] for field in FIELDS])
    return found


def measure(store: Store, half: str, groups: Sequence[str], seed: int) -> Results:
    problems = {}
    for i, (name, make) in enumerate(HALVES[half].items()):
        problem, key = make(), jax.random.fold_in(jax.random.key(seed), i)
        keys = {group: jax.random.fold_in(key, k) for k, group in enumerate(GROUPS)}
        # A fit can end elsewhere on another machine, and its answer is then another.
        own = f"{i}-{zlib.crc32(np.asarray(ravel_pytree(problem.params)[0]).tobytes()):08x}"
        answer = store.once(f"answers/{own}", problem.answer)
        found = {g: store.once(f"{seed}/{own}-{g}", runs, problem, g, keys[g]) for g in groups}
        problems[name] = {"answer": answer, "runs": found}
        print(f"{name}: done", flush=True)
        if i % 4 == 3:
            jax.clear_caches()  # programs pile up
    return {"fields": FIELDS, "problems": problems}


def flatten(results: Results) -> list[Run]:
    every = []
    for name, problem in results["problems"].items():
        llc, error = problem["answer"]
        for group, found in problem["runs"].items():
            for run in (dict(zip(results["fields"], row, strict=True)) for row in found):
                miss = np.nan_to_num(number(run["llc"]) / llc - 1, nan=np.inf, posinf=np.inf)
                covered = abs(miss) * llc <= 2 * np.hypot(number(run["stderr"]), error)
                judged = {"error": miss, "covered": bool(covered), "ok": run["status"] == "OK"}
                every.append(run | judged | {"problem": name, "group": group})
    return every


def tables(results: Results, name: str = "hard-reporting") -> dict[str, Table]:
    every = flatten(results)

    def defaults() -> Iterator[list[str]]:
        for title, problem in results["problems"].items():
            group = [r for r in every if (r["problem"], r["group"]) == (title, "default")]
            errors, faults = [r["error"] for r in group], Counter(r["status"] for r in group)
            del faults["OK"]
            yield [
                title,
                "{:.4g} ± {:.1g}".format(*problem["answer"]).removesuffix(" ± 0"),
                f"{min(errors):+.1%} to {max(errors):+.1%}",
                f"{sum(r['ok'] and abs(r['error']) <= 0.05 for r in group)} of {len(group)}",
                ", ".join(f"{count} {status}" for status, count in faults.items()),
            ]

    def verdicts() -> Iterator[list[str]]:
        kinds = list(dict.fromkeys(r["group"] for r in every))
        for kind in kinds + ["all"] * (len(kinds) > 1):
            group = [r for r in every if kind in (r["group"], "all")]
            yield [
                kind,
                str(len(group)),
                share([not r["ok"] for r in group if abs(r["error"]) > 0.15]),
                share([r["ok"] for r in group if abs(r["error"]) <= 0.03]),
                share([r["ok"] and abs(r["error"]) <= 0.05 for r in group]),
                share([r["covered"] for r in group if r["ok"]]),
            ]

    wrong = [
        [
            r["problem"],
            r["group"],
            r["setting"],
            f"{r['error']:+.0%}",
            f"{r['stderr'] / r['llc']:.1%}",
        ]
        for r in every
        if r["ok"] and abs(r["error"]) > 0.15
    ]
    rates = ["Off by over 15%: caught", "Within 3%: passed", "Within 5% and ok"]
    return {
        name: Table(["Problem", "Answer", "Error", "Within 5% and ok", "Flagged"], defaults()),
        f"{name}-status": Table(["Runs of", "Count", *rates, "ok: within 2 stderr"], verdicts()),
        f"{name}-wrong": Table(["Problem", "Runs of", "Setting", "Error", "stderr"], wrong),
    }


def sweep_tables(results: Results) -> dict[str, Table]:
    problems = {
        name: problem | {"runs": {g: x for g, x in problem["runs"].items() if g != "default"}}
        for name, problem in results["problems"].items()
    }
    return dict(list(tables(results | {"problems": problems}, "hard-sweeps").items())[1:])


REPORTS = [Report("hard-reporting", tables), Report("hard-sweeps", sweep_tables)]


def main(argv: Sequence[str]) -> None:
    parser = validation_parser("hard", __doc__)
    parser.add_argument("--half", choices=HALVES, default="reporting")
    parser.add_argument("--default-only", action="store_true", help="leave the sweeps out")
    arguments = parser.parse_args(argv)
    half, seed = arguments.half, arguments.seed
    if arguments.publish and half == "tuning":
        raise StudyError("The docs describe problems that were not tuned on; publish only those.")
    groups = GROUPS[:1] if arguments.default_only else GROUPS
    store = Store(arguments.out / "hard" / half)
    report = REPORTS[0 if arguments.default_only else 1]
    command = f"hard --half {half} --seed {seed}" + " --default-only" * arguments.default_only
    finish(report, store, command, measure(store, half, groups, seed), arguments.publish)
