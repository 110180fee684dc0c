"""The registry: how each `model_type` of transformers differs from Llama."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

Config = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Family:
    """Settings go by Llama's names, and `read_architecture` has the defaults that most share."""

    # Our name for a module, and theirs. Which are present decides what a block holds.
    modules: Mapping[str, str]
    fields: Mapping[str, str] = dataclasses.field(default_factory=dict)  # a setting's own name
    defaults: Config = dataclasses.field(default_factory=dict)
    fixed: Config = dataclasses.field(default_factory=dict)  # whatever config.json says
    refused: tuple[str, ...] = ()  # fields that are not implemented, if set
    merged_code: str | None = None  # a pattern for the code in "auto_map" that transformers took in
    rms: bool = True  # whether norms have no bias, and keep the mean
    # How one tensor holds the query, key and value: in turn, or in turn within each head.
    fused: Literal["whole", "by_head"] = "whole"
    inputs_first: bool = False  # the layout of a stored kernel
    norm_over_heads: bool = False  # whether the query's and key's norms span all heads
    norm_offset: float = 0.0  # added to the stored scales
    scales_embedding: bool = False  # by the root of the width
    partial_rotation: bool = False
    # Without "layer_types": whether each of so many layers attends within a window.
    sliding: Callable[[Config, int], Sequence[bool]] | None = None


def _all_but_every(period: int, layers: int) -> list[bool]:
    return [(i + 1) % period != 0 for i in range(layers)]


def rotated_layers(config: Config, layers: int) -> Sequence[bool]:
    every = _all_but_every(config.get("no_rope_layer_interval", layers + 1), layers)
    return config.get("no_rope_layers", every)  # type: ignore[no-any-return]


def _every_layer(config: Config, layers: int) -> list[bool]:
    return ["sliding_window" in config] * layers


def _upper_layers(config: Config, layers: int) -> list[bool]:
    first = config.get("max_window_layers", 28)
    return ["sliding_window" in config and i >= first for i in range(layers)]


def _unrotated_layers(config: Config, layers: int) -> list[bool]:
    return ["sliding_window" in config and not x for x in rotated_layers(config, layers)]


def _gemma_layers(config: Config, layers: int) -> list[bool]:
    return _all_but_every(config["sliding_window_pattern"], layers)


def _neo_layers(config: Config, layers: int) -> list[bool]:
    kinds = [kind for cycle, times in config["attention_types"] for kind in cycle * times]
    if len(kinds) != layers or set(kinds) - {"global", "local"}:
        raise ValueError(
            f'attention_types in config.json must give "global" or "local" for each of {layers} '
            f"layers; got {config['attention_types']!r}."
        )
    return [kind == "local" for kind in kinds]


def _without(modules: Mapping[str, str], *names: str) -> dict[str, str]:
    return {ours: theirs for ours, theirs in modules.items() if ours not in names}


