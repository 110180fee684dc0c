"""A ViT on CIFAR-10: the effective-degree penalty against other regularisers."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import optax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from benchmarks.common import regularizers
from benchmarks.common.comparison import (
    Method,
    compare,
    comparison_command_line,
    methods_table,
    plot_methods,
)
from benchmarks.common.data import CIFAR_CLASSES, Images, fingerprint, load_cifar10, split
from benchmarks.common.images import Pictures, augment, random_pixels, standardize
from benchmarks.common.models import ViT
from benchmarks.common.reports import Report, Results
from benchmarks.common.study import Metrics, Study, chosen_scale
from benchmarks.common.supervised import Supervised, SupervisedScale
from benchmarks.common.tables import Table
from benchmarks.common.training import Scalar, accuracy, adamw, predict
from benchmarks.common.verdicts import gains_table
from simplicity_jax import degree_penalty, effective_degree

WEIGHT_DECAY = 0.05
METHODS = {
    "plain": Method("Plain", "weight decay", (WEIGHT_DECAY, 0.3, 1.5)),
    "mixup": Method("Mixup", "alpha", (1.0, 0.2, 4.0)),
    "sam": Method("SAM", "radius", (0.1, 0.03, 0.3)),
    "asam": Method("ASAM", "radius", (1.0, 0.3, 3.0)),
    "jacobian": Method("Jacobian", "weight", (0.03, 0.003, 0.3)),
    "ed": Method("ED", "weight", (2.0, 0.5, 8.0)),
    "ed_anchored": Method("ED, anchored", "weight", (2.0, 0.5, 8.0)),
    "ed_random": Method("ED, random pixels", "weight", (2.0, 0.5, 8.0)),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageScale(SupervisedScale):
    patch: int
    width: int
    depth: int
    heads: int
    expansion: int
    max_shift: int
    num_nodes: int = 4
    max_degree: int = 3
    measured_paths: int = 50


SCALES = {
    "smoke": ImageScale(
        patch=16, width=8, depth=1, heads=1, expansion=1, train_size=64, validation_size=64,
        epochs=3, batch_size=32, learning_rate=1e-2, max_shift=0, measured_paths=2,
        seeds=(1, 2), num_candidates=2, widenings=0,
    ),
    "cpu": ImageScale(
        patch=8, width=48, depth=2, heads=2, expansion=2, train_size=2000, validation_size=4000,
        epochs=30, batch_size=64, learning_rate=4e-3, max_shift=0, seeds=tuple(range(4, 14)),
    ),
    "paper": ImageScale(
        patch=4, width=192, depth=12, heads=3, expansion=4, train_size=None, validation_size=5000,
        epochs=300, batch_size=128, learning_rate=1e-3, max_shift=4, micro_batches=4,
        measured_paths=400,
    ),
}  # fmt: skip


class ImageExperiment(Supervised):
    def __init__(self, scale: ImageScale, train: Images, test: Images) -> None:
        self.scale, self.test_set = scale, test
        self.validation_set, train_set = split(train, scale.validation_size, scale.train_size)
        super().__init__(scale, train_set, frozen={})
        self.model = ViT(
            len(CIFAR_CLASSES), scale.patch, scale.width, scale.depth, scale.heads, scale.expansion
        )
        self.logits = jax.jit(lambda params, pixels: self.model.apply(params, standardize(pixels)))

    def probabilities(self, params: PyTree, images: Pictures) -> Float[Array, "batch class"]:
        return jax.nn.softmax(self.model.apply(params, images))  # type: ignore[arg-type]

    @functools.partial(jax.jit, static_argnums=0)
    def initialize(self, key: PRNGKeyArray) -> PyTree:
        return self.model.init(key, standardize(self.test_set.pixels[:1]))

    def optimizer(self, method: str, setting: float) -> optax.GradientTransformation:
        decay = setting if method == "plain" else WEIGHT_DECAY
        optimizer = adamw(self.scale.learning_rate, self.num_steps, decay)
        if method in ("sam", "asam"):
            return regularizers.sharpness_aware(optimizer, setting, adaptive=method == "asam")
        return optimizer

    def prepare(self, key: PRNGKeyArray, batch: Images) -> PyTree:
        images = augment(key, standardize(batch.pixels), self.scale.max_shift)
        return images, jax.nn.one_hot(batch.labels, len(CIFAR_CLASSES))

    def loss(
        self,
        method: str,
        setting: float,
        step: int,
        params: PyTree,
        key: PRNGKeyArray,
        batch: tuple[Pictures, Float[Array, "batch class"]],
    ) -> Scalar:
        images, targets = regularizers.mixup(key, batch, setting) if method == "mixup" else batch
        forward: Any = functools.partial(self.model.apply, params)
        if method == "jacobian":
            logits, norm = regularizers.with_jacobian_norm(key, forward, images)
            return optax.softmax_cross_entropy(logits, targets).mean() + setting * norm / 2
        loss = optax.softmax_cross_entropy(forward(images), targets).mean()
        if not method.startswith("ed"):
            return loss
        pixel_key, path_key = jax.random.split(key)
        penalty = degree_penalty(
            path_key,
            self.probabilities,
            params,
            random_pixels(pixel_key, images.shape) if method == "ed_random" else images,
            labels=targets if method == "ed_anchored" else None,
            num_nodes=self.scale.num_nodes,
            max_degree=self.scale.max_degree,
        )
        return loss + self.penalty_weight(setting, step) * penalty

    def accuracy_on(self, params: PyTree, data: Images) -> float:
        return accuracy(predict(functools.partial(self.logits, params), data.pixels), data.labels)

    def validate(self, params: PyTree) -> float:
        return self.accuracy_on(params, self.validation_set)

    def test(self, params: PyTree) -> Metrics:
        degree = effective_degree(
            jax.random.key(0),
            self.probabilities,
            params,
            standardize(self.test_set.pixels[:1000]),
            num_paths=self.scale.measured_paths,
            num_nodes=64,
            max_degree=20,
            progress=False,
        )
        return {
            "accuracy": self.accuracy_on(params, self.test_set),
            "train_accuracy": self.accuracy_on(params, self.train_set),
            "effective_degree": float(degree.ed),
        }


def tables(results: Results) -> dict[str, Table]:
    columns = {
        "accuracy": ("Test accuracy", 1),
        "train_accuracy": ("Training accuracy", 1),
        "effective_degree": ("ED", 2),
    }
    claims = [("ed", rival) for rival in ("plain", "mixup", "sam", "asam", "jacobian")]
    claims += [("ed_anchored", "plain"), ("ed_anchored", "ed"), ("ed", "ed_random")]
    return {
        "penalty-images": methods_table(results, columns),
        "penalty-images-gains": gains_table(results, claims, "accuracy", worthwhile=1, places=1),
    }


AXES = {"accuracy": "Test accuracy (%)", "effective_degree": "ED on test paths"}
REPORTS = [Report("penalty-images", tables, functools.partial(plot_methods, AXES))]


def main(argv: Sequence[str]) -> None:
    arguments = comparison_command_line("penalty-images", __doc__, SCALES, METHODS).parse_args(argv)
    scale = chosen_scale(arguments, SCALES)
    data = load_cifar10(arguments.data_dir)
    experiment = ImageExperiment(scale, *data)
    study = Study(REPORTS[0], arguments, scale, fingerprint(data))
    compare(study, experiment, METHODS, arguments.methods)
