"""From a model's config.json to the few choices that set our decoder's function."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from simplicity_jax._src.lm.families import FAMILIES, Config, Family, rotated_layers

ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), jax.nn.gelu),
    "relu": jax.nn.relu,
    **dict.fromkeys(("silu", "swish"), jax.nn.silu),
}
# Fields that change the function, with the one value that is implemented. Null is no change either.
_FIXED = {
    "add_cross_attention": False,
    "is_causal": True,
    "per_layer_config": {},
    "pruned_heads": {},
    "quantization_config": {},
    "rope_interleaved": False,
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
    "use_bidirectional_attention": False,
    "use_mrope": False,
}
# Settings that only the families with a default for them read. To the others they mean nothing.
_SPECIAL = (
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "no_rope_layer_interval",
    "no_rope_layers",
    "qkv_bias",
    "query_pre_attn_scalar",
    "rope_local_base_freq",
    "use_parallel_residual",
    "use_sliding_window",
)
# Null turns these off. Elsewhere it stands for the default.
_NULLABLE = (
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "num_key_value_heads",
    "sliding_window",
)
_FULL, _SLIDING = "full_attention", "sliding_attention"
_LONG_ROPE = "longrope", "su"
Frequencies = tuple[float, ...]


@dataclasses.dataclass(frozen=True, repr=False)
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
    biases: tuple[bool, bool, bool]  # of query, key and value; of their output; of the MLP
    frequencies: Frequencies  # of the rotations; none where positions are learned
    parallel: bool  # whether the MLP reads the block's input, and not the attention's sum
    windows: tuple[int | None, ...] = ()  # the tokens that each layer sees, if any has a limit
    window_frequencies: Frequencies | None = None  # of layers with a window, if they have their own
    unrotated: tuple[int, ...] = ()  # layers
    score_scale: float | None = None  # in place of head_size ** -0.5
    score_cap: float | None = None
    logit_cap: float | None = None
    rotation_scale: float | None = None  # of the rotated part of each query and key

    def __repr__(self) -> str:
        """It names stored runs. Defaults are left out, so that a new field renames none."""
        fields = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        shown = (f"{field.name}={value!r}" for field, value in fields if value != field.default)
        return f"Architecture({', '.join(shown)})"

    @property
    def traits(self) -> Family:
        return FAMILIES[self.family]

    def reach(self, layer: int) -> tuple[int | None, Frequencies]:
        """A layer's window and rotations."""
        window = self.windows[layer] if self.windows else None
        if layer in self.unrotated:
            return window, (0.0,) * len(self.frequencies)
        return window, (window and self.window_frequencies) or self.frequencies


def read_architecture(stored: Any) -> Architecture:
    """Absent fields have the defaults that transformers gives them. Sizes must be stated."""
    name = stored.get("model_type") if isinstance(stored, Mapping) else None
    if not isinstance(name, str) or name not in FAMILIES:
        raise ValueError(
            f"model_type {name!r} is not implemented. These are: {', '.join(FAMILIES)}."
        )
    for field, value in (_FIXED | dict.fromkeys(FAMILIES[name].refused, False)).items():
        if stored.get(field) not in (None, value):
            raise _not_implemented(field, stored[field])
    merged, code = FAMILIES[name].merged_code, stored.get("auto_map")  # to download and run
    if not all(merged and re.fullmatch(merged, str(x)) for x in jax.tree.leaves(code)):
        raise _not_implemented("auto_map", code)
    try:
        return _architecture(name, _settings(FAMILIES[name], stored))
    except KeyError as error:
        field = FAMILIES[name].fields.get(error.args[0], error.args[0])
        raise ValueError(f"config.json lacks the field {field!r}.") from error


def _settings(family: Family, stored: Config) -> Config:
    """By Llama's names, with the family's defaults. What is turned off is absent."""
    given = {name: x for name, x in stored.items() if name not in family.fields}
    given |= {ours: stored[theirs] for ours, theirs in family.fields.items() if theirs in stored}
    given = {
        name: x
        for name, x in given.items()
        if (x is not None or name in _NULLABLE)
        and (name in family.defaults or name not in _SPECIAL)
    }
    config = {**family.defaults, **given, **family.fixed}
    if not config.get("use_sliding_window", True):
        config["sliding_window"] = None
    return {name: x for name, x in config.items() if x is not None}


