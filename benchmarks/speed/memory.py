"""The peak memory of one chain."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import simplicity_jax as sj
from benchmarks.common.reports import Report, Results, finish
from benchmarks.common.tables import Table
from benchmarks.speed.meters import peak_bytes
from benchmarks.speed.processes import in_new_process
from benchmarks.speed.session import open_store, timing_parser
from simplicity_jax._src.dln.teachers import squared_error

RUNS = {"default": (1500, False), "default, with dense factors": (900, False), "SGLD": (1500, True)}


def footprint(width: int, is_sgld: bool) -> dict[str, int]:
    weights = [jnp.eye(width) + 0 for _ in range(11)]
    data = tuple(np.random.default_rng(0).standard_normal((2, 16, width), np.float32))
    options: Any = {"num_chains": 1, "num_steps": 6, "batch_size": 8, "localization": 1e3}
    options |= {"sampler": sj.samplers.sgld(1e-9), "baseline": "start"} if is_sgld else {}
    sj.estimate_llc(jax.random.key(0), squared_error, weights, data, progress=False, **options)
    return {"weight_bytes": sum(w.nbytes for w in weights), "peak_bytes": peak_bytes()}


def tables(results: Results) -> dict[str, Table]:
    rows = (
        [name, f"{run['weight_bytes'] / 4e6:.0f}M", f"{run['peak_bytes'] / 1e9:.2f}"]
        for name, run in results["runs"].items()
    )
    return {"memory": Table(["Sampler", "Weights", "Peak, GB"], rows)}


REPORTS = [Report("memory", tables)]


def main(argv: Sequence[str]) -> None:
    arguments = timing_parser("memory", __doc__).parse_args(argv)
    store, _ = open_store("memory", arguments)
    runs = {
        name: store.once(name, in_new_process, footprint, 8 if arguments.dry_run else width, sgld)
        for name, (width, sgld) in RUNS.items()
    }
    finish(REPORTS[0], store, "memory", {"runs": runs}, arguments.publish)
