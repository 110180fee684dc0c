"""From a model's config.json to the few choices that set our decoder's function."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), jax.nn.gelu),
    "relu": jax.nn.relu,
    **dict.fromkeys(("silu", "swish"), jax.nn.silu),
}
# Fields that change the function, with the one value that is implemented. Null is no change either.
_FIXED = {
    "add_cross_attention": False,
    "auto_map": {},  # names code to download and run
    "is_causal": True,
    "pruned_heads": {},
    "quantization_config": {},
    "rope_interleaved": False,
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
    "use_mrope": False,
    "use_sliding_window": False,
}
_FAMILIES = ("gpt2", "gpt_neox", "llama", "qwen2")


@dataclasses.dataclass(frozen=True)
class Architecture:
    family: str
    vocabulary: int
    max_length: int
    num_layers: int
    width: int
    mlp_width: int
    num_heads: int
    num_groups: int  # of heads that share keys and values
    head_size: int
    activation: str
    epsilon: float
    tied: bool  # whether the embedding also gives the logits
    biases: tuple[
        bool, bool, bool
    ]  # of query, key and value; of the attention's output; of the MLP
    frequencies: tuple[float, ...] = ()  # of the rotations; none where positions are learned
    parallel: bool = False  # whether the MLP reads the block's input, and not the attention's sum

    @property
    def llama_like(self) -> bool:
        """With RMS norms and a gated MLP."""
        return self.family in ("llama", "qwen2")


def read_architecture(config: Any) -> Architecture:
    """Absent fields have the defaults that transformers gives them. Sizes must be stated."""
    family = config.get("model_type") if isinstance(config, Mapping) else None
    if family not in _FAMILIES:
        raise ValueError(f"model_type {family!r} is not implemented. These are: {_FAMILIES}.")
    config = {name: value for name, value in config.items() if value is not None}
    for name, value in _FIXED.items():
        if config.get(name, value) != value:
            raise _not_implemented(name, config[name])
    if set(config.get("layer_types", ())) - {"full_attention"}:
        raise _not_implemented("layer_types", config["layer_types"])
    try:
        return _gpt2(config) if family == "gpt2" else _rotary(family, config)
    except KeyError as error:
        raise ValueError(f"config.json lacks the field {error}.") from error


def _gpt2(config: Mapping[str, Any]) -> Architecture:
    width, heads = _size(config, "n_embd"), _size(config, "n_head")
    return Architecture(
        "gpt2",
        _size(config, "vocab_size"),
        _size(config, "n_positions"),
        _size(config, "n_layer"),
        width,
        _size(config, "n_inner", 4 * width),
        heads,
        heads,
        width // heads,
        _activation(config, "activation_function", "gelu_new"),
        config.get("layer_norm_epsilon", 1e-5),
        config.get("tie_word_embeddings", True),
        (True, True, True),
    )


def _rotary(family: str, config: Mapping[str, Any]) -> Architecture:
    width, heads = _size(config, "hidden_size"), _size(config, "num_attention_heads")
    neox = family == "gpt_neox"
    head_size = width // heads if neox else _size(config, "head_dim", width // heads)
    attention_bias = config.get("attention_bias", neox)
    biases = attention_bias, attention_bias, neox or config.get("mlp_bias", False)
    return Architecture(
        family,
        _size(config, "vocab_size"),
        _size(config, "max_position_embeddings"),
        _size(config, "num_hidden_layers"),
        width,
        _size(config, "intermediate_size"),
        heads,
        heads if neox else _size(config, "num_key_value_heads", heads),
        head_size,
        _activation(config, "hidden_act", "gelu" if neox else "silu"),
        config.get("layer_norm_eps", 1e-5) if neox else config.get("rms_norm_eps", 1e-6),
        config.get("tie_word_embeddings", False),
        (True, False, False) if family == "qwen2" else biases,
        _frequencies(config, head_size, neox),
        neox and config.get("use_parallel_residual", True),
    )


def _frequencies(config: Mapping[str, Any], head_size: int, neox: bool) -> tuple[float, ...]:
    field = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = {
        "rope_theta": config.get("rotary_emb_base" if neox else "rope_theta", 10_000),
        "partial_rotary_factor": config.get("rotary_pct", 0.25) if neox else 1,
    } | dict(config.get(field, {}))
    share = rope["partial_rotary_factor"]
    if not neox and (share != 1 or config.get("partial_rotary_factor", 1) != 1):
        raise _not_implemented("partial_rotary_factor", config.get("partial_rotary_factor", share))
    size, kind = int(head_size * share), rope.get("rope_type", rope.get("type", "default"))
    found = float(rope["rope_theta"]) ** -(np.arange(0, size, 2) / size)
    if kind == "linear":
        found /= rope["factor"]
    elif kind == "llama3":  # slows only the rotations that are slow already
        turns = found * rope["original_max_position_embeddings"] / (2 * np.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        found *= kept + (1 - kept) / rope["factor"]
    elif kind != "default":
        raise _not_implemented(field, config[field])
    return tuple(found.tolist())


def _size(config: Mapping[str, Any], name: str, default: int | None = None) -> int:
    size = config[name] if default is None else config.get(name, default)
    if type(size) is not int or size < 1:
        raise ValueError(f"{name} in config.json must be a positive integer; got {size!r}.")
    return size


def _activation(config: Mapping[str, Any], field: str, default: str) -> str:
    if (name := config.get(field, default)) not in ACTIVATIONS:
        raise _not_implemented(field, name)
    return str(name)


def _not_implemented(field: str, value: Any) -> ValueError:
    return ValueError(
        f"config.json sets {field} to {value!r}, which changes the model's function and is not "
        "implemented."
    )
