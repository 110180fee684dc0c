"""A bar that shows from a call's first seconds, compiling included."""

import contextlib
import threading
from collections.abc import Iterator

import jax
from tqdm.auto import tqdm

_DELAY = 3  # seconds


@contextlib.contextmanager
def progress_bar(total: int, shown: bool) -> Iterator[tqdm]:
    hidden = not shown or jax.process_index() > 0
    options = {
        "delay": _DELAY,
        "mininterval": 1,
        "leave": False,
        "postfix": "compiling and preparing",
    }
    with tqdm(total=total, desc="LLC", unit="step", disable=hidden, **options) as bar:
        # Nothing else updates the bar until the first steps have compiled.
        (reveal := threading.Timer(_DELAY + 0.1, bar.update, [0])).start()
        try:
            yield bar
        finally:
            reveal.cancel()
