"""A PyTorch module as a pytree that JAX can call, through torchax."""

import copy
import functools
import hashlib
import importlib
import io
import pickle
from collections.abc import Callable, Hashable
from types import FunctionType, ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct, traverse_util
from jaxtyping import Array, PyTree

from simplicity_jax._src.core.control import is_traced

Inputs = tuple[tuple[Any, ...], dict[str, Any]]
_PADDING = "padding_row"
# By the structure of a module: inputs that it has been called with, and its heads.
_CALLS: dict[Hashable, Inputs] = {}
_HEADS: dict[Hashable, dict[str, list[dict[str, np.ndarray]]]] = {}
_PROVENANCE = {"_name_or_path", "name_or_path", "_commit_hash"}  # of a model from transformers


class _Forward:
    """The module as a function of its tensors, compared with PyTorch when it is first called.

    Those of modules that differ only in their tensors' values are equal, and so compile once.
    """

    def __init__(self, module: Any, tensors: dict[str, Any], names: dict[str, str]) -> None:
        """`names` gives, for each place in the module, the name of the tensor that lies there."""
        self._module, self._tensors, self._names, self._is_checked = module, tensors, names, False
        self._paddings = {
            _join(prefix, "weight"): (_join(prefix, _PADDING), part.padding_idx)
            for prefix, part in module.named_modules()
            if _join(prefix, _PADDING) in tensors
        }
        self._structure = _structure(module, tensors)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Forward) and self._structure == other._structure

    def __hash__(self) -> int:
        return hash(self._structure)

    def __call__(self, arrays: dict[str, Array], inputs: Inputs) -> Any:
        if not self._is_checked:
            with jax.ensure_compile_time_eval(), jax.default_matmul_precision("highest"):
                self._check(inputs)
            self._is_checked = True
        return self._run(arrays, inputs)

    def heads(self) -> dict[str, list[dict[str, np.ndarray]]]:
        from simplicity_jax._src.toolkit import torch_heads  # needs torch

        module, structure = self._module, self._structure
        if structure not in _HEADS:
            found = torch_heads.stock_heads(module)
            if torch_heads.candidates(module):
                found |= torch_heads.watched_heads(module, *self._some_inputs())
            _HEADS[structure] = found
        return _HEADS[structure]

    def _some_inputs(self) -> Inputs:
        if self._structure in _CALLS:
            return _CALLS[self._structure]
        if getattr(self._module, "main_input_name", None) == "input_ids":  # from transformers
            return (), {name: x % 2 for name, x in self._module.dummy_inputs.items()}
        raise ValueError("Call the model once, so that its heads can be found from that call.")

    def _run(self, arrays: dict[str, Array], inputs: Inputs) -> Any:
        torch, torchax = _libraries()
        env = torchax.default_env()
        placed = {place: jnp.asarray(arrays[name]) for place, name in self._names.items()}
        # PyTorch never trains the row that a lookup gives for padding, so it must not move.
        for place, (name, row) in self._paddings.items():
            placed[place] = placed[place].at[row].set(arrays[name])
        tensors, (args, kwargs) = env.j2t_iso(_map_arrays(jnp.asarray, (placed, inputs)))
        with env, torch.device("jax"):  # the device of tensors that the module makes
            call = functools.partial(torch.func.functional_call, tie_weights=False)
            return env.t2j_iso(call(self._module, tensors, args, kwargs))

    def _check(self, inputs: Inputs) -> None:
        """Some of torchax's operations give other numbers than PyTorch's, and raise no error."""
        torch, torchax = _libraries()
        dtype, convert = next(self._module.parameters()).dtype, torchax.default_env().t2j_copy

        def as_tensor(x: Any) -> Any:
            x = np.array(_stand_in(x) if is_traced(x) else x)
            if jnp.issubdtype(x.dtype, jnp.floating):
                return torch.tensor(x.astype(np.float64), dtype=dtype)
            return torch.tensor(x.astype(np.int64) if x.dtype.kind in "iu" else x)

        def outputs(result: Any, kind: type) -> list[Any]:
            return [x for x in torch.utils._pytree.tree_leaves(result) if isinstance(x, kind)]

        args, kwargs = given = _map_arrays(as_tensor, inputs)
        arrays, inputs = convert(self._tensors), convert(given)
        found = jax.jit(lambda arrays: outputs(self._run(arrays, inputs), jax.Array))(arrays)
        with torch.no_grad():
            wanted = outputs(self._module(*args, **kwargs), torch.Tensor)
        _CALLS[self._structure] = given
        tolerance = max(torch.finfo(dtype).eps, np.finfo(np.float32).eps) ** 0.5
        for ours, theirs in zip(found, (x.double().numpy() for x in wanted), strict=True):
            size = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            if ours.shape != theirs.shape or not np.allclose(
                np.asarray(ours, np.float64), theirs, 0, tolerance * size, equal_nan=True
            ):
                raise ValueError(
                    f"torchax and PyTorch give different outputs for {type(self._module).__name__}"
                    ", so torchax mistranslates one of its operations. Try from_torch on each "
                    "of its parts to find which."
                )


