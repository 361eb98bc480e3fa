"""Writes to a descriptor from a thread, so that no reader can block the event loop."""

import math
import os
import select
import threading
import time
from collections import deque
from typing import NamedTuple

from batchgang_runtime.model.tags import MAIN, WARNING

_BACKLOG_BYTES = 1024 * 1024
_PIECE_BYTES = 4096  # atomic on a Linux pipe, and small enough to see a slow reader's progress


class _Entry(NamedTuple):
    lines: bytes
    essential: bool
    at: float


class Writer:
    """A slow reader slows the ranks (`congested`) and loses nothing.

    One that reads nothing for `stall_s` must not hold the job up, so from then on what does not
    fit in the backlog is dropped and counted. So it is once the reader is `lag_s` behind. Our own
    `essential` lines are never dropped.
    """

    def __init__(self, fd: int, stall_s: float) -> None:
        self.stall_s = stall_s
        self.lag_s = math.inf
        self._fd = fd
        self._queue: deque[_Entry] = deque()
        self._written_of_first = 0
        self._backlog = 0
        self._dropped_lines = 0
        self._progressed_at = time.monotonic()
        self._closed = False
        self._changed = threading.Condition()
        threading.Thread(target=self._run, daemon=True).start()

    @property
    def congested(self) -> bool:
        return self._backlog >= _BACKLOG_BYTES and not self._is_given_up()

    @property
    def stalled(self) -> bool:
        return self._backlog > 0 and time.monotonic() - self._progressed_at > self.stall_s

    @property
    def drained(self) -> bool:
        return self._backlog == 0

    def write(self, lines: bytes, *, essential: bool = False) -> None:
        with self._changed:
            if self._closed or not lines:
                return
            if not essential and self._backlog >= _BACKLOG_BYTES and self._is_given_up():
                self._dropped_lines += lines.count(b"\n")
                return
            if not self._backlog:
                self._progressed_at = time.monotonic()
            self._admit_drops()
            self._append(lines, essential)

    def drop_backlog(self) -> None:
        """Lets the essential lines out next."""
        with self._changed:
            if not self._queue:
                return
            # The thread is writing from the first entry: cut it at the end of a line.
            (first, essential, at), *rest = self._queue
            end = first.find(b"\n", self._written_of_first + _PIECE_BYTES) + 1
            if end and not essential:
                rest.insert(0, _Entry(first[end:], False, at))
                first = first[:end]
            self._dropped_lines += sum(lines.count(b"\n") for lines, keep, _ in rest if not keep)
            self._queue = deque([_Entry(first, essential, at)])
            self._backlog = len(first) - self._written_of_first
            self._admit_drops()
            for lines, keep, _ in rest:
                if keep:
                    self._append(lines, True)

    def _is_given_up(self) -> bool:
        with self._changed:
            lagging = bool(self._queue) and time.monotonic() - self._queue[0].at > self.lag_s
        return lagging or self.stalled

    def _admit_drops(self) -> None:
        if self._dropped_lines:
            notice = f"{MAIN}{WARNING}dropped {self._dropped_lines} lines of output"
            self._dropped_lines = 0
            self._append(f"{notice} that were not read in time\n".encode(), True)

    def _append(self, lines: bytes, essential: bool) -> None:
        self._queue.append(_Entry(lines, essential, time.monotonic()))
        self._backlog += len(lines)
        self._changed.notify()

    def _run(self) -> None:
        while not self._closed:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                start = self._written_of_first
                piece = self._queue[0].lines[start : start + _PIECE_BYTES]
            self._advance(self._write(piece[: piece.rfind(b"\n") + 1] or piece))

    def _write(self, piece: bytes) -> int | None:
        try:
            return os.write(self._fd, piece)
        except BlockingIOError:  # whoever shares the descriptor made it non-blocking
            select.select([], [self._fd], [], 1)
            return 0
        except OSError:  # a closed pipe or a full disk is no reason to lose the job
            return None

    def _advance(self, written: int | None) -> None:
        with self._changed:
            if written is None:
                self._closed = True
                self._queue.clear()
                self._backlog = 0
            elif written:
                self._progressed_at = time.monotonic()
                self._backlog -= written
                self._written_of_first += written
                if self._written_of_first == len(self._queue[0].lines):
                    self._queue.popleft()
                    self._written_of_first = 0
                if not self._queue:
                    self._admit_drops()
