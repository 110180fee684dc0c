"""The same paths on any arrangement of devices."""

import functools
import json
import os
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from simplicity_jax.degree import effective_degree

KEY = jax.random.key(0)
DATA = np.random.default_rng(0).normal(size=(16, 3)).astype(np.float32)
WEIGHTS = np.random.default_rng(1).normal(size=(3, 8)).astype(np.float32) / 2


def network(weights, x):
    return jnp.tanh(x @ weights)


def per_path(weights=WEIGHTS, data=DATA, apply_fn=network, **settings):
    return effective_degree(
        KEY, apply_fn, weights, data, num_paths=7, num_nodes=33, max_degree=10, **settings
    ).per_path


def assert_as_on_one_device(found):
    np.testing.assert_allclose(found, np.broadcast_to(per_path(), np.shape(found)), atol=1e-4)


@pytest.mark.parametrize(("count", "batch_size"), [(1, None), (3, 20), (8, None)])
def test_any_number_of_devices(count, batch_size):
    assert_as_on_one_device(per_path(devices=jax.devices()[-count:], batch_size=batch_size))


def test_devices_under_jit():
    run = jax.jit(functools.partial(per_path, devices=jax.devices()[:2]))
    assert_as_on_one_device(run(WEIGHTS))


def test_sharded_weights_stay_sharded():
    mesh = jax.make_mesh((2, 4), ("paths", "model"))
    shapes = []

    def inspected(weights, x):
        jax.debug.inspect_array_sharding(
            weights, callback=lambda sharding: shapes.append(sharding.shard_shape(WEIGHTS.shape))
        )
        return network(weights, x)

    weights = jax.device_put(WEIGHTS, NamedSharding(mesh, P(None, "model")))
    data = jax.device_put(DATA, NamedSharding(mesh, P("paths")))
    assert_as_on_one_device(per_path(weights, data, inspected, devices=mesh))
    assert set(shapes) == {(3, 2)}


def test_inside_pmap_and_shard_map():
    stacked = np.stack([WEIGHTS] * 2)
    assert_as_on_one_device(jax.pmap(per_path)(stacked))
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("models",))
    mapped = jax.shard_map(
        jax.vmap(per_path), mesh=mesh, in_specs=P("models"), out_specs=P("models")
    )
    assert_as_on_one_device(jax.jit(mapped)(stacked))


WORKER = """
import json, sys, jax
address, process = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(
    address, 2, process, coordinator_bind_address=address, cluster_detection_method="deactivate",
    initialization_timeout=100,
)
from test_devices import per_path
print(json.dumps(per_path(devices=jax.devices(), batch_size=33).tolist()))
"""


def test_two_processes_both_read_the_result():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "1",
        "XLA_FLAGS": "",
        "PYTHONPATH": os.pathsep.join([os.path.dirname(__file__), *sys.path]),
    }
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", WORKER, address, process],
            env=environment,
            stdout=subprocess.PIPE,
        )
        for process in "01"
    ]
    try:
        for worker in workers:
            printed, _ = worker.communicate(timeout=200)
            assert worker.returncode == 0
            assert_as_on_one_device(json.loads(printed.splitlines()[-1]))
    finally:
        for worker in workers:
            worker.kill()
