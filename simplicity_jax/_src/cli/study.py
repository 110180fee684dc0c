"""The runs of the `llc` command, each stored under its name and the digest of its identity."""

import argparse
import functools
import itertools
import math
import pathlib
import re
import shutil
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from simplicity_jax._src.io import results as storage
from simplicity_jax._src.io import upgrade
from simplicity_jax._src.io.identity import Identity, fingerprint, name_of
from simplicity_jax._src.llc.analyses.calibrate import calibrate
from simplicity_jax._src.llc.analyses.calibration import Calibration
from simplicity_jax._src.llc.analyses.refined import head_masks, layer_masks
from simplicity_jax._src.llc.estimate import estimate_llc
from simplicity_jax._src.llc.judging.result import LLCResult
from simplicity_jax._src.lm.decoder import Decoder, check_tokens, loss
from simplicity_jax._src.lm.loading import load
from simplicity_jax._src.lm.recording import is_complete, record_losses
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
        self._models: dict[Subject, tuple[str, str]] = {}  # what tells them apart
        # Bad input should fail before the work, not after.
        for subject in reversed(subjects):
            model = self._load(subject)
            self._models[subject] = repr(model.architecture), fingerprint(model)
            for text in [*arguments.text, *filter(None, [arguments.probes])]:
                check_tokens(model.architecture, self._read(subject, text))
        for weights in dict.fromkeys(self._models[x] for x in subjects):
            if len(same := [str(x) for x in subjects if self._models[x] == weights]) > 1:
                print(f"{' and '.join(same)} hold identical weights.", file=sys.stderr)
        for folder in (self._out, arguments.plot and arguments.plot.parent):
            if folder:
                folder.mkdir(parents=True, exist_ok=True)

    @property
    def default_nbeta(self) -> float:
        """One for every text, so that their estimates can be compared."""
        text = self._arguments.text[0]
        if (n := len(self._read(self._subjects[0], text))) < 2:
            raise ValueError(
                f"{text} is too short: it gives one sequence of {self._arguments.length} tokens, "
                "and nbeta = n / log n needs two. Use more text, or a lower --length."
            )
        return n / math.log(n)

    def calibrate(self, options: dict[str, Any]) -> Calibration:
        """One choice for all the models, on the first text and the first part of a block."""
        text = self._arguments.text[0]
        texts = {x: self._read(x, text) for x in self._subjects}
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

        stem = self._stem("calibration", self._subjects, text, part, tokens, options)
        return self._once(stem, compute)  # type: ignore[no-any-return]

    def results(self, options: dict[str, Any]) -> Iterator[tuple[str, str, LLCResult]]:
        """Each with its model and text, and its part."""
        found = {}
        try:
            for subject, text in itertools.product(self._subjects, texts := self._arguments.text):
                title = f"{subject} on {text}" if len(texts) > 1 else str(subject)
                for part, mask in self._masks(self._load(subject)).items():
                    result = self._estimate(subject, text, part, mask, options)
                    found[f"{subject} on {text} {part}".strip()] = result
                    yield title, part, result
        finally:
            if self._out and found:
                add_results(self._out / "results.npz", found)

    def _estimate(
        self, subject: Subject, text: Any, part: str, mask: Any, options: dict[str, Any]
    ) -> Any:
        model, tokens = self._load(subject), self._read(subject, text)
        probes = self._arguments.probes and self._read(subject, self._arguments.probes)
        size = options["batch_size"] and min(options["batch_size"], len(tokens))
        stem = self._stem("llc", [subject], text, part, (tokens, probes), options)

        def compute(**where: Any) -> LLCResult:
            given: Any = options | where | {"mask": mask, "batch_size": size}
            if probes is None:
                return estimate_llc(self._key, loss, model, tokens, **given)
            thin = math.ceil(options["num_steps"] / 2 / _DRAWS)
            given |= {"tokenizer": subject.name, "revision": subject.revision, "thin": thin}
            return record_losses(self._key, model, tokens, store, probes=probes, **given)

        if probes is None:
            return self._once(stem, compute)
        store = self._out / f"{stem}.zarr"
        print(f"Losses of {subject} {part}: {store}", file=sys.stderr)
        return self._once(stem, compute, is_whole=is_complete(store))

    def _once(self, stem: str, compute: Callable[..., Any], is_whole: bool = True) -> Any:
        if self._out is None:
            return compute(devices=self._devices)
        path, chains = self._out / f"{stem}.npz", self._out / f"{stem}.chains"
        if not (path.exists() and is_whole):
            storage.save(path, compute(devices=self._devices, checkpoint_dir=chains))
        shutil.rmtree(chains, ignore_errors=True)
        return storage.load(path)

    def _stem(
        self,
        kind: str,
        subjects: list[Subject],
        text: pathlib.Path,
        part: str,
        tokens: Any,
        options: dict[str, Any],
    ) -> str:
        """The name of a run's files. Its digest finds them, whatever the inputs were called."""
        if self._out is None:
            return ""
        seed, kinds = self._arguments.seed, {name: type(x).__name__ for name, x in options.items()}
        settings = {"models": [self._models[x] for x in subjects], "part": part, "seed": seed}
        identity = Identity({"data": tokens, "options": options}, settings | {"kinds": kinds})
        digests = [name_of(identity.record)[:16]]
        if upgrade.has_unnamed_runs(self._out):
            digests += [upgrade.unnamed_run(map(self._load, subjects), part, tokens, seed, options)]
        stored = (path for x in digests for path in sorted(self._out.glob(f"{kind}*-{x}.*")))
        labels = map(_label, filter(None, [str(subjects[0]), text.name, part]))
        return next((path.stem for path in stored), "-".join([kind, *labels, digests[0]]))

    def _read_tokens(self, subject: Subject, text: Any) -> Any:
        # These reach a run's identity through its tokens.
        given = {name: getattr(self._arguments, name) for name in ("length", "start_token", "pack")}
        return sequences(text, subject.name, revision=subject.revision, **given)

    def _masks(self, model: Decoder) -> dict[str, Any]:
        if self._arguments.by == "layer":
            return layer_masks(model, depth=1, stacked="blocks")
        return head_masks(model) if self._arguments.by == "head" else {"": None}


def add_results(path: pathlib.Path, new: dict[str, LLCResult]) -> None:
    """The newest result has the plain name, and those that had it before add their settings."""
    stored = storage.load(path) if path.exists() else {}
    if not (isinstance(stored, dict) and all(isinstance(x, LLCResult) for x in stored.values())):
        raise ValueError(f"{path} holds something other than results by name. Move it away.")
    for name, result in new.items():
        if old := stored.pop(name, None):
            gamma = "relative" if old.settings.get("relative") else "localization"
            label = f"{name} ({gamma} {old.localization:.4g}, nbeta {old.nbeta:.4g}"
            labels = (f"{label}, run {i})" for i in itertools.count(1))
            stored[next(x for x in labels if x not in stored)] = old
        for other in [x for x in stored if x.startswith(f"{name} (")]:
            if fingerprint(stored[other]) == fingerprint(result):
                del stored[other]
    storage.save(path, stored | new)


def _label(name: str) -> str:
    """Plain and short enough for any file system. The end of a path says most."""
    return re.sub(r"[^\w.@=-]+", "_", name).strip("_.").encode()[-60:].decode(errors="ignore")
