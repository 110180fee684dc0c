"""A model, its moving weights, a loss and data, as one function of the weights."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from simplicity_jax._src.core.checks import Scalar, check_callable, is_float, widen
from simplicity_jax._src.core.control import is_traced, vary_like
from simplicity_jax._src.core.convolutions import with_plain_convolutions
from simplicity_jax._src.core.devices import Devices, Placement, plan_placement
from simplicity_jax._src.core.programs import jit_for_recent
from simplicity_jax._src.objective.cost import Cost, count
from simplicity_jax._src.objective.data import Batch, Data
from simplicity_jax._src.objective.leaves import trainable_leaves
from simplicity_jax._src.objective.model import Model, Weights, split_model
from simplicity_jax._src.objective.packing import PACKED, Packing, pack
from simplicity_jax._src.objective.weighted import Weighted

LossFn = Callable[[Any, Any], ArrayLike | Weighted]
Losses = Float[Array, " rows"]  # one per example, or one per microbatch if loss_fn gives a mean
# For a loss, a twin that first takes the weights at w* and their boolean masks, and
# spares the work that those make the same for every chain.
SPARING: dict[Callable[..., Any], Callable[..., Any]] = {}
NON_FINITE_LOSS = (
    "loss_fn is not finite at params. Look for NaN or inf in params and data, and for "
    "log(0) or a division by zero in loss_fn. Under jit, a loss_fn that sums over its batch "
    "gives NaN too."
)
NON_FINITE_GRADIENT = (
    "The gradient of loss_fn is not finite at params, though the loss is. Look for a norm or a "
    "root at 0, and for a NaN that jnp.where hides."
)
NO_GRADIENT = (
    "loss_fn changes with some arrays whose gradient is zero, as behind stop_gradient or a "
    "rounding, so nothing would hold them. Leave them out with mask."
)


class Arithmetic(NamedTuple):
    microbatches: int = 1
    compute_dtype: Any = None
    matmul_precision: str | None = "highest"

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        if self.matmul_precision is None:
            return contextlib.nullcontext()
        return jax.default_matmul_precision(self.matmul_precision)


class Survey(NamedTuple):
    cost: Cost
    num_losses: int  # one for each example, or for each microbatch
    weighted: bool


class Objective(struct.PyTreeNode):
    fn: jax.tree_util.Partial
    model: Model  # its weights and masks are packed
    data: Data
    moving: Bool[Array | np.ndarray, " array"]  # in the order of `model.array_names`
    packing: Packing = struct.field(pytree_node=False)
    arithmetic: Arithmetic = struct.field(pytree_node=False)
    frozen: tuple[str, ...] = struct.field(pytree_node=False)  # the weights in `model.fixed`
    units: Weights | None = None  # what a position is multiplied by to give the weights
    mean_weight: Scalar | None = None  # of an example, for a weighted loss; `weigh` finds it

    @property
    def origin(self) -> Weights:
        return self.model.weights

    @property
    def resolution(self) -> float:
        """Machine epsilon of the coarsest dtype that the loss takes a weight in."""
        given = self.arithmetic.compute_dtype
        dtypes = (
            [given] if given else [*self.packing.dtypes, *(w.dtype for w in self.origin.values())]
        )
        return max(float(jnp.finfo(dtype).eps) for dtype in dtypes)

    @property
    def frozen_weights(self) -> Weights:
        return {name: self.model.fixed[name] for name in self.frozen}

    def with_frozen(self, frozen: Weights) -> "Objective":
        return self.replace(model=self.model.replace(fixed=self.model.fixed | frozen))

    def unpacked(self) -> "Objective":
        """The same, with every array under its own name."""
        model, unpack = self.model, self.packing.unpack
        masks = unpack(model.masks) if PACKED in model.masks else model.masks
        masks = {name: on.astype(bool) for name, on in masks.items()}
        return self.replace(
            model=model.replace(weights=unpack(model.weights), masks=masks),
            packing=Packing((), (), (), ()),
            units=self.units and unpack(self.units),
        )

    def without_loss(self) -> "Objective":
        """For programs that need only the weights' structure, and so serve any loss and data."""
        return self.replace(fn=None, data=self.data.replace(source=None), mean_weight=None)

    def unpack(self, position: Weights) -> Weights:
        scaled = position if self.units is None else optax.tree.mul(position, self.units)
        return self.packing.unpack(scaled)

    def losses(self, weights: Weights, batch: Batch) -> Losses:
        return self._in_parts(lambda part: (self.losses_of(weights, part[0]), {}), batch, None)[0]

    def example_weights(self, weights: Weights, batch: Batch) -> Any:
        """(batch,) for a weighted loss, and else None."""
        return _losses(self.replace(mean_weight=None), weights, self.data.examples(batch))[1]

    def gradient(
        self, weights: Weights, batch: Batch, shares: Float[Array, " batch"] | None = None
    ) -> tuple[Losses, Weights]:
        """The losses, and the gradient of their mean, or of their sum with these `shares`."""

        def differentiate(part: tuple[PyTree, Array]) -> tuple[Losses, Weights]:
            losses, pull_back = jax.vjp(lambda w: self.losses_of(w, part[0]), weights)
            seeds = part[1].reshape(len(losses), -1).sum(1).astype(losses.dtype)
            return losses, self.model.masked(*pull_back(vary_like(seeds, losses)))

        with self.arithmetic.precision():  # a custom derivative is traced after the loss is
            return self._in_parts(differentiate, batch, shares)

    def finite_arrays(self, gradient: Weights) -> Bool[Array, " array"]:
        """In the order of `model.array_names`."""
        return self.sums(jax.tree.map(lambda g: 0 * g, gradient)) == 0

    def sums(self, tree: Weights) -> Float[Array, " array"]:
        """Over each array of `params`, in the order of `model.array_names`."""
        return self.packing.sums(tree, self.model.array_names)

    def means(self, tree: Weights) -> Float[Array, " array"]:
        return self.packing.means(tree, self.model.array_names)

    def spread(self, values: Float[Array | np.ndarray, " array"]) -> Weights:
        """A value for each array of `params`, as a tree that broadcasts against the weights."""
        return self.packing.spread(jnp.asarray(values), self.model.array_names, self.origin)

    def check_finite(self, loss: ArrayLike, arrays: Bool[Array, " array"]) -> None:
        """Takes whether the loss at w* is finite, and `finite_arrays` of its gradient."""
        if not loss:
            raise ValueError(NON_FINITE_LOSS)
        if names := np.array(self.model.array_names)[~np.asarray(arrays)].tolist():
            raise ValueError(f"{NON_FINITE_GRADIENT} It is not finite in {names}.")

    def observe(self, fn: Callable[[Any], Any], weights: Weights) -> PyTree:
        with self.arithmetic.precision():
            found = with_plain_convolutions(self.model.call)(fn, self.unpack(weights))
            return jax.tree.map(jnp.asarray, found)

    def survey(self, batch: Batch) -> Survey:
        """Of a batch like this one."""
        cost, losses, weights = jax.eval_shape(_survey, self, batch)
        return Survey(cost, len(losses), weights is not None)

    def trace(self, batch: Batch, observables: Sequence[Callable[[Any], Any]]) -> list[Any]:
        """The programs of the loss and of each observable, free of how the weights are packed."""
        weights, dtype = jax.eval_shape(self.unpack, self.origin), self.arithmetic.compute_dtype
        rest, data = self.model.replace(weights={}, masks={}), self.data
        if data.indexed:  # the same wherever the examples are held
            examples = jax.eval_shape(Data.examples, data, batch)
            data, batch = data.replace(source=None), Batch(examples=examples)

        def loss(fn: LossFn, rest: Model, weights: Weights, data: Data, batch: Batch) -> Any:
            return _call_loss(fn, rest, weights, data.examples(batch), dtype)

        with self.arithmetic.precision():
            programs = [jax.make_jaxpr(loss)(self.fn, rest, weights, data, batch)]
            return programs + [jax.make_jaxpr(Model.call)(rest, fn, weights) for fn in observables]

    def losses_of(self, weights: Weights, examples: PyTree) -> Losses:
        losses = _losses(self.replace(mean_weight=None), weights, examples)[0]
        return losses if self.mean_weight is None else losses / self.mean_weight

    def _in_parts(
        self, fn: Callable[[Any], tuple[Losses, Weights]], batch: Batch, shares: Array | None
    ) -> tuple[Losses, Weights]:
        fn, examples = with_plain_convolutions(fn), self.data.examples(batch)
        size, parts = len(jax.tree.leaves(examples)[0]), self.arithmetic.microbatches
        whole = (examples, jnp.full(size, 1 / size) if shares is None else shares)
        if parts == 1 or size % parts:
            return fn(whole)
        kinds = (
            optax.microbatching.AccumulationType.CONCAT,
            optax.microbatching.AccumulationType.SUM,
        )
        return optax.microbatching.microbatch(fn, 0, size // parts, kinds)(whole)


def _losses(objective: Objective, weights: Weights, examples: PyTree) -> tuple[Losses, Any]:
    """And the examples' weights, if they have any."""
    fn, model, arithmetic = objective.fn, objective.model, objective.arithmetic
    weights = objective.unpack(model.masked(weights, model.weights))
    if model.masks and (sparing := SPARING.get(fn.func)) and not (fn.args or fn.keywords):
        held = objective.unpack(model.weights), objective.unpacked().model.masks
        fn = jax.tree_util.Partial(sparing, *held)
    with arithmetic.precision():
        rest = model.replace(weights={}, masks={})
        return _call_loss(fn, rest, weights, examples, arithmetic.compute_dtype)  # type: ignore[no-any-return]


# So that loss_fn is traced once, however many programs call it.
@functools.partial(jit_for_recent, static_argnums=4)
def _call_loss(
    fn: LossFn, model: Model, weights: Weights, examples: PyTree, dtype: Any
) -> tuple[Losses, Any]:
    size = len(jax.tree.leaves(examples)[0])
    if dtype is None:
        examples = widen(examples)
    else:
        weights, fixed, examples = jax.tree.map(
            lambda x: x.astype(dtype) if is_float(x) else x, (weights, model.fixed, examples)
        )
        model = model.replace(fixed=fixed)
    losses = model.call(fn, weights, examples)
    losses, totals = losses.sums() if isinstance(losses, Weighted) else (losses, None)
    if not is_float(losses) or losses.shape[:1] not in ((), (size,)):
        found = jax.tree.map(lambda x: f"{jnp.result_type(x)}{list(jnp.shape(x))}", losses)
        raise ValueError(
            f"loss_fn must return one float per example, of shape ({size},), or their mean; "
            f"got {found}."
        )
    return widen(losses).reshape(size if losses.ndim else 1, -1).mean(1), totals


@jit_for_recent
def _survey(objective: Objective, batch: Batch) -> tuple[Cost, Losses, Any]:
    cost = count(jax.make_jaxpr(objective.losses)(objective.origin, batch).jaxpr)
    examples = objective.data.examples(batch)
    size, parts = len(jax.tree.leaves(examples)[0]), objective.arithmetic.microbatches
    part = examples if size % parts else jax.tree.map(lambda x: x[: size // parts], examples)
    totals = _losses(objective.replace(mean_weight=None), objective.origin, part)[1]
    return cost, objective.losses(objective.origin, batch), totals


def build_objective(
    loss_fn: LossFn,
    params: Any,
    selection: Mapping[str, Any],
    data: Data,
    arithmetic: Arithmetic = Arithmetic(),  # noqa: B008
    devices: Devices = None,
) -> tuple[Objective, Placement]:
    """`selection` is from `select_weights`."""
    fn = check_callable("loss_fn", loss_fn, "of params and a batch")
    model = split_model(params).restrict(selection)
    placement = plan_placement(devices, (model.weights, model.fixed))
    model = placement.put(model.replace(weights=widen(model.weights)))
    model, packing = pack(model, list(selection), placement)
    flags = [np.any(selection.get(name, False)) for name in model.array_names]
    moving = jnp.stack(flags) if is_traced(flags) else np.array(flags)
    leaves = trainable_leaves(params)
    frozen = tuple(name for name in leaves if name not in selection and not leaves[name].doubt)
    return placement.put(Objective(fn, model, data, moving, packing, arithmetic, frozen)), placement
