"""What an estimate means: the regime, relative localization and the tolerance."""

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
    run_q,
    run_regression,
    unchecked,
)

import simplicity_jax as sj

pytestmark = unchecked


@pytest.mark.parametrize("gamma", [1.0, 100.0, 1e4])
def test_the_prior_ratio_of_a_quadratic_is_gammas_share_of_the_curvature(gamma):
    result = run_q(sampler=None, localization=gamma).check()
    assert result.diagnostics.prior_ratio == pytest.approx(gamma / (gamma + 100), rel=0.03)
    assert result.regime == (sj.Regime.CURVATURE_ONLY if gamma > 100 else sj.Regime.LOCAL)
    assert np.isnan([result.diagnostics.relative_distance, result.diagnostics.loss_share]).all()


@pytest.mark.parametrize("gamma", [1.0, 100.0, 2000.0])
def test_batches_leave_the_prior_ratio_alone(gamma):
    optimum, (x, y) = regression(noise=3.0)
    options = {"sampler": None, "num_steps": 20_000, "burn_in": 1000, "localization": gamma}
    result = run_regression(optimum, (x, y), **options)
    stiffness = 256 / np.log(256) * np.linalg.eigvalsh(x.T @ x / 256)
    ratio = np.sum(stiffness / (stiffness + gamma)) / np.sum(stiffness / gamma)
    found, fall = result.diagnostics, np.mean(y**2 - (x @ optimum - y) ** 2) / 2
    assert found.prior_ratio == pytest.approx(
        ratio, rel=0.15 + 2 * float(result.stderr / result.llc)
    )
    distance = np.sum(1 / (stiffness + gamma)) ** 0.5
    assert found.relative_distance == pytest.approx(distance / np.linalg.norm(optimum), rel=0.12)
    assert found.loss_share == pytest.approx(float(result.llc / result.nbeta / fall), rel=0.35)


def test_the_regime_is_shown_and_says_what_to_change(tmp_path):
    with pytest.warns(UserWarning, match="CURVATURE_ONLY.*localization=None"):
        result = run_q(sampler=None, localization=1e4)
    assert result.ok and "regime=CURVATURE_ONLY" in repr(result)
    assert result.metrics()["llc/regime"] == 2 and result.metrics()["llc/prior_ratio"] > 0.9
    assert "CURVATURE_ONLY" in sj.plot.traces(result).get_title()
    assert "CURVATURE_ONLY" in sj.plot.by_layer({"all": result}).get_legend_handles_labels()[1]
    sj.save(tmp_path / "llc.npz", result)
    assert sj.load(tmp_path / "llc.npz").regime == sj.to_xarray(result).attrs["regime"] == 2


X = np.random.default_rng(0).standard_normal((200, 3), np.float32)
NETWORK = {
    "in": np.random.default_rng(1).standard_normal((3, 8), np.float32) / 2,
    "bias": np.zeros(8, np.float32),
    "out": np.random.default_rng(2).standard_normal(8, np.float32) / 2,
    "offset": np.zeros((), np.float32),
}


def predict(params, x):
    return jax.nn.relu(x @ params["in"] + params["bias"]) @ params["out"] + params["offset"]


def error(params, batch):
    return (predict(params, batch[0]) - batch[1]) ** 2


DATA = X, np.maximum(X @ NETWORK["in"], 0) @ NETWORK["out"]


def run_network(params=NETWORK, **options):
    return sj.estimate_llc(
        KEY, error, params, DATA, **{"localization": 1.0, "progress": False} | options
    )


def test_chains_that_leave_a_network_are_far():
    with pytest.warns(UserWarning, match="FAR.*localization=None"):
        far = run_network(nbeta=300.0)
    assert far.ok and far.regime == sj.Regime.FAR and far.diagnostics.relative_distance > 1
    near = run_network(nbeta=300.0, localization=100.0)
    assert near.regime == sj.Regime.LOCAL
    share = float(near.llc) / 300 / np.mean(DATA[1] ** 2)
    assert near.diagnostics.loss_share == pytest.approx(share, rel=1e-4)
    lost = run_network(nbeta=1.0, localization=10.0)
    assert lost.diagnostics.relative_distance < 1 and lost.regime == sj.Regime.FAR


