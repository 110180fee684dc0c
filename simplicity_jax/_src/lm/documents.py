"""The documents of a text file, of JSON records or of an array, one at a time."""

import json
import pathlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Int

from simplicity_jax._src.core.checks import check_size
from simplicity_jax._src.lm.decoder import PADDING

Ids = Int[np.ndarray, " token"]
Document = str | Ids

_JSON = (".jsonl", ".jsonlines", ".jl", ".ndjson", ".json")
_TABLES = (".csv", ".tsv", ".parquet", ".arrow", ".feather", ".xlsx")
_ARCHIVES = (".gz", ".bz2", ".xz", ".zst", ".zip", ".npz")
_TEXT_BITS, _FILE_BITS = 25, 30  # of what is held whole, and of a file of many documents
_STARTS_AS_RECORD = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_UNSCORED = -100  # transformers' label for a token that the loss leaves out


def read_documents(path: pathlib.Path) -> Iterator[Document]:
    suffix, size = path.suffix.lower(), path.stat().st_size
    if suffix in _TABLES:
        raise ValueError(
            f'{path} is a table, and {suffix} is not read. Save it as .jsonl with a column "text", '
            'as pandas does with to_json(path, orient="records", lines=True).'
        )
    if suffix in _ARCHIVES:
        raise ValueError(f"{path} is an archive, and {suffix} is not read. Unpack it.")
    if size > 2 ** (bits := _FILE_BITS if suffix in (".npy", *_JSON) else _TEXT_BITS):
        raise ValueError(f"{path} is past the limit of {2**bits >> 20} MiB. Use a part of it.")
    try:
        if suffix == ".npy":
            yield from token_rows(_read_array(path), str(path))
        elif suffix in _JSON:
            for where, record in _records(path, suffix == ".json" and size <= 2**_TEXT_BITS):
                yield from _documents(record, where)
        elif (text := _read_prose(path)).strip():
            yield text
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as that.") from error


def token_rows(given: Any, name: str) -> Iterator[Ids]:
    """Of one document, or of one in each row."""
    if isinstance(given, list | tuple) and given and np.ndim(given[0]):  # of any lengths
        for document in given:
            yield from token_rows(document, name)
        return
    tokens = np.asarray(given)
    if tokens.ndim not in (1, 2) or (tokens.size and tokens.dtype.kind not in "iu"):
        raise ValueError(
            f"{name} must hold integer tokens; got {tokens.dtype}{list(tokens.shape)}."
        )
    if tokens.size and not PADDING <= int(tokens.min()) <= int(tokens.max()) < 2**31:
        raise ValueError(f"{name} must hold tokens from 0 up, and {PADDING} for padding.")
    yield from np.atleast_2d(tokens).astype(np.int32, copy=False)


def _read_array(path: pathlib.Path) -> Any:
    try:
        return np.load(path)
    except (ValueError, EOFError) as error:
        raise ValueError(f"{path} is not an array of tokens. Save it as that.") from error


def _read_prose(path: pathlib.Path) -> str:
    text = path.read_text("utf-8-sig")
    if "\0" in text:
        raise ValueError(f"{path} holds zero bytes, so it is not UTF-8 text. Save it as that.")
    if _STARTS_AS_RECORD.match(text):
        raise ValueError(
            f"{path} starts with a JSON record, but is named as plain text. End its name in "
            ".jsonl, or in .json if it is one list."
        )
    return text


def _records(path: pathlib.Path, may_be_one: bool) -> Iterator[tuple[str, Any]]:
    """Each with the words that say where it is."""
    with path.open(encoding="utf-8-sig") as file:
        if may_be_one and (text := file.read()).strip():
            try:
                whole = json.loads(text)
            except json.JSONDecodeError as error:
                if error.msg != "Extra data":  # which is the second of several lines
                    raise ValueError(f"{path} is not valid JSON: {error}.") from error
                file.seek(0)
            else:
                for number, record in enumerate(whole if _is_nested(whole) else [whole], 1):
                    yield f"Record {number} of {path}", record
        for number, line in enumerate(file, 1):
            where = f"Line {number} of {path}"
            check_size(_TEXT_BITS, **{where: len(line)})
            if line.strip():
                try:
                    yield where, json.loads(line)
                except json.JSONDecodeError as error:
                    raise ValueError(
                        f"{where} is not one whole JSON record: {error.msg} at column "
                        f"{error.colno}. Write one on each line."
                    ) from error


