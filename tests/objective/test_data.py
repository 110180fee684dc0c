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
from simplicity_jax._src.objective import loaders
from simplicity_jax._src.objective.cost import Cost
from simplicity_jax._src.objective.data import Batch, fill, open_data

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


class Loader:
    """Refills one buffer, as loaders with shared memory do."""

    def __len__(self):
        return 4

    def __iter__(self):
        buffer = np.zeros(3, jax.numpy.bfloat16)
        for start in range(0, 12, 3):
            buffer[:] = np.arange(start, start + 3)
            yield buffer


THREES = [np.arange(i, i + 3) for i in range(0, 12, 3)]


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (Loader, range(12)),
        (lambda: itertools.cycle(THREES), range(11)),
        (lambda: [THREES[0], THREES[1] + 0.5], [0, 1, 2, 3.5, 4.5, 5.5]),
    ],
    ids=["loader", "endless", "integers-then-floats"],
)
def test_one_epoch_is_read(source, expected, on_disk, monkeypatch, tmp_path):
    monkeypatch.setattr(loaders, "_MAX_BYTES_IN_MEMORY", 0 if on_disk else 2**28)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    data, feed = open_data(source(), len(expected), None)
    assert data.examples(fill(feed, Batch(np.arange(data.n)))).tolist() == list(expected)
    assert data.batch_size == 3 and (feed is not None) == on_disk and not any(tmp_path.iterdir())


MASKED = np.ma.masked_equal(np.arange(3.0), 1)
RAGGED = [{"ids": np.zeros((4, 7))}, {"ids": np.zeros((4, 9))}]


@pytest.mark.parametrize(
    ("data", "n", "message"),
    [
        (THREES, 13, "n is 13, .* after 12 examples"),
        (iter([]), 13, "after 0 examples"),
        (THREES, 6, "n is 6, but data holds 12 examples"),
        (Loader(), 11, "n is 11, but data holds 12 examples"),
        (Loader(), 6, "n is 6, but data holds about 12 examples"),
        (itertools.repeat(np.zeros(3, bool)), 2**30 + 1, "function from a key"),
        (itertools.repeat(np.zeros((3, 2**10))), 2**23 + 1, "function from a key"),
        (MASKED, None, "masked arrays"),
        ([np.zeros(3), MASKED], 6, "masked arrays"),
        (RAGGED, 8, r"differ in shape: .*\(7,\).*\(9,\).* Pad"),
        (iter(RAGGED), 8, "differ in shape"),
        (iter([np.array(["a", None])]), 2, "arrays of numbers"),
    ],
)
def test_an_iterable_that_would_be_misread_is_refused(data, n, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run_regression(data=data, n=n, batch_size=None)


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