_QKV = "query", "key", "value"
_LLAMA = {"embedding": "embed_tokens", "block": "layers", "final_norm": "norm"}
_LLAMA |= {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
_LLAMA |= {name: f"self_attn.{name[0]}_proj" for name in (*_QKV, "out")}
_LLAMA |= {name: f"mlp.{name}_proj" for name in ("gate", "up", "down")}
_QK_NORMS = {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"}
_OUTPUT_NORMS = {"attention_output_norm": "post_attention_layernorm"}
_OUTPUT_NORMS |= {"mlp_output_norm": "post_feedforward_layernorm"}
_GEMMA = _LLAMA | _OUTPUT_NORMS | {"mlp_norm": "pre_feedforward_layernorm"}
_GPT = {"embedding": "wte", "positions": "wpe", "block": "h", "final_norm": "ln_f"}
_GPT |= {"attention_norm": "ln_1", "mlp_norm": "ln_2", "up": "mlp.c_fc", "down": "mlp.c_proj"}

_BIASED = {"attention_bias": True, "mlp_bias": True}
_UNBIASED = {"attention_bias": False, "mlp_bias": False}
_EVEN_HEADS = {"head_dim": None, "num_key_value_heads": None}
_GPT_FIELDS = {"hidden_act": "activation_function", "rms_norm_eps": "layer_norm_epsilon"}
_GPT_DEFAULTS = {"hidden_act": "gelu_new", "rms_norm_eps": 1e-5, "tie_word_embeddings": True}
_GEMMA_DEFAULTS = {"hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": True}
_GEMMA_DEFAULTS |= {"head_dim": 256, "num_key_value_heads": 4, "query_pre_attn_scalar": 256}
_GEMMA_DEFAULTS |= {"sliding_window": 4096}
_QWEN_DEFAULTS = {"use_sliding_window": False, "sliding_window": 4096, "num_key_value_heads": 32}

FAMILIES = {
    "gemma2": Family(
        _GEMMA,
        fields={"hidden_act": "hidden_activation"},
        defaults=_GEMMA_DEFAULTS | {"attn_logit_softcapping": 50, "final_logit_softcapping": 30},
        fixed={"mlp_bias": False, "sliding_window_pattern": 2},
        norm_offset=1.0,
        scales_embedding=True,
        sliding=_gemma_layers,
    ),
    "gemma3_text": Family(
        _GEMMA | _QK_NORMS,
        fields={"hidden_act": "hidden_activation"},
        defaults=_GEMMA_DEFAULTS
        | {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "sliding_window_pattern": 6}
        | {"final_logit_softcapping": None},
        fixed={"mlp_bias": False},
        refused=("attn_logit_softcapping",),  # transformers reads it, and does not apply it
        norm_offset=1.0,
        scales_embedding=True,
        sliding=_gemma_layers,
    ),
    "gpt2": Family(
        _GPT | {"qkv": "attn.c_attn", "out": "attn.c_proj"},
        fields=_GPT_FIELDS
        | {"hidden_size": "n_embd", "intermediate_size": "n_inner", "num_hidden_layers": "n_layer"}
        | {"num_attention_heads": "n_head", "max_position_embeddings": "n_positions"},
        defaults=_GPT_DEFAULTS,
        fixed=_BIASED | _EVEN_HEADS,
        rms=False,
        inputs_first=True,
    ),
    "gpt_neo": Family(
        _GPT
        | {name: f"attn.attention.{name[0]}_proj" for name in _QKV}
        | {"out": "attn.attention.out_proj"},
        fields=_GPT_FIELDS
        | {"num_hidden_layers": "num_layers", "num_attention_heads": "num_heads"}
        | {"sliding_window": "window_size"},
        defaults=_GPT_DEFAULTS
        | {"sliding_window": 256, "attention_types": [[["global", "local"], 12]]},
        fixed=_BIASED | _EVEN_HEADS | {"qkv_bias": False, "query_pre_attn_scalar": 1},
        refused=("layer_types",),
        rms=False,
        sliding=_neo_layers,
    ),
    "gpt_neox": Family(
        _without(_LLAMA, *_QKV, "gate")
        | {"embedding": "embed_in", "final_norm": "final_layer_norm"}
        | {"qkv": "attention.query_key_value", "out": "attention.dense"}
        | {"up": "mlp.dense_h_to_4h", "down": "mlp.dense_4h_to_h"},
        fields={"rms_norm_eps": "layer_norm_eps", "rope_theta": "rotary_emb_base"}
        | {"partial_rotary_factor": "rotary_pct"},
        defaults={"hidden_act": "gelu", "rms_norm_eps": 1e-5, "attention_bias": True}
        | {"partial_rotary_factor": 0.25, "use_parallel_residual": True},
        fixed=_EVEN_HEADS | {"mlp_bias": True},
        rms=False,
        fused="by_head",
        partial_rotation=True,
    ),
    "llama": Family(_LLAMA),
    "mistral": Family(
        _LLAMA,
        defaults={"num_key_value_heads": 8, "sliding_window": 4096},
        fixed=_UNBIASED,
        sliding=_every_layer,
    ),
    "olmo2": Family(
        _without(_LLAMA, "attention_norm", "mlp_norm") | _OUTPUT_NORMS | _QK_NORMS,
        defaults={"rms_norm_eps": 1e-5},
        fixed={"mlp_bias": False},
        norm_over_heads=True,
    ),
    "phi": Family(
        _without(_LLAMA, "gate", "mlp_norm")
        | {"final_norm": "final_layernorm", "unembedding_bias": "lm_head"}
        | {"out": "self_attn.dense", "up": "mlp.fc1", "down": "mlp.fc2"},
        fields={"rms_norm_eps": "layer_norm_eps"},
        defaults={"hidden_act": "gelu_new", "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5},
        fixed=_BIASED | {"use_parallel_residual": True},
        refused=("qk_layernorm",),
        rms=False,
        partial_rotation=True,
    ),
    "phi3": Family(
        _without(_LLAMA, *_QKV, "gate", "up")
        | {"qkv": "self_attn.qkv_proj", "gate_up": "mlp.gate_up_proj"},
        defaults={"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096},
        fixed=_UNBIASED,
        merged_code=r"(microsoft/[\w.-]+--)?((modeling|configuration)_phi3\.Phi3\w+|Xenova/gpt-4o)",
        refused=("layer_types",),
        partial_rotation=True,
        sliding=_every_layer,
    ),
    "qwen2": Family(
        _LLAMA, defaults=_QWEN_DEFAULTS, fixed=_UNBIASED | {"qkv_bias": True}, sliding=_upper_layers
    ),
    "qwen3": Family(
        _LLAMA | _QK_NORMS,
        defaults=_QWEN_DEFAULTS | {"head_dim": 128},
        fixed={"mlp_bias": False},
        sliding=_upper_layers,
    ),
    "smollm3": Family(
        _LLAMA,
        defaults={"num_key_value_heads": 4, "tie_word_embeddings": True, "rope_theta": 2e6}
        | {"no_rope_layers": None, "no_rope_layer_interval": 4, "use_sliding_window": False},
        sliding=_unrotated_layers,
    ),
}
