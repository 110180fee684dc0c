"""The LLC of a linear network at finite nbeta, by a Gibbs sampler with no step size or batches."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from simplicity_jax._src.core.checks import Scalar, check_count, check_positive, check_size
from simplicity_jax._src.core.control import is_traced
from simplicity_jax._src.core.keys import check_key
from simplicity_jax._src.core.reporting import warn
from simplicity_jax._src.dln.teachers import INPUT_RANGE
from simplicity_jax._src.llc.judging import statistics
from simplicity_jax._src.llc.localization import Localization, read_localization

Matrix = Float[np.ndarray, "in out"]
_ROUNDED = "Rounding broke the sampler down. Use fewer layers, a lower nbeta or more localization."
_UNSETTLED = "The sweeps have not settled. Raise num_sweeps."


class ExactResult(struct.PyTreeNode):
    """`llc` and its `stderr`, both NaN if rounding broke the sampler down.

    `ok` is false then, and also if the chains drift or disagree.
    """

    llc: Scalar
    stderr: Scalar
    ok: Bool[Array, ""]

    def check(self) -> "ExactResult":
        """Raise `RuntimeError` with the cause unless `ok`."""
        if not np.all(self.ok):
            raise RuntimeError(_UNSETTLED if np.isfinite(self.llc).all() else _ROUNDED)
        return self


def exact_llc(
    key: PRNGKeyArray,
    layers: Sequence[ArrayLike],
    *,
    nbeta: ArrayLike,
    localization: Localization = 1.0,
    num_sweeps: int = 400,
    num_chains: int = 2,
) -> ExactResult:
    """What `estimate_llc` should find at `layers`, on a teacher's regression with endless data.

    Given the other layers, each is Gaussian and is drawn exactly. Other moves change the basis
    between two layers, which keeps their product. It runs on the host in float64; a sweep costs
    a few singular value decompositions per layer.

    Args:
      key: a JAX random key.
      layers: the matrices of x -> x @ layers[0] @ layers[1] @ ...
      nbeta, localization: as for `estimate_llc`; both must be positive.
      num_sweeps: per chain. The first quarter is left out.
      num_chains: the first starts at `layers`, and the others at draws from the prior.

    Example:
      >>> result = sj.dln.exact_llc(jax.random.key(0), [jnp.ones((4, 3))], nbeta=1e4)
      >>> round(float(result.llc), 3)  # one layer is a regular model
      6.0
    """
    seed = jax.random.bits(check_key(key), (4,), jnp.uint32)
    shapes = [np.shape(layer) for layer in layers]
    if {len(s) for s in shapes} != {2} or [s[1] for s in shapes[:-1]] != [s[0] for s in shapes[1:]]:
        raise ValueError(f"layers must be matrices that multiply in order; got shapes {shapes}.")
    sizes = check_count("num_chains", num_chains), check_count("num_sweeps", num_sweeps, minimum=16)
    check_size(24, num_chains=sizes[0], num_sweeps=sizes[1])
    gamma, is_relative = read_localization(localization)
    quantity = check_positive("nbeta", nbeta), check_positive("localization", gamma)
    run = functools.partial(_estimate, *sizes, is_relative)
    given: tuple[Any, ...] = (seed, list(layers), *quantity)
    if is_traced(given):
        like = [jax.ShapeDtypeStruct((), jnp.result_type(kind)) for kind in (float, float, bool)]
        return ExactResult(*jax.pure_callback(run, like, *given, vmap_method="sequential"))
    result = ExactResult(*map(jnp.asarray, run(*given)))
    try:
        return result.check()
    except RuntimeError as problem:
        warn(f"This exact LLC is not reliable. {problem}")
    return result


def _estimate(
    num_chains: int,
    num_sweeps: int,
    is_relative: bool,
    seed: Array,
    layers: list[Array],
    *quantity: float,
) -> list[np.ndarray]:
    rng, origin = np.random.default_rng(np.asarray(seed)), [np.asarray(w, float) for w in layers]
    if not all(np.isfinite(w).all() for w in origin):
        raise ValueError("layers holds NaN or infinity.")
    nbeta, gamma = map(float, quantity)
    if is_relative:  # in units of each layer's size, the product is smaller by all of them
        sizes = [np.sqrt(np.mean(w**2)) for w in origin]
        origin = [w / (size or 1) for w, size in zip(origin, sizes, strict=True)]
        nbeta *= np.prod(sizes) ** 2
    gibbs = _Gibbs(rng, origin, nbeta, gamma)
    with np.errstate(all="ignore"):
        try:
            runs = np.array([gibbs.run(num_sweeps, scattered=i > 0) for i in range(num_chains)])
        except np.linalg.LinAlgError:
            runs = np.full((num_chains, num_sweeps, 2), np.nan)
        expected, realised = np.moveaxis(runs[:, num_sweeps // 4 :], -1, 0)
        llc = expected.mean()
        stderr = statistics.standard_error(expected, 1)
        drift, drift_stderr = statistics.drift(expected, 1)
        # The loss that the drawn weights have must be the one that their distribution promises.
        sound = abs((realised - expected).mean()) <= 6 * np.sqrt(llc / expected.size) + 2e-3 * llc
        settled = abs(drift) <= max(4 * drift_stderr, 0.01 * llc)
        settled &= not statistics.split_rhat(expected, 1) > 1.2 or stderr < 0.01 * llc
    estimate = np.where(sound, [llc, stderr], np.nan).astype(jnp.result_type(float))
    return [estimate[0], estimate[1], np.asarray(sound & settled)]


class _Gibbs:
    """Samples exp(-weight |product - target|^2 - gamma/2 |layers - origin|^2)."""

    def __init__(
        self, rng: np.random.Generator, origin: list[Matrix], nbeta: float, gamma: float
    ) -> None:
        self.rng, self.origin, self.gamma = rng, origin, gamma
        self.target = functools.reduce(np.matmul, origin)
        self.weight = nbeta * INPUT_RANGE**2 / 3 / self.target.shape[1]

    def run(self, num_sweeps: int, scattered: bool) -> list[tuple[float, float]]:
        spread = scattered / np.sqrt(self.gamma)
        layers = [w + spread * self.rng.standard_normal(w.shape) for w in self.origin]
        return [self._sweep(layers) for _ in range(num_sweeps)]

    def _sweep(self, layers: list[Matrix]) -> tuple[float, float]:
        """nbeta L: its mean given the other layers, which has less noise, and its value."""
        for k in range(len(layers) - 1):
            self._shear(layers, k)
            self._rescale(layers, k)
        after = [np.eye(self.target.shape[1])]
        for layer in layers[:0:-1]:
            after.insert(0, layer @ after[0])
        before, expected = np.eye(len(self.target)), 0.0
        for k in range(len(layers)):
            layers[k], energy = self._draw_layer(before, self.origin[k], after[k])
            before, expected = before @ layers[k], expected + energy / len(layers)
        return expected, self.weight * np.sum((before - self.target) ** 2)

    def _draw_layer(self, before: Matrix, origin: Matrix, after: Matrix) -> tuple[Matrix, float]:
        """In the singular bases of what comes before and after, its entries are independent."""
        inputs, s, rows = np.linalg.svd(before, full_matrices=False)
        columns, t, outputs = np.linalg.svd(after, full_matrices=False)
        gain, wanted = np.outer(s, t), inputs.T @ self.target @ outputs.T
        precision = 2 * self.weight * gain**2 + self.gamma
        # A draw from the prior, with the part that the loss sees drawn again.
        free = origin + self.rng.standard_normal(origin.shape) / np.sqrt(self.gamma)
        pull = 2 * self.weight * gain * wanted + self.gamma * (rows @ origin @ columns)
        drawn = pull / precision + self.rng.standard_normal(gain.shape) / np.sqrt(precision)
        layer = free + rows.T @ (drawn - rows @ free @ columns) @ columns.T
        unreachable = np.sum((self.target - inputs @ wanted @ outputs) ** 2)
        missed = np.sum((gain * pull / precision - wanted) ** 2 + gain**2 / precision)
        return layer, self.weight * (unreachable + missed)

    def _shear(self, layers: list[Matrix], k: int) -> None:
        """Adds a mix of half the hidden units to the others. Its distribution is Gaussian."""
        first, second = layers[k : k + 2]
        some, others = np.array_split(self.rng.permutation(len(second)), 2)
        source, sink = first[:, some], second[others]
        slope = source.T @ (first - self.origin[k])[:, others]
        slope -= (second - self.origin[k + 1])[some] @ sink.T
        (a, left), (b, right) = np.linalg.eigh(source.T @ source), np.linalg.eigh(sink @ sink.T)
        stiffness = a[:, None] + b
        stiffness[stiffness <= 1e-9 * stiffness.max(initial=0)] = np.inf  # those move nothing
        noise = self.rng.standard_normal(stiffness.shape) / np.sqrt(self.gamma * stiffness)
        mix = left @ (noise - left.T @ slope @ right / stiffness) @ right.T
        first[:, others] += source @ mix
        second[some] -= mix @ sink

    def _rescale(self, layers: list[Matrix], k: int) -> None:
        """A Metropolis step on each hidden unit's scale."""
        first, second = layers[k : k + 2]
        size = np.sum(self.origin[k] ** 2, 0) + np.sum(self.origin[k + 1] ** 2, 1)
        reach = 2 / np.sqrt(self.gamma * size + len(first) + second.shape[1])
        scale = np.exp(reach * self.rng.standard_normal(len(size)))

        def prior(scale: np.ndarray) -> np.ndarray:
            into = np.sum((first * scale - self.origin[k]) ** 2, 0)
            out_of = np.sum((second / scale[:, None] - self.origin[k + 1]) ** 2, 1)
            return self.gamma / 2 * (into + out_of)

        log_jacobian = (len(first) - second.shape[1]) * np.log(scale)
        log_ratio = prior(np.ones_like(scale)) - prior(scale) + log_jacobian
        scale = np.where(np.log(self.rng.random(len(scale))) < log_ratio, scale, 1)
        first *= scale
        second /= scale[:, None]
