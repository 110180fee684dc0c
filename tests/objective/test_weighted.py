"""Least squares on padded sequences, whose short ones are far steeper than the long."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import KEY

import simplicity_jax as sj

LENGTHS = np.where(np.arange(90) % 3, 1, 12)
REAL = np.arange(12) < LENGTHS[:, None]
X = np.random.default_rng(0).standard_normal((90, 12, 3)) / LENGTHS[:, None, None] ** 0.5
DATA, HESSIAN = (X, REAL), X[REAL].T @ X[REAL] / REAL.sum()
STIFFNESS = 5 * np.linalg.eigvalsh(HESSIAN)
LLC, ORIGIN = np.sum(STIFFNESS / (STIFFNESS + 1)) / 2, jnp.zeros(3)


def loss_fn(w, batch):
    return sj.weighted(jnp.where(batch[1], (batch[0] @ w) ** 2 / 2 + 1, jnp.nan), batch[1])


def draw(key):
    return jax.tree.map(lambda x: jnp.asarray(x)[jax.random.choice(key, 90, (16,))], DATA)


def estimate(data, **options):
    options |= {"nbeta": 5, "localization": 1.0, "sampler": sj.samplers.underdamped(0.02)}
    return sj.estimate_llc(KEY, loss_fn, ORIGIN, data, **options)


@pytest.mark.parametrize(
    "run",
    [
        lambda: estimate(DATA, batch_size=16, microbatches=4, devices=jax.devices("cpu")[:2]),
        lambda: jax.jit(lambda data: estimate(data, batch_size=16))(DATA),
        lambda: estimate(draw, n=90),
        lambda: estimate([(X[:40], REAL[:40]), (X[40:], REAL[40:])], n=90, num_steps=1500),
    ],
    ids=["microbatches-and-devices", "jit", "function", "iterable"],
)
@pytest.mark.filterwarnings("ignore:This LLC is")
def test_every_token_counts_alike(run):
    result = run()
    assert result.llc == pytest.approx(LLC, rel=0.1) and result.loss == pytest.approx(1, rel=0.015)


def test_the_surface_is_exact_in_uneven_batches():
    top = sj.baselines.top_eigenvalue(KEY, loss_fn, ORIGIN, DATA, batch_size=16)
    assert top == pytest.approx(STIFFNESS[-1] / 5, rel=1e-4)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (lambda w, real: real[:, 0], "same axes"),
        (lambda w, real: 0 * real, "not all zero"),
        (lambda w, real: real - 0.01, "never negative"),
        (lambda w, real: real * jnp.exp(w[0]), "depend on params"),
    ],
)
def test_bad_weights(weights, message):
    def bad(w, batch):
        return sj.weighted((batch[0] @ w) ** 2, weights(w, batch[1]))

    with pytest.raises(ValueError, match=message):
        sj.estimate_llc(KEY, bad, ORIGIN, DATA)
