"""What is compiled, and what samplers may do inside a step."""

import functools
import gc
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from problems import (
    KEY,
    assert_same_chains,
    compilations,
    regression,
    run_regression,
    squared_error,
    unchecked,
)

import simplicity_jax as sj
from simplicity_jax._src.core import programs

pytestmark = unchecked


def test_a_small_models_loop_serves_other_settings():
    run_regression(sampler=None)
    with compilations() as compiled:
        run_regression(sampler=None, num_steps=777, burn_in=5, localization=3, nbeta=50)
    assert not compiled


def counted_loss(gradients):
    """Its backward pass takes one sinh, and tells the host, once for each chain that it serves."""

    @jax.custom_vjp
    def cosh(z):
        return jnp.cosh(z)

    def backward(z, seed):
        jax.debug.callback(lambda _: gradients.append(1), z[0])
        return (seed * jnp.sinh(z),)

    cosh.defvjp(lambda z: (jnp.cosh(z), z), backward)

    def loss_fn(w, batch):
        return cosh(batch[0] @ w - batch[1])

    return loss_fn


def first_weight(w):
    return w[0]


@pytest.mark.parametrize(
    "measure",
    [
        lambda: run_regression(loss_fn=lambda w, batch: squared_error(w, batch), num_steps=30),
        lambda: sj.effective_degree(KEY, lambda w, x: (x @ w) ** 2, jnp.ones(3), np.eye(3)),
    ],
)
def test_new_functions_do_not_pile_up_programs(monkeypatch, measure):
    monkeypatch.setattr(programs, "_programs", functools.lru_cache(2)(lambda functions: {}))
    live = []
    for _ in range(4):
        measure()
        gc.collect()
        live.append(len(jax.devices()[0].client.live_executables()))
    assert live[3] <= live[2]


def test_matmul_precision_reaches_every_product():
    """NUTS has products of its own, and a custom derivative is traced after the loss."""

    @jax.custom_vjp
    def product(x, w):
        return x @ w

    product.defvjp(lambda x, w: (x @ w, x), lambda x, seed: (None, seed @ x))

    def run(w):
        options = {"sampler": sj.samplers.nuts(), "batch_size": None, "baseline": "start"}
        options |= {"observables": {"square": lambda w: w @ w}, "matmul_precision": "high"}
        return run_regression(w, loss_fn=lambda w, b: (product(b[0], w) - b[1]) ** 2, **options)

    products = re.findall(r"stablehlo.dot_general.*", jax.jit(run).lower(regression()[0]).as_text())
    assert len(products) > 5 and [x for x in products if "[HIGH, HIGH]" not in x] == []


def test_a_run_advances_in_any_pieces():
    cut = run_regression(observables={"w": first_weight}, thin=7)
    np.testing.assert_array_equal(cut.trace, run_regression().trace)


class Leapfrog(sj.samplers.Sampler):
    """Takes gradients inside its own loop."""

    def step(self, key, position, state, local):
        def descend(_, w):
            return jax.tree.map(lambda w, g: w - 1e-3 * g + 0.01, w, local.gradient_at(w))

        return jax.lax.fori_loop(0, 3, descend, position), state


class Branching(sj.samplers.Sampler):
    """Descends at every other step, and reads the gradient only inside the branch."""

    def step(self, key, position, state, local):
        def descend():
            return jax.tree.map(lambda w, g: w - 0.01 * g, position, local.gradient)

        return jax.lax.cond(local.step % 2 == 0, descend, lambda: position), state


def test_a_sampler_may_read_the_gradient_inside_a_branch():
    (optimum, (x, y)), expected = regression(), []
    w = start = optimum + 0.5
    for step in range(10):
        expected.append(20 * (squared_error(w, (x, y)) - squared_error(start, (x, y))).mean())
        w = w - 0.01 * (step % 2 == 0) * (20 * x.T @ (x @ w - y) / len(x) + w - start)
    options = {"nbeta": 20.0, "batch_size": None, "baseline": "start", "num_steps": 10}
    found = run_regression(start, sampler=Branching(), **options)
    np.testing.assert_allclose(found.trace[0], expected, atol=1e-4)


def test_classes_of_one_shape_never_share_a_program():
    class Once(struct.PyTreeNode):
        w: jax.Array
        factor = 1

    class Twice(struct.PyTreeNode):
        w: jax.Array
        factor = 2

    def loss_fn(params, constants):
        return params.factor * jnp.sum(params.w**2) / 2 + constants

    problem = jnp.zeros(1), np.zeros(1)
    traces = [
        sj.baselines.hessian_trace(KEY, loss_fn, k(problem[0]), problem[1]) for k in (Once, Twice)
    ]
    assert traces == [1, 2]

    first, second = (
        run_regression(sampler=x(1e-3)) for x in (sj.samplers.underdamped, sj.samplers.sgnht)
    )
    assert not first.tuned and "friction" in second.tuned


def test_a_sampler_may_take_gradients_in_its_own_loop():
    (w, (x, y)), expected = regression(), []
    start = w
    for _ in range(10):
        expected.append(20 * (squared_error(w, (x, y)) - squared_error(start, (x, y))).mean())
        for _ in range(3):
            w = w - 1e-3 * (20 * x.T @ (x @ w - y) / len(x) + w - start) + 0.01
    options = {"nbeta": 20.0, "batch_size": None, "baseline": "start", "num_steps": 10}
    found = run_regression(sampler=Leapfrog(), **options)
    np.testing.assert_allclose(found.trace[0], expected, atol=1e-4)


@pytest.mark.parametrize("options", [{"sampler": None, "localization": None}, {"baseline": "mode"}])
def test_every_gradient_is_counted(options):
    loss_fn = counted_loss(gradients := [])
    result = jax.block_until_ready(
        run_regression(regression()[0] + 0.1, loss_fn=loss_fn, **options)
    )
    jax.effects_barrier()
    assert result.gradient_evaluations.sum() == pytest.approx(len(gradients), rel=0.03)


def test_observables_under_jit_are_those_of_a_direct_call():
    def run(params):
        return run_regression(params, sampler=None, num_steps=60, observables={"w": first_weight})

    direct, traced = (fn(regression()[0] + 0.1) for fn in (run, jax.jit(run)))
    assert_same_chains(traced, direct)
    np.testing.assert_allclose(traced.observables["w"], direct.observables["w"], atol=1e-3)
    assert traced.raw_llc == pytest.approx(float(direct.raw_llc), abs=0.01)
