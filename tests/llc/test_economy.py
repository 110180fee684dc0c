"""What the default call saves, and that its answer and its error stay right."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import (
    KEY,
    ZEROS,
    assert_same_chains,
    exact_llc,
    interrupt,
    quadratic,
    regression,
    run_regression,
    squared_error,
    unchecked,
)

import simplicity_jax as sj
from benchmarks.common.tf32 import tensor_cores
from simplicity_jax._src.core.devices import Placement
from simplicity_jax._src.llc.estimate import with_defaults
from simplicity_jax._src.llc.judging import statistics
from simplicity_jax._src.llc.plan import make_plan
from simplicity_jax._src.llc.preparing import ready_for_chains

pytestmark = unchecked


@pytest.mark.parametrize(
    ("layout", "gradients"),
    [({"chains_at_once": 1}, 8), ({}, 5), ({"driver": "host", "in turn": True}, 5)],
)
def test_four_chains_share_the_gradient_at_the_anchor(monkeypatch, layout, gradients):
    options = {"num_chains": 4, "burn_in": 50}
    alone = run_regression(chains_at_once=1, **options)
    if layout.pop("in turn", False):
        monkeypatch.setattr("simplicity_jax._src.core.backend._CPU_VECTORISED_WORK", 0)
    shorter, longer = (run_regression(num_steps=n, **options | layout) for n in (120, 124))
    assert_same_chains(shorter, alone)
    assert (longer.gradient_evaluations - shorter.gradient_evaluations).sum() == 4 * gradients


def test_noise_that_the_chains_share_counts_in_the_error():
    rng, kept = np.random.default_rng(0), np.ones(4, bool)
    own = rng.standard_normal((400, 4, 240))
    for draws in (own, own + 2 * rng.standard_normal((400, 1, 240))):
        variances = [
            statistics.standard_error(x, kept) ** 2 + statistics.shared_variance(x, kept)
            for x in draws
        ]
        assert np.mean(variances) == pytest.approx(draws.mean((1, 2)).var(), rel=0.35)
    alone = np.mean([statistics.standard_error(x, kept) ** 2 for x in draws])
    assert alone < 0.5 * draws.mean((1, 2)).var()


def run_bowl(size=200, **options):
    given = {"nbeta": 100.0, "localization": 30.0, "progress": False}
    return sj.estimate_llc(KEY, quadratic, jnp.zeros(size), ZEROS, **given | options)


def test_a_precise_run_ends_early_as_the_run_of_that_length():
    found = run_bowl()
    assert found.ok and (found.settings["burn_in"], found.settings["num_steps"]) == (500, 1000)
    assert found.llc == pytest.approx(exact_llc(np.ones(200), 100, 30), rel=0.03)
    assert_same_chains(found, run_bowl(num_steps=1000))
    assert run_bowl(burn_in=2000).trace.shape == run_bowl(num_steps=4000).trace.shape == (4, 4000)


def test_an_imprecise_run_goes_on_and_resumes(tmp_path):
    found = run_bowl(3)
    assert found.ok and (found.settings["burn_in"], found.settings["num_steps"]) == (2000, 4000)
    assert abs(found.llc - exact_llc(np.ones(3), 100, 30)) < 3 * found.stderr
    interrupt(run_bowl, 1025, size=3, checkpoint_dir=tmp_path)
    np.testing.assert_array_equal(run_bowl(3, checkpoint_dir=tmp_path).trace, found.trace)


def test_a_few_stiff_directions_among_many_alike_get_their_own_mass():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2000, 300)) * np.where(np.arange(300) < 3, 100, 1)
    data = jax.tree.map(np.float32, (x @ np.linalg.qr(x[:300])[0], np.zeros(2000)))
    plan = make_plan(KEY, squared_error, jnp.zeros(300), data, with_defaults({"localization": 1}))
    host = ready_for_chains(plan)
    assert host.target.stiffness.used.is_on and host.target.stiffness.rest < 3 * plan.nbeta
    assert 50 < host.state["survey"].least_estimate < 160


def error_on_tensor_cores(w, batch):
    return ((batch[0] @ w).sum(1) - batch[1]) ** 2 / 2


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it mimics TF32 on a CPU")
@pytest.mark.parametrize(("size", "is_harmless"), [(0.1, True), (1000.0, False)])
def test_steps_take_tf32_only_where_it_does_no_harm(size, is_harmless):
    x = regression(size=20)[1][0]
    w = size * np.random.default_rng(1).standard_normal((20, 2), np.float32)
    problem = w, (x, (x @ w).sum(1)), error_on_tensor_cores
    options = {"sampler": None, "batch_size": None, "num_steps": 600, "nbeta": 100.0}
    with tensor_cores():
        auto = run_regression(*problem, **options)
        exact = run_regression(*problem, matmul_precision="highest", **options)
    assert auto.plan["tensor_cores"] == is_harmless and not exact.plan["tensor_cores"]
    assert np.array_equal(auto.trace, exact.trace) != is_harmless
    assert auto.llc == pytest.approx(float(exact.llc), rel=0.01)


def test_the_default_never_holds_over_ten_copies_of_the_weights(monkeypatch):
    """With a search for the mode in several legs, and control variates."""
    shape, copies, call = (131, 127), [], Placement.call

    def counting(*args, **options):
        found = jax.block_until_ready(call(*args, **options))
        live = [x for x in jax.live_arrays() if x.shape in (shape, (1, *shape))]
        copies.append(len({x.unsafe_buffer_pointer() for x in live}))
        return found

    monkeypatch.setattr(Placement, "call", counting)
    x = np.random.default_rng(0).standard_normal((64, 131), np.float32)
    options = {"num_chains": 1, "num_steps": 400, "sampler": None, "driver": "host"}
    result = run_regression(jnp.zeros(shape), x, lambda w, x: ((x @ w - 1) ** 2).mean(1), **options)
    assert result.plan["control_variates"] and result.raw_llc < result.llc
    assert 6 <= max(copies) <= 10
