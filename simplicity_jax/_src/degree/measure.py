"""Measuring the effective degree of a trained network."""

import dataclasses
import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from flax.core import FrozenDict
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from simplicity_jax._src.core.checks import (
    check_choice,
    check_count,
    check_size,
    plain_examples,
    widen,
)
from simplicity_jax._src.core.control import is_traced
from simplicity_jax._src.core.devices import Devices, Placement, adopt_callers_mesh, plan_placement
from simplicity_jax._src.core.keys import check_key
from simplicity_jax._src.core.programs import jit_for_recent
from simplicity_jax._src.core.reporting import warn
from simplicity_jax._src.degree.driver import Fitted, Layout, Paths, run_compiled, run_from_host
from simplicity_jax._src.degree.fit import Fit
from simplicity_jax._src.degree.paths import ApplyFn, Network, PathFn, Rows, count_inputs, take_rows
from simplicity_jax._src.degree.result import (
    ROUNDING_SHARE,
    ROWS_INTERACT,
    UNFITTED_SHARE,
    EDResult,
    failure,
)
from simplicity_jax._src.degree.rounding import WINDOW, draw_window
from simplicity_jax._src.objective.cost import count as count_cost

_DEFAULT_PATHS = 400
_QUICK_PRODUCTS = 2**33  # a fraction of a second on CPU
_INPUT_VALUES_PER_BATCH = 2**19
_BATCH_SIZE_RANGE = (8, 4096)
# At max_degree 40, a ReLU's kink puts under a tenth of its degree there and pure noise 45%.
_LARGE_TAIL_SHARE = 0.2


