"""The memory that XLA plans for a step on Pythia 1.4B on an H100. It needs no GPU."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import topologies

import simplicity_jax as sj
from benchmarks.common.options import parser_for
from benchmarks.common.reports import Report, Results, finish
from benchmarks.common.store import Store
from benchmarks.common.tables import Table
from simplicity_jax._src.llc import drive
from simplicity_jax._src.llc.estimate import with_defaults
from simplicity_jax._src.llc.plan import make_plan
from simplicity_jax._src.llc.site import Site
from simplicity_jax._src.llc.walk import choose
from simplicity_jax._src.lm.architecture import read_architecture
from simplicity_jax._src.lm.decoder import Decoder

LAYERS, WIDTH, HEADS, VOCABULARY, BATCH, LENGTH = 24, 2048, 16, 50304, 8, 128
PARTS = "the whole model", "one head"
# OpenXLA's figures for the H100 SXM.
CARD = """
gpu_device_info {
  cuda_compute_capability { major: 9 } core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 84942979072 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 registers_per_block_limit: 65536 registers_per_core_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}
platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 }
"""


def outline() -> Decoder:
    def dense(inputs: tuple[int, ...], outputs: tuple[int, ...]) -> Any:
        return {"kernel": zeros(LAYERS, *inputs, *outputs), "bias": zeros(LAYERS, *outputs)}

    def zeros(*shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    config = {"model_type": "gpt_neox", "num_hidden_layers": LAYERS, "hidden_size": WIDTH}
    config |= {"max_position_embeddings": 2048}
    config |= {"num_attention_heads": HEADS, "intermediate_size": 4 * WIDTH}
    shape, heads = read_architecture(config | {"vocab_size": VOCABULARY}), (HEADS, WIDTH // HEADS)
    attention = {name: dense((WIDTH,), heads) for name in ("query", "key", "value")}
    norm = dict.fromkeys(("scale", "bias"), zeros(LAYERS, WIDTH))
    blocks = {
        "attention": attention | {"out": dense(heads, (WIDTH,))},
        "mlp": {"up": dense((WIDTH,), (4 * WIDTH,)), "down": dense((4 * WIDTH,), (WIDTH,))},
    } | dict.fromkeys(("attention_norm", "mlp_norm"), norm)
    table, last = zeros(VOCABULARY, WIDTH), dict.fromkeys(norm, zeros(WIDTH))
    return Decoder(table, None, blocks, last, table, shape)


def planned_bytes(part: str) -> dict[str, int]:
    layouts = []

    def arguments(model: Decoder, tokens: Any) -> Any:
        mask = None if part == PARTS[0] else sj.attention_head(model, "blocks/attention[12]", 0)
        options = {"localization": sj.relative(1e3), "batch_size": BATCH, "num_chains": 1}
        given = with_defaults(options | {"mask": mask, "chains_at_once": 1})
        site = Site(plan := make_plan(jax.random.key(0), sj.lm.loss, model, tokens, given))
        progress = (run := site.run(plan, choose(site))).start()
        layouts.append(plan.layout)
        return progress.chains, run.target, plan.schedule.controls(progress.clock, 20), None

    shapes = jax.eval_shape(arguments, outline(), jnp.zeros((4096, LENGTH), int))
    (card,) = topologies.get_topology_desc(
        "h100", "cuda", target_config=CARD, topology="1x1x1"
    ).devices
    on_card = functools.partial(
        jax.ShapeDtypeStruct, sharding=jax.sharding.SingleDeviceSharding(card)
    )
    block = jax.jit(drive._block, static_argnums=0, donate_argnums=1)
    lowered = block.lower(*layouts, *jax.tree.map(lambda x: on_card(x.shape, x.dtype), shapes))
    untuned: Any = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
    found: Any = lowered.compile(untuned).memory_analysis()
    return {"held": found.argument_size_in_bytes, "temporary": found.temp_size_in_bytes}


def tables(results: Results) -> dict[str, Table]:
    rows = (
        [name, *(f"{x / 1e9:.1f}" for x in run.values())] for name, run in results["runs"].items()
    )
    return {"h100": Table(["What moves", "Held, GB", "Temporary, GB"], rows)}


REPORTS = [Report("h100", tables)]


def main(argv: Sequence[str]) -> None:
    arguments = parser_for("h100", __doc__).parse_args(argv)
    store = Store(arguments.out / "h100")
    runs = {part: store.once(part, planned_bytes, part) for part in PARTS}
    finish(REPORTS[0], store, "h100", {"runs": runs}, arguments.publish)
