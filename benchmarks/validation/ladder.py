"""The default sampler on linear networks, from a thousand weights to a hundred million."""

import dataclasses
import itertools
import math
import shutil
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.common.options import validation_parser
from benchmarks.common.reports import Report, Results, finish
from benchmarks.common.store import Store
from benchmarks.common.tables import Table, number
from benchmarks.validation.dln_rows import median_and_worst, short
from simplicity_jax._src.cli.report import format_row, save_plot
from simplicity_jax._src.dln.suite import Row, Trial, relative_error
from simplicity_jax._src.dln.teachers import aligned_layers, draw_shape
from simplicity_jax._src.dln.theory import learning_coefficient

# Class to the number of teachers, and of steps. A larger estimate needs fewer to be precise.
CLASSES = {"1k": (10, 12_000), "10k": (10, 12_000), "100k": (5, 3000), "1M": (5, 2000)}
CLASSES |= {"10M": (5, 2000), "100M": (3, 2000)}
# In place of the paper's draws, which are often far from the size that they name.
WIDTHS = {
    "10M": [
        (500, 800, 900, 640) * 5 + (500,), (1600, 2000, 1800, 1800), (1000,) * 11,
        (1500, 1100, 1300) * 2 + (1500,), (700, 1000, 760) * 5 + (700,),
    ],
    "100M": [
        (3000,) * 13, (2000, 3000, 2700, 2400) * 4 + (2000,),
        (1500, 2500, 3000, 2000, 2400) * 4 + (1500,),
    ],
}  # fmt: skip
BURN_IN, TWIN_WIDTH, SWEEPS = 1800, 96, 80


class Rung(Trial):
    """At a setting that chains can fill at any depth, and that scales with the widths."""

    @property
    def n(self) -> int:
        return 100_000  # a pass over the paper's million would cost as much as the chain

    @property
    def quantity(self) -> dict[str, float]:
        gamma = statistics.geometric_mean(self.drawn_widths)
        return {"localization": gamma, "nbeta": self.drawn_widths[-1] * gamma / 2}

    def exact_over_theory(self, width: int) -> float | None:
        """Of a twin with the same proportions, whose typical layer is at most this wide."""
        rng = np.random.default_rng((self.seed, self.index))
        widths, ranks = draw_shape(rng, self.family, self.size_class, self.widths)
        shrink = min(width / statistics.geometric_mean(widths), 1)
        narrow, rank = tuple(round(shrink * size) for size in widths), shrink * ranks[0]
        twin = dataclasses.replace(self, widths=narrow)
        # Rounding a small rank would move the answer by percents, so take both its neighbours.
        near = sorted({math.floor(rank), min(math.ceil(rank), *narrow)})
        exact = [twin.exact(aligned_layers(rng, narrow, r), SWEEPS)["exact"] for r in near]
        theory = [float(learning_coefficient(narrow, r)[0]) for r in near]
        if None in exact:
            return None
        return float(np.interp(rank, near, exact) / np.interp(rank, near, theory))


def rung(seed: int, name: str, index: int) -> Rung:
    """A batch's noise grows with the depth and the width, so the batch grows with them."""
    widths = WIDTHS[name][index] if name in WIDTHS else None
    settings: Any = {"protocol": "equilibrium", "matmul_precision": "auto", "widths": widths}
    trial = Rung(name, seed=seed, index=index, num_steps=CLASSES[name][1], **settings)
    size = (len(trial.drawn_widths) - 1) * statistics.geometric_mean(trial.drawn_widths)
    return dataclasses.replace(trial, batch_size=max(500, round(int(size / 12), -2)))


def trials(seed: int) -> list[Rung]:
    return [rung(seed, name, i) for name, (count, _) in CLASSES.items() for i in range(count)]


