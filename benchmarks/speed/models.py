"""The models that are timed. Weights are a flat list, which `torch_models` reads in this order."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

Weights = list[Any]
Shape = tuple[int, ...]
Losses = Float[Array, " batch"]


class Case(NamedTuple):
    model: str  # linear, cnn, resnet or transformer
    width: int
    batch_size: int
    num_steps: int
    depth: int = 3  # layers, or a ResNet's blocks of each width
    num_chains: int = 4
    n: int = 4096
    tokens: int = 32
    vocabulary: int = 256

    @property
    def convolves(self) -> bool:
        return self.model in ("cnn", "resnet")

    @property
    def loss_fn(self) -> Callable[[Weights, Any], Losses]:
        return {"resnet": resnet_loss, "transformer": transformer_loss}.get(
            self.model, squared_error
        )

    def shapes(self) -> list[Shape]:
        width = self.width
        if self.model == "resnet":
            return list(_resnet_shapes(width, self.depth))
        if self.model == "transformer":
            return list(_transformer_shapes(self))
        if self.model == "cnn":
            return [(3, 3, 3, width), (3, 3, width, 2 * width), (8 * 8 * 2 * width, 10)]
        return [(width, width)] * self.depth

    def arrays(self) -> tuple[Weights, tuple[np.ndarray, np.ndarray]]:
        """Weights, and examples: random labels, or for regression the model's own outputs."""
        rng = np.random.default_rng(0)
        weights = [
            rng.standard_normal(s, np.float32) / float(np.prod(s[:-1])) ** 0.5
            if len(s) > 1
            else np.zeros(s, np.float32)
            for s in self.shapes()
        ]
        if self.model == "transformer":
            text = rng.integers(self.vocabulary, size=(self.n, self.tokens + 1), dtype=np.int32)
            return weights, (text[:, :-1], text[:, 1:])
        row = (32, 32, 3) if self.convolves else (self.width,)
        inputs = rng.standard_normal((self.n, *row), np.float32)
        if self.model == "resnet":
            return weights, (inputs, rng.integers(10, size=self.n, dtype=np.int32))
        parts = np.array_split(inputs, max(1, self.n // 256))
        return weights, (inputs, np.concatenate([jax.jit(forward)(weights, x) for x in parts]))

    def tiny(self) -> "Case":
        """The same code at a size that only shows whether it runs."""
        return self._replace(
            width=4, batch_size=4, num_steps=8, depth=1, n=16, tokens=4, vocabulary=8
        )


def forward(weights: Weights, x: Float[Array, "batch ..."]) -> Float[Array, "batch out"]:
    for w in weights:
        x = x.reshape(len(x), -1) @ w if w.ndim == 2 else jax.nn.relu(_convolve(x, w, 2))
    return x


def squared_error(weights: Weights, batch: tuple[Array, Array]) -> Losses:
    return jnp.mean((forward(weights, batch[0]) - batch[1]) ** 2, axis=-1)


def resnet_loss(weights: Weights, batch: tuple[Array, Array]) -> Losses:
    """ResNet for CIFAR. In evaluation mode, BatchNorm is a scale and a shift of each channel."""
    layers = [weights[i : i + 3] for i in range(0, len(weights) - 2, 3)]

    def layer(x: Array, stride: int) -> Array:
        kernel, scale, shift = layers.pop(0)
        return _convolve(x, kernel, stride) * (1 + scale) + shift

    x = jax.nn.relu(layer(batch[0], 1))
    while layers:
        stride = layers[0][0].shape[-1] // x.shape[-1]
        hidden = layer(jax.nn.relu(layer(x, stride)), 1)
        x = jax.nn.relu(hidden + (x if stride == 1 else layer(x, stride)))
    logits = x.mean((1, 2)) @ weights[-2] + weights[-1]
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1])


def transformer_loss(weights: Weights, batch: tuple[Int[Array, "batch token"], Array]) -> Losses:
    """GPT-2's architecture: causal, pre-norm, with the embedding as its head."""
    embedding, positions, *rest = weights

    def norm(x: Array) -> Array:
        return jax.nn.standardize(x, epsilon=1e-5) * (1 + rest.pop(0)) + rest.pop(0)

    def dense(x: Array) -> Array:
        return x @ rest.pop(0) + rest.pop(0)

    x = embedding[batch[0]] + positions
    while len(rest) > 2:
        projected = dense(norm(x)).reshape(*x.shape[:2], 3, num_heads(x.shape[-1]), -1)
        query, key, value = jnp.unstack(projected, axis=2)
        x += dense(jax.nn.dot_product_attention(query, key, value, is_causal=True).reshape(x.shape))
        x += dense(jax.nn.gelu(dense(norm(x))))
    logits = norm(x) @ embedding.T
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean(axis=1)


def num_heads(width: int) -> int:
    return max(4, width // 64)


def _convolve(x: Array, kernel: Array, stride: int) -> Array:
    padding, layout = [(len(kernel) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, (stride, stride), padding, None, None, layout)  # type: ignore[arg-type]


def _resnet_shapes(width: int, blocks: int) -> Iterator[Shape]:
    widths = [width << stage for stage in range(4) for _ in range(blocks)]
    kernels = [(3, 3, 3, width)]
    for before, after in itertools.pairwise([width, *widths]):
        kernels += [(3, 3, before, after), (3, 3, after, after)]
        kernels += [(1, 1, before, after)] if before != after else []
    for kernel in kernels:
        yield from (kernel, kernel[-1:], kernel[-1:])
    yield from ((widths[-1], 10), (10,))


def _transformer_shapes(case: Case) -> Iterator[Shape]:
    d = case.width
    yield from ((case.vocabulary, d), (case.tokens, d))
    for _ in range(case.depth):
        yield from ((d,), (d,), (d, 3 * d), (3 * d,), (d, d), (d,))
        yield from ((d,), (d,), (d, 4 * d), (4 * d,), (4 * d, d), (d,))
    yield from ((d,), (d,))
