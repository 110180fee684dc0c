"""Plots. Each draws on `ax`, or on a new figure, and returns the axes.

Error bars and bands are two standard errors. A cross marks an estimate that is not `ok`,
a triangle one that is `FAR`, and a square one that is `CURVATURE_ONLY`.
"""

from simplicity_jax._src.toolkit.curves import along_training
from simplicity_jax._src.toolkit.plot import (
    by_head,
    by_layer,
    calibration,
    path_fit,
    sensitivity,
    spectrum,
    traces,
)
from simplicity_jax._src.toolkit.token_map import susceptibilities

__all__ = [
    "along_training",
    "by_head",
    "by_layer",
    "calibration",
    "path_fit",
    "sensitivity",
    "spectrum",
    "susceptibilities",
    "traces",
]
