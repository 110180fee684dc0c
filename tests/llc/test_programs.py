"""What the compiled programs hold, which decides their speed on any backend."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from problems import KEY, assert_same_chains, compilations, run_regression, unchecked

import simplicity_jax as sj
from benchmarks.speed import counts
from benchmarks.speed.models import Case
from simplicity_jax._src.core import devices
from simplicity_jax._src.core.backend import Habits
from simplicity_jax._src.core.control import is_traced
from simplicity_jax._src.llc import estimator
from simplicity_jax._src.llc.chains import layout, loop
from simplicity_jax._src.objective import packing
from simplicity_jax._src.samplers import preconditioner

pytestmark = unchecked
X = np.random.default_rng(0).standard_normal((64, 6), np.float32)
PARAMS = {"a": jnp.eye(6, 5), "b": jnp.ones(5)}
ACCELERATOR = Habits(vectorise=True, loops_are_slow=False, branches_are_slow=True, memory=2**34)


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
        called = re.findall(r"call @([^(]+)\(", bodies[name])
        return bodies[name].count(f"= {operation} ") + sum(map(count, called))

    return count("main")


def test_a_large_program_is_traced_once_and_compiled_once(monkeypatch, lowered):
    monkeypatch.setattr(layout, "_LARGE_PROGRAM", 0)
    calls, mask = [], {"a": np.ones((6, 5), bool), "b": np.ones(5, bool)}
    options = {"loss_fn": marked_loss(calls), "sampler": None, "batch_size": 24, "mask": mask}
    result = run_regression(PARAMS, X, **options)
    assert (result.gradient_evaluations > 2 * 120).all()  # with control variates
    assert len(calls) == 1 and sum(map(copies, lowered())) == 1

    others = {"key": jax.random.key(1), "localization": 7, "nbeta": 9, "num_steps": 61}
    mask = {"a": np.zeros((6, 5), bool), "b": np.arange(5) > 1}
    assert run_regression(PARAMS, X, **options | others | {"mask": mask}).moved == ("b",)
    assert len(calls) == 1 and sum(map(copies, lowered())) == 1


def test_a_small_models_loop_serves_other_settings():
    run_regression(sampler=None)
    with compilations() as compiled:
        run_regression(sampler=None, num_steps=777, burn_in=5, localization=3, nbeta=50)
    assert {c["fun_name"] for c in compiled} <= {"jit(_blank_record)", "jit(_note)", "jit(_finish)"}


def test_under_jit_moves_share_their_gradients(monkeypatch):
    monkeypatch.setattr(layout, "_LARGE_PROGRAM", 0)
    loss_fn = marked_loss(calls := [])
    options = {"sampler": None, "batch_size": 24}
    traced = jax.jit(lambda p: run_regression(p, X, loss_fn, **options)).trace(PARAMS)
    assert len(calls) == 1
    # Three look at w*; the others serve the steps, the sampler's probes and the inspections.
    assert copies(traced.lower().as_text()) == 6
    assert_same_chains(
        traced.lower().compile()(PARAMS), run_regression(PARAMS, X, loss_fn, **options)
    )


@pytest.mark.parametrize("driver", ["scan", "host"])
def test_the_host_reads_nothing_while_chains_advance(monkeypatch, driver):
    advance, reads, calls = loop.Run.advance, [], []
    kind = type(jnp.zeros(()))

    def watched(run, chains, steps):
        calls.append(steps)
        with monkeypatch.context() as patch:
            patch.setattr(jax, "block_until_ready", reads.append)
            for name in ("__array__", "__bool__", "__int__", "__float__", "__index__"):
                patch.setattr(kind, name, lambda *args, **_: reads.append(args))
            return advance(run, chains, steps)

    monkeypatch.setattr(loop.Run, "advance", watched)
    run_regression(sampler=None, num_steps=1000, driver=driver)
    assert not reads and len(calls) == {"scan": 3, "host": 40}[driver]


def test_an_accelerators_loops_have_fixed_counts_and_give_the_same_chains(monkeypatch):
    on_cpu = run_regression(sampler=None)
    monkeypatch.setattr(layout, "habits", lambda *_: ACCELERATOR)
    assert_same_chains(found := run_regression(sampler=None), on_cpu)
    np.testing.assert_array_equal(found.gradient_evaluations, on_cpu.gradient_evaluations)
    programs, run_page = [], loop._run_page
    monkeypatch.setattr(
        loop, "_run_page", lambda *x: programs.append(run_page.trace(*x)) or run_page(*x)
    )
    run_regression()
    # One branch skips an empty segment, one its inspection, and one picks its next gradient.
    assert "while[" not in (text := str(programs[0].jaxpr)) and text.count(" cond[") == 3


def test_a_run_advances_in_any_pieces(monkeypatch):
    whole, advance = run_regression(sampler=None), loop.Run.advance
    monkeypatch.setattr(loop.Run, "advance", lambda run, chains, _: advance(run, chains, 7))
    np.testing.assert_array_equal(run_regression(sampler=None).trace, whole.trace)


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


@pytest.mark.parametrize("driver", ["scan", "host"])
def test_only_programs_that_run_alone_exchange_data_between_devices(monkeypatch, driver):
    """Queued behind others, such a program can deadlock on CPU."""
    call, texts = devices.Placement.call, {}

    def watched(placement, program, *args, mixes_tasks=False):
        if hasattr(program, "lower") and not mixes_tasks and not is_traced(args):
            name = program, *(x for x in args[:1] if type(x) is tuple)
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


def test_a_large_model_is_inspected_in_parts_to_the_same_result(monkeypatch):
    whole = run_regression(sampler=None, driver="host")
    monkeypatch.setattr(layout, "_LARGE_MODEL", 0)
    parts = run_regression(sampler=None)
    for name, value in vars(whole.diagnostics).items():
        np.testing.assert_allclose(getattr(parts.diagnostics, name), value, 1e-2, 1e-4)


def test_classes_of_one_shape_never_share_a_program(monkeypatch):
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

    seen = []
    monkeypatch.setattr(
        estimator, "run_directly", lambda run, *_: seen.append(run.problem) or 1 / 0
    )
    for sampler in (sj.samplers.underdamped(1e-3), sj.samplers.sgnht(1e-3)):
        with pytest.raises(ZeroDivisionError):
            run_regression(sampler=sampler)
    assert jax.tree.structure(seen[0]) != jax.tree.structure(seen[1])
