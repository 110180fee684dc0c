import json
import pathlib
import shutil
import subprocess
import sys
import time

import jax
import numpy as np
import pytest
from problems import regression, run_regression, squared_error, unchecked

import simplicity_jax as sj
from simplicity_jax._src.llc.chains.checkpoint import Checkpointer

pytestmark = unchecked


def interrupt(monkeypatch, after, **options):
    offer, calls = Checkpointer.offer, iter(range(after))

    def offer_then_stop(self, records, chains, segments, per_round, force):
        last = next(calls) == after - 1
        offer(self, records, chains, segments, per_round, last)
        if last:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpointer, "offer", offer_then_stop)
        run_regression(**options)


def batches():
    x, y = regression()[1]
    return [(x[i : i + 16], y[i : i + 16]) for i in range(0, 256, 16)]


@pytest.mark.parametrize(
    ("after", "options"),
    [
        (14, {"sampler": None}),
        (3, {"chains_at_once": 1, "observables": {"w": abs}, "thin": 40}),
        (2, {"data": batches(), "n": 256}),
        (1, {"devices": jax.devices("cpu")[:2]}),
        (1, {"sampler": sj.samplers.nuts(), "batch_size": None, "driver": "host"}),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, monkeypatch, after, options):
    unbroken = run_regression(**options)
    interrupt(monkeypatch, after, checkpoint_dir=tmp_path, **options)
    for _ in range(2):  # the second call finds the run finished
        resumed = run_regression(checkpoint_dir=tmp_path, **options)
        jax.tree.map(np.testing.assert_array_equal, resumed, unbroken)


def test_a_killed_process_resumes(tmp_path):
    options = {"driver": "host", "num_steps": 5000, "checkpoint_dir": str(tmp_path)}
    code = "import conftest, problems; problems.run_regression(checkpoint_every=0, **%r)"
    tests = pathlib.Path(__file__).parent
    process = subprocess.Popen([sys.executable, "-c", code % options], cwd=tests)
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
    header.write_text(json.dumps(json.loads(header.read_text()) | {"format_version": 2}))
    with pytest.raises(ValueError, match="format version 2"):
        run_regression(checkpoint_dir=tmp_path / "copy")