def _architecture(name: str, config: Config) -> Architecture:
    family = FAMILIES[name]
    size = functools.partial(_size, family, config)
    width, heads = size("hidden_size"), size("num_attention_heads")
    layers, head_size = size("num_hidden_layers"), size("head_dim", width // heads)
    if heads % (groups := size("num_key_value_heads", heads)):
        raise ValueError(f"num_key_value_heads in config.json is {groups}, for {heads} heads.")
    if (activation := config.get("hidden_act", "silu")) not in ACTIVATIONS:
        raise _not_implemented(family.fields.get("hidden_act", "hidden_act"), activation)
    if len(rotated := rotated_layers(config, layers)) < layers:
        raise ValueError(f"no_rope_layers in config.json must cover all {layers} layers.")
    learned, bias = "positions" in family.modules, config.get("attention_bias", False)
    frequencies = functools.partial(_frequencies, family, config, head_size)
    scalar = _positive(config, "query_pre_attn_scalar")
    max_length, rotation_scale = _long_rope(config, size("max_position_embeddings"))
    return Architecture(
        name,
        size("vocab_size"),
        max_length,
        layers,
        width,
        size("intermediate_size", 4 * width if learned else None),
        heads,
        groups,
        head_size,
        activation,
        config.get("rms_norm_eps", 1e-6),
        config.get("tie_word_embeddings", False),
        (config.get("qkv_bias", bias), bias, config.get("mlp_bias", False)),
        () if learned else frequencies(_FULL),
        config.get("use_parallel_residual", False),
        _windows(family, config, layers),
        frequencies(_SLIDING) if "rope_local_base_freq" in config else None,
        tuple(i for i in range(layers) if not rotated[i]),
        scalar and scalar**-0.5,
        _positive(config, "attn_logit_softcapping"),
        _positive(config, "final_logit_softcapping"),
        rotation_scale,
    )


def _long_rope(config: Config, max_length: int) -> tuple[int, float | None]:
    """The longest row, and the rotations' scale.

    Past its original length LongRoPE turns by other factors, which depend on the rest of the batch.
    """
    rope = config.get("rope_scaling") or config.get("rope_parameters", {})
    if rope.get("rope_type", rope.get("type")) not in _LONG_ROPE:
        return max_length, None
    original = {**rope, **config}["original_max_position_embeddings"]
    stretch = max(rope.get("factor") or max_length / original, 1)
    scale = rope.get("attention_factor") or (1 + np.log(stretch) / np.log(original)) ** 0.5
    return min(original, max_length), float(scale)


def _windows(family: Family, config: Config, layers: int) -> tuple[int | None, ...]:
    if kinds := config.get("layer_types"):
        known = {_FULL, _SLIDING} if family.sliding and "sliding_window" in config else {_FULL}
        if set(kinds) - known or len(kinds) != layers:
            raise _not_implemented("layer_types", kinds)
        sliding = [kind == _SLIDING for kind in kinds]
    else:
        sliding = list(family.sliding(config, layers)) if family.sliding else []
    if not any(sliding):
        return ()
    return tuple(_size(family, config, "sliding_window") if x else None for x in sliding)


def _frequencies(family: Family, config: Config, head_size: int, layer_type: str) -> Frequencies:
    field = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    theta, given = config.get("rope_theta", 10_000), config.get(field, {})
    if "rope_local_base_freq" in config:  # each type of layer has its own
        by_type = config.get("rope_parameters", {})
        if set(by_type) - {_FULL, _SLIDING}:
            raise _not_implemented("rope_parameters", by_type)
        given = by_type.get(layer_type) or {}
        if layer_type == _FULL:
            given = given | config.get("rope_scaling", {})
        else:
            theta = config["rope_local_base_freq"]
    if {_FULL, _SLIDING} & set(given):
        raise _not_implemented(field, config[field])
    share = config.get("partial_rotary_factor", 1)
    rope = {"rope_theta": theta, "partial_rotary_factor": share} | dict(given)
    if (share := rope["partial_rotary_factor"]) != 1 and not family.partial_rotation:
        raise _not_implemented("partial_rotary_factor", share)
    size, kind = int(head_size * share), rope.get("rope_type", rope.get("type", "default"))
    found = float(rope["rope_theta"]) ** -(np.arange(0, size, 2) / size)
    if kind == "linear":
        found /= rope["factor"]
    elif kind == "llama3":  # slows only the rotations that are slow already
        turns = found * {**rope, **config}["original_max_position_embeddings"] / (2 * np.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        found *= kept + (1 - kept) / rope["factor"]
    elif kind in _LONG_ROPE and np.shape(rope.get("short_factor", ())) == found.shape:
        found /= rope["short_factor"]
    elif kind != "default":
        raise _not_implemented(field, config[field])
    return tuple(found.tolist())


def _size(family: Family, config: Config, name: str, default: int | None = None) -> int:
    size = config[name] if default is None else config.get(name, default)
    if type(size) is not int or size < 1:
        field = family.fields.get(name, name)
        raise ValueError(f"{field} in config.json must be a positive integer; got {size!r}.")
    return size


def _positive(config: Config, name: str) -> float | None:
    if name not in config:
        return None
    if type(value := config[name]) not in (int, float) or not 0 < value < np.inf:
        raise ValueError(f"{name} in config.json must be a positive number; got {value!r}.")
    return float(value)


def _not_implemented(field: str, value: Any) -> ValueError:
    return ValueError(
        f"config.json sets {field} to {value!r}, which changes the model's function and is not "
        "implemented."
    )
