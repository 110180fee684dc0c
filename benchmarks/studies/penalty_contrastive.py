"""Fine-tuning a two-tower image-text model, with the ED penalty on its image tower.

The model is not CLIP. It is pretrained here, on CIFAR-10 images of which half are corrupted and
on class-name prompts, and then fine-tuned on other, clean images. Corruptions are the shift.
"""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree
from matplotlib.figure import Figure

from benchmarks.common.comparison import (
    Method,
    Scale,
    compare,
    comparison_command_line,
    methods_table,
)
from benchmarks.common.data import CIFAR_CLASSES, Images, fingerprint, load_cifar10, split
from benchmarks.common.images import Pictures, augment, corrupt, standardize
from benchmarks.common.models import TextTower, ViT
from benchmarks.common.reports import Report, Results
from benchmarks.common.study import Metrics, Study, chosen_scale
from benchmarks.common.tables import Table, number
from benchmarks.common.training import (
    Scalar,
    State,
    Training,
    accuracy,
    adamw,
    descend,
    loss_and_gradient,
    on_batches,
    predict,
)
from benchmarks.common.verdicts import gains_table
from simplicity_jax import degree_penalty, sine_ramp

WEIGHT_DECAY = 0.1
SHARES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)  # of the fine-tuned weights
CURVES = ("accuracy_curve", "shifted_curve")
TEMPLATES = ("a photo of a {}", "a small picture of {}", "this is one {} here")
WORDS = sorted({word for text in TEMPLATES for word in text.split()} | set(CIFAR_CLASSES))
PROMPTS = np.array(
    [
        [[WORDS.index(word) for word in text.format(name).split()] for name in CIFAR_CLASSES]
        for text in TEMPLATES
    ]
)
METHODS = {
    "plain": Method("Plain", "weight decay", (WEIGHT_DECAY, 0.01, 1.0)),
    "ed": Method("ED, anchored", "weight", (2.0, 0.5, 8.0)),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ContrastiveScale(Scale):
    side: int  # of the image that the tower sees
    patch: int
    image_tower: tuple[int, int, int, int]  # width, depth, heads, expansion
    text_tower: tuple[int, int, int]  # width, depth, heads
    joint_width: int
    pretrain_size: int | None
    train_size: int
    validation_size: int
    test_size: int | None = None
    pretrain_epochs: int
    epochs: int
    batch_size: int
    pretrain_rate: float
    learning_rate: float
    micro_batches: int = 1


SCALES = {
    "smoke": ContrastiveScale(
        side=32, patch=16, image_tower=(8, 1, 1, 1), text_tower=(8, 0, 1), joint_width=8,
        pretrain_size=128, train_size=64, validation_size=64, test_size=64, pretrain_epochs=3,
        epochs=2, batch_size=32, pretrain_rate=1e-2, learning_rate=3e-3, seeds=(1, 2),
        num_candidates=2, widenings=0,
    ),
    "cpu": ContrastiveScale(
        side=32, patch=8, image_tower=(48, 2, 2, 2), text_tower=(32, 1, 2), joint_width=32,
        pretrain_size=5000, train_size=3000, validation_size=2000, pretrain_epochs=40,
        epochs=15, batch_size=64, pretrain_rate=4e-3, learning_rate=2e-3,
    ),
    "paper": ContrastiveScale(
        side=224, patch=32, image_tower=(768, 12, 12, 4), text_tower=(512, 12, 8), joint_width=512,
        pretrain_size=None, train_size=15000, validation_size=5000, pretrain_epochs=32,
        epochs=10, batch_size=512, pretrain_rate=5e-4, learning_rate=3e-5, micro_batches=32,
    ),
}  # fmt: skip


class ImageTower(nn.Module):
    scale: ContrastiveScale

    @nn.compact
    def __call__(self, images: Pictures) -> Float[Array, "batch joint"]:
        scale = self.scale
        images = jax.image.resize(images, (len(images), scale.side, scale.side, 3), "linear")
        return ViT(scale.joint_width, scale.patch, *scale.image_tower)(images)


def similarities(
    images: Float[Array, "image joint"], texts: Float[Array, "text joint"]
) -> Float[Array, "image text"]:
    """Cosines, at CLIP's initial temperature."""
    return optax.cosine_similarity(images[:, None], texts[None], epsilon=1e-12) / 0.07


class Pretraining:
    """Both towers, by a symmetric contrastive loss."""

    def __init__(self, scale: ContrastiveScale, data: Images) -> None:
        self.scale, self.data = scale, data
        self.image_tower = ImageTower(scale)
        self.text_tower = TextTower(scale.joint_width, len(WORDS), *scale.text_tower)
        self.num_steps = scale.pretrain_epochs * (len(data.labels) // scale.batch_size)
        self.optimizer = adamw(scale.pretrain_rate, self.num_steps, WEIGHT_DECAY)

    def start(self) -> Training:
        @jax.jit
        def initialize(keys: PRNGKeyArray) -> State:
            params = {
                "image": self.image_tower.init(keys[0], standardize(self.data.pixels[:1])),
                "text": self.text_tower.init(keys[1], PROMPTS[0]),
            }
            return State(params, self.optimizer.init(params))

        advance = on_batches(self.step, self.data, self.scale.batch_size, seed=0)
        return Training(initialize(jax.random.split(jax.random.key(0))), advance, self.num_steps)

    @functools.partial(jax.jit, static_argnums=0, donate_argnames="state")
    def step(
        self, state: State, key: PRNGKeyArray, step: int, batch: Images
    ) -> tuple[State, Scalar]:
        loss, gradient = loss_and_gradient(
            self.loss, state.params, jax.random.fold_in(key, step), batch, self.scale.micro_batches
        )
        return descend(self.optimizer, state, gradient), loss

    def loss(self, params: PyTree, key: PRNGKeyArray, batch: Images) -> Scalar:
        augment_key, corrupt_key, template_key = jax.random.split(key, 3)
        images = augment(augment_key, standardize(batch.pixels), max_shift=2)
        images = images.at[::2].set(corrupt(corrupt_key, images[::2]))
        texts = self.encode(params, jax.random.choice(template_key, PROMPTS))
        features: Any = self.image_tower.apply(params["image"], images)
        logits = similarities(features, texts[batch.labels])
        # Images of one class share a caption, so every such pair counts as a match.
        matches = batch.labels[:, None] == batch.labels
        targets = matches / matches.sum(axis=1, keepdims=True)
        return optax.softmax_cross_entropy(jnp.stack([logits, logits.T]), targets).mean()

    def encode(self, params: PyTree, prompts: Int[Any, "class token"]) -> Any:
        return self.text_tower.apply(params["text"], prompts)

    @functools.partial(jax.jit, static_argnums=0)
    def zero_shot(self, params: PyTree) -> PyTree:
        """The image tower under a head made of each class's mean prompt."""
        texts = jax.vmap(self.encode, in_axes=(None, 0))(params, PROMPTS)
        head = (texts / jnp.linalg.norm(texts, axis=-1, keepdims=True)).mean(axis=0)
        return {"image": params["image"], "head": head}


class FineTuning:
    """The image tower and the zero-shot head, as in WiSE-FT (Wortsman et al., 2022)."""

    def __init__(
        self,
        scale: ContrastiveScale,
        first: PyTree,
        train: Images,
        validation: Images,
        test: Images,
    ) -> None:
        self.scale, self.first, self.tower = scale, first, ImageTower(scale)
        self.train_set, self.validation_set, self.test_set = train, validation, test
        self.shifted = np.asarray(jax.jit(corrupt)(jax.random.key(0), standardize(test.pixels)))
        self.num_steps = scale.epochs * (len(train.labels) // scale.batch_size)

    @functools.partial(jax.jit, static_argnums=0)
    def logits(self, params: PyTree, images: Pictures) -> Float[Array, "batch class"]:
        features: Any = self.tower.apply(params["image"], images)
        return similarities(features, params["head"])

    def probabilities(self, params: PyTree, images: Pictures) -> Float[Array, "batch class"]:
        return jax.nn.softmax(self.logits(params, images))

    def start(self, method: str, setting: float, seed: int) -> Training:
        params = jax.tree.map(jnp.array, self.first)
        state = State(params, self.optimizer(method, setting).init(params))
        step_fn = functools.partial(self.step, method, setting)
        advance = on_batches(step_fn, self.train_set, self.scale.batch_size, seed)
        return Training(state, advance, self.num_steps)

    def optimizer(self, method: str, setting: float) -> optax.GradientTransformation:
        decay = setting if method == "plain" else WEIGHT_DECAY
        return adamw(self.scale.learning_rate, self.num_steps, decay)

    @functools.partial(jax.jit, static_argnums=(0, 1), donate_argnames="state")
    def step(
        self, method: str, setting: float, state: State, key: PRNGKeyArray, step: int, batch: Images
    ) -> tuple[State, Scalar]:
        def loss_fn(params: PyTree, key: PRNGKeyArray, batch: Images) -> Scalar:
            augment_key, path_key = jax.random.split(key)
            images = augment(augment_key, standardize(batch.pixels), max_shift=2)
            targets = jax.nn.one_hot(batch.labels, len(CIFAR_CLASSES))
            loss = optax.softmax_cross_entropy(self.logits(params, images), targets).mean()
            if method == "plain":
                return loss
            penalty = degree_penalty(path_key, self.probabilities, params, images, labels=targets)
            return loss + sine_ramp(setting, self.num_steps // 3)(step) * penalty

        loss, gradient = loss_and_gradient(
            loss_fn, state.params, jax.random.fold_in(key, step), batch, self.scale.micro_batches
        )
        return descend(self.optimizer(method, setting), state, gradient), loss

    def accuracy_on(self, params: PyTree, images: Any, labels: np.ndarray) -> float:
        return accuracy(predict(functools.partial(self.logits, params), images), labels)

    def validate(self, params: PyTree) -> float:
        """On clean images: the shift plays no part in choosing a setting."""
        pixels, labels = self.validation_set
        return self.accuracy_on(params, np.asarray(standardize(pixels)), labels)

    def test(self, params: PyTree) -> Metrics:
        images, labels = np.asarray(standardize(self.test_set.pixels)), self.test_set.labels
        clean, shifted = [], []
        for share in SHARES:
            between = optax.incremental_update(params, self.first, share)
            clean.append(self.accuracy_on(between, images, labels))
            shifted.append(self.accuracy_on(between, self.shifted, labels))
        return {
            "accuracy": clean[-1],
            "shifted_accuracy": shifted[-1],
            "shares": SHARES,
            "accuracy_curve": clean,
            "shifted_curve": shifted,
        }


def plot_interpolation(results: Metrics, path: Path) -> None:
    figure = Figure(figsize=(5.5, 3.8), layout="constrained")
    panel = figure.subplots()
    for method in results["methods"].values():
        x, y = ({k: np.array(v, float) for k, v in method["summary"][c].items()} for c in CURVES)
        panel.errorbar(x["mean"], y["mean"], y["std"], x["std"], "o-", label=method["label"])
    panel.plot(x["mean"][0], y["mean"][0], "k*", markersize=13, zorder=3, label="Pretrained")
    panel.set(xlabel="Accuracy on clean images (%)", ylabel="Accuracy on corrupted images (%)")
    panel.set_title("From pretrained to fine-tuned weights (not CLIP)")
    panel.legend()
    figure.savefig(path, dpi=100)


def tables(results: Results) -> dict[str, Table]:
    columns = {"accuracy": ("Clean accuracy", 1), "shifted_accuracy": ("Corrupted accuracy", 1)}
    header, rows = methods_table(results, columns)
    curves = next(iter(results["methods"].values()))["summary"]
    before = [f"{number(curves[name]['mean'][0]):.1f}" for name in CURVES]
    gains = gains_table(results, [("ed", "plain")], "shifted_accuracy", worthwhile=1, places=1)
    return {
        "penalty-contrastive": Table(header, [["Pretrained", "", *before], *rows]),
        "penalty-contrastive-gains": gains,
    }


REPORTS = [Report("penalty-contrastive", tables, plot_interpolation)]


def main(argv: Sequence[str]) -> None:
    arguments = comparison_command_line("penalty-contrastive", __doc__, SCALES, METHODS).parse_args(
        argv
    )
    scale = chosen_scale(arguments, SCALES)
    pool, test = load_cifar10(arguments.data_dir)
    validation, train, pretrain = split(
        pool, scale.validation_size, scale.train_size, scale.pretrain_size
    )
    study = Study(REPORTS[0], arguments, scale, fingerprint((pool, test)))
    pretraining = Pretraining(scale, pretrain)
    first = pretraining.zero_shot(study.train_once("pretrained", pretraining.start()))
    experiment = FineTuning(scale, first, train, validation, *split(test, scale.test_size))
    compare(study, experiment, METHODS, arguments.methods)
