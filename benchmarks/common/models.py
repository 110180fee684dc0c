"""Networks that the studies train from scratch."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float

Tokens = Float[Array, "batch token width"]


class Transformer(nn.Module):
    """A pre-norm encoder with learned positions, pooled by its mean over tokens."""

    depth: int
    heads: int
    expansion: int
    dropout: float = 0.0  # of each branch's output, when it is given a key for "dropout"

    @nn.compact
    def __call__(self, x: Tokens) -> Float[Array, "batch width"]:
        width, drop = (
            x.shape[-1],
            nn.Dropout(self.dropout, deterministic=not self.has_rng("dropout")),
        )
        x = x + self.param("positions", nn.initializers.normal(0.02), x.shape[1:])
        for _ in range(self.depth):
            x = x + drop(nn.MultiHeadAttention(self.heads)(nn.LayerNorm()(x)))
            hidden = nn.gelu(nn.Dense(self.expansion * width)(nn.LayerNorm()(x)))
            x = x + drop(nn.Dense(width)(hidden))
        return nn.LayerNorm()(x.mean(axis=1))


class ViT(nn.Module):
    """A vision transformer (Dosovitskiy et al., 2021)."""

    outputs: int
    patch: int
    width: int
    depth: int
    heads: int
    expansion: int = 4

    @nn.compact
    def __call__(
        self, images: Float[Array, "batch side side channel"]
    ) -> Float[Array, "batch output"]:
        batch, across = len(images), images.shape[1] // self.patch
        grid = images.reshape(batch, across, self.patch, across, -1)
        patches = grid.swapaxes(2, 3).reshape(batch, across**2, -1)
        encoder = Transformer(self.depth, self.heads, self.expansion)
        return nn.Dense(self.outputs)(encoder(nn.Dense(self.width)(patches)))


class ActorCritic(nn.Module):
    """A policy and a value on shared features.

    With `channels`, the view is enlarged to 64 x 64 and read by the IMPALA network (Espeholt et
    al., 2018); without, it goes straight to the dense layers.
    """

    actions: int
    channels: Sequence[int]
    widths: Sequence[int]

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch side side channel"]
    ) -> tuple[Float[Array, "batch action"], Float[Array, " batch"]]:
        if self.channels:
            x = jax.image.resize(x, (len(x), 64, 64, x.shape[-1]), "nearest")
            for channels in self.channels:
                x = nn.max_pool(nn.Conv(channels, (3, 3))(x), (3, 3), (2, 2), "SAME")
                for _ in range(2):
                    hidden = nn.Conv(channels, (3, 3))(nn.relu(x))
                    x = x + nn.Conv(channels, (3, 3))(nn.relu(hidden))
            x = nn.relu(x)
        x = x.reshape(len(x), -1)
        for width in self.widths:
            x = nn.relu(nn.Dense(width, kernel_init=nn.initializers.he_normal())(x))
        logits = nn.Dense(self.actions, kernel_init=nn.initializers.normal(0.001))(x)
        return logits, jnp.squeeze(nn.Dense(1, kernel_init=nn.initializers.normal(0.01))(x), -1)


class ResNet(nn.Module):
    """Basic residual blocks with BatchNorm (He et al., 2016), halving the side at each new width.

    Widths (64, 128, 256, 512) with two blocks each and a patch of 1 make ResNet18 for CIFAR.
    """

    outputs: int
    patch: int  # above 1, the first layer reads patches of this side and so shrinks the image
    widths: Sequence[int]
    blocks: int

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch side side channel"], train: bool = False
    ) -> Float[Array, "batch output"]:
        def convolve(x: Array, width: int, side: int, stride: int) -> Array:
            x = nn.Conv(width, (side, side), stride, use_bias=False)(x)
            return nn.BatchNorm(use_running_average=not train, momentum=0.9)(x)

        x = nn.relu(convolve(x, self.widths[0], max(self.patch, 3), self.patch))
        for width in self.widths:
            for _ in range(self.blocks):
                stride = 1 if width == x.shape[-1] else 2
                hidden = convolve(nn.relu(convolve(x, width, 3, stride)), width, 3, 1)
                x = nn.relu(hidden + (x if stride == 1 else convolve(x, width, 1, stride)))
        return nn.Dense(self.outputs)(x.mean(axis=(1, 2)))
