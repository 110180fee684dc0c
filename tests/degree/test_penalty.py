"""The penalty's value and gradient, and its place in a training step."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.polynomial import chebyshev, legendre

from simplicity_jax import degree_penalty, sine_ramp

KEY = jax.random.key(0)
DATA = np.random.default_rng(0).normal(size=(16, 3)).astype(np.float32)
WEIGHTS = np.random.default_rng(1).normal(size=(3, 5)).astype(np.float32)
CLASSES = np.arange(16) % 5
ONE_HOTS = np.eye(5, dtype=np.float32)[CLASSES]


def classifier(weights, x):
    return jax.nn.softmax(x @ weights)


def penalty(*args, **settings):
    return float(jax.jit(lambda: degree_penalty(KEY, *args, **settings))())


def penalty_of_outputs(outputs, **settings):
    """The penalty of one path whose outputs at evenly spaced nodes are given."""
    last = len(outputs) - 1
    return degree_penalty(
        KEY,
        lambda table, a: table[jnp.round(a * last).astype(int)],
        outputs,
        np.ones(1),
        endpoints=np.zeros(1),
        nodes="uniform",
        num_nodes=len(outputs),
        **settings,
    )


class TestValue(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_cubic(self):
        cubic = functools.partial(degree_penalty, KEY, lambda w, x: w * x**3, damping=0)
        assert self.variant(cubic)(2.0, np.array([-1.0, 1.0])) == pytest.approx(3, abs=1e-4)


@pytest.mark.parametrize(
    ("basis", "vandermonde"),
    [("chebyshev", chebyshev.chebvander), ("legendre", legendre.legvander)],
)
def test_gradient_matches_the_closed_form(basis, vandermonde):
    outputs = np.random.default_rng(0).normal(size=7)
    design = vandermonde(np.linspace(-1, 1, 7), 3)
    signs = np.sign(np.linalg.lstsq(design, outputs)[0])
    expected = design @ np.linalg.solve(design.T @ design, signs * np.arange(4))
    gradient = jax.jit(jax.grad(functools.partial(penalty_of_outputs, basis=basis, damping=0)))
    np.testing.assert_allclose(gradient(outputs), expected, atol=1e-5)


@pytest.mark.parametrize(
    "settings",
    [{"labels": CLASSES, "pca": 2}, {"pca": 2, "num_nodes": 8}, {"normalize": True}],
    ids=["anchored, more outputs than nodes", "more nodes than outputs", "normalised"],
)
def test_gradient_matches_finite_differences(settings):
    with jax.enable_x64():
        both = jax.jit(
            jax.value_and_grad(lambda w: degree_penalty(KEY, classifier, w, DATA, **settings))
        )
        for seed in range(5):
            weights, step = np.random.default_rng(seed).normal(size=(2, 3, 5))
            slope = (both(weights + 1e-7 * step)[0] - both(weights - 1e-7 * step)[0]) / 2e-7
            assert np.vdot(both(weights)[1], step) == pytest.approx(float(slope), rel=1e-4)


@pytest.mark.parametrize("settings", [{}, {"pca": 3}])
@pytest.mark.parametrize("normalize", [False, True])
def test_gradient_is_finite_on_degenerate_paths(settings, normalize):
    both = jax.jit(
        jax.value_and_grad(functools.partial(penalty_of_outputs, normalize=normalize, **settings))
    )
    classes, a = np.eye(5, dtype=np.float32), np.linspace(0, 1, 4, dtype=np.float32)[:, None]
    constant = classes[[0, 0, 0, 0]]
    two_class = a * classes[0] + (1 - a) * classes[1]
    saturated = classes[[0, 0, 1, 1]] + 1e-25 * a
    for outputs in (0 * constant, constant, two_class, saturated, classes[:4], 1e-36 * two_class):
        chex.assert_tree_all_finite(both(outputs))
    assert both(constant)[0] == 0 and not both(constant)[1].any()
    if settings and normalize:  # one straight component, and two that are only rounding
        assert both(two_class)[0] == pytest.approx(1 / 3, abs=1e-4)


def test_anchoring_leaves_a_model_that_interpolates_its_labels_alone():
    def identity(_, x):
        return x

    free = penalty(identity, (), ONE_HOTS)
    assert free > 0.1
    assert penalty(identity, (), ONE_HOTS, labels=CLASSES) == pytest.approx(free, rel=1e-3)

    first, second = ONE_HOTS[:5], ONE_HOTS[1:6]
    given = functools.partial(penalty, identity, (), first, endpoints=second)
    assert given(labels=first, endpoint_labels=second) == pytest.approx(0.2, rel=1e-3)
    assert given(labels=second, endpoint_labels=first) > 0.4


def test_anchoring_runs_the_network_on_one_batch_of_points():
    calls = []

    def counted(weights, x):
        jax.debug.callback(lambda x: calls.append(len(x)), x)
        return classifier(weights, x)

    penalty(counted, WEIGHTS, DATA, labels=CLASSES)
    jax.effects_barrier()
    assert sum(calls) == len(DATA)


@pytest.mark.parametrize(("num_paths", "kind"), [(2, "threefry2x32"), (3, "philox2x32")])
def test_pairs_are_distinct_and_cover_the_batch(num_paths, kind):
    """On a straight line the penalty is |x1 - x2| / 2: over distinct pairs of 0..3, 5/6."""
    line = functools.partial(
        degree_penalty, apply_fn=lambda _, x: x, params=(), num_paths=num_paths
    )
    values = jax.jit(jax.vmap(lambda key: line(key, inputs=np.arange(4.0))))(
        jax.random.split(jax.random.key(0, impl=kind), 4000)
    )
    assert values.min() > 0.49 and values.mean() == pytest.approx(5 / 6, abs=0.02)


@pytest.mark.parametrize("damping", [1e-6, 0.1])
def test_random_nodes_fill_their_strata_and_are_fitted_as_by_numpy(damping):
    """Among so many paths, some have two nodes that almost coincide."""
    seen = []

    def recorded(_, a):
        jax.debug.callback(seen.append, a)
        return jnp.sin(5 * a)

    ends = np.ones(2000, np.float32)
    found = penalty(recorded, (), ends, endpoints=0 * ends, damping=damping)
    jax.effects_barrier()
    a = np.sort(np.array(seen, float).T)
    offsets = np.arccos(1 - 2 * a) * 4 / np.pi - np.arange(4)
    assert np.abs(np.sort(offsets, 0) - np.linspace(0, 1, 2000)[:, None]).max() < 0.05
    assert np.abs(np.corrcoef(offsets.T) - np.eye(4)).max() < 0.1

    design, values = chebyshev.chebvander(2 * a - 1, 3), np.sin(5 * a)[..., None]
    centred = values - values.mean(1, keepdims=True)
    fitted = np.linalg.solve(design.mT @ design + damping * np.eye(4), design.mT @ centred)
    assert found == pytest.approx(np.abs(fitted[..., 0]).mean(0) @ np.arange(4), rel=1e-5)


def test_classes_for_outputs_of_any_shape():
    def per_token(weights, x):
        return jnp.stack([classifier(weights, x)] * 2, axis=1)

    found = penalty(per_token, WEIGHTS, DATA, labels=np.stack([CLASSES] * 2, axis=1))
    assert found == pytest.approx(penalty(classifier, WEIGHTS, DATA, labels=ONE_HOTS), rel=1e-4)


def test_gradient_reaches_the_embedding():
    def embedded(table):
        return degree_penalty(KEY, lambda _, x: x, table, np.arange(2), embed_fn=lambda t, i: t[i])

    gradient = jax.jit(jax.grad(embedded))(jnp.array([1.0, 4.0, 9.0]))
    np.testing.assert_allclose(gradient, [-0.5, 0.5, 0], atol=2e-2)


def test_fit_runs_in_float32_under_mixed_precision():
    outputs = jnp.asarray(np.random.default_rng(0).normal(size=(4, 5)), jnp.bfloat16)
    fit = jax.jit(penalty_of_outputs)
    assert fit(outputs).dtype == jnp.float32
    assert fit(outputs) == pytest.approx(float(fit(outputs.astype(jnp.float32))), rel=1e-6)


def test_linen_dropout_adds_no_degree_along_a_path():
    def dropped(_, x):
        return nn.Dropout(0.5, deterministic=False).apply({}, x, rngs={"dropout": KEY})

    assert penalty(dropped, (), np.ones((16, 8))) == 0


def test_nnx_statistics_and_dropout_are_untouched():
    rngs = nnx.Rngs(0)
    linear, norm = nnx.Linear(3, 5, rngs=rngs), nnx.BatchNorm(5, rngs=rngs, epsilon=0)
    linear.kernel[...] = jnp.asarray(WEIGHTS)
    model = nnx.Sequential(linear, norm, nnx.Dropout(0.5, rngs=rngs), jax.nn.softmax)
    gradients = nnx.jit(nnx.grad(lambda m: degree_penalty(KEY, lambda m, x: m(x), m, DATA)))(model)
    expected = jax.jit(jax.grad(lambda w: degree_penalty(KEY, classifier, w, DATA)))(WEIGHTS)
    np.testing.assert_allclose(gradients["layers"][0]["kernel"][...], expected, atol=1e-4)
    assert not norm.mean[...].any() and not norm.use_running_average


def anchored_gradient(weights, inputs, labels):
    return jax.grad(lambda w: degree_penalty(KEY, classifier, w, inputs, labels=labels))(weights)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_batch_gives_the_same_gradient_and_shares_the_work(axis_type):
    mesh = jax.make_mesh((4,), ("data",), (axis_type,))
    batch = jax.device_put((DATA, CLASSES), NamedSharding(mesh, P("data")))
    weights = jax.device_put(WEIGHTS, NamedSharding(mesh, P()))
    with jax.set_mesh(mesh):
        sharded = jax.jit(anchored_gradient).lower(weights, *batch).compile()
    whole = jax.jit(anchored_gradient).lower(WEIGHTS, DATA, CLASSES).compile()
    np.testing.assert_allclose(sharded(weights, *batch), whole(WEIGHTS, DATA, CLASSES), atol=1e-4)
    assert sharded.cost_analysis()["flops"] < 0.5 * whole.cost_analysis()["flops"]


def test_data_parallel_step_under_shard_map():
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("data",))

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("data")), out_specs=P())
    def loss(weights, inputs):
        return jax.lax.pmean(degree_penalty(KEY, classifier, weights, inputs, pca=2), "data")

    gradient = jax.jit(jax.grad(lambda w, x: degree_penalty(KEY, classifier, w, x, pca=2)))
    expected = (gradient(WEIGHTS, DATA[:8]) + gradient(WEIGHTS, DATA[8:])) / 2
    np.testing.assert_allclose(jax.jit(jax.grad(loss))(WEIGHTS, DATA), expected, atol=1e-4)


def test_class_out_of_range_under_jit_is_not_silent():
    run = jax.jit(lambda labels: degree_penalty(KEY, classifier, WEIGHTS, DATA, labels=labels))
    assert np.isfinite(run(CLASSES)) and np.isnan(run(CLASSES + 5))


def test_sine_ramp():
    steps = np.array([0, 10, 30, 90])
    np.testing.assert_allclose(jax.jit(sine_ramp(2.0, 30))(steps), [0, 1, 2, 2], atol=1e-6)
    assert sine_ramp(2.0, 0)(0) == 2
    with pytest.raises(ValueError, match="ramp_steps"):
        sine_ramp(2.0, -1)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"labels": CLASSES[:3]}, ValueError, "labels has 3 rows"),
        ({"labels": CLASSES + 1}, ValueError, "classes from 1 to 5"),
        ({"labels": CLASSES.tolist()}, TypeError, "labels must be one array"),
        ({"labels": ONE_HOTS[:, :2]}, ValueError, "rows of shape"),
        ({"labels": CLASSES, "endpoints": DATA}, ValueError, "endpoint_labels"),
        ({"labels": CLASSES, "num_nodes": 2, "max_degree": 1}, ValueError, "at least 3"),
        ({"num_nodes": 3}, ValueError, "too few"),
    ],
)
def test_bad_arguments(settings, error, message):
    with pytest.raises(error, match=message):
        penalty(classifier, WEIGHTS, DATA, **settings)
