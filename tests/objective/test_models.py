import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from problems import KEY, assert_same_chains, compilations, run_regression, unchecked

import simplicity_jax as sj
from simplicity_jax._src.objective.masks import select_weights

pytestmark = unchecked
X = np.random.default_rng(0).standard_normal((32, 3), np.float32)


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        x = nn.BatchNorm(use_running_average=not train)(nn.Dense(4)(x))
        return nn.Dense(1)(nn.Dropout(0.5, deterministic=not train)(x))


class Network(nnx.Module):
    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.layers = nnx.List([nnx.Linear(3, 4, rngs=rngs), nnx.Linear(4, 1, rngs=rngs)])
        self.norm, self.dropout = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.layers[1](self.dropout(self.norm(self.layers[0](x))))


def run(*problem, **options):
    """These models are at no minimum, and to look for their mode would only cost time."""
    return run_regression(*problem, baseline="start", **options)


def linen_loss(variables, x):
    return Linen().apply(variables, x)[:, 0] ** 2


def nnx_loss(model, x):
    return model(x)[:, 0] ** 2


def test_linen_variables_move_only_their_params():
    variables = Linen().init(KEY, X) | {"counters": {"step": jnp.array(3)}}
    result = run(variables, X, linen_loss, observables={"all": lambda v: v})
    draws = result.observables["all"]
    assert (draws["batch_stats"]["BatchNorm_0"]["var"] == 1).all()
    assert (draws["counters"]["step"] == 3).all()
    assert all(np.std(w, axis=1).min() > 0 for w in jax.tree.leaves(draws["params"]))


@pytest.mark.parametrize("mutable", [False, ["batch_stats"]])
def test_linen_in_training_mode_says_what_to_do(mutable):
    def loss_fn(variables, x):
        return Linen().apply(variables, x, train=True, mutable=mutable)

    with pytest.raises(ValueError, match="train=False"):
        run(Linen().init(KEY, X), X, loss_fn)


def test_nnx_in_training_mode_is_measured_in_evaluation_mode_and_left_alone():
    training, evaluating = Network(), Network()
    evaluating.eval()
    before = jax.tree.map(jnp.copy, nnx.to_pure_dict(nnx.state(training)))
    result = run(training, X, nnx_loss)
    assert_same_chains(result, run(evaluating, X, nnx_loss), 1e-6)
    chex.assert_trees_all_equal(
        nnx.to_pure_dict(nnx.state(training, nnx.Not(nnx.RngKey))).get("norm"), before["norm"]
    )
    assert training.dropout.rngs.count[...] == 0 and not training.dropout.deterministic
    with compilations() as compiled:
        run(Network(seed=1), X, nnx_loss)
    assert not compiled
    assert_same_chains(nnx.jit(lambda model: run(model, X, nnx_loss))(training), result)


def test_nnx_forced_into_training_mode_says_what_to_do():
    def loss_fn(model, x):
        model.train()
        return nnx_loss(model, x)

    with pytest.raises(ValueError, match="evaluation mode"):
        run(Network(), X, loss_fn)


def test_masks_by_path_filter_and_tree():
    variables, model = Linen().init(KEY, X), Network()
    first = {"params/Dense_0/kernel", "params/Dense_0/bias"}
    inner = {"Dense_0": True, "Dense_1": False, "BatchNorm_0": False}
    for mask in (
        "Dense_0",
        ["Dense_0/k*", "Dense_0/bias"],
        inner,
        {"params": inner, "batch_stats": True},
    ):
        assert set(select_weights(mask, variables)) == first
    norm = {"norm/scale", "norm/bias"}
    as_state = nnx.map_state(lambda path, _: path[0] == "norm", nnx.state(model, nnx.Param))
    for mask in (
        "norm",
        nnx.PathContains("norm"),
        nnx.All(nnx.Param, nnx.PathContains("norm")),
        as_state,
    ):
        assert set(select_weights(mask, model)) == norm
    assert len(select_weights(nnx.Param, model)) == 6


def test_a_convolution_gives_the_same_chains_in_a_loop_and_from_the_host():
    conv, images = nn.Conv(2, (2, 2)), np.random.default_rng(0).random((32, 4, 4, 1))

    def loss_fn(variables, x):
        return conv.apply(variables, x) ** 2

    variables = conv.init(KEY, images)
    scanned = run(variables, images, loss_fn, chains_at_once=4)
    assert_same_chains(run(variables, images, loss_fn), scanned)


def squares(params, constants):
    return sum(jnp.sum(w**2) for w in jax.tree.leaves(params)) / 2 + constants


REFINED = {"nbeta": 100, "num_steps": 6000, "sampler": sj.samplers.underdamped(2e-3)}
REFINED["localization"] = 1.0


def test_every_layer_has_half_its_weights():
    zeros = jax.tree.map(jnp.zeros_like, Linen().init(KEY, X))
    results = sj.llc_by_layer(KEY, squares, zeros, np.zeros(4), **REFINED)
    expected = {"BatchNorm_0": 4, "Dense_0": 8, "Dense_1": 2.5}
    assert {k: float(r.llc) for k, r in results.items()} == pytest.approx(expected, rel=0.08)
    ax = sj.plot.by_layer({r"$\broken{$": results["Dense_0"], **results})
    ax.figure.canvas.draw()
    assert [bar.get_width() for bar in ax.patches][1:] == [r.llc for r in results.values()]


def test_every_head_has_half_its_weights():
    layer = nn.MultiHeadDotProductAttention(num_heads=2, qkv_features=4)
    zeros = {"params": {"attend": jax.tree.map(jnp.zeros_like, layer.init(KEY, X[None])["params"])}}
    results = sj.llc_by_head(KEY, squares, zeros, np.zeros(4), **REFINED)
    per_head = 3 * (3 * 2 + 2) + 2 * 3
    expected = dict.fromkeys(["attend/head_0", "attend/head_1"], per_head / 2)
    assert {k: float(r.llc) for k, r in results.items()} == pytest.approx(expected, rel=0.05)


def test_an_nnx_heads_mask_is_exactly_that_head():
    layer = nnx.MultiHeadAttention(2, 3, 4, decode=False, rngs=nnx.Rngs(0))
    moving = select_weights(sj.attention_head(layer, "", 1), layer)
    assert "out/bias" not in moving and len(moving) == 7
    assert moving["key/kernel"][:, 1].all() and not moving["key/kernel"][:, 0].any()
    assert moving["out/kernel"][1].all() and not moving["out/kernel"][0].any()
    with pytest.raises(ValueError, match="head must be below 2"):
        sj.attention_head(layer, "", 2)
    with pytest.raises(ValueError, match="no attention layer"):
        sj.attention_head(Network(), "", 0)


def test_equinox_state_is_no_weight_wherever_it_lies():
    def make():
        norm = eqx.nn.BatchNorm(3, "batch", mode="batch")
        return eqx.nn.inference_mode(eqx.nn.Sequential([eqx.nn.Linear(3, 3, key=KEY), norm]))

    model, state = eqx.nn.make_with_state(make)()
    for params in (eqx.Partial(model, state=state), (model, state), {"a": [state, model]}, make()):
        moving = [name.partition("layers/")[2] for name in select_weights(None, params)]
        assert moving == ["0/weight", "0/bias", "1/weight", "1/bias"]