def _is_nested(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], str | list | dict)


def _documents(record: Any, where: str) -> Iterator[Document]:
    if _is_nested(record):
        for item in record:
            yield from _documents(item, where)
    elif isinstance(record, list):
        yield _ids(record, where)
    elif isinstance(record, str):
        try:
            record.encode()
        except UnicodeEncodeError as error:  # valid JSON, and no text
            raise ValueError(f"{where} holds half of a surrogate pair. Remove it.") from error
        yield record
    elif not isinstance(record, dict) or record.get("text") is record.get("input_ids") is None:
        raise ValueError(
            f'{where} must be a string, a list of tokens, or an object with "text" or '
            f'"input_ids"; got {json.dumps(record):.60}.'
        )
    elif record.get("input_ids") is None or not (record.get("text") is None or _labels(record)):
        yield from _documents(record["text"], f'{where}, in "text",')
    elif _is_nested(rows := record["input_ids"]):  # a whole batch, as a tokenizer gives it
        fields = {name: x for name, x in record.items() if _is_nested(x) and len(x) == len(rows)}
        for i in range(len(rows)):
            yield _unpadded({name: x[i] for name, x in fields.items()}, where)
    else:
        yield _unpadded(record, where)


def _ids(given: Any, where: str) -> Ids:
    if not isinstance(given, list) or not all(type(token) is int for token in given):
        raise ValueError(f"{where} must hold integer tokens; got {json.dumps(given):.60}.")
    return next(token_rows(given, where))


def _labels(record: dict[str, Any]) -> list[Any] | None:
    """Those of each token. A single one is a document's class."""
    return labels if isinstance(labels := record.get("labels"), list) else None


def _unpadded(record: dict[str, Any], where: str) -> Ids:
    """The tokens that "attention_mask" and "labels" leave to be scored."""
    ids, mask = _ids(record["input_ids"], where), record.get("attention_mask")
    real = ids != PADDING
    if mask is not None:
        if (
            not isinstance(mask, list)
            or len(mask) != len(ids)
            or any(x not in (0, 1) for x in mask)
        ):
            raise ValueError(f'{where} must have a 0 or 1 in "attention_mask" for each token.')
        real &= np.array(mask, bool)
    if (labels := _labels(record)) is not None:
        if len(labels) != len(ids) or any(
            x and label not in (token, _UNSCORED)
            for x, label, token in zip(real.tolist(), labels, ids.tolist(), strict=True)
        ):
            raise ValueError(
                f'{where} has "labels" that are neither its "input_ids" nor {_UNSCORED}. Each '
                'token is predicted from those before it, so remove "labels".'
            )
        scored = real & np.array([label != _UNSCORED for label in labels], bool)
        if not scored.any():
            return ids[:0]
        first, last = np.flatnonzero(scored)[[0, -1]]
        real[last + 1 :] = False
        if mask is None and first > 1 and np.ptp(ids[:first]) == 0:  # padding on the left
            real[:first] = False
        # A first token is never scored, whatever its label.
        if (real & ~scored)[real.argmax() + 1 :].any():
            raise ValueError(
                f'{where} has "labels" of {_UNSCORED} at tokens that are no padding, such as a '
                'prompt. Every real token is scored here; to accept that, remove "labels".'
            )
    kept = np.flatnonzero(real)
    return np.where(real, ids, PADDING)[kept[0] : kept[-1] + 1] if len(kept) else ids[:0]
