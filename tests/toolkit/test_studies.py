"""Comparing results, and keeping whole studies."""

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import scipy.stats
import xarray
from problems import KEY, regression, run_regression, unchecked

import simplicity_jax as sj

pytestmark = unchecked


def degree(key, w, **options):
    return sj.effective_degree(key, jnp.inner, w, regression()[1][0], **{"num_paths": 6} | options)


@pytest.fixture(scope="module")
def sound():
    return run_regression().replace(ok=jnp.array(True))


def test_results_of_different_quantities_are_not_compared(sound):
    others = {
        "localization": sound.replace(localization=100 * sound.localization, llc=sound.llc + 9),
        "nbeta": sound.replace(nbeta=2 * sound.nbeta),
    }
    others["baseline"] = sound.replace(settings=sound.settings.copy({"baseline": "start"}))
    kind = sound.replace(relative=np.True_)
    for name, other in [*others.items(), ("localization", kind)]:
        with pytest.warns(RuntimeWarning, match=f"differ in {name}, so"):
            found = sj.compare(sound, other)
        assert not found.ok
    assert not jax.jit(sj.compare)(sound, others["nbeta"]).ok and sj.compare(sound, sound).ok

    w = regression()[0]
    first = degree(KEY, w)
    assert sj.compare(first, first.replace(settings=first.settings.copy({"num_paths": 9}))).ok
    with pytest.warns(RuntimeWarning, match="differ in normalize"):
        assert not sj.compare(first, degree(KEY, w, normalize=not first.settings["normalize"])).ok


def test_a_comparison_has_the_errors_that_its_results_carry(sound):
    other = run_regression(key=jax.random.key(1))
    wider = [x.replace(stderr=5 * x.stderr) for x in (sound, other)]
    assert sj.compare(*wider).stderr == pytest.approx(5 * float(sj.compare(sound, other).stderr))
    shorter = other.replace(trace=other.trace[:, :100])  # so the draws cannot be paired
    assert sj.compare(sound, shorter).stderr == pytest.approx(np.hypot(sound.stderr, other.stderr))


def test_groups_are_compared_as_by_welchs_test(sound):
    rng, verdicts = np.random.default_rng(0), []
    for shift in np.linspace(0, 5, 20):
        values = rng.normal(0, 1, 3), rng.normal(shift, 2, 5)
        groups = [[sound.replace(llc=x, stderr=np.float32(0.01)) for x in v] for v in values]
        found, expected = sj.compare(*groups), scipy.stats.ttest_ind(*values[::-1], equal_var=False)
        assert found.difference / found.stderr == pytest.approx(expected.statistic, rel=1e-4)
        assert found.ok and found.differs == (expected.pvalue < 0.0455)
        verdicts.append(bool(found.differs))
    assert set(verdicts) == {True, False}
    same = sj.compare([sound] * 2, [sound, sound.replace(ok=False)])
    assert same.stderr == pytest.approx(float(sound.stderr)) and not same.ok
    with pytest.raises(ValueError, match="two results or more"):
        sj.compare([sound], [sound] * 3)


MEASURES = {
    "llc": lambda key, w: run_regression(w, key=key),
    "ed/train": degree,
    "step": lambda key, w: jnp.linalg.norm(w),
}


def test_a_restarted_tracker_carries_on(tmp_path):
    path, w = tmp_path / "history.npz", regression()[0]
    whole = sj.Tracker(KEY, MEASURES)
    for step in (1, 2, 3):
        whole.update(step, w * step)
        sj.Tracker(KEY, MEASURES, path=path).update(step, w * step)
    restarted = sj.Tracker(KEY, MEASURES, path=path)
    jax.tree.map(np.testing.assert_array_equal, restarted.history, whole.history)
    assert len(sj.plot.along_training(sj.load(path), "llc").lines[0].get_xdata()) == 3

    with ocp.CheckpointManager(tmp_path / "run") as manager:
        for step, scale in {3: 3, 4: 9}.items():
            manager.save(step, args=ocp.args.StandardSave({"w": scale * w}))
    restarted.update_from_checkpoints(tmp_path / "run", {"w": w}, get_params=lambda x: x["w"])
    np.testing.assert_allclose(restarted.curve("step")[1] / np.linalg.norm(w), [1, 2, 3, 9], 1e-5)


def test_a_tracker_overwrites_no_other_file(tmp_path, sound):
    sj.save(tmp_path / "llc.npz", sound)
    with pytest.raises(ValueError, match="other than a tracker's history"):
        sj.Tracker(KEY, MEASURES, path=tmp_path / "llc.npz")
    assert sj.load(tmp_path / "llc.npz").llc == sound.llc


def test_a_history_lies_along_its_steps(tmp_path):
    tracker = sj.Tracker(KEY, MEASURES)
    for step in (20, 10):
        tracker.update(step, regression()[0] * step / 10)
    sj.save(tmp_path / "history.npz", tracker)
    sj.to_xarray(sj.load(tmp_path / "history.npz")).to_netcdf(tmp_path / "history.nc")
    found = xarray.load_dataset(tmp_path / "history.nc")
    assert list(found["step"]) == [10, 20] and found["llc.trace"].shape == (2, 3, 60)
    for name, variable in {"llc": "llc", "ed/train": "ed.train", "step": "_step"}.items():
        np.testing.assert_allclose(found[variable], tracker.curve(name)[1])
        assert found[variable].attrs["long_name"] == name
    np.testing.assert_allclose(found["llc.stderr"], tracker.curve("llc")[2])


def test_results_by_layer_are_saved_and_exported(tmp_path, sound):
    parts = {"b/head_0": sound, "=a": run_regression(num_steps=200)}
    sj.save(tmp_path / "parts.npz", parts)
    restored = sj.load(tmp_path / "parts.npz")
    assert list(restored) == list(parts)
    jax.tree.map(np.testing.assert_array_equal, restored, parts)
    (found := sj.to_xarray(restored)).to_netcdf(tmp_path / "parts.nc")
    assert found["llc"].sel(part="=a") == parts["=a"].llc and found["trace"].shape == (2, 3, 100)
    assert list(found["regime"]) == [part.regime for part in parts.values()]
