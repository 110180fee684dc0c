"""Preparing, augmenting and corrupting images."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

Pictures = Float[Array, "batch height width 3"]


def standardize(pixels: ArrayLike) -> Pictures:
    """Bytes to roughly zero mean and unit variance."""
    return (jnp.asarray(pixels, jnp.float32) / 255 - 0.5) / 0.25


def brightness(images: Pictures) -> Pictures:
    """Standardised images on a scale from 0 to 1."""
    return images * 0.25 + 0.5


def random_pixels(key: PRNGKeyArray, shape: tuple[int, ...]) -> Pictures:
    return standardize(jax.random.bits(key, shape, jnp.uint8))


def augment(key: PRNGKeyArray, images: Pictures, max_shift: int) -> Pictures:
    """A random mirror image, shifted by up to `max_shift` pixels."""
    flip_key, shift_key = jax.random.split(key)
    flip = jax.random.bernoulli(flip_key, shape=(len(images), 1, 1, 1))
    images = jnp.where(flip, images[:, :, ::-1], images)
    if max_shift == 0:
        return images
    margin = (max_shift, max_shift)
    padded = jnp.pad(images, ((0, 0), margin, margin, (0, 0)))
    corners = jax.random.randint(shift_key, (len(images), 2), 0, 2 * max_shift + 1)
    return jax.vmap(
        lambda image, corner: jax.lax.dynamic_slice(image, (*corner, 0), images.shape[1:])
    )(padded, corners)


def corrupt(key: PRNGKeyArray, images: Pictures) -> Pictures:
    """Noise, blur, low contrast, haze and grey, in turn over the batch."""
    corruptions = (
        lambda x: x + 0.8 * jax.random.normal(key, x.shape),
        lambda x: jax.image.resize(
            jax.image.resize(x, (len(x), 8, 8, 3), "linear"), x.shape, "linear"
        ),
        lambda x: 0.3 * x + 0.7 * x.mean(axis=(1, 2, 3), keepdims=True),
        lambda x: 0.6 * x + 0.8,
        lambda x: jnp.broadcast_to(x.mean(axis=-1, keepdims=True), x.shape),
    )
    for index, corruption in enumerate(corruptions):
        rows = slice(index, None, len(corruptions))
        images = images.at[rows].set(corruption(images[rows]))
    return jnp.clip(images, standardize(0), standardize(255))
