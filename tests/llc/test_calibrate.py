import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import KEY, ZEROS, compilations, exact_llc, regression, squared_error

import simplicity_jax as sj
from simplicity_jax._src.llc.analyses.calibrate import _first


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
    assert found.local_range in ((3.16, 100), (3.16, 316))  # the slope is 3/4 at gamma = 300
    assert found.trials["gradient_evaluations"].sum() < 3 * found.trials["gradient_evaluations"][-1]
    assert "LOCAL from 3.16" in repr(found)
    assert "LOCAL" in sj.plot.calibration(found).get_legend_handles_labels()[1]


def test_one_choice_serves_a_pool_with_one_compilation():
    calibrate()
    with compilations() as compiled:
        found = calibrate(others=(model(x) for x in (0.15, 30)))
    assert not compiled
    assert found.local_range[1] == 31.6 and set(found.trials["model"]) == {0, 1, 2}
    for curvature in (0.15, 1, 30):
        result = sj.estimate_llc(KEY, bowl, model(curvature), ZEROS, **found.options)
        assert result.regime == sj.Regime.LOCAL


def test_on_batches_every_run_shares_the_first_ones_loop():
    optimum, data = regression()
    with compilations() as compiled:
        found = sj.calibrate(KEY, squared_error, optimum, data, batch_size=24, num_steps=1000)
        result = sj.estimate_llc(KEY, squared_error, optimum, data, **found.options)
    assert [x["fun_name"] for x in compiled].count("jit(_run_page)") == 1
    assert result.regime == sj.Regime.LOCAL and result.tuned["control_variates"].all()


def test_no_local_setting_is_said_and_a_larger_nbeta_finds_one():
    with pytest.warns(RuntimeWarning, match=r"No setting is LOCAL.*models \[1\] see only"):
        found = calibrate(nbeta=None, others=[model(0.02)])
    assert not found.ok and found.local_range is None and "never LOCAL" in repr(found)
    with pytest.raises(RuntimeError, match="nbeta='auto'"):
        found.check()
    assert "no setting" in sj.plot.calibration(found).get_title()
    assert calibrate(nbeta="auto", others=[model(0.02)]).check().nbeta > 9 * found.nbeta


def test_noisy_slopes_do_not_push_the_choice_to_the_edge_of_far():
    def scattered(params, shifts):
        return bowl(params, shifts @ (params["w"] - 1))

    shifts = 4 * np.random.default_rng(2).standard_normal((128, 10), np.float32)
    options = {"nbeta": 1.0, "batch_size": 4, "control_variates": False, "num_steps": 800}
    first, *others = (model(x) for x in np.linspace(2, 3, 8))
    with pytest.warns(RuntimeWarning, match="No setting is LOCAL.*too noisy to tell"):
        found = sj.calibrate(
            KEY, scattered, first, np.vstack([shifts, -shifts]), others=others, **options
        )
    # The loss share is 1 / (curvature + gamma), and 0.1 is the most that keeps the function.
    assert found.gamma == 10 and not found.ok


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


@pytest.mark.parametrize("notches", [range(1, 12), range(11, 0, -1), range(3, 3)])
def test_the_search_finds_any_edge_from_any_guess(notches):
    for edge in range(len(notches) + 1):
        for guess in range(-2, 15):
            found = _first(notches[edge:].__contains__, notches, guess)
            assert found == [*notches, notches.stop][edge]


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
