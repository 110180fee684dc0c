"""From the tensors that transformers saves to a `Decoder`."""

import pathlib
import re
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from simplicity_jax._src.lm.architecture import Architecture, read_architecture
from simplicity_jax._src.lm.decoder import Decoder, Layer
from simplicity_jax._src.lm.hub import Source, fetch, optional, read_json

_BODY = re.compile(r"^(transformer|gpt_neox|model)\.")
# Constants that older versions saved beside the weights.
_BUFFER = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.inv_freq$")
_FLOATS = ("F16", "BF16", "F32", "F64")
_LLAMA = {
    "embedding": "embed_tokens",
    "final_norm": "norm",
    "block": "layers",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "out": "self_attn.o_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}
_NAMES = {
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "gpt_neox": _LLAMA
    | {"embedding": "embed_in", "final_norm": "final_layer_norm", "out": "attention.dense"}
    | {"up": "mlp.dense_h_to_4h", "down": "mlp.dense_4h_to_h"},
    "gpt2": {"embedding": "wte", "final_norm": "ln_f", "block": "h", "out": "attn.c_proj"}
    | {"attention_norm": "ln_1", "mlp_norm": "ln_2", "up": "mlp.c_fc", "down": "mlp.c_proj"},
}


def load(name_or_folder: Source, *, revision: str | None = None) -> Decoder:
    """A GPT-2, GPT-NeoX (Pythia), Llama or Qwen2 model, as a pytree of float32 weights.

    Only `config.json` and safetensors are read. An architecture, a field or a tensor that would
    change the function and is not implemented raises `ValueError`, which names it.

    Args:
      name_or_folder: a name on the Hugging Face hub, or a folder in the same layout.
      revision: a branch, tag or commit on the hub, such as Pythia's "step1000".
    """
    shape = read_architecture(read_json(fetch(name_or_folder, revision, "config.json")))
    tensors, names = _Tensors(_weight_files(name_or_folder, revision)), _NAMES[shape.family]
    embedding, unembedding = _embeddings(shape, tensors)
    size = (shape.max_length, shape.width)
    model = Decoder(
        embedding,
        _on_device(tensors.take("wpe.weight", size)) if shape.family == "gpt2" else None,
        _blocks(shape, tensors),
        jax.tree.map(_on_device, _norm(shape, tensors, names["final_norm"])),
        unembedding,
        shape,
    )
    tensors.check_all_taken()
    return model


def _weight_files(source: Source, revision: str | None) -> list[pathlib.Path]:
    try:
        return [fetch(source, revision, "model.safetensors")]
    except (FileNotFoundError, ConnectionError) as single:  # offline, the shards may be cached
        try:
            index = fetch(source, revision, "model.safetensors.index.json")
        except (FileNotFoundError, ConnectionError) as error:
            if isinstance(single, ConnectionError):
                raise single from single.__cause__
            if isinstance(error, ConnectionError):
                raise
            raise FileNotFoundError(
                f"{single} Nor is there an index of shards. Only safetensors are read, since "
                "a .bin file is a pickle."
            ) from single
    try:
        shards = sorted(set(read_json(index)["weight_map"].values()))
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{index} has no weight_map.") from error
    if strays := [name for name in shards if pathlib.Path(name).name != name]:
        raise ValueError(f"{index} names {strays[0]}, which is outside the model's folder.")
    return [fetch(source, revision, name) for name in shards]


class _Tensors:
    """Each is taken once, so that what is left over shows."""

    def __init__(self, paths: Iterable[pathlib.Path]) -> None:
        safetensors, self._left = optional("safetensors"), dict[str, tuple[Any, str]]()
        for path in paths:
            try:
                file = safetensors.safe_open(path, "numpy")
            except safetensors.SafetensorError as error:
                raise ValueError(f"{path} is damaged: {error}") from error
            names = (name for name in file.keys() if not _BUFFER.search(name))  # noqa: SIM118
            self._left |= {_BODY.sub("", name): (file, name) for name in names}

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def take(self, name: str, shape: tuple[int, ...]) -> Any:
        if name not in self._left:
            raise ValueError(f"The model's files lack the tensor {name}.")
        file, stored = self._left.pop(name)
        kind, found = file.get_slice(stored).get_dtype(), tuple(file.get_slice(stored).get_shape())
        if kind not in _FLOATS or found != shape:
            raise ValueError(
                f"{stored} is {kind}{list(found)}. By config.json it should have the shape "
                f"{list(shape)}, in one of {', '.join(_FLOATS)}."
            )
        return file.get_tensor(stored)

    def check_all_taken(self) -> None:
        if left := [stored for _, stored in self._left.values()]:
            raise ValueError(
                f"The model's files hold tensors that its decoder has no use for: {left[:5]}."
            )


def _embeddings(shape: Architecture, tensors: _Tensors) -> tuple[Array, Array | None]:
    size = (shape.vocabulary, shape.width)
    name = f"{_NAMES[shape.family]['embedding']}.weight"
    head = "embed_out.weight" if "embed_out.weight" in tensors else "lm_head.weight"
    if shape.tied and name not in tensors and head in tensors:  # safetensors keeps either name
        name = head
    embedding = _on_device(tensors.take(name, size))
    if not shape.tied:
        return embedding, _on_device(tensors.take(head, size))
    if head in tensors and not np.array_equal(embedding, tensors.take(head, size).astype("f4")):
        raise ValueError(f"config.json sets tie_word_embeddings, but {head} is another array.")
    return embedding, None


def _blocks(shape: Architecture, tensors: _Tensors) -> Layer:
    """Filled a layer at a time and moved an array at a time, so that none is held twice."""
    stacks: list[np.ndarray] = []
    for i in range(shape.num_layers):
        layer = _block(shape, tensors, f"{_NAMES[shape.family]['block']}.{i}")
        arrays, structure = jax.tree.flatten(layer)
        stacks = stacks or [np.empty((shape.num_layers, *x.shape), np.float32) for x in arrays]
        for j, x in enumerate(arrays):
            stacks[j][i] = x
    return jax.tree.unflatten(structure, [_on_device(stacks.pop(0)) for _ in arrays])  # type: ignore[no-any-return]


def _on_device(x: np.ndarray) -> Array:
    return jax.device_put(x.astype(np.float32, copy=False)).block_until_ready()  # type: ignore[no-any-return]


def _block(shape: Architecture, tensors: _Tensors, prefix: str) -> Layer:
    names, width, (qkv_bias, out_bias, mlp_bias) = _NAMES[shape.family], shape.width, shape.biases
    heads, size = shape.num_heads, shape.head_size

    def dense(name: str, inputs: tuple[int, ...], outputs: tuple[int, ...], bias: bool) -> Layer:
        flat, transposed = (int(np.prod(inputs)), int(np.prod(outputs))), shape.family != "gpt2"
        kernel = tensors.take(f"{prefix}.{name}.weight", flat[::-1] if transposed else flat)
        layer = {"kernel": (kernel.T if transposed else kernel).reshape(inputs + outputs)}
        if bias:
            layer["bias"] = tensors.take(f"{prefix}.{name}.bias", flat[1:]).reshape(outputs)
        return layer

    def split(fused: Layer, axis: int) -> list[Layer]:
        return [{name: x.take(i, axis) for name, x in fused.items()} for i in range(3)]

    if shape.family == "gpt2":
        projections = split(dense("attn.c_attn", (width,), (3, heads, size), qkv_bias), -3)
    elif shape.family == "gpt_neox":
        fused = dense("attention.query_key_value", (width,), (heads, 3, size), qkv_bias)
        projections = split(fused, -2)
    else:
        projections = [
            dense(f"self_attn.{letter}_proj", (width,), (count, size), qkv_bias)
            for letter, count in zip("qkv", (heads, *[shape.num_groups] * 2), strict=True)
        ]
    attention = dict(zip(("query", "key", "value"), projections, strict=True))
    attention["out"] = dense(names["out"], (heads, size), (width,), out_bias)
    mlp = {"up": dense(names["up"], (width,), (shape.mlp_width,), mlp_bias)}
    mlp["down"] = dense(names["down"], (shape.mlp_width,), (width,), mlp_bias)
    if shape.llama_like:
        mlp["gate"] = dense("mlp.gate_proj", (width,), (shape.mlp_width,), mlp_bias)
    norms = ("attention_norm", "mlp_norm")
    layer = {name: _norm(shape, tensors, f"{prefix}.{names[name]}") for name in norms}
    return layer | {"attention": attention, "mlp": mlp}


def _norm(shape: Architecture, tensors: _Tensors, name: str) -> Layer:
    parts = {"scale": "weight"} | ({} if shape.llama_like else {"bias": "bias"})
    return {
        ours: tensors.take(f"{name}.{theirs}", (shape.width,)) for ours, theirs in parts.items()
    }
