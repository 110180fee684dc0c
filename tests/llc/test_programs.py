"""What the compiled programs hold, which decides their speed on any backend."""

import functools
import gc
import re
from types import SimpleNamespace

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
from benchmarks.speed import counts
from benchmarks.speed.models import Case
from simplicity_jax._src.core import devices, programs
from simplicity_jax._src.core.backend import habits
from simplicity_jax._src.core.control import is_traced
from simplicity_jax._src.llc import layout, rounds
from simplicity_jax._src.llc.estimate import with_defaults
from simplicity_jax._src.llc.plan import make_plan
from simplicity_jax._src.objective import packing
from simplicity_jax._src.samplers import preconditioner

pytestmark = unchecked
X = np.random.default_rng(0).standard_normal((64, 6), np.float32)
PARAMS = {"a": jnp.eye(6, 5), "b": jnp.ones(5)}
ACCELERATOR = habits(SimpleNamespace(platform="gpu", memory_stats=dict), False, 0)


def plan_of(**options):
    return make_plan(KEY, squared_error, *regression(), with_defaults(options))


def marked_loss(calls):
    """Only its gradient takes a sinh, and only once."""

    def loss_fn(params, x):
        calls.append(x.shape)
        return jnp.cosh(x @ params["a"] @ params["b"] / 4 - x[:, 0])

    return loss_fn


@pytest.fixture
def lowered(tmp_path):
    """The text of each program that is compiled from here on."""
    jax.config.update("jax_dump_ir_to", str(tmp_path))
    yield lambda: [path.read_text() for path in sorted(tmp_path.glob("*compile.mlir"))]
    jax.config.update("jax_dump_ir_to", "")


def copies(text, operation="chlo.sinh"):
    """XLA inlines every call, so a function counts once for each place that calls it."""
    bodies = dict(re.findall(r"func\.func \w+ @([^(]+)\((.*?)(?=func\.func|\Z)", text, re.DOTALL))

    def count(name):
        called = re.findall(r"\bcall @([^(]+)\(", bodies[name])
        return bodies[name].count(f"= {operation} ") + sum(map(count, called))

    return count("main")


def test_a_large_program_is_traced_once_and_compiled_once(monkeypatch, lowered):
    monkeypatch.setattr(layout, "_LARGE_PROGRAM", 0)
    calls, mask = [], {"a": np.ones((6, 5), bool), "b": np.ones(5, bool)}
    options = {"loss_fn": marked_loss(calls), "sampler": None, "batch_size": 24, "mask": mask}
    result = run_regression(PARAMS, X, **options)
    assert (result.gradient_evaluations > 2 * 120).all()  # with control variates
    assert len(calls) == 1 and sum(map(copies, lowered())) == 1

    others = {"key": jax.random.key(1), "localization": 7, "nbeta": 9, "num_steps": 161}
    mask = {"a": np.zeros((6, 5), bool), "b": np.arange(5) > 1}
    assert run_regression(PARAMS, X, **options | others | {"mask": mask}).moved == ("b",)
    assert len(calls) == 1 and sum(map(copies, lowered())) == 1


def test_a_small_models_loop_serves_other_settings():
    run_regression(sampler=None)
    with compilations() as compiled:
        run_regression(sampler=None, num_steps=777, burn_in=5, localization=3, nbeta=50)
    assert not compiled


def test_another_loss_compiles_only_the_programs_that_call_it():
    run_regression()
    with compilations() as compiled:
        run_regression(loss_fn=lambda w, batch: 2 * squared_error(w, batch))
    assert 0 < len(compiled) <= 6


def counted_loss(gradients, calls):
    """Its backward pass takes one sinh, and tells the host, once for each chain that it serves."""

    @jax.custom_vjp
    def cosh(z):
        return jnp.cosh(z)

    def backward(z, seed):
        jax.debug.callback(lambda _: gradients.append(1), z[0])
        return (seed * jnp.sinh(z),)

    cosh.defvjp(lambda z: (jnp.cosh(z), z), backward)

    def loss_fn(w, batch):
        calls.append(1)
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


