"""The losses that a study records along its chains, for susceptibilities."""

import dataclasses
import math
import pathlib
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, PyTree

from simplicity_jax._src.core.checks import Scalar, check_callable, count_examples
from simplicity_jax._src.llc.analyses.influence import susceptibility_from
from simplicity_jax._src.llc.estimate import estimate_llc, with_defaults
from simplicity_jax._src.llc.judging.result import LLCResult
from simplicity_jax._src.llc.schedule import read_schedule
from simplicity_jax._src.objective.examples import losses_by_example, spaced_sample

_ROWS_AT_ONCE = 16


@dataclasses.dataclass(frozen=True)
class Probes:
    """Its draws stay in the result. A subclass may keep them elsewhere, under a cell's `stem`."""

    examples: PyTree
    num_draws: int = 200  # per chain; closer draws are alike, and each costs two forward passes

    def estimate(self, stem: pathlib.Path, *problem: Any, options: Mapping[str, Any]) -> LLCResult:
        """`problem` is the key, the loss, the model and the data."""
        return estimate_llc(*problem, **self.watching(problem[1], problem[3], options))

    def watching(self, loss_fn: Any, data: Any, options: Mapping[str, Any]) -> dict[str, Any]:
        """`options`, with the observables."""
        fn = check_callable("loss_fn", loss_fn, "of params and a batch")
        sample = spaced_sample(data, count_examples("probes", self.examples))
        watched = {
            "probes": Partial(_losses, fn, self.examples),
            "loss": Partial(_mean, fn, sample),
        }
        return {**options, "observables": watched, "thin": self.thin(options)}

    def thin(self, options: Mapping[str, Any]) -> int:
        given = with_defaults(options)
        schedule = read_schedule(given, None, is_pinned=True)
        return given["thin"] or math.ceil((schedule.num_steps - schedule.burn_in) / self.num_draws)

    def draws(self, stem: pathlib.Path, result: LLCResult) -> tuple[Array, Array]:
        """Of the mean loss, and of each probe's."""
        return result.observables["loss"], result.observables["probes"]

    def is_whole(self, stem: pathlib.Path) -> bool:
        """Whether the draws of a stored cell are all there."""
        return True


class Draws(NamedTuple):
    """Of one cell."""

    rise: Float[np.ndarray, "chain draw"]  # L - L(m), from the trace
    twin: Float[np.ndarray, "chain draw"]  # stands in for it, and shares none of its noise
    baseline: float  # L(m)
    sample: Float[np.ndarray, "chain draw"]  # the mean loss on a fixed sample
    probes: Float[np.ndarray, "chain draw probe ..."]


def read_draws(result: LLCResult, sample: Any, probes: Any) -> Draws:
    settings = result.settings
    rise = np.where(np.isnan(result.per_chain)[:, None], np.nan, result.trace / result.nbeta)
    now, before, earlier = (
        np.take_along_axis(rise, abs(result.draw_steps - lag), 1) for lag in range(3)
    )
    # Covariances fall as the square of a short lag, so these two extrapolate to a lag of zero.
    twin = now if settings["batch_size"] == settings["n"] else (4 * before - earlier) / 3
    return Draws(now, twin, float(result.baseline_loss), sample, probes)


def susceptibilities(part: Draws, whole: Draws) -> tuple[np.ndarray, np.ndarray]:
    """And their standard errors.

    L comes from the trace, whose noise is drawn anew at each step and so averages out; a fixed
    sample's error would not. Where L multiplies itself, the square of that noise would stay. So
    the sample gives the second factor, and what it misses of L is paired with the trace's twin.
    """
    with warnings.catch_warnings(action="ignore"):  # if every chain diverged
        missed = part.baseline + part.rise - part.sample
        level = np.nanmean(missed)
        correction = (part.twin - np.nanmean(part.twin)) * (missed - level)
    pairs = (part.sample + level, part.probes), (whole.baseline + whole.rise, whole.probes)
    found = susceptibility_from(part.rise, *pairs, correction)
    return jax.device_get(found)  # type: ignore[no-any-return]


def _losses(loss_fn: Any, examples: PyTree, model: Any) -> Float[Array, "probe ..."]:
    found = losses_by_example(loss_fn, examples, model, _ROWS_AT_ONCE)
    return jnp.where(found.weights == 0, jnp.nan, found.losses)


def _mean(loss_fn: Any, examples: PyTree, model: Any) -> Scalar:
    return losses_by_example(loss_fn, examples, model, _ROWS_AT_ONCE).mean()
