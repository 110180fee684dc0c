"""How `files_6967e9f/` was made: run this from `tests/`, with that commit installed."""

import contextlib
import json
import os
import pathlib
import shutil
import sys
import tempfile
from unittest import mock

sys.path += [os.path.abspath("lm"), os.path.abspath("..")]

import jax
import jax.numpy as jnp
import released_runs as first
import runs_6967e9f as runs
import tiny

import simplicity_jax as sj
from benchmarks.common.store import Store
from simplicity_jax._src.cli.main import main as command
from simplicity_jax._src.llc.chains.loop import Run

OUT = runs.FILES.resolve()


@contextlib.contextmanager
def stopped_at(stop):
    advance = Run.advance

    def advance_until(run, chains, steps):
        if stop is None or chains.index[0] != stop[0]:
            return advance(run, chains, steps)
        if chains.step == stop[1]:
            raise KeyboardInterrupt
        return advance(run, chains, min(steps, stop[1] - chains.step))

    with mock.patch.object(Run, "advance", advance_until), contextlib.suppress(KeyboardInterrupt):
        yield


def pack(name, folder):
    """With only the newest checkpoint, which keeps the files small."""
    for parent in {path.parent for path in pathlib.Path(folder).rglob("chains_*")}:
        for path in sorted(parent.glob("chains_*"), key=lambda x: int(x.name[7:]))[:-1]:
            shutil.rmtree(path)
    shutil.make_archive(OUT / name, "zip", folder)


def write_results():
    grid = {"localization": [1.0, 10.0], "nbeta": [50.0], "num_steps": 40, "num_chains": 2}
    problem = first.key(), first.loss_fn, first.PARAMS, first.DATA
    tracker = sj.Tracker(first.key(), runs.MEASURES, path=OUT / "tracker.npz")
    for step in (10, 20):
        tracker.update(step, first.PARAMS)
    results = {
        "llc": first.estimate(num_steps=40, localization=sj.relative(2.0), **runs.WATCHED),
        "grid": sj.llc_sensitivity(*problem, **grid),
        "layers": sj.llc_by_layer(*problem, num_steps=40, num_chains=2),
        "calibration": sj.calibrate(*problem, num_steps=200, num_chains=2),
    }
    for name, result in results.items():
        sj.save(OUT / f"{name}.npz", result)
    expected = {
        name: {
            jax.tree_util.keystr(path): jnp.asarray(x, jnp.float32).tolist()
            for path, x in jax.tree.leaves_with_path(result)
        }
        for name, result in (results | {"tracker": tracker.history}).items()
    }
    (OUT / "expected.json").write_text(json.dumps(expected))


def write_language_model_files():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        tiny.write("model")
        pathlib.Path("text.txt").write_text(runs.TEXT)
        with contextlib.suppress(SystemExit):
            command(runs.COMMAND)
        runs.record_losses("finished.zarr")
        with stopped_at((0, 8)):
            runs.record_losses("half.zarr", checkpoint_dir="half", checkpoint_every=0)
        shutil.rmtree("model")
        pack("language", folder)


if __name__ == "__main__":
    OUT.mkdir()
    for name, (options, stop) in (runs.CHECKPOINTS | runs.OTHER_CHECKPOINTS).items():
        with tempfile.TemporaryDirectory() as folder:
            with stopped_at(stop):
                first.estimate(checkpoint_dir=folder, checkpoint_every=0, **options)
            pack(name, folder)
        sj.save(OUT / f"{name}.npz", first.estimate(**options))  # the same run, unbroken
    write_results()
    write_language_model_files()
    command([*runs.DLN, "--teachers", "1", "--json", str(OUT / "dln.json")])
    Store(OUT / "benchmark").once("part", lambda: {"llc": 1.5})
