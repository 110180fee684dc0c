"""Estimate against theory on one random teacher."""

import dataclasses
import hashlib
import json
import math
import pathlib
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import numpy as np

from simplicity_jax._src.core.files import VERSION
from simplicity_jax._src.dln.exact import exact_llc
from simplicity_jax._src.dln.teachers import (
    CLASSES,
    Layers,
    Teacher,
    count_weights,
    draw_shape,
    make_teacher,
)
from simplicity_jax._src.llc.estimate import estimate_llc, quietly
from simplicity_jax._src.llc.judging.result import LLCResult
from simplicity_jax._src.llc.judging.status import gravest
from simplicity_jax._src.samplers.adaptive import adaptive
from simplicity_jax._src.samplers.base import Sampler
from simplicity_jax._src.samplers.momentum import sgnht, underdamped
from simplicity_jax._src.samplers.sgld import rmsprop_sgld, sgld

PROTOCOLS = ("limit", "equilibrium", "paper", "scaled")
GRADIENTS = ("minibatch", "exact")
SAMPLERS: dict[str, Callable[..., Sampler]] = {
    "default": adaptive,
    "sgld": sgld,
    "rmsprop-sgld": rmsprop_sgld,
    "underdamped": underdamped,
    "sgnht": sgnht,
}
Row = dict[str, Any]

_LEAST_SCALED_WIDTH = 2000
_FILLED = PROTOCOLS[:2]  # whose posterior the chains can fill
_GAIN, _MOST_GAIN, _STIFFNESS = 16, 256, 60
_MOST_EQUILIBRIUM_STEPS, _TOLERANCE = 80_000, 0.02
_LARGE_FROM, _LARGE_STEPS = 2**16, 1500  # weights from which a short run is precise
_PAPER_BATCH = 500
_RESUMABLE_FROM = 2**20  # weights
_EXACT_SWEEPS, _MOST_EXACT_WORK = 160, 3e7  # the cubes of the widths, summed: about a minute
_COPIES_DEFAULT, _COPIES_FIXED, _COPIES_TO_SAVE, _PROGRAM_BYTES = 20, 14, 20, 2**29


def scaled_nbeta(widths: Sequence[int]) -> float:
    """outputs x max(widest layer, 2,000).

    Thermal noise blurs the product's singular values by about (widest x outputs / 33 nbeta)^(1/2),
    which must stay well below 1. The floor makes it smaller still where steps are cheap: a chain
    needs steps in proportion to nbeta to leave the teacher.
    """
    return float(widths[-1] * max(*widths, _LEAST_SCALED_WIDTH))


