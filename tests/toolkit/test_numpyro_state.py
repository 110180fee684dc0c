import flax.linen as nn
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.module import flax_module, random_flax_module
from problems import KEY, regression, unchecked

import simplicity_jax as sj

pytestmark = unchecked
OPTIMUM, (X, Y) = regression()
STATE = {"batch_stats": {"norm": {"mean": np.full(4, 0.5), "var": np.full(4, 4.0)}}}
POINT = {"net$params": {"dense": {"kernel": OPTIMUM[:, None]}}, "net$state": STATE}


class Network(nn.Module):
    train: bool = False

    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(not self.train, use_bias=False, use_scale=False, name="norm")(x)
        return nn.Dense(1, use_bias=False, name="dense")(x)[:, 0]


def run(point, module=flax_module, train=False, prior=()):
    def model(x, y):
        net = module("net", Network(train), *prior, input_shape=(1, 4), mutable=["batch_stats"])
        numpyro.sample("y", dist.Normal(net(x)), obs=y)

    options = {"sampler": sj.samplers.sgld(1e-3), "num_steps": 20}
    return sj.numpyro_llc(KEY, model, point, (X, Y), localization=1.0, progress=False, **options)


@pytest.mark.parametrize("random", [False, True])
def test_batch_statistics_are_used_and_held_fixed(random):
    sampled = {"net/dense.kernel": OPTIMUM[:, None], "net$state": STATE}
    result = run(sampled, random_flax_module, prior=[dist.Normal()]) if random else run(POINT)
    exact = np.mean(((X - 0.5) / 2 @ OPTIMUM - Y) ** 2 + np.log(2 * np.pi)) / 2
    assert result.loss == pytest.approx(exact, rel=1e-4) and len(result.moved) == 1


def test_missing_statistics_and_training_mode_are_named():
    with pytest.raises(ValueError, match=r"needs 'net\$state'"):
        run({"net$params": POINT["net$params"]})
    with pytest.raises(ValueError, match="training mode"):
        run(POINT, train=True)
