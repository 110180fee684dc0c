"""Problems off the well-scaled path, each with an answer that owes nothing to `estimate_llc`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optax
import scipy.optimize
from jax.flatten_util import ravel_pytree
from sklearn import datasets

import simplicity_jax as sj
from benchmarks.common.exact import quadrature, squared_error

_DECAY = 1e-3  # inside a classifier's loss, so that separable data has a minimum


class Problem(NamedTuple):
    loss_fn: Callable[..., Any]
    params: Any
    data: Any
    answer: Callable[[], tuple[float, float]]  # the LLC at the default nbeta, and its error
    localization: float = 1.0


def default_nbeta(n: int) -> float:
    return n / np.log(n)


def least_squares(x: np.ndarray, y: np.ndarray, constant: float = 0.0) -> Problem:
    """The answer is for the float32 data that the library sees."""
    x, y = x.astype(np.float32).astype(float), y.astype(np.float32).astype(float)
    stiffness = default_nbeta(len(x)) * np.linalg.svd(x, compute_uv=False) ** 2 / len(x)
    llc, optimum = np.sum(stiffness / (2 * (stiffness + 1))), np.linalg.lstsq(x, y)[0]
    return Problem(_shifted_error, optimum, (x, y, np.full(len(x), constant)), lambda: (llc, 0.0))


def _shifted_error(w: Any, batch: Any) -> Any:
    return squared_error(w, batch) + batch[2]


def features(
    scales: Any, *, rotate: bool = False, mean: float = 0.0, tails: str = "normal", **targets: float
) -> Problem:
    """4,000 rows. Every feature matters equally to the target, whose `noise` defaults to 1."""
    rng, shape = np.random.default_rng(len(scales)), (4000, len(scales))
    plain = {
        "normal": rng.standard_normal(shape),
        "student": rng.standard_t(3, shape),
        "lognormal": rng.lognormal(size=shape),
    }[tails]
    errors = rng.standard_normal(4000) if tails == "normal" else rng.standard_t(3, 4000)
    y = plain @ rng.standard_normal(shape[1]) + targets.get("noise", 1.0) * errors
    x = plain * scales + mean
    if rotate:
        x = x @ np.linalg.qr(rng.standard_normal((shape[1],) * 2))[0]
    return least_squares(x, y, targets.get("constant", 0.0))


def stiff(size: int, count: int = 0, factor: float = 1.0) -> np.ndarray:
    return np.where(np.arange(size) < count, factor, 1.0)


def graded(size: int, condition: float) -> np.ndarray:
    return np.geomspace(condition**0.5, 1, size)


def raw(name: str, **options: Any) -> tuple[np.ndarray, np.ndarray]:
    return getattr(datasets, f"load_{name}")(return_X_y=True, **options)


def _forward(layers: Any, x: Any, activation: Callable[[Any], Any]) -> Any:
    for kernel, bias in layers[:-1]:
        x = activation(x @ kernel + bias)
    return x @ layers[-1][0] + layers[-1][1]


def _classifier_loss(layers: Any, batch: Any) -> Any:
    logits = _forward(layers, batch[0], jax.nn.relu)
    if logits.shape[1] == 1:
        logits = jnp.pad(logits, ((0, 0), (1, 0)))
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch[1])
    return losses + _DECAY * optax.tree.norm(layers, squared=True)


def _tanh_loss(layers: Any, batch: Any) -> Any:
    return (_forward(layers, batch[0], jnp.tanh)[:, 0] - batch[1]) ** 2 / 2


def fitted(loss_fn: Callable[..., Any], data: Any, widths: list[int], gamma: float) -> Problem:
    """A model fitted in float64. Its answer is from NumPyro's NUTS with a dense mass."""
    rng, nbeta = np.random.default_rng(0), default_nbeta(len(data[0]))
    shapes = list(zip([data[0].shape[1], *widths], widths, strict=False))
    layers = [(rng.standard_normal(s) * 0.3 * (len(widths) > 1), np.zeros(s[1])) for s in shapes]
    with jax.enable_x64():
        (start, unravel), wide = ravel_pytree(layers), jax.tree.map(np.copy, data)

        def loss(w: Any) -> Any:
            return loss_fn(unravel(w), wide).mean()

        fit = jax.jit(jax.value_and_grad(loss))
        optimum = scipy.optimize.minimize(fit, start, jac=True, method="BFGS", tol=1e-9).x
        params = jax.device_get(unravel(optimum))

    def answer() -> tuple[float, float]:
        def potential(w: Any) -> Any:
            return nbeta * loss(w) + gamma / 2 * jnp.sum((w - optimum) ** 2)

        kernel = numpyro.infer.NUTS(potential_fn=potential, dense_mass=True, max_tree_depth=8)
        lengths = {"num_warmup": 1500, "num_samples": 12_000, "progress_bar": False}
        with jax.enable_x64():
            chain = numpyro.infer.MCMC(kernel, **lengths)
            chain.run(jax.random.key(0), init_params=optimum)
            excess = np.asarray(nbeta * (jax.lax.map(loss, chain.get_samples()) - loss(optimum)))
        size = numpyro.diagnostics.effective_sample_size(excess[None])
        return excess.mean(), excess.std() / np.sqrt(size)

    return Problem(loss_fn, params, data, answer, gamma)


