import json
import os
import pathlib
import shutil
import signal
import subprocess
import sys
import time
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath
from problems import (
    assert_same_chains,
    interrupt,
    interrupted_at,
    regression,
    run_plain,
    run_regression,
    squared_error,
    unchecked,
    watching_chains,
)

import simplicity_jax as sj
from simplicity_jax._src.io import folder as checkpoints
from simplicity_jax._src.llc import estimate

pytestmark = unchecked
CPUS = jax.devices("cpu")
OFF_MINIMUM = regression()[0] + 0.1


def newest_header(folder):
    newest = max(folder.glob("chains_[0-9]*"), key=lambda path: int(path.name[7:]))
    return json.loads((newest / "header/metadata").read_text())


def saved_steps(folder):
    return sorted(set(newest_header(folder)["reached"]))


def batches():
    x, y = regression()[1]
    return [(x[i : i + 16], y[i : i + 16]) for i in range(0, 256, 16)]


@pytest.mark.parametrize(
    ("stop", "options"),
    [
        (25, {"sampler": None, "params": OFF_MINIMUM}),
        (75, {"chains_at_once": 1, "observables": {"w": abs}, "thin": 40}),
        (50, {"data": batches(), "n": 256}),
        (25, {"sampler": sj.samplers.nuts(), "batch_size": None}),
        (140, {"sampler": None, "num_steps": 4000, "burn_in": 100, "tolerance": 0.2}),
    ],
    ids=["from-the-mode", "in-turn", "iterable", "nuts", "tolerance"],
)
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, stop, options):
    unbroken = run_regression(**options)
    interrupt(run_regression, stop, checkpoint_dir=tmp_path, **options)
    for _ in range(2):  # the second call finds the run finished
        resumed = run_regression(checkpoint_dir=tmp_path, **options)
        np.testing.assert_array_equal(resumed.trace, unbroken.trace)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5), resumed, unbroken)


def test_a_run_moves_between_devices(tmp_path):
    options = {"sampler": None, "checkpoint_dir": tmp_path}
    interrupt(run_regression, 14, devices=CPUS[:2], **options)
    interrupt(run_regression, 50, chains_at_once=1, **options)
    assert saved_steps(tmp_path) == [80]
    resumed = run_regression(devices=CPUS[:3], **options)
    assert_same_chains(resumed, run_regression(sampler=None, devices=CPUS[:2]), 0.02)


def test_the_plain_call_resumes_with_its_choice_and_repeats_no_preparation(tmp_path, monkeypatch):
    unbroken = run_plain()
    interrupt(run_plain, 50, checkpoint_dir=tmp_path)
    monkeypatch.delattr(estimate, "choose")
    for _ in range(2):
        resumed = run_plain(checkpoint_dir=tmp_path)
        assert resumed.gamma == unbroken.gamma and resumed.relative and resumed.settings["relative"]
        assert_same_chains(resumed, unbroken, 5e-3)
        for name in ("relative_distance", "loss_share", "prior_ratio"):
            found, expected = (getattr(x.diagnostics, name) for x in (resumed, unbroken))
            assert found == pytest.approx(float(expected), rel=5e-3)


def test_ctrl_c_saves_the_last_block(tmp_path):
    before = signal.getsignal(signal.SIGINT)
    interrupt(run_regression, 50, checkpoint_dir=tmp_path)
    assert saved_steps(tmp_path) == [80] and signal.getsignal(signal.SIGINT) is before


def test_a_run_saves_and_goes_on_if_the_callers_handler_returns(tmp_path):
    seen = []
    before = signal.signal(signal.SIGTERM, lambda *_: seen.append(saved_steps(tmp_path)))
    try:
        with watching_chains(lambda x: x.clock.step == 60 and signal.raise_signal(signal.SIGTERM)):
            result = run_regression(checkpoint_dir=tmp_path)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert seen == [[80]]
    assert_same_chains(result, run_regression(), 0)


def start_process(code):
    tests = pathlib.Path(__file__).parents[1]
    command = [sys.executable, "-c", f"import conftest, os, problems\n{code}"]
    return subprocess.Popen(command, cwd=tests, env=os.environ | {"PYTHONPATH": str(tests.parent)})


def test_sigterm_saves_the_last_block_and_ends_the_process(tmp_path):
    process = start_process(
        "def kill(x): x.clock.step == 60 and os.kill(os.getpid(), 15)\n"
        "with problems.watching_chains(kill):\n"
        f"    problems.run_regression(checkpoint_dir={str(tmp_path)!r})"
    )
    assert process.wait(180) == -signal.SIGTERM and saved_steps(tmp_path) == [80]
    assert_same_chains(run_regression(checkpoint_dir=tmp_path), run_regression(), 0)


