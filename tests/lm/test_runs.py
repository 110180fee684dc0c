"""The command and the store of losses. Their runs share their programs."""

import pathlib
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import tiny
import xarray
import zarr
from problems import KEY, interrupted_at, run_regression

import simplicity_jax as sj
from simplicity_jax._src.cli.main import main
from simplicity_jax._src.cli.spelling import spelling
from simplicity_jax._src.llc.drive import Run
from simplicity_jax._src.llc.judging.advice import explain
from simplicity_jax._src.llc.judging.status import gravest
from simplicity_jax._src.lm import recording
from simplicity_jax._src.study import jobs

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
            main(["llc", *flags, *given.split(), "--devices", "1", "--chains", "2"])
        return stop.value.code, capsys.readouterr()

    code, first = command("a$_$", "b", "--plot", "heads.svg")
    assert code == 3 and "Calibration(" in first.err and (folder / "heads.svg").exists()
    assert "Pass no --step-size" in first.err and "sj." not in first.err
    results = sj.load("run/results.npz")
    assert len(results) == 10 and len({float(x.localization) for x in results.values()}) == 1
    assert len({float(x.llc) for x in results.values()}) == 10
    assert not list(folder.glob("run/*.chains"))
    for line, (name, result) in zip(first.out.splitlines()[1:], results.items(), strict=True):
        assert line.endswith(name.replace(" on text.txt", ""))
        assert sj.Regime(int(result.regime)).name in line
        assert f"{result.llc:.4g}" in line and gravest(result.status).name in line
    with monkeypatch.context() as patch:
        patch.setattr(jobs, "estimate_llc", pytest.fail)
        patch.setattr(jobs, "find_setting", pytest.fail)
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

    with interrupted_at(8):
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
    assert store.measured_from == "mode" and store.baseline < sj.lm.loss(model, sample).mean()
    wanted = sj.susceptibility(kept, kept)
    np.testing.assert_allclose(sj.susceptibility(store, store), wanted, atol=1e-6)
    assert sj.influence(store.probes, store.loss).shape == (3, 7)


SHARED = "--length 8 --steps 12 --step-size 1e-4 --probes text.txt --out run --devices 1"
KILLED_WHILE_THE_STORE_IS_MADE = """
import os, signal, sys, zarr
from simplicity_jax._src.cli.main import main
from simplicity_jax._src.study.driver import Study
Study._seconds_if_shown = lambda _, cells: dict.fromkeys(cells, 0)  # which spares compiling
create = zarr.Group.create_array
def create_or_die(group, name, **options):
    if name == "loss":
        os.kill(os.getpid(), signal.SIGKILL)
    return create(group, name, **options)
zarr.Group.create_array = create_or_die
main(sys.argv[1:])
"""


def test_a_sharded_model_in_parts_gives_the_plain_number(folder, capsys):
    def estimate(*flags):
        given = "llc b --text text.txt --length 8 --steps 40 --relative 1e4 --batch-size 4"
        with pytest.raises(SystemExit):
            main(
                [
                    *given.split(),
                    "--chains",
                    "1",
                    "--baseline",
                    "start",
                    "--step-size",
                    "1e-5",
                    *flags,
                ]
            )
        return float(capsys.readouterr().out.splitlines()[1].split()[0])

    plain = estimate("--devices", "1")
    split = estimate("--devices", "2", "--shard", "2", "--microbatches", "2")
    assert split == pytest.approx(plain, rel=0.01)
    assert plain != estimate("--devices", "1", "--compute-dtype", "bfloat16") != 0


def test_commands_share_a_folder(folder, capsys):
    def command(*flags):
        with pytest.raises(SystemExit):
            main(["llc", *flags, *SHARED.split()])
        return sj.load("run/results.npz")

    flags = ["llc", "b", "--text", "text.txt", "--relative", "1000", *SHARED.split()]
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_THE_STORE_IS_MADE, *flags])
    assert killed.returncode == -signal.SIGKILL and list(folder.glob("run/.*.zarr.partial"))
    main([*flags, "--dry-run"])
    assert capsys.readouterr().out.startswith("1 of 1 cells are left")

    shutil.copytree("b", "twin")
    (folder / "other.txt").write_text((folder / "text.txt").read_text()[::-1])
    first = command("b", "twin", "--text", "text.txt", "--relative", "1000", "--plot", "map.png")
    assert "b and twin hold identical weights" in capsys.readouterr().err
    (store,) = folder.glob("run/llc-b-text.txt-*.zarr")
    losses, table = xarray.load_dataset(store), xarray.load_dataset("run/study.zarr")
    assert losses.complete and np.isfinite(losses.probes).all()
    assert not list(folder.glob("run/.*.partial"))
    assert table.susceptibility.dims == ("step", "part", "data", "probe", "position")
    np.testing.assert_array_equal(np.isnan(table.susceptibility[1, 0, 0]), losses.token == "")

    command("b", "--text", "other.txt", "--relative", "1000")
    results = command("b", "--text", "text.txt", "--relative", "10")
    gammas = {name.split(", nbeta")[0]: x.localization for name, x in results.items()}
    expected = dict.fromkeys(["twin on text.txt", "b on other.txt"], 1000)
    assert gammas == expected | {"b on text.txt": 10, "b on text.txt (relative 1000": 1000}

    shutil.rmtree(store)
    results = command("b", "--text", "text.txt", "--relative", "1000")
    xarray.testing.assert_identical(xarray.load_dataset(store), losses)
    assert len(results) == 4 and results["b on text.txt"].llc == first["b on text.txt"].llc


def test_a_folder_of_the_release_serves_only_the_published_baseline(folder, capsys, monkeypatch):
    released = pathlib.Path(__file__).parents[1] / "released/files_6967e9f"
    shutil.unpack_archive(released / "language.zip")
    tiny.write("model")
    (path,) = folder.glob("run/llc-*.npz")
    old, content = sj.load(path), path.read_bytes()

    def command(*flags):
        given = "--length 8 --steps 12 --out run --step-size 1e-4 --relative 1000 --devices 1"
        with pytest.raises(SystemExit):
            main(["llc", "model", "--text", "text.txt", *given.split(), *flags])
        return sj.load("run/results.npz")

    # The model is not what is tested here, so another result stands for its own.
    monkeypatch.setattr(jobs, "estimate_llc", lambda *_, **__: run_regression())
    results = command()
    assert results.pop("model on text.txt").llc == run_regression().llc
    ((name, kept),) = results.items()
    assert "baseline start" in name and kept.llc == old.llc and path.read_bytes() == content
    assert f"{old.llc:.4g}" not in capsys.readouterr().out
    monkeypatch.setattr(jobs, "estimate_llc", pytest.fail)
    assert command("--baseline", "start", "--chains", "2")["model on text.txt"].llc == old.llc


@pytest.mark.parametrize("sampler", ["Adaptive", "SGLD"])
def test_all_advice_names_a_flag_that_the_command_has(sampler, capsys):
    with pytest.raises(SystemExit):
        main(["llc", "--help"])
    known, result = set(capsys.readouterr().out.split()), run_regression()
    result = result.replace(
        settings=result.settings.copy({"sampler": sampler, "baseline": "start"})
    )
    for status in sj.Status:
        for regime in sj.Regime:
            one = result.replace(status=np.full(3, int(status)), regime=np.int32(regime))
            if advice := explain(one, spelling(one)).partition(" Pass ")[2]:
                flags = {word.strip(",.") for word in advice.split() if word.startswith("--")}
                assert flags and flags <= known and "=" not in advice and "_" not in advice
