"""The default sampler against Aoyagi's theory, on small linear networks where that is certain."""

import dataclasses
import itertools
from collections.abc import Sequence

import jax

from benchmarks.common.options import validation_parser
from benchmarks.common.reports import Report, Results, finish
from benchmarks.common.store import Store
from benchmarks.common.tables import Table, share
from benchmarks.validation.dln_rows import median_and_worst, short
from simplicity_jax._src.cli.report import format_row
from simplicity_jax._src.dln.suite import Row, Trial

CERTIFIED, COUNT = ("deepest", "smooth"), 5


def teachers(store: Store, first: Trial, count: int) -> list[Row]:
    def run(trial: Trial) -> Row:
        jax.clear_caches()  # every teacher has its own shapes, and programs pile up
        return trial.run(progress=False)

    rows = []
    for trial in (dataclasses.replace(first, index=i) for i in range(count)):
        listed = store.listed_teacher("certified", trial.as_json())
        rows.append(listed or store.once(f"certified/{trial.name}", run, trial))
        print(format_row(rows[-1]), flush=True)
    return rows


def tables(results: Results) -> dict[str, Table]:
    def summary(family: str, rows: list[Row]) -> list[str]:
        pairs = [(a, b) for a, b in itertools.permutations(rows, 2) if a["theory"] < b["theory"]]
        in_order = [None not in (a["llc"], b["llc"]) and a["llc"] < b["llc"] for a, b in pairs]
        passed = [row["status"] == "OK" for row in rows]
        return [family, share(passed), median_and_worst(rows), share(in_order)]

    header = ["Teachers", "ok", "Error against Aoyagi", "Pairs in order"]
    return {"dln": Table(header, itertools.starmap(summary, results["families"].items()))}


REPORTS = [Report("dln", tables)]


def main(argv: Sequence[str]) -> None:
    arguments = validation_parser("dln", __doc__).parse_args(argv)
    store, seed = Store(arguments.out / "llc_dln"), arguments.seed
    firsts = [Trial("1k", family, seed, protocol="equilibrium") for family in CERTIFIED]
    found = {first.family: [*map(short, teachers(store, first, COUNT))] for first in firsts}
    finish(REPORTS[0], store, f"dln --seed {seed}", {"families": found}, arguments.publish)
