"""What users stored with commit 6967e9f opens whole, and their runs go on."""

import json
import pathlib
import re
import shutil

import jax
import numpy as np
import pytest
import released_runs as first
import runs_6967e9f as runs
import xarray
from runs_6967e9f import FILES

import simplicity_jax as sj
from benchmarks.common.store import Store
from simplicity_jax._src.cli.main import main
from simplicity_jax._src.io.folder import Folder

pytestmark = pytest.mark.filterwarnings("ignore:This LLC is")


def leaves(result):
    """By the paths that they had. What only that release measured is now under `earlier`."""
    found = {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(result)}
    return {re.sub(r"earlier\['(\w+)'\]", r"\1", where): x for where, x in found.items()}


@pytest.mark.parametrize("name", ["llc", "grid", "layers", "calibration", "tracker"])
def test_a_saved_result_opens_whole_and_saves_again(name, tmp_path):
    expected = json.loads((FILES / "expected.json").read_text())[name]
    sj.save(tmp_path / "again.npz", sj.load(FILES / f"{name}.npz"))
    for path in (FILES / f"{name}.npz", tmp_path / "again.npz"):
        found = leaves(sj.load(path))
        for where, values in expected.items():
            np.testing.assert_array_equal(np.float32(found[where]), np.float32(values), where)


def test_a_saved_estimate_is_one_from_the_start():
    found = sj.load(FILES / "llc.npz")
    assert found.raw_llc == found.llc and found.settings["baseline"] == "start"
    assert found.gamma == sj.relative(2.0) and found.baseline_loss == found.loss
    assert {"climb", "quadratic_bound"} <= found.diagnostics.earlier.keys()
    assert np.isnan(found.diagnostics.prior_ratio) and "llc/climb" in found.metrics()
    assert found.message and "baseline=start" in repr(found)


def test_a_saved_calibration_gives_its_options():
    found = sj.load(FILES / "calibration.npz")
    expected = {"localization": sj.relative(3.16), "nbeta": pytest.approx(64 / np.log(64))}
    assert found.options == expected | {"batch_size": 64, "num_steps": 1600}
    assert found.ok and found.message.startswith("This setting is LOCAL for every model.")
    lines = sj.plot.calibration(found).lines
    assert 3.16 in np.concatenate([np.ravel(line.get_xdata()) for line in lines])


def test_a_tracker_carries_on_from_its_file(tmp_path):
    path = shutil.copy(FILES / "tracker.npz", tmp_path)
    before = sj.load(path)

    def llc(key, params, **setting):
        options = {"nbeta": 100.0, "num_chains": 2, "num_steps": 40} | setting
        return sj.estimate_llc(key, first.loss_fn, params, first.DATA, **options)

    tracker = sj.Tracker(first.key(), runs.MEASURES | {"llc": llc}, path=path)
    tracker.update(30, first.PARAMS)
    after = sj.load(path)
    assert list(after) == [10, 20, 30] and tracker.curve("norm")[0].tolist() == [10, 20, 30]
    np.testing.assert_array_equal(after[10]["llc"].trace, before[10]["llc"].trace)


@pytest.mark.parametrize("name", runs.CHECKPOINTS)
def test_a_checkpoint_goes_on_from_its_positions(name, tmp_path):
    shutil.unpack_archive(FILES / f"{name}.zip", tmp_path)
    unbroken, (options, stop) = sj.load(FILES / f"{name}.npz"), runs.CHECKPOINTS[name]
    result = first.estimate(checkpoint_dir=tmp_path, **options)
    finished, step = stop or (2, 600)
    raw = result.trace - (result.llc - result.raw_llc)
    np.testing.assert_allclose(raw[:finished], unbroken.trace[:finished], atol=1e-4)
    np.testing.assert_allclose(raw[:, :step], unbroken.trace[:, :step], atol=1e-4)
    if stop is None:
        assert result.raw_llc == pytest.approx(unbroken.llc, rel=1e-5)
        for name in ("explored", "distance"):
            found, stored = (getattr(x.diagnostics, name) for x in (result, unbroken))
            np.testing.assert_allclose(found, stored, rtol=0.02, err_msg=name)
    else:
        assert np.mean(result.trace[:, step:]) == pytest.approx(first.exact_llc(), rel=0.3)
    # On all the data a position decides its trace value. The default sampler first tunes again.
    if stop and "sampler" in options and "data" not in options:
        np.testing.assert_allclose(result.trace[:, step], unbroken.trace[:, step], rtol=1e-3)
    if "observables" in options:  # the draw at step 300
        draws = [r.observables["bias"]["pair"][0] for r in (result, unbroken)]
        np.testing.assert_array_equal(draws[0][:, 0], draws[1][:, 0])
    again = first.estimate(checkpoint_dir=tmp_path, **options)
    np.testing.assert_array_equal(again.trace, result.trace)


