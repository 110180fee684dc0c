"""The sweep's verdicts, on SGLD in a Gaussian well, whose bias and speed are known exactly."""

import numpy as np
import pytest

from benchmarks.answer import problems, references, sweep, table
from benchmarks.common import exact
from benchmarks.common.files import strict
from benchmarks.common.tables import markdown

REFERENCE = 50.0


def expected_trace(step_size, start, stop, curvature=1.0, heating=1.0):
    """Of 100 directions, from their minimum. Gradient noise multiplies the bias by `heating`."""
    decay = 1 - step_size * curvature / 2
    if abs(decay) >= 1:
        return np.full((4, stop - start), np.nan)
    level = REFERENCE * (1 + heating * (step_size * curvature / (1 - decay**2) - 1))
    return np.tile(level * (1 - decay ** (2 * np.arange(start, stop))), (4, 1))


def test_the_estimate_is_the_mean_of_the_second_half():
    trace = np.tile(np.arange(100.0), (4, 1))
    assert sweep.estimates(trace, 40).tolist() == [29.5] * 4


def test_a_run_must_stay_in_the_band_until_four_times_its_entry():
    trace = np.full((4, 4096), REFERENCE)
    trace[:, :100] = 1e6  # in the second half of every run of under 200 steps
    assert sweep.judge(1.0, trace, REFERENCE).within_from == 215
    trace[:, 500] = 1e6  # and of 501 to 1,001 steps
    run = sweep.judge(1.0, trace, REFERENCE)
    assert run.within_from == 1024 and run.holds(4)
    assert not sweep.judge(1.0, trace[:, :2000], REFERENCE).holds(2)


def test_a_run_is_dropped_only_if_it_diverged_or_is_surely_high():
    level = np.full((4, 200), REFERENCE)
    assert sweep.judge(1.0, 1.05 * level, REFERENCE).dropped == "biased"
    noisy = 1.05 * level + np.array([[-5], [5], [-5], [5]])
    overshooting = level * (1 + np.exp(-np.arange(200) / 60))
    for trace in (noisy, overshooting, 0.5 * level):
        run = sweep.judge(1.0, trace, REFERENCE)
        assert abs(run.error) > 0.03 and not run.dropped and run.within_from is None
    level[2, 30:] = np.nan
    run = sweep.judge(1.0, level, REFERENCE)
    assert (run.dropped, run.steps) == ("diverged", 31)


def test_the_sweep_finds_the_largest_step_whose_bias_is_within_the_tolerance():
    asked = []

    def sample(step_size, start, stop):
        asked.append((step_size, start, stop))
        return expected_trace(step_size, start, stop, curvature=100, heating=20)

    found = sweep.sweep(sample, REFERENCE, gamma=1, epoch=10, budget=10**6)
    # The bias is 20 x step x 100 / 4: 5% at 1e-4, which passes through the band, and 1.6% next.
    assert found["reached"] and found["step_size"] == 3.2e-5
    # 1.016 (1 - (exp(-x/2) - exp(-x)) / (x/2)) = 0.97 at x = 4.25, where x = 0.0032 x steps.
    assert 1328 <= found["steps"] <= 1328 * 2**0.25
    dropped = [run["dropped"] for run in found["runs"]]
    assert dropped == ["diverged"] + ["biased"] * 6 + [None, None]
    for run in found["runs"][1:]:
        edges = np.array([span for size, *span in asked if size == run["step_size"]])
        assert edges[:, 0].tolist() == [0, *edges[:-1, 1]] and not (edges % 10).any()


def test_a_spent_budget_gives_a_true_lower_bound():
    needed = sweep.sweep(expected_trace, REFERENCE, 100, 1, 10**6)
    short = sweep.sweep(expected_trace, REFERENCE, 100, 1, 1000)
    assert needed["reached"] and not short["reached"]
    assert 1000 <= short["steps"] < needed["steps"]


def test_the_closed_form_agrees_with_quadrature():
    x, y = exact.regression(10, 0.5, size=2, n=50).data
    optimum = np.linalg.lstsq(x, y)[0]

    def loss(w):  # without the constant
        return np.sum(w * (x.T @ x @ w.reshape(2, -1)).reshape(w.shape), 0) / 100 - y @ x @ w / 50

    found = references.closed_form(None, None, None, (x, y), 2.0, 12.0, False)
    assert found["value"] == pytest.approx(exact.quadrature(loss, optimum, 12.0, 2.0), rel=1e-4)


def test_pooled_references_keep_a_bad_status():
    runs = [
        {"source": "long", "value": 10.0, "stderr": 0.3, "status": "OK"},
        {"source": "long", "value": 11.0, "stderr": 0.4, "status": "NOT_SETTLED"},
    ]
    found = references.pooled(runs)
    assert (found["value"], found["stderr"], found["status"]) == (10.5, 0.25, "NOT_SETTLED")


def test_stored_arrays_keep_their_order(tmp_path):
    problems.prepare("transformer", tmp_path, None)
    made, loaded = (
        problems.PROBLEMS["transformer"].make(None),
        problems.load("transformer", tmp_path),
    )
    assert len(loaded.weights) == 24 and loaded.n == 512
    for before, after in zip(made.weights, loaded.weights, strict=True):
        np.testing.assert_array_equal(before, after)


@pytest.mark.parametrize(
    ("budget", "raw_llc", "cells"),
    [
        (10**6, 51.0, "| 2.0, 0.5 | 3.0 | 23.2 | 11.6x, 46.3x |"),
        (1000, 51.0, "| never in 4 (-45.1%) | over 2.2x, 8.6x |"),
        (10**6, 48.0, "| 23.2 | ours missed |"),
        (10**6, np.nan, "| ours missed |"),
    ],
)
def test_the_table_claims_a_ratio_only_for_a_right_answer(budget, raw_llc, cells):
    # The well is within 3% after 4,970 steps, and the next reading is at 5,793.
    ours = {
        "raw_llc": raw_llc,
        "raw_stderr": 0.5,
        "status": "OK",
        "regime": "LOCAL",
        "seconds": 2.0,
    }
    ours |= {"gradients": 900, "batch_size": 32, "num_chains": 4, "steps": 99}
    found = sweep.sweep(expected_trace, REFERENCE, 100, 1, budget)
    row = {"title": "Well", "weights": 100, "n": 1000, "gamma": 100, "traced_seconds": 3.0}
    row["ours"] = {"runs": [ours, ours | {"seconds": 0.5}]}
    row["reference"] = {"value": REFERENCE, "stderr": 0.0, "status": "OK", "source": "closed form"}
    row["sweep"] = found | {"batch_size": 64, "num_chains": 4}
    row["devinterp"] = {"step_seconds": 1e-3}
    drawn = {name: markdown(t) for name, t in table.tables(strict({"rows": [row]})).items()}
    assert len(drawn) == 4 and cells in drawn["answer"]