def classifier(x: np.ndarray, y: np.ndarray, widths: list[int], gamma: float = 1.0) -> Problem:
    return fitted(_classifier_loss, (x, y.astype(np.int32)), widths, gamma)


def logistic(size: int, mean: float = 0.0, standardised: str = "") -> Problem:
    if standardised:
        x, y = raw(standardised)
        return classifier((x - x.mean(0)) / x.std(0), y, [1])
    rng = np.random.default_rng(size)
    x = rng.standard_normal((3000, size))
    return classifier(x + mean, x @ rng.standard_normal(size) > rng.logistic(size=3000), [1])


def tanh_network(inputs: int, hidden: int, gamma: float) -> Problem:
    rng = np.random.default_rng(hidden)
    x = rng.standard_normal((500, inputs))
    y = np.tanh(x @ rng.standard_normal((inputs, hidden))).sum(1) + rng.standard_normal(500) / 100
    return fitted(_tanh_loss, (x, y), [hidden, 1], gamma)


def polynomial(fn: Callable[..., Any], *origin: float) -> Problem:
    """The loss x^2 fn(weights), on 1,000 draws of x ~ 2 N(0, 1)."""
    x, start = 2 * np.random.default_rng(0).standard_normal(1000), np.array(origin, float)

    def answer() -> tuple[float, float]:
        return quadrature(lambda w: np.mean(x**2) * fn(*w), start, default_nbeta(1000)), 0.0

    return Problem(lambda w, x: x**2 * fn(*w), start, x, answer)


def teacher(seed: tuple[int, int], family: str, size_class: str) -> Problem:
    drawn, n = sj.dln.make_teacher(seed, family, size_class), 10**5
    loss_fn, data = drawn.regression(jax.random.key(0), n)

    def answer() -> tuple[float, float]:
        found = sj.dln.exact_llc(jax.random.key(0), drawn.layers, nbeta=default_nbeta(n)).check()
        return float(found.llc), float(found.stderr)

    return Problem(loss_fn, drawn.layers, data, answer)


_of = functools.partial
Half = dict[str, Callable[[], Problem]]