def equilibrium_setting(widths: Sequence[int], gain: float = _GAIN) -> tuple[float, float]:
    """gamma and nbeta at which chains fill the posterior, and its value is near the limit.

    A layer that only gamma holds multiplies variances by its width over gamma. At gamma = 1 a deep
    product of those is far too stiff to explore; here they come to `gain` in all. nbeta sets how
    much stiffer than gamma the loss is. More of either comes nearer the limit, and costs steps.
    """
    gamma = statistics.geometric_mean(widths) / gain ** (1 / (len(widths) - 1))
    return gamma, _STIFFNESS * widths[-1] * gamma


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
    batch_size: int = _PAPER_BATCH
    num_chains: int = 1
    widths: tuple[int, ...] | None = None
    matmul_precision: str = "highest"
    protocol: str = "paper"
    gradients: str = "minibatch"

    @property
    def shape(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The teacher's widths, and the ranks of its layers."""
        rng = np.random.default_rng((self.seed, self.index))
        return draw_shape(rng, self.family, self.size_class, self.widths)

    @property
    def drawn_widths(self) -> tuple[int, ...]:
        return self.shape[0]

    @property
    def default_batch_size(self) -> int:
        """Annealed chains must keep up as nbeta rises, at a pace of the batch over the width."""
        width = round(int(statistics.geometric_mean(self.drawn_widths)), -2)
        return max(_PAPER_BATCH, width * (self.protocol == "limit"))

    @property
    def n(self) -> int:
        return CLASSES[self.size_class].n

    @property
    def quantity(self) -> dict[str, float]:
        widths, n = self.drawn_widths, self.n
        # The singular part of a deep product shows only where its layers can grow.
        gain = min(max(2 ** (len(widths) - 1), _GAIN), _MOST_GAIN)
        gamma, nbeta = {
            "limit": equilibrium_setting(widths, gain),
            "equilibrium": equilibrium_setting(widths),
            "paper": (1.0, n / math.log(n)),
            "scaled": (1.0, scaled_nbeta(widths)),
        }[self.protocol]
        return {"localization": gamma, "nbeta": nbeta}

    @property
    def name(self) -> str:
        settings = hashlib.sha256(json.dumps(self.as_json(), sort_keys=True).encode()).hexdigest()
        return f"{self.size_class}-{self.family}-{self.index}-{settings[:8]}"

    def memory(self, with_saving: bool) -> int:
        """The bytes that one chain needs at its peak, roughly."""
        widths = self.drawn_widths
        copies = _COPIES_DEFAULT if self.sampler == "default" else _COPIES_FIXED
        copies += _COPIES_TO_SAVE * with_saving
        rows = min(widths) if self.gradients == "exact" else self.batch_size
        return 4 * (copies * count_weights(widths) + 3 * rows * sum(widths)) + _PROGRAM_BYTES

    @property
    def exact_is_affordable(self) -> bool:
        return sum(width**3 for width in self.drawn_widths) <= _MOST_EXACT_WORK

    def teacher(self) -> Teacher:
        seed = (self.seed, self.index)
        return make_teacher(seed, self.family, self.size_class, widths=self.widths)

    def estimate(self, teacher: Teacher, layers: Any = None, **overrides: Any) -> LLCResult:
        """The LLC of the teacher's regression problem, at its own weights or at `layers`."""
        size = CLASSES[self.size_class]
        lengths: dict[str, Any]
        if self.sampler == "default":
            sampler = adaptive(*([] if self.step_size is None else [self.step_size]))
            # Tuning must fit in the paper's number of gradients too.
            lengths = {"num_steps": self.num_steps or size.num_steps * 4 // 5}
            if self.protocol == "limit" and count_weights(teacher.widths) >= _LARGE_FROM:
                # Past ten layers, annealed chains lag the longer the deeper the product is.
                depth = max(len(teacher.layers) / 10, 1)
                num_steps = self.num_steps or round(_LARGE_STEPS * depth**2)
                lengths = {"num_steps": num_steps, "burn_in": num_steps * 9 // 10}
            elif self.protocol in _FILLED and not self.num_steps:
                lengths = {"num_steps": _MOST_EQUILIBRIUM_STEPS, "tolerance": _TOLERANCE}
        else:
            sampler = SAMPLERS[self.sampler](
                size.step_size if self.step_size is None else self.step_size
            )
            num_steps = self.num_steps or size.num_steps
            lengths = {"num_steps": num_steps, "burn_in": num_steps * 9 // 10}
        data_key, key = jax.random.split(jax.random.fold_in(jax.random.key(self.seed), self.index))
        is_exact = self.gradients == "exact"
        loss_fn, data = teacher.population() if is_exact else teacher.regression(data_key, self.n)
        settings: dict[str, Any] = {
            "sampler": sampler,
            **lengths,
            "num_chains": self.num_chains,
            **self.quantity,
            "baseline": "mode" if self.protocol in _FILLED else "start",
            "batch_size": None if is_exact else self.batch_size,
            "matmul_precision": self.matmul_precision,
        }
        with quietly():
            params = teacher.layers if layers is None else layers
            return estimate_llc(key, loss_fn, params, data, **settings | overrides)

    def run(self, checkpoints: pathlib.Path | None = None, **overrides: Any) -> Row:
        """A large teacher saves its chains in the folder `checkpoints`, and resumes from there."""
        teacher, started = self.teacher(), time.perf_counter()
        if checkpoints and count_weights(teacher.widths) >= _RESUMABLE_FROM:
            overrides["checkpoint_dir"] = checkpoints
        result = self.estimate(teacher, **overrides)
        return self.describe(teacher, result) | {"seconds": time.perf_counter() - started}

    def exact(self, layers: Layers | None = None, num_sweeps: int = _EXACT_SWEEPS) -> Row:
        """What the estimate should find, to add to its row. None where that is not reliable."""
        layers = self.teacher().layers if layers is None else layers
        with warnings.catch_warnings(action="ignore"):
            key, quantity = jax.random.key(self.index), cast(Any, self.quantity)
            found = exact_llc(key, layers, num_sweeps=num_sweeps, **quantity)
        values = {"exact": float(found.llc), "exact_stderr": float(found.stderr)}
        return values if found.ok else dict.fromkeys(values)

    def describe(self, teacher: Teacher, result: LLCResult) -> Row:
        finite = math.isfinite(result.llc)
        return {
            "trial": self.as_json(),
            "widths": list(teacher.widths),
            "layer_ranks": list(teacher.layer_ranks),
            "parameters": sum(layer.size for layer in teacher.layers),
            **self.quantity,
            "theory": float(teacher.theory),
            "llc": float(result.llc) if finite else None,
            "stderr": float(result.stderr) if math.isfinite(result.stderr) else None,
            "status": gravest(result.status).name,
            "gradient_evaluations": int(result.gradient_evaluations.max()),
            "library_version": VERSION,
            "device": jax.devices()[0].device_kind,
        }

    def as_json(self) -> dict[str, Any]:
        """Settings that format version 1 lacked appear only where they are used."""
        settings = dataclasses.asdict(self) | {"widths": self.widths and list(self.widths)}
        for name in ("protocol", "gradients"):
            if settings[name] == getattr(Trial, name):
                del settings[name]
        return settings


def relative_error(row: Row, of: str = "llc", against: str = "theory") -> float:
    """Signed; infinite for a run that diverged."""
    return math.inf if row[of] is None else row[of] / row[against] - 1
