import gc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from problems import KEY, ZEROS, compilations, exact_llc, quadratic, run_q, unchecked

import simplicity_jax as sj
from benchmarks.common.exact import quadrature
from simplicity_jax._src.samplers.noise import byte_noise, draw_noise
from simplicity_jax.samplers import adaptive, nuts, rmsprop_sgld, sgld, sgnht, underdamped


def identity(params):
    return params


def total(params, constants):
    return sum(jnp.sum(w**2) for w in jax.tree.leaves(params)) / 2 + constants


class Langevin(sj.samplers.Sampler):
    step_size: float

    def step(self, key, position, state, local):
        noise = optax.tree.random_like(key, position)
        drifted = optax.tree.add_scale(position, -self.step_size / 2, local.gradient)
        return optax.tree.add_scale(drifted, self.step_size**0.5, noise), state


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 5.079),
        ({"nbeta": 200.0, "sampler": sgld(5e-4)}, 5.103),
        ({"localization": 100.0}, 2.632),
        ({"sampler": sgld(1e-3, noise="rademacher")}, 5.079),
        ({"sampler": Langevin(1e-3)}, 5.079),
    ],
)
def test_sgld_reaches_its_own_fixed_point(options, expected):
    result = run_q(**options).check()
    assert result.llc == pytest.approx(expected, abs=3 * float(result.stderr))
    assert result.stderr < 0.01 * expected


SAMPLERS = {
    "default": {"sampler": None},
    "underdamped": {"sampler": underdamped(1e-3)},
    "sgnht": {"sampler": sgnht(1e-3)},
    "rmsprop": {"sampler": rmsprop_sgld(4e-5, decay=0.999), "num_steps": 60_000},
    "nuts": {"sampler": nuts(), "batch_size": None, "num_steps": 2500, "burn_in": 200},
}


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize(("localization", "expected"), [(1.0, 4.950), (100.0, 2.5)])
def test_every_sampler_has_the_right_temperature(name, localization, expected):
    result = run_q(localization=localization, **SAMPLERS[name]).check()
    assert result.llc == pytest.approx(expected, rel=0.04 if name == "rmsprop" else 0.02)
    assert result.localization == localization and result.nbeta == 100


@pytest.mark.parametrize("name", ["sgld", "default", "underdamped", "sgnht"])
def test_a_point_that_is_no_minimum_is_right_from_the_mode_and_not_ok_from_the_start(name):
    from_mode = run_q(jnp.ones(10), **SAMPLERS.get(name, {})).check()
    assert from_mode.llc == pytest.approx(5.079 if name == "sgld" else 4.950, rel=0.02)
    with pytest.warns(RuntimeWarning, match="not a minimum"):
        result = run_q(jnp.ones(10), baseline="start", **SAMPLERS.get(name, {}))
    assert result.llc == result.raw_llc == pytest.approx(float(from_mode.raw_llc), abs=0.2)
    assert not result.ok and (result.status == sj.Status.NOT_A_MINIMUM).all()
    with pytest.raises(RuntimeError, match="baseline='mode'"):
        result.check()


def test_a_slope_that_leaves_the_estimate_positive_is_still_found():
    with pytest.warns(RuntimeWarning, match="not a minimum"):
        result = run_q(jnp.full(10, 0.07), baseline="start")
    assert result.llc > 2
    assert result.diagnostics.descent == pytest.approx(100 * 10 * 0.07**2 / 2, rel=0.25)


def test_error_bars_cover_the_answer_despite_large_constants(optimised):
    constants = 1000 * np.random.default_rng(0).random(64, np.float32)
    results = jax.vmap(lambda key: run_q(data=constants, key=key, num_chains=2, num_steps=4000))(
        jax.random.split(KEY, 200)
    )
    assert results.llc.mean() == pytest.approx(5.079, rel=0.01)
    assert 0.9 <= np.mean(np.abs(results.llc - 5.079) < 2 * results.stderr) < 0.995
    np.testing.assert_allclose(results.loss, constants.mean(), rtol=1e-5)


def test_a_mean_loss_has_the_same_baseline():
    constants = 100 * np.random.default_rng(0).random(64, np.float32)
    result = run_q(data=constants, loss_fn=lambda w, c: quadratic(w, c).mean())
    np.testing.assert_allclose(result.trace, run_q().trace, atol=0.01)


@unchecked
@pytest.mark.parametrize("batch_size", [8, 64])
def test_default_nbeta_ignores_the_batch_size(batch_size):
    result = run_q(nbeta=None, batch_size=batch_size)
    assert result.nbeta == pytest.approx(64 / np.log(64))
    assert result.llc == pytest.approx(exact_llc(np.ones(10), 64 / np.log(64)), rel=0.05)