@adopt_callers_mesh
def effective_degree(
    key: PRNGKeyArray,
    apply_fn: ApplyFn,
    params: Any,
    inputs: Rows,
    *,
    num_paths: int | None = None,
    num_nodes: int = 200,
    max_degree: int = 40,
    normalize: bool = False,
    basis: Literal["chebyshev", "legendre"] = "chebyshev",
    nodes: Literal["random", "chebyshev", "uniform"] = "random",
    pca: int | None = None,
    damping: float = 1e-6,
    endpoints: Rows | None = None,
    embed_fn: ApplyFn | None = None,
    path_fn: PathFn | None = None,
    batch_size: int | None = None,
    matmul_precision: Literal["highest", "high", "default"] = "highest",
    devices: Devices = None,
    progress: bool = True,
) -> EDResult:
    """The effective degree of a network along paths between its inputs.

    On the path x(a) = a x1 + (1 - a) x2, each output is fitted by sum_k c_k T_k(2a - 1), and

        ED = sum_k k |c_k|,    or, normalised,    sum_k k |c_k| / sum_k |c_k|,

    averaged over outputs and paths. Compare values only at equal `num_nodes` and `max_degree`.

    Args:
      key: A random key. The result does not depend on `batch_size` or `devices`.
      apply_fn: `apply_fn(params, inputs)` returns one row of outputs, of any shape, per input.
        Pass the same function object at every checkpoint, and it compiles once.
      params: A pytree, linen variables or an NNX module. It is left unchanged.
      inputs: A pytree of arrays with one row per example.
      num_paths: By default 400, or one per row of `endpoints`.
      num_nodes: Points on each path; more than `max_degree`.
      max_degree: The degree K of the fitted polynomials.
      normalize: Divide by sum_k |c_k|, for each output and path.
      basis: The polynomials T_k.
      nodes: Random Chebyshev nodes, fixed Chebyshev nodes, or evenly spaced ones.
      pca: Fit this many principal components of each path's outputs instead of the outputs.
      damping: The ridge term of the least-squares fit.
      endpoints: Like `inputs`. Path i then joins x1 = `inputs[i]` to x2 = `endpoints[i]`.
      embed_fn: `embed_fn(params, inputs)` gives what to interpolate and pass to `apply_fn`.
      path_fn: `path_fn(x1, x2, a)` replaces the straight line between two single examples.
      batch_size: The most points in one forward pass on one device. It bounds the memory.
      matmul_precision: For the network's products on accelerators; rounding reads as degree.
      devices: A list of devices or a mesh to spread the paths over.
      progress: Show a progress bar once a direct call has run for a few seconds.

    Example:
      >>> import jax, jax.numpy as jnp, simplicity_jax as sj
      >>> inputs = jnp.array([-1.0, 1.0])
      >>> result = sj.effective_degree(jax.random.key(0), lambda w, x: w * x**3, 2.0, inputs)
      >>> round(float(result.ed), 2)
      3.0

    Reference:
      Zhang, Li, Xiao, Chen and Chen, arXiv:2605.29823.
    """
    key = check_key(key)
    fit = Fit.checked(num_nodes, max_degree, normalize, basis, nodes, pca, damping)
    network = Network.checked(params, apply_fn, embed_fn, path_fn)
    inputs, endpoints = plain_examples((inputs, endpoints))
    count = count_inputs(inputs, endpoints)
    paired = endpoints is not None
    if num_paths is None:
        num_paths = count if paired else _DEFAULT_PATHS
    num_paths = check_count("num_paths", num_paths)
    check_size(28, num_paths=num_paths, num_nodes=fit.num_nodes)
    if batch_size is not None:
        batch_size = check_count("batch_size", batch_size)
    check_choice("matmul_precision", matmul_precision, ("highest", "high", "default"))

    placement = plan_placement(devices, network.model.weights)
    network = placement.put(network.replace(model=widen(network.model)))
    sources = (inputs, endpoints if paired else inputs)
    paths = _draw_paths(key, fit, num_paths, count, paired)
    with jax.default_matmul_precision(matmul_precision):
        ends = take_rows(sources[0], np.array([0])), take_rows(sources[1], np.array([count - 1]))
        probe = _probe(placement, network, placement.put(ends))
        batch_size = batch_size or probe.batch_size
        points = fit.num_nodes + WINDOW
        layout = Layout.plan(num_paths, points, batch_size, placement.num_lanes)
        direct = not is_traced(paths, probe)
        if direct and probe.rows_interact:
            raise ValueError(ROWS_INTERACT)
        if direct and placement.mesh is None and num_paths * points <= probe.quick_points:
            first, second = jax.device_get(paths[:2])
            ends = take_rows(sources[0], first), take_rows(sources[1], second)
            rows = np.arange(num_paths, dtype=np.int32)
            in_order = Paths(rows, rows, paths.nodes)
            fitted = run_compiled(network, fit, ends, in_order, layout, placement)
        elif direct:
            fitted = run_from_host(network, fit, sources, paths, layout, placement, progress)
        else:
            fitted = run_compiled(network, fit, sources, paths, layout, placement)

    settings = dataclasses.asdict(fit) | {
        "num_paths": num_paths,
        "matmul_precision": matmul_precision,
        "given_endpoints": paired,
        "embedded": embed_fn is not None,
        "custom_path": path_fn is not None,
    }
    rows_interact = False if direct else probe.rows_interact
    result = _summarize(fitted, paths.nodes, rows_interact, FrozenDict(settings))
    if direct and (concern := _concern(result)):
        warn(concern)
    return result


@functools.partial(jax.jit, static_argnames=("num_paths", "count", "paired"))
def _draw_paths(key: PRNGKeyArray, fit: Fit, num_paths: int, count: int, paired: bool) -> Paths:
    def draw(index: Array) -> Paths:
        first_key, second_key, node_key = jax.random.split(jax.random.fold_in(key, index), 3)
        window = draw_window(jax.random.fold_in(node_key, 1), fit.max_degree)
        draws = jax.random.uniform(node_key, (fit.num_nodes,))
        nodes = jnp.concatenate([fit.place_nodes(draws), window])
        if paired:
            return Paths(index % count, index % count, nodes)
        first = jax.random.randint(first_key, (), 0, count)
        return Paths(first, (first + jax.random.randint(second_key, (), 1, count)) % count, nodes)

    return jax.vmap(draw)(jnp.arange(num_paths))


