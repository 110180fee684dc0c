"""The `llc` command's models and texts, as the axes of a study."""

import argparse
import dataclasses
import functools
import math
import pathlib
import shutil
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array

from simplicity_jax._src.core.progress import say
from simplicity_jax._src.io.identity import fingerprint
from simplicity_jax._src.llc.analyses.influence import as_draws
from simplicity_jax._src.llc.judging.result import LLCResult
from simplicity_jax._src.lm.architecture import read_architecture
from simplicity_jax._src.lm.decoder import Decoder, check_tokens, is_predicted
from simplicity_jax._src.lm.hub import fetch, load_tokenizer, read_json
from simplicity_jax._src.lm.loading import load
from simplicity_jax._src.lm.recording import is_complete, record_losses, token_texts
from simplicity_jax._src.lm.text import sequences
from simplicity_jax._src.study.driver import Study
from simplicity_jax._src.study.folder import file_of
from simplicity_jax._src.study.grid import Checkpoint, DataSet, Label
from simplicity_jax._src.study.probes import Probes

if TYPE_CHECKING:
    import xarray

_DRAWS = 100  # per chain, of the probes


@dataclasses.dataclass(frozen=True)
class StoredProbes(Probes):
    """Their losses go to a Zarr store beside the cell, as they are drawn."""

    tokenizer: str = ""
    revision: str | None = None

    def estimate(self, stem: pathlib.Path, *problem: Any, options: Mapping[str, Any]) -> LLCResult:
        key, _, model, tokens = problem
        store, chains = file_of(stem, ".zarr"), options["checkpoint_dir"]
        if chains is None or not pathlib.Path(chains).exists():  # nothing could go on with it
            shutil.rmtree(store, ignore_errors=True)
        given = {**options, "thin": self.thin(options)}
        given |= {"probes": self.examples, "tokenizer": self.tokenizer, "revision": self.revision}
        return record_losses(key, model, tokens, store, **given)

    def draws(self, stem: pathlib.Path, result: LLCResult) -> tuple[Array, Array]:
        import xarray  # slow to import

        store = xarray.open_zarr(file_of(stem, ".zarr"), chunks=None)
        loss, probes = as_draws(store.loss), as_draws(store.probes)
        return loss, jnp.where(is_predicted(self.examples), probes, np.nan)

    def is_whole(self, stem: pathlib.Path) -> bool:
        return is_complete(file_of(stem, ".zarr"))


def load_onto(mesh: Mesh | None, name: str, revision: str | None) -> Decoder:
    """Each matrix is split along its longest axis that the mesh's axis "model" divides."""
    model, shards = load(name, revision=revision), mesh.shape["model"] if mesh else 1
    if mesh is None or shards == 1:
        return model

    def place(array: Array) -> Array:
        lengths = [size * (size % shards == 0) for size in array.shape]
        spec = [None] * int(np.argmax(lengths)) + ["model"] if any(lengths) else []
        return jax.device_put(array, NamedSharding(mesh, jax.P(*spec)))  # type: ignore[no-any-return]

    return jax.tree.map(place, model)  # type: ignore[no-any-return]


def read_checkpoints(arguments: argparse.Namespace, mesh: Mesh | None) -> dict[Label, Checkpoint]:
    """Bad text fails here, before the work."""
    cut = {name: getattr(arguments, name) for name in ("length", "start_token", "pack")}
    known: dict[str, Any] = {}  # so that revisions hold their tokens once

    def checkpoint(name: str, revision: str | None) -> Checkpoint:
        architecture = read_architecture(read_json(fetch(name, revision, "config.json")))

        def tokens(text: pathlib.Path) -> Any:
            found = sequences(text, name, revision=revision, **cut)
            check_tokens(architecture, found)
            return known.setdefault(fingerprint(found), found)

        data: dict[Label, DataSet] = {str(text): DataSet(tokens(text)) for text in arguments.text}
        probes = arguments.probes and StoredProbes(tokens(arguments.probes), _DRAWS, name, revision)
        return Checkpoint(functools.partial(load_onto, mesh, name, revision), data, probes)

    return {
        f"{name}@{revision}" if revision else name: checkpoint(name, revision)
        for name in arguments.models
        for revision in arguments.revisions
    }


def nbeta(checkpoints: dict[Label, Checkpoint], arguments: argparse.Namespace) -> float:
    """One for every text, so that their estimates can be compared."""
    if arguments.nbeta is not None:
        return float(arguments.nbeta)
    text = arguments.text[0]
    if (n := len(next(iter(checkpoints.values())).data[str(text)].examples)) < 2:
        raise ValueError(
            f"{text} is too short: it gives one sequence of {arguments.length} tokens, "
            "and nbeta = n / log n needs two. Use more text, or a lower --length."
        )
    return n / math.log(n)


def check_models(study: Study) -> None:
    for error in study.unread.values():
        raise error
    text, twins = study.data[0], dict[str, list[str]]()
    for name, subject in study.subjects.items():
        twins.setdefault(subject.problems[text], []).append(str(name))
    for names in (names for names in twins.values() if len(names) > 1):
        say(f"{' and '.join(names)} hold identical weights.")
    tokens = {id(x.data[text].examples) for x in study.checkpoints.values()}
    shapes = {x.shape for x in study.subjects.values()}
    if not study.is_settled and max(len(tokens), len(shapes)) > 1:
        raise ValueError(
            "These models differ in architecture or tokenizer, so one calibration cannot "
            "serve them. Pass --relative or --localization."
        )


def with_tokens(table: "xarray.Dataset", study: Study) -> "xarray.Dataset":
    """Labels the probes' tokens, as their stores do, unless the models cut them differently."""
    every: list[Any] = [x.probes for x in study.checkpoints.values()]
    if "susceptibility" not in table or len({id(x.examples) for x in every}) > 1:
        return table
    ids, tokenizer = every[0].examples[:, 1:], load_tokenizer(every[0].tokenizer, every[0].revision)
    texts = ("probe", "position"), token_texts(ids, tokenizer)
    return table.assign_coords(token=texts, position=np.arange(ids.shape[1]) + 1)
