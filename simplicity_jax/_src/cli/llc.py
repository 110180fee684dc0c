"""Estimate the local learning coefficient of a pretrained language model."""

import argparse
import pathlib
import sys
from typing import Any

from simplicity_jax._src.cli import flags
from simplicity_jax._src.cli.study import Study, Subject
from simplicity_jax._src.core.files import local_path
from simplicity_jax._src.llc.estimate import quietly
from simplicity_jax._src.llc.judging.regime import Regime
from simplicity_jax._src.llc.judging.result import LLCResult
from simplicity_jax._src.llc.judging.status import Status
from simplicity_jax._src.llc.localization import relative
from simplicity_jax._src.samplers.sgld import sgld
from simplicity_jax._src.toolkit import plot

NOT_OK = 3  # the exit status; 1 and 2 are for errors
_STEPS = 1000
_COLUMNS = "{:>10} {:>9}  {:<15} {:<14} {}"
Panels = dict[str, dict[str, LLCResult]]


def add_flags(parser: argparse.ArgumentParser) -> None:
    add, count, path = parser.add_argument, flags.count, pathlib.Path
    add("models", nargs="+", metavar="MODEL", help="a name on the Hugging Face hub, or a folder")
    add("--revisions", nargs="+", default=[None], help="of each model, such as step1000")
    add("--text", nargs="+", type=path, required=True, help="text, .jsonl or .npy; a run on each")
    add("--length", type=count, default=128, help="tokens per sequence (default: 128)")
    add("--start-token", action="store_true", help="begin every sequence with the start token")
    add("--pack", action="store_true", help="join documents with the end token, into full rows")
    add("--by", choices=("model", "layer", "head"), default="model", help="what moves in a run")
    gamma = parser.add_mutually_exclusive_group().add_argument
    gamma("--localization", type=float, help="gamma (default: calibrated)")
    gamma("--relative", type=float, help="gamma in units of each array's size")
    add("--nbeta", type=float, help="default: n / log n, for the n sequences of the first text")
    add("--steps", type=count, help=f"per chain (default: {_STEPS}, or as calibrated)")
    add("--chains", type=count, default=2)
    add("--batch-size", type=count, help="sequences per step")
    add("--step-size", type=float, help="run SGLD at this step, in place of the default sampler")
    add("--devices", type=count, help="spread the chains over this many (default: all)")
    add("--seed", type=flags.seed, default=0)
    add("--probes", type=path, help="write this text's per-token losses to Zarr, under --out")
    add("--out", type=path, help="keep results and checkpoints here; a rerun resumes")
    add("--plot", type=path, help="write the results to this image")


def run(arguments: argparse.Namespace) -> None:
    flags.check_plot(arguments.plot)
    arguments.out, arguments.plot = (x and local_path(x) for x in (arguments.out, arguments.plot))
    if arguments.probes and not arguments.out:
        raise ValueError("--probes needs --out, where its losses are written.")
    devices = flags.take_devices(arguments.devices)[: arguments.chains]
    subjects = [Subject(name, at) for name in arguments.models for at in arguments.revisions]
    study = Study(subjects, arguments, devices if len(devices) > 1 else None)
    options = _settings(arguments, study)
    print(_COLUMNS.format("estimate", "stderr", "status", "regime", "of"), flush=True)
    panels: Panels = {}
    with quietly():
        for title, part, result in study.results(options):
            panels.setdefault(title, {})[part] = result
            print(_format(f"{title} {part}".strip(), result), flush=True)
    results = {f"{k} {p}".strip(): x for k, parts in panels.items() for p, x in parts.items()}
    for message in dict.fromkeys(x.message for x in results.values() if not x.ok or x.regime):
        print(message, file=sys.stderr)
    if arguments.plot:
        _save_plot({"": results} if arguments.by == "model" else panels, arguments)
    if not all(result.ok for result in results.values()):
        sys.exit(NOT_OK)


def _settings(arguments: argparse.Namespace, study: Study) -> dict[str, Any]:
    options = {
        "nbeta": study.default_nbeta if arguments.nbeta is None else arguments.nbeta,
        "num_chains": arguments.chains,
        "num_steps": arguments.steps or _STEPS,
        "batch_size": arguments.batch_size,
        "sampler": None if arguments.step_size is None else sgld(arguments.step_size, noise="auto"),
    }
    if arguments.relative is not None:
        return options | {"localization": relative(arguments.relative)}
    if arguments.localization is not None:
        return options | {"localization": arguments.localization}
    found = study.calibrate(options)
    print(found, found.message, sep="\n", file=sys.stderr)
    return options | found.options | ({"num_steps": arguments.steps} if arguments.steps else {})


def _format(name: str, result: LLCResult) -> str:
    status, regime = Status(int(result.status.max())), Regime(int(result.regime))  # type: ignore[arg-type]
    numbers = f"{result.llc:.4g}", f"{result.stderr:.2g}"
    return _COLUMNS.format(*numbers, status.name, regime.name, name)


def _save_plot(panels: Panels, arguments: argparse.Namespace) -> None:
    from matplotlib.figure import Figure

    draw = plot.by_head if arguments.by == "head" else plot.by_layer
    figure = Figure((8, 4.5 * len(panels)), layout="constrained")
    axes = figure.subplots(len(panels), squeeze=False)[:, 0]
    for ax, (title, results) in zip(axes, panels.items(), strict=True):
        draw(results, ax=ax).set_title(title, parse_math=False)
    arguments.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(arguments.plot, dpi=110)
