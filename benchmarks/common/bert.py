"""BERT (Devlin et al., 2019) and DistilBERT (Sanh et al., 2019) in Flax, with their weights."""

import dataclasses
import json
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import linen as nn
from jaxtyping import Array, Float, Int, PyTree
from tokenizers import Tokenizer

from benchmarks.common.files import StudyError
from benchmarks.common.hub import model_file

# DistilBERT is BERT without segments, under other names.
_DISTILLED_SETTINGS = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "hidden_dim": "intermediate_size",
    "dropout": "hidden_dropout_prob",
    "activation": "hidden_act",
}
_OTHER_NAMES = {
    "distilbert.": "",
    "bert.": "",
    ".gamma": ".weight",  # TensorFlow's, in the first BERT checkpoints
    ".beta": ".bias",
    "transformer.": "encoder.",
    "q_lin": "self.query",
    "k_lin": "self.key",
    "v_lin": "self.value",
    "out_lin": "output.dense",
    "sa_layer_norm": "attention.output.LayerNorm",
    "ffn.lin1": "intermediate.dense",
    "ffn.lin2": "output.dense",
    "output_layer_norm": "output.LayerNorm",
}


@dataclasses.dataclass(frozen=True)
class BertConfig:
    """The fields of a checkpoint's config.json that the encoder needs."""

    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    intermediate_size: int
    max_position_embeddings: int
    hidden_dropout_prob: float
    layer_norm_eps: float


class Embedded(NamedTuple):
    vectors: Float[Array, "batch token width"]
    present: Float[Array, "batch token"]  # 1 for a token, 0 for padding, and between on a path


class Embeddings(nn.Module):
    config: BertConfig

    @nn.compact
    def __call__(self, tokens: Int[Array, "batch token"]) -> Float[Array, "batch token width"]:
        config, width = self.config, self.config.hidden_size
        words = nn.Embed(config.vocab_size, width, name="words")(tokens)
        shape = (config.max_position_embeddings, width)
        positions = self.param("positions", nn.initializers.zeros, shape)[: tokens.shape[1]]
        segment = self.param("segment", nn.initializers.zeros, (width,))
        return nn.LayerNorm(config.layer_norm_eps, name="norm")(words + positions + segment)


class Layer(nn.Module):
    config: BertConfig

    @nn.compact
    def __call__(self, inputs: Embedded, train: bool, first_token_only: bool) -> Embedded:
        """A classifier reads only the first token, which saves most of the last layer's work."""
        config, width = self.config, self.config.hidden_size
        x = inputs.vectors[:, :1] if first_token_only else inputs.vectors
        query, key, value = (
            nn.Dense(width, name=name)(source).reshape(
                *source.shape[:2], config.num_attention_heads, -1
            )
            for name, source in (("query", x), ("key", inputs.vectors), ("value", inputs.vectors))
        )
        # As a factor on the attention weights, a token that only one end has fades in smoothly.
        bias = jnp.log(jnp.maximum(inputs.present, 1e-30))[:, None, None]
        attended = nn.dot_product_attention(query, key, value, bias).reshape(x.shape)
        dropout = nn.Dropout(config.hidden_dropout_prob, deterministic=not train)
        x = x + dropout(nn.Dense(width, name="mix")(attended))
        x = nn.LayerNorm(config.layer_norm_eps, name="attention_norm")(x)
        hidden = nn.gelu(nn.Dense(config.intermediate_size, name="up")(x), approximate=False)
        x = x + dropout(nn.Dense(width, name="down")(hidden))
        x = nn.LayerNorm(config.layer_norm_eps, name="output_norm")(x)
        return Embedded(x, inputs.present)


