"""Rewrite the marked tables, and the plots of docs/figures, from benchmarks/results."""

import argparse
import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import cli
from benchmarks.common.files import StudyError, write_atomically
from benchmarks.common.reports import PUBLISHED, Report, Results, caption
from benchmarks.common.store import read_versioned
from benchmarks.common.tables import markdown

ROOT = Path(__file__).parents[1]
_MARKED = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def published(folder: Path) -> Iterator[tuple[Report, Results]]:
    for name in cli.COMMANDS:
        for report in getattr(cli.load(name), "REPORTS", ()):
            if (path := folder / f"{report.name}.json").exists():
                yield report, read_versioned(path)


def marked_pages(root: Path) -> list[Path]:
    """The evidence has the summaries, and the page beside the results has their long tables."""
    return [*sorted(root.glob("docs/evidence/*.md")), root / "benchmarks/results/README.md"]


def pages(folder: Path, root: Path) -> dict[Path, str]:
    """What each page should hold. On each, a benchmark's first table says where all are from."""
    unplaced = {
        name: (markdown(table), caption(results))
        for report, results in published(folder)
        for name, table in report.tables(results).items()
    }

    def fill(captions: set[str], match: re.Match[str]) -> str:
        if match[2] not in unplaced:
            raise StudyError(f"No result gives the table {match[2]}, or it is marked twice.")
        table, source = unplaced.pop(match[2])
        block = table if source in captions else f"{table}\n\n{source}"
        captions.add(source)
        return f"{match[1]}\n{block}\n\n{match[3]}"

    return {
        path: _MARKED.sub(functools.partial(fill, set()), path.read_text("utf-8"))
        for path in marked_pages(root)
    }


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks redraw", description=__doc__)
    parser.add_argument("--root", type=Path, default=ROOT, help="holds the pages to rewrite")
    root = parser.parse_args(argv).root
    for path, text in pages(PUBLISHED, root).items():
        write_atomically(path, text.encode())
    (figures := root / "docs/figures").mkdir(exist_ok=True)
    for report, results in published(PUBLISHED):
        if report.plot:
            report.plot(results, figures / f"{report.name}.png")
