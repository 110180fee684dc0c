"""The code in the README and the manual runs, and the manual is complete."""

import doctest
import pathlib
import re

import jax
import numpy as np
import pytest

import simplicity_jax as sj

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_page(name):
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / name).read_text("utf-8"), re.DOTALL):
        exec(block, names)
    return names


def test_readme(capsys):
    page = run_page("README.md")
    images, labels = page["data"]
    assert np.mean(page["model"](images).argmax(1) == labels) > 0.95
    assert page["llc"].check().llc > 10 * page["llc"].stderr > 0
    assert page["ed"].check().ed > 10 * page["ed"].stderr > 0
    assert capsys.readouterr().out.count("±") == 2


def test_effective_degree_page():
    page = run_page("docs/effective-degree.md")
    for name in ("result", "outward", "spherical", "on_text"):
        assert page[name].check().ed > 5 * page[name].stderr > 0


def test_penalty_page_trains_both_models():
    page = run_page("docs/penalty.md")
    page["network"].eval()
    linen_outputs = jax.jit(page["probabilities"])(page["variables"], page["images"])
    for outputs in (linen_outputs, page["network"](page["images"])):
        assert np.mean(np.argmax(outputs, axis=1) == page["labels"]) > 0.95


def test_own_sampler():
    assert run_page("docs/llc.md")["result"].check().llc == pytest.approx(5, rel=0.1)


def test_choosing_gamma():
    grid = run_page("docs/status.md")["grid"]
    assert (np.diff(grid.llc, axis=0) < 0).all() and (np.diff(grid.llc, axis=1) > 0).all()


def test_pmap_recipe():
    page = run_page("docs/scale.md")
    assert page["results"].llc.shape == (jax.local_device_count(),)
    assert page["llc"] == pytest.approx(5, rel=0.1) and page["spread"].llc == pytest.approx(
        5, rel=0.1
    )


@pytest.mark.filterwarnings("ignore:This LLC is not reliable")
def test_toolkit_page():
    page = run_page("docs/toolkit.md")
    assert page["restored"].llc == page["full"].llc > page["head"].llc > 0
    np.testing.assert_allclose(np.diag(page["influences"]), -1, rtol=1e-4)


@pytest.mark.parametrize(
    "thing",
    [
        sj.influence,
        sj.Tracker,
        sj.dln.learning_coefficient,
        sj.dln.jacobian_bound,
        sj.dln.make_teacher,
    ],
)
def test_docstring_examples(thing):
    names = {"sj": sj, "jax": jax, "jnp": jax.numpy}
    example = doctest.DocTestParser().get_doctest(thing.__doc__, names, thing.__name__, None, None)
    outcome = doctest.DocTestRunner().run(example)
    assert outcome.attempted and not outcome.failed


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs" / "api.md").read_text("utf-8")
    modules = (sj, sj.samplers, sj.dln, sj.baselines, sj.plot)
    assert not [name for module in modules for name in module.__all__ if name not in reference]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
