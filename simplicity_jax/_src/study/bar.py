"""A study's one progress bar, which ticks through loading, calibrating and compiling too."""

import contextlib
import threading
import time
from collections.abc import Iterator

from tqdm.auto import tqdm

_DELAY = 3  # seconds
_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} cells [{elapsed}{postfix}]"


class Bar:
    def __init__(self, bar: tqdm) -> None:
        self._bar, self._phase, self._end = bar, "", 0.0

    def begin(self, phase: str) -> None:
        self._phase = phase

    def count(self, done: int, total: int) -> None:
        self._bar.n, self._bar.total = done, total

    def expect(self, seconds: float) -> None:
        """That much is left from now."""
        self._end = time.monotonic() + seconds

    def tick(self) -> None:
        left = self._end - time.monotonic()
        notes = [self._phase, f"{tqdm.format_interval(left)} left" if left > 0 else ""]
        self._bar.set_postfix_str(", ".join(filter(None, notes)), refresh=False)
        self._bar.update(0)


@contextlib.contextmanager
def study_bar(shown: bool) -> Iterator[Bar]:
    options = {"delay": _DELAY, "miniters": 0, "leave": False, "bar_format": _FORMAT}
    with tqdm(total=1, desc="Study", disable=not shown, **options) as drawn:
        bar, is_over = Bar(drawn), threading.Event()

        def keep_ticking() -> None:
            while not is_over.wait(1):
                bar.tick()

        (clock := threading.Thread(target=keep_ticking, daemon=True)).start()
        try:
            yield bar
        finally:
            is_over.set()
            clock.join()