def test_the_gradient_stands_once_under_jit_and_every_use_of_it_is_counted():
    loss_fn = counted_loss(gradients := [], calls := [])

    def run(params):
        options = {"sampler": None, "num_steps": 60, "observables": {"w": first_weight}}
        return run_regression(params, loss_fn=loss_fn, **options)

    def counting(fn):
        gradients.clear()
        result = jax.block_until_ready(fn(regression()[0] + 0.1))
        jax.effects_barrier()
        assert 0 <= result.gradient_evaluations.sum() - len(gradients) < 3  # each is rounded up
        return result

    program = jax.jit(run).lower(regression()[0])
    assert len(calls) == 1 and copies(program.as_text()) == 1
    direct, traced = counting(run), counting(program.compile())
    assert traced.plan["control_variates"] and traced.llc > traced.raw_llc + 0.1
    assert_same_chains(traced, direct)
    np.testing.assert_allclose(traced.observables["w"], direct.observables["w"], atol=1e-3)


def test_the_count_of_copies_sees_a_samplers_own_gradients():
    class Twice(sj.samplers.Sampler):
        def step(self, key, position, state, local):
            return local.gradient_at(local.gradient_at(position)), state

    options = {"sampler": Twice(), "batch_size": None, "baseline": "start"}
    program = jax.jit(lambda p: run_regression(p, X, marked_loss([]), **options)).lower(PARAMS)
    assert copies(program.as_text()) >= 3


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


@pytest.mark.parametrize("driver", ["scan", "host"])
def test_the_host_seldom_waits_while_chains_advance(monkeypatch, driver):
    advance, read_logs, waits = rounds.Chains.advance, rounds.Chains._read_logs, []

    def watched(*args):
        with monkeypatch.context() as patch:
            patch.setattr(jax, "block_until_ready", pytest.fail)
            for name in ("__bool__", "__int__", "__float__", "__index__"):
                patch.setattr(type(jnp.zeros(())), name, pytest.fail)
            patch.setattr(rounds.Chains, "_read_logs", lambda x: waits.append(read_logs(x)))
            return advance(*args)

    monkeypatch.setattr(rounds.Chains, "advance", watched)
    run_regression(sampler=None, num_steps=1000, driver=driver)
    assert 0 < len(waits) <= {"scan": 1, "host": 16}[driver]


def test_an_accelerators_loops_have_fixed_counts_and_give_the_same_chains(monkeypatch):
    on_cpu, call, loops = run_regression(sampler=None), devices.Placement.call, []

    def watched(placement, program, *args, **options):
        if program.__name__ == "_row" and not is_traced(args):
            loops.append((program, jax.eval_shape(lambda *x: x, *args[1:]), args[0]))
        return call(placement, program, *args, **options)

    monkeypatch.setattr(layout, "habits", lambda *_: ACCELERATOR)
    monkeypatch.setattr(devices.Placement, "call", watched)
    assert_same_chains(found := run_regression(sampler=None, num_steps=120), on_cpu)
    np.testing.assert_array_equal(found.gradient_evaluations, on_cpu.gradient_evaluations)
    # The last block is short and goes step by step, after the adaptation that is the last loop.
    program, shapes, static = loops[-2]
    text = str(program.trace(static, *shapes).jaxpr)
    assert "length=25" in text and "while[" not in text and " cond[" not in text


def test_options_of_the_cpus_compiler_go_to_the_cpu_only(monkeypatch):
    monkeypatch.setattr(layout, "_LARGE_MODEL", 0)
    card = SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": 2**34})
    for device, expected in ((jax.devices("cpu")[0], True), (card, False)):
        with monkeypatch.context() as patch:
            patch.setattr(devices.Placement, "device", device)
            chosen = plan_of().layout
            patch.setattr(jax, "jit", lambda fn, **options: lambda *_: options)
            options = chosen.call(lambda layout: None)
        assert chosen.stepwise and ("compiler_options" in options) == expected


def test_a_run_advances_in_any_pieces():
    cut = run_regression(sampler=None, observables={"w": first_weight}, thin=7)
    np.testing.assert_array_equal(cut.trace, run_regression(sampler=None).trace)


