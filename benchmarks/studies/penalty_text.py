"""Fine-tuning a pretrained BERT on CoLA: plain, with embedding mixup, and with the ED penalty."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree
from sklearn.metrics import matthews_corrcoef

from benchmarks.common import regularizers
from benchmarks.common.bert import Bert, Embedded, Pretrained, load_pretrained
from benchmarks.common.comparison import (
    Method,
    Scale,
    compare,
    comparison_command_line,
    methods_table,
    plot_methods,
)
from benchmarks.common.data import Sentences, fingerprint, load_cola, split, take
from benchmarks.common.files import StudyError
from benchmarks.common.reports import Report, Results
from benchmarks.common.study import Metrics, Study, chosen_scale
from benchmarks.common.tables import Table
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

WEIGHT_DECAY = 0.01
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BERT_BASE = "google-bert/bert-base-uncased"
METHODS = {
    "plain": Method("Plain", "weight decay", (WEIGHT_DECAY, 0.1, 1.0)),
    "mixup": Method("Mixup", "alpha", (0.2, 1.0, 0.05)),
    "ed": Method("ED, anchored", "weight", (0.3, 1.0, 0.1)),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextScale(Scale):
    model: str
    tune_embeddings: bool
    train_length: int  # in tokens
    length: int  # at which validation and test sentences are cut
    train_size: int | None
    validation_size: int
    test_size: int | None = None
    epochs: int
    batch_size: int
    learning_rate: float
    micro_batches: int = 1


SCALES = {
    "smoke": TextScale(
        model=MINILM, tune_embeddings=False, train_length=8, length=8, train_size=16,
        validation_size=32, test_size=32, epochs=1, batch_size=8, learning_rate=2e-4,
        seeds=(1,), num_candidates=1,
    ),
    "cpu": TextScale(
        model=MINILM, tune_embeddings=False, train_length=12, length=24, train_size=4000,
        validation_size=1000, epochs=2, batch_size=32, learning_rate=2e-4, num_candidates=2,
    ),
    "paper": TextScale(
        model=BERT_BASE, tune_embeddings=True, train_length=48, length=48, train_size=None,
        validation_size=1000, epochs=3, batch_size=32, learning_rate=2e-5, micro_batches=4,
    ),
}  # fmt: skip


class Examples(NamedTuple):
    inputs: Any  # tokens and their mask or, if the embeddings are frozen, an Embedded
    labels: Int[np.ndarray, " example"]


class TextExperiment:
    def __init__(
        self, scale: TextScale, pretrained: Pretrained, train: Sentences, test: Sentences
    ) -> None:
        self.scale, self.pretrained = scale, pretrained
        self.model = Bert(pretrained.config)
        self.encoder = {
            name: part
            for name, part in pretrained.params.items()
            if scale.tune_embeddings or name != "embeddings"
        }
        validation, train = split(train, scale.validation_size, None)
        # Cutting a sentence short can make it ungrammatical, so long ones are left out instead.
        lengths = pretrained.tokenize(train.texts, scale.train_length + 1)[1].sum(axis=1)
        (train,) = split(take(train, lengths <= scale.train_length), scale.train_size)
        self.train_set = self.prepare(train, scale.train_length)
        self.validation_set = self.prepare(validation, scale.length)
        self.test_set = self.prepare(split(test, scale.test_size)[0], scale.length)
        self.num_steps = scale.epochs * (len(train.labels) // scale.batch_size)

    def prepare(self, sentences: Sentences, length: int) -> Examples:
        inputs: Any = self.pretrained.tokenize(sentences.texts, length)
        if not self.scale.tune_embeddings:
            inputs = jax.device_get(self.look_up(self.pretrained.params, inputs))
        return Examples(inputs, sentences.labels)

    @functools.partial(jax.jit, static_argnums=0)
    def look_up(self, params: PyTree, inputs: tuple[Array, Array]) -> Any:
        return self.model.apply({"params": params}, *inputs, method="embed")

    def embed(self, params: PyTree, inputs: Any) -> Embedded:
        return self.look_up(params, inputs) if self.scale.tune_embeddings else inputs

    def classify(self, params: PyTree, x: Embedded, key: PRNGKeyArray | None = None) -> Any:
        """Logits; with a key, under Dropout."""
        train, rngs = key is not None, None if key is None else {"dropout": key}
        return self.model.apply({"params": params}, x, train, method="classify", rngs=rngs)

    def probabilities(self, params: PyTree, x: Embedded) -> Float[Array, "batch class"]:
        return jax.nn.softmax(self.classify(params, x))

    @functools.partial(jax.jit, static_argnums=0)
    def logits(self, params: PyTree, inputs: Any) -> Float[Array, "batch class"]:
        return self.classify(params, self.embed(params, inputs))

    def start(self, method: str, setting: float, seed: int) -> Training:
        kernel = 0.02 * jax.random.normal(jax.random.key(seed), (self.model.config.hidden_size, 2))
        head = {"kernel": kernel, "bias": np.zeros(2, np.float32)}
        params = jax.device_put(self.encoder | {"head": head})
        state = State(params, self.optimizer(method, setting).init(params))
        step_fn = functools.partial(self.step, method, setting)
        advance = on_batches(step_fn, self.train_set, self.scale.batch_size, seed)
        return Training(state, advance, self.num_steps)

    def optimizer(self, method: str, setting: float) -> optax.GradientTransformation:
        decay = setting if method == "plain" else WEIGHT_DECAY
        return adamw(self.scale.learning_rate, self.num_steps, decay)

    @functools.partial(jax.jit, static_argnums=(0, 1), donate_argnames="state")
    def step(
        self,
        method: str,
        setting: float,
        state: State,
        key: PRNGKeyArray,
        step: int,
        batch: Examples,
    ) -> tuple[State, Scalar]:
        loss_fn = functools.partial(self.loss, method, setting, step)
        loss, gradient = loss_and_gradient(
            loss_fn, state.params, jax.random.fold_in(key, step), batch, self.scale.micro_batches
        )
        return descend(self.optimizer(method, setting), state, gradient), loss

    def loss(
        self,
        method: str,
        setting: float,
        step: int,
        params: PyTree,
        key: PRNGKeyArray,
        batch: Examples,
    ) -> Scalar:
        dropout_key, method_key = jax.random.split(key)
        embedded, targets = self.embed(params, batch.inputs), jax.nn.one_hot(batch.labels, 2)
        if method == "mixup":
            embedded, targets = regularizers.mixup(method_key, (embedded, targets), setting)
        logits = self.classify(params, embedded, dropout_key)
        loss = optax.softmax_cross_entropy(logits, targets).mean()
        if method != "ed":
            return loss
        penalty = degree_penalty(method_key, self.probabilities, params, embedded, labels=targets)
        return loss + sine_ramp(setting, self.num_steps // 3)(step) * penalty

    def scores(self, params: PyTree, data: Examples) -> Metrics:
        logits = predict(functools.partial(self.logits, params), data.inputs, batch_size=32)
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
    columns = {"matthews": ("Matthews correlation (%)", 1), "accuracy": ("Accuracy", 1)}
    claims = [("ed", "plain"), ("ed", "mixup")]
    return {
        "penalty-text": methods_table(results, columns),
        "penalty-text-gains": gains_table(results, claims, "matthews", worthwhile=1, places=1),
    }


AXES = {"matthews": "Test Matthews correlation (%)", "accuracy": "Test accuracy (%)"}
REPORTS = [Report("penalty-text", tables, functools.partial(plot_methods, AXES))]


def main(argv: Sequence[str]) -> None:
    parser = comparison_command_line("penalty-text", __doc__, SCALES, METHODS)
    parser.add_argument("--model", help="a BERT on the Hugging Face hub, or a folder")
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
