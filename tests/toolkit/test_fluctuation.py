import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from problems import KEY, interrupted_at, regression, squared_error

import simplicity_jax as sj


def exact(optimum, data, nbeta):
    """nu and the WAIC of least squares, whose posterior is Gaussian, at a gamma of 1."""
    x, y = (np.float64(array) for array in data)
    covariance = np.linalg.inv(nbeta * x.T @ x / len(x) + np.eye(len(optimum)))
    miss, spread = x @ optimum - y, np.einsum("ni,ij,nj->n", x, covariance, x)
    nu = nbeta / 2 * np.mean(miss**2 * spread + spread**2 / 2)
    return nu, np.mean(miss**2 / (1 + spread) + np.log1p(spread)) / 2 + 2 * nu / len(x)


@pytest.mark.parametrize(
    ("noise", "batch_size"), [(1.0, None), (2.0, None), (0.5, None), (1.0, 256)]
)
def test_a_regular_model_has_half_its_dimension_times_the_true_variance(noise, batch_size):
    optimum, data = regression(2000, noise=noise)
    found = sj.singular_fluctuation(
        KEY, squared_error, optimum, data, batch_size=batch_size
    ).check()
    nu, waic = exact(optimum, data, 2000 / np.log(2000))
    assert nu == pytest.approx(2 * noise**2, rel=0.1)
    assert found.nu == pytest.approx(nu, abs=3 * float(found.stderr)) and found.stderr < 0.04 * nu
    assert found.waic == pytest.approx(waic, abs=3 * float(found.waic_stderr))
    assert found.waic_stderr < 0.1 * nu / 2000 + 1e-3 * waic
    assert found.run.llc == pytest.approx(2, rel=0.07) and not found.run.observables


def product_error(w, batch):
    return (w[0] * jnp.tanh(w[1] * batch[0]) - batch[1]) ** 2 / 2


@pytest.mark.usefixtures("optimised")
def test_a_singular_model_agrees_with_nuts():
    data = tuple(np.random.default_rng(0).standard_normal((2, 200), np.float32))
    nuts = numpyro.infer.NUTS(
        potential_fn=lambda w: product_error(w, data).sum() + w @ w / 2, target_accept_prob=0.95
    )
    chain = numpyro.infer.MCMC(nuts, num_warmup=500, num_samples=20_000, progress_bar=False)
    chain.run(KEY, init_params=jnp.zeros(2))
    losses = np.float64(jax.vmap(product_error, (0, None))(chain.get_samples(), data))
    waic = np.mean(losses.var(0) - np.log(np.exp(-losses).mean(0)))
    options = {"nbeta": 200.0, "localization": 1.0, "num_steps": 40_000}
    found = sj.singular_fluctuation(KEY, product_error, jnp.zeros(2), data, **options)
    assert found.nu == pytest.approx(losses.var(0).sum() / 2, rel=0.1)
    assert found.waic == pytest.approx(waic, abs=0.1 / 200)


def mean_error(w, batch):
    return squared_error(w, batch).mean()


def padded_error(w, batch):
    losses = jnp.stack([squared_error(w, batch), jnp.nan * batch[1]], 1)
    return sj.weighted(losses, np.array([[3, 0]]))


@pytest.mark.filterwarnings("ignore:This singular")
def test_it_is_the_same_under_jit_after_a_break_and_however_the_loss_is_given(tmp_path):
    optimum, data = regression()

    def run(w=optimum, loss_fn=squared_error, **options):
        return sj.singular_fluctuation(KEY, loss_fn, w, data, num_steps=200, **options)

    with interrupted_at(150):
        run(checkpoint_dir=tmp_path, checkpoint_every=0)
    others = [run(loss_fn=mean_error), run(loss_fn=padded_error)]
    others += [run(checkpoint_dir=tmp_path) for _ in range(2)]
    for metrics in [jax.jit(lambda w: run(w).metrics())(optimum), *(x.metrics() for x in others)]:
        assert jax.tree.map(float, metrics) == pytest.approx(run().metrics(), rel=0.02)


def test_a_short_run_says_so():
    with pytest.warns(RuntimeWarning, match="fluctuation is not reliable.*Pass num_steps"):
        assert not sj.singular_fluctuation(KEY, squared_error, *regression(), num_steps=60).ok
