"""Text, JSON lines or tokens as sequences of one length."""

import array
import functools
import itertools
import os
import pathlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Int

from simplicity_jax._src.core.checks import check_count, check_size
from simplicity_jax._src.lm.decoder import PADDING, is_predicted
from simplicity_jax._src.lm.documents import Ids, read_documents, token_rows
from simplicity_jax._src.lm.hub import Source, load_tokenizer, special_token
from simplicity_jax._src.lm.tokenizing import leading_tokens, tokenize


def sequences(
    source: Source | ArrayLike,
    tokenizer: Source | None = None,
    *,
    length: int = 128,
    revision: str | None = None,
    start_token: bool | None = None,
    pack: bool = False,
) -> Int[np.ndarray, "sequence length"]:
    """Tokens for `loss` and `token_losses`. Each document is cut up, and its end padded with -1.

    Args:
      source: a UTF-8 text file, which is one document; a .jsonl or .json file of records, each a
        string, a list of tokens, or an object with "text" or "input_ids", less what its
        "attention_mask" or "labels" mark as padding; or tokens, as an array or a .npy file, with
        one document or one in each row.
      tokenizer: for text, the name or folder of the model whose `tokenizer.json` to use.
      length: tokens per sequence.
      revision: of the tokenizer, on the hub.
      start_token: begin every row with the model's start token, which counts towards `length`.
        By default, text gets it if its tokenizer adds one, since the model was trained so.
      pack: join the documents with the model's end token, and drop what is left after the last
        full row. With either option True, the tokenizer adds no special tokens of its own.

    Example:
      >>> sj.lm.sequences(jnp.arange(7), length=4).tolist()
      [[0, 1, 2, 3], [4, 5, 6, -1]]
    """
    check_size(20, length=check_count("length", length, minimum=2))
    for option, value in {"start_token": start_token, "pack": pack}.items():
        if not isinstance(value, bool | np.bool_ | None):
            raise TypeError(f"{option} must be True or False; got {value!r}.")
        if value and tokenizer is None:
            raise ValueError(f"{option} needs tokenizer, the model that names its special tokens.")
    start = [special_token(tokenizer, revision, "bos")] if tokenizer and start_token else []
    if isinstance(source, str | os.PathLike):
        name, documents = str(source), read_documents(pathlib.Path(source).expanduser())
    else:
        name, documents = "The array", token_rows(source, "source")

    @functools.cache
    def loaded() -> Any:
        if tokenizer is None:
            raise ValueError(f"{name} holds text. Pass tokenizer, a model's name or folder.")
        return load_tokenizer(tokenizer, revision)

    head = list(itertools.islice(documents := iter(documents), 1))
    if start_token is None and head and isinstance(head[0], str):
        start = leading_tokens(loaded())[:1]

    def tokenized() -> Iterator[Ids]:
        as_given = not (start_token or pack)
        for document in itertools.chain(head, documents):
            if isinstance(document, str):
                document = tokenize(loaded(), document, special=as_given)
            if not as_given:
                document = document[document != PADDING]
            yield document[1:] if start and document[:1].tolist() == start else document

    pieces, width = tokenized(), length - len(start)
    if tokenizer and pack:
        pieces = _packed(pieces, special_token(tokenizer, revision, "eos"), width)
    tokens = array.array("i")  # it grows in place, so no token is held twice
    for piece in pieces:
        count = -(-len(piece) // width)
        check_size(32, tokens=len(tokens) + count * length)
        padded = np.pad(piece, (0, -len(piece) % width), constant_values=PADDING)
        rows = padded.reshape(count, width)
        rows = np.insert(rows, 0, start, axis=1) if start else rows
        tokens.frombytes(rows[is_predicted(rows).any(1)].tobytes())
    if not tokens:
        raise ValueError(f"{name} is empty: it has no two tokens in a row. Use more text.")
    return np.frombuffer(tokens, np.int32).reshape(-1, length)


def _packed(documents: Iterable[Ids], separator: int, width: int) -> Iterator[Ids]:
    """The joined documents, in pieces of whole rows. Text that fills no row is kept."""
    left, filled, real = array.array("i"), False, False
    for i, document in enumerate(documents):
        left.extend([separator] if i else [])
        left.frombytes(document.tobytes())
        real |= len(document) > 0
        if real and (whole := len(left) // width * width):
            yield np.array(left[:whole], np.int32)
            left, filled = left[whole:], True
    if real and not filled:
        yield np.array(left, np.int32)
