"""The same chains in float32 and in bfloat16 and, on an accelerator, with TF32 products."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

import simplicity_jax as sj
from benchmarks.common import classifiers
from benchmarks.common.options import validation_parser
from benchmarks.common.reports import Report, Results, finish
from benchmarks.common.store import Store
from benchmarks.common.tables import Table, brief, show
from simplicity_jax._src.dln.suite import Trial


def linear(seed: int, options: dict[str, Any]) -> Results:
    trial = Trial("1k", "smooth", seed, num_steps=4000, protocol="equilibrium")
    teacher = trial.teacher()
    problem = f"linear network, theory {float(teacher.theory):g}"
    return brief(trial.estimate(teacher, progress=False, **options)) | {"problem": problem}


def digits(seed: int, options: dict[str, Any]) -> Results:
    data = classifiers.digits()
    result = sj.estimate_llc(
        jax.random.key(seed),
        classifiers.cross_entropy,
        classifiers.train_classifier(0, data, (16,)),
        data,
        localization=10.0,
        progress=False,
        **options,
    )
    return brief(result) | {"problem": "MLP on the digits, gamma 10"}


def tables(results: Results) -> dict[str, Table]:
    rows = ([runs["float32"]["problem"], *map(show, runs.values())] for runs in results["problems"])
    return {"precision": Table(["Problem", *results["problems"][0]], rows)}


REPORTS = [Report("precision", tables)]


def main(argv: Sequence[str]) -> None:
    arguments = validation_parser("precision", __doc__, seed=1).parse_args(argv)
    seed, backend = arguments.seed, jax.default_backend()
    store = Store(arguments.out / "precision" / f"{backend}-{seed}")
    variants: dict[str, dict[str, Any]] = {
        "float32": {},
        "bfloat16": {"compute_dtype": jnp.bfloat16},
    }
    if backend != "cpu":
        variants["TF32"] = {"matmul_precision": "tensorfloat32"}
    problems = [
        {name: store.once(f"{run.__name__}-{name}", run, seed, x) for name, x in variants.items()}
        for run in (linear, digits)
    ]
    finish(REPORTS[0], store, f"precision --seed {seed}", {"problems": problems}, arguments.publish)
