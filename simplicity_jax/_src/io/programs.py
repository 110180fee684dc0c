"""A digest of what a traced function computes, whatever its names, its layout and its dead code."""

import enum
import hashlib
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

_CALLS = {"jit", "pjit"}
_MOVES = {"copy", "device_put", "mesh_cast", "pvary", "reshard", "sharding_constraint"}
_PLAIN = (numbers.Number, str, enum.Enum, np.dtype, type(None))


def digest_program(program: ClosedJaxpr, digest_array: Callable[[Any], str]) -> str:
    """Each value is named by the operation and the values that it comes from."""

    def outputs(program: Any, inputs: Sequence[str] | None = None) -> list[str]:
        jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
        known = {
            x: str(i) for i, x in enumerate([*jaxpr.constvars, *jaxpr.invars], -len(constants))
        }
        known |= zip(jaxpr.constvars, map(digest_array, constants), strict=False)
        known |= zip(jaxpr.invars, inputs or (), strict=False)

        def read(x: Any) -> str:
            return digest_array(x.val) if isinstance(x, Literal) else known[x]

        for equation in jaxpr.eqns:
            name, found = equation.primitive.name, list(map(read, equation.invars))
            if name in _CALLS:
                found = outputs(equation.params["jaxpr"], found)
            elif name not in _MOVES:
                params = sorted(equation.params.items())
                settings = [(k, describe(x)) for k, x in params if "sharding" not in k]
                found = [_digest(name, settings, found, i) for i in range(len(equation.outvars))]
            known |= zip(equation.outvars, found, strict=False)
        return list(map(read, jaxpr.outvars))

    def describe(value: Any) -> Any:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            return outputs(value)
        if isinstance(value, tuple | list):
            return list(map(describe, value))
        return str(value) if isinstance(value, _PLAIN) else None

    return _digest(outputs(program))


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
