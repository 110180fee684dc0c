"""Putting off Ctrl-C and SIGTERM until work can be saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def deferred() -> Iterator[list[int]]:
    """Gives the signals that have come. They act on leaving, or as soon as a second one comes."""
    is_main = threading.current_thread() is threading.main_thread()  # no other may handle signals
    before = {kind: signal.getsignal(kind) for kind in (signal.SIGINT, signal.SIGTERM) if is_main}
    before = {kind: old for kind, old in before.items() if old not in (None, signal.SIG_IGN)}
    caught: list[int] = []

    def restore() -> None:
        for kind, old in before.items():
            signal.signal(kind, old)

    def note(kind: int, frame: Any) -> None:
        caught.append(kind)
        restore()

    for kind in before:
        signal.signal(kind, note)
    try:
        yield caught
    finally:
        restore()
        if caught:
            signal.raise_signal(caught[0])
