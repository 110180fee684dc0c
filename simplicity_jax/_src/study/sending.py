"""Handing jobs to an executor: the standard library's, Dask's or submitit's."""

import concurrent.futures
import contextlib
import copy
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from simplicity_jax._src.core.keys import is_key
from simplicity_jax._src.study.jobs import Job, Search


class Resumable:
    """Runs a job. Since it has `checkpoint`, submitit queues it again after a timeout."""

    def __call__(self, job: Job | Search) -> Any:
        return job.run()

    def checkpoint(self, job: Job | Search) -> Any:
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, job)


@contextlib.contextmanager
def submitted(executor: Any, jobs: Iterable[Job | Search]) -> Iterator[list[Any]]:
    """Gives a future for each job. Those that have not ended are cancelled on leaving."""
    futures: list[Any] = []
    try:
        with getattr(executor, "batch", contextlib.nullcontext)():  # one SLURM job array
            futures.extend(_submit(executor, job) for job in jobs)
        yield futures
    finally:
        for future in futures:
            with contextlib.suppress(AttributeError):  # submitit's, if its array was never sent
                future.done() or future.cancel()


def _submit(executor: Any, job: Job | Search) -> Any:
    try:
        return executor.submit(Resumable(), _with_numpy(job))
    except concurrent.futures.BrokenExecutor as error:  # the earlier jobs' results still count
        failed: concurrent.futures.Future[Any] = concurrent.futures.Future()
        failed.set_exception(error)
        return failed


def _with_numpy(job: Job | Search) -> Job | Search:
    """Whoever opens a JAX array starts JAX and takes a device, as Dask's scheduler would."""

    def leaves(x: Any) -> Iterator[Any]:
        for leaf in jax.tree.leaves(x):
            if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
                yield from leaves(list(vars(leaf).values()))
            else:
                yield leaf

    # A copy keeps the ties within a module, which mapping over its leaves would cut.
    known = {
        id(x): np.asarray(x) if isinstance(x, jax.Array) and not is_key(x) else x
        for x in leaves(job)
    }
    return copy.deepcopy(job, known)
