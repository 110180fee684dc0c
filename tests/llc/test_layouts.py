import json
import os
import pathlib
import re
import socket
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from problems import (
    KEY,
    assert_same_chains,
    exact_llc,
    regression,
    run_plain,
    run_regression,
    squared_error,
    unchecked,
    watching_chains,
)

import simplicity_jax as sj
from simplicity_jax._src.core import progress

pytestmark = unchecked
CPUS = jax.devices("cpu")
KEYS = jax.random.split(KEY, 2)


def on_two_devices(fn, check_vma=True):
    def for_device(keys):
        return jax.tree.map(lambda x: x[None], fn(keys[0]))

    specs = {"in_specs": P("keys"), "out_specs": P("keys"), "check_vma": check_vma}
    return jax.jit(jax.shard_map(for_device, mesh=Mesh(np.array(CPUS[:2]), ("keys",)), **specs))


@pytest.mark.parametrize(
    "over_keys",
    [
        lambda fn: lambda keys: jax.tree.map(lambda *x: np.stack(x), *map(jax.jit(fn), keys)),
        jax.vmap,
        lambda fn: jax.pmap(fn, devices=CPUS[:2]),
        on_two_devices,
    ],
    ids=["jit", "vmap", "pmap", "shard_map"],
)
def test_the_plain_call_chooses_alike_under_every_transformation(over_keys):
    direct, found = [run_plain(key) for key in KEYS], over_keys(run_plain)(KEYS)
    assert all(x.relative and x.regime == sj.Regime.LOCAL for x in direct)
    assert found.gamma == direct[0].gamma and "LLCResult(llc=[" in repr(found)
    for name in ("localization", "relative", "regime"):
        np.testing.assert_array_equal(getattr(found, name), [getattr(x, name) for x in direct])
    # Rounding differs between the programs, and the chains amplify it.
    assert (abs(found.llc - np.array([x.llc for x in direct])) < 3 * found.stderr).all()
    np.testing.assert_allclose(found.trace[..., :15], [x.trace[:, :15] for x in direct], atol=0.02)


def test_gamma_1_is_far_on_that_network():
    assert run_plain(localization=1.0).regime == sj.Regime.FAR


def test_inside_a_shard_map_that_does_not_check_what_varies():
    def run(key):
        return run_regression(key=key, baseline="start").trace

    traces = on_two_devices(run, check_vma=False)(KEYS)
    np.testing.assert_allclose(traces[1], run(KEYS[1]), atol=2e-3)


@pytest.mark.parametrize("sampler", [sj.samplers.sgld(1e-3), None])
def test_rows_in_turn_give_the_same_chains(sampler):
    found = run_regression(chains_at_once=1, sampler=sampler, num_steps=40)
    assert_same_chains(found, run_regression(sampler=sampler, num_steps=40), 0.02)


@pytest.mark.parametrize(
    "layout",
    [
        {"devices": CPUS, "num_chains": None},
        {"devices": CPUS[:2], "sampler": sj.samplers.sgld(2e-3), "num_steps": 30_000},
        {
            "devices": jax.make_mesh((2, 2), ("a", "b"), devices=CPUS[:4]),
            "observables": {"w": abs},
            "batch_size": None,
        },
    ],
)
def test_any_devices_give_the_right_value_and_the_same_again(layout):
    x, options = regression()[1][0], {"sampler": None, "num_steps": None} | layout
    result = run_regression(**options).check()
    exact = exact_llc(np.linalg.eigvalsh(x.T @ x / 256), 256 / np.log(256))
    assert abs(result.llc - exact) < 3 * result.stderr < 0.15 * exact
    assert len(set(result.per_chain.tolist())) == (options.get("num_chains", 3) or 8)
    np.testing.assert_array_equal(run_regression(**options).trace, result.trace)


def test_devices_under_jit():
    def run(key):
        return run_regression(key=key, devices=CPUS[:2], baseline="start")

    assert_same_chains(jax.jit(run)(KEY), run(KEY))


def first_four(w, batch):
    return squared_error(w[:4], batch)


def test_frozen_entries_change_neither_the_estimate_nor_its_checks():
    """The curvatures differ by 1e6 and lie off the axes."""
    rng = np.random.default_rng(0)
    rotation = np.linalg.qr(rng.standard_normal((4, 4)))[0]
    x = np.float32(rng.standard_normal((64, 4)) * np.geomspace(1, 1e3, 4) @ rotation)
    options = {"sampler": None, "batch_size": None, "num_steps": None, "nbeta": 100.0}
    problem = np.zeros(2**9, np.float32), (x, 0 * x[:, 0]), first_four
    result = run_regression(*problem, mask=np.arange(2**9) < 4, **options).check()
    exact = exact_llc(np.linalg.eigvalsh(np.float64(x).T @ x / 64), 100)
    assert result.llc == pytest.approx(exact, rel=0.05) and result.plan["dimension"] == 4
    assert result.diagnostics.explored == pytest.approx(1, abs=0.05)
    assert result.regime == sj.Regime.LOCAL


