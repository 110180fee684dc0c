"""Keys whose streams are the same on every layout."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, UInt32

# Keys cross between compiled programs as plain words, which are quicker to pass.
KeyWords = UInt32[Array | np.ndarray, "... 2"]


def check_key(key: object) -> PRNGKeyArray:
    """One typed key, from either `jax.random.key` or `jax.random.PRNGKey`."""
    if isinstance(key, jax.Array | np.ndarray):
        if key.dtype == np.uint32 and key.shape in ((2,), (4,)):
            kind = "threefry2x32" if len(key) == 2 else "rbg"
            return jax.random.wrap_key_data(jnp.asarray(key), impl=kind)
        if is_key(key) and key.shape == ():
            return jnp.asarray(key)
    raise TypeError(f"key must be one JAX random key, such as jax.random.key(0); got {key!r}.")


def is_key(leaf: object) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


@jax.jit
def derive_keys(key: PRNGKeyArray) -> tuple[KeyWords, KeyWords]:
    """Two Threefry keys, whatever the caller's kind: rbg's streams change with the vmap layout."""
    first, second = jax.random.bits(key, (2, 2), jnp.uint32)
    return first, second


def as_key(words: KeyWords) -> PRNGKeyArray:
    return jax.random.wrap_key_data(jnp.asarray(words), impl="threefry2x32")
