import json
import os
import pathlib
import re
import socket
import subprocess
import sys
import threading

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from problems import KEY, assert_same_chains, regression, run_regression, unchecked

import simplicity_jax as sj
from simplicity_jax._src.llc.chains import loop, rounds

pytestmark = unchecked
CPUS = jax.devices("cpu")


def first_weight(w):
    return w[0]


@unchecked
class TestTransformations(chex.TestCase):
    @chex.variants(with_jit=True, with_device=True)
    def test_default_sampler(self):
        def run(key, params, data):
            return run_regression(
                params, data, key=key, sampler=None, observables={"w": first_weight}
            )

        direct, varied = run(KEY, *regression()), self.variant(run)(KEY, *regression())
        assert_same_chains(varied, direct)
        chex.assert_trees_all_close(varied.observables, direct.observables, atol=1e-3)
        np.testing.assert_allclose(varied.gradient_evaluations, direct.gradient_evaluations, atol=1)


def test_vmap_and_pmap_over_keys():
    keys = jax.random.split(KEY, 2)
    direct = np.stack([run_regression(key=key).trace for key in keys])
    for transform in (jax.vmap, lambda fn: jax.pmap(fn, devices=CPUS[:2])):
        results = transform(lambda key: run_regression(key=key))(keys)
        np.testing.assert_allclose(results.trace, direct, atol=2e-3)
        assert "LLCResult(llc=[" in repr(results)


@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_shard_map(check_vma):
    keys, mesh = jax.random.split(KEY, 2), Mesh(np.array(CPUS[:2]), ("keys",))

    def run(keys, params):
        return run_regression(params, key=keys[0], sampler=None).trace[None]

    specs = {"in_specs": (P("keys"), P()), "out_specs": P("keys"), "check_vma": check_vma}
    traces = jax.jit(jax.shard_map(run, mesh=mesh, **specs))(keys, regression()[0])
    direct = run_regression(key=keys[1], sampler=None)
    np.testing.assert_allclose(traces[1], direct.trace, atol=2e-3)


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


def two_layers(params, x):
    return jnp.mean((x @ params["a"] @ params["b"] + params["c"]) ** 2, axis=1)


def spy_on_chains(monkeypatch, look):
    advance = loop.Run.advance
    monkeypatch.setattr(
        loop.Run, "advance", lambda run, chains, steps: look(chains) or advance(run, chains, steps)
    )


@pytest.mark.parametrize("driver", ["scan", "host"])
def test_sharded_weights_are_never_whole_on_one_device(monkeypatch, driver):
    params = {"a": jnp.zeros((136, 256)), "b": jnp.eye(256, 72), "c": jnp.zeros(72)}
    x = np.random.default_rng(0).standard_normal((32, 136))
    mesh = jax.make_mesh((2, 4), ("chains", "model"), devices=CPUS)
    specs = {"a": P(None, "model"), "b": P("model"), "c": P("model")}
    sharded = jax.device_put(params, {k: NamedSharding(mesh, spec) for k, spec in specs.items()})
    options = {"loss_fn": two_layers, "data": x, "sampler": None, "num_steps": 12, "num_chains": 2}
    plain, programs = run_regression(params, **options), []
    compile_and_load = jax._src.compiler.backend_compile_and_load

    def compile_and_keep(*args, **options):
        executable = compile_and_load(*args, **options)
        programs.append(executable.hlo_modules()[0].to_string())
        return executable

    def look(chains):
        for leaf in jax.tree.leaves((chains.walkers.position, chains.walkers.state.momentum)):
            assert leaf.addressable_shards[0].data.size == leaf.size // 8

    spy_on_chains(monkeypatch, look)
    monkeypatch.setattr(jax._src.compiler, "backend_compile_and_load", compile_and_keep)
    assert_same_chains(run_regression(sharded, devices=mesh, driver=driver, **options), plain, 5e-3)
    assert any("136,64]" in program for program in programs)
    for program in programs:
        assert not re.findall(r".*(?:136,256|256,72|136,8,32)\].*", program)


def test_frozen_weights_are_not_part_of_a_chain(monkeypatch):
    sizes = []
    spy_on_chains(monkeypatch, lambda chains: sizes.extend(map(np.size, jax.tree.leaves(chains))))
    params = {"a": jnp.zeros((50, 60)), "b": jnp.eye(60, 4), "c": jnp.zeros(4)}
    run_regression(params, np.ones((32, 50)), two_layers, mask="c", num_steps=10)
    assert max(sizes) == 3 * 10


def test_a_long_direct_call_shows_progress(monkeypatch, capsys):
    real = rounds.tqdm
    monkeypatch.setattr(rounds, "tqdm", lambda **options: real(**options | {"delay": 0}))
    run_regression(progress=True)
    assert "/360" in capsys.readouterr().err


def test_progress_shows_while_compiling(monkeypatch, capsys):
    monkeypatch.setattr(rounds, "_BAR_DELAY", 1)
    with rounds.progress_bar(10, shown=True):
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
    x = regression()[1][0]
    degree = sj.effective_degree(KEY, lambda w, x: jnp.tanh(x * w), 2.0, x, num_paths=5)
    assert list(tmp_path.glob("chains_*"))
    for output in outputs:
        found = json.loads(output[output.index(b"{") : output.rindex(b"}") + 1])  # Gloo prints too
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
