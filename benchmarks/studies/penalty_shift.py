"""Fine-tuning a pretrained image model on clean images, and testing it on corrupted ones too."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree
from matplotlib.figure import Figure
from sklearn.linear_model import LogisticRegression

from benchmarks.common import resnet, verdicts
from benchmarks.common.comparison import Method, compare, comparison_command_line, methods_table
from benchmarks.common.data import CIFAR_CLASSES, Images, fingerprint, load_cifar10, split
from benchmarks.common.files import StudyError
from benchmarks.common.images import Pictures, augment, brightness, corrupt, standardize
from benchmarks.common.reports import Report, Results
from benchmarks.common.study import Metrics, Study, chosen_scale
from benchmarks.common.supervised import Supervised, SupervisedScale
from benchmarks.common.tables import Table, number
from benchmarks.common.training import Scalar, accuracy, adamw, predict
from simplicity_jax import degree_penalty

WEIGHT_DECAY = 0.1
SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)  # of the fine-tuned weights
CURVES = ("accuracy_curve", "shifted_curve")
METHODS = {
    "plain": Method("Plain", "rate times", (1.0, 2.0, 0.5)),
    "ed": Method("ED, anchored", "weight", (2.0, 8.0, 0.5)),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShiftScale(SupervisedScale):
    side: int  # to which the images are enlarged
    test_size: int | None = None
    model: str = "timm/resnet18.a1_in1k"
    seeds: tuple[int, ...] = (1, 2, 3, 4, 5)


SCALES = {
    "smoke": ShiftScale(
        side=32, train_size=64, validation_size=64, test_size=64, epochs=2, batch_size=32,
        learning_rate=1e-3, seeds=(1, 2), num_candidates=1,
    ),
    "cpu": ShiftScale(
        side=64, train_size=2000, validation_size=2000, test_size=2000, epochs=3, batch_size=64,
        learning_rate=6e-4, num_candidates=2,
    ),
    "paper": ShiftScale(
        side=224, train_size=None, validation_size=5000, epochs=10, batch_size=512,
        learning_rate=1e-4, micro_batches=16,
    ),
}  # fmt: skip


class FineTuning(Supervised):
    """All weights, from a linear probe on the pretrained features. BatchNorm's statistics stay."""

    def __init__(
        self, scale: ShiftScale, pretrained: resnet.Weights, train: Images, test: Images
    ) -> None:
        self.scale, self.pretrained = scale, pretrained
        self.validation_set, train_set = split(train, scale.validation_size, scale.train_size)
        (self.test_set,) = split(test, scale.test_size)
        super().__init__(scale, train_set, {k: v for k, v in pretrained.items() if "running" in k})

    @functools.cached_property
    def first(self) -> PyTree:
        """The weights that every run starts from."""
        pixels, labels = self.train_set
        found = predict(functools.partial(self.features, self.pretrained), standardize(pixels))
        probe = LogisticRegression(C=0.03, max_iter=1000).fit(found, labels)
        if len(probe.classes_) < len(CIFAR_CLASSES):
            raise StudyError("The training images lack a class. Raise train_size.")
        head = {"head.weight": probe.coef_.T, "head.bias": probe.intercept_}
        body = {name: x for name, x in self.pretrained.items() if name not in self.frozen}
        return body | {name: jnp.asarray(x, jnp.float32) for name, x in head.items()}

    @functools.partial(jax.jit, static_argnums=0)
    def features(self, params: PyTree, images: Pictures) -> Float[Array, "batch width"]:
        shape = (len(images), self.scale.side, self.scale.side, 3)
        return resnet.features(params, jax.image.resize(brightness(images), shape, "linear"))

    def logits(self, params: PyTree, images: Pictures) -> Float[Array, "batch class"]:
        return self.features(params, images) @ params["head.weight"] + params["head.bias"]

    def probabilities(self, params: PyTree, images: Pictures) -> Float[Array, "batch class"]:
        return jax.nn.softmax(self.logits(params, images))

    def initialize(self, key: PRNGKeyArray) -> PyTree:
        return jax.tree.map(jnp.array, self.first)

    def optimizer(self, method: str, setting: float) -> optax.GradientTransformation:
        rate = self.scale.learning_rate * (setting if method == "plain" else 1)
        return adamw(rate, self.num_steps, WEIGHT_DECAY)

    def prepare(self, key: PRNGKeyArray, batch: Images) -> PyTree:
        images = augment(key, standardize(batch.pixels), max_shift=2)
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
        images, targets = batch
        loss = optax.softmax_cross_entropy(self.logits(params, images), targets).mean()
        if method == "plain":
            return loss
        penalty = degree_penalty(key, self.probabilities, params, images, labels=targets)
        return loss + self.penalty_weight(setting, step) * penalty

    def accuracy_on(self, params: PyTree, images: Pictures, labels: np.ndarray) -> float:
        forward = functools.partial(self.logits, self.frozen | params)
        return accuracy(predict(forward, np.asarray(images), batch_size=50), labels)

    def validate(self, params: PyTree) -> float:
        """On clean images: the shift plays no part in choosing a setting."""
        pixels, labels = self.validation_set
        return self.accuracy_on(params, standardize(pixels), labels)

    def both_accuracies(self, params: PyTree) -> tuple[float, float]:
        images, labels = standardize(self.test_set.pixels), self.test_set.labels
        shifted = corrupt(jax.random.key(0), images)
        return self.accuracy_on(params, images, labels), self.accuracy_on(params, shifted, labels)

    @functools.cached_property
    def before(self) -> tuple[float, float]:
        return self.both_accuracies(self.first)

    def test(self, params: PyTree) -> Metrics:
        """Along the weight interpolation of WiSE-FT (Wortsman et al., 2022)."""
        between = (optax.incremental_update(params, self.first, share) for share in SHARES[1:])
        clean, shifted = zip(self.before, *map(self.both_accuracies, between), strict=True)
        return {
            "accuracy": clean[-1],
            "shifted_accuracy": shifted[-1],
            "halfway_shifted_accuracy": shifted[SHARES.index(0.5)],
            "shares": SHARES,
            "accuracy_curve": clean,
            "shifted_curve": shifted,
        }