def test_bfloat16_weights_far_from_zero_keep_their_updates():
    centred = jnp.full(10, 100, jnp.bfloat16)
    result = run_q(centred, loss_fn=lambda w, c: quadratic(w - 100, c))
    assert result.llc == pytest.approx(5.079, rel=0.02)


def test_diverged_chains_give_no_number():
    with pytest.warns(RuntimeWarning, match="DIVERGED.*Pass sampler=None"):
        result = run_q(sampler=sgld(0.05))
    assert (result.status == sj.Status.DIVERGED).all() and not result.ok
    assert np.isnan(result.llc) and np.isnan(result.per_chain).all()
    assert "DIVERGED" in repr(result)


@unchecked
def test_a_diverged_chain_is_left_out_of_the_mean():
    def cliff(w, c):
        return quadratic(w, c) + jnp.where(w[0] > 0.38, jnp.nan, 0)

    result = run_q(loss_fn=cliff, observables={"w": identity})
    lost = np.asarray(result.status) == sj.Status.DIVERGED
    assert lost.any() and not lost.all() and not result.ok
    assert result.llc == pytest.approx(np.mean(result.per_chain[~lost]))
    assert result.llc == pytest.approx(5.079, rel=0.03)
    assert np.isnan(result.observables["w"][lost]).all()


@pytest.mark.parametrize(("name", "expected"), [("sgld", 2.031), ("default", 1.98), ("nuts", 1.98)])
def test_masked_weights_stay_bit_identical(name, expected):
    start = {"a": np.float32([0, 0, 0, 0, 0.1, 0.3, -0.7]), "b": np.float32([0.2, 1e-3, 3])}
    mask = {"a": np.arange(7) < 4, "b": False}
    options = {"mask": mask, "observables": {"w": identity}, **SAMPLERS.get(name, {})}
    result = run_q(start, loss_fn=total, **options)
    assert result.llc == pytest.approx(expected, rel=0.03)
    draws = result.observables["w"]
    assert (draws["a"][..., 4:] == start["a"][4:]).all() and (draws["b"] == start["b"]).all()


@pytest.mark.parametrize(("size", "noise"), [(5, "gaussian"), (20_000, "rademacher")])
@unchecked
def test_leaves_and_chains_have_their_own_noise(size, noise):
    """The larger leaves are not packed into one vector."""
    steps = {"num_steps": 20_000} if size == 5 else {"num_steps": 200, "burn_in": 100, "thin": 50}
    options = {"sampler": sgld(1e-3, noise=noise), "num_chains": 2, "observables": {"w": identity}}
    a, b = run_q((jnp.zeros(size),) * 2, loss_fn=total, **options | steps).observables["w"]
    assert np.var(a) == pytest.approx(0.01016, rel=0.06)
    assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.05
    assert abs(np.corrcoef(a[0].ravel(), a[1].ravel())[0, 1]) < 0.06


@unchecked
def test_burn_in_is_left_out():
    result = run_q(sampler=sgld(1e-5))
    assert result.trace.shape == (8, 20_000) and result.trace[:, :100].mean() < 0.5
    np.testing.assert_allclose(result.per_chain, result.trace[:, 1000:].mean(1), rtol=1e-5)
    assert result.llc == pytest.approx(result.per_chain.mean())


@unchecked
def test_repeated_calls_neither_compile_nor_leak():
    def call(i):
        options = {"num_steps": 50, "burn_in": 10, "sampler": adaptive(0.3 + i / 100)}
        run_q(np.full(10, i / 1000, np.float32), ZEROS + i, key=jax.random.key(i), **options)
        gc.collect(1)
        return len(jax.live_arrays())

    before = call(0)
    with compilations() as compiled:
        counts = [call(i) for i in range(1, 20)]
    assert not compiled and max(counts) <= before


def weighted(w, hessian):
    return hessian @ w**2 / 2


@pytest.mark.parametrize("seed", range(4))
def test_default_on_random_quadratics(seed):
    rng = np.random.default_rng(seed)
    eigenvalues = 10 ** rng.uniform(-3, 2, 10)
    nbeta, localization = 10 ** rng.uniform(1, 4), 10 ** rng.uniform(-1, 2)
    options = {"nbeta": nbeta, "localization": localization, "batch_size": 1, "sampler": None}
    result = run_q(data=eigenvalues[None], loss_fn=weighted, burn_in=2000, **options).check()
    assert result.llc == pytest.approx(exact_llc(eigenvalues, nbeta, localization), rel=0.03)


def polynomial(w, c):
    a, b = w
    terms = [(a * b - 1) ** 2, a**2 * b**2, a**2 * b**4, a**2 + b**4, a**4 + b**6]
    return sum(c[..., i] * term for i, term in enumerate(terms))


