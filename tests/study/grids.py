"""A small study, whose cells all run one program. Workers import it by name."""

import functools
import os
import pathlib
import signal

import numpy as np
from problems import KEY, regression, squared_error

import simplicity_jax as sj

OPTIMUM, (X, Y) = regression()
MODELS = {10: OPTIMUM + np.float32(0.2), 20: OPTIMUM}
DATA = {"web": (X, Y), "code": (X[::-1], 2 * Y[::-1])}
PARTS = {"low": np.arange(4) < 2, "high": np.arange(4) >= 2}
OPTIONS = {"sampler": sj.samplers.sgld(1e-3), "num_chains": 3, "num_steps": 120}
OPTIONS |= {"localization": 1.0, "batch_size": 16, "progress": False}


def run(models=MODELS, data=DATA, loss_fn=squared_error, key=KEY, **options):
    return sj.study(key, loss_fn, models, data, **{"by": PARTS} | OPTIONS | options)


@functools.cache
def serial():
    return run()


def load_or_die(step, driver, mark, kind=signal.SIGKILL):
    """The first worker that loads it gets the signal."""
    if os.getpid() != driver and not pathlib.Path(mark).exists():
        pathlib.Path(mark).touch()
        os.kill(os.getpid(), kind)
    return MODELS[step]
