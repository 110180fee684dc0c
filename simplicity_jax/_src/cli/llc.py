"""Estimate the local learning coefficient of a pretrained language model."""

import argparse
import pathlib
import sys
from typing import Any

import jax
import numpy as np

from simplicity_jax._src.cli import flags, language, out_folder
from simplicity_jax._src.cli.figure import Panels, save_figure
from simplicity_jax._src.cli.spelling import spelling
from simplicity_jax._src.core.files import local_path
from simplicity_jax._src.core.progress import say
from simplicity_jax._src.llc.judging.advice import explain
from simplicity_jax._src.llc.judging.regime import Regime
from simplicity_jax._src.llc.judging.result import LLCResult
from simplicity_jax._src.llc.judging.status import gravest
from simplicity_jax._src.llc.localization import relative
from simplicity_jax._src.lm.decoder import loss
from simplicity_jax._src.samplers.sgld import sgld
from simplicity_jax._src.study.call import open_study
from simplicity_jax._src.study.driver import Study
from simplicity_jax._src.study.grid import WHOLE
from simplicity_jax._src.study.jobs import Cell
from simplicity_jax._src.study.table import cost_table, read_cell, results_table

NOT_OK = 3  # the exit status; 1 and 2 are for errors
_STEPS = 1000  # of a run that cannot end by itself
_COLUMNS = "{:>10} {:>9}  {:<15} {:<14} {}"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add, count, path = parser.add_argument, flags.count, pathlib.Path
    add("models", nargs="+", metavar="MODEL", help="a name on the Hugging Face hub, or a folder")
    add("--revisions", nargs="+", default=[None], help="of each model, such as step1000")
    add("--text", nargs="+", type=path, required=True, help="text, .jsonl or .npy; a run on each")
    add("--length", type=count, default=128, help="tokens per sequence (default: 128)")
    add(
        "--start-token",
        action=argparse.BooleanOptionalAction,
        help="begin every sequence with the start token (default: if the tokenizer adds one)",
    )
    add("--pack", action="store_true", help="join documents with the end token, into full rows")
    add("--by", choices=("model", "layer", "head"), default="model", help="what moves in a run")
    gamma = parser.add_mutually_exclusive_group().add_argument
    gamma("--localization", type=float, help="gamma (default: calibrated)")
    gamma("--relative", type=float, help="gamma in units of each array's size")
    add("--nbeta", type=float, help="default: n / log n, for the n sequences of the first text")
    add(
        "--baseline",
        choices=("mode", "start"),
        default="mode",
        help="measure from the mode (default), or from the given weights, as published",
    )
    add("--steps", type=count, help="per chain (default: until the estimate is precise)")
    add("--chains", type=count, help="default: by the size of the model")
    add("--batch-size", type=count, help="sequences per step")
    add("--step-size", type=float, help="run SGLD at this step, in place of the default sampler")
    add("--devices", type=count, help="spread the chains over this many (default: all)")
    add("--shard", type=count, default=1, help="split the model over this many of the devices")
    add("--microbatches", type=count, default=1, help="take each batch in this many parts")
    add("--compute-dtype", choices=("bfloat16", "float16"), help="of the model (default: float32)")
    add("--seed", type=flags.seed, default=0, help="default: 0")
    add("--probes", type=path, help="write this text's per-token losses to Zarr, under --out")
    add("--out", type=path, help="keep results and checkpoints here; a rerun resumes")
    add("--plot", type=path, help="write the results to this image")
    add("--dry-run", action="store_true", help="print the cost, and measure nothing")


