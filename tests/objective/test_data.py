import collections
import itertools

import jax
import numpy as np
import pytest
import scipy.sparse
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
from simplicity_jax._src.llc.estimate import with_defaults
from simplicity_jax._src.llc.plan import make_plan

pytestmark = unchecked


def as_batches(data, size):
    return [tuple(x[i : i + size] for x in data) for i in range(0, len(data[0]), size)]


def test_an_ordered_iterable_longer_than_the_run_counts_whole():
    n = 400_000
    x = np.random.default_rng(0).standard_normal((n, 10), np.float32)
    x[: 3 * n // 4, 5:] = 0
    batches = iter(as_batches((x, np.zeros(n, np.float32)), 64))
    options = {"n": n, "nbeta": 100.0, "batch_size": None, "num_steps": 2000, "num_chains": 8}
    result = run_regression(np.zeros(10, np.float32), batches, localization=1.0, **options)
    exact = exact_llc(np.linalg.eigvalsh(x.T @ x / n), 100)
    assert result.llc == pytest.approx(exact, rel=0.12) and result.settings["batch_size"] == 64


def test_an_iterable_gives_the_chains_of_its_arrays():
    batches = as_batches(regression()[1], 100)
    assert_same_chains(run_regression(data=batches, n=256), run_regression())


def test_the_loss_share_is_from_all_parts_of_an_ordered_iterable():
    optimum, (x, y) = regression()
    order = np.argsort(y**2)
    result = run_regression(data=as_batches((x[order], y[order]), 16), n=256)
    fall = np.mean(y**2 - (x @ optimum - y) ** 2) / 2
    assert result.diagnostics.loss_share == pytest.approx(
        float(result.llc / result.nbeta / fall), rel=0.1
    )


def test_a_list_of_traced_batches_is_refused():
    with pytest.raises(TypeError, match="Under jit, pass data as whole arrays"):
        jax.jit(lambda data: run_regression(data=data, n=256))(as_batches(regression()[1], 16))


@pytest.mark.parametrize("reduce", [lambda x: x, lambda x: x.mean()], ids=["each", "mean"])
def test_a_pass_weighs_a_ragged_last_batch_rightly(reduce):
    optimum, (x, y) = regression()
    options = {"batch_size": 100, "control_variates": True, "num_steps": 400}
    moved = optimum + 0.1
    result = run_regression(moved, loss_fn=lambda w, b: reduce(squared_error(w, b)), **options)
    assert result.loss == pytest.approx(squared_error(moved, (x, y)).mean(), rel=1e-3)
    # The mode is found only if the pass has the whole gradient.
    hessian, nbeta = np.float64(x).T @ x / 256, float(result.nbeta)
    mode = np.linalg.solve(nbeta * hessian + np.eye(4), np.full(4, 0.1))  # less the optimum
    drop = nbeta / 2 * (0.01 * hessian.sum() - mode @ hessian @ mode)
    assert result.llc - result.raw_llc == pytest.approx(drop, rel=0.02)


def test_the_default_batch_follows_the_cost_of_an_example():
    def batch_size(width):
        def loss_fn(w, x):
            return (x[:, None, None] * jax.numpy.ones((width, 1)) @ w[:1]).mean((1, 2)) ** 2

        plan = make_plan(KEY, loss_fn, np.ones((1, 64)), np.ones(2000), with_defaults({}))
        return plan.settings["batch_size"]

    assert [batch_size(width) for width in (1, 2**14, 2**21)] == [2000, 64, 1]


def test_a_raw_rbg_key_equals_the_typed_one():
    raw, typed = jax.random.PRNGKey(0, impl="rbg"), jax.random.key(0, impl="rbg")
    np.testing.assert_array_equal(run_regression(key=raw).trace, run_regression(key=typed).trace)


@pytest.mark.parametrize("n", [64, 70, 250])
def test_a_generator_is_never_cut_short(n):
    with pytest.raises(ValueError, match=f"n is {n}, but data goes on with other examples"):
        run_regression(data=iter(as_batches(regression()[1], 16)), n=n)


@pytest.mark.parametrize("size", [16, 24])
def test_a_generator_may_repeat_its_epoch(size):
    twice = jax.tree.map(lambda x: np.concatenate([x, x[::-1]]), regression()[1])
    assert_same_chains(
        run_regression(data=itertools.cycle(as_batches(twice, size)), n=256), run_regression()
    )


def by_name(w, batch):
    return squared_error(w, (batch["x"], batch["y"]))


def test_any_mapping_and_any_byte_order_give_the_same_result():
    def named(x, y):
        return collections.UserDict(x=x.astype(">f4"), y=y)

    w, data = regression()
    batches, expected = [named(*x) for x in as_batches(data, 16)], run_regression()
    for given in (named(*data), batches, iter(batches)):
        assert_same_chains(run_regression(data=given, loss_fn=by_name, n=256), expected)
    degree = sj.effective_degree(KEY, by_name, w, named(*data), num_paths=4)
    assert degree.ed == sj.effective_degree(KEY, squared_error, w, data, num_paths=4).ed


def test_what_jax_cannot_take_is_named():
    class Module:
        named_parameters = __call__ = print

    x, y = regression()[1]
    with pytest.raises(TypeError, match=r"data\[0\] is an array of object"):
        run_regression(data=(x.astype(object), y))
    with pytest.raises(TypeError, match=r"data\[0\] is a sparse matrix"):
        run_regression(data=(scipy.sparse.csr_array(x), y))
    with pytest.raises(TypeError, match="from_torch"):
        run_regression(params=Module())


@pytest.mark.parametrize("constant", [0.0, 1000.0])
def test_a_sum_over_the_batch_is_refused(constant):
    def total(w, batch):
        return squared_error(w, batch).sum() + constant

    with pytest.raises(ValueError, match="returns a sum over its batch"):
        run_regression(loss_fn=total)
    if not constant:
        traced = jax.jit(lambda w: run_regression(w, loss_fn=total))(regression()[0])
        assert not traced.ok and "sums over its batch" in traced.message
