"""The code in the README and the manual runs, and the manual is complete."""

import ast
import doctest
import importlib
import pathlib
import pkgutil
import re

import jax
import numpy as np
import optax
import pytest

import simplicity_jax as sj

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "benchmarks/README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def examples(name):
    return re.findall(r"```python\n(.*?)```", (ROOT / name).read_text("utf-8"), re.DOTALL)


def run(blocks, names):
    for block in blocks:
        exec(block, names)
    return names


def run_page(name, names=()):
    return run(examples(name), dict(names))


@pytest.mark.usefixtures("optimised")
def test_readme_and_the_guide_that_continues_it(capsys):
    page = run(examples("README.md")[:-1], {})
    images, labels = page["data"]
    assert np.mean(page["model"](images).argmax(1) == labels) > 0.95
    assert re.search("ok=True, regime=LOCAL.*\nEDResult.*ok=True", capsys.readouterr().out)

    page = run_page("docs/guide/llc.md", page)
    assert "True LOCAL" in capsys.readouterr().out

    page = run_page("docs/guide/settings.md", page)
    results = [page[name].check() for name in ("before", "after")]
    assert all(r.regime == sj.Regime.LOCAL and r.llc > 10 * r.stderr > 0 for r in results)
    assert page["change"].ok and page["change"].differs
    assert (np.diff(page["grid"].llc, axis=0) < 0).all()

    page = run_page("docs/guide/study.md", page)
    curves, (between, due) = page["curves"], page["logged"]
    assert set(curves.status_name.values.ravel()) == {"OK"} and page["growth"].ok.all()
    assert (curves.llc.sel(part="all") > curves.llc.drop_sel(part="all")).all()
    assert np.isnan(between["llc/llc"]) and due["llc/ok"] and due["ed/ok"]
    assert due["llc/llc"] == pytest.approx(float(results[1].llc), rel=0.3)
    assert [row["llc"].llc for row in page["tracker"].history.values()] == [r.llc for r in results]

    page = run_page("docs/guide/toolkit.md", page)
    assert page["restored"].llc == page["full"].llc > 0
    np.testing.assert_allclose(np.diag(page["influences"]), -1, rtol=1e-4)


@pytest.mark.usefixtures("optimised")
def test_readme_on_several_devices():
    page = run(examples("README.md")[-1:], {"jax": jax, "sj": sj, "key": jax.random.key(0)})
    assert page["results"].ok.mean() > 0.7
    assert len(set(page["results"].llc.tolist())) == jax.local_device_count()
    assert page["results"].llc.mean() == pytest.approx(float(page["teacher"].theory), rel=0.05)


def test_effective_degree_pages():
    page = run_page("docs/guide/effective-degree.md")
    page = run_page("docs/reference/effective-degree.md", page)
    for name in ("result", "outward", "spherical", "on_text"):
        assert page[name].check().ed > 5 * page[name].stderr > 0


def test_penalty_page_trains_both_models():
    page = run_page("docs/guide/penalty.md")
    page["network"].eval()
    linen_outputs = jax.jit(page["probabilities"])(page["variables"], page["images"])
    for outputs in (linen_outputs, page["network"](page["images"])):
        assert np.mean(np.argmax(outputs, axis=1) == page["labels"]) > 0.95


def test_own_sampler():
    result = run_page("docs/reference/sampling.md")["result"]
    assert result.check().llc == pytest.approx(5, rel=0.1)


MODULES = [
    module.name for module in pkgutil.walk_packages(sj._src.__path__, "simplicity_jax._src.")
]
EXAMPLES = [
    example
    for name in MODULES
    if not name.endswith("torch_heads")  # which needs an extra
    for example in doctest.DocTestFinder().find(
        importlib.import_module(name),
        globs={"sj": sj, "jax": jax, "jnp": jax.numpy, "optax": optax},
    )
    if example.examples
]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name.split(".")[-1])
def test_docstring_examples(example, request):
    if "volume" in example.name:
        request.getfixturevalue("optimised")
    outcome = doctest.DocTestRunner().run(example)
    assert outcome.attempted and not outcome.failed


def test_imports_point_one_way():
    order = ["core", "objective", "io", "samplers", "llc", "degree", "io.studies", "io.results"]
    order += ["io.history", "dln", "lm", "toolkit", "study", "cli"]

    def layer(module):
        parts = module.split(".")
        return ".".join(parts[:2]) if ".".join(parts[:2]) in order else parts[0]

    for path in ROOT.glob("simplicity_jax/_src/*/**/*.py"):
        own = layer(".".join(path.relative_to(ROOT).with_suffix("").parts[2:]))
        names = [
            f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".")
            for node in ast.walk(ast.parse(path.read_text("utf-8")))
            if isinstance(node, ast.Import | ast.ImportFrom)
            for alias in node.names
        ]
        ours = [name for name in names if name.startswith(("simplicity_jax", "benchmarks"))]
        used = {layer(name.removeprefix("simplicity_jax._src.")) for name in ours}
        allowed = set(order[: order.index(own) + 1]) - ({"llc"} if own == "degree" else set())
        assert used <= allowed, path


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs/reference/api.md").read_text("utf-8")
    modules = (sj, sj.samplers, sj.dln, sj.lm, sj.baselines, sj.plot)
    # A name counts as code in the first cell of a row, or with its prefix; not as a word of prose.
    places = re.findall(r"^\| (.*?) \||(`sj\.[\w.]+)", reference, re.MULTILINE)
    defined = set(re.findall(r"`(?:sj\.)?(?:\w+\.)?(\w+)", " ".join(map("".join, places))))
    assert {name for module in modules for name in module.__all__} <= defined


@pytest.mark.parametrize("page", PAGES, ids=lambda page: f"{page.parent.name}/{page.name}")
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
