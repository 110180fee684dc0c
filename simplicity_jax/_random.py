"""Keys whose streams are the same on every layout, and quick on CPU."""

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray


@jax.jit
def derive_keys(key: PRNGKeyArray) -> tuple[PRNGKeyArray, PRNGKeyArray]:
    """Two Threefry keys, whatever the caller's kind: rbg's streams change with the vmap layout."""
    first, second = jax.random.wrap_key_data(
        jax.random.bits(key, (2, 2), jnp.uint32), impl="threefry2x32"
    )
    return first, second


def bulk_key(key: PRNGKeyArray) -> PRNGKeyArray:
    """The key to draw an array with.

    On CPU the default generator is a loop of a hundred kernels with arrays between them.
    The four-word one fuses into its consumer, but is slow to compile for splitting keys.
    """
    words = jnp.pad(jax.random.key_data(key)[:2], (0, 2))
    return jax.random.wrap_key_data(words, impl="threefry4x32")
