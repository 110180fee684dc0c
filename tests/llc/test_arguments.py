import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import (
    KEY,
    ZEROS,
    assert_same_chains,
    quadratic,
    regression,
    run_q,
    run_regression,
    squared_error,
    unchecked,
)

import simplicity_jax as sj
from simplicity_jax._src.objective.data import draw_indices

pytestmark = unchecked
TREE = {"a": jnp.zeros(2), "b": jnp.zeros(3)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": ZEROS[:0]}, "data is empty"),
        ({"data": {}}, "data is empty"),
        ({"data": (ZEROS, ZEROS[:9])}, r"leading axes of data differ.*64.*9"),
        ({"data": [1.0, 2.0]}, "numpy.asarray"),
        ({"batch_size": 65}, r"batch_size \(65\) is larger.*batch_size=64"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"num_steps": 100, "burn_in": 100}, "Lower burn_in or raise num_steps"),
        ({"burn_in": 0.5}, "burn_in must be a Python integer"),
        ({"num_chains": 0}, "num_chains"),
        ({"data": np.where(np.arange(64) == 63, np.inf, 0)}, "loss_fn is not finite at params"),
        ({"params": TREE, "mask": {"a": False, "b": False}}, "mask matches no"),
        ({"params": TREE, "mask": "c"}, "mask 'c' matches no.*a, b"),
        ({"params": TREE, "mask": {"a": True}}, "mask does not match.*'b'"),
        ({"params": TREE, "mask": {"a": True, "b": True, "c": True}}, "mask does not match.*'c'"),
        ({"mask": np.ones(3, bool)}, "mask.*must broadcast"),
        ({"mask": np.ones(10)}, "mask.*boolean"),
        ({"params": jnp.arange(3)}, "params has no trainable"),
        ({"loss_fn": lambda w, c: w}, r"loss_fn must return.*\(8,\)"),
        ({"loss_fn": lambda w, c: (c, c)}, "loss_fn must return"),
        ({"loss_fn": 3}, "loss_fn must be a function"),
        ({"key": 0}, "key must be"),
        ({"localization": -1}, "localization must be zero or positive"),
        ({"nbeta": float("nan")}, "nbeta must be positive"),
        ({"nbeta": None, "data": ZEROS[:1], "batch_size": 1}, "Pass nbeta"),
        ({"sampler": "sgld"}, "sampler must be a Sampler"),
        ({"sampler": sj.samplers.nuts()}, "Leave batch_size out"),
        ({"observables": [len]}, "observables must map"),
        ({"microbatches": 3}, "must divide batch_size"),
        ({"compute_dtype": jnp.int8}, "compute_dtype"),
        ({"baseline": "end"}, "baseline must be one of"),
        ({"devices": []}, "devices must name"),
        ({"n": 100}, "Leave n out"),
        ({"data": [np.zeros((64, 2)), np.zeros(64)], "n": 100}, "Leave n out"),
        ({"data": lambda key: ZEROS}, "Pass n"),
        ({"data": iter([ZEROS] * 3), "n": 193}, "n is 193, .* after 192 examples"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run_q(**options)


def half_stopped(params, constants):
    return quadratic(params["a"] + jax.lax.stop_gradient(params["b"][:2]), constants)


def test_an_array_behind_stop_gradient_is_refused_by_name_and_right_when_masked():
    with pytest.raises(ValueError, match=r"stop_gradient.*mask.*\['b'\]"):
        run_q(TREE, loss_fn=half_stopped)
    short = {"loss_fn": half_stopped, "baseline": "start", "num_steps": 1100}
    traced = jax.jit(lambda params: run_q(params, **short))(TREE)
    assert (traced.status == sj.Status.NO_GRADIENT).all() and "'b'" in traced.message
    masked = run_q(TREE, loss_fn=half_stopped, mask="a")
    assert masked.llc == pytest.approx(1.016, rel=0.03) and masked.moved == ("a",)


def test_an_array_that_the_loss_ignores_is_not_refused():
    result = run_q(TREE, loss_fn=lambda params, c: quadratic(params["a"], c))
    assert result.llc == pytest.approx(1.016, rel=0.03) and result.moved == ("a", "b")


def test_samplers_check_their_arguments():
    with pytest.raises(ValueError, match="step_size must be positive"):
        sj.samplers.sgld(0)
    with pytest.raises(ValueError, match=r"momentum must be .* below 1"):
        sj.samplers.underdamped(1e-3, momentum=1)
    with pytest.raises(ValueError, match="step_size needs a sampler"):
        sj.llc_sensitivity(KEY, quadratic, jnp.zeros(2), ZEROS, step_size=[1e-3])


def test_data_as_users_hold_it_gives_the_same_chains():
    optimum, data = regression()
    data = jax.tree.map(lambda x: x.astype(np.float16), data)
    clean = run_regression(optimum, jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), data))
    doubles = jax.tree.map(np.float64, (optimum, data))
    assert_same_chains(clean, run_regression(*doubles, key=jax.random.PRNGKey(0)), 1e-6)
    as_dict = dict(zip("xy", data, strict=True))
    halves = run_regression(optimum, as_dict, lambda w, b: squared_error(w, (b["x"], b["y"])))
    assert_same_chains(clean, halves, 1e-4)


