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

from simplicity_jax._src.llc.estimate import with_defaults
from simplicity_jax._src.llc.plan import make_plan
from simplicity_jax._src.llc.preparing import prepared
from simplicity_jax._src.llc.run import host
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


def test_the_preparation_reads_different_batches_of_an_iterable(monkeypatch):
    evaluate, seen = host.evaluate, []

    def watched(layout, target, query, *rest):
        seen.append(tuple(np.asarray(query.batch.rows[0]).tolist()))
        return evaluate(layout, target, query, *rest)

    monkeypatch.setattr(host, "evaluate", watched)
    optimum, data = regression()
    options = with_defaults({"n": 256, "localization": 1.0, "num_chains": 3})
    plan = make_plan(KEY, squared_error, optimum, as_batches(data, 16), options)
    fall = prepared(plan, plan.survey(), plan.start()).state["survey"].fall
    exact = (squared_error(0 * optimum, data) - squared_error(optimum, data)).mean()
    assert fall.count == 8 and fall.stderr > 0 and abs(fall.value - exact) < 3 * fall.stderr
    assert len(set(seen)) > 8 and all(min(rows) < 16 and max(rows) >= 240 for rows in seen)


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


def test_a_list_of_traced_batches_is_refused():
    with pytest.raises(TypeError, match="Under jit, pass data as whole arrays"):
        jax.jit(lambda data: run_regression(data=data, n=256))(as_batches(regression()[1], 16))


@pytest.mark.parametrize("reduce", [lambda x: x, lambda x: x.mean()], ids=["each", "mean"])
def test_a_pass_weighs_a_ragged_last_batch_rightly(reduce):
    optimum, (x, y) = regression()
    options = {"batch_size": 100, "control_variates": True, "num_steps": 400, "driver": "host"}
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

    assert [batch_size(width) for width in (1, 2**14, 2**21)] == [2000, 64, 4]
    sizes = [Cost(products=n * 2**17).affordable_batch(n, is_whole=True) for n in (500, 600)]
    assert sizes == [500, 128] and Cost(products=2**32).affordable_batch(512, False) == 64


def test_a_raw_rbg_key_equals_the_typed_one():
    raw, typed = jax.random.PRNGKey(0, impl="rbg"), jax.random.key(0, impl="rbg")
    np.testing.assert_array_equal(run_regression(key=raw).trace, run_regression(key=typed).trace)
