import itertools

import jax
import numpy as np
import pytest
from problems import (
    KEY,
    assert_same_chains,
    exact_llc,
    regression,
    run_regression,
    squared_error,
    unchecked,
)

import simplicity_jax as sj
from simplicity_jax._src.objective.cost import Cost
from simplicity_jax._src.objective.data import Batch, Stream

pytestmark = unchecked


def as_batches(data, size):
    return [tuple(x[i : i + size] for x in data) for i in range(0, len(data[0]), size)]


def test_every_chain_sees_all_of_a_list_of_batches():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((4096, 100), np.float32)
    y = x @ rng.standard_normal(100, np.float32) + rng.standard_normal(4096, np.float32)
    exact = exact_llc(np.linalg.eigvalsh(x.T @ x / 4096), 4096 / np.log(4096))
    batches, optimum = as_batches((x, y), 256), np.linalg.lstsq(x, y)[0]
    result = sj.estimate_llc(KEY, squared_error, optimum, batches, n=4096, progress=False)
    assert exact == pytest.approx(49.9, abs=0.05)
    assert result.check().llc == pytest.approx(exact, rel=0.04)


def test_an_iterables_chains_do_not_depend_on_their_number_or_layout():
    options = {"data": as_batches(regression()[1], 16), "n": 256, "num_steps": 40}
    together = run_regression(**options)
    assert_same_chains(run_regression(chains_at_once=1, **options), together)
    np.testing.assert_allclose(
        run_regression(num_chains=1, **options).trace, together.trace[:1], atol=2e-3
    )


@pytest.mark.parametrize("source", [list, itertools.cycle])
def test_probes_take_no_batch_away_from_the_steps(source):
    stream = Stream(source([np.arange(i, i + 3) for i in range(0, 12, 3)]), 12, 2)
    numbers = [0, 1, 0, 1, 2, 3, 2, 3, 4, 5, 6]
    seen = [stream.fill(Batch(key=np.zeros(2)), number).examples[0] for number in numbers]
    assert seen == [2 * number % 12 for number in numbers]


@pytest.mark.parametrize("reduce", [lambda x: x, lambda x: x.mean()], ids=["each", "mean"])
def test_a_pass_weighs_a_ragged_last_batch_rightly(reduce):
    optimum, (x, y) = regression()
    options = {"batch_size": 100, "control_variates": True, "num_steps": 400, "driver": "host"}
    moved = optimum + 0.1
    result = run_regression(moved, loss_fn=lambda w, b: reduce(squared_error(w, b)), **options)
    assert result.loss == pytest.approx(squared_error(moved, (x, y)).mean(), rel=1e-3)
    # The chains settle at the optimum only if the control variate has the whole gradient.
    hessian = x.T @ x / 256
    drop = 0.01 * hessian.sum() * float(result.nbeta) / 2
    assert result.diagnostics.descent == pytest.approx(drop, abs=0.7)


def test_the_default_batch_follows_the_cost_of_an_example():
    def batch_size(width):
        def loss_fn(w, x):
            return (x[:, None, None] * jax.numpy.ones((width, 1)) @ w[:1]).mean((1, 2)) ** 2

        def run(w):
            return sj.estimate_llc(KEY, loss_fn, w, np.ones(2000), sampler=sj.samplers.sgld(1e-3))

        return jax.eval_shape(run, np.ones((1, 64), np.float32)).settings["batch_size"]

    assert [batch_size(width) for width in (1, 2**14, 2**21)] == [2000, 64, 4]
    assert Cost(products=512 * 2**23).affordable_batch(512) == 128


def test_a_raw_rbg_key_equals_the_typed_one():
    raw, typed = jax.random.PRNGKey(0, impl="rbg"), jax.random.key(0, impl="rbg")
    np.testing.assert_array_equal(run_regression(key=raw).trace, run_regression(key=typed).trace)
