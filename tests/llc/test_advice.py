"""The plain call's choice of gamma, and whether following a message helps."""

import re

import jax.numpy as jnp
import numpy as np
import pytest
from problems import regression, run_plain, run_q, run_regression, unchecked

import simplicity_jax as sj
from simplicity_jax._src.llc.judging.status import gravest
from simplicity_jax.samplers import sgld

pytestmark = unchecked


def test_the_plain_call_keeps_a_gamma_of_one_where_that_is_not_far():
    for run in (run_q, run_regression):
        plain, given = run(localization=None), run(localization=1.0)
        assert plain.gamma == 1.0 and not plain.relative
        np.testing.assert_allclose(plain.trace, given.trace, rtol=1e-3, atol=1e-3)


def test_a_regression_with_no_signal_keeps_it_too():
    _, (x, y) = regression(noise=1e3)
    optimum = np.linalg.lstsq(x, y := y / 1e3)[0]
    result = run_regression(optimum, (x, y), localization=None, sampler=None, num_steps=16_000)
    assert result.gamma == 1.0 and result.check().llc == pytest.approx(1.9, rel=0.06)


def test_elsewhere_it_takes_the_weakest_decade_that_is_well_clear_of_far():
    assert run_plain(localization=1.0, num_steps=4000).regime == sj.Regime.FAR
    result = run_plain(num_steps=4000).check()
    gamma = result.gamma.strength
    assert np.log10(gamma) % 1 == 0 and f"localization=relative({gamma:g})" in repr(result)
    assert result.regime == sj.Regime.LOCAL and result.diagnostics.relative_distance < 0.5
    weaker = run_plain(localization=sj.relative(gamma / 10), num_steps=4000)
    assert weaker.diagnostics.relative_distance > 0.5
    again = run_plain(localization=result.gamma, num_steps=4000)
    assert again.llc == pytest.approx(float(result.llc), abs=float(result.stderr))


def advice_of(result):
    """The message's one piece of advice, as the arguments that a reader would type."""
    (advice,) = re.findall(r"Pass (.*)\.$", result.message)
    if step := re.fullmatch("a sampler whose step_size is (.*)", advice):
        return {"sampler": sgld(float(step[1]))}
    return eval(f"dict({advice})", {"sj": sj})


def noisy(**options):
    settings = {"num_chains": 8, "num_steps": 10_000, "baseline": "start", "sampler": sgld(2e-3)}
    return run_regression(*regression(noise=3.0), **settings | options)


def flat_curvatures(**options):
    settings = {"data": np.repeat(np.float32([1, 0]), 300)[None], "batch_size": 1, "burn_in": None}
    return run_q(jnp.zeros(600), loss_fn=weighted_squares, **settings | options)


def weighted_squares(w, curvatures):
    return curvatures @ w**2 / 2


@pytest.mark.parametrize(
    ("fault", "run", "options"),
    [
        ("DIVERGED", run_q, {"sampler": sgld(0.05)}),
        ("STEP_TOO_LARGE", run_q, {"sampler": sgld(0.01)}),
        ("NOT_SETTLED", flat_curvatures, {"sampler": sgld(5e-6), "num_steps": 2000}),
        ("NOT_A_MINIMUM", run_q, {"params": jnp.ones(10), "baseline": "start"}),
        ("IMPRECISE", run_q, {"num_steps": 300, "burn_in": None, "num_chains": 2}),
        ("NOISY_GRADIENTS", noisy, {}),
        ("UNEXPLORED", flat_curvatures, {"num_steps": 2000}),
        ("UNEXPLORED", flat_curvatures, {"num_steps": 30, "nbeta": 1e7, "sampler": None}),
        ("CURVATURE_ONLY", run_q, {"localization": 1000.0, "sampler": None}),
        ("CURVATURE_ONLY", run_q, {"localization": 1e6, "sampler": None}),
        ("FAR", run_plain, {"localization": 1.0, "num_steps": None}),
    ],
)
def test_following_the_advice_mends_the_run(fault, run, options):
    result = run(**options)
    assert result.message.startswith(fault) and result.message.count("Pass ") == 1
    mended = run(**options | advice_of(result))
    if options.get("localization") == 1e6:  # only the loss's whole trace shows from so far up
        assert mended.diagnostics.prior_ratio < 0.95
        mended = run(**options | advice_of(mended))
    assert gravest(mended.status) == sj.Status.OK and not mended.message.startswith(fault)
