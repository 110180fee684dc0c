"""What XLA compiles for a step on an H100, beside a bare gradient step. No GPU is needed.

These are counts, not times. --cuda names a folder made by this, with JAX's version for V:
pip install --no-deps --target FOLDER jax-cuda12-plugin==V jax-cuda12-pjrt==V
nvidia-cuda-nvcc-cu12 nvidia-cuda-runtime-cu12 nvidia-nvjitlink-cu12
"""

import functools
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies

import simplicity_jax as sj
from benchmarks.common.files import StudyError
from benchmarks.common.options import parser_for
from benchmarks.common.origin import current_origin
from benchmarks.common.reports import Report, Results, finish
from benchmarks.common.store import Store
from benchmarks.common.tables import Table, markdown
from benchmarks.speed import cells
from benchmarks.speed.counts import planned_memory
from benchmarks.speed.kernels_calls import H100, STEPS, catch_calls
from benchmarks.speed.kernels_hlo import CONTROL, launches
from benchmarks.speed.models import Case, Weights
from benchmarks.speed.processes import in_new_process
from benchmarks.speed.table import CPU_ROWS, ROWS

COLUMNS: dict[str, dict[str, Any]] = {
    "sgld": {"sampler": sj.samplers.sgld(cells.STEP_SIZE, noise="rademacher")},
    "default": {"control_variates": False},
    "corrected": {"control_variates": True},
}
LABELS = {"floor": "floor", "sgld": "SGLD", "default": "default"}
LABELS["corrected"] = "default, control variates"
# The H100 SXM, as XLA's compiler wants it described.
_TARGET = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 84942979072 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}
"""
Compiled = tuple[str, Any, int]  # a program's name, the program, and its calls during `STEPS`


@functools.cache
def _card() -> jax.sharding.Sharding:
    jax.devices()  # loads the plugin
    topology = topologies.get_topology_desc("h100", "cuda", target_config=_TARGET, topology="1x1x1")
    return jax.sharding.SingleDeviceSharding(topology.devices[0])


def _compile(jitted: Any, *arguments: Any) -> Any:
    return jitted.lower(*arguments).compile({"xla_gpu_autotune_level": 0})  # tuning needs the card


def compile_floor(case: Case, chains: int, width: int) -> list[Compiled]:
    """A scan of bare gradient steps, on batches chosen in advance, for `width` chains at a time."""

    def floor(weights: Weights, rows: Any, data: Any) -> Weights:
        def chain(weights: Weights, rows: Any) -> Weights:
            return jax.lax.scan(
                lambda w, r: (cells.descend(case, w, r, data), None), weights, rows
            )[0]

        return jax.vmap(chain)(weights, rows) if width > 1 else chain(weights, rows)

    def on_card(shape: Sequence[int], dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=_card())

    each = (width,) if width > 1 else ()
    weights = [on_card((*each, *shape), np.float32) for shape in case.shapes()]
    rows = on_card((*each, len(STEPS), case.batch_size), np.int32)
    data = tuple(on_card(x.shape, x.dtype) for x in case.arrays()[1])
    program = _compile(jax.jit(floor, donate_argnums=0), weights, rows, data)
    return [("floor", program, math.ceil(chains / width))]


def tally(programs: Sequence[Compiled], chains: int) -> Results:
    """An ordinary step is what runs at every step. The mean adds probes and inspections."""
    ordinary: list[Results] = []
    kernels, traffic = 0, 0
    for name, program, calls in programs:
        for launch in launches(program.as_text()):
            times = calls * launch.times
            kernels += times * (launch.kind not in CONTROL)
            traffic += times * launch.traffic
            if each_step := times // len(STEPS):
                ordinary.append(launch._replace(times=each_step)._asdict() | {"program": name})
    return {
        "chains": chains,
        "calls": sum(calls // len(STEPS) for *_, calls in programs),
        "kernels": sum(x["times"] for x in ordinary if x["kind"] not in CONTROL),
        "loops": sum(x["times"] for x in ordinary if x["kind"] == "while"),
        "branches": sum(x["times"] for x in ordinary if x["kind"] == "conditional"),
        "traffic": sum(x["times"] * x["traffic"] for x in ordinary),
        "mean_kernels": kernels / len(STEPS),
        "mean_traffic": traffic / len(STEPS),
        "memory": max(planned_memory(program) for _, program, _ in programs),
        "launches": ordinary,
    }


def measure(fields: Sequence[Any], columns: Sequence[str], run: bool, texts: str) -> Results:
    """Writes the HLO of each program to the folder `texts`."""
    case, found = Case(*fields), {}
    known: dict[Any, Any] = {}  # the columns share some programs, such as the gradient's

    def note(column: str, programs: list[Compiled], chains: int, width: int) -> Results:
        for i, (name, program, _) in enumerate(programs):
            Path(texts, f"{column}-{i}-{name}.txt").write_text(program.as_text())
        return tally(programs, chains) | {"width": width}

    for column in columns:
        counts, chains, width = catch_calls(case, H100, run, **COLUMNS[column])
        for program in counts.keys() - known.keys():
            known[program] = _compile(program.jitted, *program.arguments(_card()))
        programs = [(x.jitted.__name__, known[x], calls) for x, calls in counts.items()]
        found[column] = note(column, programs, chains, width)
    floor = note("floor", compile_floor(case, chains, width), chains, width)
    size = 4 * sum(map(math.prod, case.shapes()))
    return {"weight_bytes": size, "steps": {"floor": floor} | found}


def tables(results: Results) -> dict[str, Table]:
    def rows() -> Iterator[list[Any]]:
        for name, row in results["models"].items():
            for column, step in row["steps"].items():
                size = row["weight_bytes"] * step["chains"]
                yield [
                    name,
                    LABELS[column],
                    *(step[x] for x in ("chains", "calls", "kernels", "loops", "branches")),
                    f"{step['traffic'] / size:.1f}",
                    f"{step['mean_kernels']:.1f}",
                    f"{step['mean_traffic'] / size:.1f}",
                    f"{step['memory'] / row['weight_bytes'] / step['width']:,.1f}",
                ]

    header = ["Model", "Step", "Chains", "Host calls", "Kernels", "Loops", "Branches"]
    header += ["Passes", "Mean kernels", "Mean passes", "Copies"]
    return {"kernels": Table(header, rows())}


def listing(row: Results, column: str) -> Table:
    """The launches of an ordinary step."""
    step = row["steps"][column]
    size = row["weight_bytes"] * step["chains"]
    rows = (
        [
            *(x[field] for field in ("program", "name", "kind", "times")),
            f"{x['traffic'] / size:.2f}",
            x["shapes"],
            " ".join(x["sources"]),
        ]
        for x in step["launches"]
    )
    return Table(["Program", "Name", "Kind", "Times", "Passes", "Results", "Operations"], rows)


def _without_launches(results: Results) -> Results:
    def trim(row: Results) -> Results:
        return row | {"steps": {name: x | {"launches": []} for name, x in row["steps"].items()}}

    return results | {"models": {name: trim(row) for name, row in results["models"].items()}}


REPORTS = [Report("kernels", tables, trim=_without_launches)]


def _environment(cuda: Path) -> dict[str, str]:
    compiler = cuda.resolve() / "nvidia" / "cuda_nvcc"
    if not (compiler.is_dir() and (cuda / "jax_plugins").is_dir()):
        raise StudyError(f"{cuda} lacks JAX's CUDA plugin or nvcc; --help says how to get them.")
    before = os.environ.get
    return {
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": os.pathsep.join(filter(None, [before("PYTHONPATH"), str(cuda.resolve())])),
        "PATH": os.pathsep.join([str(compiler / "bin"), before("PATH", "")]),
        "XLA_FLAGS": f"{before('XLA_FLAGS', '')} --xla_gpu_cuda_data_dir={compiler}".strip(),
    }


def main(argv: Sequence[str]) -> None:
    parser = parser_for("kernels", __doc__)
    parser.add_argument("--cuda", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(CPU_ROWS))
    parser.add_argument("--columns", nargs="+", choices=COLUMNS, default=list(COLUMNS))
    parser.add_argument("--list", action="store_true", help="print each kernel of a step")
    parser.add_argument(
        "--run",
        action="store_true",
        help="run the model on CPU, so that a mass for stiff directions counts where it is chosen",
    )
    arguments = parser.parse_args(argv)
    variables, origin = _environment(arguments.cuda), current_origin()
    # Always afresh: counts are wanted when the library has changed.
    store, found = Store(arguments.out / "kernels" / sj.__version__, True, origin), {}
    for name in arguments.rows:
        (texts := store.folder.resolve() / name).mkdir(exist_ok=True)
        for old in texts.glob("*.txt"):
            old.unlink()
        given = measure, ROWS[name], arguments.columns, arguments.run, str(texts)
        found[name] = row = store.once(name, in_new_process, *given, **variables)
        for column in row["steps"] if arguments.list else ():
            print(f"\n{name}, {LABELS[column]}\n\n{markdown(listing(row, column))}", flush=True)
    command = "kernels --cuda FOLDER" + " --run" * arguments.run
    for option, usual in (("rows", CPU_ROWS), ("columns", COLUMNS)):
        if (chosen := getattr(arguments, option)) != list(usual):
            command += f" --{option} {' '.join(chosen)}"
    finish(REPORTS[0], store, command, {"models": found}, arguments.publish)
