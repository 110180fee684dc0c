"""The effective degree against answers known in closed form or from NumPy."""

import functools
import json
import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from numpy.polynomial import chebyshev, legendre
from scipy.special import iv

from simplicity_jax import effective_degree

KEY = jax.random.key(0)
ENDS = np.array([-1.0, 1.0], np.float32)
DATA = np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32)
WEIGHTS = np.random.default_rng(1).normal(size=(3, 6)).astype(np.float32) / 2
measure = functools.partial(effective_degree, KEY, num_paths=6, num_nodes=48, max_degree=14)


def series(params, x):
    """A Chebyshev series plus a multiple of exp, so that all known answers share a compilation."""
    return jnp.cos(jnp.arccos(x)[:, None] * jnp.arange(11)) @ params[0] + params[1] * jnp.exp(x)


def powers(*coefficients, exp=0.0):
    converted = chebyshev.poly2cheb(coefficients)
    return np.pad(converted, (0, 11 - len(converted))), np.float32(exp)


def network(weights, x):
    return jnp.tanh(x @ weights)


@pytest.mark.parametrize(
    ("params", "raw", "normalized"),
    [
        (powers(0), 0, 0),
        (powers(7), 0, 0),
        (powers(3, 2), 2, 0.4),
        (powers(0, 0, 1), 1, 1),
        (powers(0, 0, 0, 1), 1.5, 1.5),
        (powers(0, 0, 0, 2), 3, 1.5),
        *[((np.eye(11)[k], np.float32(0)), k, k) for k in (1, 4, 10)],
        (powers(0, exp=1), iv(0, 1) + iv(1, 1), (iv(0, 1) + iv(1, 1)) / np.e),
    ],
)
def test_known_answers(params, raw, normalized):
    assert measure(series, params, ENDS).check().ed == pytest.approx(raw, abs=2e-4)
    assert measure(series, params, ENDS, normalize=True).ed == pytest.approx(normalized, abs=2e-4)


@pytest.mark.filterwarnings("ignore:The top quarter")
@pytest.mark.parametrize(
    ("basis", "nodes", "num_nodes"),
    [
        ("chebyshev", "random", 8),
        ("chebyshev", "random", 21),
        ("legendre", "chebyshev", 30),
        ("legendre", "uniform", 12),
    ],
)
def test_coefficients_match_numpy(basis, nodes, num_nodes):
    weights = WEIGHTS[:, :1]
    settings = {"basis": basis, "nodes": nodes, "num_nodes": num_nodes, "max_degree": 6}
    result = measure(network, weights, DATA[:6], endpoints=DATA[6:12], damping=0, **settings)
    a = np.asarray(result.example_nodes, float)
    outputs = np.tanh((a[:, None] * DATA[0] + (1 - a[:, None]) * DATA[6]) @ weights)
    expected = (chebyshev.chebfit if basis == "chebyshev" else legendre.legfit)(
        2 * a - 1, outputs, 6
    )
    np.testing.assert_allclose(result.example_outputs, outputs, atol=1e-6)
    np.testing.assert_allclose(result.example_coefficients, expected, atol=1e-5)
    assert result.per_path[0] == pytest.approx(np.arange(7) @ np.abs(expected[:, 0]), abs=1e-4)

    strata = np.arccos(1 - 2 * a) * num_nodes / np.pi - np.arange(num_nodes)
    if nodes == "uniform":
        np.testing.assert_allclose(a, np.linspace(0, 1, num_nodes), atol=1e-6)
    elif nodes == "chebyshev":
        np.testing.assert_allclose(strata, 0.5, atol=1e-3)
    else:
        assert strata.min() > 0 and strata.max() < 1 and strata.std() > 0.1


def test_pca_matches_numpy():
    result = measure(network, WEIGHTS, DATA[:6], endpoints=DATA[6:12], pca=2)
    a = np.asarray(result.example_nodes, float)[:, None]
    outputs = np.tanh((a * DATA[0] + (1 - a) * DATA[6]) @ WEIGHTS)
    _, directions = np.linalg.eigh(np.cov(outputs.T))
    fitted = chebyshev.chebfit(2 * a[:, 0] - 1, outputs @ directions[:, -2:], 14)
    assert result.per_path[0] == pytest.approx((np.arange(15) @ np.abs(fitted)).mean(), rel=1e-3)


