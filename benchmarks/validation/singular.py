"""Singular models that are not linear: the default sampler against NUTS, and against lambda."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

import simplicity_jax as sj
from benchmarks.common.options import validation_parser
from benchmarks.common.reports import Report, Results, finish
from benchmarks.common.store import Store
from benchmarks.common.tables import Table, brief, number, show

FEATURES, N = 6, 5000
# Corners, their length and bias, the bias of a zero column, and lambda: Chen, Lau, Mendel, Wei and
# Murfet, arXiv 2310.06301. Any negative bias will do; near zero the chains would find "plus".
POLYGONS = {
    "5-gon": (5, 1.17046, -0.28230, -4.0, 7.0),
    "5-gon, plus": (5, 1.17046, -0.28230, 1 / 12, 8.5),
    "6-gon": (6, 1.32053, -0.61814, 0.0, 8.5),
}
Toy = tuple[Float[Array, "2 feature"], Float[Array, " feature"]]


class Case(NamedTuple):
    name: str
    limit: float
    examples: str
    problem: tuple[Callable[..., Array], Any, Any]
    nbeta: float
    localization: float


def polygon(name: str) -> Toy:
    corners, length, bias, idle_bias, _ = POLYGONS[name]
    angles, used = 2 * np.pi * np.arange(FEATURES) / corners, np.arange(FEATURES) < corners
    columns = length * used * np.stack([np.cos(angles), np.sin(angles)])
    return jnp.asarray(columns), jnp.where(used, bias, idle_bias)


def toy_loss(params: Toy, x: Float[Array, "batch feature"]) -> Float[Array, " batch"]:
    columns, bias = params
    return jnp.sum((x - jax.nn.relu(x @ (columns.T @ columns) + bias)) ** 2, axis=1)


def toy_population_loss(params: Toy, _: Array) -> Float[Array, ""]:
    """Exact: on each side of its kink a term is quadratic in mu, so two Gauss points do."""
    gram, bias = params[0].T @ params[0], params[1]
    kink = jax.lax.stop_gradient(jnp.clip(jnp.nan_to_num(-bias / gram), 0, 1))
    starts, sizes = jnp.stack([0 * kink, kink]), jnp.stack([kink, 1 - kink])
    mu = starts + sizes * (0.5 + np.array([-1, 1]).reshape(2, 1, 1, 1) / 12**0.5)
    errors = mu * np.eye(FEATURES) - jax.nn.relu(mu * gram + bias)
    return jnp.sum(sizes / 2 * errors**2) / FEATURES


def tanh_loss(w: Float[Array, "2 unit"], x: Float[Array, " batch"]) -> Float[Array, " batch"]:
    return (jnp.tanh(x[:, None] * w[1]) @ w[0]) ** 2 / 2


def cases(seed: int) -> Iterator[Case]:
    rng = np.random.default_rng(seed)
    x = rng.random((N, 1)) * np.eye(FEATURES)[rng.integers(FEATURES, size=N)]
    for name, (*_, limit) in POLYGONS.items():
        yield Case(name, limit, f"{N:,}", (toy_loss, polygon(name), x), N / math.log(N), 3.0)
        for nbeta in (1e4, 1e5):
            problem = toy_population_loss, polygon(name), np.zeros(1)
            yield Case(name, limit, "all", problem, nbeta, 3.0)
    inputs = rng.uniform(-2, 2, 100)
    for units in (2, 4):
        root = math.isqrt(units)
        limit = (units + root**2 + root) / (4 * root + 2)  # Aoyagi and Watanabe
        for nbeta in (100 / math.log(100), 1e3, 1e5):
            network = tanh_loss, jnp.zeros((2, units)), inputs
            yield Case(f"tanh, {units} units", limit, "100", network, nbeta, 1.0)


def measure(case: Case, seed: int) -> Results:
    def run(**options: Any) -> Results:
        quantity: Any = {"nbeta": case.nbeta, "localization": case.localization, "progress": False}
        key, (loss_fn, params, data) = jax.random.key(seed), case.problem
        return brief(sj.estimate_llc(key, loss_fn, params, data, **quantity, **options))

    nuts = sj.samplers.nuts(target_acceptance=0.95)
    runs = {
        "nuts": run(sampler=nuts, num_steps=2000, burn_in=500),
        "default": run(num_steps=40_000),
    }
    return {name: getattr(case, name) for name in ("name", "limit", "examples", "nbeta")} | runs


def tables(results: Results) -> dict[str, Table]:
    def row(found: Results) -> list[str]:
        nuts, default = found["nuts"], found["default"]
        error = np.hypot(number(nuts["stderr"]), number(default["stderr"]))
        gap = (number(default["llc"]) - number(nuts["llc"])) / error
        settings = found["name"], found["examples"], f"{found['nbeta']:,.0f}"
        return [*settings, show(nuts), show(default), f"{gap:+.1f} s.e.", f"{found['limit']:.3g}"]

    header = ["Model", "Examples", "nbeta", "NUTS", "Default", "Difference", "λ"]
    return {"singular": Table(header, map(row, results["cases"]))}


REPORTS = [Report("singular", tables)]


def main(argv: Sequence[str]) -> None:
    arguments = validation_parser("singular", __doc__, seed=3).parse_args(argv)
    store, seed = Store(arguments.out / "singular" / str(arguments.seed)), arguments.seed
    found = [store.once(f"{x.name} at {x.nbeta:.0f}", measure, x, seed) for x in cases(seed)]
    finish(REPORTS[0], store, f"singular --seed {seed}", {"cases": found}, arguments.publish)
