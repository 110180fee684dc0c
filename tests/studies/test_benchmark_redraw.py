"""The evidence in the docs is what the committed results give."""

import re

import pytest

from benchmarks import cli, redraw
from benchmarks.common.files import StudyError
from benchmarks.common.reports import PUBLISHED


@pytest.fixture
def emptied(tmp_path):
    for page in redraw.marked_pages(redraw.ROOT):
        copy = tmp_path / page.relative_to(redraw.ROOT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        text = re.sub(r"(?s)(<!-- table: \S+ -->\n).*?(<!-- end)", r"\1\2", page.read_text("utf-8"))
        copy.write_text(text, "utf-8")
    return tmp_path


def test_committed_pages_are_what_redraw_gives(emptied):
    cli.main(["redraw", "--root", str(emptied)])
    for page in redraw.marked_pages(redraw.ROOT):
        redrawn = (emptied / page.relative_to(redraw.ROOT)).read_text("utf-8")
        assert page.read_text("utf-8") == redrawn, "Run: python -m benchmarks redraw"
    drawn = {path.name for path in (emptied / "docs/figures").iterdir()}
    assert drawn and drawn <= {path.name for path in (redraw.ROOT / "docs/figures").iterdir()}


def test_a_marker_needs_a_table(emptied):
    (emptied / "docs/evidence/more.md").write_text("<!-- table: absent -->\n<!-- end -->")
    with pytest.raises(StudyError, match="No result gives the table absent"):
        redraw.pages(PUBLISHED, emptied)


def test_every_result_is_drawn_and_says_where_it_is_from():
    published = list(redraw.published(PUBLISHED))
    assert {report.name for report, _ in published} == {x.stem for x in PUBLISHED.glob("*.json")}
    for _, results in published:
        assert results["format_version"] == 2 and results["command"].split()[3] in cli.COMMANDS
        assert all(all(origin.values()) for origin in results["measured_with"])


def test_readme_lists_every_command():
    readme = (PUBLISHED.parent / "README.md").read_text("utf-8")
    assert [name for name in cli.COMMANDS if f"| `{name}" not in readme] == []
