"""What users stored with commit ab37dd6 opens whole, and their runs go on."""

import json
import pathlib
import shutil

import chex
import jax
import numpy as np
import pytest
import released_runs as runs

import simplicity_jax as sj
from simplicity_jax._src.cli.main import main

FILES = pathlib.Path(__file__).with_name("files")
pytestmark = pytest.mark.filterwarnings("ignore:This LLC is not reliable")


def leaves(result):
    return {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(result)}


@pytest.mark.parametrize("name", ["llc", "diverged", "grid", "ed"])
def test_a_saved_result_opens_whole_and_saves_again(name, tmp_path):
    expected = json.loads((FILES / "expected.json").read_text())[name]
    sj.save(tmp_path / "again.npz", sj.load(FILES / f"{name}.npz"))
    for path in (FILES / f"{name}.npz", tmp_path / "again.npz"):
        result = sj.load(path)
        assert isinstance(result, sj.EDResult if name == "ed" else sj.LLCResult)
        assert expected["settings"].items() <= dict(result.settings).items()
        for where, (dtype, values) in expected["leaves"].items():
            found = leaves(result)[where]
            assert found.dtype.name == dtype
            np.testing.assert_array_equal(found.astype(np.float32), np.float32(values))
        assert type(result).__name__ in repr(result)


def test_saved_results_work_with_the_toolkit():
    llc, ed, lost = (sj.load(FILES / f"{name}.npz") for name in ("llc", "ed", "diverged"))
    assert llc.metrics()["llc/llc"] == llc.llc and "DIVERGED" in lost.message
    assert sj.to_xarray(llc)["trace"].shape == (2, 4) and sj.to_xarray(ed)["per_path"].size == 6
    assert sj.compare(llc, llc).difference == 0 == sj.compare(ed, ed).difference
    assert len(sj.plot.traces(llc).lines) == 2
    assert sj.plot.sensitivity(sj.load(FILES / "grid.npz")).containers


def unpack(name, folder):
    shutil.unpack_archive(FILES / f"{name}.zip", folder)
    return sj.load(FILES / f"{name}.npz"), *runs.CHECKPOINTS[name]


def test_a_finished_checkpoint_gives_its_stored_result(tmp_path):
    stored, options, _ = unpack("finished", tmp_path)
    for _ in range(2):
        result = runs.estimate(checkpoint_dir=tmp_path, **options)
        np.testing.assert_array_equal(result.trace, stored.trace)
        assert result.raw_llc == pytest.approx(stored.llc, rel=1e-5)
        for name in ("llc", "per_chain", "observables", "loss", "nbeta", "localization"):
            chex.assert_trees_all_close(getattr(result, name), getattr(stored, name), atol=1e-5)
        np.testing.assert_allclose(result.diagnostics.distance, stored.diagnostics.distance)
        # Today's rules judge the chains, and that release took no measure of equilibrium.
        assert result.stderr == pytest.approx(stored.stderr, rel=0.25)
        assert np.isnan(result.diagnostics.explored) and "UNEXPLORED" in result.message


@pytest.mark.parametrize("name", [name for name in runs.CHECKPOINTS if name != "finished"])
def test_a_half_finished_checkpoint_goes_on_from_its_positions(name, tmp_path):
    unbroken, options, (finished, step) = unpack(name, tmp_path)
    result = runs.estimate(checkpoint_dir=tmp_path, **options)
    np.testing.assert_array_equal(result.trace[:finished], unbroken.trace[:finished])
    np.testing.assert_array_equal(result.trace[:, :step], unbroken.trace[:, :step])
    # On all the data a position decides its trace value. The default sampler first tunes again.
    if "sampler" in options and "data" not in options:
        np.testing.assert_allclose(result.trace[:, step], unbroken.trace[:, step], rtol=1e-3)
    if name == "half_default":  # its draws at steps 300 and 400
        draws = [r.observables["bias"]["pair"][0] for r in (result, unbroken)]
        np.testing.assert_array_equal(draws[0][:, :2], draws[1][:, :2])
    assert np.mean(result.trace[:, step:]) == pytest.approx(runs.exact_llc(), rel=0.3)
    # What that release did not measure hides nothing that the later steps show.
    assert 0.5 < result.diagnostics.explored < 2 and np.isfinite(result.diagnostics.rounding)
    np.testing.assert_array_equal(
        runs.estimate(checkpoint_dir=tmp_path, **options).trace, result.trace
    )


def test_another_run_is_refused_an_old_checkpoint(tmp_path):
    _, options, _ = unpack("half_default", tmp_path)
    with pytest.raises(ValueError, match="localization"):
        runs.estimate(checkpoint_dir=tmp_path, localization=3.0, **options)


def test_the_command_keeps_and_extends_its_old_json(tmp_path, capsys):
    (old,) = json.loads((FILES / "dln.json").read_text())["teachers"]
    store = shutil.copy(FILES / "dln.json", tmp_path)
    main([*runs.DLN, "--protocol", "paper", "--teachers", "2", "--json", str(store)])
    assert f"{old['llc']:.1f}" in capsys.readouterr().out.splitlines()[1]
    first, second = json.loads(pathlib.Path(store).read_text())["teachers"]
    assert old["trial"].items() <= first["trial"].items()
    assert all(first[name] == value for name, value in old.items() if name != "trial")
    assert second["trial"]["index"] == 1