def test_the_loss_share_zeroes_frozen_weights_too_also_under_jit():
    options = {"mask": "bias", "sampler": sj.samplers.sgld(1e-4), "num_steps": 40, "nbeta": 300.0}
    direct, traced = run_network(**options), jax.jit(lambda p: run_network(p, **options))(NETWORK)
    for result in (direct, traced):
        assert result.diagnostics.loss_share == pytest.approx(
            float(result.llc) / 300 / np.mean(DATA[1] ** 2), rel=1e-4
        )
    assert traced.regime == direct.regime


@pytest.mark.parametrize(
    ("size", "regime"),
    [
        (lambda r: jnp.sum(r**2), sj.Regime.LOCAL),
        (lambda r: jnp.linalg.norm(r) ** 2, sj.Regime.LOCAL),
        (lambda r: jnp.sum(jnp.tanh(r) ** 2), sj.Regime.FAR),
    ],
)
def test_the_regime_follows_the_loss_and_not_how_it_is_written(size, regime):
    def product(w, constants):
        return size(jnp.stack([w["a"] @ w["b"] - 1, 1e-3])) + constants

    start = dict.fromkeys("ab", np.full(16, 0.25, np.float32))
    result = run_q(start, loss_fn=product, num_steps=4000)
    assert result.diagnostics.relative_distance > 1 and result.regime == regime


@pytest.mark.parametrize("factor", [100.0, 0.01])
def test_rescaling_keeps_a_relative_llc(factor):
    rescaled = NETWORK | {"in": NETWORK["in"] * factor, "out": NETWORK["out"] / factor}
    options = {"localization": sj.relative(30.0), "observables": {"w": dict}}
    first, second = (run_network(params, **options).check() for params in (NETWORK, rescaled))
    assert second.llc == pytest.approx(float(first.llc), abs=float(first.stderr))
    assert "localization=relative(30)" in repr(second) and second.regime == first.regime
    draws = second.observables["w"]
    assert second.moved == ("bias", "in", "offset", "out")
    assert draws["bias"].std() / first.observables["w"]["bias"].std() == pytest.approx(factor, 0.1)
    np.testing.assert_allclose(draws["in"].mean((0, 1)), rescaled["in"], atol=0.1 * factor)


def test_zeros_that_never_matter_count_nothing_and_say_so():
    options = {
        "localization": sj.relative(30.0),
        "num_steps": 200,
        "sampler": sj.samplers.sgld(1e-3),
    }
    with pytest.warns(UserWarning, match="Nothing moved"):
        result = run_network(NETWORK | {"unused": np.zeros(2)}, mask="unused", **options)
    assert result.llc == 0 and "moved 0 of 5" in repr(result)
    for bad, error in ((-1.0, ValueError), ([1.0, np.nan], ValueError), ("1", TypeError)):
        with pytest.raises(error, match="relative localization must be"):
            sj.relative(bad)


SIZES = {"small": np.full(4, 0.1, np.float32), "large": np.full(17_000, 3.0, np.float32)}


def near_sizes(params, constants):
    small, large = (params[name] - SIZES[name] for name in SIZES)
    return jnp.sum(small**2) / 2 + jnp.sum(large[:3] ** 2) / 2 + constants


@pytest.mark.filterwarnings("ignore:This value is not reliable")  # rounding, in 17,000 directions
def test_relative_gamma_is_divided_by_each_arrays_mean_square():
    exact = exact_llc(np.ones(4), 100, 9 / 0.1**2) + exact_llc(np.ones(3), 100, 9 / 3.0**2)
    problem = KEY, near_sizes, SIZES, ZEROS
    found = sj.quadratic_llc(*problem, nbeta=100, localization=sj.relative(9), num_steps=4)
    assert found.llc == pytest.approx(exact, rel=0.01)
    options = {"nbeta": 100, "num_steps": 1500, "mask": {"small": True, "large": False}}
    grid = sj.llc_sensitivity(*problem, localization=[sj.relative(1), sj.relative(9)], **options)
    expected = [exact_llc(np.ones(4), 100, gamma / 0.1**2) for gamma in (1, 9)]
    np.testing.assert_allclose(grid.llc.ravel(), expected, rtol=0.1)
    assert sj.plot.sensitivity(grid).get_xlabel() == "relative localization"

    layers = [np.full((2, 3), 0.5)]
    found = sj.dln.exact_llc(KEY, layers, nbeta=1, localization=sj.relative(5), num_sweeps=16)
    assert found.llc == pytest.approx(exact_llc(np.full(6, 200 / 9), 1, 5 / 0.25), rel=1e-3)


