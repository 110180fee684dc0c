"""The default call stops when it is precise, and its answer and its error stay right."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import (
    KEY,
    ZEROS,
    exact_llc,
    interrupt,
    quadratic,
    regression,
    run_regression,
    unchecked,
)

import simplicity_jax as sj
from simplicity_jax._src.llc.judging import statistics

pytestmark = unchecked


def test_noise_that_the_chains_share_counts_in_the_error():
    rng = np.random.default_rng(0)
    own = rng.standard_normal((400, 4, 240))
    for draws in (own, own + 2 * rng.standard_normal((400, 1, 240))):
        errors = np.array([statistics.standard_error(x, 1) for x in draws])
        assert 0.93 < np.mean(abs(draws.mean((1, 2))) < 2 * errors) < 0.995


def run_bowl(size=200, key=KEY, **options):
    given = {"nbeta": 100.0, "localization": 30.0, "progress": False}
    return sj.estimate_llc(key, quadratic, jnp.zeros(size), ZEROS, **given | options)


def test_a_run_is_as_long_as_its_precision_needs():
    many, few = run_bowl().check(), run_bowl(3).check()
    assert many.trace.shape[1] < 300 and few.trace.shape[1] > 4 * many.trace.shape[1]
    for size, found in ((200, many), (3, few)):
        assert found.stderr <= 0.02 * found.llc
        assert abs(found.llc - exact_llc(np.ones(size), 100, 30)) < 3 * found.stderr
    assert run_bowl(num_steps=500).trace.shape[1] == 500
    assert run_bowl(burn_in=700).settings["burn_in"] == 700


@pytest.mark.parametrize("batch_size", [None, 16])
def test_stopping_by_itself_leaves_the_error_honest(batch_size):
    optimum, (x, y) = regression(size=30)
    exact = exact_llc(np.linalg.eigvalsh(x.T @ x / 256), 256 / np.log(256))
    options = {"sampler": None, "num_steps": None, "num_chains": None, "batch_size": batch_size}
    results = [
        run_regression(optimum, (x, y), key=key, **options) for key in jax.random.split(KEY, 50)
    ]
    misses = np.array([float(x.check().llc) - exact for x in results])
    assert np.sqrt(np.mean(misses**2)) < 0.025 * exact
    assert np.mean(abs(misses) < [2 * x.stderr for x in results]) >= 0.9


def test_under_jit_it_stops_as_a_direct_call_does():
    direct, traced = run_bowl(), jax.jit(run_bowl)()
    stop = direct.trace.shape[1]
    assert traced.kept_steps == direct.kept_steps and np.isnan(traced.trace[:, stop:]).all()
    assert traced.ok and traced.llc == pytest.approx(float(direct.llc), rel=1e-3)
    assert sj.to_xarray(traced).trace.mean() == pytest.approx(float(direct.llc), rel=0.01)


def test_a_run_that_stops_by_itself_resumes(tmp_path):
    interrupt(run_bowl, 200, size=3, checkpoint_dir=tmp_path)
    np.testing.assert_array_equal(run_bowl(3, checkpoint_dir=tmp_path).trace, run_bowl(3).trace)
