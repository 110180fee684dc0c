"""The same paths on any arrangement of devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from simplicity_jax import effective_degree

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
