"""Which leaves of `params` are weights, and which models count as being in training mode."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from problems import KEY, run_q, run_regression, unchecked

import simplicity_jax as sj
from simplicity_jax._src.objective.masks import select_weights

pytestmark = unchecked
X = np.random.default_rng(0).standard_normal((16, 5, 3), np.float32)


class Leaky(eqx.Module):
    weights: jax.Array
    slope: float = 0.2


def leaky_loss(model, c):
    return (jnp.sum(model.weights**2) + (model.slope - 0.2) ** 2) / 2 + c


def test_a_modules_python_number_is_a_constant():
    result = run_q(Leaky(jnp.zeros(2)), loss_fn=leaky_loss)
    assert result.llc == pytest.approx(1.016, rel=0.03) and result.moved == ("weights",)
    as_array = Leaky(jnp.zeros(2), jnp.array(0.2))
    assert list(select_weights(None, {"a": as_array, "b": 2.0})) == ["a/weights", "a/slope", "b"]


def test_a_modules_number_that_jit_made_an_array_must_be_named():
    model = Leaky(jnp.zeros(2))
    with pytest.raises(ValueError, match="'slope' may be a weight"):
        jax.eval_shape(lambda m: list(select_weights(None, m)) and 0, model)
    assert eqx.filter_eval_shape(lambda m: list(select_weights(None, m)), model) == ["weights"]
    for name in ("weights", "slope"):
        assert list(jax.eval_shape(lambda m, n=name: select_weights(n, m), model)) == [name]


def test_only_the_params_of_an_nnx_module_move():
    layer = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    layer.table, layer.slope = jnp.ones(3), nnx.data(0.2)
    moving = select_weights(None, {"layer": layer, "extra": jnp.ones(1)})
    assert set(moving) == {"layer/kernel", "layer/bias", "extra"}


def test_an_optimisers_state_is_refused_wherever_it_lies():
    graphdef, params = nnx.split(nnx.Linear(1, 1, rngs=nnx.Rngs(0)))
    plain, adam = {"w": jnp.ones(2)}, optax.adam(0.1)
    for state in (
        nnx.TrainState.create(graphdef, params=params, tx=adam),
        {"run": TrainState.create(apply_fn=None, params=plain, tx=adam)},
        {"params": plain, "opt_state": adam.init(plain)},
    ):
        with pytest.raises(TypeError, match=r"optimiser and all.*state\.params"):
            run_q(state)


def squares(params, c):
    return sum(jnp.sum(w**2) for w in jax.tree.leaves(params)) / 2 + c


def test_an_unknown_collection_is_never_silently_frozen():
    params = {"params": {"w": jnp.zeros(1)}, "head": {"w": jnp.zeros(1)}}
    for mask in (None, True, "w"):
        with pytest.raises(ValueError, match="'head/w' may be a weight"):
            run_q(params, loss_fn=squares, mask=mask)
    both = run_q(params, loss_fn=squares, mask=["params", "head"])
    assert both.llc == pytest.approx(1.016, rel=0.03) and both.moved == ("head/w", "params/w")
    assert list(select_weights("params", params)) == ["params/w"]
    assert len(select_weights({"params": True, "head": True}, params)) == 2


def test_batch_statistics_stay_fixed_at_any_depth():
    variables = {"params": {"w": jnp.zeros(1)}, "batch_stats": {"mean": jnp.zeros(1)}}
    assert list(select_weights(None, {"encoder": variables})) == ["encoder/params/w"]


class Wrapped(nnx.Module):
    def __init__(self, transform):
        rngs, self.transform = nnx.Rngs(0), transform
        self.inner = nnx.Sequential(
            nnx.Linear(3, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        )

    def __call__(self, x):
        return self.transform(lambda inner, x: inner(x))(self.inner, x)


class LinenDropout(nn.Module):
    train: bool = False

    @nn.compact
    def __call__(self, x):
        return nn.Dropout(0.5, deterministic=not self.train)(nn.Dense(2)(x))


def bridged(train):
    rngs = nnx.Rngs(params=0, dropout=1)
    return nnx.bridge.ToNNX(LinenDropout(train), rngs=rngs).lazy_init(X)


def output_loss(model, x):
    return model(x) ** 2


@pytest.mark.parametrize(
    "build",
    [
        lambda: nnx.RNN(nnx.SimpleCell(3, 2, rngs=nnx.Rngs(0))),
        lambda: Wrapped(nnx.remat),
        lambda: Wrapped(nnx.jit),
        lambda: bridged(train=False),
    ],
    ids=["RNN", "remat", "jit", "ToNNX"],
)
def test_models_that_only_touch_their_state_run(build):
    model = build()
    options = {"num_steps": 5, "num_chains": 1, "baseline": "start"}
    result = run_regression(model, X, output_loss, **options)
    model.eval()
    assert result.loss == pytest.approx(float(output_loss(model, X).mean()), rel=1e-3)
    assert np.isfinite(result.llc)


@pytest.mark.parametrize("layer", [1, 2, None], ids=["BatchNorm", "Dropout", "ToNNX"])
def test_real_training_mode_is_refused_under_a_transform(layer):
    def loss_fn(model, x):
        if layer:
            model.inner.layers[layer].train()
        return output_loss(model, x)

    with pytest.raises(ValueError, match="training mode"):
        run_regression(Wrapped(nnx.remat) if layer else bridged(train=True), X, loss_fn)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return nn.MultiHeadDotProductAttention(2, qkv_features=4, name="attend")(x), None


def test_heads_and_layers_of_a_stack():
    scanned = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
    linen = jax.jit(scanned().init)(KEY, X, None)
    make = lambda key: nnx.MultiHeadAttention(2, 3, 4, decode=False, rngs=nnx.Rngs(key))  # noqa: E731
    stack = {"attend": nnx.vmap(make)(jax.random.split(KEY, 3))}
    for params, root in ((linen, "params/attend"), (stack, "attend")):
        moving = select_weights(sj.attention_head(params, "attend[2]", 1), params)
        assert sum(on.sum() for on in moving.values()) == 3 * (3 * 2 + 2) + 2 * 3
        assert (
            moving[f"{root}/key/kernel"][2, :, 1].all() and moving[f"{root}/out/kernel"][2, 1].all()
        )
        layer = select_weights("attend[1]", params)
        assert len(layer) == 8 and all(on[1].all() and not on[::2].any() for on in layer.values())
    with pytest.raises(ValueError, match="past the end"):
        select_weights("attend[3]", linen)

    problem = (KEY, squares, jax.tree.map(jnp.zeros_like, linen), np.zeros(4))
    options = {"nbeta": 100, "num_steps": 3000, "sampler": sj.samplers.underdamped(2e-3)}
    options["localization"] = 1.0
    heads = sj.llc_by_head(*problem, **options)
    assert list(heads) == [f"attend[{i}]/head_{j}" for i in range(3) for j in range(2)]
    np.testing.assert_allclose([r.llc for r in heads.values()], 15, rtol=0.1)
    layers = sj.llc_by_layer(*problem, depth=1, stacked="attend", **options)
    expected = {f"attend[{i}]": 63 / 2 for i in range(3)}
    assert {k: float(r.llc) for k, r in layers.items()} == pytest.approx(expected, rel=0.08)