class TorchModel(struct.PyTreeNode):
    """Called as the module is, with arrays for tensors."""

    params: PyTree[Array]
    constants: PyTree[Array]  # the name under which linen keeps arrays that are no weights
    forward: _Forward = struct.field(pytree_node=False, repr=False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arrays = traverse_util.flatten_dict(self.params, sep=".")
        arrays |= traverse_util.flatten_dict(self.constants, sep=".")
        return self.forward(arrays, (args, kwargs))

    def attention_heads(self) -> dict[str, list[dict[tuple[str, ...], np.ndarray]]]:
        """For each attention layer and head, masks by the paths of its weights."""
        return {
            layer.replace(".", "/"): [
                {("params", *name.split(".")): on for name, on in head.items()} for head in heads
            ]
            for layer, heads in self.forward.heads().items()
        }


def from_torch(module: Any) -> TorchModel:
    """A copy of a `torch.nn.Module` in evaluation mode, as a pytree to pass as `params`.

    Its weights are the parameters that require gradients, at paths such as "params/fc/weight".
    Tied weights stay tied. Buffers, frozen parameters and an embedding's row for padding are held
    fixed. The first call compares its outputs with PyTorch's, and raises `ValueError` if they
    differ. Needs the `torch` extra.
    """
    torch, torchax = _libraries()
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"module must be a torch.nn.Module; got {type(module).__name__}.")
    # What weight_norm and pruning compute from the parameters cannot be copied as it is.
    derived = {id(x): x.detach().clone() for x in _places(module).values() if not x.is_leaf}
    module = copy.deepcopy(module, derived).cpu().eval()
    weights = {name: x for name, x in module.named_parameters() if x.requires_grad}
    if not weights:
        raise ValueError(
            "No parameter of module requires gradients, so it has no weights. Call "
            "module.requires_grad_() first."
        )
    places, owners = _places(module), {id(x): name for name, x in weights.items()}
    names = {place: owners.setdefault(id(x), place) for place, x in places.items()}
    fixed = {name: places[name] for name in names.values() if name not in weights}
    for prefix, part in module.named_modules():
        if isinstance(part, torch.nn.Embedding):
            part.scale_grad_by_freq = False  # the chains need the true gradient
            if part.padding_idx is not None and _join(prefix, "weight") in places:
                fixed[_join(prefix, _PADDING)] = part.weight[part.padding_idx].detach()
    arrays = torchax.default_env().t2j_copy([weights, fixed])
    params, constants = (traverse_util.unflatten_dict(x, sep=".") for x in arrays)
    return TorchModel(params, constants, _Forward(module, weights | fixed, names))


def _places(module: Any) -> dict[str, Any]:
    """Parameters, buffers and plain tensors. A submodule with two names counts once."""
    return {
        _join(prefix, name): x
        for prefix, part in module.named_modules()
        for name, x in (part._parameters | part._buffers | vars(part)).items()
        if isinstance(x, _libraries()[0].Tensor)
    }


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}".lstrip(".")


def _structure(module: Any, tensors: dict[str, Any]) -> Hashable:
    """A digest of all that the module holds, but for the tensors' values. It is never read back."""
    names, written = {id(x): name for name, x in tensors.items()}, io.BytesIO()

    class Writer(pickle.Pickler):
        def persistent_id(self, x: Any) -> Any:
            if id(x) in names:
                return names[id(x)], str(x.shape), str(x.dtype)
            if type(x) is dict and _PROVENANCE & x.keys():
                return [(key, value) for key, value in x.items() if key not in _PROVENANCE]
            # By identity, since a notebook can define another under the same name.
            return id(x) if isinstance(x, type | FunctionType) else None

    writer = Writer(written)
    writer.fast = True  # equal strings are then written alike, whether or not they are one object
    try:
        writer.dump(module)
    except Exception:  # it holds something that cannot be compared
        return object()
    return hashlib.sha256(written.getvalue()).digest()


def _map_arrays(function: Callable[[Any], Any], tree: PyTree) -> Any:
    return jax.tree.map(lambda x: function(x) if isinstance(x, jax.Array | np.ndarray) else x, tree)


def _stand_in(x: Array) -> np.ndarray:
    """Of a traced input: normal numbers, or 0 and 1, which serve as tokens, labels and masks."""
    rng = np.random.default_rng(0)
    if jnp.issubdtype(x.dtype, jnp.inexact):
        return rng.standard_normal(x.shape).astype(x.dtype)
    bits = np.array(rng.integers(2, size=x.shape or 1))
    bits[..., :2] = [1, 0][: bits.shape[-1]]  # no row of a mask hides everything
    return bits.reshape(x.shape).astype(x.dtype)


def _libraries() -> tuple[ModuleType, ModuleType]:
    try:
        return importlib.import_module("torch"), importlib.import_module("torchax")
    except (ImportError, AttributeError) as error:  # the second is torchax beside torch 2.13
        raise ImportError(
            f"from_torch needs torchax, and a torch before 2.13: {error}. In a clone: "
            'pip install ".[torch]"'
        ) from error