def distance_from_original(name: str, pretrained: resnet.Weights, images: Pictures) -> float:
    """The largest difference from the features of timm's own model."""
    try:
        import timm
        import torch
    except ImportError as error:
        raise StudyError("--check-encoder needs: pip install timm") from error
    source = "local-dir" if Path(name).is_dir() else "hf-hub"
    model = timm.create_model(f"{source}:{name}", pretrained=True, num_classes=0).eval()
    mean, std = (np.float32(model.pretrained_cfg[part]) for part in ("mean", "std"))
    with torch.no_grad():
        original = model(torch.tensor((np.asarray(images) - mean) / std).permute(0, 3, 1, 2))
    return float(np.abs(resnet.features(pretrained, images) - original.numpy()).max())


def plot_interpolation(results: Metrics, path: Path) -> None:
    figure = Figure(figsize=(5.5, 3.8), layout="constrained")
    panel = figure.subplots()
    for method in results["methods"].values():
        x, y = ({k: np.array(v, float) for k, v in method["summary"][c].items()} for c in CURVES)
        panel.errorbar(x["mean"], y["mean"], y["std"], x["std"], "o-", label=method["label"])
    panel.plot(x["mean"][0], y["mean"][0], "k*", markersize=13, zorder=3, label="Linear probe")
    panel.set(xlabel="Accuracy on clean images (%)", ylabel="Accuracy on corrupted images (%)")
    panel.set_title("From pretrained to fine-tuned weights")
    panel.legend()
    figure.savefig(path, dpi=100)


def tables(results: Results) -> dict[str, Table]:
    columns = {
        "accuracy": ("Clean accuracy", 1),
        "shifted_accuracy": ("Corrupted accuracy", 1),
        "halfway_shifted_accuracy": ("Corrupted, weights halfway", 1),
    }
    header, rows = methods_table(results, columns)
    curves = next(iter(results["methods"].values()))["summary"]
    before = [f"{number(curves[name]['mean'][0]):.1f}" for name in CURVES]
    gains = (
        [heading, *verdicts.gain(results, "ed", "plain", metric).cells(worthwhile=1, places=1)]
        for metric, (heading, _) in columns.items()
        if results["methods"].keys() == METHODS.keys()
    )
    return {
        "penalty-shift": Table(header, [["Linear probe", "", *before, ""], *rows]),
        "penalty-shift-gains": Table(["ED against plain", *verdicts.HEADINGS], gains),
    }


REPORTS = [Report("penalty-shift", tables, plot_interpolation)]


def main(argv: Sequence[str]) -> None:
    parser = comparison_command_line("penalty-shift", __doc__, SCALES, METHODS)
    parser.add_argument("--model", help="a timm ResNet on the Hugging Face hub, or a folder")
    parser.add_argument(
        "--check-encoder", action="store_true", help="only compare with the PyTorch model"
    )
    arguments = parser.parse_args(argv)
    scale = chosen_scale(arguments, SCALES)
    scale = dataclasses.replace(scale, model=arguments.model or scale.model)
    train, test = load_cifar10(arguments.data_dir)
    pretrained = resnet.load_resnet(scale.model)
    if arguments.check_encoder:
        images = jax.image.resize(test.pixels[:32] / 255, (32, scale.side, scale.side, 3), "linear")
        distance = distance_from_original(scale.model, pretrained, images)
        print(f"Largest difference from the original's features: {distance:.2g}")
        if not distance < 1e-3:
            raise StudyError(f"The JAX model does not reproduce {scale.model}.")
        return
    study = Study(REPORTS[0], arguments, scale, fingerprint((train, test)))
    compare(study, FineTuning(scale, pretrained, train, test), METHODS, arguments.methods)
