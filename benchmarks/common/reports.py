"""From a benchmark's findings to its result file, tables and plot."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.common.files import strict, write_json
from benchmarks.common.origin import describe
from benchmarks.common.store import Store
from benchmarks.common.tables import Table, markdown

PUBLISHED = Path(__file__).parents[1] / "results"
Results = dict[str, Any]


class Report(NamedTuple):
    """How results/NAME.json is drawn. Neither function computes more than summary statistics."""

    name: str
    tables: Callable[[Results], dict[str, Table]]  # by their markers in docs/evidence
    plot: Callable[[Results, Path], None] | None = None
    trim: Callable[[Results], Results] = dict  # leaves out what is too bulky to commit


def write_results(
    store: Store, command: str, findings: Mapping[str, Any], stem: str = "results"
) -> Results:
    """`command` is what follows `python -m benchmarks`, without any path."""
    source = {"command": f"python -m benchmarks {command}", "measured_with": store.origins}
    results: Results = strict(store.header | source | dict(findings))
    write_json(store.folder / f"{stem}.json", results)
    return results


def finish(
    report: Report,
    store: Store,
    command: str,
    findings: Mapping[str, Any],
    publish: bool,
    stem: str = "results",
) -> None:
    results = write_results(store, command, findings, stem)
    for table in report.tables(results).values():
        print(f"\n{markdown(table)}")
    if report.plot:
        report.plot(results, store.folder / f"{stem}.png")
    print(f"\n{caption(results)}\nResults are in {store.folder / stem}.json", flush=True)
    if publish:
        write_json(PUBLISHED / f"{report.name}.json", rounded(report.trim(results)))
        print("Published. Now run: python -m benchmarks redraw")


def caption(results: Results) -> str:
    origins = "; and ".join(dict.fromkeys(map(describe, results["measured_with"])))
    return f"From `{results['command']}`, with\n{origins}."


def rounded(content: Any) -> Any:
    """To five figures, but never coarser than a tenth: theory's values are halves."""
    if isinstance(content, float):
        return round(content, 1) if abs(content) >= 1e4 else float(f"{content:.5g}")
    if isinstance(content, dict):
        return {name: rounded(value) for name, value in content.items()}
    return [*map(rounded, content)] if isinstance(content, list) else content
