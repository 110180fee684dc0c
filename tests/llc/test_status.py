import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro import diagnostics as reference
from problems import (
    KEY,
    ZEROS,
    compilations,
    exact_llc,
    quadratic,
    regression,
    run_q,
    run_regression,
    unchecked,
)

import simplicity_jax as sj
from benchmarks.validation.singular import tanh_loss
from simplicity_jax._src.llc.judging import statistics
from simplicity_jax._src.llc.judging.reading import read
from simplicity_jax._src.llc.target import Log
from simplicity_jax.samplers import sgld

pytestmark = unchecked


def autoregressive(seed, shape, correlation):
    draws = np.random.default_rng(seed).standard_normal(shape)
    for t in range(1, shape[1]):
        draws[:, t] += correlation * draws[:, t - 1]
    return draws


@pytest.mark.parametrize("shape", [(1, 201), (4, 500)])
@pytest.mark.parametrize("correlation", [-0.3, 0.0, 0.9, 1.0])
def test_rhat_and_ess_equal_numpyros_under_jit(shape, correlation):
    draws, kept = autoregressive(1, shape, correlation), 1
    rhat = jax.jit(statistics.split_rhat)(draws, kept)
    ess = jax.jit(statistics.effective_sample_size)(draws, kept)
    assert rhat == pytest.approx(reference.split_gelman_rubin(draws), rel=1e-4)
    assert ess == pytest.approx(reference.effective_sample_size(draws), rel=1e-3)


def test_chains_that_are_not_kept_play_no_part():
    draws, kept = autoregressive(2, (4, 500), 0.8), np.array([True, False, True, True])
    ess = jax.jit(statistics.effective_sample_size)(draws + 50 * ~kept[:, None], kept[:, None])
    assert ess == pytest.approx(reference.effective_sample_size(draws[kept]), rel=1e-3)


def test_standard_error_of_a_correlated_series():
    runs = autoregressive(3, (200, 4000), 0.9).reshape(50, 4, -1)
    errors = [statistics.standard_error(draws, 1) for draws in runs]
    true = 1 / (1 - 0.9) / runs[0].size ** 0.5
    assert np.mean(errors) == pytest.approx(true * 2.201 / 1.96, rel=0.08)  # Student's t of 11


def test_a_weighted_mean_has_an_error_that_covers_it():
    runs = autoregressive(4, (800, 1000), 0.9).reshape(200, 4, -1)
    weights = np.exp(autoregressive(5, (1, 1000), 0.9) / 3) * (np.arange(4) > 0)[:, None]
    means, errors = (
        np.array([fn(x, weights) for x in runs])
        for fn in (statistics.mean, statistics.standard_error)
    )
    np.testing.assert_allclose(means, np.average(runs[:, 1:], 2, weights[1]).mean(1))
    assert 0.9 < np.mean(abs(means) < 2 * errors) < 0.995


def test_resampled_draws_count_as_their_weights_say():
    weights = np.stack([np.ones(1000), np.random.default_rng(0).exponential(size=1000)])
    picks = statistics.resample(weights)
    assert (picks[0] == np.arange(1000)).all()
    assert abs(np.bincount(picks[1], minlength=1000) - weights[1] / weights[1].mean()).max() < 1


@pytest.mark.parametrize(
    "weights, correlation, flagged", [(3, 0.5, False), (3, 0.999, True), (3000, 0.999, False)]
)
def test_slow_chains_are_flagged_only_where_their_places_differ(weights, correlation, flagged):
    draws = autoregressive(5, (4 * weights, 600), correlation)[:, -64:]
    squares = np.vstack([(draws**2).reshape(4, weights, -1).sum(1), np.full(64, np.nan)])
    log = Log(gap=squares, weight=1, explored=1, distance=squares**0.5)
    with np.errstate(all="ignore"):
        assert read(np.stack(np.broadcast_arrays(*log)), 0, 64, 0, 1e9).has_not_mixed == flagged


