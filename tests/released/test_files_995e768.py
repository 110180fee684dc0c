"""What users stored with commit 995e768 opens whole, and their runs go on."""

import json
import pathlib
import re
import shutil

import jax
import numpy as np
import pytest
import released_runs as first
import runs_995e768 as runs
import runs_6967e9f as second
import xarray
from runs_995e768 import FILES

import simplicity_jax as sj
from simplicity_jax._src.cli.main import main
from simplicity_jax._src.study import jobs

pytestmark = pytest.mark.filterwarnings("ignore:This LLC is")
EXPECTED = json.loads((FILES / "expected.json").read_text())


@pytest.mark.parametrize("name", ["llc", "grid", "calibration", "tracker"])
def test_a_saved_result_opens_whole_and_saves_again(name, tmp_path):
    sj.save(tmp_path / "again.npz", sj.load(FILES / f"{name}.npz"))
    for path in (FILES / f"{name}.npz", tmp_path / "again.npz"):
        found = {
            re.sub(r"earlier\['(\w+)'\]", r"\1", jax.tree_util.keystr(where)): x
            for where, x in jax.tree.leaves_with_path(sj.load(path))
        }
        for where, values in EXPECTED[name].items():
            np.testing.assert_array_equal(np.float32(found[where]), np.float32(values), where)


def test_a_saved_estimates_steps_count_alike():
    found = sj.load(FILES / "finished.npz")
    np.testing.assert_allclose((found.trace * found.step_weights).sum(1), found.per_chain, 1e-5)
    assert found.draw_steps.tolist() == [[300, 400, 500]] * 2
    assert "mode_error" in found.diagnostics.earlier and "curvature" in found.tuned


def test_a_tracker_carries_on_from_its_file(tmp_path):
    for name in ("tracker.npz", "tracker.weights.npz"):
        shutil.copy(FILES / name, tmp_path)
    tracker = sj.Tracker(first.key(), runs.MEASURES, path=tmp_path / "tracker.npz")
    tracker.update(30, first.PARAMS)
    before, after = sj.load(FILES / "tracker.npz"), sj.load(tmp_path / "tracker.npz")
    assert list(after) == [10, 20, 30]
    np.testing.assert_array_equal(after[20]["llc"].trace, before[20]["llc"].trace)


@pytest.mark.parametrize("name", runs.CHECKPOINTS)
def test_a_checkpoint_keeps_its_draws_and_goes_on(name, tmp_path):
    shutil.unpack_archive(FILES / f"{name}.zip", tmp_path)
    unbroken, (options, stop) = sj.load(FILES / f"{name}.npz"), runs.CHECKPOINTS[name]
    result = runs.estimate(checkpoint_dir=tmp_path, **options)
    finished, step = stop or (len(unbroken.trace), unbroken.trace.shape[1])
    np.testing.assert_allclose(result.trace[:finished], unbroken.trace[:finished], atol=1e-5)
    np.testing.assert_allclose(result.trace[:, :step], unbroken.trace[:, :step], atol=1e-5)
    assert result.gamma == unbroken.gamma and result.trace.shape == unbroken.trace.shape
    assert result.llc - result.raw_llc == pytest.approx(unbroken.llc - unbroken.raw_llc, abs=1e-4)
    allowed = 3 * np.hypot(unbroken.stderr, result.stderr) if stop else unbroken.stderr / 2
    assert result.llc == pytest.approx(unbroken.llc, abs=float(allowed))
    assert result.ok or not unbroken.ok or stop
    if "observables" in options:
        draws = [
            x.observables["bias"]["pair"][0][:, : 1 if stop else 3] for x in (result, unbroken)
        ]
        np.testing.assert_array_equal(*draws)
    if "sampler" in options:  # on all the data, a position decides its trace value
        np.testing.assert_allclose(result.trace[-1, step], unbroken.trace[-1, step], rtol=1e-3)
    again = runs.estimate(checkpoint_dir=tmp_path, **options)
    np.testing.assert_array_equal(again.trace, result.trace)


@pytest.mark.parametrize("name", runs.STUDIES)
def test_a_study_finds_its_cells(name, tmp_path, monkeypatch):
    shutil.unpack_archive(FILES / "study.zip", tmp_path)
    for function in ("estimate_llc", "find_setting"):
        monkeypatch.setattr(jobs, function, pytest.fail)
    with pytest.warns(RuntimeWarning, match="2 of 6 cells"):  # the whole model, which is new
        found = runs.study(tmp_path, **runs.STUDIES[name])
    assert found.drop_sel(part="all").llc.values.tolist() == EXPECTED[name]


def test_the_dln_command_keeps_its_rows(tmp_path, capsys):
    (old,) = json.loads((FILES / "dln.json").read_text())["teachers"]
    store = shutil.copy(FILES / "dln.json", tmp_path)
    main([*second.DLN, "--protocol", "equilibrium", "--teachers", "1", "--json", str(store)])
    assert f"{old['llc']:.1f}" in capsys.readouterr().out
    assert json.loads(pathlib.Path(store).read_text())["teachers"] == [old]


def test_a_language_models_files_open_and_a_half_finished_store_is_completed(tmp_path, monkeypatch):
    for package in ("safetensors", "tokenizers", "zarr"):
        pytest.importorskip(package)
    monkeypatch.syspath_prepend(FILES.parents[1] / "lm")
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(FILES / "language.zip")
    __import__("tiny").write("model")
    finished, half = (xarray.open_zarr(f"{name}.zarr").load() for name in ("finished", "half"))
    assert np.isfinite(sj.susceptibility(finished, finished)).all()
    second.record_losses("half.zarr", checkpoint_dir="half")
    completed = xarray.open_zarr("half.zarr")
    assert completed.complete and np.isfinite(completed.probes).all()
    np.testing.assert_array_equal(completed.probes[0, :2], half.probes[0, :2])

    old = sj.load("run/results.npz")
    monkeypatch.setattr(jobs, "estimate_llc", pytest.fail)
    with pytest.raises(SystemExit):
        main(second.COMMAND)
    assert {name: x.llc for name, x in sj.load("run/results.npz").items()} == {
        name: x.llc for name, x in old.items()
    }
