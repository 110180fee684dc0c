"""Convolutions that stay quick inside a loop or a branch on CPU.

XLA's quick CPU kernels take one order of axes only, NHWC by HWIO. It reorders other convolutions
itself, but only outside loops and branches. Inside them they run twenty times slower, and the
backward pass of every convolution is in another order.

So a traced function has JAX's primitive swapped for a twin, which on CPU lowers to transposes
around a convolution in that order, and elsewhere as the original does. The twin's derivatives and
batches are twins too, so that a caller's `grad` or `vmap` does not undo this.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Primitive, jaxpr_as_fun
from jax.extend.core.primitives import conv_general_dilated_p as _original
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Under the same name and parameters, so that whatever reads a traced program finds a convolution.
_twin = Primitive(_original.name)
# JAX traces and lowers an inner function once if it meets the same object. None: nothing to swap.
_swapped: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def with_plain_convolutions(fn: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`fn`, traced once for each call. Its arguments and results need not be arrays."""

    def plain(*args: Arguments.args, **options: Arguments.kwargs) -> Result:
        found: list[Any] = []

        def arrays() -> list[Array]:
            found.extend(jax.tree.flatten(fn(*args, **options)))
            return [x for x in found[0] if isinstance(x, jax.Array)]

        values = iter(jaxpr_as_fun(_swap(jax.make_jaxpr(arrays)()))())
        leaves, structure = found
        return structure.unflatten(next(values) if isinstance(x, jax.Array) else x for x in leaves)  # type: ignore[no-any-return]

    return plain


def _swap(value: Any) -> Any:
    """A program, or a parameter of an equation. It is the same object if it has no convolution."""
    if type(value) is tuple:
        parts = tuple(map(_swap, value))
        return value if all(a is b for a, b in zip(parts, value, strict=True)) else parts
    if not isinstance(value, Jaxpr | ClosedJaxpr):
        return value
    if value not in _swapped:
        _swapped[value] = _rebuilt(value)
    return _swapped[value] or value


def _rebuilt(program: Any) -> Any:
    if not isinstance(program, Jaxpr):  # in newer JAX the two classes are one
        inner = _swap(program.jaxpr)
        return None if inner is program.jaxpr else program.replace(jaxpr=inner)
    equations = list(program.eqns)
    for i, equation in enumerate(program.eqns):
        params = {name: _swap(x) for name, x in equation.params.items()}
        if equation.primitive is _original:
            equations[i] = equation.replace(primitive=_twin)
        elif any(params[name] is not x for name, x in equation.params.items()):
            equations[i] = equation.replace(params=params)
    is_same = all(a is b for a, b in zip(equations, program.eqns, strict=True))
    return None if is_same else program.replace(eqns=equations)


def _in_plain_order(
    images: Array,
    kernel: Array,
    *,
    dimension_numbers: jax.lax.ConvDimensionNumbers,
    batch_group_count: int,
    feature_group_count: int,
    out_sharding: Any,
    **params: Any,
) -> Array:
    # Each of these lists the batch or output axis, the feature or input axis, and then space.
    of_images, of_kernel, of_result = dimension_numbers
    last = images.ndim - 1
    images = images.transpose(of_images[0], *of_images[2:], of_images[1])
    kernel = kernel.transpose(*of_kernel[2:], of_kernel[1], of_kernel[0])
    order = of_result[0], *of_result[2:], of_result[1]
    if batch_group_count > 1:  # the kernels know only groups of features
        groups = images.reshape(batch_group_count, -1, *images.shape[1:])
        images = jax.lax.collapse(jnp.moveaxis(groups, 0, last), last)
    if out_sharding is not None:
        spec = (*out_sharding.spec, *[None] * images.ndim)
        out_sharding = out_sharding.update(spec=jax.P(*(spec[axis] for axis in order)))
    features_last = 0, last, *range(1, last)
    result = _original.bind(
        images,
        kernel,
        dimension_numbers=jax.lax.ConvDimensionNumbers(
            features_last, (last, last - 1, *range(last - 1)), features_last
        ),
        batch_group_count=1,
        feature_group_count=feature_group_count * batch_group_count,
        out_sharding=out_sharding,
        **params,
    )
    return result.transpose(np.argsort(order).tolist())  # type: ignore[no-any-return]


_twin.def_impl(_original.bind)
_twin.def_effectful_abstract_eval(_original.abstract_eval)
_lowering = functools.partial(mlir.lower_fun, multiple_results=False)
mlir.register_lowering(_twin, _lowering(_original.bind))
mlir.register_lowering(_twin, _lowering(_in_plain_order), platform="cpu")
for _rules in (ad.primitive_jvps, ad.primitive_transposes, batching.fancy_primitive_batchers):
    _rules[_twin] = with_plain_convolutions(_rules[_original])
