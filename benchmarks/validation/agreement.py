"""Our SGLD and devinterp's, with the same settings on one small linear network."""

import contextlib
import importlib.metadata
import io
from collections.abc import Sequence

import jax
import numpy as np

import simplicity_jax as sj
from benchmarks.common.files import StudyError
from benchmarks.common.options import validation_parser
from benchmarks.common.reports import Report, Results, finish
from benchmarks.common.store import Store
from benchmarks.common.tables import Table
from benchmarks.speed.models import Case

CASE = Case("linear", width=6, batch_size=64, num_steps=4000, num_chains=8)
STEP_SIZE, NBETA, LOCALIZATION, BURN_IN = 1e-4, 500.0, 100.0, 1000


def ours(seed: int) -> Results:
    result = sj.estimate_llc(
        jax.random.key(seed),
        CASE.loss_fn,
        *CASE.arrays(),
        sampler=sj.samplers.sgld(STEP_SIZE),
        nbeta=NBETA,
        localization=LOCALIZATION,
        baseline="start",
        num_chains=CASE.num_chains,
        num_steps=CASE.num_steps,
        burn_in=BURN_IN,
        batch_size=CASE.batch_size,
    )
    return {"library": "simplicity_jax", "llc": float(result.llc), "stderr": float(result.stderr)}


def theirs(seed: int) -> Results:
    try:
        from benchmarks.speed.torch_models import devinterp_chain
    except ModuleNotFoundError as error:
        raise StudyError(f'agreement needs {error.name}: pip install ".[devinterp]"') from error
    chain = devinterp_chain(CASE, lr=STEP_SIZE, nbeta=NBETA, localization=LOCALIZATION)

    def estimate(seed: int) -> float:
        losses = []
        with contextlib.redirect_stderr(io.StringIO()):
            chain(
                num_draws=CASE.num_steps - BURN_IN,
                num_burnin_steps=BURN_IN,
                seed=seed,
                dataloader_seed=seed,
                callbacks=[lambda loss, **_: losses.append(float(loss))],
            )
        return NBETA * float(np.mean(losses))  # the targets are noiseless, so L(w*) = 0

    values = np.array([estimate(100 * seed + i) for i in range(CASE.num_chains)])
    return {
        "library": f"devinterp {importlib.metadata.version('devinterp')}",
        "llc": values.mean(),
        "stderr": values.std(ddof=1) / len(values) ** 0.5,
    }


def tables(results: Results) -> dict[str, Table]:
    first, second = results["runs"]
    gap = (first["llc"] - second["llc"]) / np.hypot(first["stderr"], second["stderr"])
    rows = [[run["library"], f"{run['llc']:.2f} ± {run['stderr']:.2f}"] for run in (first, second)]
    return {"agreement": Table(["Library", "LLC"], [*rows, ["Difference", f"{gap:+.1f} s.e."]])}


REPORTS = [Report("agreement", tables)]


def main(argv: Sequence[str]) -> None:
    arguments = validation_parser("agreement", __doc__).parse_args(argv)
    store, seed = Store(arguments.out / "agreement" / str(arguments.seed)), arguments.seed
    second = store.once("devinterp", theirs, seed)
    runs = [store.once("ours", ours, seed), second]
    finish(REPORTS[0], store, f"agreement --seed {seed}", {"runs": runs}, arguments.publish)
