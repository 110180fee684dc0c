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

from simplicity_jax._src.core.checkpoints import fingerprint
from simplicity_jax._src.llc.analyses.calibrate import calibrate
from simplicity_jax._src.llc.analyses.calibration import Calibration
from simplicity_jax._src.llc.analyses.refined import head_masks, layer_masks
from simplicity_jax._src.llc.estimator import estimate_llc
from simplicity_jax._src.llc.judging.result import LLCResult
from simplicity_jax._src.lm.decoder import Decoder, check_tokens, loss
from simplicity_jax._src.lm.loading import load
from simplicity_jax._src.lm.recording import record_losses
from simplicity_jax._src.lm.text import sequences
from simplicity_jax._src.toolkit import storage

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
        # Bad input should fail before the work, not after.
        for subject in reversed(subjects):
            for text in [*arguments.text, *filter(None, [arguments.probes])]:
                check_tokens(self._load(subject).architecture, self._read(subject, text))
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
        first, *others = models = [self._load(subject) for subject in self._subjects]
        texts = [self._read(subject, self._arguments.text[0]) for subject in self._subjects]
        if len({(m.architecture, fingerprint(x)) for m, x in zip(models, texts, strict=True)}) > 1:
            raise ValueError(
                "These models differ in architecture or tokenizer, so one calibration cannot "
                "serve them. Pass --relative or --localization."
            )
        masks = self._masks(first)
        part = next((name for name in masks if name.startswith("blocks")), "")

        def compute(name: str, **where: Any) -> Calibration:
            given: Any = options | where | {"others": others, "mask": masks[part]}
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # it is printed
                return calibrate(self._key, loss, first, texts[0], **given)

        return self._once(compute, ("calibration", part), (models, texts[0]), options)  # type: ignore[no-any-return]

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

        def compute(name: str, **where: Any) -> LLCResult:
            given: Any = options | where | {"mask": mask, "batch_size": size}
            if probes is None:
                return estimate_llc(self._key, loss, model, tokens, **given)
            path, thin = self._out / f"{name}.zarr", math.ceil(options["num_steps"] / 2 / _DRAWS)
            given |= {"tokenizer": subject.name, "revision": subject.revision, "thin": thin}
            return record_losses(self._key, model, tokens, path, probes=probes, **given)

        what = "llc", part
        if probes is not None:
            name = self._name(what, (model, tokens, probes), options)
            print(f"Losses of {subject} {part}: {self._out / name}.zarr", file=sys.stderr)
        return self._once(compute, what, (model, tokens, probes), options)

    def _once(self, compute: Callable[..., Any], *identity: Any) -> Any:
        name = self._name(*identity)
        if self._out is None:
            return compute(name, devices=self._devices)
        path, chains = self._out / f"{name}.npz", self._out / f"{name}.chains"
        if not path.exists():
            storage.save(path, compute(name, devices=self._devices, checkpoint_dir=chains))
        shutil.rmtree(chains, ignore_errors=True)
        return storage.load(path)

    def _name(self, what: tuple[str, str], arrays: Any, options: dict[str, Any]) -> str:
        settings = {name: jax.tree.leaves(value) for name, value in sorted(options.items())}
        is_relative = hasattr(options.get("localization"), "strength")
        shape = jax.tree.leaves(arrays, lambda x: isinstance(x, Decoder))[0].architecture
        decided_by = what, self._arguments.seed, settings, is_relative, shape, fingerprint(arrays)
        return f"{what[0]}-{hashlib.sha256(repr(decided_by).encode()).hexdigest()[:16]}"

    def _read_tokens(self, subject: Subject, text: Any) -> Any:
        length = self._arguments.length
        return sequences(text, subject.name, length=length, revision=subject.revision)

    def _masks(self, model: Decoder) -> dict[str, Any]:
        if self._arguments.by == "layer":
            return layer_masks(model, depth=1, stacked="blocks")
        return head_masks(model) if self._arguments.by == "head" else {"": None}
