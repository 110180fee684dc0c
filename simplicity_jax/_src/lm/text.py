"""Text, JSON lines or tokens as sequences of one length."""

import array
import os
import pathlib

import numpy as np
from jaxtyping import ArrayLike, Int

from simplicity_jax._src.core.checks import check_count, check_size
from simplicity_jax._src.lm.decoder import PADDING, is_predicted
from simplicity_jax._src.lm.documents import read_documents, token_rows
from simplicity_jax._src.lm.hub import Source, load_tokenizer
from simplicity_jax._src.lm.tokenizing import tokenize


def sequences(
    source: Source | ArrayLike,
    tokenizer: Source | None = None,
    *,
    length: int = 128,
    revision: str | None = None,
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

    Example:
      >>> sj.lm.sequences(jnp.arange(7), length=4).tolist()
      [[0, 1, 2, 3], [4, 5, 6, -1]]
    """
    check_size(20, length=check_count("length", length, minimum=2))
    if isinstance(source, str | os.PathLike):
        name, documents = str(source), read_documents(pathlib.Path(source).expanduser())
    else:
        name, documents = "The array", token_rows(source, "source")
    tokens, loaded = array.array("i"), None  # it grows in place, so no token is held twice
    for document in documents:
        if isinstance(document, str):
            if tokenizer is None:
                raise ValueError(f"{name} holds text. Pass tokenizer, a model's name or folder.")
            loaded = loaded or load_tokenizer(tokenizer, revision)
            document = tokenize(loaded, document)
        padding = -len(document) % length
        check_size(32, tokens=len(tokens) + len(document) + padding)
        rows = np.pad(document, (0, padding), constant_values=PADDING).reshape(-1, length)
        tokens.frombytes(rows[is_predicted(rows).any(1)].tobytes())
    if not tokens:
        raise ValueError(f"{name} is empty: it has no two tokens in a row. Use more text.")
    return np.frombuffer(tokens, np.int32).reshape(-1, length)
