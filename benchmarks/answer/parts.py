"""What is measured on one problem: its reference, devinterp's sweep, and the times."""

import functools
import gc
import importlib.metadata
import runpy
import time
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

import simplicity_jax as sj
from benchmarks.answer import problems, sweep
from benchmarks.answer.problems import PROBLEMS, Arrays
from benchmarks.common.data import take
from benchmarks.common.files import StudyError
from benchmarks.common.origin import num_cores
from benchmarks.common.reports import Results
from benchmarks.common.store import Store, load_arrays, save_arrays
from benchmarks.common.tables import judged
from benchmarks.speed.meters import seconds, timed
from simplicity_jax._src.core.convolutions import with_plain_convolutions

NUM_CHAINS = 4
_TIMED_STEPS = 100
_FRESH = 1000  # keys from here on were never tuned to


def reference(name: str, arrays: Arrays, seed: int, tiny: bool) -> Results:
    problem = PROBLEMS[name]
    given = problem.loss_fn, problem.params(arrays.weights), arrays.data
    return problem.reference(jax.random.key(seed), *given, problem.gamma, arrays.nbeta, tiny)


def mean_loss(name: str, arrays: Arrays) -> float:
    problem = PROBLEMS[name]
    losses = jax.jit(problem.loss_fn)(problem.params(arrays.weights), arrays.data)
    return float(np.asarray(losses, float).mean())


def check_twin(name: str, arrays: Arrays) -> None:
    """Away from w*, where no loss is zero."""
    rng = np.random.default_rng(0)
    weights = [w + 0.03 * rng.standard_normal(w.shape, np.float32) for w in arrays.weights]
    moved = Arrays(weights, take(arrays.data, slice(64)))
    with jax.default_matmul_precision("highest"):
        ours, theirs = mean_loss(name, moved), _twins().mean_loss(name, moved)
    if not np.isclose(ours, theirs, rtol=1e-4, atol=0):
        raise StudyError(f"The loss of {name} is {ours} in JAX, but {theirs} in PyTorch.")


def devinterp_sweep(name: str, arrays: Arrays, store: Store, value: float, budget: int) -> Results:
    """Each stretch of the chains is stored, so a second run or a larger budget resumes."""

    @functools.cache
    def baseline() -> float:
        check_twin(name, arrays)
        with jax.default_matmul_precision("highest"):
            return mean_loss(name, arrays)

    def saved(step_size: float, steps: int) -> Path:
        return store.folder / name / "sweep" / f"{step_size}-{steps}.msgpack"

    def stretch(step_size: float, start: int, stop: int) -> list[list[float]]:
        at_start, chains = baseline(), _twins().Chains(name, arrays, step_size)
        positions = [None] * NUM_CHAINS
        if start:
            positions = load_arrays(saved(step_size, start), [arrays.weights] * NUM_CHAINS)
        ran = [chains.run(i, start, stop, position) for i, position in enumerate(positions)]
        save_arrays(saved(step_size, stop), [position for _, position in ran])
        return [(arrays.nbeta * (losses - at_start)).tolist() for losses, _ in ran]

    def sample(step_size: float, start: int, stop: int) -> sweep.Trace:
        trace = store.once(f"{name}/sweep/{step_size}-{stop}", stretch, step_size, start, stop)
        saved(step_size, start).unlink(missing_ok=True)
        return np.array(trace, float)

    batch_size = min(PROBLEMS[name].batch_size, arrays.n)
    found = sweep.sweep(sample, value, PROBLEMS[name].gamma, arrays.n // batch_size, budget)
    return found | {"batch_size": batch_size, "num_chains": NUM_CHAINS}


def time_ours(name: str, folder: str, tiny: bool, keys: int) -> Results:
    """The plain call at the problem's gamma. In a new process, the first includes all compiling."""
    call, runs = _plain_call(name, folder, tiny), []
    for seed in range(problems.SEED + _FRESH, problems.SEED + _FRESH + keys):
        key, started = jax.random.key(seed), time.perf_counter()
        result = jax.block_until_ready(call(key))
        elapsed, result = time.perf_counter() - started, jax.device_get(result)
        runs.append(
            judged(result)
            | {
                "seconds": elapsed,
                "raw_stderr": float(result.raw_stderr),
                "gradients": int(result.gradient_evaluations.sum()),
                "batch_size": int(result.settings["batch_size"]),
                "num_chains": result.trace.shape[0],
                "steps": result.trace.shape[1],
            }
        )
    return {"runs": runs}


def time_traced(name: str, folder: str, tiny: bool) -> float:
    """The first call, inside a caller's `jit`."""
    call, key = _plain_call(name, folder, tiny), jax.random.key(problems.SEED + _FRESH)
    return seconds(functools.partial(jax.jit(lambda call, key: call(key)), call, key))


def time_prototype(name: str, folder: str, file: str, batch_size: int) -> list[float]:
    """The first and three later calls of the `estimator` in a file, which has no checks."""
    problem, arrays = PROBLEMS[name], problems.load(name, Path(folder))
    params, data = jax.device_put((problem.params(arrays.weights), arrays.data))
    convolves, chains = any(w.ndim == 4 for w in arrays.weights), 1 if name == "dln" else 2
    loss_fn = with_plain_convolutions(problem.loss_fn) if convolves else problem.loss_fn
    make = runpy.run_path(file)["estimator"]
    estimate = make(loss_fn, params, arrays.nbeta, problem.gamma, chains, convolves)
    return [seconds(functools.partial(estimate, seed, data, batch_size)) for seed in range(4)]


def _plain_call(name: str, folder: str, tiny: bool) -> Partial:
    problem, arrays = PROBLEMS[name], problems.load(name, Path(folder))
    options: Any = {"num_steps": 40, "batch_size": 8} if tiny else {}

    def call(params: Any, data: Any, key: Any) -> sj.LLCResult:
        given = key, problem.loss_fn, params, data
        return sj.estimate_llc(*given, localization=problem.gamma, **options)

    return Partial(call, *jax.device_put((problem.params(arrays.weights), arrays.data)))


def time_devinterp(name: str, folder: str, step_size: float, repeats: int) -> Results:
    """Of one chain's step: a long run less a short one, which leaves the set-up out."""
    twins = _twins()
    twins.torch.set_num_threads(num_cores())
    chains = twins.Chains(name, problems.load(name, Path(folder)), step_size)
    short, long = (
        timed(functools.partial(chains.run, 0, 0, steps), repeats).median
        for steps in (2, _TIMED_STEPS + 2)
    )
    versions = {package: importlib.metadata.version(package) for package in ("devinterp", "torch")}
    return {"step_seconds": (long - short) / _TIMED_STEPS, "versions": versions}


@functools.cache
def _twins() -> ModuleType:
    try:
        twins = importlib.import_module("benchmarks.answer.twins")
    except ModuleNotFoundError as error:
        raise StudyError(f'answer needs {error.name}: pip install ".[devinterp]"') from error
    gc.freeze()  # devinterp collects twice a call, and would walk through JAX's objects too
    return twins
