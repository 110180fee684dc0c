"""An attention-only transformer of 11,168 weights that learns to repeat a segment."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, Float, Int

TOKENS, CONTEXT, WIDTH = 32, 16, 32
SAVED_STEPS = (100, 200, 400, 800, 1600, 3200)
Rows = Int[Array | np.ndarray, "row token"]


class Attention(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.heads = nnx.MultiHeadAttention(4, WIDTH, decode=False, rngs=rngs)

    def __call__(self, stream: Float[Array, "row token width"]) -> Float[Array, "row token width"]:
        return self.heads(self.norm(stream), mask=jnp.tri(CONTEXT, dtype=bool))


class Repeater(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.tokens = nnx.Embed(TOKENS, WIDTH, rngs=rngs)
        self.positions = nnx.Embed(CONTEXT, WIDTH, rngs=rngs)
        self.first, self.second = Attention(rngs), Attention(rngs)
        self.unembed = nnx.Linear(WIDTH, TOKENS, rngs=rngs)

    def __call__(self, rows: Rows) -> Float[Array, "row token vocabulary"]:
        stream = self.tokens(jnp.asarray(rows)) + self.positions.embedding[...]
        stream += self.first(stream)
        return self.unembed(stream + self.second(stream))


def loss_fn(model: Repeater, rows: Rows) -> Float[Array, "row token"]:
    return optax.softmax_cross_entropy_with_integer_labels(model(rows[:, :-1]), rows[:, 1:])


def train(seed: int) -> tuple[dict[int, Repeater], Rows]:
    """The model at each of `SAVED_STEPS`, and its data: 4 to 8 distinct tokens, over and over."""
    rng, count = np.random.default_rng(seed), 20_000
    segments = rng.permuted(np.tile(np.arange(TOKENS, dtype=np.int32), (count, 1)), axis=1)
    places = np.arange(CONTEXT + 1) % rng.integers(4, 9, (count, 1))
    data = np.take_along_axis(segments, places, 1)
    model, optimizer, checkpoints = Repeater(nnx.Rngs(seed)), optax.adamw(3e-3), {}
    graph, weights = nnx.split(model)

    @jax.jit
    def step(weights: nnx.State, state: optax.OptState, rows: Rows) -> tuple[nnx.State, object]:
        gradient = jax.grad(lambda w: loss_fn(nnx.merge(graph, w), rows).mean())(weights)
        updates, state = optimizer.update(gradient, state, weights)
        return optax.apply_updates(weights, updates), state

    state = optimizer.init(weights)
    for number in range(1, SAVED_STEPS[-1] + 1):
        weights, state = step(weights, state, rng.choice(data, 64))
        if number in SAVED_STEPS:
            checkpoints[number] = nnx.merge(graph, weights)
    return checkpoints, data
