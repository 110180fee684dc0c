"""Following each message to the letter, on checkpoints of five kinds of model."""

import collections
import functools
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from jaxtyping import Array
from sklearn.datasets import load_diabetes

import simplicity_jax as sj
from benchmarks.common.classifiers import digits
from benchmarks.common.models import Transformer
from benchmarks.common.options import validation_parser
from benchmarks.common.reports import Report, Results, finish
from benchmarks.common.store import Store
from benchmarks.common.tables import Table, judged

STEPS = (10, 30, 100, 300, 1000, 3000)
STARTS: dict[str, dict[str, Any]] = {
    "the plain call": {},
    "a short SGLD run": {"sampler": sj.samplers.sgld(1e-4), "localization": 100.0, "nbeta": 30.0}
    | {"baseline": "start", "batch_size": 32, "num_steps": 200, "burn_in": 0},
}
OUTCOMES = "at once", "in one step", "in two", "nothing will", "missed"


class Factorising(nn.Module):
    @nn.compact
    def __call__(self, pairs: Array) -> Array:
        return (nn.Embed(30, 5)(pairs[:, 0]) * nn.Embed(30, 5)(pairs[:, 1])).sum(1)


class Attending(nn.Module):
    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        return nn.Dense(6)(Transformer(1, 2, 2)(nn.Embed(6, 12)(tokens)))


class Convolving(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        rows = nn.relu(nn.LayerNorm()(nn.Conv(12, (3,))(x.reshape(-1, 8, 8))))
        return nn.Dense(10)(nn.relu(nn.Conv(12, (3,), 2)(rows)).mean(1))


def problems(seed: int) -> dict[str, tuple[Any, Any, Any]]:
    """A model, its data, and the loss of its outputs."""
    rng, (images, labels) = np.random.default_rng(seed), digits()
    tokens, pairs = rng.integers(6, size=(2000, 4)), rng.integers(30, size=(1500, 2))
    tastes = rng.standard_normal((2, 30, 2))[(0, 1), pairs].prod(1).sum(1)
    likes = np.float32(2 * tastes > rng.logistic(size=len(pairs)))
    x, y = ((a - a.mean(0)) / a.std(0) for a in load_diabetes(return_X_y=True))
    classify = optax.softmax_cross_entropy_with_integer_labels
    narrow: Any = [nn.Dense(8), nn.tanh, nn.Dense(64), nn.sigmoid]
    wide: Any = [nn.Dense(24), nn.gelu, nn.Dense(24), nn.gelu, nn.Dense(1)]
    return {
        "factorisation": (Factorising(), (pairs, likes), optax.sigmoid_binary_cross_entropy),
        "transformer": (
            Attending(),
            (tokens, (tokens == tokens.max(1, keepdims=True)).sum(1)),
            classify,
        ),
        "1-D CNN": (Convolving(), (images[:400], labels[:400]), classify),
        "autoencoder": (nn.Sequential(narrow), (images, images), optax.l2_loss),
        "regression MLP": (nn.Sequential(wide), (x, y[:, None]), optax.l2_loss),
    }


@functools.lru_cache(1)
def train(name: str, seed: int) -> tuple[Any, dict[int, Any], Any]:
    (model, data, error), optimizer = problems(seed)[name], optax.adamw(3e-3)
    data, key = jax.tree.map(jnp.asarray, data), jax.random.key(seed)

    def loss_fn(variables: Any, batch: Any) -> Array:
        return error(model.apply(variables, batch[0]), batch[1])  # type: ignore[no-any-return]

    @jax.jit
    def step(count: int, variables: Any, state: Any) -> Any:
        rows = jax.random.randint(jax.random.fold_in(key, count), (64,), 0, len(data[0]))
        slope = jax.grad(lambda w: loss_fn(w, [x[rows] for x in data]).mean())(variables)
        updates, state = optimizer.update(slope, state, variables)
        return optax.apply_updates(variables, updates), state

    state, checkpoints = optimizer.init(variables := model.init(key, data[0][:1])), dict[int, Any]()
    for count in range(1, STEPS[-1] + 1):
        variables, state = step(count, variables, state)
        checkpoints |= {count: variables} if count in STEPS else {}
    return loss_fn, checkpoints, data


def follow(name: str, step: int, start: str, seed: int) -> Results:
    (loss_fn, checkpoints, data), options, runs = train(name, seed), dict(STARTS[start]), []
    for outcome in OUTCOMES[:3]:
        result = sj.estimate_llc(jax.random.key(seed), loss_fn, checkpoints[step], data, **options)
        advice = re.search(r"Pass (\w+=.*)\.$", result.message)
        runs.append(judged(result) | {"advice": advice and advice[1]})
        if result.ok and not result.regime:
            break
        outcome = "nothing will" if "Nothing will" in result.message else "missed"
        if not advice:
            break
        options |= eval(f"dict({advice[1]})", {"sj": sj})
    print(name, step, start, outcome, [(x["status"], x["regime"], x["advice"]) for x in runs])
    return {"model": name, "step": step, "start": start, "outcome": outcome, "runs": runs}


def tables(results: Results) -> dict[str, Table]:
    counts = collections.Counter((run["start"], run["outcome"]) for run in results["runs"])
    rows = ([start, *(counts[start, outcome] for outcome in OUTCOMES)] for start in STARTS)
    header = ["From", "`ok` and `LOCAL` at once", "In one step", "In two", "Told that nothing will"]
    return {"advice": Table([*header, "Missed"], rows)}


REPORTS = [Report("advice", tables)]


def main(argv: Sequence[str]) -> None:
    arguments = validation_parser("advice", __doc__, seed=3).parse_args(argv)
    store, seed = Store(arguments.out / "advice"), arguments.seed
    runs = [
        store.once(f"{seed}/{name}-{step}-{i}", follow, name, step, start, seed)
        for name in problems(seed)
        for step in STEPS
        for i, start in enumerate(STARTS)
    ]
    finish(REPORTS[0], store, f"advice --seed {seed}", {"runs": runs}, arguments.publish)
