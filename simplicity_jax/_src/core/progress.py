"""The one progress bar. It ticks through loading and compiling too."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

import jax
from tqdm.auto import tqdm

_DELAY, _TICK = 3, 1  # seconds


class Bar:
    """Made with no arguments, it shows nothing."""

    def __init__(self) -> None:
        self._phase, self._done, self._total, self._end = "", 0, 0, 0.0

    def begin(self, phase: str) -> None:
        self._phase = phase

    def count(self, done: int, total: int = 0) -> None:
        """A `total` of 0 is not known."""
        self._done, self._total = int(done), int(total)

    def expect(self, seconds: float) -> None:
        """That much is left from now."""
        self._end = time.monotonic() + seconds

    def draw(self, drawn: tqdm) -> None:
        left = self._end - time.monotonic()
        notes = [self._phase, f"{tqdm.format_interval(left)} left" if left > 0 else ""]
        drawn.n, drawn.total = self._done, self._total or None
        counted = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}" if self._total else "{n_fmt}"
        drawn.bar_format = "{desc}: " + counted + " {unit} [{elapsed}{postfix}]"
        drawn.set_postfix_str(", ".join(filter(None, notes)), refresh=False)
        drawn.update(0)


@contextlib.contextmanager
def progress_bar(title: str, unit: str, shown: bool) -> Iterator[Bar]:
    """It appears after three seconds, and only on a terminal or in a notebook."""
    bar, is_over = Bar(), threading.Event()
    if not shown or jax.process_index() > 0:
        yield bar
        return
    options = {"delay": _DELAY, "miniters": 0, "leave": False, "disable": None}
    with tqdm(desc=title, unit=unit, total=1, **options) as drawn:

        def keep_ticking() -> None:
            while not is_over.wait(_TICK):
                bar.draw(drawn)

        (clock := threading.Thread(target=keep_ticking, daemon=True)).start()
        try:
            yield bar
        finally:
            is_over.set()
            clock.join()


def say(line: str, is_result: bool = False) -> None:
    """Prints above the bar."""
    tqdm.write(line, sys.stdout if is_result else sys.stderr)