def test_chains_in_the_narrow_branches_of_a_tanh_network_are_not_ok_and_wrong(optimised):
    x = np.random.default_rng(3).uniform(-2, 2, 100)
    options = {"nbeta": 1e5, "localization": 1.0, "num_steps": 40_000}
    for key in map(jax.random.key, (3, 102)):
        result = sj.estimate_llc(key, tanh_loss, jnp.zeros((2, 2)), x, **options)
        assert not result.ok or result.llc == pytest.approx(2 / 3, rel=0.1)  # Aoyagi and Watanabe


def test_a_large_step_is_named_and_its_bias_measured():
    result = run_q(sampler=sgld(0.01))
    assert (result.status == sj.Status.STEP_TOO_LARGE).all() and "step_size" in result.message
    assert result.diagnostics.step_bias == pytest.approx(float(result.llc) - 4.950, rel=0.15)
    assert result.diagnostics.noise_bias == 0


def test_mala_acceptance_equals_a_direct_simulation():
    eps, k = 0.01, 101
    rng = np.random.default_rng(0)
    w = rng.standard_normal((100_000, 10)) / (k * (1 - eps * k / 4)) ** 0.5
    new = w * (1 - eps * k / 2) + eps**0.5 * rng.standard_normal(w.shape)

    def log_flow(start, end):
        return (-k * start**2 / 2 - (end - start * (1 - eps * k / 2)) ** 2 / (2 * eps)).sum(1)

    expected = np.exp(np.minimum(log_flow(new, w) - log_flow(w, new), 0)).mean()
    assert run_q(sampler=sgld(eps)).diagnostics.acceptance == pytest.approx(expected, abs=0.06)


def test_a_small_step_has_not_settled():
    result = run_q(sampler=sgld(3e-7))
    assert (result.status == sj.Status.NOT_SETTLED).all() and "sampler=None" in result.message
    assert result.diagnostics.drift > 0
    np.testing.assert_allclose(result.diagnostics.distance**2 * 50, result.trace[:, -1], rtol=0.05)


def test_minibatch_noise_is_named_and_control_variates_remove_it():
    optimum, data = regression(noise=3.0)
    exact = exact_llc(np.linalg.eigvalsh(data[0].T @ data[0] / 256), 256 / np.log(256))
    options = {"sampler": sgld(2e-3), "num_steps": 20_000, "num_chains": 8, "burn_in": 1000}
    noisy = run_regression(optimum, data, baseline="start", **options)
    assert (noisy.status == sj.Status.NOISY_GRADIENTS).all() and "control_variates" in noisy.message
    assert noisy.diagnostics.noise_bias == pytest.approx(float(noisy.llc) - exact, rel=0.25)
    quiet = run_regression(optimum, data, **options).check()
    assert quiet.llc == pytest.approx(exact, rel=0.05)
    default = run_regression(optimum, data, **options | {"sampler": None, "num_steps": 100_000})
    assert default.check().llc == pytest.approx(exact, rel=0.03)


@pytest.mark.parametrize("size", [10, 1200])
def test_default_backs_off_from_a_wall(size):
    def wall(w, c):
        return 1e12 * jnp.sum(w**6) + c  # no curvature at w*, and very steep close by

    options = {"sampler": None, "burn_in": 2000, "num_steps": 20_000 if size == 10 else 3000}
    result = run_q(jnp.zeros(size), loss_fn=wall, **options).check()
    assert result.llc == pytest.approx(size / 6, rel=0.04)


def test_a_non_finite_loss_under_jit_is_a_status():
    result = jax.jit(lambda data: run_q(data=data, num_steps=20, burn_in=2))(ZEROS + np.nan)
    assert (result.status == sj.Status.NON_FINITE_LOSS).all() and not result.ok


