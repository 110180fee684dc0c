"""How well self-influence finds labels of the digits that were flipped on purpose."""

import functools

import jax
import numpy as np
from sklearn.metrics import roc_auc_score

import simplicity_jax as sj
from benchmarks.common import classifiers
from benchmarks.common.measurements import parser_for, print_table

NUM_FLIPPED = 90


def main() -> None:
    seed = parser_for(__doc__, stores=False).parse_args().seed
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
    print(
        result, f"\nThe network fits {fitted[flipped].sum()} of the {NUM_FLIPPED} flipped labels."
    )
    print_table(
        ["Score", "AUROC", f"Flipped among the top {NUM_FLIPPED}"],
        (
            [name, f"{roc_auc_score(flipped, x):.3f}", flipped[np.argsort(x)[-NUM_FLIPPED:]].sum()]
            for name, x in scores.items()
        ),
    )


if __name__ == "__main__":
    main()
