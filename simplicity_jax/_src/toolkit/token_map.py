"""A study's susceptibilities, as a map of parts and tokens."""

from typing import TYPE_CHECKING, Any

import numpy as np

from simplicity_jax._src.toolkit.cells import step_name
from simplicity_jax._src.toolkit.marks import axes_or_new, state_setting

if TYPE_CHECKING:
    import xarray
    from matplotlib.axes import Axes

_MOST_LABELS = 100


def susceptibilities(
    study: "xarray.Dataset", *, step: Any = None, data: Any = None, ax: "Axes | None" = None
) -> "Axes":
    """A row for each part and a column for each token of the probes, by default at the last step
    and on the first data set.

    An entry within two standard errors of zero is pale. The whole model is left out beside its
    parts, which it would dwarf. A coordinate `token` along the probes' axes labels the columns.
    """
    if "susceptibility" not in getattr(study, "data_vars", ()):
        raise ValueError("This data set must come from a study with probes.")
    for axis, label, default in (("step", step, -1), ("data", data, 0)):
        if axis in study.dims:
            study = study.isel({axis: default}) if label is None else study.sel({axis: label})
    study = study if "part" in study.dims else study.expand_dims("part")
    is_sound = study.ok & study.ok.where(study.part == "all", True).astype(bool).all()
    if study.sizes["part"] > 1:
        study = study.drop_sel(part="all", errors="ignore")
    values, errors = (
        study[name].transpose("part", ...).values.reshape(study.sizes["part"], -1)
        for name in ("susceptibility", "susceptibility_stderr")
    )
    ax = axes_or_new(
        ax, (4 + 0.11 * np.clip(values.shape[1], 40, _MOST_LABELS), 1.8 + len(values) / 4)
    )
    sizes = np.abs(values[np.isfinite(values)])
    reach = np.quantile(sizes, 0.98) if sizes.size else 1
    style: Any = {"cmap": "RdBu_r", "aspect": "auto", "interpolation": "nearest"}
    opacity = np.where(np.abs(values) > 2 * errors, 1, 0.25)
    image = ax.imshow(values, vmin=-reach, vmax=reach, alpha=opacity, **style)
    ax.figure.colorbar(image, ax=ax, label="susceptibility", extend="both")
    labels = [f"{x}" + ("" if is_sound.sel(part=x) else " (not ok)") for x in study.part.values]
    ax.set_yticks(range(len(values)), labels, parse_math=False, fontsize="small")
    _label_columns(ax, study, values.shape[1])
    state_setting(ax, study)
    return ax


def _label_columns(ax: "Axes", study: Any, count: int) -> None:
    probes = study.susceptibility.isel(part=0)
    if probes.ndim > 1 and len(probes) <= _MOST_LABELS:
        for end in range(count // len(probes), count, count // len(probes)):
            ax.axvline(end - 0.5, color="black", lw=0.6)
    if "token" in probes.coords and count <= _MOST_LABELS:
        tokens = probes.token.broadcast_like(probes).values.ravel()
        shown = [repr(str(token))[1:-1] for token in tokens]
        ax.set_xticks(range(count), shown, parse_math=False, rotation=90, fontsize="x-small")
    ax.set_xlabel("token of the probes" if probes.ndim > 1 else "probe")
    if "step" in study.coords:
        ax.set_title(step_name(study.step.item()), parse_math=False)
