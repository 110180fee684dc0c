"""How far each sampler's estimate moves when two layers are rescaled by 10 and 1/10.

The function and the true LLC stay. The localization does not rescale with the layers, so the
quantity being estimated moves a little too; NUTS shows by how much.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

import simplicity_jax as sj
from benchmarks.common.options import validation_parser
from benchmarks.common.reports import Report, Results, finish
from benchmarks.common.store import Store
from benchmarks.common.tables import Table, brief, show

SLOPES = {"linear": 1.0, "ReLU": 0.0}
SAMPLERS: dict[str, Any] = {
    "nuts": sj.samplers.nuts,
    "default": sj.samplers.adaptive,
    "sgld": sj.samplers.sgld,
    "rmsprop_sgld": sj.samplers.rmsprop_sgld,
    "underdamped": sj.samplers.underdamped,
    "sgnht": sj.samplers.sgnht,
}
SELF_TUNING = ("nuts", "default")
STEP_SIZE, NBETA = 1e-5, 1000.0


def network(slope: Any, layers: Any, x: Float[Array, "n 4"]) -> Float[Array, "n 3"]:
    return jax.nn.leaky_relu(x @ layers[0], slope) @ layers[1]


def loss_fn(slope: Any, layers: Any, batch: Any) -> Float[Array, " n"]:
    return jnp.mean((network(slope, layers, batch[0]) - batch[1]) ** 2, axis=1)


def estimate(slope: float, name: str, scale: float, step_size: float, seed: int) -> dict[str, Any]:
    keys = jax.random.split(jax.random.key(0), 3)
    layers = [jax.random.normal(keys[0], (4, 5)) / 2, jax.random.normal(keys[1], (5, 3)) / 2]
    x = jax.random.normal(keys[2], (200, 4))
    result = sj.estimate_llc(
        jax.random.key(seed),
        jax.tree_util.Partial(loss_fn, slope),
        [layers[0] * scale, layers[1] / scale],
        (x, network(slope, layers, x)),
        nbeta=NBETA,
        localization=1.0,
        sampler=SAMPLERS[name](*([] if name in SELF_TUNING else [step_size])),
        num_steps=600 if name == "nuts" else 10_000,
        progress=False,
    )
    return brief(result)


def measure(store: Store, kind: str, name: str, seed: int) -> Results:
    cases = [(1.0, STEP_SIZE), (10.0, STEP_SIZE), (10.0, STEP_SIZE / 100)]
    runs = [
        store.once(f"{kind}-{name}-{i}-{seed}", estimate, SLOPES[kind], name, *case, seed)
        for i, case in enumerate(cases[: 2 if name in SELF_TUNING else 3])
    ]
    print(f"{kind}, {name}:", "; ".join(map(show, runs)), flush=True)
    return {"network": kind, "sampler": name, "runs": runs}


def tables(results: Results) -> dict[str, Table]:
    header = ["Network", "Sampler", "As drawn", "Rescaled", "Rescaled, step / 100"]
    rows = ([x["network"], x["sampler"], *map(show, x["runs"]), ""] for x in results["rows"])
    return {"rescaling": Table(header, (row[: len(header)] for row in rows))}


REPORTS = [Report("rescaling", tables)]


def main(argv: Sequence[str]) -> None:
    arguments = validation_parser("rescaling", __doc__).parse_args(argv)
    store, seed = Store(arguments.out / "llc_rescaling"), arguments.seed
    rows = [measure(store, kind, name, seed) for kind in SLOPES for name in SAMPLERS]
    finish(REPORTS[0], store, f"rescaling --seed {seed}", {"rows": rows}, arguments.publish)