def test_packing_changes_no_mass():
    rng = np.random.default_rng(0)
    gradient = {"a": rng.standard_normal((6, 5)) * 30, "b": rng.standard_normal(5)}
    joined = {packing.PACKED: np.concatenate([g.ravel() for g in gradient.values()])}

    @jax.jit
    def scales(gradient):
        moments = preconditioner.constant_factors(gradient, 50.0)
        moments = preconditioner.update_moments(moments, gradient, 1.0)
        factors = preconditioner.inverse_root_mass(moments, {packing.PACKED: (30, 5)})
        return jnp.concatenate([s.ravel() for s in preconditioner.expand(factors).values()])

    np.testing.assert_allclose(scales(joined), scales(gradient), rtol=1e-5)
    assert packing._LARGEST_PACKED <= preconditioner._MOST_UNFACTORED


class Leapfrog(sj.samplers.Sampler):
    """Takes gradients inside its own loop."""

    def step(self, key, position, state, local):
        def descend(_, w):
            return jax.tree.map(lambda w, g: w - 1e-3 * g + 0.01, w, local.gradient_at(w))

        return jax.lax.fori_loop(0, 3, descend, position), state


def test_a_samplers_own_loop_runs_under_either_driver():
    options = {"sampler": Leapfrog(), "num_steps": 10}
    assert_same_chains(found := run_regression(driver="host", **options), run_regression(**options))
    assert np.abs(found.trace[:, -1]).min() > 0.1


class Branching(sj.samplers.Sampler):
    """Descends at every other step, and reads the gradient only inside the branch."""

    def step(self, key, position, state, local):
        def descend():
            return jax.tree.map(lambda w, g: w - 0.01 * g, position, local.gradient)

        return jax.lax.cond(local.step % 2 == 0, descend, lambda: position), state


@pytest.mark.parametrize("driver", ["scan", "host"])
def test_a_sampler_may_read_the_gradient_inside_a_branch(driver):
    (optimum, (x, y)), expected = regression(), []
    w = start = optimum + 0.5
    for step in range(10):
        expected.append(20 * (squared_error(w, (x, y)) - squared_error(start, (x, y))).mean())
        w = w - 0.01 * (step % 2 == 0) * (20 * x.T @ (x @ w - y) / len(x) + w - start)
    options = {"nbeta": 20.0, "batch_size": None, "baseline": "start", "num_steps": 10}
    found = run_regression(start, sampler=Branching(), driver=driver, **options)
    np.testing.assert_allclose(found.trace[0], expected, atol=1e-4)


@pytest.mark.parametrize("driver", ["scan", "host"])
def test_only_programs_that_run_alone_exchange_data_between_devices(monkeypatch, driver):
    """Queued behind others, such a program can deadlock on CPU."""
    call, texts = devices.Placement.call, {}

    def watched(placement, program, *args, mixes_tasks=False):
        if hasattr(program, "lower") and not mixes_tasks and not is_traced(args):
            name = program, jax.tree.structure(args[1:])
            texts[name] = texts.get(name) or program.lower(*args).compile().as_text()
        return call(placement, program, *args, mixes_tasks=mixes_tasks)

    monkeypatch.setattr(devices.Placement, "call", watched)
    run_regression(sampler=None, devices=jax.devices()[:2], driver=driver)
    assert len(texts) > 2 and not re.search("all-gather|all-reduce", "".join(texts.values()))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the limits were measured on CPU")
def test_a_step_plans_little_more_than_a_bare_gradient_step():
    row = counts.measure(Case("linear", 160, 128, 0, depth=2, n=256))
    operations, passes, copies = counts.excess(row, "SGLD")
    assert operations < 1.15 and passes < 6 and copies < 10
    operations, passes, copies = counts.excess(row, "default")
    assert operations < 1.45 and passes < 22 and copies < 13


def test_a_large_models_frugal_programs_give_the_same_result(monkeypatch):
    whole = run_regression(sampler=None, driver="host")
    monkeypatch.setattr(layout, "_LARGE_MODEL", 0)
    parts = run_regression(sampler=None)
    assert parts.plan["stepwise"]
    for name, value in whole.diagnostics.by_name().items():
        np.testing.assert_allclose(getattr(parts.diagnostics, name), value, 1e-2, 1e-4)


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

    samplers = sj.samplers.underdamped(1e-3), sj.samplers.sgnht(1e-3)
    first, second = (jax.tree.structure(plan_of(sampler=x).team) for x in samplers)
    assert first != second
