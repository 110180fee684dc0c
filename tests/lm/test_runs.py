"""The command and the store of losses. Their runs share their programs."""

import shutil

import numpy as np
import pytest
import tiny
import xarray
import zarr
from problems import KEY

import simplicity_jax as sj
from simplicity_jax._src.cli import study
from simplicity_jax._src.cli.main import main
from simplicity_jax._src.llc.chains.loop import Run
from simplicity_jax._src.lm import recording

pytestmark = pytest.mark.filterwarnings("ignore:This LLC is")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.write("a$_$")
    tiny.write("b", change=lambda arrays: {name: 0.9 * x for name, x in arrays.items()})
    (tmp_path / "text.txt").write_text("=1+2 $\\frac$ <b> and some more plain words, twice.")
    return tmp_path


def test_the_command_and_the_store(folder, capsys, monkeypatch):
    def command(*flags):
        with pytest.raises(SystemExit) as stop:
            given = "--text text.txt --length 8 --by head --steps 12 --step-size 1e-4 --out run"
            main(["llc", *flags, *given.split()])
        return stop.value.code, capsys.readouterr()

    code, first = command("a$_$", "b", "--plot", "heads.svg")
    assert code == 3 and "Calibration(" in first.err and (folder / "heads.svg").exists()
    results = sj.load("run/results.npz")
    assert len(results) == 8 and len({float(x.localization) for x in results.values()}) == 1
    assert len({float(x.llc) for x in results.values()}) == 8
    assert not list(folder.glob("run/*.chains"))
    for line, (name, result) in zip(first.out.splitlines()[1:], results.items(), strict=True):
        assert line.endswith(name.replace(" on text.txt", ""))
        assert sj.Regime(int(result.regime)).name in line
        assert f"{result.llc:.4g}" in line and sj.Status(int(result.status.max())).name in line
    with monkeypatch.context() as patch:
        patch.setattr(study, "estimate_llc", pytest.fail)
        patch.setattr(study, "calibrate", pytest.fail)
        assert command("a$_$", "b")[1].out == first.out
        assert command("b", "--probes", "absent.txt")[0] == 1

    model, tokens = sj.lm.load("b"), sj.lm.sequences("text.txt", "b", length=8)
    result, probes = results["b on text.txt blocks/attention[1]/head_0"], tokens[[0, 1, -1]]
    options = {"mask": sj.attention_head(model, "blocks/attention[1]", 0), "num_chains": 2}
    options |= {"localization": sj.relative(float(result.localization)), "num_steps": 12}
    options |= {"sampler": sj.samplers.sgld(1e-4, noise="auto"), "checkpoint_every": 0}

    def record(path="losses.zarr", **more):
        given = {"probes": probes, "tokenizer": "b"} | options | more
        return sj.lm.record_losses(KEY, model, tokens, path, **given)

    advance = Run.advance
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Run, "advance", lambda run, c, _: advance(run, c, 8) if c.step < 8 else 1 / 0)
        record(checkpoint_dir="chains")
    partial = xarray.open_zarr("losses.zarr")
    assert np.isfinite(partial.loss[0]).values.tolist() == [True] * 2 + [False] * 4
    with pytest.raises(ValueError, match="not finished"):
        sj.susceptibility(partial, partial)
    with pytest.raises(FileExistsError):
        record()
    written = (first_draw := folder / "losses.zarr/probes/0.0.0.0").stat().st_mtime_ns
    resumed, store = record(checkpoint_dir="chains"), xarray.load_dataset("losses.zarr")
    assert first_draw.stat().st_mtime_ns == written
    assert resumed.llc == pytest.approx(result.llc, rel=1e-4) and resumed.observables == {}
    assert store.probes.dims == ("chain", "draw", "sequence", "position")
    assert "".join(store.token[0].values) == "1+2 $\\f" and store.token[2, -1] == ""

    store.to_netcdf("losses.nc")
    xarray.testing.assert_identical(xarray.load_dataset("losses.nc"), store)

    def cut_off(kind, method):
        shutil.rmtree("losses.zarr")
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(kind, method, lambda *_, **__: 1 / 0)
            record(checkpoint_dir="chains")

    for damage in (
        lambda: cut_off(zarr.Group, "create_array"),
        lambda: cut_off(Run, "advance"),  # which leaves an empty store, and finished chains
        lambda: shutil.rmtree("losses.zarr/loss"),
    ):
        damage()
        record(checkpoint_dir="chains")
        xarray.testing.assert_allclose(xarray.load_dataset("losses.zarr"), store)
    assert not list(folder.glob(".losses*"))

    sample, bind = tokens[[0, 2, 4]], recording.Partial
    watched = {"probes": bind(recording._losses, probes)}
    watched["loss"] = bind(recording._mean_loss, sample)
    kept = sj.estimate_llc(KEY, sj.lm.loss, model, tokens, observables=watched, **options)
    np.testing.assert_allclose(store.probes, kept.observables["probes"], atol=1e-5)
    at_origin = np.nan_to_num(sj.lm.token_losses(model, probes))
    np.testing.assert_allclose(store.probes.mean(("chain", "draw")), at_origin, atol=0.2)
    wanted = sj.susceptibility(kept, kept, baseline=sj.lm.loss(model, sample).mean())
    np.testing.assert_allclose(sj.susceptibility(store, store), wanted, atol=1e-6)
    assert sj.influence(store.probes, store.loss).shape == (3, 7)


def test_commands_share_a_folder(folder, capsys):
    def command(*flags):
        with pytest.raises(SystemExit):
            given = "--length 8 --steps 12 --step-size 1e-4 --probes text.txt --out run"
            main(["llc", *flags, *given.split()])
        return sj.load("run/results.npz")

    shutil.copytree("b", "twin")
    (folder / "other.txt").write_text((folder / "text.txt").read_text()[::-1])
    first = command("b", "twin", "--text", "text.txt", "--relative", "1000")
    assert "b and twin hold identical weights" in capsys.readouterr().err
    (store,) = folder.glob("run/llc-b-text.txt-*.zarr")
    losses = xarray.load_dataset(store)

    command("b", "--text", "other.txt", "--relative", "1000")
    results = command("b", "--text", "text.txt", "--relative", "10")
    gammas = {name.split(", nbeta")[0]: x.localization for name, x in results.items()}
    expected = dict.fromkeys(["twin on text.txt", "b on other.txt"], 1000)
    assert gammas == expected | {"b on text.txt": 10, "b on text.txt (relative 1000": 1000}

    shutil.rmtree(store)
    results = command("b", "--text", "text.txt", "--relative", "1000")
    xarray.testing.assert_identical(xarray.load_dataset(store), losses)
    assert len(results) == 4 and results["b on text.txt"].llc == first["b on text.txt"].llc