def two_layers(params, x):
    return jnp.mean((x @ params["a"] @ params["b"] + params["c"]) ** 2, axis=1)


def test_sharded_weights_are_never_whole_on_one_device(monkeypatch):
    params = {"a": jnp.zeros((136, 256)), "b": jnp.eye(256, 72), "c": jnp.zeros(72)}
    x = np.random.default_rng(0).standard_normal((32, 136))
    mesh = jax.make_mesh((2, 4), ("chains", "model"), devices=CPUS)
    specs = {"a": P(None, "model"), "b": P("model"), "c": P("model")}
    sharded = jax.device_put(params, {k: NamedSharding(mesh, spec) for k, spec in specs.items()})
    options = {"loss_fn": two_layers, "data": x, "sampler": None, "num_steps": 300, "num_chains": 2}
    plain, programs = run_regression(params, **options), []
    compile_and_load = jax._src.compiler.compile_or_get_cached

    def compile_and_keep(*args, **options):
        executable = compile_and_load(*args, **options)
        programs.append(executable.hlo_modules()[0].to_string())
        return executable

    def look(progress):
        for leaf in jax.tree.leaves((progress.chains.offset, progress.chains.momentum)):
            assert leaf.size < 1000 or leaf.addressable_shards[0].data.size == leaf.size // 8

    monkeypatch.setattr(jax._src.compiler, "compile_or_get_cached", compile_and_keep)
    with watching_chains(look):
        found = run_regression(sharded, devices=mesh, **options)
    assert found.llc == pytest.approx(float(plain.llc), rel=0.1)
    assert any("136,64]" in program for program in programs)
    for program in programs:
        assert not re.findall(r".*(?:136,256|256,72|136,8,32)\].*", program)


def test_frozen_weights_are_not_part_of_a_chain():
    params, sizes = {"a": jnp.zeros((50, 60)), "b": jnp.eye(60, 4), "c": jnp.zeros(4)}, []
    with watching_chains(lambda x: sizes.extend(map(np.size, jax.tree.leaves(x.chains)))):
        run_regression(params, np.ones((32, 50)), two_layers, mask="c", num_steps=10)
    assert max(sizes) == (1 + 3) * 4


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_on_a_terminal_and_stays_out_of_a_log(monkeypatch, capsys, is_terminal):
    monkeypatch.setattr(progress, "_DELAY", 0)
    monkeypatch.setattr(progress, "_TICK", 0.01)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    with watching_chains(lambda _: time.sleep(0.05)):
        run_regression(progress=True)
    shown = capsys.readouterr().err
    assert ("/120 steps" in shown) == bool(shown) == is_terminal


def test_two_processes_resume_a_run_and_both_read_its_result(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    script = pathlib.Path(__file__).parents[1] / "two_hosts.py"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(script.parents[1])}
    processes = [
        subprocess.Popen(
            [sys.executable, script, str(port), str(i), tmp_path], stdout=-1, env=environment
        )
        for i in range(2)
    ]
    try:
        outputs = [process.communicate(timeout=240)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    x = regression()[1][0]
    degree = sj.effective_degree(KEY, lambda w, x: jnp.tanh(x * w), 2.0, x, num_paths=5)
    assert list(tmp_path.glob("chains_*"))
    alone = run_regression(sampler=None, devices=CPUS[:2])
    for output in outputs:
        found = json.loads(output[output.index(b"{") : output.rindex(b"}") + 1])  # Gloo prints too
        assert found["memory"] > 0
        np.testing.assert_allclose(found["trace"], alone.trace, atol=2e-3)
        np.testing.assert_allclose(found["per_path"], degree.per_path, rtol=1e-3)


def test_inside_the_callers_mesh_context():
    mesh = jax.make_mesh((2, 2), ("chains", "model"), devices=CPUS[:4])
    plain = run_regression(baseline="start", devices=CPUS[:2])
    with jax.set_mesh(mesh):
        sharded = jax.device_put(regression()[0], P("model"))
        found = run_regression(sharded, key=jax.random.key(0), baseline="start")
        degree = sj.effective_degree(jax.random.key(0), jnp.inner, sharded, regression()[1][0])
    assert_same_chains(found, plain)
    assert degree.spectrum[1] == pytest.approx(float(degree.ed), rel=0.01)
