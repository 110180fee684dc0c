"""Problems that several test files share, so that they also share compiled programs."""

import contextlib
import signal
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import simplicity_jax as sj
from simplicity_jax._src.llc.drive import Run
from simplicity_jax._src.llc.plan import Plan

KEY = jax.random.key(0)
ZEROS = np.zeros(64, np.float32)
unchecked = pytest.mark.filterwarnings("ignore:This LLC is")


def quadratic(w, constants):
    return jnp.sum(w**2) / 2 + constants


def run_q(params=None, data=ZEROS, loss_fn=quadratic, key=KEY, **options):
    """L = |w|^2 / 2 with ten weights, nbeta = 100 and gamma = 1: exactly 4.950."""
    settings = {"nbeta": 100.0, "localization": 1.0, "sampler": sj.samplers.sgld(1e-3)}
    settings |= {"num_chains": 8, "num_steps": 20_000, "burn_in": 1000}
    settings |= {"batch_size": 8, "progress": False}
    params = jnp.zeros(10) if params is None else params
    return sj.estimate_llc(key, loss_fn, params, data, **settings | options)


def squared_error(w, batch):
    return (batch[0] @ w - batch[1]) ** 2 / 2


def regression(n=256, size=4, noise=0.5):
    """The least-squares optimum, and its data."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((n, size)) * np.geomspace(1, 0.5, size)
    y = x @ rng.standard_normal(size) + noise * rng.standard_normal(n)
    return np.linalg.lstsq(x, y)[0].astype(np.float32), (x.astype(np.float32), y.astype(np.float32))


def exact_llc(hessian_eigenvalues, nbeta, localization=1.0):
    stiffness = nbeta * np.asarray(hessian_eigenvalues)
    return np.sum(stiffness / (2 * (stiffness + localization)))


def run_regression(params=None, data=None, loss_fn=squared_error, key=KEY, **options):
    """A short run with noisy batches, for comparing chains with each other."""
    optimum, examples = regression()
    settings = {"sampler": sj.samplers.sgld(1e-3), "num_chains": 3, "num_steps": 120}
    settings |= {"localization": 1.0, "batch_size": 16, "progress": False}
    params, data = optimum if params is None else params, examples if data is None else data
    return sj.estimate_llc(key, loss_fn, params, data, **settings | options)


def network_error(params, batch):
    return (jnp.tanh(batch[0] @ params["in"]) @ params["out"] - batch[1]) ** 2 / 2


def network():
    """A small tanh network that fits its data exactly. A plain gamma of 1 is FAR on it."""
    rng = np.random.default_rng(0)
    params = {"in": rng.normal(0, 0.5, (3, 8)), "out": rng.normal(0, 0.5, 8)}
    x = rng.standard_normal((64, 3))
    return jax.tree.map(np.float32, (params, (x, np.tanh(x @ params["in"]) @ params["out"])))


def run_plain(key=KEY, **options):
    """The plain call on `network`, which must choose its gamma."""
    settings = {"nbeta": 1000.0, "num_chains": 2, "num_steps": 200, "progress": False}
    return sj.estimate_llc(key, network_error, *network(), **settings | options)


def assert_same_chains(first, second, tolerance=2e-3):
    np.testing.assert_allclose(first.trace, second.trace, rtol=tolerance, atol=tolerance)


@contextlib.contextmanager
def watching_chains(look):
    """Calls `look(progress)` before each block of a run, but not of those that prepare it."""
    advance, quick, helpers = Run.advance, Plan.quick, []

    def noted(*args):
        helpers.append(quick(*args))
        return helpers[-1]

    def watched(run, progress):
        if not any(run.plan is plan for plan in helpers):
            look(progress)
        return advance(run, progress)

    with mock.patch.object(Run, "advance", watched), mock.patch.object(Plan, "quick", noted):
        yield


@contextlib.contextmanager
def interrupted_at(step):
    """Ends a run once it has reached `step`; a block has up to 20 steps.

    With `checkpoint_every=0` that moment is saved. It is an error if the run never gets there.
    """

    def look(progress):
        if progress.clock.step >= step:
            raise KeyboardInterrupt

    with watching_chains(look), pytest.raises(KeyboardInterrupt):
        yield


def interrupt(run, step, **options):
    """A real Ctrl-C, one block before the run saves and ends. That spares it the other saves."""

    def look(progress):
        if progress.clock.step >= step:
            signal.raise_signal(signal.SIGINT)

    with watching_chains(look), pytest.raises(KeyboardInterrupt):
        run(**options)


@contextlib.contextmanager
def compilations():
    seen = []

    def listener(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
