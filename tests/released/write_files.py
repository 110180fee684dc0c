"""How `files/` was made: `python write_files.py FOLDER`, with commit ab37dd6 installed."""

import contextlib
import json
import pathlib
import shutil
import sys
import tempfile
from unittest import mock

import jax
import jax.numpy as jnp
import released_runs as runs

import simplicity_jax as sj
from simplicity_jax import cli
from simplicity_jax.llc import checkpoint, drivers


def run_until(stop, folder, options):
    offer, segments_of, seen = checkpoint.Checkpointer.offer, drivers.moves.Schedule.segments, []

    def remember(schedule, longest):
        seen[:] = segments_of(schedule, longest)
        return seen

    def offer_then_stop(self, records, chains, segments, per_round, force):
        reached = (len(records), seen[segments - 1].stop) == stop
        offer(self, records, chains, segments, per_round, force or reached)
        if reached:
            raise KeyboardInterrupt

    with (
        mock.patch.object(checkpoint.Checkpointer, "offer", offer_then_stop),
        mock.patch.object(drivers.moves.Schedule, "segments", remember),
        contextlib.suppress(KeyboardInterrupt),
    ):
        runs.estimate(checkpoint_dir=folder, **options)
        assert stop is None


def main(out):
    for name, (options, stop) in runs.CHECKPOINTS.items():
        with tempfile.TemporaryDirectory() as folder:
            run_until(stop, folder, options)
            shutil.make_archive(out / name, "zip", folder)
        sj.save(out / f"{name}.npz", runs.estimate(**options))  # the same run, unbroken

    grid = {"localization": [1.0, 10.0], "nbeta": [50.0], "num_steps": 40, "num_chains": 2}
    halves = {"half": lambda params: params["bias"].astype(jnp.bfloat16)}
    results = {
        "llc": runs.estimate(num_steps=40, observables={"bias": runs.bias} | halves, thin=5),
        "diverged": runs.estimate(num_steps=40, sampler=sj.samplers.sgld(10.0)),
        "grid": sj.llc_sensitivity(runs.key(), runs.loss_fn, runs.PARAMS, runs.DATA, **grid),
        "ed": sj.effective_degree(runs.key(), runs.bend, runs.PARAMS, runs.X, num_paths=6),
    }
    expected = {}
    for name, result in results.items():
        sj.save(out / f"{name}.npz", result)
        leaves = {
            jax.tree_util.keystr(path): [x.dtype.name, x.astype(jnp.float32).tolist()]
            for path, x in jax.tree.leaves_with_path(result)
        }
        expected[name] = {"settings": dict(result.settings), "leaves": leaves}
    (out / "expected.json").write_text(json.dumps(expected))
    cli.main([*runs.DLN, "--teachers", "1", "--json", str(out / "dln.json")])


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))
