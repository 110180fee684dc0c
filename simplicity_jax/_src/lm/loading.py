"""From the tensors that transformers saves to a `Decoder`."""

import math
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
_NORMS = "attention_norm", "attention_output_norm", "mlp_norm", "mlp_output_norm"


def load(name_or_folder: Source, *, revision: str | None = None) -> Decoder:
    """A language model, as a pytree of float32 weights.

    The families are Gemma 2 and 3, GPT-2, GPT-Neo, GPT-NeoX (Pythia), Llama, Mistral, OLMo 2, Phi,
    Phi-3, Qwen2, Qwen3 and SmolLM3.

    Only `config.json` and safetensors are read. An architecture, a field or a tensor that would
    change the function and is not implemented raises `ValueError`, which names it.

    Args:
      name_or_folder: a name on the Hugging Face hub, or a folder in the same layout.
      revision: a branch, tag or commit on the hub, such as Pythia's "step1000".
    """
    shape = read_architecture(read_json(fetch(name_or_folder, revision, "config.json")))
    tensors, names = _Tensors(_weight_files(name_or_folder, revision)), shape.traits.modules

    def if_present(module: str, kind: str, *size: int) -> Array | None:
        return (
            _on_device(tensors.take(f"{names[module]}.{kind}", size)) if module in names else None
        )

    embedding, unembedding = _embeddings(shape, tensors)
    model = Decoder(
        embedding,
        if_present("positions", "weight", shape.max_length, shape.width),
        _blocks(shape, tensors),
        jax.tree.map(_on_device, _norm(shape, tensors, names["final_norm"], (shape.width,))),
        unembedding,
        shape,
        if_present("unembedding_bias", "bias", shape.vocabulary),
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
    name = f"{shape.traits.modules['embedding']}.weight"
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
        layer = _block(shape, tensors, f"{shape.traits.modules['block']}.{i}")
        arrays, structure = jax.tree.flatten(layer)
        stacks = stacks or [np.empty((shape.num_layers, *x.shape), np.float32) for x in arrays]
        for j, x in enumerate(arrays):
            stacks[j][i] = x
    return jax.tree.unflatten(structure, [_on_device(stacks.pop(0)) for _ in arrays])  # type: ignore[no-any-return]


def _on_device(x: np.ndarray) -> Array:
    return jax.device_put(x.astype(np.float32, copy=False)).block_until_ready()  # type: ignore[no-any-return]


def _block(shape: Architecture, tensors: _Tensors, prefix: str) -> Layer:
    family, width, (qkv_bias, out_bias, mlp_bias) = shape.traits, shape.width, shape.biases
    names = {ours: f"{prefix}.{theirs}" for ours, theirs in family.modules.items()}
    heads, size = shape.num_heads, shape.head_size
    counts = {"query": heads, "key": shape.num_groups, "value": shape.num_groups}

    def dense(name: str, inputs: tuple[int, ...], outputs: tuple[int, ...], bias: bool) -> Layer:
        flat = math.prod(inputs), math.prod(outputs)
        kernel = tensors.take(f"{names[name]}.weight", flat if family.inputs_first else flat[::-1])
        layer = {"kernel": (kernel if family.inputs_first else kernel.T).reshape(inputs + outputs)}
        if bias:
            layer["bias"] = tensors.take(f"{names[name]}.bias", flat[1:]).reshape(outputs)
        return layer

    def split(fused: Layer, places: dict[str, Any]) -> Layer:
        return {part: {k: x[..., at, :] for k, x in fused.items()} for part, at in places.items()}

    if "qkv" not in names:
        attention = {x: dense(x, (width,), (n, size), qkv_bias) for x, n in counts.items()}
    elif family.fused == "by_head":
        fused = dense("qkv", (width,), (heads, 3, size), qkv_bias)
        attention = split(fused, {"query": 0, "key": 1, "value": 2})
    else:
        fused, end = dense("qkv", (width,), (sum(counts.values()), size), qkv_bias), -counts["key"]
        places = {"query": slice(heads), "key": slice(heads, end), "value": slice(end, None)}
        attention = split(fused, places)
    attention["out"] = dense("out", (heads, size), (width,), out_bias)
    for part in ("query", "key"):
        if (name := f"{part}_norm") in names:
            span = (counts[part], size) if family.norm_over_heads else (size,)
            attention[name] = _norm(shape, tensors, names[name], span)
    if "gate_up" in names:
        fused = dense("gate_up", (width,), (2, shape.mlp_width), mlp_bias)
        mlp = split(fused, {"gate": 0, "up": 1})
    else:
        inward = (name for name in ("gate", "up") if name in names)
        mlp = {name: dense(name, (width,), (shape.mlp_width,), mlp_bias) for name in inward}
    mlp["down"] = dense("down", (shape.mlp_width,), (width,), mlp_bias)
    layer = {x: _norm(shape, tensors, names[x], (width,)) for x in _NORMS if x in names}
    return layer | {"attention": attention, "mlp": mlp}


def _norm(shape: Architecture, tensors: _Tensors, name: str, span: tuple[int, ...]) -> Layer:
    def take(kind: str) -> Any:
        return tensors.take(f"{name}.{kind}", (math.prod(span),)).reshape(span).astype(np.float32)

    layer = {"scale": take("weight")}
    if shape.traits.norm_offset:
        layer["scale"] += shape.traits.norm_offset
    return layer if shape.traits.rms else layer | {"bias": take("bias")}