def run(arguments: argparse.Namespace) -> None:
    flags.check_plot(arguments.plot)
    arguments.out, arguments.plot = (x and local_path(x) for x in (arguments.out, arguments.plot))
    if arguments.probes and not arguments.out:
        raise ValueError("--probes needs --out, where its losses are written.")
    options, key = _options(arguments), jax.random.key(arguments.seed)
    checkpoints = language.read_checkpoints(arguments, options["devices"])
    options["nbeta"] = language.nbeta(checkpoints, arguments)
    by, place = None if arguments.by == "model" else arguments.by, (arguments.out, None)
    with open_study(key, loss, checkpoints, by, options, *place, arguments.dry_run) as study:
        language.check_models(study)
        out_folder.reuse_older_runs(study, arguments)
        if arguments.plot and not arguments.dry_run:
            arguments.plot.parent.mkdir(parents=True, exist_ok=True)
        study.settle(may_search=not arguments.dry_run)
        if arguments.dry_run:
            say(cost_table(study).attrs["message"], is_result=True)
            return
        if found := study.calibration:
            say(f"{found}\n{study.explain_setting(spelling(None))}")
        results = _measure(study, arguments)
        table = language.with_tokens(results_table(study), study)
    messages = (explain(x, spelling(x)) for x in results.values() if not x.ok or x.regime)
    for message in dict.fromkeys(messages):
        print(message, file=sys.stderr)
    if arguments.probes:
        print(f"Susceptibilities: {out_folder.save_table(table, arguments.out)}", file=sys.stderr)
    if arguments.plot and results:
        panels: Panels = {}
        for cell in filter(results.__contains__, study.cells):
            title, part = _title(cell, arguments), cell.part
            title, part = ("", title) if by is None else (title, part)
            panels.setdefault(title, {})[part] = results[cell]
        save_figure(panels, table, arguments)
    if study.failures:
        cell, cause = next(iter(study.failures.items()))
        raise ValueError(f"{len(study.failures)} runs failed. {_name(cell, arguments)}: {cause}")
    if not all(result.ok for result in results.values()):
        sys.exit(NOT_OK)


def _options(arguments: argparse.Namespace) -> dict[str, Any]:
    devices, shards = flags.take_devices(arguments.devices), arguments.shard
    if len(devices) % shards:
        raise ValueError(f"--shard ({shards}) must divide the number of devices ({len(devices)}).")
    lanes = np.reshape(devices, (-1, shards))[: arguments.chains]
    is_relative = arguments.relative is not None
    return {
        "localization": relative(arguments.relative) if is_relative else arguments.localization,
        "baseline": arguments.baseline,
        "num_chains": arguments.chains,
        "num_steps": arguments.steps
        or (_STEPS if arguments.probes or arguments.step_size else None),
        "batch_size": arguments.batch_size,
        "sampler": None if arguments.step_size is None else sgld(arguments.step_size, noise="auto"),
        "devices": jax.sharding.Mesh(lanes, ("chains", "model")) if lanes.size > 1 else None,
        "microbatches": arguments.microbatches,
        "compute_dtype": arguments.compute_dtype,
    }


def _measure(study: Study, arguments: argparse.Namespace) -> dict[Cell, LLCResult]:
    """Prints a row for each cell as it comes."""
    say(_COLUMNS.format("estimate", "stderr", "status", "regime", "of"), is_result=True)
    results = {}
    try:
        for cell in study.run():
            result, name = read_cell(study, cell)[0], _name(cell, arguments)
            if result is not None:
                results[cell] = result
            if result is not None and arguments.probes:
                say(f"Losses of {name}: {study.stem(cell)}.zarr")
            say(_format(name, result), is_result=True)
            sys.stdout.flush()
    finally:
        if arguments.out and results:
            names = {x: (_name(x, arguments, True), _name(x, arguments)) for x in results}
            out_folder.add_results(arguments.out, {names[x]: results[x] for x in results})
    return results


def _title(cell: Cell, arguments: argparse.Namespace, with_text: bool = False) -> str:
    return f"{cell.step} on {cell.data}" if with_text or len(arguments.text) > 1 else str(cell.step)


def _name(cell: Cell, arguments: argparse.Namespace, with_text: bool = False) -> str:
    return _title(cell, arguments, with_text) + ("" if cell.part == WHOLE else f" {cell.part}")


def _format(name: str, result: LLCResult | None) -> str:
    if result is None:
        return _COLUMNS.format("-", "-", "FAILED", "-", name)
    regime = "-" if result.regime is None else Regime(int(result.regime)).name
    numbers = f"{result.llc:.4g}", f"{result.stderr:.2g}"
    return _COLUMNS.format(*numbers, gravest(result.status).name, regime, name)
