"""The timed models in PyTorch, with the same weights and data, and devinterp's chain on them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from devinterp.optim import SGMCMC
from devinterp.slt.sampler import sample_single_chain
from torch.nn import functional

from benchmarks.speed.models import Case, Weights, num_heads

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def tensors(weights: Weights) -> Weights:
    return [torch.tensor(w.transpose(3, 2, 0, 1).copy() if w.ndim == 4 else w) for w in weights]


def squared_error(weights: Weights, x: Any, targets: Any) -> Any:
    for w in weights:
        if w.ndim == 2:
            x = x.flatten(1) @ w
        else:
            x = torch.conv2d(x.permute(0, 3, 1, 2), w, None, 2, 1).relu().permute(0, 2, 3, 1)
    return ((x - targets) ** 2).mean()


def resnet_loss(weights: Weights, images: Any, labels: Any) -> Any:
    layers = [weights[i : i + 3] for i in range(0, len(weights) - 2, 3)]

    def layer(x: Any, stride: int) -> Any:
        kernel, scale, shift = layers.pop(0)
        x = torch.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2)
        mean, variance = torch.zeros_like(shift), torch.ones_like(shift)
        return functional.batch_norm(x, mean, variance, 1 + scale, shift)

    x = layer(images.permute(0, 3, 1, 2), 1).relu()
    while layers:
        stride = len(layers[0][0]) // x.shape[1]
        hidden = layer(layer(x, stride).relu(), 1)
        x = (hidden + (x if stride == 1 else layer(x, stride))).relu()
    return functional.cross_entropy(x.mean((2, 3)) @ weights[-2] + weights[-1], labels.long())


def transformer_loss(weights: Weights, tokens: Any, targets: Any) -> Any:
    embedding, positions, *rest = weights

    def norm(x: Any) -> Any:
        return functional.layer_norm(x, x.shape[-1:], 1 + rest.pop(0), rest.pop(0))

    def dense(x: Any) -> Any:
        return functional.linear(x, rest.pop(0).T, rest.pop(0))

    x = functional.embedding(tokens, embedding) + positions
    while len(rest) > 2:
        projected = dense(norm(x)).reshape(*x.shape[:2], 3, num_heads(x.shape[-1]), -1)
        query, key, value = projected.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + dense(attended.transpose(1, 2).flatten(2))
        x = x + dense(functional.gelu(dense(norm(x)), approximate="tanh"))
    logits = norm(x) @ embedding.T
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten().long())


def devinterp_chain(case: Case, **sgld: float) -> Any:
    """devinterp's `sample_single_chain` on the same problem; call it with `num_draws=`."""
    loss_fn = {"resnet": resnet_loss, "transformer": transformer_loss}.get(
        case.model, squared_error
    )
    weights, data = case.arrays()
    return chain_on(loss_fn, weights, data, case.batch_size, **sgld)


def chain_on(
    loss_fn: Callable[..., Any],
    weights: Weights,
    data: Sequence[np.ndarray],
    batch_size: int,
    **sgld: float,
) -> Any:
    """As `devinterp_chain`, for any mean loss `loss_fn(tensors(weights), *batch)`."""
    torch.backends.cudnn.allow_tf32 = False  # our products are float32 too
    columns = [torch.tensor(x, device=DEVICE) for x in data]
    model = torch.nn.ParameterList(tensors(weights))

    class Indices(torch.utils.data.Dataset):
        """Hands over a batch's indices whole, so that collating rows costs devinterp nothing."""

        def __len__(self) -> int:
            return len(columns[0])

        def __getitems__(self, indices: list[int]) -> list[dict[str, Any]]:
            return [{"input_ids": torch.from_numpy(np.array(indices))}]

    def evaluate(model: Any, batch: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        rows = batch["input_ids"][0]
        return loss_fn(list(model.parameters()), *(x[rows] for x in columns)), {}

    return functools.partial(
        sample_single_chain,
        model,
        Indices(),
        evaluate,
        dict.fromkeys(dict(model.named_parameters())),
        sampling_method=SGMCMC.sgld,
        sampling_method_kwargs=sgld,
        batch_size=batch_size,
        device=DEVICE,
    )
