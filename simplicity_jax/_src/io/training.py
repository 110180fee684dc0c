"""Reading the checkpoints that a training run saved with Orbax."""

import functools
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from flax import nnx
from jaxtyping import PyTree

from simplicity_jax._src.core.checks import is_float


def saved_steps(directory: epath.Path, step_prefix: str | None) -> dict[int, epath.Path]:
    runs: dict[str, dict[int, epath.Path]] = {}
    for path in directory.iterdir() if directory.is_dir() else ():
        match = re.fullmatch(r"(.*?)_?([0-9]+)", path.name)
        if match and "orbax-checkpoint-tmp" not in path.name and path.is_dir() and _items(path):
            runs.setdefault(match[1], {})[int(match[2])] = path
    if step_prefix is not None:
        runs = {prefix: run for prefix, run in runs.items() if prefix == step_prefix.rstrip("_")}
    if not runs:
        raise ValueError(f"directory {directory} holds no Orbax checkpoint, such as 100/.")
    if len(runs) > 1:
        raise ValueError(f"{directory} holds several runs. Pass a step_prefix of {sorted(runs)}.")
    return runs.popitem()[1]


def restore(step: epath.Path, item: str | None, like: Any) -> Any:
    """In the structure and on the devices of `like`, whose dtypes may widen but never round."""
    import orbax.checkpoint as ocp  # slow to import

    path = _item(step, item)
    graphdef, template = nnx.split(like) if isinstance(like, nnx.Module) else (None, like)
    try:
        with ocp.StandardCheckpointer() as checkpointer:
            listed = checkpointer.metadata(path).item_metadata.tree
            restored = checkpointer.restore(path, _wide_enough(template, listed))
    except Exception as error:  # Orbax raises many types, even bare Exception
        raise ValueError(
            f"Cannot restore {path} with this like and item: {str(error)[:300]} "
            "Earlier steps are in history."
        ) from error
    return restored if graphdef is None else nnx.merge(graphdef, restored)


def _wide_enough(template: PyTree, listed: PyTree) -> PyTree:
    """Orbax casts each array to the template's dtype."""
    name = functools.partial(jax.tree_util.keystr, simple=True, separator="/")
    stored = {name(path): x for path, x in jax.tree.leaves_with_path(listed)}

    def widen(path: Any, like: Any) -> Any:
        saved: Any = stored.get(name(path))
        if not (is_float(like) and is_float(saved)):
            return like
        dtype = jnp.promote_types(saved.dtype, like.dtype)
        if isinstance(like, np.ndarray | np.generic):
            return like.astype(dtype, copy=False)
        return jax.ShapeDtypeStruct(like.shape, dtype, sharding=like.sharding)

    return jax.tree.map_with_path(widen, template)


def _items(step: epath.Path) -> list[epath.Path]:
    return [path for path in (step, *step.iterdir()) if (path / "_METADATA").exists()]


def _item(step: epath.Path, name: str | None) -> epath.Path:
    items = _items(step)
    if name is None and len(items) > 1 and step / "default" not in items:
        raise ValueError(f"{step} holds several trees. Pass an item of {[x.name for x in items]}.")
    return items[0] if name is None and len(items) == 1 else step / (name or "default")
