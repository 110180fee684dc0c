"""Small networks of several kinds, trained on 300 of the digits, with checkpoints along the way."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from jaxtyping import Array, Float

from benchmarks.common.classifiers import digits
from benchmarks.common.models import ResNet, Transformer

Images = Float[Array, "batch 64"]
Logits = Float[Array, "batch 10"]
CHECKPOINTS = (50, 100, 200, 400, 800)
_EXAMPLES = 300


class MLP(nn.Module):
    widths: tuple[int, ...]
    activation: Callable[[Array], Array]

    @nn.compact
    def __call__(self, x: Images, train: bool = False) -> Logits:
        for width in self.widths:
            x = self.activation(nn.Dense(width)(x))
        return nn.Dense(10)(x)


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x: Images, train: bool = False) -> Logits:
        x = x.reshape(-1, 8, 8, 1)
        for channels in (8, 16):
            x = nn.Conv(channels, (3, 3), 2, use_bias=False)(x)
            x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9)(x))
        return nn.Dense(10)(x.reshape(len(x), -1))


class SmallResNet(nn.Module):
    @nn.compact
    def __call__(self, x: Images, train: bool = False) -> Logits:
        return ResNet(10, patch=2, widths=(8, 16), blocks=1)(x.reshape(-1, 8, 8, 1), train)


class RowTransformer(nn.Module):
    """Each pair of rows is a token."""

    @nn.compact
    def __call__(self, x: Images, train: bool = False) -> Logits:
        tokens = nn.Dense(16)(x.reshape(-1, 4, 16))
        return nn.Dense(10)(Transformer(depth=1, heads=2, expansion=2)(tokens))


NETWORKS = {
    "ReLU MLP": MLP((48, 48, 48), nn.relu),
    "tanh MLP": MLP((24,), nn.tanh),
    "CNN with BatchNorm": CNN(),
    "transformer": RowTransformer(),
}


EVERY_NETWORK = NETWORKS | {"ResNet": SmallResNet()}


class Trained(NamedTuple):
    loss_fn: Callable[..., Any]
    checkpoints: list[Any]  # linen variables
    data: Any
    accuracy: Callable[[Any], Any]


def train(name: str, seed: int, steps: Sequence[int] = CHECKPOINTS) -> Trained:
    """Full-batch Adam, with slight weight decay."""
    model, data = EVERY_NETWORK[name], jax.tree.map(lambda x: x[:_EXAMPLES], digits())
    schedule = optax.cosine_decay_schedule(0.01, steps[-1])
    optimizer = optax.chain(optax.add_decayed_weights(1e-4), optax.adam(schedule))

    def loss_fn(variables: Any, batch: Any) -> Float[Array, " batch"]:
        logits: Any = model.apply(variables, batch[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1])

    @jax.jit
    def step(variables: Any, state: optax.OptState) -> tuple[Any, optax.OptState]:
        def loss(params: Any) -> tuple[Array, Any]:
            changed = variables | {"params": params}
            logits, statistics = model.apply(changed, data[0], True, mutable=["batch_stats"])
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, data[1])
            return losses.mean(), statistics

        gradient, statistics = jax.grad(loss, has_aux=True)(variables["params"])
        updates, state = optimizer.update(gradient, state, variables["params"])
        return {"params": optax.apply_updates(variables["params"], updates), **statistics}, state

    variables = jax.jit(model.init)(jax.random.key(seed), data[0])
    state, checkpoints = optimizer.init(variables["params"]), []
    for count in range(1, steps[-1] + 1):
        variables, state = step(variables, state)
        checkpoints += [variables] * (count in steps)

    def accuracy(variables: Any) -> Float[Array, ""]:
        logits: Any = model.apply(variables, data[0])
        return jnp.mean(logits.argmax(1) == data[1])

    return Trained(loss_fn, checkpoints, data, accuracy)