def polynomial(params, x):
    directions, powers_present = params
    return jnp.stack([(x @ w) ** (k + 1) for k, w in enumerate(directions)], -1) @ powers_present


@pytest.mark.parametrize("settings", [{}, {"basis": "legendre"}, {"pca": 2, "normalize": True}])
def test_random_polynomials_keep_the_order_of_their_degrees(settings):
    for seed in range(5):
        directions = np.random.default_rng(seed).normal(size=(5, 3, 6))
        results = [
            measure(polynomial, (directions, 1.0 * (np.arange(5) < degree)), DATA, **settings)
            for degree in (1, 2, 5)
        ]
        assert results[0].ed < results[1].ed < results[2].ed
        assert results[1].spectrum[3:].max() < 1e-3 * results[1].spectrum.max()


def test_summary_statistics():
    result = measure(network, WEIGHTS, DATA)
    per_path = np.asarray(result.per_path)
    assert per_path.min() > 0.01  # no path joins an example to itself
    assert result.ed == pytest.approx(per_path.mean())
    assert result.stderr == pytest.approx(per_path.std(ddof=1) / 6**0.5, rel=1e-5)
    assert result.ed == pytest.approx(np.arange(15) @ np.asarray(result.spectrum), rel=1e-5)
    assert json.loads(json.dumps(result.metrics("x/")))["x/ed"] == float(result.ed)
    assert json.loads(json.dumps(dict(result.settings)))["max_degree"] == 14
    assert repr(result).startswith(f"EDResult(ed={result.ed:.4g} +/- ")
    assert measure(network, WEIGHTS * 2, DATA).ed > result.ed