class Bert(nn.Module):
    """In stages, so that a caller can interpolate the embeddings."""

    config: BertConfig
    classes: int = 2

    def setup(self) -> None:
        self.embeddings = Embeddings(self.config)
        self.layers = [Layer(self.config) for _ in range(self.config.num_hidden_layers)]
        self.head = nn.Dense(self.classes)

    def embed(
        self, tokens: Int[Array, "batch token"], present: Float[Array, "batch token"]
    ) -> Embedded:
        return Embedded(self.embeddings(tokens), present)

    def encode(self, x: Embedded, train: bool = False, first_token_only: bool = False) -> Embedded:
        for layer in self.layers:
            x = layer(x, train, first_token_only and layer is self.layers[-1])
        return x

    def classify(self, x: Embedded, train: bool = False) -> Float[Array, "batch class"]:
        return self.head(self.encode(x, train, first_token_only=True).vectors[:, 0])


class Pretrained(NamedTuple):
    config: BertConfig
    params: PyTree  # everything but the head
    tokenizer: Tokenizer

    def tokenize(
        self, texts: np.ndarray, length: int
    ) -> tuple[Int[np.ndarray, "text length"], Float[np.ndarray, "text length"]]:
        self.tokenizer.enable_truncation(length)
        self.tokenizer.enable_padding(length=length)
        encodings = self.tokenizer.encode_batch(texts.tolist())
        tokens = np.array([encoding.ids for encoding in encodings], np.int32)
        return tokens, np.array([encoding.attention_mask for encoding in encodings], np.float32)


def load_pretrained(name: str) -> Pretrained:
    """`name` is a model on the Hugging Face hub, or a folder with that model's files."""
    try:
        stored = json.loads(model_file(name, "config.json").read_bytes())
        settings: dict[str, Any] = {"layer_norm_eps": 1e-12}
        settings |= {_DISTILLED_SETTINGS.get(key, key): value for key, value in stored.items()}
        if settings["model_type"] not in ("bert", "distilbert") or settings["hidden_act"] != "gelu":
            raise ValueError("it is not a BERT or a DistilBERT with GELU activations")
        config = BertConfig(**{f.name: settings[f.name] for f in dataclasses.fields(BertConfig)})
        tensors = safetensors.numpy.load_file(model_file(name, "model.safetensors"))
        tokenizer = Tokenizer.from_file(str(model_file(name, "tokenizer.json")))
        return Pretrained(config, _convert(tensors, config), tokenizer)
    except Exception as error:  # tokenizers raises a bare Exception for a damaged file
        raise StudyError(
            f"Cannot load the encoder {name}: {error!r}. Name a BERT model on huggingface.co, or "
            "a folder with its config.json, tokenizer.json and model.safetensors."
        ) from error


def _convert(tensors: dict[str, np.ndarray], config: BertConfig) -> PyTree:
    named = {"embeddings.token_type_embeddings.weight": np.zeros((1, config.hidden_size), "f4")}
    for name, value in tensors.items():
        for other, usual in _OTHER_NAMES.items():
            name = name.replace(other, usual)
        named[name] = value.astype(np.float32, copy=False)

    def dense(name: str) -> PyTree:
        return {"kernel": named[f"{name}.weight"].T, "bias": named[f"{name}.bias"]}

    def norm(name: str) -> PyTree:
        return {"scale": named[f"{name}.LayerNorm.weight"], "bias": named[f"{name}.LayerNorm.bias"]}

    def layer(name: str) -> PyTree:
        return {
            **{part: dense(f"{name}.attention.self.{part}") for part in ("query", "key", "value")},
            "mix": dense(f"{name}.attention.output.dense"),
            "attention_norm": norm(f"{name}.attention.output"),
            "up": dense(f"{name}.intermediate.dense"),
            "down": dense(f"{name}.output.dense"),
            "output_norm": norm(f"{name}.output"),
        }

    embeddings = {
        "words": {"embedding": named["embeddings.word_embeddings.weight"]},
        "positions": named["embeddings.position_embeddings.weight"],
        "segment": named["embeddings.token_type_embeddings.weight"][0],
        "norm": norm("embeddings"),
    }
    layers = {f"layers_{i}": layer(f"encoder.layer.{i}") for i in range(config.num_hidden_layers)}
    return {"embeddings": embeddings, **layers}
