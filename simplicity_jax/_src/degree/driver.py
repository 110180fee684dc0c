"""Evaluating and fitting many paths in bounded batches, over any number of devices."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from simplicity_jax._src.core.checks import widen
from simplicity_jax._src.core.devices import Placement
from simplicity_jax._src.core.programs import jit_for_recent
from simplicity_jax._src.core.progress import progress_bar
from simplicity_jax._src.degree.fit import Fit
from simplicity_jax._src.degree.paths import Network, Rows, take_rows
from simplicity_jax._src.degree.rounding import degree_of_rounding

_EXAMPLE_OUTPUTS = 4


class Paths(NamedTuple):
    first: Int[Array | np.ndarray, " *path"]  # row numbers
    second: Int[Array | np.ndarray, " *path"]
    nodes: Float[Array | np.ndarray, "*path node"]  # those of the fit, and then the window


class Fitted(NamedTuple):
    degrees: Float[Array, " *path"]
    roundings: Float[Array, " *path"]
    unfitted: Float[Array, " *path"]
    spectra: Float[Array, "*path degree"]
    example_outputs: Float[Array, "... node output"]  # of each batch's first path
    example_coefficients: Float[Array, "... degree output"]


@dataclasses.dataclass(frozen=True)
class Layout:
    """Each round gives each lane of devices one batch of paths, evaluated in slices of nodes."""

    rounds: int
    lanes: int
    paths_per_batch: int
    slices: int

    @classmethod
    def plan(cls, num_paths: int, num_nodes: int, batch_size: int, lanes: int) -> "Layout":
        paths_per_lane = math.ceil(num_paths / lanes)
        rounds = math.ceil(paths_per_lane / max(1, batch_size // num_nodes))
        slices = math.ceil(num_nodes / batch_size)
        return cls(rounds, lanes, math.ceil(paths_per_lane / rounds), slices)

    def arrange(self, paths: Paths) -> Paths:
        """Axes (round, lane, path). Repeated paths fill the last round, so one shape compiles."""
        shape = (self.rounds, self.lanes, self.paths_per_batch)
        order = np.arange(math.prod(shape)).reshape(shape) % len(paths.first)
        return jax.tree.map(lambda x: x[order], paths)

    def split_nodes(self, nodes: Float[Array | np.ndarray, "lane path node"]) -> Array | np.ndarray:
        """Axes (slice, lane, path, node), filled up in the same way."""
        count = nodes.shape[-1]
        order = np.arange(self.slices * math.ceil(count / self.slices)) % count
        return nodes[..., order.reshape(self.slices, -1)].transpose(2, 0, 1, 3)


def run_from_host(
    network: Network,
    fit: Fit,
    sources: tuple[Rows, Rows],
    paths: Paths,
    layout: Layout,
    placement: Placement,
    progress: bool,
) -> Fitted:
    """One call per forward pass, with a progress bar. Only the rows in use leave the host."""
    total = len(paths.first)
    per_round = layout.lanes * layout.paths_per_batch
    rounds: list[Fitted] = []
    with progress_bar("ED", "paths", progress) as bar:
        for first, second, nodes in zip(*layout.arrange(jax.device_get(paths)), strict=True):
            ends = placement.put((take_rows(sources[0], first), take_rows(sources[1], second)))
            slices = [
                _evaluate(placement, network, ends, part) for part in layout.split_nodes(nodes)
            ]
            fitted = placement.call(_fit_batches, placement, fit, nodes, slices, mixes_tasks=True)
            if rounds:
                # Staying one round ahead keeps the devices busy and the queue's memory bounded.
                rounds[-1] = jax.device_get(rounds[-1])
            bar.count(len(rounds) * per_round, total)
            rounds.append(fitted)
        stacked = jax.tree.map(lambda *parts: np.stack(parts), *jax.device_get(rounds))
    return _in_path_order(stacked, total)


@functools.partial(jit_for_recent, static_argnums=(4, 5))
def run_compiled(
    network: Network,
    fit: Fit,
    sources: tuple[Rows, Rows],
    paths: Paths,
    layout: Layout,
    placement: Placement,
) -> Fitted:
    """The same rounds as one loop: inside the caller's transformation, and for quick work."""

    def run_round(batch: Paths) -> Fitted:
        ends = take_rows(sources[0], batch.first), take_rows(sources[1], batch.second)
        evaluate = functools.partial(_evaluate, placement, network, ends)
        slices = jax.lax.map(evaluate, layout.split_nodes(batch.nodes))
        return _fit_batches(placement, fit, batch.nodes, list(slices))

    return _in_path_order(jax.lax.map(run_round, layout.arrange(paths)), len(paths.first))


@functools.partial(jit_for_recent, static_argnums=0)
def _evaluate(
    placement: Placement,
    network: Network,
    ends: tuple[Rows, Rows],
    nodes: Float[Array, "lane path node"],
) -> Float[Array, "lane path node output"]:
    def evaluate_batch(network: Network, batch: PyTree) -> Float[Array, "path node output"]:
        (first, second), nodes = batch
        points = network.points(widen(first), widen(second), nodes)
        rows = jax.tree.map(lambda x: x.reshape(nodes.size, *x.shape[2:]), points)
        return network.outputs(rows).reshape(*nodes.shape, -1)

    return placement.spread(evaluate_batch)(network, (ends, nodes))


@functools.partial(jax.jit, static_argnums=0)
def _fit_batches(
    placement: Placement,
    fit: Fit,
    nodes: Float[Array, "lane path node"],
    slices: list[Float[Array, "lane path _ output"]],
) -> Fitted:
    def fit_batch(fit: Fit, batch: tuple[Array, Array]) -> Fitted:
        nodes, outputs = (x[:, : fit.num_nodes] for x in batch)
        fits, windows = jax.vmap(fit)(nodes, outputs), batch[1][:, fit.num_nodes :]
        roundings = jax.vmap(functools.partial(degree_of_rounding, fit))(fits, outputs, windows)
        values, coefficients = fits.values[0], fits.coefficients[0]
        _, shown = jax.lax.top_k(jnp.ptp(values, axis=0), min(_EXAMPLE_OUTPUTS, values.shape[1]))
        example = values[:, shown], coefficients[:, shown]
        return Fitted(fits.degree, roundings, fits.unfitted, fits.spectrum, *example)

    outputs = jnp.concatenate(slices, axis=2)[:, :, : nodes.shape[2]]
    return placement.gather(placement.spread(fit_batch)(fit, (nodes, outputs)))


def _in_path_order(rounds: Fitted, num_paths: int) -> Fitted:
    return Fitted(
        rounds.degrees.reshape(-1)[:num_paths],
        rounds.roundings.reshape(-1)[:num_paths],
        rounds.unfitted.reshape(-1)[:num_paths],
        rounds.spectra.reshape(-1, rounds.spectra.shape[-1])[:num_paths],
        rounds.example_outputs[0, 0],
        rounds.example_coefficients[0, 0],
    )
