"""A pretrained ResNet of basic blocks (He et al., 2016), from timm's safetensors files."""

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import linen as nn
from jaxtyping import Array, Float

from benchmarks.common.files import StudyError
from benchmarks.common.hub import model_file

Weights = dict[str, Array]  # under timm's names
IMAGENET_MEAN, IMAGENET_STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


def load_resnet(name: str) -> Weights:
    """Everything but ImageNet's head, with BatchNorm's statistics."""
    try:
        tensors = safetensors.numpy.load_file(model_file(name, "model.safetensors"))
        if "layer1.0.conv2.weight" not in tensors or "layer1.0.conv3.weight" in tensors:
            raise ValueError("it is not a ResNet of basic blocks")
    except Exception as error:  # safetensors and the hub have no common error
        raise StudyError(
            f"Cannot load the image model {name}: {error!r}. Name one of timm's resnet18 or "
            "resnet34 models on huggingface.co, or a folder with its model.safetensors."
        ) from error
    return {
        name: jnp.asarray(value.transpose(2, 3, 1, 0) if value.ndim == 4 else value, jnp.float32)
        for name, value in tensors.items()
        if not name.startswith("fc.") and not name.endswith("num_batches_tracked")
    }


def features(
    weights: Weights, images: Float[Array, "batch side side 3"]
) -> Float[Array, "batch width"]:
    """Of images from 0 to 1, with BatchNorm at its stored statistics."""

    def unit(x: Array, convolution: str, norm: str, stride: int = 1) -> Array:
        mean, variance, scale, bias = (
            weights[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias")
        )
        x = _convolve(x, weights[f"{convolution}.weight"], stride)
        return (x - mean) * (scale * jax.lax.rsqrt(variance + 1e-5)) + bias

    x = nn.relu(unit((images - IMAGENET_MEAN) / IMAGENET_STD, "conv1", "bn1", stride=2))
    x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
    for block in sorted({name[: len("layer1.0")] for name in weights if name.startswith("layer")}):
        halves = f"{block}.downsample.0.weight" in weights
        hidden = nn.relu(unit(x, f"{block}.conv1", f"{block}.bn1", stride=1 + halves))
        if halves:
            x = unit(x, f"{block}.downsample.0", f"{block}.downsample.1", stride=2)
        x = nn.relu(x + unit(hidden, f"{block}.conv2", f"{block}.bn2"))
    return x.mean(axis=(1, 2))


def _convolve(x: Array, kernel: Float[Array, "side side input output"], stride: int) -> Array:
    side, reach = len(kernel), len(kernel) // 2
    padded = jnp.pad(x, ((0, 0), (reach, reach), (reach, reach), (0, 0)))
    if x.shape[1] > 2 * side:
        layout = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(
            padded, kernel, (stride, stride), "VALID", dimension_numbers=layout
        )
    # XLA's CPU convolution is a hundred times slower than this product on the smallest maps.
    windows = [
        padded[:, i : i + x.shape[1] : stride, j : j + x.shape[2] : stride]
        for i, j in np.ndindex(side, side)
    ]
    return jnp.concatenate(windows, axis=-1) @ kernel.reshape(-1, kernel.shape[-1])
