"""Six problems: their weights and data, their losses in JAX, and how a reference is found."""

import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, Float, Int

import simplicity_jax as sj
from benchmarks.answer import references
from benchmarks.common import exact, induction
from benchmarks.common.data import load_cifar10, num_examples, take
from benchmarks.common.store import load_arrays, save_arrays
from benchmarks.speed import models
from benchmarks.speed.models import Losses, Shape, Weights

SEED, INDUCTION_STEP = 2, 800
_EXAMPLES, _TINY_EXAMPLES = 8192, 512
_EPOCHS, _TRAINING_BATCH = 30, 128
_LAYOUT = "NHWC", "HWIO", "NHWC"
Images = tuple[Float[Array, "batch height width 3"], Int[Array, " batch"]]


class Arrays(NamedTuple):
    """What both libraries are given."""

    weights: Weights
    data: list[np.ndarray]

    @property
    def n(self) -> int:
        return num_examples(self.data)

    @property
    def nbeta(self) -> float:
        return float(self.n / np.log(self.n))


class Problem(NamedTuple):
    title: str
    make: Callable[[Path | None], Arrays]  # from CIFAR-10's folder; None in a dry run
    loss_fn: Callable[[Any, Any], Any]
    gamma: float
    reference: references.Method
    batch_size: int  # devinterp's. It divides n, since devinterp drops the examples left over.
    sweep_steps: int  # of four chains, over all of devinterp's step sizes
    params: Callable[[Weights], Any] = list
    reference_seeds: tuple[int, ...] = (3,)  # none is the timed call's


def least_squares_loss(weights: Weights, batch: tuple[Array, Array]) -> Losses:
    return exact.squared_error(weights[0], batch)


def classifier_loss(weights: Weights, batch: Images) -> Losses:
    """A ReLU network. Each kernel is followed by its bias, and convolutions have a stride of 2."""
    x = batch[0]
    for i, (kernel, bias) in enumerate(zip(weights[::2], weights[1::2], strict=True)):
        x = jax.nn.relu(x) if i else x
        if kernel.ndim == 2:
            x = x.reshape(len(x), -1) @ kernel + bias
        else:
            x = jax.lax.conv_general_dilated(x, kernel, (2, 2), [(1, 1)] * 2, None, None, _LAYOUT)
            x += bias
    return optax.softmax_cross_entropy_with_integer_labels(x, batch[1])


def induction_loss(model: induction.Repeater, batch: list[Array]) -> Float[Array, "row token"]:
    return induction.loss_fn(model, batch[0])


def _repeater(weights: Weights) -> induction.Repeater:
    model = nnx.eval_shape(lambda: induction.Repeater(nnx.Rngs(0)))
    return jax.tree.unflatten(jax.tree.structure(model), weights)  # type: ignore[no-any-return]


def _least_squares(data_dir: Path | None) -> Arrays:
    problem = exact.regression(1e3, 0.5, *((100, _EXAMPLES) if data_dir else (4, _TINY_EXAMPLES)))
    return Arrays([problem.params.astype(np.float32)], [x.astype(np.float32) for x in problem.data])


def _linear_network(data_dir: Path | None) -> Arrays:
    """Narrow at both ends, since otherwise the chains are FAR at any n that fits in memory."""
    widths, n = ((256, 2000, 256), 65_536) if data_dir else ((4, 8, 4), _TINY_EXAMPLES)
    teacher = sj.dln.make_teacher(SEED, "smooth", widths=widths)
    return Arrays(list(teacher.layers), list(teacher.regression(jax.random.key(SEED), n)[1]))


def _induction(data_dir: Path | None) -> Arrays:
    if data_dir is None:
        shape = _TINY_EXAMPLES, induction.CONTEXT + 1
        rows = np.random.default_rng(SEED).integers(induction.TOKENS, size=shape, dtype=np.int32)
        return Arrays(jax.tree.leaves(induction.Repeater(nnx.Rngs(SEED))), [rows])
    checkpoints, data = induction.train(SEED)
    return Arrays(jax.tree.leaves(checkpoints[INDUCTION_STEP]), [np.asarray(data)])


