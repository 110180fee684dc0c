"""The runs behind `files_995e768/`, written against that commit. Do not change them."""

import pathlib

import jax
import released_runs as first
import runs_6967e9f as second
from runs_6967e9f import NOISY, WATCHED

import simplicity_jax as sj

FILES = pathlib.Path(__file__).with_name("files_995e768")
OFF_MINIMUM = jax.tree.map(lambda w: w + 0.25, first.PARAMS)
_BATCHES = {"data": NOISY, "batch_size": 16}
_DEFAULT_LENGTH = {"num_chains": None, "num_steps": None, "batch_size": None}

# Name to the options of `estimate`, and the chain and step at which the run was stopped.
CHECKPOINTS = {
    "finished": (WATCHED | _BATCHES | {"params": OFF_MINIMUM}, None),
    "finished_plain": (_DEFAULT_LENGTH | {"localization": None}, None),
    "half_default": (WATCHED, (0, 400)),
    "half_plain": (_DEFAULT_LENGTH | {"localization": None}, (0, 750)),
    "half_relative": (
        _BATCHES | {"params": OFF_MINIMUM, "localization": sj.relative(2.0)},
        (0, 100),
    ),
    "half_second_round": (
        {"sampler": sj.samplers.underdamped(4e-3), "chains_at_once": 1},
        (1, 325),
    ),
    "half_own_sampler": ({"sampler": first.Heavy(4e-3)}, (0, 350)),
}
MEASURES = second.MEASURES


def estimate(**options):
    """An option of None is left out."""
    given = {"nbeta": first.NBETA, "localization": first.LOCALIZATION, "progress": False}
    given |= {"params": first.PARAMS, "data": first.DATA, "num_chains": 2, "num_steps": 600}
    given = {name: x for name, x in (given | options).items() if x is not None}
    return sj.estimate_llc(first.key(), first.loss_fn, **given)


def study(path, **options):
    models = {10: OFF_MINIMUM, 20: first.PARAMS}
    given = {"nbeta": first.NBETA, "by": "layer", "path": path, "progress": False} | options
    return sj.study(first.key(), first.loss_fn, models, first.DATA, **given)


STUDIES = {"calibrated": {}, "given": {"localization": 2.0}}
