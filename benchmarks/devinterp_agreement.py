"""Our SGLD and devinterp's, with the same settings on one small linear network."""

import contextlib
import io
from typing import Any

import jax
import numpy as np

import simplicity_jax as sj
from benchmarks.common.measurements import parser_for, print_table
from benchmarks.common.speed_models import Case, devinterp_chain, loss_fn

CASE = Case(width=6, batch_size=64, num_steps=4000, num_chains=8)
STEP_SIZE, NBETA, LOCALIZATION, BURN_IN = 1e-4, 500.0, 100.0, 1000


def devinterp_estimate(chain: Any, seed: int) -> float:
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


def main() -> None:
    seed = parser_for(__doc__, stores=False).parse_args().seed
    weights, data = CASE.arrays()
    ours = sj.estimate_llc(
        jax.random.key(seed),
        loss_fn,
        weights,
        data,
        sampler=sj.samplers.sgld(STEP_SIZE),
        nbeta=NBETA,
        localization=LOCALIZATION,
        num_chains=CASE.num_chains,
        num_steps=CASE.num_steps,
        burn_in=BURN_IN,
        batch_size=CASE.batch_size,
    )
    chain = devinterp_chain(
        weights, data, CASE.batch_size, lr=STEP_SIZE, nbeta=NBETA, localization=LOCALIZATION
    )
    theirs = np.array([devinterp_estimate(chain, 100 * seed + i) for i in range(CASE.num_chains)])
    stderr = theirs.std(ddof=1) / len(theirs) ** 0.5
    rows = [("simplicity_jax", ours.llc, ours.stderr), ("devinterp", theirs.mean(), stderr)]
    print_table(["Library", "LLC"], ([name, f"{x:.2f} ± {error:.2f}"] for name, x, error in rows))
    gap = (ours.llc - theirs.mean()) / np.hypot(ours.stderr, stderr)
    print(f"\nThe difference is {gap:+.1f} standard errors.")


if __name__ == "__main__":
    main()
