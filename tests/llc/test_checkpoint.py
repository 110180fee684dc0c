import json
import os
import pathlib
import shutil
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath
from problems import assert_same_chains, regression, run_regression, squared_error, unchecked

import simplicity_jax as sj
from simplicity_jax._src.io import folder as checkpoints
from simplicity_jax._src.llc import estimator
from simplicity_jax._src.llc.chains import loop

pytestmark = unchecked


def interrupt(monkeypatch, after, **options):
    """Stops a run once it has advanced by 20 steps `after` times, saving each time."""
    advance, calls = loop.Run.advance, iter(range(after + 1))

    def advance_or_stop(run, chains, steps):
        if next(calls) == after:
            raise KeyboardInterrupt
        return advance(run, chains, 20)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop.Run, "advance", advance_or_stop)
        run_regression(checkpoint_every=0, **options)


def batches():
    x, y = regression()[1]
    return [(x[i : i + 16], y[i : i + 16]) for i in range(0, 256, 16)]


@pytest.mark.parametrize(
    ("after", "options"),
    [
        (2, {"sampler": None}),
        (7, {"chains_at_once": 1, "observables": {"w": abs}, "thin": 40}),
        (2, {"data": batches(), "n": 256}),
        (1, {"sampler": sj.samplers.nuts(), "batch_size": None}),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, monkeypatch, after, options):
    unbroken = run_regression(**options)
    interrupt(monkeypatch, after, checkpoint_dir=tmp_path, **options)
    for _ in range(2):  # the second call finds the run finished
        resumed = run_regression(checkpoint_dir=tmp_path, **options)
        np.testing.assert_array_equal(resumed.trace, unbroken.trace)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5), resumed, unbroken)


def test_a_run_moves_between_drivers_and_devices(tmp_path, monkeypatch):
    options = {"sampler": None, "checkpoint_dir": tmp_path}
    interrupt(monkeypatch, 2, **options)
    interrupt(monkeypatch, 5, chains_at_once=1, driver="host", **options)
    resumed = run_regression(devices=jax.devices("cpu")[:2], **options)
    assert_same_chains(resumed, unbroken := run_regression(sampler=None))
    np.testing.assert_array_equal(resumed.gradient_evaluations, unbroken.gradient_evaluations)


def test_resuming_repeats_no_start_up_work(tmp_path, monkeypatch):
    interrupt(monkeypatch, 1, checkpoint_dir=tmp_path, sampler=None)
    unbroken = run_regression(sampler=None)
    monkeypatch.delattr(loop.Run, "start")
    monkeypatch.delattr(estimator, "prepare_reference")
    assert_same_chains(run_regression(checkpoint_dir=tmp_path, sampler=None), unbroken, 0)


def test_a_killed_process_resumes(tmp_path):
    options = {"driver": "host", "num_steps": 2000, "checkpoint_dir": str(tmp_path)}
    code = "import conftest, problems; problems.run_regression(checkpoint_every=0, **%r)"
    tests = pathlib.Path(__file__).parents[1]
    environment = os.environ | {"PYTHONPATH": str(tests.parent)}
    process = subprocess.Popen([sys.executable, "-c", code % options], cwd=tests, env=environment)
    try:
        deadline = time.monotonic() + 180
        while not list(tmp_path.glob("chains_[3-9]*")) and process.poll() is None:
            assert time.monotonic() < deadline
            time.sleep(0.01)
    finally:
        process.kill()
    assert process.wait() != 0 and list(tmp_path.glob("chains_*"))
    resumed = run_regression(**options)
    np.testing.assert_array_equal(
        resumed.trace, run_regression(**options | {"checkpoint_dir": None}).trace
    )


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    run_regression(checkpoint_dir=folder)
    return folder


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"params": regression()[0][::-1]}, "params"),
        ({"data": regression(n=128)[1]}, "in n,"),
        ({"data": jax.tree.map(lambda x: x[::-1], regression()[1])}, "data"),
        ({"sampler": sj.samplers.sgld(2e-3)}, "sampler's arguments"),
        ({"localization": 2}, "localization"),
        ({"key": jax.random.key(1)}, "key"),
        ({"loss_fn": lambda w, batch: 2 * squared_error(w, batch)}, "loss_fn"),
        ({"control_variates": True}, "control_variates"),
    ],
)
def test_another_runs_checkpoint_is_refused_and_kept(finished, change, named):
    before = sorted(finished.rglob("*"))
    with pytest.raises(ValueError, match=f"another run.*{named}"):
        run_regression(checkpoint_dir=finished, **change)
    assert sorted(finished.rglob("*")) == before


@pytest.mark.parametrize("part", ["header", "arrays", ""])
def test_a_truncated_checkpoint_gets_a_clear_error(finished, tmp_path, part):
    copy = shutil.copytree(finished, tmp_path / "copy")
    for path in (next(copy.glob("chains_*")) / part).rglob("*"):
        if path.is_file():
            path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(ValueError, match="truncated or damaged"):
        run_regression(checkpoint_dir=copy)


def test_a_later_format_is_refused(finished, tmp_path):
    header = next(shutil.copytree(finished, tmp_path / "copy").glob("chains_*/header/metadata"))
    header.write_text(json.dumps(json.loads(header.read_text()) | {"format_version": 4}))
    with pytest.raises(ValueError, match="format version 4"):
        run_regression(checkpoint_dir=tmp_path / "copy")


