"""This process's standard output and error: the ranks' lines, and our own on standard error."""

import asyncio
import math
import os
import time
from collections.abc import Callable, Mapping

from batchgang_runtime.model import tags
from batchgang_runtime.system.output.lines import tagged
from batchgang_runtime.system.output.writer import Writer

STDOUT, STDERR = 1, 2

WAIT_FOR_READER = "BATCHGANG_WAIT_FOR_READER"
_MOST_KEPT_WARNINGS = 100
_STALL_S, _FLUSH_S = 15.0, 60.0
_HURRIED_STALL_S, _HURRIED_FLUSH_S = 2.0, 5.0


class Console:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self.tag = tags.MAIN
        # A reader that passes our lines on, as `local` does, is the one to give up on its own.
        self._patient = environ.get(WAIT_FOR_READER) == "1"
        stall_s, self._flush_s = (math.inf, math.inf) if self._patient else (_STALL_S, _FLUSH_S)
        errors = Writer(STDERR, stall_s)
        # One writer keeps the order of lines where both streams end up in one place.
        shared = os.path.sameopenfile(STDOUT, STDERR)
        self._writers = {STDOUT: errors if shared else Writer(STDOUT, stall_s), STDERR: errors}
        plain = environ.get("NO_COLOR") or environ.get("TERM") == "dumb"
        self._colour = {fd: os.isatty(fd) and not plain for fd in self._writers}
        self.warnings: list[str] = []  # the first of them, for the report
        self.on_warning: Callable[[str], None] = lambda _: None
        self.without_secrets: Callable[[str], str] = str  # our own lines may quote a command
        self._warned: set[str] = set()

    def say(self, text: str, tag: str | None = None) -> None:
        lines = (self.without_secrets(text) + "\n").encode(errors="backslashreplace")
        self.write(STDERR, tagged((tag or self.tag).encode(), lines), essential=True)

    def warn(self, text: str) -> None:
        self.say(tags.WARNING + text)
        self.on_warning(text)
        if len(self.warnings) < _MOST_KEPT_WARNINGS:
            self.warnings.append(text.partition("\n")[0])

    def warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self.warn(text)

    def write(self, fd: int, lines: bytes, *, essential: bool = False) -> None:
        shown = tags.coloured(lines) if self._colour[fd] else lines
        self._writers[fd].write(shown, essential=essential)

    def congested(self, fd: int) -> bool:
        return self._writers[fd].congested

    def hurry(self) -> None:
        """The job is stopping: a reader may no longer use up the ranks' time to save."""
        for writer in self._writers.values():
            writer.lag_s = _HURRIED_STALL_S
            if not self._patient:
                writer.stall_s, self._flush_s = _HURRIED_STALL_S, _HURRIED_FLUSH_S

    async def flush(self) -> None:
        started = time.monotonic()
        writers = set(self._writers.values())
        while time.monotonic() - started < self._flush_s:
            if all(writer.drained or writer.stalled for writer in writers):
                break
            await asyncio.sleep(0.002)
        for writer in writers:
            writer.drop_backlog()
        deadline = time.monotonic() + _HURRIED_STALL_S
        while time.monotonic() < deadline and not all(writer.drained for writer in writers):
            await asyncio.sleep(0.01)


def open_standard_streams() -> None:
    """Fills closed standard descriptors, or a socket would take one and receive our output."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= STDERR:
        pass
    os.close(fd)
