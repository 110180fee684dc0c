"""What a loss costs, read from its traced program."""

import dataclasses
import math
from typing import Any

import jax
import jax.extend


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Cost:
    """Of the forward pass on one batch."""

    products: int = 0
    values: int = 0  # a bound on how many the gradient keeps
    primitives: frozenset[str] = frozenset()


def count(jaxpr: Any, repeats: int = 1) -> Cost:
    products, values = 0, 0
    primitives = {equation.primitive.name for equation in jaxpr.eqns}
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        size = repeats * sum(math.prod(getattr(x.aval, "shape", ())) for x in equation.outvars)
        if name == "dot_general":
            shape = equation.invars[0].aval.shape
            products += size * math.prod(shape[i] for i in params["dimension_numbers"][0][0])
        elif name == "conv_general_dilated":
            kernel = equation.invars[1].aval
            products += size * kernel.size // kernel.shape[params["dimension_numbers"].rhs_spec[0]]
        values += size
        for inner in jax.extend.core.jaxprs_in_params(params):
            cost = count(inner, repeats * params.get("length", 1))
            products += cost.products
            values, primitives = values + cost.values, primitives | cost.primitives
    return Cost(products, values, frozenset(primitives))