@pytest.mark.parametrize("other", [lambda w: w**2 + w**4, lambda w: 1.05 * w**2, jnp.abs])
def test_a_loss_that_agrees_only_at_the_origin_is_refused(tmp_path, monkeypatch, other):
    options = {"params": np.zeros(4, np.float32), "checkpoint_dir": tmp_path}
    interrupt(monkeypatch, 1, loss_fn=bowl, **options)
    with pytest.raises(ValueError, match=r"another run.*loss_fn"):
        run_regression(loss_fn=lambda w, batch: other(w).sum() + 0 * batch[1], **options)


def bowl(w, batch):
    return jnp.sum(w**2) + 0 * batch[1]


def test_another_observable_under_the_same_name_is_refused(tmp_path, monkeypatch):
    options = {"chains_at_once": 1, "thin": 40, "checkpoint_dir": tmp_path}
    interrupt(monkeypatch, 1, observables={"w": abs}, **options)
    with pytest.raises(ValueError, match=r"another run.*observables\['w'\]"):
        run_regression(observables={"w": jnp.square}, **options)


def swap_an_array(newest, older):
    for path in newest.glob("arrays/*position*"):
        shutil.copytree(older / "arrays" / path.name, path, dirs_exist_ok=True)


def change_the_step(newest, older):
    header = newest / "header" / "metadata"
    header.write_text(header.read_text().replace('"step": 60', '"step": 80'))


@pytest.mark.parametrize(
    "damage", [swap_an_array, change_the_step, lambda newest, _: shutil.rmtree(newest / "arrays")]
)
def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(tmp_path, monkeypatch, damage):
    interrupt(monkeypatch, 3, checkpoint_dir=tmp_path)
    older, newest = sorted(tmp_path.iterdir())
    damage(newest, older)
    with pytest.warns(RuntimeWarning, match="chains_3 is truncated or damaged.*one before"):
        assert_same_chains(run_regression(checkpoint_dir=tmp_path), run_regression(), 0)
    assert newest.exists()


@pytest.mark.parametrize("name", ["run[1]", "a*b? #é", "~/runs"])
def test_any_folder_name_resumes_and_others_files_are_left_alone(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    folder = tmp_path / name.replace("~", "home")
    foreign = [folder / part / "data" for part in ("100.orbax-checkpoint-tmp", "7", "chains_x")]
    for path in foreign:
        path.parent.mkdir(parents=True)
        path.write_text("theirs")
    interrupt(monkeypatch, 3, checkpoint_dir=name)
    monkeypatch.delattr(loop.Run, "start")
    assert np.all(run_regression(checkpoint_dir=name).trace[:, 1:])
    assert all(path.read_text() == "theirs" for path in foreign) and not (tmp_path / "~").exists()
    header = json.loads((folder / "chains_4/header/metadata").read_text())
    assert (header["format_version"], header["library_version"]) == (3, sj.__version__)


def test_an_address_stays_an_address(tmp_path, monkeypatch):
    class ReachedError(Exception):
        pass

    def refuse(path):
        raise ReachedError(str(path))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(type(epath.Path("gs://bucket")), "exists", refuse)
    with pytest.raises(ReachedError, match=r"^gs://bucket/runs$"):
        run_regression(checkpoint_dir="gs://bucket/runs")
    assert not list(tmp_path.iterdir())


def test_a_checkpoint_that_may_not_be_read_is_not_called_damaged(finished, monkeypatch):
    kind, opener = type(epath.Path(finished)), type(epath.Path(finished)).open

    def guarded(path, *args, **options):
        if "trace" in str(path):
            raise PermissionError(13, "Permission denied", str(path))
        return opener(path, *args, **options)

    def fail(*_):
        raise ValueError("NOT_FOUND")  # as TensorStore reports it

    monkeypatch.setattr(kind, "open", guarded)
    monkeypatch.setattr(checkpoints.Folder, "_read_arrays", fail)
    with pytest.raises(PermissionError, match="trace"):
        run_regression(checkpoint_dir=finished)


def test_a_folder_that_cannot_be_written_fails_before_the_first_step(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.delattr(loop.Run, "start")
    with pytest.raises(OSError, match="file"):
        run_regression(checkpoint_dir=tmp_path / "file" / "run")


def test_what_an_older_version_did_not_measure_hides_no_later_fault(tmp_path, monkeypatch):
    options = {"sampler": sj.samplers.sgld(0.02), "num_steps": 400, "burn_in": 0}
    interrupt(monkeypatch, 6, checkpoint_dir=tmp_path, **options)
    newest = checkpoints.Folder.newest

    def older(folder):
        header, arrays = newest(folder)
        added = ("virial", "rounding", "blur", "excess", "norm", "fall")
        return header, {name: x for name, x in arrays.items() if not name.endswith(added)}

    monkeypatch.setattr(checkpoints.Folder, "newest", older)
    found = run_regression(checkpoint_dir=tmp_path, **options).diagnostics
    assert found.explored > 1 and np.isfinite(found.rounding) and np.isnan(found.loss_share)
