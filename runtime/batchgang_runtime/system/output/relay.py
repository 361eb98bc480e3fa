"""Reads one pipe of a child process and passes whole lines on."""

import asyncio
import os
from collections.abc import Callable

from batchgang_runtime.system.output.lines import MAX_LINE_BYTES, LineSplitter

_READ_BYTES = 64 * 1024
_LARGEST_PIPE_BYTES = 1024 * 1024
_PROGRESS_INTERVAL_S = 1.0
_CONGESTION_POLL_S = 0.005


class Relay:
    """Owns `fd`. While `congested()` it does not read, which makes the writing process wait."""

    def __init__(
        self,
        fd: int,
        deliver: Callable[[bytes], None],
        congested: Callable[[], bool] = bool,
        line_limit: int = MAX_LINE_BYTES,
    ) -> None:
        self._fd = fd
        self._deliver = deliver
        self._congested = congested
        self._splitter = LineSplitter(line_limit)
        self._loop = asyncio.get_running_loop()
        self._progress_due = False
        self._closed = False
        os.set_blocking(fd, False)
        self._resume()

    def catch_up(self) -> None:
        """Delivers all that has been written so far.

        It cannot wait for the end of the stream: a grandchild may hold the pipe open for ever.
        """
        for _ in range(_LARGEST_PIPE_BYTES // _READ_BYTES):
            if self._closed or not self._read():
                break
        self._pass_on(self._splitter.finish())

    def close(self) -> None:
        self.catch_up()
        self._end()

    def _resume(self) -> None:
        if self._closed:
            return
        if self._congested():
            self._loop.call_later(_CONGESTION_POLL_S, self._resume)
        else:
            self._loop.add_reader(self._fd, self._on_readable)

    def _on_readable(self) -> None:
        if self._read() and self._congested():
            self._loop.remove_reader(self._fd)
            self._resume()

    def _read(self) -> bool:
        try:
            data = os.read(self._fd, _READ_BYTES)
        except BlockingIOError:
            return False
        if not data:
            self._pass_on(self._splitter.finish())
            self._end()
            return False
        self._pass_on(self._splitter.feed(data))
        if self._splitter.is_redrawing and not self._progress_due:
            self._progress_due = True
            self._loop.call_later(_PROGRESS_INTERVAL_S, self._show_progress)
        return True

    def _show_progress(self) -> None:
        self._progress_due = False
        self._pass_on(self._splitter.progress())

    def _pass_on(self, lines: bytes) -> None:
        if lines:
            self._deliver(lines)

    def _end(self) -> None:
        if not self._closed:
            self._closed = True
            self._loop.remove_reader(self._fd)
            os.close(self._fd)
