"""Badly scaled and singular problems: the right number, or a status whose remedy works."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import KEY, ZEROS, assert_same_chains, exact_llc, interrupt, run_q, unchecked

import simplicity_jax as sj
from benchmarks.common.exact import quadrature
from benchmarks.common.hard_problems import TUNING, features, graded, polynomial, stiff
from benchmarks.validation.singular import tanh_loss
from simplicity_jax._src.dln.teachers import aligned_layers
from simplicity_jax.samplers import rmsprop_sgld, sgld

pytestmark = unchecked


def estimate(problem, **options):
    settings = {"localization": 1.0, "progress": False, "batch_size": 128}
    return sj.estimate_llc(KEY, *problem[:3], **settings | options)


@pytest.mark.parametrize(
    "name",
    [
        "one feature times 1e4",
        "every feature plus 1,000",
        "half times 1,000, rotated",
        "condition 1e8, rotated",
        "raw breast cancer",
    ],
)
def test_the_default_is_right_whatever_the_scale(name):
    problem = TUNING[name]()
    result = estimate(problem, batch_size=None, tolerance=0.012).check()
    assert result.llc == pytest.approx(problem.answer()[0], rel=0.04)


def test_a_few_stiff_directions_among_many_also_under_a_mask():
    problem = features(stiff(100, 3, 1000), rotate=True)
    options = {
        "mask": np.arange(100) < 90,
        "observables": {"frozen": lambda w: w[90:]},
        "thin": 500,
    }
    result, x = estimate(problem, batch_size=None, **options).check(), problem.data[0][:, :90]
    exact = exact_llc(np.linalg.eigvalsh(x.T @ x / 4000), 4000 / np.log(4000))
    assert result.llc == pytest.approx(exact, rel=0.04)
    assert (result.observables["frozen"] == np.float32(problem.params[90:])).all()


def test_a_fitted_mass_survives_jit_and_a_checkpoint(tmp_path):
    problem, options = features(graded(20, 1e4), rotate=True), {"batch_size": None}
    whole, traced = estimate(problem, **options), jax.jit(lambda: estimate(problem, **options))()
    for result in (whole, traced):
        assert result.check().llc == pytest.approx(problem.answer()[0], rel=0.05)
    after_burn_in = whole.settings["burn_in"]
    interrupt(
        functools.partial(estimate, problem), after_burn_in, checkpoint_dir=tmp_path, **options
    )
    assert_same_chains(estimate(problem, checkpoint_dir=tmp_path, **options), whole, 0)


def test_unexplored_directions_are_named_though_they_look_flat():
    curved = features(stiff(20, 1, 1e4))
    result = estimate(curved, sampler=sgld(1e-12))
    assert (result.status == sj.Status.UNEXPLORED).all() and "sampler=None" in result.message
    assert result.diagnostics.explored == pytest.approx(1 / 20, rel=0.5)
    scaled = estimate(features(stiff(20)), sampler=sgld(1e-4)).check()
    assert scaled.llc == pytest.approx(curved.answer()[0], rel=0.05)


def test_equilibrium_is_asked_of_millions_of_weights():
    """Ten weights are right at once, and nothing shows what the others would do further out."""
    options = {"loss_fn": first_ten, "sampler": sgld(5e-3, noise="auto"), "num_chains": 1}
    result = run_q(jnp.zeros(2**22 + 1), num_steps=30, burn_in=5, **options)
    filled = np.mean(1 - np.exp(-5e-3 * np.arange(5, 30)))
    assert not result.ok and result.diagnostics.explored == pytest.approx(filled, abs=0.005)


def first_ten(w, constants):
    return jnp.sum(w[:10] ** 2) / 2 + constants


@pytest.mark.parametrize("options", [{"noise": 1e4}, {"constant": 1e7}])
def test_rounding_in_the_loss_is_named_and_float64_removes_it(options):
    problem = features(stiff(20), **options)
    result = estimate(problem, batch_size=None)
    assert (result.status == sj.Status.ROUNDING).all() and "float64" in result.message
    with jax.enable_x64():
        wide = problem._replace(
            params=problem.params.copy(), data=jax.tree.map(np.copy, problem.data)
        )
        assert estimate(wide, batch_size=None).check().llc == pytest.approx(
            problem.answer()[0], rel=0.04
        )


def centred(w, constants):
    return jnp.sum((w - 3e5) ** 2) / 2 + constants


def test_rounding_in_the_weights_is_named():
    # Floats are 1/32 apart at 3e5, and the posterior is 1/100 wide.
    result = run_q(jnp.full(10, 3e5), ZEROS, centred, nbeta=1e4, sampler=None, num_steps=2000)
    assert (result.status == sj.Status.ROUNDING).all() and result.diagnostics.rounding > 1
    assert run_q(jnp.full(10, 3e5), ZEROS, centred, nbeta=10, sampler=None).check().llc == (
        pytest.approx(50 / 11, rel=0.04)
    )


def test_a_scale_that_keeps_adapting_is_named_and_a_longer_memory_cures_it():
    hasty = run_q(sampler=rmsprop_sgld(2e-5, decay=0.9, stabilizer=1e-3))
    assert hasty.llc > 1.15 * 4.95 and (hasty.status == sj.Status.OVERHEATED).all()
    patient = run_q(sampler=rmsprop_sgld(4e-5, decay=0.999)).check()
    assert patient.llc == pytest.approx(4.95, rel=0.05)


def test_a_long_burn_in_does_not_hide_a_climb():
    result = run_q(jnp.zeros(1000), sampler=sgld(5e-6), num_steps=3000, burn_in=2950, num_chains=2)
    assert (result.status == sj.Status.NOT_SETTLED).all()


@pytest.mark.parametrize("batch_size", [None, 128])
def test_chains_survive_a_curvature_that_grows(batch_size):
    problem = polynomial(lambda a, b: a**2 * b**6, 0, 0)
    held = estimate(problem, num_chains=64, batch_size=batch_size, localization=10.0).check()
    exact = quadrature(
        lambda w: np.mean(problem.data**2) * w[0] ** 2 * w[1] ** 6,
        np.zeros(2),
        float(held.nbeta),
        10.0,
    )
    assert held.llc == pytest.approx(exact, abs=0.005)
    # At gamma = 1 the curvature varies a millionfold along the valley.
    free = estimate(problem, num_chains=64, batch_size=batch_size)
    assert np.isfinite(free.per_chain).all()
    assert free.llc == pytest.approx(problem.answer()[0], rel=0.07)


def test_one_chains_error_covers_the_answer(optimised):
    problem = polynomial(lambda a, b: a**2 + b**4, 0, 0)
    exact, _ = problem.answer()
    results = [
        sj.estimate_llc(key, *problem[:3], num_chains=1, localization=1.0)
        for key in jax.random.split(KEY, 120)
    ]
    assert sum(abs(r.llc - exact) < 2 * r.stderr for r in results) >= 106


def weighted_squares(w, curvatures):
    return curvatures @ w**2 / 2


def test_a_climb_with_the_logarithm_of_time_is_named():
    """Each direction is a little flatter than the last."""
    curvatures = np.geomspace(1e4, 1, 600, dtype=np.float32)[None]
    options = {"data": curvatures, "loss_fn": weighted_squares, "batch_size": 1}
    options |= {"sampler": sgld(1e-7), "num_steps": 2000, "burn_in": 1800}
    result = run_q(jnp.zeros(600), **options)
    assert result.llc < 0.7 * exact_llc(curvatures, 100) and not result.ok
    filled = 1 - np.exp(-1e-7 * (100 * curvatures + 1) * 1900)
    assert result.diagnostics.explored == pytest.approx(filled.mean(), rel=0.1)


def test_a_run_too_short_to_tell_flat_from_unexplored_is_not_ok():
    curvatures = np.repeat(np.float32([1e5, 1]), 300)[None]
    options = {"data": curvatures, "loss_fn": weighted_squares, "batch_size": 1, "num_chains": 2}
    options |= {"sampler": sgld(1e-8), "num_steps": 240, "burn_in": 120}
    result = run_q(jnp.zeros(600), **options)
    assert result.llc < 0.6 * exact_llc(curvatures, 100)
    assert (result.status == sj.Status.UNEXPLORED).all() and result.stderr < 0.03 * result.llc


def test_noisy_batches_leave_a_deep_network_near_its_exact_value(optimised):
    widths = (48, 51, 46, 39, 21, 33, 20, 52, 20, 36, 38, 14)
    layers = aligned_layers(np.random.default_rng(0), widths, 4)
    loss_fn, data = sj.dln.Teacher("deepest", widths, (4,) * 11, layers).regression(KEY, 4000)
    quantity = {"localization": 32.0, "nbeta": 224.0}
    exact = sj.dln.exact_llc(KEY, layers, num_sweeps=60, **quantity)
    options = {"num_chains": 2, "num_steps": 8000, "batch_size": 26} | quantity
    result = estimate((lambda w, batch: loss_fn(w, batch), layers, data), **options)
    assert result.llc == pytest.approx(float(exact.llc), rel=0.03)


def test_chains_that_stay_in_one_narrow_branch_are_not_ok():
    """Four tanh units whose true function is zero. Aoyagi and Watanabe give 1, as NUTS does."""
    inputs = np.random.default_rng(0).uniform(-2, 2, 100)
    problem = tanh_loss, jnp.zeros((2, 4)), inputs
    for key in jax.random.split(KEY, 2):
        narrow = sj.estimate_llc(key, *problem, nbeta=1e5, localization=1.0, num_steps=2000)
        assert not narrow.ok and narrow.diagnostics.rhat > 1.02
    # At a lower nbeta the branches are wide enough to pass between.
    options = {"nbeta": 30.0, "localization": 1.0}
    wide = sj.estimate_llc(KEY, *problem, **options).check()
    exact = sj.estimate_llc(KEY, *problem, sampler=sj.samplers.nuts(), **options)
    assert wide.llc == pytest.approx(float(exact.llc), rel=0.07)
