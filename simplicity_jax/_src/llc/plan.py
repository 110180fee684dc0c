"""The arguments of `estimate_llc`, read and checked, with every choice that needs no gradient."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from simplicity_jax._src.core.backend import memory_for, vectorises
from simplicity_jax._src.core.checks import (
    check_callable,
    check_choice,
    check_count,
    check_positive,
    check_size,
    plain_examples,
)
from simplicity_jax._src.core.control import is_traced
from simplicity_jax._src.core.devices import Placement, spec_of
from simplicity_jax._src.core.keys import KeyWords, check_key, derive_keys
from simplicity_jax._src.llc import mass
from simplicity_jax._src.llc.layout import Layout
from simplicity_jax._src.llc.localization import read_localization
from simplicity_jax._src.llc.matrices import Matrices, Places, as_matrices, places_of
from simplicity_jax._src.llc.schedule import BLOCK, ORDINARY_STEPS, Schedule, read_schedule
from simplicity_jax._src.objective.cost import Cost
from simplicity_jax._src.objective.data import Batch, Data, Feed, fill, open_data
from simplicity_jax._src.objective.loaders import is_loader
from simplicity_jax._src.objective.masks import select_weights
from simplicity_jax._src.objective.objective import Arithmetic, Objective, build_objective
from simplicity_jax._src.objective.weighing import weigh
from simplicity_jax._src.samplers.adaptive import Adaptive, adaptive
from simplicity_jax._src.samplers.base import Sampler

_MOST_IDLE = 2**22  # frozen weights that a chain carries, to spare another compilation
_FEWEST_EXAMPLES, _NBETA_PER_EXAMPLE = 64, 16  # of a default batch
_CHEAP = 2**20  # operations in a forward pass, below which a step's fixed costs matter more
_MOST_VALUES = 2**28  # that a default batch keeps for its gradient
_MANY_WEIGHTS = 2**19  # from which one chain is precise as soon as it has settled
_COPIES_PER_ROW = 8


@dataclasses.dataclass(frozen=True)
class Plan:
    objective: Objective
    feed: Feed
    key: KeyWords
    batch_key: KeyWords  # of the batch by which a checkpoint knows its loss
    sampler: Sampler
    observables: dict[str, jax.tree_util.Partial]
    schedule: Schedule
    layout: Layout
    places: Places
    num_chains: int
    num_losses: int  # that a batch gives
    work: float  # of a forward pass, for each example
    nbeta: Any
    localization: Any  # its strength; None to choose one
    relative: Any  # False, True, or a traced choice
    baseline: str
    corrected: bool  # whether a fixed sampler takes control variates
    tolerance: float | None
    traced: bool

    @property
    def is_adaptive(self) -> bool:
        return isinstance(self.sampler, Adaptive)

    @property
    def finds_mode(self) -> bool:
        return self.is_adaptive or self.corrected or self.baseline == "mode"

    @property
    def numbers(self) -> dict[str, Any]:
        """The sampler's scalar fields that may be traced."""
        leaves = jax.tree.leaves_with_path(self.sampler)
        return {path[0].name: x for path, x in leaves if len(path) == 1 and np.ndim(x) == 0}

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments that are never traced, which a result keeps as plain values."""
        data, arithmetic = self.objective.data, self.objective.arithmetic
        fields = {name: x for name, x in vars(self.sampler).items() if name not in self.numbers}
        return {
            "sampler": type(self.sampler).__name__,
            "baseline": self.baseline,
            "n": data.n,
            "batch_size": data.batch_size,
            "num_chains": self.num_chains,
            "num_steps": self.schedule.num_steps,
            "burn_in": self.schedule.burn_in,
            "thin": self.schedule.thin,
            "microbatches": arithmetic.microbatches,
            "compute_dtype": arithmetic.compute_dtype and arithmetic.compute_dtype.name,
            "matmul_precision": arithmetic.matmul_precision,
            **({"tolerance": self.tolerance} if self.tolerance else {}),
            **({"relative": True} if self.relative is True else {}),
        } | {name: x for name, x in fields.items() if isinstance(x, str | int | float)}

    def quick(self, schedule: Schedule, key: KeyWords) -> "Plan":
        """A run of the default sampler that serves this one, to find its gamma or its mode."""
        given: Any = {"observables": {}, "baseline": "mode", "corrected": False, "tolerance": None}
        sampler = self.sampler if self.is_adaptive else adaptive()
        return dataclasses.replace(self, sampler=sampler, schedule=schedule, key=key, **given)


def make_plan(key: Any, loss_fn: Any, params: Any, data: Any, options: Mapping[str, Any]) -> Plan:
    """`options` are those of `estimate_llc`, all of them."""
    key, sampler = check_key(key), read_sampler(options["sampler"])
    watched, is_adaptive = _read_observables(options["observables"]), isinstance(sampler, Adaptive)
    check_choice("baseline", baseline := options["baseline"] or "mode", ("mode", "start"))
    check_choice("control_variates", asked := options["control_variates"], (None, True, False))
    gamma, relative = read_localization(options["localization"])
    gamma = gamma if gamma is None else check_positive("localization", gamma, allow_zero=True)
    opened, feed = open_data(
        data := plain_examples(data), options["n"], options["batch_size"], sampler.full_batch
    )
    nbeta = read_nbeta(options["nbeta"], opened.n)
    given = key, loss_fn, params, opened, options["mask"], sampler, watched, nbeta, gamma
    if (traced := is_traced(*given)) and (feed or options["checkpoint_dir"] is not None):
        raise ValueError(
            "A host source of data and checkpoint_dir need a direct call. "
            "Call estimate_llc outside jit, vmap and pmap; it compiles its own steps."
        )

    objective, placement, places = _read_objective(loss_fn, params, opened, options)
    matrices = _as_matrices(objective, places)
    cost = objective.survey(fill(feed, _any_batch(opened))).cost
    work, values = (x / opened.batch_size for x in (cost.products + cost.values, cost.values))
    is_given = options["batch_size"] or is_loader(data, options["n"]) or sampler.full_batch
    if opened.indexed and not is_given:
        size = _default_batch(opened.n, work, values / objective.arithmetic.microbatches, matrices)
        size = size if size == opened.n else size + -size % objective.arithmetic.microbatches
        objective = objective.replace(data=objective.data.replace(batch_size=min(size, opened.n)))
    batch = fill(feed, _any_batch(objective.data))
    cost, num_losses, _ = objective.survey(batch)

    is_cheap = _is_cheap(cost)
    ceiling = ORDINARY_STEPS * (4 if is_cheap else 1) if is_adaptive and not watched else None
    schedule = read_schedule(options, ceiling, bool(watched) or sampler.static_lengths)
    if traced and watched:  # the draws must have one shape
        schedule = dataclasses.replace(schedule, precision=None)
    num_chains, size_of_model = options["num_chains"], matrices.size
    if num_chains is None:
        each = 4 if is_cheap or not is_adaptive else 1 if size_of_model > _MANY_WEIGHTS else 2
        num_chains = placement.num_lanes * -(-each // placement.num_lanes)
    check_size(20, num_chains=(num_chains := check_count("num_chains", num_chains)))
    check_size(30, num_steps=schedule.num_steps, num_chains=num_chains)
    is_preferred = baseline == "mode" or sampler.prefers_control_variates
    is_corrected = is_preferred if asked is None else asked
    key, batch_key = derive_keys(key)
    return Plan(
        weigh(objective, feed, batch),
        feed,
        key,
        batch_key,
        sampler,
        watched,
        schedule,
        _choose_layout(objective, matrices, cost, placement, num_chains, options["chains_at_once"]),
        places,
        num_chains,
        num_losses,
        work,
        nbeta,
        gamma,
        relative,
        baseline,
        bool(is_corrected) and not (is_adaptive or objective.data.whole),
        options["tolerance"] and float(options["tolerance"]),
        traced,
    )


def read_sampler(sampler: Any) -> Sampler:
    if not isinstance(sampler, Sampler | None):
        raise TypeError(f"sampler must be a Sampler, such as samplers.sgld(1e-4); got {sampler!r}.")
    return adaptive() if sampler is None else sampler


def read_nbeta(nbeta: Any, n: int) -> Any:
    if nbeta is None and n < 2:
        raise ValueError("nbeta defaults to n / log n, which needs two examples. Pass nbeta.")
    return check_positive("nbeta", n / math.log(n) if nbeta is None else nbeta)


def _as_matrices(objective: Objective, places: Places) -> Matrices:
    packing, names = objective.packing, objective.model.array_names
    small = map(jax.ShapeDtypeStruct, packing.shapes, packing.dtypes)
    arrays: dict[str, Any] = {name: w for name, w in objective.origin.items() if name in names}
    return as_matrices(arrays | dict(zip(packing.names, small, strict=True)), places)


def _choose_layout(
    objective: Objective,
    matrices: Matrices,
    cost: Cost,
    placement: Placement,
    num_chains: int,
    at_once: int | None,
) -> Layout:
    chains, weights = -(-num_chains // placement.num_lanes), objective.origin
    if at_once is None:
        row_bytes = 4 * (
            _COPIES_PER_ROW * matrices.size + 2 * optax.tree.size(weights) + cost.values
        )
        fitting = max(memory_for([placement.device]) // 2 // row_bytes, 1)
        convolves = "conv_general_dilated" in cost.primitives
        at_once = min(fitting, 1 + chains) if vectorises(convolves, cost.products) else 1
    specs = [(name, w.shape, tuple(spec_of(w))) for name, w in weights.items()]
    specs += [("", stack.shape, stack.spec) for stack in matrices.stacks]
    sharded = tuple(entry for entry in specs if any(entry[2]))
    at_once = check_count("chains_at_once", at_once)
    block = BLOCK * (10 if _is_cheap(cost) and objective.data.source is not None else 1)
    return Layout(placement, placement.num_lanes, chains, at_once, block, matrices, sharded)


def _default_batch(n: int, work: float, values: float, matrices: Matrices) -> int:
    """A batch's noise grows as nbeta over its size, and shortens the step. All the data have none.

    So a batch should cost at least as much as the rest of a step, which is mostly the rotations.
    """
    rest = _CHEAP + sum(map(mass.products, matrices.stacks))
    wanted = max(_FEWEST_EXAMPLES, n / math.log(n + 1) / _NBETA_PER_EXAMPLE, rest / max(work, 1))
    affordable = max(_MOST_VALUES / max(values, 1), 1)
    if n <= min(2 * wanted + 16 * _CHEAP / max(work, 1), affordable):
        return n
    return 1 << int(math.log2(min(wanted, affordable)))


def _is_cheap(cost: Cost) -> bool:
    return cost.products + cost.values < _CHEAP


def _any_batch(data: Data) -> Batch:
    if not data.indexed:
        return Batch(key=np.zeros(2, np.uint32))
    return Batch(None if data.whole else np.arange(data.batch_size, dtype=np.int32))


def _read_observables(observables: Any) -> dict[str, jax.tree_util.Partial]:
    observables = {} if observables is None else observables
    if not isinstance(observables, Mapping) or not all(isinstance(k, str) for k in observables):
        raise TypeError("observables must map names to functions, as in {'norm': fn}.")
    return {
        name: check_callable(f"observables[{name!r}]", fn, "of params")
        for name, fn in observables.items()
    }


def _read_objective(
    loss_fn: Any, params: Any, data: Data, options: Mapping[str, Any]
) -> tuple[Objective, Placement, Places]:
    dtype, parts = options["compute_dtype"], check_count("microbatches", options["microbatches"])
    if dtype is not None and not jnp.issubdtype(dtype := jnp.dtype(dtype), jnp.floating):
        raise TypeError(f"compute_dtype must be a float type such as jnp.bfloat16; got {dtype!r}.")
    if data.batch_size % parts:
        raise ValueError(f"microbatches ({parts}) must divide batch_size ({data.batch_size}).")
    order = options.get("order of arrays")  # a checkpoint may need its own
    selection = select_weights(options["mask"], params, 0 if order else _MOST_IDLE)
    selection = {name: selection[name] for name in order or () if name in selection} | selection
    precision = "highest" if options["matmul_precision"] == "auto" else options["matmul_precision"]
    arithmetic = Arithmetic(parts, dtype, precision)
    objective, placement = build_objective(
        loss_fn, params, selection, data, arithmetic, options["devices"]
    )
    # Small arrays are packed, and are cheaper to carry than another compilation.
    large = [name for name, w in objective.origin.items() if not any(spec_of(w))]
    masks = {x: selection[x] for x in large if isinstance(selection.get(x), np.ndarray)}
    return objective, placement, {name: places_of(on) for name, on in masks.items()}
