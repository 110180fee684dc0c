"""A long text's tokens, in windows: a tokenizer holds hundreds of bytes for each character."""

import itertools
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

_WINDOW = 2**16  # characters
_OVERLAP = 2**11


class _Encoded(NamedTuple):
    ids: Int[np.ndarray, " token"]
    spans: Int[np.ndarray, "token 2"]  # in the whole text


def tokenize(tokenizer: Any, text: str, special: bool = True) -> Int[np.ndarray, " token"]:
    """The tokens of `tokenizer.encode(text, add_special_tokens=special)`.

    A cut changes the tokens near it, and a window's ends get special tokens. So windows overlap,
    and are joined in the middle of the overlap, where both give the same tokens.
    """
    if len(text) <= _WINDOW:
        return np.array(tokenizer.encode(text, add_special_tokens=special).ids, np.int32)

    def encode(start: int, stop: int) -> _Encoded:
        found = tokenizer.encode(text[start:stop], add_special_tokens=special)
        return _Encoded(np.array(found.ids, np.int32), np.reshape(found.offsets, (-1, 2)) + start)

    parts, start, stop, first = [], 0, _WINDOW, 0  # `first` counts the window's tokens in `parts`
    window = encode(start, stop)
    while stop < len(text):
        following = encode(stop - _OVERLAP, stop + _WINDOW)
        middle = slice(stop - 3 * _OVERLAP // 4, stop - _OVERLAP // 4)
        # How blank space is split can depend on where it ends, however far away.
        if text[middle].strip() and (joint := _joint(window, following, middle)):
            parts.append(window.ids[first : joint[0]])
            window, first, start, stop = following, joint[1], stop - _OVERLAP, stop + _WINDOW
        else:
            stop += stop - start
            window = encode(start, stop)
    return np.concatenate([*parts, window.ids[first:]])


def leading_tokens(tokenizer: Any) -> list[int]:
    """The special tokens that it puts before every text."""
    found = tokenizer.encode("a 1")
    added = itertools.takewhile(lambda owner: owner is None, found.sequence_ids)
    return found.ids[: len(list(added))]  # type: ignore[no-any-return]


def _joint(left: _Encoded, right: _Encoded, middle: slice) -> tuple[int, int] | None:
    """Where the tokens that start in `middle` begin in each, if they are the same."""
    ours, theirs = (
        np.flatnonzero((middle.start <= x.spans[:, 0]) & (x.spans[:, 0] < middle.stop))
        for x in (left, right)
    )
    same = all(np.array_equal(a[ours], b[theirs]) for a, b in zip(left, right, strict=True))
    return (int(ours[0]), int(theirs[0])) if same and len(ours) > 1 else None
