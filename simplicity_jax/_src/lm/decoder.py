"""One decoder for every family, scanned over its layers."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct, traverse_util
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from simplicity_jax._src.core.checks import widen
from simplicity_jax._src.core.control import is_traced, when
from simplicity_jax._src.lm.architecture import ACTIVATIONS, Architecture, Frequencies
from simplicity_jax._src.objective.model import Weights
from simplicity_jax._src.objective.objective import SPARING
from simplicity_jax._src.objective.weighted import Weighted, weighted

PADDING = -1
_MOST_LOGITS = 2**25  # held at once
_PRODUCTS = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
Tokens = Int[ArrayLike, "sequence position"]
Stream = Float[Array, "sequence position width"]
Presence = Float[Array, "sequence position"]  # 1 at a token and 0 at padding
Layer = dict[str, Any]
Masks = dict[str, Bool[Array, "layer ..."]]


class Decoder(struct.PyTreeNode):
    """A pytree of weights. Those of `blocks` lead with the layer, and are laid out as in Flax."""

    embedding: Float[Array, "token width"]
    positions: Float[Array, "position width"] | None
    blocks: Layer
    final_norm: Layer
    unembedding: Float[Array, "token width"] | None
    architecture: Architecture = struct.field(pytree_node=False)
    unembedding_bias: Float[Array, " token"] | None = None

    def __repr__(self) -> str:
        shape, size = self.architecture, sum(map(np.size, jax.tree.leaves(self)))
        return (
            f"Decoder({shape.family}, {shape.num_layers} layers of {shape.num_heads} heads, "
            f"width {shape.width}, {size:,} weights)"
        )


class _Below(NamedTuple):
    blocks: Layer  # at w*
    depth: Int[Array, ""]  # of those that do not move. Traced, so that heads compile once


def token_losses(model: Decoder, tokens: Tokens) -> Float[Array, "sequence position-1"]:
    """The cross-entropy of each token but the first, given those before it; NaN at padding.

    Padding is -1, and may stand anywhere. Logits are made for a few hundred tokens at a time.
    """
    return _token_losses(model, check_tokens(model.architecture, tokens))


def loss(model: Decoder, tokens: Tokens) -> Weighted:
    """The `loss_fn` of a language model: the mean of `token_losses` over the real tokens."""
    tokens = check_tokens(model.architecture, tokens)
    return weighted(_token_losses(model, tokens), is_predicted(tokens))


def _loss_above(origin: Weights, masks: Masks, model: Decoder, tokens: Tokens) -> Weighted:
    """`loss`, for which the blocks below the first that moves run once, and take no gradient."""
    stacked = [name for name in origin if name.startswith("blocks/")]
    if origin.keys() & {"embedding", "positions"} or not masks.keys() >= set(stacked):
        return loss(model, tokens)
    moves = jnp.zeros(model.architecture.num_layers, bool)
    for name in stacked:
        moves |= masks[name].any(tuple(range(1, masks[name].ndim)))
    held = {
        path: origin.get(f"blocks/{path}", x).astype(x.dtype)
        for path, x in traverse_util.flatten_dict(model.blocks, sep="/").items()
    }
    below = _Below(traverse_util.unflatten_dict(held, sep="/"), moves.argmax())
    tokens = check_tokens(model.architecture, tokens)
    return weighted(_token_losses(model, tokens, below), is_predicted(tokens))


SPARING[loss] = _loss_above


def embed(model: Decoder, tokens: Tokens) -> tuple[Stream, Presence]:
    """An `embed_fn` for `effective_degree`, whose `apply_fn` is then `next_logits`.

    Sequences are aligned at their ends. Along a path, a token that only one has fades in.
    """
    tokens = check_tokens(model.architecture, tokens)
    order = jnp.argsort(tokens != PADDING, axis=1, stable=True)
    return _embed(model, jnp.take_along_axis(tokens, order, axis=1))


def next_logits(
    model: Decoder, embedded: tuple[Stream, Presence]
) -> Float[Array, "sequence token"]:
    """The logits of the token that would follow each sequence, from what `embed` gives."""
    return _logits(model, _transform(model, *embedded)[:, -1])


def is_predicted(tokens: Any) -> Any:
    """Which of the tokens after the first are real, and follow a real one."""
    return (tokens[:, :-1] != PADDING) & (tokens[:, 1:] != PADDING)


def check_tokens(shape: Architecture, given: Tokens) -> Any:
    tokens: Any = given if isinstance(given, jax.Array) else np.asarray(given)
    if tokens.ndim != 2 or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise TypeError(
            f"tokens must be integers of shape (sequence, position); got {tokens.dtype}"
            f"{list(tokens.shape)}. sj.lm.sequences makes them."
        )
    if not 2 <= tokens.shape[1] <= shape.max_length:
        raise ValueError(
            f"Sequences must hold 2 to {shape.max_length} tokens; these hold {tokens.shape[1]}."
        )
    if not is_traced(tokens) and tokens.size:
        low, high = int(tokens.min()), int(tokens.max())
        if low < PADDING or high >= shape.vocabulary:
            raise ValueError(
                f"tokens run from {low} to {high}, but the model has {shape.vocabulary} and "
                f"padding is {PADDING}. Use the model's own tokenizer."
            )
    return tokens.astype(np.int32)


@jax.jit
def _token_losses(model: Decoder, tokens: Array, below: _Below | None = None) -> Array:
    stream, targets = _transform(model, *_embed(model, tokens[:, :-1]), below), tokens[:, 1:]

    def cross_entropy(row: tuple[Array, Array]) -> Array:
        logits = widen(_logits(model, row[0]))
        return optax.softmax_cross_entropy_with_integer_labels(logits, row[1])

    rows = stream.reshape(targets.size, -1), jnp.maximum(targets, 0).ravel()
    if (most := max(_MOST_LOGITS // model.architecture.vocabulary, 1)) >= targets.size:
        losses = cross_entropy(rows)
    else:  # the gradient makes each part's logits again
        losses = jax.lax.map(jax.checkpoint(cross_entropy), rows, batch_size=most)
    # Under jit, a token that the model lacks can only show as NaN.
    return jnp.where(is_predicted(tokens) & (targets >= 0), losses.reshape(targets.shape), jnp.nan)


def _embed(model: Decoder, tokens: Array) -> tuple[Stream, Presence]:
    real = tokens != PADDING
    stream = model.embedding.at[tokens * real].get(mode="fill", wrap_negative_indices=False)
    if model.architecture.traits.scales_embedding:
        stream *= model.architecture.width**0.5
    if model.positions is not None:
        stream += model.positions[jnp.maximum(real.cumsum(1) - 1, 0)]
    return stream, real.astype(jnp.float32)


def _transform(
    model: Decoder, stream: Stream, presence: Presence, below: _Below | None = None
) -> Stream:
    shape = model.architecture
    reaches = [shape.reach(i) for i in range(shape.num_layers)]
    kinds = list(dict.fromkeys(reaches))
    tables = jax.tree.map(lambda *x: jnp.stack(x), *(_view(presence, *kind) for kind in kinds))
    if scale := shape.rotation_scale:
        tables = tables._replace(cos=scale * tables.cos, sin=scale * tables.sin)

    def norm(layer: Layer, name: str, x: Stream) -> Stream:
        return _norm(shape, layer[name], x) if name in layer else x

    def block(stream: Stream, layer: Layer, number: Array) -> Stream:
        kind = jnp.array([kinds.index(x) for x in reaches], np.int32)[number]
        seen = norm(layer, "attention_norm", stream)
        update = _attention(shape, layer["attention"], seen, _View(*(x[kind] for x in tables)))
        attended = stream + norm(layer, "attention_output_norm", update)
        if not shape.parallel:
            seen = norm(layer, "mlp_norm", attended)
        elif "mlp_norm" in layer:  # else the two share a norm
            seen = norm(layer, "mlp_norm", stream)
        return attended + norm(layer, "mlp_output_norm", _mlp(shape, layer["mlp"], seen))

    # The gradient keeps only the products. The rest is quicker to make again than to store.
    @functools.partial(jax.checkpoint, prevent_cse=False, policy=_PRODUCTS)
    def above(stream: Stream, scanned: tuple[Layer, Array]) -> tuple[Stream, None]:
        is_due = below is None or scanned[1] >= below.depth
        return when(is_due, lambda: block(stream, *scanned), lambda: stream), None

    if below is not None:
        stream = jax.lax.fori_loop(
            0,
            below.depth,
            lambda i, x: block(x, jax.tree.map(lambda w: w[i], below.blocks), i),
            stream,
        )
    scanned = model.blocks, np.arange(shape.num_layers, dtype=np.int32)
    return _norm(shape, model.final_norm, jax.lax.scan(above, stream, scanned)[0])


class _View(NamedTuple):
    """What a layer knows of the tokens' places."""

    bias: Float[Array, "sequence query key"]
    cos: Float[Array, "sequence position 1 frequency"]
    sin: Float[Array, "sequence position 1 frequency"]


