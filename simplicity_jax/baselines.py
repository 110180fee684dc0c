"""Older measures of simplicity, to set beside the LLC and the ED.

Each takes `(key, loss_fn, params, data)` as `estimate_llc` does, with data as arrays, and returns
a scalar. The loss is the mean over all the data, taken `batch_size` examples at a time, and
`mask` restricts the weights. All work under `jit` and `vmap`.
"""

from simplicity_jax._src.toolkit.baselines import (
    adaptive_sharpness,
    hessian_trace,
    parameter_norm,
    sharpness,
    top_eigenvalue,
)

__all__ = ["adaptive_sharpness", "hessian_trace", "parameter_norm", "sharpness", "top_eigenvalue"]