def test_a_relative_run_works_under_jit_and_keeps_its_own_checkpoint(tmp_path):
    direct = run_regression(localization=sj.relative(5.0), checkpoint_dir=tmp_path)
    traced = jax.jit(lambda gamma: run_regression(localization=gamma))(sj.relative(5.0))
    np.testing.assert_allclose(traced.trace, direct.trace, atol=2e-3)
    with pytest.raises(ValueError, match=r"another run.*relative"):
        run_regression(localization=5.0, checkpoint_dir=tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"localization": sj.relative(1.0)}, "are zero"),
        ({"tolerance": 0}, "tolerance must be positive"),
        ({"tolerance": 2}, "below 1"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        run_q(**options)


def test_a_tolerance_stops_the_run_and_its_error_still_covers():
    options = {"sampler": None, "burn_in": 300, "tolerance": 0.008}
    results = [run_q(key=key, **options).check() for key in jax.random.split(KEY, 40)]
    lengths = [result.trace.shape[1] for result in results]
    assert 1000 < min(lengths) < max(lengths) < 20_000
    assert all(r.stderr <= 0.008 * r.llc for r in results)
    assert sum(abs(r.llc - 4.950) < 2 * r.stderr for r in results) >= 35
    assert results[0].settings["num_steps"] == lengths[0]
    assert results[0].gradient_evaluations[0] < 1.3 * lengths[0]


def test_a_tolerance_waits_for_the_trace_to_settle_and_names_a_miss():
    slow = run_q(sampler=sj.samplers.sgld(1e-5), burn_in=None, num_steps=80_000, tolerance=0.06)
    assert slow.check().settings["burn_in"] > 3000
    assert slow.llc == pytest.approx(4.95, abs=3 * float(slow.stderr))
    missed = run_q(tolerance=1e-4)
    assert missed.trace.shape[1] == 20_000 and (missed.status == sj.Status.IMPRECISE).all()


def test_under_jit_a_tolerance_only_judges():
    found = jax.jit(lambda: run_q(tolerance=0.05, num_steps=6000))()
    direct = run_q(tolerance=0.05, num_steps=6000)
    stop = direct.trace.shape[1]
    assert found.ok and found.trace.shape[1] == 6000 > stop
    np.testing.assert_allclose(found.trace[:, :stop], direct.trace, rtol=1e-3, atol=1e-3)


def test_stopping_is_the_same_in_rounds_and_after_a_restart(tmp_path):
    options = {"tolerance": 0.015, "burn_in": None, "observables": {"w": abs}, "thin": 70}
    whole = run_q(**options)
    steps = sj.to_xarray(whole)["step"].values
    energies = 50 * (whole.observables["w"] ** 2).sum(-1)
    np.testing.assert_allclose(energies, whole.trace[:, steps], rtol=1e-3)

    interrupt(run_q, 2900, checkpoint_dir=tmp_path, **options)
    for _ in range(2):
        resumed = run_q(checkpoint_dir=tmp_path, chains_at_once=3, **options)
        np.testing.assert_allclose(resumed.trace, whole.trace, rtol=1e-3, atol=1e-3)


def test_a_grid_refuses_a_tolerance():
    with pytest.raises(ValueError, match="one length"):
        sj.llc_sensitivity(KEY, quadratic, jnp.ones(2), ZEROS, tolerance=0.1)


@unchecked
def test_an_estimate_that_is_lost_in_the_batches_noise_is_not_local():
    optimum, data = regression(noise=30.0)
    for key in jax.random.split(KEY, 8):
        result = run_regression(optimum, data, key=key, sampler=None, localization=1e6)
        assert result.regime == sj.Regime.CURVATURE_ONLY
