"""Random deep linear networks to validate against, and their regression problem."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from simplicity_jax._src.core.backend import unfused
from simplicity_jax._src.core.checks import check_choice, check_count, check_size
from simplicity_jax._src.core.keys import check_key
from simplicity_jax._src.dln.theory import check_widths, jacobian_bound, learning_coefficient

FAMILIES = ("deepest", "smooth", "paper")
_MAX_DRAWS = 20_000
_MAX_STORED_BYTES = 2**27
INPUT_RANGE = 10.0

Layers = Sequence[Float[Array, "in out"]]


class SizeClass(NamedTuple):
    """A row of the protocol of Lau et al., arXiv 2308.12108."""

    depths: tuple[int, int]
    widths: tuple[int, int]
    step_size: float
    num_steps: int
    n: int


CLASSES = {
    "1k": SizeClass((2, 5), (5, 50), 5e-7, 10_000, 10**5),
    "10k": SizeClass((2, 10), (5, 100), 5e-7, 10_000, 10**5),
    "100k": SizeClass((2, 10), (50, 500), 1e-7, 50_000, 10**6),
    "1M": SizeClass((2, 20), (100, 1000), 2e-8, 50_000, 10**6),
    "10M": SizeClass((2, 20), (500, 2000), 2e-8, 50_000, 10**6),
    "100M": SizeClass((2, 40), (500, 3000), 2e-8, 50_000, 10**6),
}


@dataclasses.dataclass(frozen=True, eq=False)
class Teacher:
    """The network x -> x @ layers[0] @ layers[1] @ ..., with ranks known from its construction."""

    family: str
    widths: tuple[int, ...]
    layer_ranks: tuple[int, ...]
    layers: Layers = dataclasses.field(repr=False)

    @property
    def rank(self) -> int:
        return min(self.layer_ranks)

    @property
    def theory(self) -> Fraction:
        """The local learning coefficient if the family is certified, else a lower bound on it."""
        aoyagi, _ = learning_coefficient(self.widths, self.rank)
        return max(aoyagi, jacobian_bound(self.widths, self.layer_ranks))

    def regression(self, key: PRNGKeyArray, n: int) -> tuple[Callable[..., Array], Any]:
        """`loss_fn` and `data` for `estimate_llc`, with `layers` as its `params`.

        Inputs are uniform on [-10, 10], targets noiseless, and the squared error is averaged over
        outputs. Data past 128 MB is only the examples' indices, which `loss_fn` turns into the
        same examples.
        """
        check_size(30, n=check_count("n", n))
        key, indices = check_key(key), jnp.arange(n)
        product = _product(self.layers)
        if 4 * n * (self.widths[0] + self.widths[-1]) <= _MAX_STORED_BYTES:
            return squared_error, _examples(key, product, indices)
        return jax.tree_util.Partial(_error_at_indices, key, product), indices

    def population(self) -> tuple[Callable[..., Array], Float[Array, "1 in out"]]:
        """As `regression`, for the loss over all inputs. Pass `nbeta` to `estimate_llc`.

        The inputs' covariance gives that loss and its gradient exactly, at the cost of a batch
        as small as the narrowest width. `data` is one example: the true map.
        """
        return population_error, _product(self.layers)[None]


def make_teacher(
    seed: int | Sequence[int],
    family: str = "deepest",
    size_class: str = "1k",
    *,
    widths: Sequence[int] | None = None,
) -> Teacher:
    """Draw a teacher.

    Args:
      seed: for `numpy.random.default_rng`.
      family: "deepest": every layer has the same rank, unit singular values, and is aligned
        with the next. "paper": Xavier-normal layers, each cut to a random rank with probability
        1/2. "smooth": those "paper" teachers with at most one cut layer whose Jacobian bound
        equals Aoyagi's value. Aoyagi's value is certain to be the local one except for "paper".
      size_class: "1k", "10k", "100k", "1M", "10M" or "100M", to draw depth and widths from.
      widths: fixed widths, the input included, in place of a size class.

    Example:
      >>> teacher = sj.dln.make_teacher(0, "smooth", widths=[10, 41, 27])
      >>> teacher.theory == sj.dln.learning_coefficient(teacher.widths, teacher.rank)[0]
      True
    """
    rng = np.random.default_rng(seed)
    shape, ranks = draw_shape(rng, family, size_class, widths)
    if family == "deepest":
        return Teacher(family, shape, ranks, aligned_layers(rng, shape, ranks[0]))
    return Teacher(family, shape, ranks, _xavier_layers(rng, shape, ranks))


def draw_shape(
    rng: np.random.Generator, family: str, size_class: str, widths: Sequence[int] | None
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A teacher's widths and the ranks of its layers."""
    check_choice("family", family, FAMILIES)
    check_choice("size_class", size_class, CLASSES)
    check_size(10, widths=0 if widths is None else len(widths))
    size = CLASSES[size_class]
    for _ in range(_MAX_DRAWS):
        depth = rng.integers(*size.depths, endpoint=True)
        drawn = rng.integers(*size.widths, depth + 1, endpoint=True).tolist()
        shape = check_widths(drawn if widths is None else widths)
        check_size(32, weights=count_weights(shape))
        full = [min(pair) for pair in itertools.pairwise(shape)]
        if family == "deepest":
            return shape, (int(rng.integers(min(shape), endpoint=True)),) * len(full)
        ranks = tuple(
            int(rng.integers(r, endpoint=True)) if rng.random() < 0.5 else r for r in full
        )
        if family == "paper" or _is_smooth(shape, ranks, full):
            return shape, ranks
    raise ValueError("No smooth teacher was found for these widths. Use fewer layers.")


