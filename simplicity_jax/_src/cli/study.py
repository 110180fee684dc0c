"""The runs of the `llc` command, each stored under a digest of all that decides it."""

import argparse
import functools
import hashlib
import math
import shutil
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from simplicity_jax._src.io import results as storage
from simplicity_jax._src.io.upgrade import short_fingerprint as fingerprint
from simplicity_jax._src.llc.analyses.calibrate import calibrate
from simplicity_jax._src.llc.analyses.calibration import Calibration
from simplicity_jax._src.llc.analyses.refined import head_masks, layer_masks
from simplicity_jax._src.llc.estimator import estimate_llc
from simplicity_jax._src.llc.judging.result import LLCResult
from simplicity_jax._src.llc.localization import Relative
from simplicity_jax._src.lm.decoder import Decoder, check_tokens, loss
from simplicity_jax._src.lm.loading import load
from simplicity_jax._src.lm.recording import record_losses
from simplicity_jax._src.lm.text import sequences

_DRAWS = 100  # per chain, of the probes


class Subject(NamedTuple):
    name: str
    revision: str | None

    def __str__(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else self.name


class Study:
    def __init__(
        self, subjects: list[Subject], arguments: argparse.Namespace, devices: Any
    ) -> None:
        self._subjects, self._arguments, self._devices = subjects, arguments, devices
        self._key, self._out = jax.random.key(arguments.seed), arguments.out
        self._load = functools.lru_cache(1)(lambda x: load(x.name, revision=x.revision))
        self._read = functools.cache(self._read_tokens)
        self._models: dict[Subject, tuple[Any, str]] = {}  # what tells them apart
        # Bad input should fail before the work, not after.
        for subject in reversed(subjects):
            model = self._load(subject)
            self._models[subject] = model.architecture, fingerprint(model)
            for text in [*arguments.text, *filter(None, [arguments.probes])]:
                check_tokens(model.architecture, self._read(subject, text))
        for folder in (self._out, arguments.plot and arguments.plot.parent):
            if folder:
                folder.mkdir(parents=True, exist_ok=True)

    @property
    def default_nbeta(self) -> float:
        """One for every text, so that their estimates can be compared."""
        n = len(self._read(self._subjects[0], self._arguments.text[0]))
        return n / math.log(n)

    def calibrate(self, options: dict[str, Any]) -> Calibration:
        """One choice for all the models, on the first text and the first part of a block."""
        texts = {x: self._read(x, self._arguments.text[0]) for x in self._subjects}
        if len({(self._models[x][0], fingerprint(tokens)) for x, tokens in texts.items()}) > 1:
            raise ValueError(
                "These models differ in architecture or tokenizer, so one calibration cannot "
                "serve them. Pass --relative or --localization."
            )
        tokens, masks = texts[self._subjects[0]], self._masks(self._load(self._subjects[0]))
        part = next((name for name in masks if name.startswith("blocks")), "")

        def compute(**where: Any) -> Calibration:
            first, *others = map(self._load, self._subjects)
            given: Any = options | where | {"others": others, "mask": masks[part]}
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # it is printed
                return calibrate(self._key, loss, first, tokens, **given)

        name = self._name("calibration", self._subjects, part, tokens, options)
        return self._once(name, compute)  # type: ignore[no-any-return]

    def results(self, options: dict[str, Any]) -> Iterator[tuple[str, str, LLCResult]]:
        """Each with its model and text, and its part."""
        for subject in self._subjects:
            for text in (texts := self._arguments.text):
                title = f"{subject} on {text}" if len(texts) > 1 else str(subject)
                for part, mask in self._masks(self._load(subject)).items():
                    yield title, part, self._estimate(subject, text, part, mask, options)

    def _estimate(
        self, subject: Subject, text: Any, part: str, mask: Any, options: dict[str, Any]
    ) -> Any:
        model, tokens = self._load(subject), self._read(subject, text)
        probes = self._arguments.probes and self._read(subject, self._arguments.probes)
        size = options["batch_size"] and min(options["batch_size"], len(tokens))
        name = self._name("llc", [subject], part, (tokens, probes), options)

        def compute(**where: Any) -> LLCResult:
            given: Any = options | where | {"mask": mask, "batch_size": size}
            if probes is None:
                return estimate_llc(self._key, loss, model, tokens, **given)
            path, thin = self._out / f"{name}.zarr", math.ceil(options["num_steps"] / 2 / _DRAWS)
            given |= {"tokenizer": subject.name, "revision": subject.revision, "thin": thin}
            return record_losses(self._key, model, tokens, path, probes=probes, **given)

        if probes is not None:
            print(f"Losses of {subject} {part}: {self._out / name}.zarr", file=sys.stderr)
        return self._once(name, compute)

    def _once(self, name: str, compute: Callable[..., Any]) -> Any:
        if self._out is None:
            return compute(devices=self._devices)
        path, chains = self._out / f"{name}.npz", self._out / f"{name}.chains"
        if not path.exists():
            storage.save(path, compute(devices=self._devices, checkpoint_dir=chains))
        shutil.rmtree(chains, ignore_errors=True)
        return storage.load(path)

    def _name(
        self, kind: str, subjects: list[Subject], part: str, tokens: Any, options: dict[str, Any]
    ) -> str:
        settings = {name: jax.tree.leaves(value) for name, value in sorted(options.items())}
        is_relative = isinstance(options.get("localization"), Relative)
        problem = [self._models[x] for x in subjects], part, fingerprint(tokens)
        decided_by = problem, self._arguments.seed, settings, is_relative
        return f"{kind}-{hashlib.sha256(repr(decided_by).encode()).hexdigest()[:16]}"

    def _read_tokens(self, subject: Subject, text: Any) -> Any:
        length = self._arguments.length
        return sequences(text, subject.name, length=length, revision=subject.revision)

    def _masks(self, model: Decoder) -> dict[str, Any]:
        if self._arguments.by == "layer":
            return layer_masks(model, depth=1, stacked="blocks")
        return head_masks(model) if self._arguments.by == "head" else {"": None}
