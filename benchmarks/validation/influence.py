"""How well self-influence finds labels of the digits that were flipped on purpose."""

import functools
from collections.abc import Sequence

import jax
import numpy as np
from sklearn.metrics import roc_auc_score

import simplicity_jax as sj
from benchmarks.common import classifiers
from benchmarks.common.options import validation_parser
from benchmarks.common.reports import Report, Results, finish
from benchmarks.common.store import Store
from benchmarks.common.tables import Table, brief

NUM_FLIPPED = 90


def measure(seed: int) -> Results:
    rng = np.random.default_rng(seed)
    images, labels = map(np.array, classifiers.digits())
    flipped = rng.permutation(len(labels)) < NUM_FLIPPED
    labels[flipped] = (labels[flipped] + rng.integers(1, 10, NUM_FLIPPED)) % 10
    data = jax.device_put((images, labels))
    layers = classifiers.train_classifier(seed, data, (64,))
    losses = functools.partial(classifiers.cross_entropy, batch=data)
    result = sj.estimate_llc(
        jax.random.key(seed),
        classifiers.cross_entropy,
        layers,
        data,
        localization=100.0,
        num_steps=2000,
        observables={"losses": losses},
        thin=4,
    )
    draws = result.observables["losses"]
    scores = {
        "self-influence": -np.diag(sj.influence(draws, draws)),
        "loss at w*": np.asarray(losses(layers)),
    }
    fitted = np.asarray(classifiers.logits(layers, data[0]).argmax(1) == labels)
    found = {
        name: {
            "auroc": float(roc_auc_score(flipped, x)),
            "found": int(flipped[np.argsort(x)[-NUM_FLIPPED:]].sum()),
        }
        for name, x in scores.items()
    }
    return {"estimate": brief(result), "fitted": int(fitted[flipped].sum()), "scores": found}


def tables(results: Results) -> dict[str, Table]:
    rows = ([name, f"{x['auroc']:.3f}", x["found"]] for name, x in results["scores"].items())
    return {"influence": Table(["Score", "AUROC", f"Flipped among the top {NUM_FLIPPED}"], rows)}


REPORTS = [Report("influence", tables)]


def main(argv: Sequence[str]) -> None:
    arguments = validation_parser("influence", __doc__).parse_args(argv)
    store, seed = Store(arguments.out / "influence" / str(arguments.seed)), arguments.seed
    found = store.once("scores", measure, seed)
    print(f"The network fits {found['fitted']} of the {NUM_FLIPPED} flipped labels.")
    finish(REPORTS[0], store, f"influence --seed {seed}", found, arguments.publish)
