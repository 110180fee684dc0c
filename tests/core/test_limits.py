"""What would allocate without bound is refused, with the size named."""

import io
import zipfile

import jax.numpy as jnp
import numpy as np
import pytest
from problems import KEY, ZEROS, quadratic, run_q

import simplicity_jax as sj

PATHS = (KEY, lambda w, x: w * x, 2.0, np.float32([0, 1]))
LOSS = (KEY, quadratic, np.zeros(2, np.float32), ZEROS)


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda: run_q(num_steps=10**12), r"num_steps \(1,000,000,000,000\)"),
        (lambda: run_q(num_steps=10**6, num_chains=10**4), r"num_steps .* x num_chains \(10,000"),
        (
            lambda: run_q(observables={"big": lambda w: jnp.zeros(10**8)}),
            r"draws \(1,000\) x the size of observables\['big'\]",
        ),
        (lambda: sj.effective_degree(*PATHS, num_paths=10**9), r"num_paths .* x num_nodes \(200"),
        (lambda: sj.degree_penalty(*PATHS, num_paths=10**9), "num_paths"),
        (lambda: sj.effective_degree(*PATHS, num_nodes=10**6, max_degree=10**5), "max_degree"),
        (lambda: sj.dln.make_teacher(0, widths=[10**6] * 2), r"weights \(1,000,000,000,000\)"),
        (lambda: sj.dln.make_teacher(0).regression(KEY, 10**10), r"n \(10,000,000,000\)"),
        (lambda: sj.volume_llc(*LOSS, num_particles=10**9), "num_particles"),
        (lambda: sj.baselines.top_eigenvalue(*LOSS, num_steps=10**6), "num_steps"),
        (lambda: sj.baselines.hessian_trace(*LOSS, num_probes=10**10), "num_probes"),
        (lambda: sj.influence(*[np.zeros((1, 2, 10**6), np.float32)] * 2), "queries"),
    ],
)
def test_arguments(call, named):
    with pytest.raises(ValueError, match=f"{named}.*past the limit"):
        call()


def test_an_archive_that_declares_more_than_it_holds(tmp_path):
    entry = io.BytesIO()
    header = {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)}
    np.lib.format.write_array_header_1_0(entry, header)
    with zipfile.ZipFile(tmp_path / "big.npz", "w") as archive:
        archive.writestr("header.npy", entry.getvalue())
    with pytest.raises(ValueError, match="4,000,000,000,000 bytes"):
        sj.load(tmp_path / "big.npz")
