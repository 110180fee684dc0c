"""The problems' mean losses in PyTorch, and devinterp's chains on them."""

import contextlib
import io
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from devinterp.optim import SGMCMC
from jaxtyping import Float
from torch.nn import functional

from benchmarks.answer.problems import PROBLEMS, Arrays
from benchmarks.speed import torch_models
from benchmarks.speed.models import Weights


def least_squares_loss(weights: Weights, x: Any, targets: Any) -> Any:
    return functional.mse_loss(x @ weights[0], targets) / 2


def classifier_loss(weights: Weights, images: Any, labels: Any) -> Any:
    x = images
    for i, (kernel, bias) in enumerate(zip(weights[::2], weights[1::2], strict=True)):
        x = x.relu() if i else x
        if kernel.ndim == 2:
            x = torch.addmm(bias, x.flatten(1), kernel)
        else:
            x = torch.conv2d(x.permute(0, 3, 1, 2), kernel, bias, 2, 1).permute(0, 2, 3, 1)
    return functional.cross_entropy(x, labels.long())


def induction_loss(weights: Weights, rows: Any) -> Any:
    """NNX lists a module's weights in the alphabetical order of their paths."""
    first, positions, second = weights[:10], weights[10], weights[11:21]
    embedding, bias, unembedding = weights[21:]

    def attend(x: Any, layer: Weights) -> Any:
        key, out, query, value, (shift, scale) = zip(layer[::2], layer[1::2], strict=True)
        x = functional.layer_norm(x, x.shape[-1:], scale, shift, 1e-6)
        queries, keys, values = [
            functional.linear(x, w.flatten(1).T, b.flatten()).unflatten(2, b.shape).transpose(1, 2)
            for b, w in (query, key, value)
        ]
        attended = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        return functional.linear(
            attended.transpose(1, 2).flatten(2), out[1].flatten(0, 1).T, out[0]
        )

    x = functional.embedding(rows[:, :-1], embedding) + positions
    x = x + attend(x, first)
    logits = functional.linear(x + attend(x, second), unembedding.T, bias)
    return functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten().long())


LOSSES: dict[str, Callable[..., Any]] = {
    "least-squares": least_squares_loss,
    "dln": torch_models.squared_error,
    "mlp": classifier_loss,
    "cnn": classifier_loss,
    "transformer": induction_loss,
    "resnet": torch_models.resnet_loss,
}


def mean_loss(name: str, arrays: Arrays) -> float:
    return float(
        LOSSES[name](torch_models.tensors(arrays.weights), *map(torch.tensor, arrays.data))
    )


class Chains:
    """devinterp's SGLD on one problem, in stretches that join up to one run."""

    def __init__(self, name: str, arrays: Arrays, step_size: float) -> None:
        problem = PROBLEMS[name]
        self.sample = torch_models.chain_on(
            LOSSES[name],
            *arrays,
            min(problem.batch_size, arrays.n),
            lr=step_size,
            nbeta=arrays.nbeta,
            localization=problem.gamma,
        )

    def run(
        self, chain: int, start: int, stop: int, position: Weights | None = None
    ) -> tuple[Float[np.ndarray, " step"], Weights]:
        """The batches' losses, NaN once the chain has diverged, and where it ends.

        devinterp replays one order of the batches, so `start` should be a whole number of epochs.
        """
        losses = np.full(stop - start, np.nan)
        weights: Weights = []

        def sgld(groups: list[dict[str, Any]], **settings: float) -> Any:
            weights.extend(group["params"].data for group in groups)
            optimizer = SGMCMC.sgld(groups, **settings)  # this centres the localization at w*
            for weight, saved in zip(weights, position or (), strict=bool(position)):
                weight.copy_(torch.tensor(saved))
            return optimizer

        def record(loss: Any, draw: int, **_: Any) -> None:
            losses[draw] = loss.item()

        with contextlib.redirect_stderr(io.StringIO()), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Chain failed")
            self.sample(
                num_draws=stop - start,
                sampling_method=sgld,
                seed=int(np.random.SeedSequence([chain, start]).generate_state(1)[0]),
                dataloader_seed=chain,
                callbacks=[record],
            )
        return losses, [weight.cpu().numpy() for weight in weights]