def _view(presence: Presence, window: int | None, frequencies: Frequencies) -> _View:
    angles = (presence.cumsum(1) - 1)[..., None, None] * jnp.array(frequencies, jnp.float32)
    # A key counts in proportion to its presence. Finite, so that padding can attend to padding.
    bias = jnp.where(presence > 0, jnp.log(jnp.maximum(presence, 1e-30)), -1e30)
    visible = jnp.tri(presence.shape[1], dtype=bool)
    if window is not None:  # in whole tokens, so that none jumps into it along a path
        place = (presence > 0).cumsum(1)
        visible &= place[:, :, None] - place[:, None] < window
    return _View(jnp.where(visible, bias[:, None], -jnp.inf), jnp.cos(angles), jnp.sin(angles))


def _attention(shape: Architecture, layer: Layer, stream: Stream, view: _View) -> Stream:
    query, key, value = (_dense(layer[name], stream) for name in ("query", "key", "value"))
    if "query_norm" in layer:
        query, key = _norm(shape, layer["query_norm"], query), _norm(shape, layer["key_norm"], key)
    scale = shape.score_scale or shape.head_size**-0.5
    query, key = _rotate(query, view) * scale, _rotate(key, view)
    grouped = query.reshape(*key.shape[:3], -1, key.shape[3])
    scores = _cap(widen(jnp.einsum("bqgnd,bkgd->bgnqk", grouped, key)), shape.score_cap)
    weights = jax.nn.softmax(scores + view.bias[:, None, None]).astype(value.dtype)
    mixed = jnp.einsum("bgnqk,bkgd->bqgnd", weights, value)
    return _dense(layer["out"], mixed.reshape(query.shape))


