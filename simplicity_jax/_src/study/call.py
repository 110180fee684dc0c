"""`study`: the LLC of every checkpoint, part and data set."""

import contextlib
import os
import pathlib
import tempfile
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from simplicity_jax._src.core.checks import check_choice, count_examples, plain_examples
from simplicity_jax._src.core.control import is_traced
from simplicity_jax._src.core.files import local_path
from simplicity_jax._src.core.progress import progress_bar
from simplicity_jax._src.core.reporting import some, warn
from simplicity_jax._src.llc.estimate import MISLEADING, UNRELIABLE, with_defaults
from simplicity_jax._src.llc.judging.advice import as_argument
from simplicity_jax._src.objective.objective import LossFn
from simplicity_jax._src.study import grid
from simplicity_jax._src.study.driver import Study
from simplicity_jax._src.study.folder import StudyFolder
from simplicity_jax._src.study.grid import By, Checkpoint, Label
from simplicity_jax._src.study.probes import Probes
from simplicity_jax._src.study.table import AXES, cost_table, results_table
from simplicity_jax._src.toolkit.cells import step_name

if TYPE_CHECKING:
    import xarray


def study(
    key: PRNGKeyArray,
    loss_fn: LossFn,
    models: Any,
    data: Any,
    *,
    by: By = None,
    probes: PyTree = None,
    path: str | os.PathLike[str] | None = None,
    executor: Any = None,
    dry_run: bool = False,
    **options: Any,
) -> "xarray.Dataset":
    """`estimate_llc` for every model, part and data set, with one key and at one setting.

    With no `localization`, it calibrates once: on the first data set, and on the whole of the
    first, middle and last model. A cell that fails is recorded with its cause, and the rest go on.

    Args:
      key, loss_fn: as for `estimate_llc`.
      models: a dict from the training step, or a name, to a model or to a function of no arguments
        that loads it; or one model. Loaded models are held one at a time, and three to calibrate.
      data: a dict from a name to a data set; or one data set. A dict that `loss_fn` takes whole is
        one data set, and likewise one model, unless its keys are steps.
      by: None for the whole model, which is the part "all"; "layer" or "head", which have that
        part too; or a dict of masks.
      probes: a batch. The study then gives the susceptibility of every part to each of the losses
        that `loss_fn` returns for it, and has the part "all" too.
      path: a local folder, in which each cell is stored as it finishes. A later call computes only
        the cells that are not there, and keeps the calibration if it shares a model with it.
      executor: a `concurrent.futures.Executor`, or one of submitit's. Its workers must see `path`.
      dry_run: give the cost in place of the results. It rehearses one cell, and stores nothing.
      options: of `estimate_llc`. With `by`, `mask` keeps only the parts that lie within it.

    Returns:
      An `xarray.Dataset` over (step, part, data), with `llc`, `raw_llc`, `stderr`, `ok`, `status`,
      `regime`, those two in words as `status_name` and `regime_name`, `message`, `failed`,
      `loss`, `gradient_evaluations`, `seconds` and `file`; and with
      probes, `susceptibility` and `susceptibility_stderr`. The setting is in its attributes.
      A dry run has `stored`, `gradients` and `seconds`, with totals, `memory` and a `message` as
      attributes.

    Example:
      >>> x = jax.random.normal(jax.random.key(0), (1000, 6))
      >>> loss_fn = lambda w, x: (x @ w) ** 2 / 2
      >>> parts = {"two": jnp.arange(6) < 2, "four": jnp.arange(6) >= 2}
      >>> found = sj.study(jax.random.key(1), loss_fn, jnp.zeros(6), x, by=parts, localization=1.0)
      >>> found.llc.round().values.ravel().tolist()
      [1.0, 2.0]
    """
    _check(key, models, by, probes := plain_examples(probes), executor, options)
    check_choice("dry_run", dry_run, (True, False))
    sources, sets = grid.read_axes(key, loss_fn, models, data, options)
    watched = None if probes is None else Probes(probes)
    checkpoints = {step: Checkpoint(source, sets, watched) for step, source in sources.items()}
    with open_study(key, loss_fn, checkpoints, by, options, path, executor, dry_run) as opened:
        opened.settle(may_search=not dry_run)
        if dry_run:
            return cost_table(opened)
        for _ in opened.run():
            pass
        table = results_table(opened)
    _warn(table, opened)
    return table


@contextlib.contextmanager
def open_study(
    key: PRNGKeyArray,
    loss_fn: LossFn,
    checkpoints: dict[Label, Checkpoint],
    by: By,
    options: dict[str, Any],
    path: str | os.PathLike[str] | None,
    executor: Any,
    dry_run: bool,
) -> Iterator[Study]:
    """With its models read, and its bar showing. With no `path`, a temporary folder serves."""
    with contextlib.ExitStack() as stack:
        place = stack.enter_context(tempfile.TemporaryDirectory()) if path is None else path
        store = StudyFolder(pathlib.Path(local_path(place)).resolve())
        if not dry_run:
            store.create()
        bar = stack.enter_context(progress_bar("Study", "cells", options.get("progress", True)))
        given: Any = {"is_shared": path is not None, "executor": executor, "bar": bar}
        opened = Study(key, loss_fn, checkpoints, by, options, store, **given)
        stack.callback(opened.work.forget)
        opened.survey(keep=not dry_run)
        yield opened


def _check(
    key: Any, models: Any, by: Any, probes: Any, executor: Any, options: dict[str, Any]
) -> None:
    with_defaults(options)
    grid.check_parts(by)
    if is_traced(key, models) or jax.process_count() > 1:
        raise ValueError("Call study outside jit, in one process. Pass an executor to spread it.")
    if options.get("checkpoint_dir") is not None:
        raise ValueError("checkpoint_dir applies to one run. Pass path to study.")
    if options.get("observables") is not None:
        raise ValueError("observables apply to one run. Pass probes, or call estimate_llc.")
    if executor is not None and not hasattr(executor, "submit"):
        raise TypeError(
            f"executor must be a concurrent.futures.Executor; got {type(executor).__name__}."
        )
    if probes is not None:
        count_examples("probes", probes)


def _warn(table: "xarray.Dataset", opened: Study) -> None:
    """One warning for the whole table."""
    has_result = table.status >= 0
    findings = (
        (table.failed, "Some cells failed."),
        (has_result & ~table.ok, UNRELIABLE),
        (table.ok & (table.regime > 0), MISLEADING),
    )
    sentences = []
    for flags, finding in findings:
        if len(places := np.argwhere(flags.values)):
            names = [_name(table, place) for place in places]
            message = f"For {names[0]}: {table['message'].values[tuple(places[0])]}"
            if finding == MISLEADING and opened.calibration and not opened.calibration.ok:
                message = opened.explain_setting(as_argument)
            where = f"In {len(places)} of {flags.size} cells: {some(names)}."
            sentences.append(f"{finding} {where} {message}")
    if sentences:
        is_sound = sentences[0].startswith(MISLEADING)
        warn("\n".join(sentences), UserWarning if is_sound else RuntimeWarning)


def _name(table: "xarray.Dataset", place: np.ndarray) -> str:
    step, part, data = (table[axis].values[i] for axis, i in zip(AXES, place, strict=True))
    within = f" {part}" * (table.sizes["part"] > 1) + f" on {data}" * (table.sizes["data"] > 1)
    return step_name(step) + within