class _Probe(struct.PyTreeNode):
    rows_interact: Bool[Array, ""]
    batch_size: int = struct.field(pytree_node=False)
    quick_points: int = struct.field(pytree_node=False)  # too few for the host to be worth a visit


@functools.partial(jit_for_recent, static_argnums=0)
def _probe(placement: Placement, network: Network, ends: tuple[Rows, Rows]) -> _Probe:
    """Run one point in different company, to catch a training mode that Flax cannot report."""
    points = network.points(widen(ends[0]), widen(ends[1]), jnp.array([[0.5, 0.1, 0.95]]))
    batches = jax.tree.map(lambda x: x[0, np.array([[0, 1, 0], [2, 0, 2]])], points)
    outputs = jax.vmap(network.outputs)(batches)
    copies = outputs[np.array([0, 0, 1]), np.array([0, 2, 1])]
    # A masked logit, huge and constant, must not set the scale.
    size = jnp.abs(outputs).max(where=jnp.ptp(outputs, axis=(0, 1)) > 0, initial=0)
    tolerance = max(1e-3, 8 * float(jnp.finfo(outputs.dtype).eps)) * size
    rows_interact = jnp.ptp(copies, axis=0).max() > tolerance + 1e-5

    point_size = sum(math.prod(x.shape[2:]) for x in jax.tree.leaves(points))
    values = max(point_size, outputs[0, 0].size)
    batch_size = int(np.clip(_INPUT_VALUES_PER_BATCH // values, *_BATCH_SIZE_RANGE))
    cost = count_cost(jax.make_jaxpr(network.outputs)(jax.tree.map(lambda x: x[0], batches)).jaxpr)
    quick_points = _QUICK_PRODUCTS // max(cost.products // 3, 64 * values)
    return _Probe(placement.gather(rows_interact), batch_size, quick_points)


@functools.partial(jax.jit, static_argnames="settings")
def _summarize(
    fitted: Fitted,
    nodes: Float[Array, "path node"],
    rows_interact: Bool[Array, ""] | bool,
    settings: FrozenDict[str, Any],
) -> EDResult:
    ed = fitted.degrees.mean()
    spectrum = fitted.spectra.mean(axis=0)
    by_degree = spectrum * jnp.arange(len(spectrum))
    tail = by_degree[-math.ceil(settings["max_degree"] / 4) :].sum()
    # Rounding is in most windows, and a true jump of the network in few.
    # Dropout is noise too, but has another remedy.
    rounding = jnp.where(rows_interact, jnp.nan, jnp.nanmedian(fitted.roundings))
    unfitted = fitted.unfitted.mean()
    return EDResult(
        ed=ed,
        stderr=fitted.degrees.std(ddof=1) / math.sqrt(len(fitted.degrees)),
        per_path=fitted.degrees,
        spectrum=spectrum,
        tail_share=tail / jnp.where(ed == 0, 1, ed),
        ok=jnp.isfinite(ed) & (rounding <= ROUNDING_SHARE * ed) & (unfitted <= UNFITTED_SHARE * ed),
        example_nodes=nodes[0, : settings["num_nodes"]],
        example_outputs=fitted.example_outputs,
        example_coefficients=fitted.example_coefficients,
        settings=settings,
        rounding=rounding,
        unfitted=unfitted,
    )


def _concern(result: EDResult) -> str | None:
    if not result.ok:
        return failure(result)
    if result.tail_share > _LARGE_TAIL_SHARE:
        return (
            f"The top quarter of the degrees carries {float(result.tail_share):.0%} of the "
            f"effective degree, so max_degree={result.settings['max_degree']} cuts the spectrum "
            "short. Raise max_degree and num_nodes, or compare only at these same settings."
        )
    return None