def sample(store: Store, trial: Rung) -> Row:
    def run() -> Row:
        jax.clear_caches()  # every teacher has its own shapes, and programs pile up
        return trial.run(checkpoints=checkpoints, burn_in=BURN_IN, progress=False)

    checkpoints = store.folder / f"chains-{trial.name}"
    row: Row = store.once(trial.name, run)
    shutil.rmtree(checkpoints, ignore_errors=True)
    return row


def twins(store: Store, trial: Rung) -> list[float | None]:
    """The narrower one shows how much the width matters."""
    stem = f"twin-{trial.size_class}-{trial.index}-seed{trial.seed}"
    widths = TWIN_WIDTH, TWIN_WIDTH // 2
    return [store.once(f"{stem}-{width}", trial.exact_over_theory, width) for width in widths]


def measure(store: Store, trial: Rung) -> Row:
    row, shares = sample(store, trial), twins(store, trial)
    exact, narrower = (share and share * row["theory"] for share in shares)
    print(format_row(row := row | {"exact": exact, "narrower": narrower}), flush=True)
    return row


def tables(results: Results) -> dict[str, Table]:
    def span(values: list[int]) -> str:
        return " to ".join(f"{x:,}" for x in sorted({min(values), max(values)}))

    def summary(name: str, rows: list[Row]) -> list[object]:
        known = [row for row in rows if row["exact"]]
        return [
            name,
            span([row["parameters"] for row in rows]),
            span([len(row["layer_ranks"]) for row in rows]),
            f"{rows[0]['trial']['num_steps']:,}",
            span([row["trial"]["batch_size"] for row in rows]),
            f"{sum(row['status'] == 'OK' for row in rows)} of {len(rows)}",
            median_and_worst(known, "llc", "exact")
            + f", of {len(known)}" * (len(known) < len(rows)),
            median_and_worst(rows),
            median_and_worst(known, "exact", "theory"),
            median_and_worst([row for row in known if row["narrower"]], "narrower", "exact"),
        ]

    rows = results["teachers"]
    groups = itertools.groupby(rows, lambda row: row["trial"]["size_class"])
    header = ["Class", "Weights", "Layers", "Steps", "Batch", "ok", "Estimate against exact"]
    header += ["Estimate against Aoyagi", "Exact against Aoyagi", "Narrower twin against exact"]
    each = (
        [
            f"{row['parameters']:,}",
            len(row["layer_ranks"]),
            min(row["layer_ranks"]),
            *(f"{number(row[name]):,.1f}" for name in ("theory", "exact")),
            f"{number(row['llc']):,.1f} ± {number(row['stderr']):,.1f}",
            f"{relative_error(row, 'llc', 'exact'):+.1%}" if row["exact"] else "",
            row["status"],
        ]
        for row in rows
    )
    columns = ["Weights", "Layers", "Rank", "Aoyagi", "Exact", "Estimate", "Error", "Status"]
    return {
        "ladder": Table(header, [summary(name, list(group)) for name, group in groups]),
        "ladder-teachers": Table(columns, each),
    }


def plot(results: Results, path: Path) -> None:
    save_plot(results["teachers"], path)


def trim(results: Results) -> Results:
    return results | {"teachers": [*map(short, results["teachers"])]}


REPORTS = [Report("ladder", tables, plot, trim)]


def main(argv: Sequence[str]) -> None:
    parser = validation_parser("ladder", __doc__, seed=4)
    names = list(CLASSES)
    parser.add_argument("--classes", nargs="+", choices=names, default=names)
    parser.add_argument("--first", type=int, help="stop after this many teachers")
    arguments = parser.parse_args(argv)
    store = Store(arguments.out / "ladder")
    chosen = [trial for trial in trials(arguments.seed) if trial.size_class in arguments.classes]
    command = f"ladder --seed {arguments.seed}"
    command += "" if arguments.classes == names else f" --classes {' '.join(arguments.classes)}"
    command += "" if arguments.first is None else f" --first {arguments.first}"
    found = {"teachers": [measure(store, trial) for trial in chosen[: arguments.first]]}
    finish(REPORTS[0], store, command, found, arguments.publish)
