import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import KEY, ZEROS, compilations, exact_llc, regression, squared_error

import simplicity_jax as sj


def bowl(params, constants):
    """Its minimum is where `params` starts, and the integer sets its curvature."""
    return params["curvature"] / 100 * jnp.sum((params["w"] - 1) ** 2) / 2 + constants


def model(curvature):
    return {"w": np.ones(10, np.float32), "curvature": np.int32(100 * curvature)}


def calibrate(curvature=1, **options):
    return sj.calibrate(KEY, bowl, model(curvature), ZEROS, **{"nbeta": 100.0} | options)


def test_the_choice_is_local_and_the_range_is_the_closed_forms():
    found = calibrate().check()
    result = sj.estimate_llc(KEY, bowl, model(1), ZEROS, **found.options).check()
    assert result.regime == sj.Regime.LOCAL and result.settings["relative"]
    assert result.llc == pytest.approx(exact_llc(np.ones(10), 100, found.gamma), rel=0.05)
    assert found.local_range == (0.001, 100)  # the prior ratio is 3/4 at gamma = 300
    assert "LOCAL from 0.001" in repr(found)
    assert "LOCAL" in sj.plot.calibration(found).get_legend_handles_labels()[1]


def test_one_choice_serves_a_pool_with_one_compilation():
    calibrate()
    with compilations() as compiled:
        found = calibrate(others=(model(x) for x in (0.15, 30)))
    assert not compiled
    assert found.local_range[1] == 10 and set(found.trials["model"]) == {0, 1, 2}
    for curvature in (0.15, 1, 30):
        result = sj.estimate_llc(KEY, bowl, model(curvature), ZEROS, **found.options)
        assert result.regime == sj.Regime.LOCAL


def test_on_batches_every_run_shares_the_first_ones_loop():
    optimum, data = regression()
    found = sj.calibrate(KEY, squared_error, optimum, data, batch_size=16, num_steps=1000)
    with compilations() as compiled:
        result = sj.estimate_llc(KEY, squared_error, optimum, data, **found.options)
    assert not compiled
    assert result.regime == sj.Regime.LOCAL


def test_no_local_setting_is_said_and_a_larger_nbeta_finds_one():
    with pytest.warns(RuntimeWarning, match=r"relative\(.*others\[0\] is CURVATURE_ONLY"):
        found = calibrate(nbeta=None, others=[model(0.02)])
    assert not found.ok and found.local_range is None and "never LOCAL" in repr(found)
    with pytest.raises(RuntimeError, match="Pass nbeta=150"):
        found.check()
    assert "no setting" in sj.plot.calibration(found).get_title()
    assert calibrate(nbeta="auto", others=[model(0.02)]).check().nbeta > 9 * found.nbeta


def test_the_choice_suits_most_models_and_a_study_warns_once_by_their_steps():
    models = {100: model(0.01), 200: model(0.1), 300: model(0.12)}
    with pytest.warns(UserWarning) as caught:
        found = sj.study(KEY, bowl, models, ZEROS, nbeta=20.0)
    assert found.regime_name.values.ravel().tolist() == ["CURVATURE_ONLY", "LOCAL", "LOCAL"]
    assert set(found.status_name.values.ravel()) == {"OK"} and found.nbeta == 20
    (warning,) = caught
    assert warning.filename == __file__
    assert "relative(1), where step 100 is CURVATURE_ONLY" in str(warning.message)
    assert str(warning.message).endswith("Pass nbeta=200.")
    assert not sj.study(KEY, bowl, models, ZEROS, nbeta=200.0).regime.any()


def test_a_check_that_diverges_is_named_whatever_else_is_wrong():
    def cliff(params, constants):
        return bowl(params, constants) + jnp.where(params["w"][0] > 1.3, jnp.nan, 0)

    options = {"nbeta": 100.0, "num_steps": 1000, "sampler": sj.samplers.sgld(1e-3)}
    found = sj.calibrate(KEY, cliff, model(1), ZEROS, num_chains=32, **options)
    assert found.status == sj.Status.DIVERGED and "DIVERGED" in found.message


def test_a_bias_that_is_nearly_zero_is_still_a_weight():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2000, 2))
    x -= x.mean(0)
    y = x @ rng.standard_normal((2, 10)) + rng.standard_normal((2000, 10))
    y -= y.mean(0)
    solution = np.linalg.lstsq(np.column_stack([x, np.ones(2000)]), y)[0]
    params = {"kernel": solution[:2], "bias": solution[2] + 1e-9}

    def loss_fn(params, batch):
        return ((batch[0] @ params["kernel"] + params["bias"] - batch[1]) ** 2).sum(1) / 2

    found = sj.calibrate(KEY, loss_fn, params, (x, y)).check()
    result = sj.estimate_llc(KEY, loss_fn, params, (x, y), **found.options).check()
    assert result.llc == pytest.approx(14.8, rel=0.04) and result.regime == sj.Regime.LOCAL


def test_a_plain_gamma_on_request():
    found = calibrate(relative=False).check()
    assert found.options["localization"] == found.gamma < 300 and not found.relative


def test_a_calibration_is_saved_and_exported(tmp_path):
    sj.save(tmp_path / "found.npz", found := calibrate())
    restored = sj.load(tmp_path / "found.npz")
    assert restored.options == found.options and repr(restored) == repr(found)
    np.testing.assert_equal(restored.trials, found.trials)
    (dataset := sj.to_xarray(restored)).to_netcdf(tmp_path / "found.nc")
    assert dataset["llc"].dims == ("trial",) and dataset.attrs["gamma"] == found.gamma


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"others": model(1)}, TypeError, "others must be a list"),
        ({"localization": 1.0}, ValueError, "localization does not apply"),
        ({"nbeta": "best"}, ValueError, "nbeta must be"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        calibrate(**options)


def test_it_asks_for_a_direct_call():
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(calibrate)()
