import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import KEY

import simplicity_jax as sj


@pytest.mark.parametrize(
    ("origin", "nbeta", "gamma"),
    [((0, 0), 3, 1), ((1, 1), 1, 1), ((2, 0.1), 0.3, 4), ((0.5, 0, 1), 0.1, 2)],
)
def test_scalar_layers_equal_quadrature(origin, nbeta, gamma):
    axis = np.linspace(-5, 5, 3001 if len(origin) == 2 else 181) / gamma**0.5
    offsets = np.meshgrid(*[axis] * len(origin), sparse=True)
    product = np.prod(np.broadcast_arrays(*map(np.add, origin, offsets)), 0)
    energy = nbeta * 100 / 3 * (product - np.prod(origin)) ** 2
    density = np.exp(-energy - gamma / 2 * sum(x**2 for x in offsets))
    layers = [np.full((1, 1), w, float) for w in origin]
    found = sj.dln.exact_llc(KEY, layers, nbeta=nbeta, localization=gamma, num_sweeps=1500).check()
    expected = np.sum(energy * density) / density.sum()
    assert found.llc == pytest.approx(expected, abs=4 * float(found.stderr))
    assert found.stderr < 0.02 * expected


def test_matrices_equal_nuts_also_under_jit():
    layers = sj.dln.make_teacher(1, "paper", widths=[3, 4, 2, 3]).layers
    inputs = np.float32(10 * np.eye(3))  # with the second moments of uniform inputs

    def loss_fn(layers, batch):
        return (batch[0] @ jnp.linalg.multi_dot(layers) - batch[1]) ** 2

    data, quantity = (
        (inputs, inputs @ np.linalg.multi_dot(layers)),
        {"nbeta": 0.3, "localization": 4},
    )
    options = {
        "sampler": sj.samplers.nuts(target_acceptance=0.95),
        "num_steps": 3000,
        "burn_in": 300,
        "num_chains": 2,
    }
    nuts = sj.estimate_llc(KEY, loss_fn, layers, data, **options, **quantity)
    found = jax.jit(lambda layers: sj.dln.exact_llc(KEY, layers, num_sweeps=800, **quantity))(
        layers
    )
    assert found.ok and abs(found.llc - nuts.llc) < 3 * np.hypot(found.stderr, nuts.stderr) < 0.3


def test_a_large_nbeta_gives_aoyagis_value():
    teacher = sj.dln.make_teacher(0, "deepest", widths=[8, 10, 9, 8])
    found = sj.dln.exact_llc(KEY, teacher.layers, nbeta=1e6, num_sweeps=100).check()
    assert found.llc == pytest.approx(float(teacher.theory), rel=0.02)


def test_a_breakdown_gives_no_number():
    with pytest.warns(RuntimeWarning, match="Rounding broke"):
        found = sj.dln.exact_llc(KEY, [np.eye(6)] * 12, nbeta=1e30, num_sweeps=16)
    assert np.isnan(found.llc) and not found.ok
    with pytest.raises(ValueError, match="multiply in order"):
        sj.dln.exact_llc(KEY, [np.eye(2), np.eye(3)], nbeta=1)