@pytest.mark.parametrize(("n", "size"), [(7, 3), (10, 9), (64, 8), (2**21 + 1, 2)])
def test_batches_weigh_every_example_equally(n, size):
    indices = np.asarray(
        jax.vmap(lambda k: draw_indices(k, n, size))(jax.random.split(KEY, 20_000))
    )
    assert indices.min() >= 0 and indices.max() < n
    counts, _ = np.histogram(indices, min(n, 64), (0, n))
    np.testing.assert_allclose(counts, counts.mean(), rtol=0.15 if n > 10 else 0.04)


@pytest.mark.parametrize("sampler", [sj.samplers.sgld(1e-3), None])
def test_memory_mapped_data_gives_the_same_chains(tmp_path, sampler):
    for name, array in zip("xy", regression()[1], strict=True):
        np.save(tmp_path / name, array)
    mapped = tuple(np.load(tmp_path / f"{name}.npy", mmap_mode="r") for name in "xy")
    assert_same_chains(
        run_regression(data=mapped, sampler=sampler), run_regression(sampler=sampler)
    )
    with pytest.raises(ValueError, match="need a direct call"):
        jax.jit(lambda key: run_regression(data=mapped, key=key))(KEY)


def test_a_function_of_a_key_is_a_source():
    def make_batch(key):
        return jax.random.normal(key, (64, 4)), jnp.zeros(64)

    options = {"n": 1000, "batch_size": None, "sampler": None, "num_steps": 6000}
    result = run_regression(jnp.zeros(4), make_batch, **options).check()
    assert result.nbeta == pytest.approx(1000 / np.log(1000))
    assert result.llc == pytest.approx(2, rel=0.08)


def test_iterables_and_grain_loaders_are_recut_and_restarted():
    grain = pytest.importorskip("grain")
    x, y = regression()[1]
    ragged = [(x[i : i + 100], y[i : i + 100]) for i in range(0, 256, 100)]
    loader = grain.MapDataset.source(list(zip(x, y, strict=True))).batch(24)
    options = {"n": 256, "batch_size": 256, "num_chains": 2, "num_steps": 30}
    whole = run_regression(**options)
    for source in (ragged, loader.to_iter_dataset(grain.ReadOptions(0, 0))):
        assert_same_chains(run_regression(data=source, **options), whole)


def test_gradient_accumulation_changes_nothing():
    assert_same_chains(run_regression(microbatches=4), run_regression())


def test_bfloat16_compute_keeps_the_chain_in_float32():
    def loss_fn(w, c):
        assert w.dtype == c.dtype == jnp.bfloat16
        return quadratic(w, c)

    result = run_q(loss_fn=loss_fn, compute_dtype=jnp.bfloat16, observables={"w": lambda w: w})
    assert result.observables["w"].dtype == jnp.float32
    assert result.llc == pytest.approx(5.079, rel=0.03)


def test_losses_that_depend_on_their_batch_get_no_looked_up_baseline():
    constants = 10 * np.arange(64, dtype=np.float32)
    result = run_q(data=constants, loss_fn=lambda w, c: quadratic(w, c - c.max()))
    np.testing.assert_allclose(result.trace, run_q().trace, atol=0.02)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_with_64_bit_types_enabled(dtype):
    optimum, data = regression()
    with jax.enable_x64():
        data = jax.tree.map(np.float64, data)
        result = run_regression(optimum.astype(dtype), data, sampler=None, num_steps=4000)
        assert result.trace.dtype == dtype
        assert result.llc == pytest.approx(1.92, rel=0.1)