def _rotate(x: Float[Array, "sequence position head size"], view: _View) -> Array:
    if not (half := view.cos.shape[-1]):
        return x
    first, second, rest = jnp.split(x, [half, 2 * half], axis=-1)
    cos, sin = view.cos.astype(x.dtype), view.sin.astype(x.dtype)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)


def _cap(x: Array, cap: float | None) -> Array:
    return x if cap is None else cap * jnp.tanh(widen(x) / cap)


def _mlp(shape: Architecture, layer: Layer, stream: Stream) -> Stream:
    activate, hidden = ACTIVATIONS[shape.activation], _dense(layer["up"], stream)
    gated = (
        activate(_dense(layer["gate"], stream)) * hidden if "gate" in layer else activate(hidden)
    )
    return _dense(layer["down"], gated)


def _dense(layer: Layer, x: Float[Array, "sequence position ..."]) -> Array:
    y = jnp.tensordot(x, layer["kernel"], x.ndim - 2)
    return y + layer["bias"] if "bias" in layer else y


def _norm(
    shape: Architecture, layer: Layer, stream: Float[Array, "sequence position ..."]
) -> Array:
    x, axes = widen(stream), tuple(range(-layer["scale"].ndim, 0))
    x = x if shape.traits.rms else x - x.mean(axes, keepdims=True)
    x *= jax.lax.rsqrt(jnp.mean(x**2, axes, keepdims=True) + shape.epsilon)
    y = x.astype(stream.dtype) * layer["scale"]
    return y + layer["bias"] if "bias" in layer else y


def _logits(model: Decoder, stream: Float[Array, "... width"]) -> Float[Array, "... token"]:
    logits = jnp.inner(stream, model.embedding if model.unembedding is None else model.unembedding)
    if model.unembedding_bias is not None:
        logits += model.unembedding_bias
    return _cap(logits, model.architecture.logit_cap)
