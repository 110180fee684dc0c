"""Small classifiers on digits and Fashion-MNIST, trained to convergence."""

import gzip
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int
from sklearn.datasets import load_digits

from benchmarks.common.files import StudyError

Examples = tuple[Float[Array, "n features"], Int[Array, " n"]]
Layers = list[dict[str, Array]]


def digits() -> Examples:
    """The UCI handwritten digits (Alpaydin and Kaynak, 1998), as scikit-learn ships them."""
    images, labels = load_digits(return_X_y=True)
    return jnp.asarray(images / 16), jnp.asarray(labels)


def fashion_mnist(folder: Path, count: int) -> Examples:
    """The first training images of Xiao, Rasul and Vollgraf (2017), averaged down to 14 x 14."""
    try:
        images, labels = (
            np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header)
            for name, header in (
                ("train-images-idx3-ubyte.gz", 16),
                ("train-labels-idx1-ubyte.gz", 8),
            )
        )
        pooled = images.reshape(len(labels), 14, 2, 14, 2)[:count].mean((2, 4)) / 255
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise StudyError(
            f"Cannot read Fashion-MNIST in {folder}: {error}. Install Debian's "
            "dataset-fashion-mnist, or get it from github.com/zalandoresearch/fashion-mnist."
        ) from error
    return jnp.asarray(pooled.reshape(count, -1)), jnp.asarray(labels[:count], int)


def logits(layers: Layers, inputs: Float[Array, "n features"]) -> Float[Array, "n classes"]:
    for layer in layers[:-1]:
        inputs = jax.nn.relu(inputs @ layer["kernel"] + layer["bias"])
    return inputs @ layers[-1]["kernel"] + layers[-1]["bias"]


def cross_entropy(layers: Layers, batch: Examples) -> Float[Array, " n"]:
    return optax.softmax_cross_entropy_with_integer_labels(logits(layers, batch[0]), batch[1])


def train_classifier(seed: int, data: Examples, hidden: tuple[int, ...]) -> Layers:
    """A ReLU network, or softmax regression without `hidden`: full-batch Adam, slight decay."""
    widths, num_steps = (data[0].shape[1], *hidden, 10), 3000
    keys = jax.random.split(jax.random.key(seed), len(widths) - 1)
    layers = [
        {"kernel": jax.random.normal(key, (a, b)) * (2 / a) ** 0.5, "bias": jnp.zeros(b)}
        for key, a, b in zip(keys, widths, widths[1:], strict=False)
    ]
    optimizer = optax.chain(
        optax.add_decayed_weights(1e-4), optax.adam(optax.cosine_decay_schedule(0.02, num_steps))
    )

    @jax.jit
    def step(
        layers: Layers, state: optax.OptState, data: Examples
    ) -> tuple[Layers, optax.OptState]:
        gradient = jax.grad(lambda w: cross_entropy(w, data).mean())(layers)
        updates, state = optimizer.update(gradient, state, layers)
        return optax.apply_updates(layers, updates), state

    state = optimizer.init(layers)
    for _ in range(num_steps):
        layers, state = step(layers, state, data)
    return layers