def test_a_killed_process_resumes(tmp_path):
    options = {"num_steps": 2000, "checkpoint_dir": str(tmp_path)}
    process = start_process(f"problems.run_regression(checkpoint_every=0, **{options!r})")
    try:
        deadline = time.monotonic() + 180
        while not list(tmp_path.glob("chains_[3-9]*")) and process.poll() is None:
            assert time.monotonic() < deadline
            time.sleep(0.01)
    finally:
        process.kill()
    assert process.wait() != 0 and list(tmp_path.glob("chains_*"))
    assert_same_chains(run_regression(**options), run_regression(num_steps=2000), 0)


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
        ({"localization": None}, "localization"),
        ({"localization": sj.relative(1.0)}, "relative"),
        ({"baseline": "start"}, "baseline"),
        ({"key": jax.random.key(1)}, "key"),
        ({"loss_fn": lambda w, batch: 2 * squared_error(w, batch)}, "loss_fn"),
        ({"control_variates": False}, "control_variates"),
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
    for path in copy.glob(f"chains_*/{part}/**/*"):
        if path.is_file():
            path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(ValueError, match="truncated or damaged"):
        run_regression(checkpoint_dir=copy)


def test_a_later_format_is_refused(finished, tmp_path):
    header = max(shutil.copytree(finished, tmp_path / "copy").glob("chains_*/header/metadata"))
    header.write_text(json.dumps(json.loads(header.read_text()) | {"format_version": 6}))
    with pytest.raises(ValueError, match="format version 6"):
        run_regression(checkpoint_dir=tmp_path / "copy")


@pytest.mark.parametrize("other", [lambda w: w**2 + w**4, lambda w: 1.05 * w**2, jnp.abs])
def test_a_loss_that_agrees_only_at_the_origin_is_refused(tmp_path, other):
    options = {"params": np.zeros(4, np.float32), "checkpoint_dir": tmp_path}
    run_regression(loss_fn=bowl, **options)
    with pytest.raises(ValueError, match=r"another run.*loss_fn"):
        run_regression(loss_fn=lambda w, batch: other(w).sum() + 0 * batch[1], **options)


def bowl(w, batch):
    return jnp.sum(w**2) + 0 * batch[1]


def test_another_observable_under_the_same_name_is_refused(tmp_path):
    options = {"chains_at_once": 1, "thin": 40, "checkpoint_dir": tmp_path}
    interrupt(run_regression, 25, observables={"w": abs}, **options)
    with pytest.raises(ValueError, match=r"another run.*observables\['w'\]"):
        run_regression(observables={"w": jnp.square}, **options)


def swap_an_array(newest, older):
    for path in newest.glob("arrays/*rows*"):
        shutil.copytree(older / "arrays" / path.name, path, dirs_exist_ok=True)


def change_the_step(newest, older):
    header = newest / "header" / "metadata"
    header.write_text(header.read_text().replace("[60, 60, 60]", "[80, 80, 80]"))


@pytest.mark.parametrize(
    "damage", [swap_an_array, change_the_step, lambda newest, _: shutil.rmtree(newest / "arrays")]
)
def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(tmp_path, damage):
    with interrupted_at(50):
        run_regression(checkpoint_dir=tmp_path, checkpoint_every=0)
    older, newest = sorted(tmp_path.iterdir())
    damage(newest, older)
    with pytest.warns(RuntimeWarning, match="chains_4 is truncated or damaged.*one before"):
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
    interrupt(run_regression, 25, checkpoint_dir=name)
    monkeypatch.delattr(estimate, "choose")
    assert np.all(run_regression(checkpoint_dir=name).trace[:, 1:])
    assert all(path.read_text() == "theirs" for path in foreign) and not (tmp_path / "~").exists()
    header = newest_header(folder)
    assert (header["format_version"], header["library_version"]) == (5, sj.__version__)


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
        if "progress.log" in str(path):
            raise PermissionError(13, "Permission denied", str(path))
        return opener(path, *args, **options)

    def fail(*_):
        raise ValueError("NOT_FOUND")  # as TensorStore reports it

    monkeypatch.setattr(kind, "open", guarded)
    monkeypatch.setattr(checkpoints.Folder, "_read_arrays", fail)
    with pytest.raises(PermissionError, match=r"progress\.log"):
        run_regression(checkpoint_dir=finished)


def test_a_folder_that_cannot_be_written_fails_before_the_first_step(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.delattr(estimate, "choose")
    with pytest.raises(OSError, match="file"):
        run_regression(checkpoint_dir=tmp_path / "file" / "run")


def test_a_sampler_whose_state_has_changed_is_refused(tmp_path):
    class Counting(sj.samplers.Sampler):
        names: ClassVar[str] = "a"

        def init(self, key, position, local):
            return dict.fromkeys(self.names, 0)

        def step(self, key, position, state, local):
            return position, state

    class Changed(Counting):
        names: ClassVar[str] = "ab"

    Changed.__name__ = Counting.__name__
    interrupt(run_regression, 25, sampler=Counting(), checkpoint_dir=tmp_path)
    with pytest.raises(ValueError, match="sampler's state has other arrays"):
        run_regression(sampler=Changed(), checkpoint_dir=tmp_path)
