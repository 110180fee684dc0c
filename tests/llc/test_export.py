"""An accelerator's programs, lowered for TPU and CUDA. Lowering needs neither device."""

import functools
import re

import jax
import pytest

import simplicity_jax as sj
from benchmarks.speed.kernels import COLUMNS
from benchmarks.speed.kernels_calls import H100, STEPS, catch_calls
from benchmarks.speed.models import Case
from simplicity_jax._src.core.devices import Placement

PLATFORMS = "tpu", "cuda"
LINEAR, CNN = Case("linear", 4, 4, 0, depth=2, n=16), Case("cnn", 2, 4, 0, n=16)


def exported_text(jitted, arguments, platform):
    """Export refuses a callback to the host, and any custom call that is not stable."""
    exported = jax.export.export(jitted, platforms=[platform])(*arguments)
    assert exported.platforms == (platform,)
    text = exported.mlir_module()
    assert not re.search(r"[<x]f64>", text)  # a TPU has no such type
    return text


@pytest.mark.parametrize(
    ("case", "column", "driver"),
    [(LINEAR, "sgld", "auto"), (LINEAR, "default", "auto"), (CNN, "corrected", "host")],
    ids=["SGLD in blocks", "default in blocks", "control variates step by step"],
)
def test_the_programs_of_a_step(case, column, driver):
    counts = catch_calls(case, H100, driver=driver, **COLUMNS[column]).counts
    assert (max(counts.values()) >= len(STEPS)) == (driver == "host")
    product = "stablehlo.convolution" if case.convolves else "stablehlo.dot_general"
    for platform in PLATFORMS:
        texts = [exported_text(x.jitted, x.arguments(), platform) for x in counts]
        assert any(product in text for text in texts)


def test_a_whole_estimate(monkeypatch):
    monkeypatch.setattr(Placement, "device", H100)

    @jax.jit
    def estimate(key, weights, data):
        run = functools.partial(sj.estimate_llc, batch_size=4, num_steps=100)
        return run(key, CNN.loss_fn, weights, data).llc

    for platform in PLATFORMS:
        text = exported_text(estimate, (jax.random.key(0), *CNN.arrays()), platform)
        assert "stablehlo.while" in text and "stablehlo.convolution" in text
