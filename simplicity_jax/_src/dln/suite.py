"""Estimate against theory on random teachers, one stored row per finished teacher."""

import dataclasses
import json
import math
import pathlib
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax

from simplicity_jax._src.core.files import VERSION, replace_atomically
from simplicity_jax._src.dln.teachers import CLASSES, Teacher, make_teacher
from simplicity_jax._src.llc.estimator import estimate_llc, quietly
from simplicity_jax._src.llc.judging.result import LLCResult
from simplicity_jax._src.llc.judging.status import Status
from simplicity_jax._src.samplers.adaptive import adaptive
from simplicity_jax._src.samplers.base import Sampler
from simplicity_jax._src.samplers.momentum import sgnht, underdamped
from simplicity_jax._src.samplers.sgld import rmsprop_sgld, sgld

FORMAT_VERSION = 1
SAMPLERS: dict[str, Callable[..., Sampler]] = {
    "default": adaptive,
    "sgld": sgld,
    "rmsprop-sgld": rmsprop_sgld,
    "underdamped": underdamped,
    "sgnht": sgnht,
}
Row = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Trial:
    """One teacher and one way to sample it. None stands for the paper's setting."""

    size_class: str = "1k"
    family: str = "deepest"
    seed: int = 0
    index: int = 0
    sampler: str = "default"
    step_size: float | None = None
    num_steps: int | None = None
    batch_size: int = 500
    num_chains: int = 1
    widths: tuple[int, ...] | None = None
    matmul_precision: str = "highest"

    def teacher(self) -> Teacher:
        seed = (self.seed, self.index)
        return make_teacher(seed, self.family, self.size_class, widths=self.widths)

    def estimate(self, teacher: Teacher, layers: Any = None, **overrides: Any) -> LLCResult:
        """The LLC of the teacher's regression problem, at its own weights or at `layers`."""
        size = CLASSES[self.size_class]
        if self.sampler == "default":
            sampler = adaptive(*([] if self.step_size is None else [self.step_size]))
            # Tuning must fit in the paper's number of gradients too.
            num_steps = self.num_steps or size.num_steps * 4 // 5
            burn_in = num_steps // 2
        else:
            sampler = SAMPLERS[self.sampler](
                size.step_size if self.step_size is None else self.step_size
            )
            num_steps = self.num_steps or size.num_steps
            burn_in = num_steps * 9 // 10
        data_key, key = jax.random.split(jax.random.fold_in(jax.random.key(self.seed), self.index))
        loss_fn, data = teacher.regression(data_key, size.n)
        settings: dict[str, Any] = {
            "sampler": sampler,
            "num_steps": num_steps,
            "burn_in": burn_in,
            "num_chains": self.num_chains,
            "batch_size": self.batch_size,
            "matmul_precision": self.matmul_precision,
        }
        with quietly():
            params = teacher.layers if layers is None else layers
            return estimate_llc(key, loss_fn, params, data, **settings | overrides)

    def run(self, **overrides: Any) -> Row:
        teacher, started = self.teacher(), time.perf_counter()
        result = self.estimate(teacher, **overrides)
        return self.describe(teacher, result) | {"seconds": time.perf_counter() - started}

    def describe(self, teacher: Teacher, result: LLCResult) -> Row:
        finite = math.isfinite(result.llc)
        return {
            "trial": self.as_json(),
            "widths": list(teacher.widths),
            "layer_ranks": list(teacher.layer_ranks),
            "parameters": sum(layer.size for layer in teacher.layers),
            "theory": float(teacher.theory),
            "llc": float(result.llc) if finite else None,
            "stderr": float(result.stderr) if math.isfinite(result.stderr) else None,
            "status": Status(int(result.status.max())).name,
            "gradient_evaluations": int(result.gradient_evaluations.max()),
            "library_version": VERSION,
            "device": jax.devices()[0].device_kind,
        }

    def as_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"widths": self.widths and list(self.widths)}


def run_trials(
    trials: Iterable[Trial], store: pathlib.Path | None, **overrides: Any
) -> Iterator[Row]:
    """Each trial's row: from `store` if it is there, otherwise computed and added to it."""
    rows = read_rows(store) if store is not None and store.exists() else []
    if store is not None:
        write_rows(store, rows)  # an unwritable path should fail before the work, not after

    def compute() -> Iterator[Row]:
        for trial in trials:
            row = next((row for row in rows if row["trial"] == trial.as_json()), None)
            if row is None:
                rows.append(row := trial.run(**overrides))
                if store is not None:
                    write_rows(store, rows)
                if len(rows) % 10 == 0:
                    jax.clear_caches()  # every teacher has its own shapes, and programs pile up
            yield row

    return compute()


def relative_error(row: Row) -> float:
    """Signed; infinite for a run that diverged."""
    return math.inf if row["llc"] is None else row["llc"] / row["theory"] - 1


def read_rows(path: pathlib.Path) -> list[Row]:
    try:
        stored = json.loads(path.read_bytes())
        version, rows = stored["format_version"], stored["teachers"]
        if version == FORMAT_VERSION and not all("trial" in row for row in rows):
            raise KeyError("trial")
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{path} is damaged, or is not a file of DLN results. Move it away or name another."
        ) from error
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}; this release reads {FORMAT_VERSION}."
        )
    return list(rows)


def write_rows(path: pathlib.Path, rows: list[Row]) -> None:
    stored = {"format_version": FORMAT_VERSION, "library_version": VERSION, "teachers": rows}
    with replace_atomically(path) as file:
        file.write(json.dumps(stored, indent=1).encode())