def test_sensitivity_grid_has_each_closed_form_and_compiles_once():
    gammas, nbetas, steps = np.array([1.0, 100]), np.array([50.0, 100, 200]), np.array([1e-3, 0.1])

    def sweep(key):
        grid = {"localization": gammas, "nbeta": nbetas, "step_size": steps}
        return sj.llc_sensitivity(
            key, quadratic, jnp.zeros(10), ZEROS, sampler=sgld(1.0), num_steps=10_000, **grid
        )

    result = sweep(KEY)
    k = gammas[:, None] + nbetas
    np.testing.assert_allclose(result.llc[..., 0], 5 * nbetas / k / (1 - 1e-3 * k / 4), rtol=0.05)
    assert result.ok[0, 1, 0] and (result.status[:, :, 1] == sj.Status.DIVERGED).all()
    with compilations() as compiled:
        other = sweep(jax.random.key(1))
    assert not compiled
    metrics, change = result.metrics(), sj.compare(result, other)
    assert metrics["llc/llc[1,2,0]"] == result.llc[1, 2, 0] and "llc/llc" not in metrics
    assert metrics["llc/localization[1,2,0]"] == 100 and metrics["llc/status[0,0,1]"] == 1
    alone = sj.compare(*(jax.tree.map(lambda x: x[1, 2, 0], grid) for grid in (result, other)))
    np.testing.assert_allclose([x[1, 2, 0] for x in change], alone, rtol=1e-3)
    ax = sj.plot.sensitivity(result, against="nbeta")
    np.testing.assert_allclose(
        ax.containers[0].lines[0].get_ydata().astype(float), result.llc[0, :, 0]
    )


def test_a_grid_under_jit_equals_direct_calls():
    def sweep(key):
        options = {"sampler": sgld(1e-3), "num_steps": 40, "localization": [1.0, 50.0]}
        return sj.llc_sensitivity(key, quadratic, jnp.zeros(10), ZEROS, **options).trace

    np.testing.assert_allclose(jax.jit(sweep)(KEY), sweep(KEY), rtol=1e-3, atol=1e-5)


def test_a_run_too_short_to_judge_has_no_negative_ess_and_is_never_ok():
    options = {"sampler": sgld(0.03), "num_steps": 12, "burn_in": 0}
    results = [run_q(key=jax.random.key(i), num_chains=4, **options) for i in range(30)]
    assert not any(result.ok or result.diagnostics.ess <= 0 for result in results)
    alternating = (-1.0) ** np.arange(12)[None] + autoregressive(0, (1, 12), 0) / 10
    assert reference.effective_sample_size(alternating) < 0
    assert np.isnan(statistics.effective_sample_size(alternating, 1))


def test_nuts_names_its_divergent_transitions():
    def wall(w, c):
        return quadratic(w, c) + 1e6 * jnp.maximum(w[0] - 0.02, 0) ** 2

    options = {"sampler": sj.samplers.nuts(), "batch_size": None, "num_chains": 2}
    result = run_q(jnp.zeros(2), loss_fn=wall, num_steps=400, burn_in=100, **options)
    assert result.tuned["divergent_transitions"].all() and "sampler=None" in result.message
    assert (result.status == sj.Status.DIVERGENT_TRANSITIONS).all()


def test_a_gradient_that_is_not_finite_is_named_with_its_array():
    def loss_fn(params, c):
        return jnp.linalg.norm(params["at_zero"]) + quadratic(params["fine"], c)

    params = {"fine": jnp.zeros(2), "at_zero": jnp.zeros(2)}
    for measure in (sj.estimate_llc, sj.baselines.hessian_trace):
        with pytest.raises(ValueError, match=r"gradient of loss_fn is not finite.*\['at_zero'\]"):
            measure(KEY, loss_fn, params, ZEROS)
    result = jax.jit(lambda p: run_q(p, loss_fn=loss_fn, num_steps=20, burn_in=2))(params)
    assert (result.status == sj.Status.NON_FINITE_GRADIENT).all()
    assert "['at_zero']" in result.message
