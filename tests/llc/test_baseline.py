"""Checkpoints that are no minima, measured from the mode."""

import jax
import numpy as np
import numpyro
import pytest
import scipy.optimize
from jax.flatten_util import ravel_pytree
from problems import (
    KEY,
    exact_llc,
    network,
    network_error,
    regression,
    run_q,
    run_regression,
    unchecked,
)

import simplicity_jax as sj

pytestmark = unchecked


@pytest.mark.parametrize("sampler", [None, sj.samplers.sgld(1e-3)])
@pytest.mark.parametrize("seed", range(3))
def test_a_quadratic_with_any_slope_has_the_closed_form_on_batches(sampler, seed):
    rng, (optimum, (x, y)) = np.random.default_rng(seed), regression(noise=3.0)
    start, gamma = np.float32(optimum + 0.3 * rng.standard_normal(4)), 10 ** rng.uniform(0, 2)
    options = {"sampler": sampler, "num_chains": 8, "localization": gamma}
    options["num_steps"] = 20_000 if sampler else 100_000  # for an error of 1.3%
    result = run_regression(start, (x, y), burn_in=1000, **options).check()
    nbeta, hessian = 256 / np.log(256), x.T @ x / 256
    assert result.llc == pytest.approx(exact_llc(np.linalg.eigvalsh(hessian), nbeta, gamma), 0.05)
    mode = np.linalg.solve(
        nbeta * hessian + gamma * np.eye(4), nbeta * x.T @ y / 256 + gamma * start
    )
    at_start, at_mode = (np.mean((x @ w - y) ** 2) / 2 for w in (start, mode))
    error = 4 * float(result.diagnostics.drop_stderr)  # the mode is a mean over noisy steps
    assert error < 0.3 * result.llc
    assert result.baseline_loss == pytest.approx(at_mode, abs=error / nbeta, rel=1e-4)
    assert result.llc - result.raw_llc == pytest.approx(
        nbeta * (at_start - at_mode), abs=error + 0.01
    )
    expected = 256 * (at_mode + float(result.llc) / nbeta)
    assert result.wbic == pytest.approx(expected, abs=2 * float(result.wbic_stderr))


def test_at_a_minimum_the_baselines_agree_and_the_search_costs_nothing():
    from_mode, from_start = (run_q(sampler=None, baseline=name) for name in ("mode", "start"))
    assert from_mode.llc == from_mode.raw_llc == from_start.llc
    assert (from_mode.gradient_evaluations == from_start.gradient_evaluations).all()


@pytest.mark.usefixtures("optimised")
@pytest.mark.parametrize("steps", [5, 100])
def test_a_network_in_mid_training_equals_nuts_from_the_mode_of_lbfgs(steps):
    (teacher, data), nbeta, gamma = network(), 1000.0, 30.0
    start, unravel = ravel_pytree(teacher)

    def loss(w):
        return network_error(unravel(w), data).mean()

    start, gradient = 0.5 * start[::-1], jax.jit(jax.grad(loss))
    for _ in range(steps):
        start -= 0.1 * gradient(start)

    def potential(w):
        return nbeta * loss(w) + gamma / 2 * ((w - start) ** 2).sum()

    both = jax.jit(jax.value_and_grad(potential))
    mode = scipy.optimize.minimize(both, start, jac=True, method="L-BFGS-B", tol=1e-12).x
    kernel = numpyro.infer.NUTS(potential_fn=potential)
    chain = numpyro.infer.MCMC(kernel, num_warmup=300, num_samples=5000, progress_bar=False)
    chain.run(KEY, init_params=np.float32(mode))
    excess = nbeta * (jax.vmap(loss)(chain.get_samples()) - loss(mode))

    options = {"nbeta": nbeta, "localization": gamma, "batch_size": 32, "num_steps": 20_000}
    options["num_chains"] = 16
    result = sj.estimate_llc(KEY, network_error, unravel(start), data, **options).check()
    assert result.llc == pytest.approx(float(excess.mean()), rel=0.06)
    assert result.baseline_loss == pytest.approx(float(loss(mode)), abs=0.05 / nbeta)
    assert result.raw_llc < 0.8 * result.llc


def double_well(w, constants):
    return ((w**2 - 1) ** 2).sum() + constants


def test_chains_that_fall_off_a_saddle_are_not_ok():
    result = run_q(loss_fn=double_well, num_steps=2000)
    assert (result.status == sj.Status.NOT_A_MINIMUM).all() and result.llc < 0
