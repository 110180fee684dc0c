"""The code on the pages about the effective degree and its penalty runs, and does what they say."""

import re
from pathlib import Path

import jax
import numpy as np

DOCS = Path(__file__).parents[1] / "docs"


def run_page(name):
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (DOCS / name).read_text("utf-8"), re.DOTALL):
        exec(block, names)
    return names


def test_effective_degree_page():
    page = run_page("effective-degree.md")
    for name in ("result", "outward", "spherical", "on_text"):
        assert page[name].check().ed > 5 * page[name].stderr > 0


def test_penalty_page_trains_both_models():
    page = run_page("penalty.md")
    page["network"].eval()
    linen_outputs = jax.jit(page["probabilities"])(page["variables"], page["images"])
    for outputs in (linen_outputs, page["network"](page["images"])):
        assert np.mean(np.argmax(outputs, axis=1) == page["labels"]) > 0.95
