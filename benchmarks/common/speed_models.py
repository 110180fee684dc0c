"""The models of the speed table, in JAX and in PyTorch with the same weights."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


class Case(NamedTuple):
    width: int  # of a linear network; 0 for the CNN
    batch_size: int
    num_steps: int
    depth: int = 3
    num_chains: int = 4
    n: int = 4096

    def arrays(self) -> tuple[list[np.ndarray], tuple[np.ndarray, np.ndarray]]:
        """Weights, and noiseless examples of the function that they compute."""
        rng = np.random.default_rng(0)
        cnn = [(3, 3, 3, 32), (3, 3, 32, 64), (8 * 8 * 64, 10)]
        shapes = [(self.width, self.width)] * self.depth if self.width else cnn
        weights = [
            rng.standard_normal(s, np.float32) / float(np.prod(s[:-1])) ** 0.5 for s in shapes
        ]
        row = (self.width,) if self.width else (32, 32, 3)
        inputs = rng.standard_normal((self.n, *row), np.float32)
        parts = np.array_split(inputs, max(1, self.n // 256))
        return weights, (inputs, np.concatenate([jax.jit(forward)(weights, x) for x in parts]))


def forward(weights: list[Any], x: Float[Array, "batch ..."]) -> Float[Array, "batch out"]:
    for w in weights:
        if w.ndim == 2:
            x = x.reshape(len(x), -1) @ w
        else:
            layout = ("NHWC", "HWIO", "NHWC")
            x = jax.nn.relu(
                jax.lax.conv_general_dilated(x, w, (2, 2), [(1, 1)] * 2, None, None, layout)
            )
    return x


def loss_fn(weights: list[Any], batch: tuple[Array, Array]) -> Float[Array, " batch"]:
    return jnp.mean((forward(weights, batch[0]) - batch[1]) ** 2, axis=-1)


def devinterp_chain(
    weights: list[np.ndarray], data: tuple[np.ndarray, np.ndarray], batch_size: int, **sgld: float
) -> Any:
    """devinterp's `sample_single_chain` on the same problem; call it with `num_draws=`."""
    import torch
    from devinterp.optim import SGMCMC
    from devinterp.slt.sampler import sample_single_chain

    device = "cuda" if torch.cuda.is_available() else "cpu"
    inputs, targets = (torch.tensor(x, device=device) for x in data)
    model = torch.nn.ParameterList(
        torch.tensor(w if w.ndim == 2 else w.transpose(3, 2, 0, 1).copy()) for w in weights
    )

    class Indices(torch.utils.data.Dataset):
        """Hands over a batch's indices whole, so that collating rows costs devinterp nothing."""

        def __len__(self) -> int:
            return len(inputs)

        def __getitems__(self, indices: list[int]) -> list[dict[str, Any]]:
            return [{"input_ids": torch.from_numpy(np.array(indices))}]

    def evaluate(model: Any, batch: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        rows = batch["input_ids"][0]
        x = inputs[rows]
        for w in model.parameters():
            if w.ndim == 2:
                x = x.flatten(1) @ w
            else:
                x = torch.conv2d(x.permute(0, 3, 1, 2), w, None, 2, 1).relu().permute(0, 2, 3, 1)
        return ((x - targets[rows]) ** 2).mean(), {}

    return functools.partial(
        sample_single_chain,
        model,
        Indices(),
        evaluate,
        dict.fromkeys(dict(model.named_parameters())),
        sampling_method=SGMCMC.sgld,
        sampling_method_kwargs=sgld,
        batch_size=batch_size,
        device=device,
    )
