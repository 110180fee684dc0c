"""Pretrained language models: our losses beside transformers', and our SGLD beside devinterp's."""

import importlib.metadata
import importlib.util
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import numpy as np

import simplicity_jax as sj
from benchmarks.common.files import StudyError
from benchmarks.common.options import validation_parser
from benchmarks.common.reports import Report, Results, finish
from benchmarks.common.store import Store
from benchmarks.common.tables import Table
from benchmarks.speed.meters import peak_bytes
from benchmarks.speed.processes import in_new_process

MODELS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
# devinterp takes whole epochs here, so that its batches' own errors cancel, as ours always do.
SEQUENCES, LENGTH, BATCH_SIZE = 64, 65, 8
CHAINS, STEPS, BURN_IN = 4, 24, 8
STEP_SIZE, NBETA, LOCALIZATION = 2e-5, 10.0, 2e4


def tokens_of(model: str, count: int, length: int) -> np.ndarray:
    """Evenly spaced stretches of the language reference that comes with Python."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "reference.txt")).write_text("\n".join(topics.values()), "utf-8")
        tokens = sj.lm.sequences(path, model, length=length)[:-1]
    return tokens[np.arange(count) * len(tokens) // count]


def torch_model(name: str, **config: Any) -> Any:
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32", **config)


def losses(name: str) -> Results:
    import torch

    tokens = tokens_of(name, 4, 256)
    with torch.no_grad(), jax.default_matmul_precision("highest"):
        logits = torch_model(name).eval()(ids := torch.tensor(tokens).long()).logits[:, :-1]
        theirs = torch.nn.functional.cross_entropy(logits.mT, ids[:, 1:], reduction="none").numpy()
        ours = sj.lm.token_losses(sj.lm.load(name), tokens)
    gap = float(np.abs(ours - theirs).max())
    return {"model": name, "tokens": theirs.size, "mean": float(theirs.mean()), "gap": gap}


def ours(seed: int) -> Results:
    model, tokens = sj.lm.load(MODELS[0]), tokens_of(MODELS[0], SEQUENCES, LENGTH)
    options: Any = {"nbeta": NBETA, "localization": LOCALIZATION, "batch_size": BATCH_SIZE}
    options |= {"sampler": sj.samplers.sgld(STEP_SIZE, noise="rademacher"), "progress": False}
    options |= {"num_chains": CHAINS, "num_steps": STEPS, "burn_in": BURN_IN, "baseline": "start"}

    def loss_fn(model: Any, batch: Any) -> Any:
        jax.debug.callback(lambda: ticks.append(time.perf_counter()))
        return sj.lm.loss(model, batch)

    ticks = [time.perf_counter()]
    result = sj.estimate_llc(jax.random.key(seed), loss_fn, model, tokens, **options)
    return _reading("simplicity_jax", np.asarray(result.per_chain), ticks)


def theirs(seed: int) -> Results:
    import datasets
    from devinterp.slt.llc import llc

    model = torch_model(MODELS[0], attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)  # it trains
    tokens = tokens_of(MODELS[0], SEQUENCES, LENGTH).astype(np.int64)
    data = datasets.Dataset.from_dict({"input_ids": tokens}).with_format("torch")
    ticks = [time.perf_counter()]
    model.register_forward_pre_hook(lambda *_: ticks.append(time.perf_counter()))
    with tempfile.TemporaryDirectory() as folder:
        found = llc(
            model,
            data,
            {},
            lr=STEP_SIZE,
            n_beta=NBETA,
            localization=LOCALIZATION,
            num_chains=CHAINS,
            num_draws=STEPS - BURN_IN,
            num_burnin_steps=BURN_IN,
            batch_size=BATCH_SIZE,
            num_init_loss_batches=SEQUENCES // BATCH_SIZE,
            init_seed=100 * seed,
            match_sampling_input_ids_across_chains=False,
            output_path=Path(folder, "samples.zarr"),
        )
        excess = found.loss_trace.values[:, BURN_IN:].mean(1) - float(found.init_loss)
    return _reading(f"devinterp {importlib.metadata.version('devinterp')}", NBETA * excess, ticks)


def _reading(library: str, per_chain: np.ndarray, ticks: list[float]) -> Results:
    """`ticks` holds the start, and the time of each call of the model. Most calls are steps."""
    cost = {"step": np.median(np.diff(ticks)), "call": time.perf_counter() - ticks[0]}
    return {"library": library, "chains": per_chain.tolist(), "bytes": peak_bytes()} | cost


def tables(results: Results) -> dict[str, Table]:
    def row(library: str, chains: list[float], step: float, call: float, bytes: int) -> list[str]:
        estimate = f"{np.mean(chains):.3g} ± {np.std(chains, ddof=1) / len(chains) ** 0.5:.2g}"
        return [library, estimate, f"{1 / step:.3f}", f"{call:.0f}", f"{bytes / 1e9:.2f}"]

    checked = (
        [x["model"], f"{x['tokens']:,}", f"{x['mean']:.3f}", f"{x['gap']:.1e}"]
        for x in results["losses"]
    )
    header = ["Library", "LLC", "Chain-steps per second", "Whole call, s", "Peak memory (GB)"]
    return {
        "language-losses": Table(["Model", "Tokens", "Mean loss", "Largest difference"], checked),
        "language": Table(header, (row(**run) for run in results["runs"])),
    }


REPORTS = [Report("language", tables)]


def main(argv: Sequence[str]) -> None:
    arguments = validation_parser("language", __doc__).parse_args(argv)
    if not all(map(importlib.util.find_spec, ("devinterp", "transformers"))):
        raise StudyError('language needs devinterp: pip install ".[lm,devinterp]"')
    store, seed = Store(arguments.out / "language" / str(arguments.seed)), arguments.seed
    found = {
        "losses": [store.once(x.split("/")[1], in_new_process, losses, x) for x in MODELS],
        "runs": [store.once(fn.__name__, in_new_process, fn, seed) for fn in (ours, theirs)],
    }
    finish(REPORTS[0], store, f"language --seed {seed}", found, arguments.publish)
