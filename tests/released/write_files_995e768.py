"""How `files_995e768/` was made: run this from that commit's `tests/`, with it installed."""

import contextlib
import json
import os
import pathlib
import shutil
import sys
import tempfile

sys.path += [os.path.abspath("lm"), os.path.abspath("."), os.path.abspath("..")]

import jax
import jax.numpy as jnp
import released_runs as first
import runs_995e768 as runs
import runs_6967e9f as second
import tiny
from problems import interrupted_at

import simplicity_jax as sj
from simplicity_jax._src.cli.main import main as command

OUT = runs.FILES.resolve()


def pack(name, folder):
    """With only the newest checkpoint, which keeps the files small."""
    for parent in {path.parent for path in pathlib.Path(folder).rglob("chains_*")}:
        for path in sorted(parent.glob("chains_*"), key=lambda x: int(x.name[7:]))[:-1]:
            shutil.rmtree(path)
    shutil.make_archive(OUT / name, "zip", folder)


def write_results():
    problem = first.key(), first.loss_fn, first.PARAMS, first.DATA
    tracker = sj.Tracker(first.key(), runs.MEASURES, path=OUT / "tracker.npz")
    for step in (10, 20):
        tracker.update(step, first.PARAMS)
    options = runs.CHECKPOINTS["finished"][0] | {"num_steps": 40}
    results = {
        "llc": runs.estimate(localization=sj.relative(2.0), **options),
        "grid": sj.llc_sensitivity(*problem, localization=[1.0, 10.0], num_steps=40),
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
    with tempfile.TemporaryDirectory() as folder:
        for name, options in runs.STUDIES.items():
            expected[name] = runs.study(folder, **options).llc.values.tolist()
        pack("study", folder)
    (OUT / "expected.json").write_text(json.dumps(expected))


def write_language_model_files():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        tiny.write("model")
        pathlib.Path("text.txt").write_text(second.TEXT)
        with contextlib.suppress(SystemExit):
            command(second.COMMAND)
        second.record_losses("finished.zarr")
        with interrupted_at(8):
            second.record_losses("half.zarr", checkpoint_dir="half", checkpoint_every=0)
        shutil.rmtree("model")
        pack("language", folder)


if __name__ == "__main__":
    OUT.mkdir()
    for name, (options, stop) in runs.CHECKPOINTS.items():
        with tempfile.TemporaryDirectory() as folder:
            with interrupted_at(*stop[::-1]) if stop else contextlib.nullcontext():
                runs.estimate(checkpoint_dir=folder, checkpoint_every=0 if stop else 300, **options)
            pack(name, folder)
        sj.save(OUT / f"{name}.npz", runs.estimate(**options))  # the same run, unbroken
    write_results()
    write_language_model_files()
    command([*second.DLN, "--teachers", "1", "--json", str(OUT / "dln.json")])
