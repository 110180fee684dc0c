"""Runs whose batches or slow directions can mislead: each is right, or is not ok."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import KEY, ZEROS, squared_error, unchecked

import simplicity_jax as sj
from benchmarks.common.exact import quadrature
from benchmarks.common.hard_problems import least_squares
from simplicity_jax._src.dln.suite import equilibrium_setting
from simplicity_jax._src.dln.teachers import aligned_layers

pytestmark = [unchecked, pytest.mark.usefixtures("optimised")]
MILLION = 10**6


@functools.cache
def large_regression():
    """Its optimum and data; and at gamma = 100, its LLC and its loss."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((MILLION, 10), np.float32)
    y = x @ rng.standard_normal(10, np.float32) + rng.standard_normal(MILLION, np.float32)
    optimum = np.linalg.solve(np.float64(x).T @ x, np.float64(x).T @ y)
    return np.float32(optimum), (x, y), 4.99, squared_error(optimum, (x, y)).mean()


@pytest.mark.parametrize("options", [{"batch_size": 32}, {}, {"batch_size": 32, "num_steps": 200}])
def test_a_million_examples(options):
    optimum, data, llc, loss = large_regression()
    result = sj.estimate_llc(KEY, squared_error, optimum, data, localization=100.0, **options)
    assert result.ok == (not options)
    assert abs(result.loss - loss) < 3 * result.diagnostics.loss_stderr + 1e-6
    if result.ok:
        assert result.llc == pytest.approx(llc, rel=0.05)
        assert result.raw_llc == pytest.approx(llc, rel=0.05)
        wbic = MILLION * (loss + llc / result.nbeta)
        assert abs(result.wbic - wbic) < 3 * result.wbic_stderr < 10


def test_what_is_measured_on_a_sample_carries_its_error():
    """L(w) = |w - x|^2 / 2 over all x from a unit Gaussian."""

    def loss_fn(w, x):
        return ((w - x) ** 2).sum(1) / 2

    def make_batch(key):
        return jax.random.normal(key, (64, 10))

    options = {"n": 1000, "nbeta": 100.0, "localization": 10.0}
    result = sj.estimate_llc(KEY, loss_fn, jnp.ones(10), make_batch, **options).check()
    llc, drop = 5 * 100 / 110, 100 * 5 * (1 - (10 / 110) ** 2)
    assert not result.plan["exact_pass"] and result.raw_stderr > result.stderr
    assert abs(result.loss - 10) < 3 * result.diagnostics.loss_stderr < 0.1
    assert abs(result.raw_llc - (llc - drop)) < 3 * result.raw_stderr
    assert abs(result.wbic - 1000 * (10 + (llc - drop) / 100)) < 3 * result.wbic_stderr


@pytest.mark.parametrize("batch_size", [None, 512, 64])
def test_rare_features(batch_size):
    rng, frequencies = np.random.default_rng(0), np.arange(1, 201) ** -1.5
    x = np.eye(200)[rng.choice(200, 20_000, p=frequencies / frequencies.sum())]
    x = (x - x.mean(0)) / np.maximum(x.std(0), 1e-9)
    problem = least_squares(x, x @ rng.standard_normal(200) + rng.standard_normal(20_000))
    result = sj.estimate_llc(KEY, *problem[:3], localization=1.0, batch_size=batch_size)
    assert result.ok or batch_size == 64
    assert not result.ok or result.llc == pytest.approx(problem.answer()[0], rel=0.05)


def test_a_teacher_whose_narrowest_layer_is_slow(optimised):
    """Its 145 weights do not show in `explored`, and decide the value. Gibbs sampling gives 103."""
    teacher = sj.dln.make_teacher((7, 6), "paper", "10k")
    gamma, nbeta = equilibrium_setting(teacher.widths)
    loss_fn, data = teacher.regression(KEY, 10**5)
    options = {"num_chains": 1, "num_steps": 6000, "batch_size": 128}
    result = sj.estimate_llc(
        KEY, loss_fn, teacher.layers, data, localization=gamma, nbeta=nbeta, **options
    )
    assert result.llc == pytest.approx(103, rel=0.3)
    assert not result.ok or result.llc == pytest.approx(103, rel=0.07)


def test_burn_in_lasts_until_a_large_teachers_gap_stops_rising():
    widths = (37, *[46] * 11, 40)
    layers = aligned_layers(np.random.default_rng(0), widths, 31)
    teacher = sj.dln.Teacher("deepest", widths, (31,) * 12, layers)
    loss_fn, data = teacher.regression(KEY, 2500)
    result = sj.estimate_llc(
        KEY, loss_fn, layers, data, localization=1.0, nbeta=1870.0, batch_size=16
    )
    assert 0.9 < result.llc / float(teacher.theory) < 1.05


def valley(w, constants):
    return w[0] ** 2 * w[1] ** 2 + constants


def test_observables_and_influences_count_steps_by_their_length():
    """The step shortens far out in the valley, so a chain spends more steps there than time."""
    options = {
        "nbeta": 60.0,
        "localization": 1.0,
        "devices": jax.devices("cpu"),  # so that each of eight chains has a step of its own
        "num_steps": 100_000,
        "thin": 100,
    }
    watched = {"square": lambda w: w @ w}
    result = sj.estimate_llc(
        KEY, valley, jnp.zeros(2), ZEROS, observables=watched, burn_in=2000, **options
    )
    grid = np.linspace(-6, 6, 2001)  # of one weight; the other is Gaussian, and integrated out
    density = np.exp(-(grid**2) / 2) / np.sqrt(1 + 120 * grid**2)
    exact = 2 * np.average(grid**2, weights=density)
    by_step = np.mean(result.trace[:, 2000:])
    assert by_step > 1.05 * quadrature(lambda w: valley(w, 0), np.zeros(2), 60.0)
    draws = result.observables["square"]
    assert draws.mean() == pytest.approx(exact, rel=0.15)
    assert -sj.influence(draws, draws) == pytest.approx(float(np.var(draws)), rel=0.01)
    assert sj.to_xarray(result).trace.mean() == pytest.approx(float(result.llc), rel=0.05)