def count_weights(widths: Sequence[int]) -> int:
    return sum(a * b for a, b in itertools.pairwise(widths))


def population_error(layers: Layers, targets: Float[Array, "1 in out"]) -> Float[Array, " 1"]:
    # Multiplied outwards from the narrowest width, every partial product stays that narrow.
    widths = [len(layer) for layer in layers] + [targets.shape[2]]
    waist = widths.index(min(widths))
    before = [functools.reduce(lambda a, b: unfused(b @ a), layers[:waist][::-1])] if waist else []
    after = [functools.reduce(_times, layers[waist:])] if waist < len(layers) else []
    error = functools.reduce(_times, before + after) - targets
    return INPUT_RANGE**2 / 3 * jnp.sum(error**2, (1, 2)) / widths[-1]


def squared_error(layers: Layers, batch: tuple[Array, Array]) -> Float[Array, " batch"]:
    inputs, targets = batch
    return jnp.mean((functools.reduce(_times, layers, inputs) - targets) ** 2, axis=-1)


def _times(left: Array, right: Array) -> Array:
    return unfused(left @ right)


def _is_smooth(widths: Sequence[int], ranks: Sequence[int], full: Sequence[int]) -> bool:
    cut = sum(rank < most for rank, most in zip(ranks, full, strict=True))
    return cut <= 1 and jacobian_bound(widths, ranks) == learning_coefficient(widths, min(ranks))[0]


def aligned_layers(rng: np.random.Generator, widths: Sequence[int], rank: int) -> Layers:
    frames = [np.linalg.qr(rng.standard_normal((w, rank), np.float32))[0] for w in widths]
    return [jax.device_put(a @ b.T) for a, b in itertools.pairwise(frames)]


def _xavier_layers(rng: np.random.Generator, widths: Sequence[int], ranks: Sequence[int]) -> Layers:
    layers = []
    for shape, rank in zip(itertools.pairwise(widths), ranks, strict=True):
        layer = rng.standard_normal(shape, np.float32) * (2 / sum(shape)) ** 0.5
        if rank < min(shape):
            layer[rank:] = 0
        layers.append(jax.device_put(layer))
    return layers


@jax.jit
def _product(layers: Layers) -> Float[Array, "in out"]:
    return functools.reduce(functools.partial(jnp.matmul, precision="highest"), layers)


@jax.jit
def _examples(
    key: PRNGKeyArray, product: Float[Array, "in out"], indices: Int[Array, " batch"]
) -> tuple[Float[Array, "batch in"], Float[Array, "batch out"]]:
    def example(index: Array) -> Array:
        row_key = jax.random.fold_in(key, index)
        return jax.random.uniform(
            row_key, product.shape[:1], jnp.float32, -INPUT_RANGE, INPUT_RANGE
        )

    inputs = jax.vmap(example)(indices)
    return inputs, jnp.matmul(inputs, product, precision="highest")


def _error_at_indices(
    key: PRNGKeyArray, product: Array, layers: Layers, indices: Int[Array, " batch"]
) -> Float[Array, " batch"]:
    return squared_error(layers, _examples(key, product, indices))
