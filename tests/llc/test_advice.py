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
        ("UNEXPLORED", flat_curvatures, {"num_steps": 30, "nbeta": 1e5, "sampler": None}),
        ("CURVATURE_ONLY", run_q, {"localization": 1000.0, "sampler": None}),
        ("CURVATURE_ONLY", run_q, {"localization": 1e6, "sampler": None}),
        ("FAR", run_plain, {"localization": 1.0, "num_steps": None}),
    ],
)
def test_following_the_advice_mends_the_run(fault, run, options):
    result = run(**options)
    assert result.message.startswith(fault) and result.message.count("Pass ") == 1
    mended = run(**options | advice_of(result))
    assert gravest(mended.status) == sj.Status.OK and not mended.message.startswith(fault)


def shallow(w, constants):
    return 1e-3 * jnp.sum((w - 1) ** 2) / 2 + constants


@pytest.mark.parametrize("localization", [1e4, sj.relative(1e-3), None])
def test_two_steps_lead_from_any_gamma_to_a_local_result(localization):
    options = {"localization": localization, "sampler": None, "nbeta": 100.0}
    options |= dict.fromkeys(("num_steps", "burn_in", "num_chains", "batch_size"))
    for _ in range(2):
        if (result := run_q(jnp.ones(10), loss_fn=shallow, **options)).regime:
            assert result.nbeta == options["nbeta"]
            options |= advice_of(result)
    result = run_q(jnp.ones(10), loss_fn=shallow, **options).check()
    assert result.regime == sj.Regime.LOCAL and result.nbeta in (1e3, 3e4)


def test_where_nothing_is_local_the_message_says_so():
    options = dict.fromkeys(("localization", "sampler", "num_steps", "burn_in", "batch_size"))
    result = run_q(jnp.ones(10), loss_fn=shallow, nbeta=0.1, **options)
    assert "Nothing will make this LOCAL" in result.message and "Pass" not in result.message


def test_a_short_sgld_run_as_devinterp_makes_it_is_mended_in_two_steps():
    options = {"sampler": sgld(1e-4), "localization": 100.0, "nbeta": 9.0, "baseline": "start"}
    options |= {"num_steps": 200, "burn_in": 0}
    for _ in range(3):
        if not (result := run_plain(**options)).ok or result.regime:
            options |= advice_of(result)
    assert result.ok and result.regime == sj.Regime.LOCAL
