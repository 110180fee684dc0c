"""Short of a minimum, every analysis measures from the mode, or as published from the start."""

import functools

import jax
import numpy as np
import pytest
from problems import KEY, run_regression, squared_error, unchecked
from toolkit import gaussian
from toolkit.gaussian import EVERY, FIRST_TWO, GAMMA, NBETA, START, X, Y, mean_loss

import simplicity_jax as sj

pytestmark = unchecked
OPTIONS = {"sampler": sj.samplers.underdamped(0.02, momentum=0.5), "batch_size": 256, "thin": 4}
OPTIONS |= {"observables": {"probes": gaussian.probes, "loss": mean_loss}, "progress": False}
OPTIONS |= {"num_chains": 128, "num_steps": 900, "burn_in": 100}
STUDENT = 2.201 / 1.96  # by which an error from twelve stretches is widened


@functools.cache
def sampled(part=False, baseline="mode"):
    mask = FIRST_TWO if part else EVERY
    return run_regression(START, mask=mask, localization=GAMMA, baseline=baseline, **OPTIONS)


def in_fours(run):
    """Each chain has random numbers of its own, so these are the runs of 32 keys."""
    return [run.isel(chain=slice(i, i + 4)) for i in range(0, 128, 4)]


@pytest.mark.parametrize("baseline", ["mode", "start"])
def test_observables_and_wbic(baseline):
    result, mode = sampled(baseline=baseline), gaussian.posterior(EVERY)[0]
    anchor = mode if baseline == "mode" else START
    np.testing.assert_allclose(result.at_baseline["probes"], gaussian.probes(anchor), atol=2e-3)
    assert result.baseline_loss == pytest.approx(mean_loss(anchor), rel=1e-3)
    expected = 256 * (mean_loss(mode) + gaussian.llc(EVERY) / NBETA)
    assert result.wbic == pytest.approx(expected, rel=0.005)
    assert result.raw_llc == pytest.approx(gaussian.llc(EVERY) - gaussian.drop(), abs=0.05)


@pytest.mark.parametrize("baseline", ["mode", "start"])
def test_the_export_has_its_baseline_and_draws_line_up_with_the_trace(baseline):
    found = sj.to_xarray(sampled(baseline=baseline))
    assert found["probes"].dims[:2] == found["trace"].dims == ("chain", "draw")
    assert found.attrs["baseline"] == baseline and found.attrs["burn_in"] == 100
    for at_baseline in (found.attrs["baseline_loss"], found["loss"].attrs["at_baseline"]):
        np.testing.assert_allclose(found.trace, NBETA * (found["loss"] - at_baseline), atol=1e-3)
    assert (
        sj.plot.traces(sampled(baseline=baseline))
        .get_ylabel()
        .endswith("L(m))" if baseline == "mode" else "L(w*))")
    )


def test_arviz_reads_the_export():
    rhat = pytest.importorskip("arviz").rhat(sj.to_xarray(sampled())[["trace"]])
    assert float(rhat["trace"]) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("correlation", [False, True])
def test_influence_and_its_error(correlation):
    exact, run = gaussian.influence(), sj.to_xarray(sampled())
    scale = np.sqrt(np.outer(np.diag(exact), np.diag(exact)))
    exact, scale = (exact / scale, 1) if correlation else (exact, scale)
    given = {"correlation": correlation, "return_stderr": True}
    found, error = sj.influence(run.probes, run.probes, **given)
    assert (abs(found - exact) <= 4 * error + 1e-5).all() and (error < 0.04 * scale).all()
    keys = [sj.influence(x.probes[..., :3], x.probes[..., 3:], **given) for x in in_fours(run)]
    values, errors = np.moveaxis(keys, 1, 0)
    assert np.mean(errors.mean(0) / values.std(0, ddof=1)) == pytest.approx(STUDENT, abs=0.2)


@pytest.mark.parametrize("baseline", ["mode", "start"])
def test_susceptibility_is_the_closed_form_within_its_error(baseline):
    exact, part = gaussian.susceptibility(FIRST_TWO, baseline == "start"), sampled(True, baseline)
    full = sampled(False, baseline)
    found, error = sj.susceptibility(part, full, return_stderr=True)
    assert (abs(found - exact) < 4 * error).all() and error.max() < 0.03 * abs(exact).max()
    np.testing.assert_allclose(sj.susceptibility(*map(sj.to_xarray, (part, full))), found, 1e-4)


@pytest.mark.parametrize("shift", [0, 1])
def test_a_susceptibilitys_error_is_the_spread_between_keys(shift):
    """With a shift, the two runs have different random numbers."""
    parts, fulls = (in_fours(sj.to_xarray(sampled(part))) for part in (True, False))
    pairs = zip(parts, fulls[shift:] + fulls[:shift], strict=True)
    keys = [sj.susceptibility(part, full, return_stderr=True) for part, full in pairs]
    values, errors = np.moveaxis(keys, 1, 0)
    assert np.mean(errors.mean(0) / values.std(0, ddof=1)) == pytest.approx(STUDENT, abs=0.2)


def test_a_susceptibility_needs_two_runs_of_one_posterior():
    with pytest.raises(ValueError, match="need the observables"):
        sj.susceptibility(sampled(), sampled(), probes="other")
    for change in (
        {"relative": np.True_},
        {"localization": np.float32(1)},
        {"nbeta": np.float32(1)},
    ):
        pair = sampled(True), sampled().replace(**change)
        for runs in (pair, map(sj.to_xarray, pair)):
            with pytest.raises(ValueError, match=r"localization=full\.gamma"):
                sj.susceptibility(*runs)


@pytest.mark.parametrize("baseline", ["mode", "start"])
def test_each_point_of_a_grid_has_its_own_mode(baseline):
    given = OPTIONS | {"mask": EVERY, "localization": [GAMMA, 40.0], "baseline": baseline}
    grid = sj.llc_sensitivity(KEY, squared_error, START, (X, Y), **given)
    exact = [gaussian.llc(EVERY, x) - gaussian.drop(x) * (baseline == "start") for x in (GAMMA, 40)]
    np.testing.assert_allclose(grid.llc.ravel(), exact, atol=0.05)


@pytest.mark.usefixtures("optimised")
def test_volume_scaling_goes_down_to_the_minimum():
    problem = KEY, squared_error, START, jax.tree.map(lambda x: x[:16], (X, Y))
    found = sj.volume_llc(*problem, mask=FIRST_TWO, num_particles=128)
    assert found.ok and found.llc == pytest.approx(1, rel=0.1)
    # The minimum lies outside the smallest box, and rounding hides all but the rim of the next.
    for given in ({"baseline": "start"}, {"radius": 0.005}, {"radius": 0.02}):
        assert not sj.volume_llc(*problem, mask=FIRST_TWO, num_particles=128, **given).ok


@pytest.mark.usefixtures("optimised")
def test_the_error_of_volume_scaling_covers_an_undecided_multiplicity():
    problem = lambda w, batch: (w[0] * w[1]) ** 2, np.zeros(2, np.float32), np.zeros(1)
    found = [sj.volume_llc(jax.random.key(i), *problem, num_particles=128) for i in range(6)]
    assert {int(x.multiplicity) for x in found} == {1, 2}
    assert all(abs(x.llc - 0.5) < 3 * x.stderr for x in found)
