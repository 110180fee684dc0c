"""The axes of a study: its models, parts and data sets."""

import dataclasses
import functools
import inspect
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from simplicity_jax._src.core.checks import check_choice, check_count, count_examples
from simplicity_jax._src.llc.analyses.refined import Masks, head_masks, layer_masks
from simplicity_jax._src.llc.estimate import with_defaults
from simplicity_jax._src.llc.plan import Plan, make_plan
from simplicity_jax._src.lm.decoder import Decoder
from simplicity_jax._src.objective.data import read_once
from simplicity_jax._src.objective.leaves import trainable_leaves
from simplicity_jax._src.objective.loaders import is_loader
from simplicity_jax._src.objective.masks import select_weights
from simplicity_jax._src.study.probes import Probes

WHOLE = "all"  # the part in which every weight moves
By = str | Mapping[str, Any] | None
Label = int | str
_PROBED_ON = 32  # examples


@dataclasses.dataclass(frozen=True)
class DataSet:
    examples: Any
    batch_size: int | None = None  # of the iterable that they were read from

    def fit(self, options: dict[str, Any]) -> dict[str, Any]:
        """The study's options for this data set, which may be smaller than a batch."""
        size = self.batch_size if options.get("batch_size") is None else options["batch_size"]
        if size is not None and not callable(self.examples):
            size = min(check_count("batch_size", size), count_examples("data", self.examples))
        return options | {"batch_size": size}


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A model, or a function that loads it. With its own tokenizer, a model has its own data."""

    source: Any
    data: Mapping[Label, DataSet]
    probes: Probes | None

    def load(self) -> Any:
        return self.source() if is_loading(self.source) else self.source


def is_loading(source: Any) -> bool:
    """A module can be called too, but it holds weights."""
    if isinstance(source, functools.partial):
        return True
    return callable(source) and not trainable_leaves(source)


def read_axes(
    key: Any, loss_fn: Any, models: Any, data: Any, options: dict[str, Any]
) -> tuple[dict[Label, Any], dict[Label, DataSet]]:
    """A dict may be one pytree, or several by name. It is one if `loss_fn` takes it whole."""
    if isinstance(models, list | tuple) and models and all(map(is_loading, models)):
        models = dict(enumerate(models))

    def data_set(examples: Any) -> DataSet:
        examples, read = read_once(examples, options | {"batch_size": None})
        return DataSet(examples, read["batch_size"])

    one_model, one_set = {0: models}, {"data": data}
    are_steps = _is_named(models) and not any(isinstance(label, str) for label in models)
    if are_steps or (_is_named(models) and any(map(is_loading_function, models.values()))):
        readings = [dict(models)]
    else:
        readings = [one_model, dict(models)] if _is_named(models) else [one_model]
    if not _is_named(data):
        sets = [one_set]
    elif any(callable(x) or is_loader(x, options.get("n")) for x in data.values()):
        sets = [dict(data)]
    else:
        sets = [one_set, dict(data)]
    opened = [{label: data_set(x) for label, x in named.items()} for named in sets]
    pairs = [(named, given) for named in readings for given in opened]
    chosen = pairs[0] if len(pairs) == 1 else _first_that_fits(key, loss_fn, pairs, options)
    return _labelled("models", chosen[0]), _labelled("data", chosen[1])


def is_loading_function(source: Any) -> bool:
    """Unlike an activation function among a model's leaves, it needs no argument."""
    if not is_loading(source):
        return False
    try:
        inspect.signature(source).bind()
    except (TypeError, ValueError):
        return False
    return True


def _is_named(tree: Any) -> bool:
    return isinstance(tree, Mapping) and len(tree) > 0


def _first_that_fits(key: Any, loss_fn: Any, pairs: list[Any], options: dict[str, Any]) -> Any:
    model, errors = None, []
    for named, sets in pairs:
        if model is None or len({id(x) for x, _ in pairs}) > 1:
            model = first_model(named.values())
        try:
            probing_plan(key, loss_fn, model, next(iter(sets.values())), options)
        except Exception as error:  # whatever loss_fn raises
            errors.append(error)
        else:
            return named, sets
    errors[0].add_note(f"With the entries of a dict as several models or data sets: {errors[-1]!r}")
    raise errors[0]


def first_model(sources: Any) -> Any:
    """The first that can be loaded."""
    errors = []
    for source in sources:
        try:
            return Checkpoint(source, {}, None).load()
        except Exception as error:  # whatever the user's function raises
            errors.append(error)
    raise errors[0]


def _labelled(name: str, named: Mapping[Any, Any]) -> dict[Label, Any]:
    if all(isinstance(label, str) for label in named):
        return dict(named)
    if all(isinstance(label, numbers.Integral) for label in named):
        return {int(label): x for label, x in named.items()}
    raise TypeError(f"The keys of {name} must be all whole numbers or all strings: {list(named)}.")


def probing_plan(
    key: Any, loss_fn: Any, model: Any, data: DataSet, options: dict[str, Any]
) -> Plan:
    """For telling one problem from another, and so the same whatever the settings."""
    size = None if callable(data.examples) else _PROBED_ON
    given = {name: options.get(name) for name in ("n", "mask")}
    given |= {"localization": 1.0, "nbeta": 1.0, "batch_size": size}
    fitted = DataSet(data.examples).fit(given)
    return make_plan(key, loss_fn, model, data.examples, with_defaults(fitted))


def check_parts(by: Any) -> None:
    if not isinstance(by, Mapping):
        check_choice("by", by if isinstance(by, str | None) else type(by), (None, "layer", "head"))
    elif not by or not all(isinstance(name, str) for name in by):
        raise ValueError("by must map at least one name to a mask, as in {'readout': 'Dense_2'}.")
    elif by.get(WHOLE) is not None:
        raise ValueError(f"The part {WHOLE!r} is the whole model. Give that mask another name.")


def parts_of(model: Any, by: By, mask: Any, with_whole: bool) -> Masks:
    """`mask` is what moves in the whole. Only the parts that lie within it count."""
    parts: Masks = {}
    if isinstance(by, Mapping):
        parts = {name: (lambda x=x: x) for name, x in by.items()}  # type: ignore[misc]
    elif by == "head":
        parts = head_masks(model)
    elif by == "layer":
        is_stack = isinstance(model, Decoder)
        parts = layer_masks(model, 1, "blocks") if is_stack else layer_masks(model, None, None)
    if mask is not None and parts:
        whole = select_weights(mask, model)
        parts = {name: x for name, x in parts.items() if _is_within(x(), model, whole)}
        if not parts:
            raise ValueError("No part lies wholly within mask. Widen it, or leave it out.")
    if with_whole or not isinstance(by, Mapping) or WHOLE in parts:
        return {WHOLE: lambda: mask} | {name: x for name, x in parts.items() if name != WHOLE}
    return parts


def _is_within(part: Any, model: Any, whole: dict[str, Any]) -> bool:
    chosen = whole if part is None else select_weights(part, model)
    return all(np.all(on <= np.asarray(whole.get(name, False))) for name, on in chosen.items())
