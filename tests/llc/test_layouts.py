import json
import os
import pathlib
import re
import socket
import subprocess
import sys
import threading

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
    for name in ("localization", "relative", "regime", "status", "gradient_evaluations"):
        np.testing.assert_array_equal(getattr(found, name), [getattr(x, name) for x in direct])
    np.testing.assert_allclose(found.llc, [x.llc for x in direct], rtol=2e-3)
    np.testing.assert_allclose(found.trace, [x.trace for x in direct], atol=0.02)


def test_gamma_1_is_far_on_that_network():
    assert run_plain(localization=1.0).regime == sj.Regime.FAR


def test_inside_a_shard_map_that_does_not_check_what_varies():
    def run(key):
        return run_regression(key=key, baseline="start").trace

    traces = on_two_devices(run, check_vma=False)(KEYS)
    np.testing.assert_allclose(traces[1], run(KEYS[1]), atol=2e-3)


@pytest.mark.parametrize(
    "layout",
    [
        {"driver": "host"},
        {"chains_at_once": 1},
        {"chains_at_once": 2},
        *({"devices": CPUS[:count]} for count in (1, 8)),
        {"devices": jax.make_mesh((2, 2), ("a", "b"), devices=CPUS[:4])},
        {"devices": CPUS[:2], "sampler": None},
    ],
)
def test_layout_never_changes_a_chain(layout):
    plain = run_regression(**{name: None for name in layout if name == "sampler"})
    assert_same_chains(run_regression(**layout), plain)


def test_devices_under_jit():
    result = jax.jit(lambda key: run_regression(key=key, devices=CPUS[:2]))(KEY)
    assert_same_chains(result, run_regression())


def test_more_chains_or_steps_extend_a_run():
    longer = run_regression(num_chains=5, num_steps=200)
    np.testing.assert_allclose(longer.trace[:3, :120], run_regression().trace, atol=2e-3)


def test_chain_0_is_unchanged_when_chains_are_added():
    options = {"params": regression()[0] + 0.1, "sampler": None, "num_steps": 16}
    options |= {"chains_at_once": 1, "driver": "host"}
    alone, *more = (run_regression(num_chains=count, **options) for count in (1, 2, 24))
    for result in more:
        np.testing.assert_array_equal(result.trace[0], alone.trace[0])
        assert result.plan["control_variates"] and alone.plan["control_variates"]


def first_four(w, batch):
    return squared_error(w[:4], batch)


def test_frozen_entries_change_neither_the_estimate_nor_its_checks():
    """The curvatures differ by 1e6 and lie off the axes, so the low-rank mass is needed."""
    rng = np.random.default_rng(0)
    rotation = np.linalg.qr(rng.standard_normal((4, 4)))[0]
    x = np.float32(rng.standard_normal((64, 4)) * np.geomspace(1, 1e3, 4) @ rotation)
    options = {"sampler": None, "batch_size": None, "num_steps": 1500, "nbeta": 100.0}
    problem = np.zeros(2**11, np.float32), (x, 0 * x[:, 0]), first_four
    result = run_regression(*problem, mask=np.arange(2**11) < 4, **options)
    exact = exact_llc(np.linalg.eigvalsh(np.float64(x).T @ x / 64), 100)
    assert result.llc == pytest.approx(exact, rel=0.12) and result.plan["dimension"] == 4
    assert result.diagnostics.explored == pytest.approx(1, abs=0.25)
    assert np.isfinite(result.diagnostics.acceptance) and result.regime == sj.Regime.LOCAL


def two_layers(params, x):
    return jnp.mean((x @ params["a"] @ params["b"] + params["c"]) ** 2, axis=1)


@pytest.mark.parametrize("driver", ["scan", "host"])
def test_sharded_weights_are_never_whole_on_one_device(monkeypatch, driver):
    params = {"a": jnp.zeros((136, 256)), "b": jnp.eye(256, 72), "c": jnp.zeros(72)}
    x = np.random.default_rng(0).standard_normal((32, 136))
    mesh = jax.make_mesh((2, 4), ("chains", "model"), devices=CPUS)
    specs = {"a": P(None, "model"), "b": P("model"), "c": P("model")}
    sharded = jax.device_put(params, {k: NamedSharding(mesh, spec) for k, spec in specs.items()})
    options = {"loss_fn": two_layers, "data": x, "sampler": None, "num_steps": 12, "num_chains": 2}
    plain, programs = run_regression(params, **options), []
    compile_and_load = jax._src.compiler.compile_or_get_cached

    def compile_and_keep(*args, **options):
        executable = compile_and_load(*args, **options)
        programs.append(executable.hlo_modules()[0].to_string())
        return executable

    def look(chains):
        for leaf in jax.tree.leaves((chains.walkers.position, chains.walkers.state.momentum)):
            assert leaf.addressable_shards[0].data.size == leaf.size // 8

    monkeypatch.setattr(jax._src.compiler, "compile_or_get_cached", compile_and_keep)
    with watching_chains(look):
        found = run_regression(sharded, devices=mesh, driver=driver, **options)
    assert_same_chains(found, plain, 5e-3)
    assert any("136,64]" in program for program in programs)
    for program in programs:
        assert not re.findall(r".*(?:136,256|256,72|136,8,32)\].*", program)


def test_frozen_weights_are_not_part_of_a_chain():
    params, sizes = {"a": jnp.zeros((50, 60)), "b": jnp.eye(60, 4), "c": jnp.zeros(4)}, []
    with watching_chains(lambda x: sizes.extend(map(np.size, jax.tree.leaves(x.walkers)))):
        run_regression(params, np.ones((32, 50)), two_layers, mask="c", num_steps=10)
    assert max(sizes) == 3 * 4


def test_a_long_direct_call_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_DELAY", 0)
    run_regression(progress=True)
    assert "/360" in capsys.readouterr().err


def test_progress_shows_while_compiling(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_DELAY", 1)
    with progress.progress_bar(10, shown=True):
        timers = [thread for thread in threading.enumerate() if isinstance(thread, threading.Timer)]
        timers[-1].join()
    assert "compiling" in capsys.readouterr().err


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
    for output in outputs:
        found = json.loads(output[output.index(b"{") : output.rindex(b"}") + 1])  # Gloo prints too
        assert found["memory"] > 0
        np.testing.assert_allclose(found["trace"], run_regression(sampler=None).trace, atol=2e-3)
        np.testing.assert_allclose(found["per_path"], degree.per_path, rtol=1e-3)


def test_inside_the_callers_mesh_context():
    mesh = jax.make_mesh((2, 2), ("chains", "model"), devices=CPUS[:4])
    plain = run_regression()
    with jax.set_mesh(mesh):
        sharded = jax.device_put(regression()[0], P("model"))
        found = run_regression(sharded, key=jax.random.key(0))
        degree = sj.effective_degree(jax.random.key(0), jnp.inner, sharded, regression()[1][0])
    assert_same_chains(found, plain)
    assert degree.spectrum[1] == pytest.approx(float(degree.ed), rel=0.01)
