"""Text, JSON lines or tokens as sequences of one length."""

import json
import os
import pathlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Int

from simplicity_jax._src.core.checks import check_count, check_size
from simplicity_jax._src.lm.decoder import PADDING, is_predicted
from simplicity_jax._src.lm.hub import Source, load_tokenizer

_JSON_LINES = (".jsonl", ".ndjson", ".json")
_TEXT_BITS, _FILE_BITS = 25, 30  # a tokenizer holds about a hundred bytes for each one of a text


def sequences(
    source: Source | ArrayLike,
    tokenizer: Source | None = None,
    *,
    length: int = 128,
    revision: str | None = None,
) -> Int[np.ndarray, "sequence length"]:
    """Tokens for `loss` and `token_losses`. Each document is cut up, and its end padded with -1.

    Args:
      source: a UTF-8 text file, which is one document; a .jsonl file with one on each line, as a
        string, as a list of tokens, or under "text" or "input_ids"; or tokens, as an array or a
        .npy file, with one document or one in each row.
      tokenizer: for text, the name or folder of the model whose `tokenizer.json` to use.
      length: tokens per sequence. The source must fill at least one, and give at least two.
      revision: of the tokenizer, on the hub.

    Example:
      >>> sj.lm.sequences(jnp.arange(7), length=4).tolist()
      [[0, 1, 2, 3], [4, 5, 6, -1]]
    """
    check_size(20, length=check_count("length", length, minimum=2))
    if isinstance(source, str | os.PathLike):
        name, documents = str(source), list(_read(pathlib.Path(source).expanduser()))
    else:
        name, documents = "The array", _rows(source, "source")
    if any(isinstance(document, str) for document in documents):
        if tokenizer is None:
            raise ValueError(f"{name} holds text. Pass tokenizer, a model's name or folder.")
        encode = load_tokenizer(tokenizer, revision).encode
        documents = [np.array(encode(x).ids, int) if isinstance(x, str) else x for x in documents]
    check_size(32, tokens=sum(len(x) + -len(x) % length for x in documents))
    padded = [np.pad(x, (0, -len(x) % length), constant_values=PADDING) for x in documents]
    rows = np.concatenate([np.zeros(0, int), *padded]).astype(np.int32).reshape(-1, length)
    rows = rows[is_predicted(rows).any(1)]
    if (count := np.sum(rows != PADDING)) < length or len(rows) < 2:
        raise ValueError(
            f"{name} is {'too short' if count else 'empty'}: its {count} tokens do not make two "
            f"sequences of length {length}. Use more text, or a smaller length."
        )
    return rows  # type: ignore[no-any-return]


def _read(path: pathlib.Path) -> Iterator[Any]:
    suffix = path.suffix.lower()
    bits = _FILE_BITS if suffix in (".npy", *_JSON_LINES) else _TEXT_BITS
    if path.stat().st_size > 2**bits:
        raise ValueError(f"{path} is past the limit of {2**bits >> 20} MiB. Use a part of it.")
    try:
        content = np.load(path) if suffix == ".npy" else path.read_text("utf-8-sig")
    except (ValueError, EOFError) as error:
        kind = "an array of tokens" if suffix == ".npy" else "UTF-8 text"
        raise ValueError(f"{path} is not {kind}. Save it as that.") from error
    if suffix == ".npy":
        yield from _rows(content, str(path))
    elif suffix in _JSON_LINES:
        for number, line in enumerate(content.split("\n"), 1):
            if line.strip():
                yield from _documents(line, f"Line {number} of {path}")
    elif "\0" in content:
        raise ValueError(f"{path} holds zero bytes, so it is not UTF-8 text. Save it as that.")
    elif content.strip():
        yield content


def _documents(line: str, where: str) -> list[Any]:
    check_size(_TEXT_BITS, **{where: len(line)})
    try:
        found = json.loads(line)
        if isinstance(found, dict):
            found = found["text" if "text" in found else "input_ids"]
        if isinstance(found, str):
            found.encode()  # half of a surrogate pair is valid JSON, and no text
    except (ValueError, KeyError) as error:
        raise ValueError(
            f'{where} must be JSON: a string, a list of tokens, or an object with "text" or '
            '"input_ids".'
        ) from error
    return [found] if isinstance(found, str) else _rows(found, where)


def _rows(given: Any, name: str) -> list[Any]:
    if isinstance(given, list | tuple) and given and np.ndim(given[0]):  # of any lengths
        return [row for document in given for row in _rows(document, name)]
    tokens = np.asarray(given)
    if tokens.ndim not in (1, 2) or (tokens.size and tokens.dtype.kind not in "iu"):
        raise ValueError(
            f"{name} must hold integer tokens; got {tokens.dtype}{list(tokens.shape)}."
        )
    if tokens.size and not PADDING <= int(tokens.min()) <= int(tokens.max()) < 2**31:
        raise ValueError(f"{name} must hold tokens from 0 up, and {PADDING} for padding.")
    return list(np.atleast_2d(tokens).astype(int))
