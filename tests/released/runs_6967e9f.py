"""The runs behind `files_6967e9f/`, written against that commit. Do not change them."""

import pathlib

import jax.numpy as jnp
import numpy as np
import released_runs as first
from released_runs import DATA, X

import simplicity_jax as sj

FILES = pathlib.Path(__file__).with_name("files_6967e9f")
# The residuals are orthogonal to the inputs and to 1, so PARAMS stay the minimum; batches differ.
_SIGNS = np.repeat(np.float32([0.5, -0.5]), len(X))[:, None]
NOISY = (np.tile(X, (2, 1)), np.tile(DATA[1], (2, 1)) + _SIGNS)
WATCHED = {"observables": {"bias": first.bias}, "thin": 100}

# Name to the options of `estimate`, and the chain and step at which the run was stopped.
CHECKPOINTS = {
    "finished": (WATCHED, None),
    "half_default": (WATCHED, (0, 400)),
    "half_relative": (
        {"data": NOISY, "batch_size": 16, "localization": sj.relative(2.0)},
        (0, 100),
    ),
    "half_second_round": (
        {"sampler": sj.samplers.underdamped(4e-3), "chains_at_once": 1, "driver": "host"},
        (1, 325),
    ),
    "half_own_sampler": ({"sampler": first.Heavy(4e-3)}, (0, 350)),
    "half_iterable": (
        {"sampler": sj.samplers.sgld(1e-3), "data": first.batches(), "n": 64},
        (0, 350),
    ),
}
# Off the minimum, at the default nbeta, and so stiff off the axes that it has a low-rank mass.
_MIXED = X + 64 * X.sum(1, keepdims=True)
STIFF = {"data": (_MIXED, first.predict(first.PARAMS, _MIXED) + 0.5), "nbeta": None}
OTHER_CHECKPOINTS = {"half_stiff": (STIFF, (0, 400))}
MEASURES = {
    "llc": lambda key, params: sj.estimate_llc(
        key, first.loss_fn, params, DATA, nbeta=100.0, localization=2.0, num_chains=2, num_steps=40
    ),
    "ed": lambda key, params: sj.effective_degree(key, first.bend, params, X, num_paths=6),
    "norm": lambda key, params: jnp.linalg.norm(params["bias"]),
}
DLN = [*first.DLN, "--exact"]

# These run in a folder that holds `tiny.write("model")` and TEXT as text.txt.
TEXT = "Some plain words to measure a tiny model on, and a few more."
COMMAND = ["llc", "model", "--text", "text.txt", "--length", "8", "--steps", "12", "--out", "run"]
COMMAND += ["--step-size", "1e-4", "--relative", "1000", "--devices", "1"]


def record_losses(path, **options):
    model, tokens = sj.lm.load("model"), sj.lm.sequences("text.txt", "model", length=8)
    settings = {"localization": sj.relative(1000.0), "num_chains": 2, "num_steps": 12}
    settings |= {"sampler": sj.samplers.sgld(1e-4, noise="auto"), "progress": False}
    given = {"probes": tokens[:2], "tokenizer": "model"} | settings | options
    return sj.lm.record_losses(first.key(), model, tokens, path, **given)