TUNING: Half = {
    "well scaled": _of(features, stiff(20)),
    "one feature times 1e4": _of(features, stiff(20, 1, 1e4)),
    "every feature plus 1,000": _of(features, stiff(20), mean=1000),
    "half times 1,000, rotated": _of(features, stiff(20, 10, 1000), rotate=True),
    "condition 1e4": _of(features, graded(20, 1e4)),
    "condition 1e8, rotated": _of(features, graded(20, 1e8), rotate=True),
    "300 features plus 100": _of(features, stiff(300), mean=100),
    "300 features, condition 1e3, rotated": _of(features, graded(300, 1e3), rotate=True),
    "Student tails": _of(features, stiff(20), tails="student"),
    "target noise 100": _of(features, stiff(20), noise=100),
    "target noise 1e4": _of(features, stiff(20), noise=1e4),
    "raw breast cancer": lambda: least_squares(*raw("breast_cancer")),
    "logistic": _of(logistic, 10),
    "logistic, breast cancer": _of(logistic, 30, standardised="breast_cancer"),
    "softmax, raw iris": lambda: classifier(*raw("iris"), [3]),
    "tanh 2-3-1": _of(tanh_network, 2, 3, 10.0),
    "a^2 b^6": _of(polynomial, lambda a, b: a**2 * b**6, 0, 0),
    "a^2 b^2": _of(polynomial, lambda a, b: a**2 * b**2, 0, 0),
    "a^2 + b^4": _of(polynomial, lambda a, b: a**2 + b**4, 0, 0),
    "(ab - 1)^2 at (1, 1)": _of(polynomial, lambda a, b: (a * b - 1) ** 2, 1, 1),
    "deepest 1k (0, 0)": _of(teacher, (0, 0), "deepest", "1k"),
    "paper 1k (0, 1)": _of(teacher, (0, 1), "paper", "1k"),
    "paper 10k (2, 3)": _of(teacher, (2, 3), "paper", "10k"),
    "paper 10k (2, 4)": _of(teacher, (2, 4), "paper", "10k"),
    "condition 1e10": _of(features, graded(20, 1e10)),
    "condition 1e10, rotated": _of(features, graded(20, 1e10), rotate=True),
    "50 features, condition 1e6, rotated": _of(features, graded(50, 1e6), rotate=True),
    "three times 1,000, all plus 100": _of(features, stiff(20, 3, 1000), mean=100),
    "500 features, five times 300, rotated": _of(features, stiff(500, 5, 300), rotate=True),
    "200 features, condition 1e4": _of(features, graded(200, 1e4)),
    "lognormal tails": _of(features, stiff(20), tails="lognormal"),
    "a constant of 1e4": _of(features, stiff(20), constant=1e4),
    "a constant of 1e7": _of(features, stiff(20), constant=1e7),
    "raw wine": lambda: least_squares(*raw("wine")),
    "raw diabetes": lambda: least_squares(*raw("diabetes", scaled=False)),
    "raw digits": lambda: least_squares(*raw("digits")),
    "logistic, features plus 30": _of(logistic, 15, mean=30),
    "logistic, raw breast cancer": lambda: classifier(*raw("breast_cancer"), [1]),
    "softmax, raw wine": lambda: classifier(*raw("wine"), [3], 10.0),
    "tanh 4-4-1": _of(tanh_network, 4, 4, 10.0),
    "ReLU 4-6-3, raw iris": lambda: classifier(*raw("iris"), [6, 3], 10.0),
    "a^2 b^4": _of(polynomial, lambda a, b: a**2 * b**4, 0, 0),
    "a^4 + b^6": _of(polynomial, lambda a, b: a**4 + b**6, 0, 0),
    "(ab - 1)^2 at (4, 1/4)": _of(polynomial, lambda a, b: (a * b - 1) ** 2, 4, 0.25),
    "deepest 1k (5, 0)": _of(teacher, (5, 0), "deepest", "1k"),
    "smooth 1k (5, 1)": _of(teacher, (5, 1), "smooth", "1k"),
    "paper 1k (5, 2)": _of(teacher, (5, 2), "paper", "1k"),
    "paper 10k (5, 3)": _of(teacher, (5, 3), "paper", "10k"),
}
REPORTING: Half = {
    "30 features, condition 1e10": _of(features, graded(30, 1e10)),
    "12 features, condition 1e10, rotated": _of(features, graded(12, 1e10), rotate=True),
    "60 features, condition 1e5, rotated": _of(features, graded(60, 1e5), rotate=True),
    "two times 3,000, all plus 300": _of(features, stiff(25, 2, 3000), mean=300),
    "400 features, eight times 100, rotated": _of(features, stiff(400, 8, 100), rotate=True),
    "150 features, condition 1e5": _of(features, graded(150, 1e5)),
    "120 features, condition 1e3, rotated": _of(features, graded(120, 1e3), rotate=True),
    "lognormal tails, condition 100": _of(features, graded(15, 100), tails="lognormal"),
    "Student tails, features plus 10": _of(features, stiff(40), tails="student", mean=10),
    "a constant of 1e5": _of(features, stiff(16), constant=1e5),
    "target noise 3,000": _of(features, stiff(16), noise=3000),
    "raw iris": lambda: least_squares(*raw("iris")),
    "raw Linnerud": lambda: least_squares(raw("linnerud")[0], raw("linnerud")[1][:, 0]),
    "logistic, features plus 10": _of(logistic, 25, mean=10),
    "logistic, raw diabetes": lambda: classifier(
        raw("diabetes", scaled=False)[0], raw("diabetes")[1] > 140, [1]
    ),
    "tanh 3-5-1": _of(tanh_network, 3, 5, 10.0),
    "ReLU 4-4-3, raw iris": lambda: classifier(*raw("iris"), [4, 3], 30.0),
    "a^4 b^4": _of(polynomial, lambda a, b: a**4 * b**4, 0, 0),
    "a^2 + b^6": _of(polynomial, lambda a, b: a**2 + b**6, 0, 0),
    "(ab - 2)^2 at (1, 2)": _of(polynomial, lambda a, b: (a * b - 2) ** 2, 1, 2),
    "deepest 1k (8, 0)": _of(teacher, (8, 0), "deepest", "1k"),
    "smooth 1k (8, 1)": _of(teacher, (8, 1), "smooth", "1k"),
    "paper 1k (8, 2)": _of(teacher, (8, 2), "paper", "1k"),
    "paper 10k (8, 3)": _of(teacher, (8, 3), "paper", "10k"),
}
