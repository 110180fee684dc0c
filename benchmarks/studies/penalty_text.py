"""Fine-tuning a pretrained BERT on CoLA: plain, with embedding mixup, and with the ED penalty."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree
from sklearn.metrics import matthews_corrcoef

from benchmarks.common import regularizers
from benchmarks.common.bert import Bert, Embedded, Pretrained, load_pretrained
from benchmarks.common.comparison import (
    Method,
    compare,
    comparison_command_line,
    methods_table,
    plot_methods,
)
from benchmarks.common.data import Sentences, fingerprint, load_cola, split, take
from benchmarks.common.files import StudyError
from benchmarks.common.reports import Report, Results
from benchmarks.common.study import Metrics, Study, chosen_scale
from benchmarks.common.supervised import Supervised, SupervisedScale
from benchmarks.common.tables import Table
from benchmarks.common.training import Scalar, State, accuracy, adamw, on_batches, predict
from benchmarks.common.verdicts import gains_table
from simplicity_jax import degree_penalty

WEIGHT_DECAY = 0.01
DISTILBERT = "distilbert/distilbert-base-uncased"
BERT_BASE = "google-bert/bert-base-uncased"
METHODS = {
    "plain": Method("Plain", "rate times", (1.0, 2.0, 0.5)),
    "ed": Method("ED, anchored", "weight", (0.3, 1.0, 0.1)),
    "mixup": Method("Mixup", "alpha", (0.2, 1.0, 0.04)),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextScale(SupervisedScale):
    model: str
    frozen_stages: int  # from the bottom; the embeddings are the first
    train_length: int  # in tokens
    length: int  # at which validation and test sentences are cut
    length_step: int  # a batch is padded to a multiple of this; each length compiles once
    test_size: int | None = None
    seeds: tuple[int, ...] = tuple(range(1, 15))


SCALES = {
    "smoke": TextScale(
        model=DISTILBERT, frozen_stages=6, train_length=8, length=8, length_step=8, train_size=16,
        validation_size=32, test_size=32, epochs=1, batch_size=8, learning_rate=2e-4, seeds=(1,),
        num_candidates=1,
    ),
    "cpu": TextScale(
        model=DISTILBERT, frozen_stages=4, train_length=15, length=36, length_step=3,
        train_size=None, validation_size=1000, epochs=2, batch_size=32, learning_rate=2e-4,
        num_candidates=2,
    ),
    "paper": TextScale(
        model=BERT_BASE, frozen_stages=0, train_length=48, length=48, length_step=16,
        train_size=None, validation_size=1000, epochs=3, batch_size=32, learning_rate=2e-5,
        micro_batches=4,
    ),
}  # fmt: skip


class Examples(NamedTuple):
    tokens: Int[np.ndarray, "example token"]
    present: Float[np.ndarray, "example token"]
    labels: Int[np.ndarray, " example"]

    def lengths(self, step: int) -> Int[np.ndarray, " example"]:
        """Rounded up to a multiple of `step`."""
        return step * np.ceil(self.present.sum(axis=1) / step).astype(int)

    def trimmed(self, step: int) -> "Examples":
        length = self.lengths(step).max()
        return Examples(self.tokens[:, :length], self.present[:, :length], self.labels)


class TextExperiment(Supervised):
    def __init__(
        self, scale: TextScale, pretrained: Pretrained, train: Sentences, test: Sentences
    ) -> None:
        def tokenized(sentences: Sentences, length: int) -> Examples:
            return Examples(*pretrained.tokenize(sentences.texts, length), sentences.labels)

        self.scale, self.model = scale, Bert(pretrained.config)
        stages = list(pretrained.params.items())
        self.tuned = dict(stages[scale.frozen_stages :])
        validation, train = split(train, scale.validation_size, None)
        # Cutting a sentence short can make it ungrammatical, so long ones are left out instead.
        short = tokenized(train, scale.train_length + 1).lengths(1) <= scale.train_length
        train_set = tokenized(split(take(train, short), scale.train_size)[0], scale.train_length)
        self.validation_set = tokenized(validation, scale.length)
        self.test_set = tokenized(split(test, scale.test_size)[0], scale.length)
        super().__init__(scale, train_set, frozen=dict(stages[: scale.frozen_stages]))

    def embed(self, params: PyTree, tokens: Any, present: Any) -> Any:
        return self.model.apply({"params": params}, tokens, present, method="embed")

    def classify(self, params: PyTree, x: Embedded, key: PRNGKeyArray | None = None) -> Any:
        """Logits; with a key, under Dropout."""
        train, rngs = key is not None, None if key is None else {"dropout": key}
        return self.model.apply({"params": params}, x, train, method="classify", rngs=rngs)

    def probabilities(self, params: PyTree, x: Embedded) -> Float[Array, "batch class"]:
        return jax.nn.softmax(self.classify(params, x))

    @functools.partial(jax.jit, static_argnums=0)
    def logits(self, params: PyTree, batch: Examples) -> Float[Array, "batch class"]:
        return self.classify(params, self.embed(params, batch.tokens, batch.present))

    def initialize(self, key: PRNGKeyArray) -> PyTree:
        kernel = 0.02 * jax.random.normal(key, (self.model.config.hidden_size, 2))
        head = {"kernel": kernel, "bias": jnp.zeros(2)}
        return jax.tree.map(jnp.array, self.tuned) | {"head": head}

    def optimizer(self, method: str, setting: float) -> optax.GradientTransformation:
        rate = self.scale.learning_rate * (setting if method == "plain" else 1)
        return adamw(rate, self.num_steps, WEIGHT_DECAY)

    def feed(self, step_fn: Callable[..., Any], seed: int) -> Callable[[State, int], Any]:
        """Sentences of like length together, with little padding."""

        def on_trimmed(state: State, key: PRNGKeyArray, step: int, batch: Examples) -> Any:
            return step_fn(state, key, step, batch.trimmed(self.scale.length_step))

        lengths = self.train_set.lengths(self.scale.length_step)
        return on_batches(on_trimmed, self.train_set, self.batch_size, seed, groups=lengths)

    def prepare(self, key: PRNGKeyArray, batch: Examples) -> PyTree:
        return (batch.tokens, batch.present), jax.nn.one_hot(batch.labels, 2)

    def loss(
        self,
        method: str,
        setting: float,
        step: int,
        params: PyTree,
        key: PRNGKeyArray,
        batch: PyTree,
    ) -> Scalar:
        dropout_key, method_key = jax.random.split(key)
        embedded, targets = self.embed(params, *batch[0]), batch[1]
        if method == "mixup":
            embedded, targets = regularizers.mixup(method_key, (embedded, targets), setting)
        logits = self.classify(params, embedded, dropout_key)
        loss = optax.softmax_cross_entropy(logits, targets).mean()
        if method != "ed":
            return loss
        penalty = degree_penalty(method_key, self.probabilities, params, embedded, labels=targets)
        return loss + self.penalty_weight(setting, step) * penalty

    def scores(self, params: PyTree, data: Examples) -> Metrics:
        def forward(batch: Examples) -> Array:
            return self.logits(self.frozen | params, batch.trimmed(self.scale.length_step))

        data = take(data, np.argsort(data.lengths(1)))
        logits = predict(forward, data, batch_size=32)
        correct = accuracy(logits, data.labels)
        matthews = 100 * float(matthews_corrcoef(data.labels, logits.argmax(-1)))
        return {"matthews": matthews if np.isfinite(correct) else np.nan, "accuracy": correct}

    def validate(self, params: PyTree) -> float:
        return self.scores(params, self.validation_set)["matthews"]

    def test(self, params: PyTree) -> Metrics:
        seen = self.scores(params, take(self.train_set, slice(self.scale.validation_size)))
        return self.scores(params, self.test_set) | {"train_matthews": seen["matthews"]}


def distance_from_original(name: str, pretrained: Pretrained, texts: np.ndarray) -> float:
    """The largest difference from the last hidden states of the PyTorch model."""
    try:
        import torch
        from transformers import AutoModel, AutoTokenizer
    except ImportError as error:
        raise StudyError("--check-encoder needs: pip install torch transformers") from error
    batch = AutoTokenizer.from_pretrained(name)(texts.tolist(), padding=True, return_tensors="pt")
    with torch.no_grad():
        original = AutoModel.from_pretrained(name, use_safetensors=True)(**batch).last_hidden_state
    tokens, present = pretrained.tokenize(texts, original.shape[1])
    model: Any = Bert(pretrained.config).bind({"params": pretrained.params})
    ours = model.encode(model.embed(tokens, present)).vectors
    return float(np.abs(ours - original.numpy())[present > 0].max())


def tables(results: Results) -> dict[str, Table]:
    columns = {
        "matthews": ("Matthews correlation (%)", 1),
        "train_matthews": ("On training sentences", 1),
        "accuracy": ("Accuracy", 1),
    }
    claims = [("ed", "plain"), ("ed", "mixup")]
    return {
        "penalty-text": methods_table(results, columns),
        "penalty-text-gains": gains_table(results, claims, "matthews", worthwhile=1, places=1),
    }


AXES = {"matthews": "Test Matthews correlation (%)", "accuracy": "Test accuracy (%)"}
REPORTS = [Report("penalty-text", tables, functools.partial(plot_methods, AXES))]


def main(argv: Sequence[str]) -> None:
    parser = comparison_command_line("penalty-text", __doc__, SCALES, METHODS)
    parser.add_argument("--model", help="a BERT or DistilBERT on the Hugging Face hub, or a folder")
    parser.add_argument(
        "--check-encoder", action="store_true", help="only compare with the PyTorch model"
    )
    arguments = parser.parse_args(argv)
    scale = chosen_scale(arguments, SCALES)
    scale = dataclasses.replace(scale, model=arguments.model or scale.model)
    train, test = load_cola(arguments.data_dir)
    pretrained = load_pretrained(scale.model)
    if arguments.check_encoder:
        distance = distance_from_original(scale.model, pretrained, test.texts[:32])
        print(f"Largest difference from the original's hidden states: {distance:.2g}")
        if not distance < 1e-3:
            raise StudyError(f"The Flax encoder does not reproduce {scale.model}.")
        return
    study = Study(REPORTS[0], arguments, scale, fingerprint((train, test)))
    experiment = TextExperiment(scale, pretrained, train, test)
    compare(study, experiment, METHODS, arguments.methods)