@pytest.mark.parametrize("baseline", ["mode", "start"])
def test_either_baseline_takes_over_stiff_chains_that_began_off_the_minimum(baseline, tmp_path):
    shutil.unpack_archive(FILES / "half_stiff.zip", tmp_path)
    unbroken = sj.load(FILES / "half_stiff.npz")
    result = first.estimate(checkpoint_dir=tmp_path, baseline=baseline, **runs.STIFF)
    design = np.column_stack([runs.STIFF["data"][0], np.ones(64)]).astype(float)
    hessian, gamma = float(result.nbeta) * design.T @ design / 64, first.LOCALIZATION
    to_minimum = np.array([0, 0, 0, 0.5])
    left = np.linalg.solve(hessian + gamma * np.eye(4), gamma * to_minimum)
    drop = to_minimum @ hessian @ to_minimum - left @ hessian @ left  # half of it for each output
    exact = np.trace(np.linalg.solve(hessian + gamma * np.eye(4), hessian))

    shift = float(result.llc - result.raw_llc)
    assert shift == pytest.approx(drop if baseline == "mode" else 0, rel=0.02)
    np.testing.assert_allclose(result.trace[:, :400] - shift, unbroken.trace[:, :400], atol=0.01)
    assert result.trace[:, 400:].mean() - shift == pytest.approx(exact - drop, abs=0.25 * exact)


def test_what_version_2_did_not_measure_hides_no_later_reading(tmp_path, monkeypatch):
    shutil.unpack_archive(FILES / "half_default.zip", tmp_path)
    header, arrays = Folder(tmp_path).newest()
    added = "virial", "rounding", "blur", "excess", "norm", "fall"  # by version 3
    older = {name: x for name, x in arrays.items() if not name.endswith(added)}
    monkeypatch.setattr(Folder, "newest", lambda _: (header | {"format_version": 2}, older))
    found = first.estimate(checkpoint_dir=tmp_path, **runs.WATCHED).diagnostics
    assert found.explored == pytest.approx(1, abs=0.4) and np.isfinite(found.rounding)


def test_the_dln_command_keeps_its_rows(tmp_path, capsys):
    (old,) = json.loads((FILES / "dln.json").read_text())["teachers"]
    store = shutil.copy(FILES / "dln.json", tmp_path)
    main([*runs.DLN, "--protocol", "paper", "--teachers", "1", "--json", str(store)])
    assert f"{old['llc']:.1f}" in capsys.readouterr().out
    assert old in json.loads(pathlib.Path(store).read_text())["teachers"]


def test_a_benchmark_reads_its_part(tmp_path):
    store = Store(shutil.copytree(FILES / "benchmark", tmp_path / "out"))
    assert store.once("part", pytest.fail) == {"llc": 1.5}


@pytest.fixture
def language(tmp_path, monkeypatch):
    for package in ("safetensors", "tokenizers", "zarr"):
        pytest.importorskip(package)
    monkeypatch.syspath_prepend(FILES.parents[1] / "lm")
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(FILES / "language.zip")
    __import__("tiny").write("model")


def test_a_store_of_losses_opens_and_a_half_finished_one_is_completed(language):
    finished, half = (xarray.open_zarr(f"{name}.zarr").load() for name in ("finished", "half"))
    assert np.isfinite(sj.susceptibility(finished, finished)).all()
    runs.record_losses("half.zarr", checkpoint_dir="half")
    completed = xarray.open_zarr("half.zarr")
    assert completed.complete and np.isfinite(completed.probes).all()
    np.testing.assert_array_equal(completed.probes[0, :2], half.probes[0, :2])


def test_the_llc_command_loses_nothing_of_its_old_folder(language):
    stored = {path: path.read_bytes() for path in pathlib.Path("run").glob("llc-*.npz")}
    old = sj.load("run/results.npz")["model"]
    with pytest.raises(SystemExit):
        main(runs.COMMAND)
    assert stored and all(path.read_bytes() == content for path, content in stored.items())
    assert any(x.llc == old.llc for x in sj.load("run/results.npz").values())
