"""What a loss costs, read from its traced program."""

import dataclasses
import math
from typing import Any

import jax
import jax.extend

# Exact gradients need no control variate and mix faster, so they may cost this many batches.
WORTH_OF_EXACT = 4
_MOST_PRODUCTS = 2**24  # multiplications in one forward pass of a default batch
_MOST_VALUES = 2**26  # that it keeps for the gradient
_FEWEST_EXAMPLES = 64  # fewer are too noisy to save time
_MEMORY_VALUES = 2**30  # past which even those are too many


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Cost:
    """Of the forward pass on one batch."""

    operations: int = 0  # in the program, which is what compiling pays for
    products: int = 0
    values: int = 0  # a bound on how many the gradient keeps
    primitives: frozenset[str] = frozenset()

    def affordable_batch(self, batch_size: int, is_whole: bool) -> int:
        """`batch_size`, or a power of two below it. No device plays a part, so runs can move."""
        products, values = max(self.products, 1) / batch_size, max(self.values, 1) / batch_size
        quick = min(_MOST_PRODUCTS / products, _MOST_VALUES / values)
        if is_whole and batch_size <= WORTH_OF_EXACT * quick:
            quick = batch_size
        size = max(min(max(quick, _FEWEST_EXAMPLES), _MEMORY_VALUES / values), 1)
        return batch_size if size >= batch_size else 2 ** int(math.log2(size))


def count(jaxpr: Any, repeats: int = 1) -> Cost:
    operations, products, values = len(jaxpr.eqns), 0, 0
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
            operations, products = operations + cost.operations, products + cost.products
            values, primitives = values + cost.values, primitives | cost.primitives
    return Cost(operations, products, values, frozenset(primitives))