def _images(data_dir: Path | None, side: int) -> list[np.ndarray]:
    """CIFAR-10, averaged down to `side` pixels and standardised; noise in a dry run."""
    if data_dir is None:
        rng = np.random.default_rng(SEED)
        pixels, labels = rng.random((_TINY_EXAMPLES, 32, 32, 3)), np.arange(_TINY_EXAMPLES) % 10
    else:
        pixels, labels = take(load_cifar10(data_dir)[0], slice(_EXAMPLES))
    pixels = pixels.reshape(-1, side, 32 // side, side, 32 // side, 3).mean((2, 4), np.float32)
    return [(pixels - pixels.mean()) / pixels.std(), labels.astype(np.int32)]


def _trained(loss_fn: Any, shapes: list[Shape], side: int, data_dir: Path | None) -> Arrays:
    rng, data = np.random.default_rng(SEED), _images(data_dir, side)
    drawn = [(len(s) > 1) * rng.standard_normal(s) / np.prod(s[:-1]) ** 0.5 for s in shapes]
    weights = [w.astype(np.float32) for w in drawn]
    orders = [rng.permutation(len(data[0])) for _ in range(_EPOCHS if data_dir else 1)]
    batches = np.reshape(orders, (-1, _TRAINING_BATCH))
    optimizer = optax.adamw(optax.cosine_decay_schedule(5e-3, len(batches)), weight_decay=0.05)

    @jax.jit
    def step(weights: Weights, state: optax.OptState, batch: Images) -> tuple[Any, optax.OptState]:
        gradient = jax.grad(lambda w: loss_fn(w, batch).mean())(weights)
        updates, state = optimizer.update(gradient, state, weights)
        return optax.apply_updates(weights, updates), state

    state = optimizer.init(weights)
    for rows in batches:
        weights, state = step(weights, state, take(data, rows))
    return Arrays(weights, data)


def _classifier(side: int, *kernels: Shape) -> Callable[[Path | None], Arrays]:
    shapes = [shape for kernel in kernels for shape in (kernel, kernel[-1:])]
    return functools.partial(_trained, classifier_loss, shapes, side)


_mlp = _classifier(8, *itertools.pairwise((192, 64, 32, 10)))
_cnn = _classifier(16, (3, 3, 3, 8), (3, 3, 8, 16), (256, 10))
# A stem and two residual blocks. The second halves the image, and has a projection as its shortcut.
_RESNET_KERNELS = (3, 3, 3, 8), *[(3, 3, 8, 8)] * 2, (3, 3, 8, 16), (3, 3, 16, 16), (1, 1, 8, 16)
_RESNET_SHAPES = [shape for k in _RESNET_KERNELS for shape in (k, k[-1:], k[-1:])]
_resnet = functools.partial(_trained, models.resnet_loss, [*_RESNET_SHAPES, (16, 10), (10,)], 8)

# The plain call keeps gamma = 1 for the first two. The others are LOCAL at 1,000.
PROBLEMS = {
    "least-squares": Problem(
        "Least squares", _least_squares, least_squares_loss, 1, references.closed_form, 1024, 30_000
    ),
    "dln": Problem(
        "Linear network", _linear_network, models.squared_error, 1, references.gibbs, 256, 3000
    ),
    "mlp": Problem("MLP", _mlp, classifier_loss, 1000, references.long_run(40_000), 512, 20_000),
    "cnn": Problem("CNN", _cnn, classifier_loss, 1000, references.long_run(40_000), 256, 12_000),
    "transformer": Problem(
        "Transformer",
        _induction,
        induction_loss,
        1000,
        references.long_run(16_000),
        250,
        3000,
        _repeater,
    ),
    "resnet": Problem(
        "ResNet",
        _resnet,
        models.resnet_loss,
        1000,
        references.long_run(20_000),
        256,
        5000,
        reference_seeds=(3, 4),
    ),
}


def prepare(name: str, folder: Path, data_dir: Path | None) -> None:
    """Stores a problem's arrays, so that every part has the same ones and none trains again."""
    if not (path := folder / name / "arrays.msgpack").exists():
        save_arrays(path, jax.device_get(PROBLEMS[name].make(data_dir)))


def load(name: str, folder: Path) -> Arrays:
    stored = load_arrays(folder / name / "arrays.msgpack", None)
    return Arrays(*(in_order(stored[field]) for field in Arrays._fields))


def in_order(stored: dict[str, np.ndarray]) -> list[np.ndarray]:
    """Flax stores a list as a dictionary of its positions."""
    return [stored[str(i)] for i in range(len(stored))]
