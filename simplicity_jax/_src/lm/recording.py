"""The loss of each token along the chains, written to Zarr as it comes."""

import json
import os
import pathlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, PRNGKeyArray

from simplicity_jax._src.core.checks import Scalar
from simplicity_jax._src.core.control import is_traced
from simplicity_jax._src.core.files import VERSION, local_path, netcdf_attributes, replace_folder
from simplicity_jax._src.io import upgrade
from simplicity_jax._src.llc.drive import Streamed
from simplicity_jax._src.llc.estimate import estimate_llc
from simplicity_jax._src.llc.judging.result import LLCResult
from simplicity_jax._src.llc.schedule import Schedule
from simplicity_jax._src.lm.decoder import (
    PADDING,
    Decoder,
    Tokens,
    check_tokens,
    is_predicted,
    loss,
    token_losses,
)
from simplicity_jax._src.lm.hub import Source, load_tokenizer, optional

FORMAT_VERSION = 3
_TOKENS_AT_ONCE = 2048
_AXES = {"probes": ("chain", "draw", "sequence", "position"), "loss": ("chain", "draw")}
_DRAWS_PER_CHUNK = {"probes": 1, "loss": 2**10}


def record_losses(
    key: PRNGKeyArray,
    model: Decoder,
    tokens: Tokens,
    path: str | os.PathLike[str],
    *,
    probes: Tokens,
    tokenizer: Source,
    revision: str | None = None,
    **options: Any,
) -> LLCResult:
    """`estimate_llc` on `tokens`, with the draws written to a Zarr store and none kept in memory.

    `xarray.open_zarr(path)` then has `probes`, the loss of each token of those sequences along
    (chain, draw, sequence, position), labelled by `token` and 0 at padding; and `loss`, the mean
    on as many sequences of `tokens`. `influence` and `susceptibility` take them as they are.

    Args:
      key, model, tokens: the `key`, `params` and `data` of `estimate_llc`.
      path: a new local folder. With `checkpoint_dir`, the same call goes on with the store that it
        began, and runs the chains again if draws are missing from it.
      probes: sequences, as from `sequences`.
      tokenizer, revision: the name or folder of the model whose tokens label the store.
      options: of `estimate_llc`, such as `mask` and `thin`.
    """
    path = local_path(path)
    if clash := {"observables", "tolerance"} & options.keys():
        raise ValueError(f"{clash.pop()} does not apply to record_losses.")
    if is_traced(key, model, tokens) or jax.process_count() > 1:
        raise ValueError("record_losses writes as it runs. Call it outside jit, in one process.")
    tokens, probes = (check_tokens(model.architecture, x) for x in (tokens, probes))
    if not is_predicted(probes).any():
        raise ValueError("probes is empty. Pass at least one sequence.")
    count = min(len(probes), len(tokens))
    sample = tokens[np.arange(count) * len(tokens) // count]
    store = _Store(path, np.asarray(probes), load_tokenizer(tokenizer, revision))
    watched = {"probes": Partial(_losses, probes), "loss": Partial(_mean_loss, sample)}
    result = estimate_llc(key, loss, model, tokens, observables=Streamed(watched, store), **options)
    if not np.isfinite(baseline := result.at_baseline.get("loss", np.nan)):
        # An older checkpoint lacks it. L falls alike on the sample and on all the data.
        baseline = _mean_loss(sample, model) + result.baseline_loss - result.loss
    store.close(result, float(baseline))
    return result


def _losses(tokens: Any, model: Decoder) -> Float[Array, "sequence position-1"]:
    parts = -(-tokens.size // max(_TOKENS_AT_ONCE, tokens.shape[1]))
    rows = np.arange(len(tokens) + -len(tokens) % parts).reshape(parts, -1) % len(tokens)
    losses = jax.lax.map(Partial(token_losses, model), tokens[rows])
    return jnp.where(is_predicted(tokens), jnp.concatenate(losses)[: len(tokens)], 0)


def _mean_loss(tokens: Any, model: Decoder) -> Scalar:
    return _losses(tokens, model).sum() / is_predicted(tokens).sum()


class _Store:
    def __init__(self, path: pathlib.Path, probes: np.ndarray, tokenizer: Any) -> None:
        self._path, self._zarr = path, optional("zarr")
        self._probes, self._tokenizer = probes, tokenizer

    def open(
        self, schedule: Schedule, num_chains: int, run: str | None, reached: Sequence[int]
    ) -> bool:
        names = (run, upgrade.store_run(run, self._probes)) if run else ()
        is_ours = _attributes(self._path).get("run") in names
        if not is_ours and self._path.exists() and (self._path.is_file() or os.listdir(self._path)):
            raise FileExistsError(f"{self._path} exists, and is not this run's. Name a new path.")
        if not (is_ours and _has_arrays(self._path)):
            self._create(schedule, num_chains, run)
        self._group = self._zarr.open_group(self._path, mode="r+", use_consolidated=False)
        return _has_draws(self._path, np.searchsorted(schedule.draw_steps, reached).tolist())

    def write(self, chain: int, draw: int, values: dict[str, Any]) -> None:
        # A draw of NaN must leave a file too, or it would count as missing.
        with self._zarr.config.set({"array.write_empty_chunks": True}):
            for name, value in values.items():
                self._group[name][chain, draw] = value

    def close(self, result: LLCResult, baseline: float) -> None:
        for chain in np.flatnonzero(np.isnan(result.per_chain)).tolist():
            for draw in range(self._group["loss"].shape[1]):
                self.write(chain, draw, dict.fromkeys(_AXES, np.nan))
        self._add_weights(
            np.asarray(result.step_weights)[:, result.kept_steps[:: result.settings["thin"]]]
        )
        numbers = {name: float(getattr(result, name)) for name in ("nbeta", "localization")}
        numbers |= {name: float(getattr(result, name)) for name in ("llc", "raw_llc", "stderr")}
        numbers |= {"baseline": baseline}
        verdict = {"complete": 1, "ok": int(result.ok), "message": result.message}
        verdict |= {"measured_from": result.settings["baseline"], "relative": int(result.relative)}
        self._group.attrs.update(netcdf_attributes(dict(result.settings) | numbers | verdict))
        self._zarr.consolidate_metadata(self._path)

    def _add_weights(self, weights: np.ndarray) -> None:
        """A coordinate of both arrays: the time that each draw's step covers."""
        axes = {"_ARRAY_DIMENSIONS": _AXES["loss"]}
        options = {"attributes": axes, "fill_value": np.nan, "overwrite": True}
        self._group.create_array("weight", data=weights, **options)
        for name in _AXES:
            self._group[name].attrs["coordinates"] = "weight"

    def _create(self, schedule: Schedule, num_chains: int, run: str | None) -> None:
        import xarray  # slow to import

        ids, steps = self._probes[:, 1:], np.array(schedule.draw_steps)
        texts = token_texts(ids, self._tokenizer)
        axes = {"chain": np.arange(num_chains), "draw": np.arange(len(steps))}
        axes |= {"sequence": np.arange(len(ids)), "position": np.arange(ids.shape[1]) + 1}
        where = ("sequence", "position")
        labelled = {"step": ("draw", steps), "token": (where, texts), "token_id": (where, ids)}
        attributes = {"format_version": FORMAT_VERSION, "library_version": VERSION}
        empty = xarray.Dataset({}, axes | labelled, attributes | {"run": run or "", "complete": 0})
        with replace_folder(self._path) as partial:
            empty.to_zarr(partial, mode="w", zarr_format=2)
            group = self._zarr.open_group(partial, mode="r+", use_consolidated=False)
            for name, dimensions in _AXES.items():
                shape = tuple(len(axes[axis]) for axis in dimensions)
                group.create_array(
                    name,
                    shape=shape,
                    chunks=(1, _DRAWS_PER_CHUNK[name], *shape[2:]),
                    dtype="float32",
                    fill_value=np.nan,
                    attributes={"_ARRAY_DIMENSIONS": dimensions},
                )
            self._zarr.consolidate_metadata(partial)


def token_texts(ids: np.ndarray, tokenizer: Any) -> np.ndarray:
    """Empty at padding."""
    labels = {i: tokenizer.decode([i], False) for i in np.unique(ids[ids != PADDING]).tolist()}
    return np.array([[labels.get(i, "") for i in row] for row in ids.tolist()], object)


def is_complete(path: pathlib.Path) -> bool:
    """Whether the store's run has ended, and none of its draws has been lost since."""
    if not (_attributes(path).get("complete") and _has_arrays(path)):
        return False
    chains, draws = json.loads((path / "loss" / ".zarray").read_bytes())["shape"]
    summary = json.loads((path / ".zmetadata").read_bytes())  # it is written last, and read first
    return summary["metadata"][".zattrs"]["complete"] and _has_draws(path, [draws] * chains)


def _attributes(path: pathlib.Path) -> dict[str, Any]:
    return json.loads((path / ".zattrs").read_bytes()) if (path / ".zattrs").exists() else {}


def _has_arrays(path: pathlib.Path) -> bool:
    files = [".zgroup", ".zmetadata", *(f"{name}/.zarray" for name in (*_AXES, "token"))]
    return all((path / file).exists() for file in files)


def _has_draws(path: pathlib.Path, counts: Sequence[int]) -> bool:
    """The first so many of each chain."""
    return all(
        (path / name / f"{chain}.{chunk}{'.0' * (len(_AXES[name]) - 2)}").exists()
        for name, size in _DRAWS_PER_CHUNK.items()
        for chain, count in enumerate(counts)
        for chunk in range(-(-count // size))
    )
