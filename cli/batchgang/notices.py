"""Prints notices and transfer progress to standard error, leaving standard output to the job."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.filesize import decimal

from batchgang_runtime.model import tags

_FIRST_PROGRESS_S = 1.0
_REDRAW_S = 0.2
_PROGRESS_LINE_S = 10.0  # where lines cannot be redrawn, as in a CI log


class Notices:
    """Writes each notice to standard error, or to `logger` if one is given."""

    def __init__(self, logger: logging.Logger | None = None) -> None:
        self._logger = logger
        self._redraws = logger is None and sys.stderr.isatty()

    def say(self, text: str) -> None:
        if self._logger:
            self._logger.info(text)
        else:
            print(tags.MAIN + text, file=sys.stderr, flush=True)

    def warn(self, text: str) -> None:
        if self._logger:
            self._logger.warning(text)
        else:
            self.say(tags.WARNING + text)

    @contextmanager
    def progress(self, doing: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
        """Yields a thread-safe callback that adds bytes done. The first second shows nothing."""
        lock, done, due = threading.Lock(), 0, time.monotonic() + _FIRST_PROGRESS_S

        def advance(more_bytes: int) -> None:
            nonlocal done, due
            with lock:
                done += more_bytes
                if time.monotonic() < due:
                    return
                due = time.monotonic() + (_REDRAW_S if self._redraws else _PROGRESS_LINE_S)
                text = f"{doing}: {decimal(min(done, total_bytes))} of {decimal(total_bytes)}"
                if self._redraws:
                    _redraw(tags.MAIN + text)
                else:
                    self.say(text)

        try:
            yield advance
        finally:
            if self._redraws:
                _redraw("")


def _redraw(line: str) -> None:
    print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
