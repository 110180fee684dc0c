"""Reading the checkpoints that a training run saved with Orbax."""

import functools
import json
import operator
import re
from collections.abc import Mapping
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
        if match and "orbax-checkpoint-tmp" not in path.name and _is_committed(path):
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
            keys, listed, is_whole = _find(template, listed)
            wanted = _wanted(template, listed)
            if is_whole:
                restored = checkpointer.restore(path, wanted)
            else:
                wanted = functools.reduce(lambda tree, key: {key: tree}, keys[::-1], wanted)
                how = ocp.checkpoint_utils.construct_restore_args(wanted)
                part = ocp.args.PyTreeRestore(wanted, restore_args=how, partial_restore=True)
                with ocp.PyTreeCheckpointer() as reader:
                    restored = functools.reduce(operator.getitem, keys, reader.restore(path, part))
    except Exception as error:  # Orbax raises many types, even bare Exception
        raise ValueError(
            f"Cannot restore {path} with this like and item: {str(error)[:300]} "
            "Earlier steps are in history."
        ) from error
    return restored if graphdef is None else nnx.merge(graphdef, restored)


def _find(template: PyTree, listed: PyTree) -> tuple[tuple[Any, ...], PyTree, bool]:
    """Where the template lies in a training state: the keys, that part, and whether it is all.

    The optimiser's moments have the same names as the weights, but lie deeper.
    """
    names, level = _by_name(template).keys(), {(): listed}
    is_variables = isinstance(template, Mapping) and any("params" in str(key) for key in template)

    def own(tree: PyTree) -> PyTree:
        return {k: x for k, x in tree.items() if k in template} if is_variables else tree

    while level := {keys: x for keys, x in level.items() if isinstance(x, Mapping)}:
        found = [keys for keys, x in level.items() if _by_name(own(x)).keys() == names]
        if len(found) > 1:
            raise ValueError(f"It fits each of {found}. Put it in a dict, under the one you want.")
        if found:
            return found[0], level[found[0]], _by_name(listed).keys() == names
        level = {(*keys, key): x for keys, tree in level.items() for key, x in tree.items()}
    return (), listed, True


def _wanted(template: PyTree, listed: PyTree) -> PyTree:
    """Orbax casts each array to the template's dtype, and by default wants the saved devices."""
    stored, here = _by_name(listed), jax.sharding.SingleDeviceSharding(jax.local_devices()[0])

    def wanted(path: Any, like: Any) -> Any:
        saved: Any = stored.get(_name(path))
        if not hasattr(like, "dtype"):
            return like
        are_floats = is_float(like) and is_float(saved)
        dtype = jnp.promote_types(saved.dtype, like.dtype) if are_floats else like.dtype
        if isinstance(like, np.ndarray | np.generic):
            return like.astype(dtype, copy=False)
        return jax.ShapeDtypeStruct(like.shape, dtype, sharding=like.sharding or here)

    return jax.tree.map_with_path(wanted, template)


def _by_name(tree: PyTree) -> dict[str, Any]:
    return {_name(path): x for path, x in jax.tree.leaves_with_path(tree)}


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _is_committed(step: epath.Path) -> bool:
    """In a bucket, a step has its final name while it is still being written."""
    if not (step.is_dir() and _items(step)):
        return False
    notes = step / "_CHECKPOINT_METADATA"
    return not notes.exists() or bool(json.loads(notes.read_bytes()).get("commit_timestamp_nsecs"))


def _items(step: epath.Path) -> list[epath.Path]:
    return [path for path in (step, *step.iterdir()) if (path / "_METADATA").exists()]


def _item(step: epath.Path, name: str | None) -> epath.Path:
    items = _items(step)
    if name is None and len(items) > 1 and step / "default" not in items:
        raise ValueError(f"{step} holds several trees. Pass an item of {[x.name for x in items]}.")
    return items[0] if name is None and len(items) == 1 else step / (name or "default")
