"""Real processes, which are really killed. They share compiled programs through a folder."""

import concurrent.futures.process
import functools
import io
import os
import pathlib
import pickle
import signal
import subprocess
import sys
import threading

import grids
import jax
import numpy as np
import pytest
from grids import DATA, MODELS, PARTS, run, serial
from problems import squared_error, unchecked

import simplicity_jax as sj
from simplicity_jax._src.core import files
from simplicity_jax._src.study import jobs

pytestmark = unchecked
HERE = pathlib.Path(__file__).parent
ONE_SET = {"data": {"web": DATA["web"]}}


@pytest.fixture(autouse=True)
def _environment(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(HERE), str(HERE.parent)]))
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "jax"))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def assert_serial(found):
    expected = serial().sel(step=found.step, part=found.part, data=found["data"])
    np.testing.assert_allclose(found.llc, expected.llc, rtol=1e-5)


KILLED_IN_THE_THIRD_SAVE = """
import os, pathlib, signal, sys
import grids
replace, saves = pathlib.Path.replace, []
def replace_or_die(partial, path):
    saves.extend([path] * path.name.endswith(".npz"))
    if len(saves) == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(partial, path)
pathlib.Path.replace = replace_or_die
grids.run(path=sys.argv[1], checkpoint_every=0)
"""


def test_after_a_kill_the_same_call_goes_on(tmp_path):
    killed = subprocess.run([sys.executable, "-c", KILLED_IN_THE_THIRD_SAVE, tmp_path], timeout=300)
    assert killed.returncode == -signal.SIGKILL and len(list(tmp_path.glob("*.chains"))) == 1
    stored = {path: path.stat().st_mtime_ns for path in tmp_path.glob("llc-*.npz")}
    assert_serial(run(path=tmp_path))
    assert len(stored) == 2 and all(path.stat().st_mtime_ns == at for path, at in stored.items())
    assert not list(tmp_path.glob("*.chains"))


def test_dask_outlives_a_killed_worker(tmp_path):
    distributed = pytest.importorskip("distributed")
    dying = functools.partial(grids.load_or_die, 20, os.getpid(), tmp_path / "killed")
    local = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    local |= {"scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"}}
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=1, **local) as cluster,
        distributed.Client(cluster) as client,
    ):
        found = run({10: MODELS[10], 20: dying}, executor=client.get_executor(), **ONE_SET)
    assert (tmp_path / "killed").exists()
    assert_serial(found)


def test_submitit_stores_its_cells_and_a_killed_job_is_a_failure(tmp_path):
    submitit = pytest.importorskip("submitit")
    executor = submitit.LocalExecutor(tmp_path / "logs")
    executor.update_parameters(timeout_min=5)
    dying = functools.partial(grids.load_or_die, 20, os.getpid(), tmp_path / "killed")
    given = {"path": tmp_path / "run", "by": {"low": PARTS["low"]}} | ONE_SET
    with pytest.warns(RuntimeWarning, match="failed. In 1 of 2 cells"):
        found = run({10: MODELS[10], 20: dying}, executor=executor, **given)
    assert_serial(found.sel(step=[10]))
    assert_serial(run(**given))
    assert not list(tmp_path.glob("run/*.failed.json"))


def test_a_worker_keeps_one_copy_of_a_loss_that_is_sent_with_every_job(monkeypatch):
    cloudpickle, seen = pytest.importorskip("cloudpickle"), []

    class Sending(concurrent.futures.ThreadPoolExecutor):
        def submit(self, fn, job):
            return super().submit(fn, cloudpickle.loads(cloudpickle.dumps(job)))

    def estimate(key, loss_fn, *problem, **options):
        seen.append(loss_fn)
        return sj.estimate_llc(key, squared_error, *problem, **options)

    serial()
    monkeypatch.setattr(jobs, "estimate_llc", estimate)
    monkeypatch.setattr(jobs, "_REMEMBERED", 0)  # so the caller's copy is not kept, as in a cluster
    with Sending(1) as executor:
        submit = executor.submit
        executor.submit = lambda *job: monkeypatch.setattr(jobs, "_REMEMBERED", 1) or submit(*job)
        assert_serial(run(loss_fn=(own := lambda *x: squared_error(*x)), executor=executor))
    assert len(seen) == 8 and len(set(seen)) == 1 and seen[0] is not own


@pytest.mark.parametrize("has_locks", [True, False])
def test_two_workers_take_the_same_cells(tmp_path, monkeypatch, has_locks):
    together, runs = threading.Barrier(2, timeout=60), []

    def estimate(*problem, **options):
        runs.append(has_locks or together.wait())
        return sj.estimate_llc(*problem, **options)

    class Twice(concurrent.futures.ThreadPoolExecutor):
        def submit(self, fn, job):
            twins.append(super().submit(fn, job))
            return super().submit(fn, job)

    twins = []
    monkeypatch.setattr(jobs, "estimate_llc", estimate)
    if not has_locks:
        monkeypatch.setattr(files, "_lock", lambda file: False)
    with Twice(2) as executor:
        assert_serial(run(executor=executor, path=tmp_path, **ONE_SET))
    assert len(runs) == (4 if has_locks else 8)
    assert not any(outcome.cause for twin in twins for outcome in twin.result())


def test_submitit_gets_one_array_and_queues_a_job_again_after_its_timeout(tmp_path, monkeypatch):
    submitit, arrays = pytest.importorskip("submitit"), []
    executor = submitit.LocalExecutor(tmp_path / "logs")
    executor.update_parameters(timeout_min=5)
    send = executor._internal_process_submissions
    monkeypatch.setattr(
        executor, "_internal_process_submissions", lambda x: arrays.append(len(x)) or send(x)
    )
    late = functools.partial(grids.load_or_die, 20, os.getpid(), tmp_path / "late", signal.SIGUSR2)
    given = {"path": tmp_path / "run", "by": {"low": PARTS["low"]}} | ONE_SET
    assert_serial(run({10: MODELS[10], 20: late}, executor=executor, **given))
    assert arrays == [2] and (tmp_path / "late").exists()


def test_ctrl_c_cancels_the_calibration():
    class Interrupted(concurrent.futures.Future):
        def result(self):
            raise KeyboardInterrupt

    future, executor = Interrupted(), concurrent.futures.Executor()
    executor.submit = lambda *job: future
    with pytest.raises(KeyboardInterrupt):
        run(executor=executor, localization=None)
    assert future.cancelled()


def test_jobs_hold_no_jax_array_and_a_broken_pool_keeps_its_finished_cells():
    class Writer(pickle.Pickler):
        def persistent_id(self, x):
            assert not isinstance(x, jax.Array)

    class Breaking(concurrent.futures.ThreadPoolExecutor):
        def submit(self, fn, job):
            Writer(io.BytesIO()).dump(job)
            if next(iter(job.cells)).step == 20:
                raise concurrent.futures.process.BrokenProcessPool("A process ended abruptly.")
            return super().submit(fn, job)

    models, data, parts = jax.device_put((MODELS, ONE_SET, PARTS))
    with Breaking(1) as executor, pytest.warns(RuntimeWarning, match="2 of 4.*BrokenProcessPool"):
        found = run(models, executor=executor, by=parts, **data)
    assert_serial(found.sel(step=[10]))
