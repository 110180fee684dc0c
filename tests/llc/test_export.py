"""A whole estimate, lowered for TPU and CUDA. Lowering needs neither device."""

import re

import jax

import simplicity_jax as sj
from benchmarks.speed.models import Case

CNN = Case("cnn", 2, 4, 0, n=16)


def test_a_whole_estimate():
    """Export refuses a callback to the host, and any custom call that is not stable."""

    @jax.jit
    def estimate(key, weights, data):
        return sj.estimate_llc(key, CNN.loss_fn, weights, data, batch_size=4, localization=1.0).llc

    for platform in ("tpu", "cuda"):
        export = jax.export.export(estimate, platforms=[platform])
        text = export(jax.random.key(0), *CNN.arrays()).mlir_module()
        assert "stablehlo.while" in text and "stablehlo.convolution" in text
        assert not re.search(r"[<x]f64>", text)  # a TPU has no such type
