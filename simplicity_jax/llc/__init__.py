"""The local learning coefficient. Its public names are exported from `simplicity_jax`."""
