"""The same numbers as JAX's own convolutions, from programs that XLA's CPU kernels can take."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import simplicity_jax as sj
from simplicity_jax._src.core.convolutions import with_plain_convolutions

NHWC = "NHWC", "HWIO", "NHWC"


def convolution(layout=NHWC, strides=(1, 1), padding="SAME", **options):
    given = {"window_strides": strides, "padding": padding, "dimension_numbers": layout}
    return functools.partial(lax.conv_general_dilated, **given, **options)


KINDS = {  # the function, the images' shape and the kernel's
    "strided": (convolution(strides=(2, 3)), (2, 7, 8, 3), (3, 2, 3, 4)),
    "dilated": (convolution(rhs_dilation=(2, 1)), (2, 7, 5, 3), (3, 2, 3, 4)),
    "cropped": (convolution(padding=((-1, 2), (0, -1))), (2, 7, 5, 3), (3, 2, 3, 4)),
    "grouped": (convolution(feature_group_count=2), (3, 5, 4, 4), (3, 2, 2, 6)),
    "depthwise": (convolution(feature_group_count=4), (3, 5, 4, 4), (3, 3, 1, 4)),
    "batch groups": (convolution(batch_group_count=2), (6, 5, 4, 3), (3, 2, 3, 4)),
    "NCHW": (convolution(("NCHW", "OIHW", "NCHW"), (2, 1)), (2, 3, 7, 5), (4, 3, 3, 2)),
    "mixed": (convolution(("WCNH", "IWOH", "CHNW"), (2, 1)), (5, 3, 2, 7), (3, 2, 4, 3)),
    "transposed": (
        functools.partial(lax.conv_transpose, strides=(2, 2), padding="SAME"),
        (2, 4, 3, 3),
        (3, 3, 3, 4),
    ),
    "1D": (convolution(None, (2,)), (2, 3, 9), (4, 3, 3)),
    "3D": (convolution(None, (1, 2, 1)), (2, 3, 4, 5, 3), (2, 3, 2, 3, 2)),
}


def example(kind):
    fn, *shapes = KINDS[kind]
    rng = np.random.default_rng(0)
    return fn, *(0.3 * rng.standard_normal(shape, np.float32) for shape in shapes)


def score(fn):
    return lambda x, w: jnp.sin(fn(x, w)).sum()


def in_loop(fn):
    return lambda *args: lax.map(lambda c: fn(*(c * x for x in args)), jnp.array([1.0, 0.5]))


def lowered(fn, *args, platform="cpu"):
    return jax.jit(fn).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def slow_convolutions(text):
    found = re.findall(r"stablehlo.convolution.*", text)
    assert found
    plain = r"= \[b, (0(?:, 1)?(?:, 2)?), f\]x\[\1, i, o\]->\[b, \1, f\].*batch_group_count = 1 "
    return [line for line in found if not re.search(plain, line)]


def assert_plain_and_equal(plain, original, *args):
    assert not slow_convolutions(lowered(plain, *args))
    with jax.default_matmul_precision("highest"):
        found, expected = jax.jit(lambda *x: (plain(*x), original(*x)))(*args)
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4), found, expected
    )


@pytest.mark.parametrize("kind", KINDS)
def test_values_and_gradients_in_a_loop(kind):
    fn, x, w = example(kind)

    def both(x, w):
        return fn(x, w), jax.grad(score(fn), (0, 1))(x, w)

    assert slow_convolutions(lowered(in_loop(both), x, w))
    assert_plain_and_equal(in_loop(with_plain_convolutions(both)), both_scaled(both), x, w)


def both_scaled(fn):
    """What `in_loop` gives, without a loop."""
    return lambda x, w: jax.tree.map(lambda *y: jnp.stack(y), fn(x, w), fn(x / 2, w / 2))


def with_own_jvp(fn):
    own = jax.custom_jvp(lambda x, w: fn(x, w))
    own.defjvp(lambda at, along: (fn(*at), 2 * fn(along[0], at[1]) + 3 * fn(at[0], along[1])))
    return own


def with_own_vjp(fn):
    own = jax.custom_vjp(lambda x, w: fn(x, w))
    own.defvjp(lambda *at: (fn(*at), at), lambda at, seed: jax.vjp(fn, *at)[1](2 * seed))
    return own


NESTS = {
    "jit": jax.jit,
    "remat": lambda fn: jax.checkpoint(lambda x, w: fn(x, w)),
    "scan": in_loop,
    "cond": lambda fn: lambda x, w: lax.cond(x.sum() > 0, fn, lambda x, w: -fn(x, w), x, w),
    "custom_jvp": with_own_jvp,
    "custom_vjp": with_own_vjp,
}


@pytest.mark.parametrize("nest", NESTS)
def test_inner_programs(nest):
    fn, x, w = example("NCHW")
    fn = NESTS[nest](fn)

    def both(x, w):
        return fn(x, w), jax.grad(score(fn), (0, 1))(x, w)

    assert_plain_and_equal(with_plain_convolutions(both), both, x, w)


def mapped(*axes):
    def transform(fn):
        def call(*args):
            pairs = zip(args, axes, strict=True)
            args = [x if axis is None else jnp.stack([x, x**2], axis) for x, axis in pairs]
            return jax.vmap(jax.grad(fn, (0, 1)), axes)(*args)

        return call

    return transform


def sharded(fn):
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ("rows",))
    rows, whole = jax.P("rows"), jax.P()
    gradient = jax.grad(fn, (0, 1))
    return jax.shard_map(gradient, mesh=mesh, in_specs=(rows, whole), out_specs=(rows, whole))


TRANSFORMS = {
    "grad": lambda fn: jax.grad(fn, (0, 1)),
    "Hessian": lambda fn: lambda *at: jax.jvp(jax.grad(fn, (0, 1)), at, at),
    "vmap of images": mapped(1, None),
    "vmap of kernels": mapped(None, 0),
    "vmap of both": mapped(0, 2),
    "shard_map": sharded,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_callers_transformations(name):
    fn, x, w = example("NCHW")
    plain, original = map(TRANSFORMS[name], (with_plain_convolutions(score(fn)), score(fn)))
    assert_plain_and_equal(plain, original, x, w)


def test_explicit_sharding_follows_its_axis():
    fn, x, w = example("mixed")
    mesh = jax.make_mesh(
        (2,), ("rows",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")
    )
    expected, spec = fn(x, w), jax.P(None, None, "rows", None)
    with jax.set_mesh(mesh):
        plain = with_plain_convolutions(functools.partial(fn, out_sharding=spec))
        found = jax.jit(plain)(jax.device_put(x, spec), w)
    assert found.sharding.spec == spec
    np.testing.assert_allclose(found, expected, atol=1e-2)


def test_outside_jit_with_other_things_than_arrays():
    fn, x, w = example("NCHW")
    found = with_plain_convolutions(lambda name, w: {name: fn(x, w), "count": 3})("y", w=w)
    assert found["count"] == 3 and type(found["count"]) is int
    np.testing.assert_array_equal(found["y"], fn(x, w))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerators_get_the_original_convolutions(platform):
    fn, x, w = example("NCHW")

    def operations(fn):
        text = lowered(jax.grad(score(fn), (0, 1)), x, w, platform=platform)
        return sorted(re.findall(r"stablehlo\..*", re.sub(r"%\w+", "%", text)))

    assert operations(with_plain_convolutions(fn)) == operations(fn)


def test_a_program_without_convolutions_is_unchanged_and_traced_once():
    calls, x = [], np.ones((3, 3), np.float32)

    def fn(x, w):
        calls.append(1)
        return jax.grad(lambda w: in_loop(jax.nn.relu)(x @ w).sum())(w)

    found = lowered(lambda *args: with_plain_convolutions(fn)(*args), x, x)
    assert len(calls) == 1 and found == lowered(lambda *args: fn(*args), x, x)


def test_a_shared_inner_function_stays_shared():
    fn, x, w = example("NCHW")
    plain = with_plain_convolutions(jax.jit(fn))
    assert lowered(lambda x, w: plain(x, w) + plain(-x, w), x, w).count(".convolution") == 1


def test_an_estimate_inside_jit_has_no_slow_convolution():
    fn, x, w = example("NCHW")

    def estimate(w):
        options = {"localization": 1.0, "baseline": "start", "num_steps": 10, "num_chains": 1}
        options |= {"sampler": sj.samplers.sgld(1e-3), "observables": {"y": lambda w: fn(x, w)}}
        result = sj.estimate_llc(jax.random.key(0), lambda w, x: score(fn)(x, w), w, x, **options)
        return result.llc, result.observables

    assert not slow_convolutions(lowered(estimate, w))