class TestTransformations(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_batch_size_and_jit_do_not_change_the_result(self):
        expected = measure(network, WEIGHTS, DATA)
        for batch_size in (11, 200):
            run = self.variant(functools.partial(measure, network, batch_size=batch_size))
            chex.assert_trees_all_close(run(WEIGHTS, DATA), expected, atol=1e-4)

    def test_vmap_over_weights(self):
        batched = jax.vmap(lambda w: measure(network, w, DATA))(np.stack([WEIGHTS, 0 * WEIGHTS]))
        np.testing.assert_allclose(batched.ed, [measure(network, WEIGHTS, DATA).ed, 0], atol=1e-4)
        assert "ok=[ True  True]" in repr(batched.check())


def test_batch_size_bounds_every_forward_pass():
    sizes = []
    measure(lambda w, x: sizes.append(len(x)) or network(w, x), WEIGHTS, DATA, batch_size=11)
    assert max(sizes) <= 11


def test_data_as_users_hold_it():
    data = np.round(DATA * 8) / 8  # exact in every float type
    expected = measure(network, WEIGHTS, data).per_path
    for held in (data.astype(float), data.astype(np.float16), jnp.asarray(data, jnp.bfloat16)):
        np.testing.assert_allclose(measure(network, WEIGHTS, held).per_path, expected, atol=1e-4)

    def on_pytrees(weights, x):
        outputs = network(weights, jnp.column_stack([x["a"], x["b"][0]]))
        return outputs[:, :4].reshape(-1, 2, 2), {"rest": outputs[:, 4:]}

    result = measure(on_pytrees, WEIGHTS, {"a": data[:, 0], "b": (data[:, 1:],)})
    np.testing.assert_allclose(result.per_path, expected, atol=1e-4)


def test_spherical_path():
    def arc(x1, x2, a):
        return jnp.sin(a * jnp.pi / 2) * x1 + jnp.cos(a * jnp.pi / 2) * x2

    def length(_, x):
        return jnp.sum(x**2, axis=1)

    with warnings.catch_warnings(action="ignore"):  # all that is left is rounding
        assert measure(length, (), np.eye(2), path_fn=arc).ed < 1e-4
    assert measure(length, (), np.eye(2)).ed == pytest.approx(0.5, abs=1e-4)


@pytest.mark.parametrize(("mask_dtype", "expected"), [(bool, 1.0), (float, 1.5)])
def test_tokens_of_different_lengths(mask_dtype, expected):
    """The second position moves by 2 (2a - 1) / 2. Faded by its mask, it reads 2 a^2."""
    table = jnp.array([0.0, 5.0, 2.0])

    def embed(table, tokens):
        return table[tokens], (tokens != 0).astype(mask_dtype)

    def total(_, embedded):
        return jnp.sum(embedded[0] * embedded[1], axis=1)

    result = measure(total, table, np.array([[1, 2]]), endpoints=np.array([[1, 0]]), embed_fn=embed)
    assert result.ed == pytest.approx(expected, abs=1e-4)


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        x = nn.BatchNorm(use_running_average=not train)(nn.Dense(6)(x))
        return nn.Dropout(0.5, deterministic=not train)(jnp.tanh(x))


@functools.cache
def linen_variables():
    return jax.jit(Linen().init)(KEY, DATA)


def test_checkpoints_compile_once():
    compilations = []

    def record(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            compilations.append(event)

    model, variables = Linen(), linen_variables()
    later = jax.tree.map(lambda x: x * 1.5, variables)
    jax.monitoring.register_event_duration_secs_listener(record)
    first = measure(model.apply, variables, DATA)
    assert compilations
    compilations.clear()
    second = measure(model.apply, later, DATA)
    jax.monitoring.unregister_event_duration_listener(record)
    assert not compilations and second.ed != first.ed


def test_nnx_module_in_training_mode_is_measured_in_evaluation_mode_and_left_alone():
    rngs = nnx.Rngs(0)
    linear, dropout = nnx.Linear(3, 6, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    linear.kernel[...] = jnp.asarray(WEIGHTS)
    model = nnx.Sequential(linear, nnx.BatchNorm(6, rngs=rngs), jnp.tanh, dropout)
    result = measure(lambda model, x: model(x), model, DATA)
    np.testing.assert_allclose(result.per_path, measure(network, WEIGHTS, DATA).per_path, atol=2e-4)
    assert not dropout.deterministic and not model.layers[1].mean[...].any()


@pytest.mark.parametrize(
    "apply_fn",
    [
        lambda v, x: Linen().apply(v, x, train=True),
        lambda v, x: Linen().apply(v, x, True, rngs={"dropout": KEY}, mutable=["batch_stats"]),
        lambda v, x: Linen().apply(v, x, True, rngs={"dropout": KEY}, mutable=["batch_stats"])[0],
        lambda _, x: x - x.mean(axis=0),
        lambda _, x: x * jax.random.bernoulli(KEY, 0.5, x.shape),
    ],
)
def test_training_mode_is_refused(apply_fn):
    with pytest.raises(ValueError, match="evaluation mode"):
        measure(apply_fn, linen_variables(), DATA)


def test_training_mode_under_jit_is_not_ok():
    result = jax.jit(lambda x: measure(lambda _, x: x - x.mean(axis=0), (), x))(DATA)
    with pytest.raises(RuntimeError, match="evaluation mode"):
        result.check()


def test_non_finite_outputs_warn_and_are_not_ok():
    with pytest.warns(RuntimeWarning, match="NaN"):
        result = measure(network, WEIGHTS * np.nan, DATA)
    assert not result.ok
    with pytest.raises(RuntimeError, match="NaN"):
        result.check()


def test_warnings_on_a_cut_spectrum():
    with warnings.catch_warnings(action="error"):
        assert measure(lambda _, x: jax.nn.relu(x), (), ENDS).tail_share < 0.2
    with pytest.warns(RuntimeWarning, match="Raise max_degree"):
        assert not measure(network, WEIGHTS * 300, DATA).ok
    with pytest.warns(RuntimeWarning, match="top quarter"):
        assert measure(chebyshev_t, 12.0, ENDS).ok


def dense(weights, x):
    """In bfloat16 if `narrow`, with float32 outputs either way."""
    variables, narrow = {"params": {"kernel": weights["kernel"]}}, weights["narrow"]
    rounded = nn.Dense(6, use_bias=False, dtype=jnp.bfloat16).apply(variables, x)
    return jnp.where(narrow, rounded.astype(jnp.float32), x @ weights["kernel"])


@pytest.mark.parametrize("options", [{}, {"normalize": True, "pca": 1, "basis": "legendre"}])
def test_rounding_inside_the_network_is_measured(options):
    def run(narrow):
        weights = {"kernel": WEIGHTS, "narrow": np.array(narrow)}
        return effective_degree(KEY, dense, weights, DATA, num_paths=20, **options)

    exact = run(False).check()
    with pytest.warns(RuntimeWarning, match="Rounding errors"):
        rounded = run(True)
    with pytest.raises(RuntimeError, match="bfloat16"):
        rounded.check()
    assert rounded.rounding == pytest.approx(float(rounded.ed - exact.ed), rel=0.6)
    assert exact.rounding < 1e-3 * exact.ed


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"inputs": DATA[:0]}, ValueError, "inputs is empty"),
        ({"inputs": DATA[:1]}, ValueError, "a path needs two"),
        ({"inputs": (DATA, DATA[:3])}, ValueError, "leading axes of inputs"),
        ({"inputs": DATA.astype(np.uint8)}, TypeError, "inputs has dtype uint8.*embed_fn"),
        ({"inputs": DATA.tolist()}, TypeError, "numpy.asarray"),
        ({"num_nodes": 14}, ValueError, "Raise num_nodes to at least 15"),
        ({"num_paths": 0}, ValueError, "num_paths"),
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"max_degree": 2.5}, TypeError, "max_degree"),
        ({"basis": "hermite"}, ValueError, "basis must be one of"),
        ({"nodes": 200}, ValueError, "nodes must be one of"),
        ({"pca": 7}, ValueError, "the 6 outputs"),
        ({"pca": 48}, ValueError, "Lower pca"),
        ({"damping": -1.0}, ValueError, "damping"),
        ({"endpoints": DATA[:3]}, ValueError, "endpoints must have"),
        ({"embed_fn": lambda w, x: x.astype(int)}, TypeError, "Return floats from embed_fn"),
        ({"apply_fn": None}, TypeError, "apply_fn must be a function"),
        ({"apply_fn": lambda w, x: x.sum()}, ValueError, "one row per input"),
        ({"apply_fn": lambda w, x: x.argmax(1)}, TypeError, "floating-point"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        measure(**{"apply_fn": network, "params": WEIGHTS, "inputs": DATA} | change)


@pytest.mark.parametrize("normalize", [False, True])
def test_a_masked_logit_changes_no_principal_component(normalize):
    def degree(constant):
        def outputs(w, x):
            return jnp.stack([2 * x**3, x**2, jnp.full_like(x, w)], axis=1)

        ends = np.float32([-1, 1])
        return float(effective_degree(KEY, outputs, constant, ends, pca=2, normalize=normalize).ed)

    assert degree(-1e9) == pytest.approx(degree(0.0), rel=1e-4)
    assert normalize or degree(-1e9) == pytest.approx(1.98, abs=0.03)


@pytest.mark.parametrize(("num_nodes", "damping"), [(41, 1e-6), (64, 1e-6), (80, 1e-6), (41, 0)])
def test_an_ill_posed_uniform_fit_is_refused_and_its_remedy_works(num_nodes, damping):
    def degree(**options):
        ends = np.float32([-1, 1])
        return effective_degree(KEY, cubic, 2.0, ends, nodes="uniform", **options).ed

    with pytest.raises(ValueError, match="ill-posed") as refusal:
        degree(num_nodes=num_nodes, damping=damping)
    assert degree(num_nodes=int(str(refusal.value).split()[-2])) == pytest.approx(3, rel=0.005)
    assert degree(num_nodes=64, damping=0) == pytest.approx(3, rel=0.01)


def cubic(w, x):
    return w * x**3


@pytest.mark.parametrize("options", [{}, {"nodes": "chebyshev"}, {"normalize": True}])
def test_a_degree_past_the_fit_is_not_ok(options):
    def run(degree, **more):
        return effective_degree(KEY, chebyshev_t, degree, ENDS, num_paths=4, **options | more)

    with pytest.warns(RuntimeWarning, match="max_degree=40 do not fit"):
        assert not run(60.0).ok
    assert not jax.jit(run)(60.0).ok
    found = run(60.0, max_degree=100, num_nodes=500)
    assert found.ok and found.ed == pytest.approx(60, rel=0.01)


def chebyshev_t(degree, x):
    return jnp.cos(degree * jnp.arccos(x))
