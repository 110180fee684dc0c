"""Rewrite the tables of docs/evidence and the plots of docs/figures from benchmarks/results."""

import argparse
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import cli
from benchmarks.common.files import StudyError, write_atomically
from benchmarks.common.reports import PUBLISHED, Report, Results, caption
from benchmarks.common.store import read_versioned
from benchmarks.common.tables import markdown

DOCS = Path(__file__).parents[1] / "docs"
_MARKED = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def published(folder: Path) -> Iterator[tuple[Report, Results]]:
    for name in cli.COMMANDS:
        for report in getattr(cli.load(name), "REPORTS", ()):
            yield report, read_versioned(folder / f"{report.name}.json")


def blocks(folder: Path) -> dict[str, str]:
    """Each table as Markdown, by its marker. A benchmark's first table says where all are from."""
    found = {}
    for report, results in published(folder):
        for i, (name, table) in enumerate(report.tables(results).items()):
            found[name] = markdown(table) + ("" if i else f"\n\n{caption(results)}")
    return found


def pages(folder: Path, docs: Path) -> dict[Path, str]:
    """What each page should hold."""
    unplaced = blocks(folder)

    def fill(match: re.Match[str]) -> str:
        if match[2] not in unplaced:
            raise StudyError(f"No result gives the table {match[2]}, or it is marked twice.")
        return f"{match[1]}\n{unplaced.pop(match[2])}\n\n{match[3]}"

    paths = sorted((docs / "evidence").glob("*.md"))
    texts = {path: _MARKED.sub(fill, path.read_text("utf-8")) for path in paths}
    if unplaced:
        raise StudyError(f"No page in {docs / 'evidence'} has a marker for {', '.join(unplaced)}.")
    return texts


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks redraw", description=__doc__)
    parser.add_argument("--docs", type=Path, default=DOCS, help="holds evidence/ and figures/")
    docs = parser.parse_args(argv).docs
    for path, text in pages(PUBLISHED, docs).items():
        write_atomically(path, text.encode())
    (docs / "figures").mkdir(exist_ok=True)
    for report, results in published(PUBLISHED):
        if report.plot:
            report.plot(results, docs / "figures" / f"{report.name}.png")