@pytest.mark.parametrize(
    ("term", "origin", "limit"),
    [
        (0, (1, 1), 1 / 2),
        (0, (10, 0.1), 1 / 2),
        (1, (0, 0), None),  # these two approach 1/2 and 1/4 only as 1 / log(nbeta), or a power
        (2, (0, 0), None),
        (3, (0, 0), 1 / 2 + 1 / 4),
        (4, (0, 0), 1 / 4 + 1 / 6),
    ],
)
def test_default_on_singular_losses_equals_quadrature(term, origin, limit):
    coefficients, origin = np.eye(5)[term], np.array(origin, float)
    exact = quadrature(lambda w: polynomial(w, coefficients), origin, 100.0, 4.0, reach=2.5)
    options = {"localization": 4.0, "batch_size": 1, "sampler": None, "burn_in": 2000}
    result = run_q(origin, coefficients[None], polynomial, **options).check()
    assert result.llc == pytest.approx(exact, rel=0.05)
    if limit is not None:
        cold = run_q(origin, coefficients[None], polynomial, **options | {"nbeta": 1e4})
        assert cold.llc == pytest.approx(limit, rel=0.08)


@pytest.mark.parametrize(
    ("term", "origin", "llc", "multiplicity"),
    [(0, (1, 1), 1 / 2, 1), (1, (0, 0), 1 / 2, 2), (2, (0, 0), 1 / 4, 1), (3, (0, 0), 3 / 4, 1)],
)
@pytest.mark.usefixtures("optimised")
def test_volume_scaling_gives_the_learning_coefficient(term, origin, llc, multiplicity):
    result = sj.volume_llc(
        KEY, polynomial, np.float32(origin), np.eye(5)[None, term], num_particles=1024
    )
    assert result.ok and result.multiplicity == multiplicity
    assert result.llc == pytest.approx(llc, rel=0.05)


@pytest.mark.usefixtures("optimised")
def test_volume_scaling_refuses_many_weights_and_flags_a_slope():
    with pytest.raises(ValueError, match="at most 16 weights"):
        sj.volume_llc(KEY, quadratic, jnp.zeros(17), ZEROS)
    assert not sj.volume_llc(
        KEY, polynomial, np.float32([0.5, 0]), np.eye(5)[None, 3], baseline="start"
    ).ok


@unchecked
def test_the_thermostat_reads_only_the_weights_that_move():
    def noisy(w, tilt):
        return jnp.sum(w**2) / 2 + tilt @ w[:10]

    tilts = np.random.default_rng(0).standard_normal((4096, 10), np.float32) * 0.4
    options = {"data": tilts - tilts.mean(0), "loss_fn": noisy, "sampler": sgnht(1e-3)}
    options["control_variates"] = False
    masked = run_q(jnp.zeros(200), mask=np.arange(200) < 10, num_steps=6000, **options)
    assert masked.llc == pytest.approx(4.95, rel=0.1) and masked.tuned["friction"].mean() > 0.15


@pytest.mark.parametrize("moving", [4, 1024])
def test_only_the_weights_that_move_decide_the_automatic_noise(moving):
    key, like = KEY, {"w": jnp.zeros(2000)}
    noise = jax.jit(lambda count: draw_noise(key, like, "auto", count))(moving)["w"]
    assert (abs(noise) == 1).all() == (moving == 1024) and noise.var() == pytest.approx(1, rel=0.1)


def test_byte_noise_has_a_gaussians_moments_in_any_shape():
    like = {"wide": jnp.zeros((2000, 70)), "narrow": jnp.zeros((20_000, 7)), "one": jnp.zeros(1)}
    noise = dict(zip(like, jax.jit(byte_noise)(KEY, list(like.values())), strict=True))
    assert jax.tree.map(jnp.shape, noise) == jax.tree.map(jnp.shape, like)
    wide, narrow = (np.ravel(noise[name]) for name in ("wide", "narrow"))
    for x in (wide, narrow):
        np.testing.assert_allclose([np.mean(x**k) for k in range(1, 5)], [0, 1, 0, 3], atol=0.06)
    others = np.corrcoef([wide, narrow, wide**2, narrow**2, np.roll(wide, 1) ** 2]) - np.eye(5)
    assert abs(others).max() < 0.015


def test_the_default_samplers_loss_varies_as_a_gaussians_does():
    """Influences are such covariances. Equal curvatures allow the longest step, and +-1 noise
    would then give four fifths of it."""
    result = run_q(jnp.zeros(10), loss_fn=total, sampler=None, num_chains=32, num_steps=2000)
    assert result.trace[:, 1000:].var() == pytest.approx(float(result.llc) ** 2 / 5, rel=0.06)
