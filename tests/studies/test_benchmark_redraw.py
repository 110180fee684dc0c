"""The evidence in the docs is what the committed results give."""

import re
import shutil

import pytest

from benchmarks import cli, redraw
from benchmarks.common.files import StudyError
from benchmarks.common.reports import PUBLISHED


def test_committed_pages_are_what_redraw_gives(tmp_path):
    pages = sorted((redraw.DOCS / "evidence").glob("*.md"))
    (tmp_path / "evidence").mkdir()
    for page in pages:
        emptied = re.sub(
            r"(?s)(<!-- table: \S+ -->\n).*?(<!-- end)", r"\1\2", page.read_text("utf-8")
        )
        (tmp_path / "evidence" / page.name).write_text(emptied, "utf-8")
    cli.main(["redraw", "--docs", str(tmp_path)])
    for page in pages:
        redrawn = (tmp_path / "evidence" / page.name).read_text("utf-8")
        assert page.read_text("utf-8") == redrawn, "Run: python -m benchmarks redraw"
    drawn = {path.name for path in (tmp_path / "figures").iterdir()}
    assert drawn and drawn <= {path.name for path in (redraw.DOCS / "figures").iterdir()}


def test_a_table_needs_a_marker(tmp_path):
    shutil.copytree(redraw.DOCS / "evidence", tmp_path / "evidence")
    (tmp_path / "evidence/speed.md").unlink()
    with pytest.raises(StudyError, match="marker for speed"):
        redraw.pages(PUBLISHED, tmp_path)


def test_every_result_is_drawn_and_says_where_it_is_from():
    published = list(redraw.published(PUBLISHED))
    assert {report.name for report, _ in published} == {path.stem for path in PUBLISHED.iterdir()}
    for _, results in published:
        assert results["format_version"] == 2 and results["command"].split()[3] in cli.COMMANDS
        assert all(all(origin.values()) for origin in results["measured_with"])


def test_readme_lists_every_command():
    readme = (PUBLISHED.parent / "README.md").read_text("utf-8")
    assert [name for name in cli.COMMANDS if f"| `{name}" not in readme] == []
