"""TF32 products on a CPU: the inputs are rounded to its 10 bits, and the sums are in float32."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src.interpreters import mlir
from jax.extend.core.primitives import conv_general_dilated_p, dot_general_p

from simplicity_jax._src.core.backend import habits
from simplicity_jax._src.llc import layout

_TF32 = (jax.lax.Precision.HIGH,) * 2


def _rounded(x: jax.Array) -> jax.Array:
    return jax.lax.reduce_precision(x, 8, 10) if x.dtype == jnp.float32 else x


def _rounding_inputs(rule: Any) -> Any:
    def lower(context: Any, *inputs: Any, **params: Any) -> Any:
        if params["precision"] == _TF32:
            both = mlir.lower_fun(lambda *x: list(map(_rounded, x)))
            inputs = tuple(both(context.replace(avals_out=context.avals_in), *inputs))
        return rule(context, *inputs, **params)

    return lower


@contextlib.contextmanager
def tensor_cores(mimic: bool = True) -> Iterator[None]:
    """The library tries them whatever the model's size. To `mimic` them is for a CPU.

    Compiled programs outlast this, so use a loss that never takes TF32 outside.
    """
    table, rules = mlir._platform_specific_lowerings["cpu"], {}
    for primitive in (dot_general_p, conv_general_dilated_p):
        entry = table.get(primitive) or mlir._lowerings[primitive]
        rules[primitive] = dataclasses.replace(entry, rule=_rounding_inputs(entry.rule))
    with (
        mock.patch.dict(table, rules if mimic else {}),
        mock.patch.object(layout, "habits", lambda *x: habits(*x)._replace(products_are_slow=True)),
    ):
        yield
