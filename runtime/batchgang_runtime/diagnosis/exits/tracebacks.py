"""Finds Python's tracebacks in a stream of output, in bounded memory."""

import math
import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from batchgang_runtime.model.phrases import shorten

MESSAGE_LINES = 40
_HEADER = "Traceback (most recent call last):"
_QUOTED_HEADER = f"Original {_HEADER}"  # a DataLoader's, of its worker's traceback
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_AT_SHUTDOWN = ("Exception ignored ", "Error in atexit")
_PAUSE_S = 10.0  # what came before one is no part of a traceback's story
_TAIL_BYTES = 16 * 1024
_EXCERPT_BYTES = 48 * 1024
_MOST_LINES_BEFORE = 60
_KEPT_EXCERPTS = 12  # a launcher's 8 workers, and the launcher

_TORCH_PREFIX = re.compile(r"^\[rank\d+\]: ?")
_LOG_LINE = re.compile(r"^(\[rank\d+\]:)?\[?[IWEF]\d{3}|^terminate called")
_CPP_FRAME = re.compile(rb"^(\[rank\d+\]: ?)?frame #\d.*\n", re.MULTILINE)
_IN_FRAMES = re.compile(rb'  File ".*\n(.*    .*\n){0,3}.*\Z')
_NO_TROUBLE = ("StopIteration", "StopAsyncIteration", "ImportError", "ModuleNotFoundError")
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f]")


@dataclass(frozen=True)
class Traceback:
    at: float
    lines: list[str]  # with those that it is chained to, and without torch's prefix
    uncaught: bool  # certainly: torch marks with `[rankN]:` only what reaches the top
    at_shutdown: bool  # raised while Python was shutting down
    before: Sequence[str] = ()  # the output that led up to it, since any other, without torch's log

    @property
    def text(self) -> str:
        return "\n".join(self.lines)

    @property
    def error(self) -> str:
        last = max(at for at, line in enumerate(self.lines) if _is_header(line))
        return _error_after(self.lines, last)

    @property
    def headline(self) -> str:
        """The error, or the one that it only passes on."""
        lines = self.lines
        if quoted := [at for at, line in enumerate(lines) if line == _QUOTED_HEADER]:
            worker = re.search(r" in [^.]+", self.error)
            if original := _error_after(lines, quoted[-1]):
                return original + (f" ({worker[0].strip()})" if worker else "")
        first = _error_after(lines, 0)
        is_chained = any(line.startswith(_CHAINED[0]) for line in lines)
        if is_chained and first != self.error and not first.startswith(_NO_TROUBLE):
            return f"{self.error} (while handling {first})"
        return self.error


class Tail:
    """The end of one stream, and the surroundings of its last few tracebacks."""

    def __init__(self) -> None:
        self._end = bytearray()
        self._excerpts: deque[tuple[float, bytes, bytearray]] = deque(maxlen=_KEPT_EXCERPTS)
        self.written_at = -math.inf

    def add(self, lines: bytes, now: float) -> bool:
        """Returns whether a traceback may begin in these lines."""
        is_after_a_pause, self.written_at = now - self.written_at > _PAUSE_S, now
        if b"frame #" in lines:  # pages of them would push the error out
            lines = _CPP_FRAME.sub(b"", lines)
        first, *pieces = lines.split(_HEADER.encode())
        self._extend(first)
        for piece in pieces[-_KEPT_EXCERPTS:]:
            if not self._end.endswith(b"Original "):
                before = first if is_after_a_pause and piece is pieces[0] else bytes(self._end)
                self._excerpts.append((now, before[-_TAIL_BYTES:], bytearray()))
            self._extend(_HEADER.encode() + piece)
        return bool(pieces)

    def tracebacks(self) -> list[Traceback]:
        found: list[Traceback] = []
        for at, before, after in self._excerpts:
            if traceback := last_traceback(before + after, at):
                if found and found[-1].lines[-1].startswith(_CHAINED):
                    found.pop()  # it was a link of this one's chain
                found.append(traceback)
        return found

    def last_lines(self) -> list[str]:
        return plain_lines(self._end)

    def _extend(self, data: bytes) -> None:
        if self._excerpts and len(after := self._excerpts[-1][2]) < _EXCERPT_BYTES:
            after += data
            # A long traceback loses its middle. Other output is cut off once there is enough.
            while len(after) >= _EXCERPT_BYTES and _IN_FRAMES.search(
                after[:_EXCERPT_BYTES][-2000:]
            ):
                third = _EXCERPT_BYTES // 3
                del after[after.find(b"\n", third) : after.find(b"\n", 2 * third)]
            del after[_EXCERPT_BYTES:]
        self._end += data[-_TAIL_BYTES:]
        del self._end[:-_TAIL_BYTES]


def last_traceback(output: bytes, at: float) -> Traceback | None:
    lines = plain_lines(output)
    bare = [_TORCH_PREFIX.sub("", line) for line in lines]
    headers = [index for index, line in enumerate(bare) if _is_header(line)]
    if not headers:
        return None
    start = last = headers.pop()
    while headers and any(line.startswith(_CHAINED) for line in bare[max(start - 2, 0) : start]):
        start = headers.pop()
    end = _end_of_frames(bare, last)
    if _QUOTED_HEADER in bare[end : end + 3]:
        end = _end_of_frames(bare, bare.index(_QUOTED_HEADER, end))
    # The message may have more lines, and nothing marks its end but torch's prefix.
    prefixed = bool(re.search(r"\[rank\d+\]: ?" + re.escape(_HEADER), lines[last]))
    limit = min(end + MESSAGE_LINES, len(lines))
    end += 1
    while end < limit and not (_LOG_LINE.match(lines[end]) or bare[end].startswith(_AT_SHUTDOWN)):
        if prefixed and bare[end] == lines[end]:
            break
        end += 1
    kept = [_HEADER, *(line for line in bare[start + 1 : end] if line.strip())]
    at_shutdown = start > 0 and bare[start - 1].startswith(_AT_SHUTDOWN)
    since = min(_end_of_frames(bare, headers[-1]) + 1, start) if headers else 0
    earlier = lines[since:start][-_MOST_LINES_BEFORE:]
    before = [line for line in earlier if not _LOG_LINE.match(line)]
    return Traceback(at, kept, prefixed, at_shutdown, before)


def error_line(traceback: str) -> str:
    found = last_traceback(traceback.encode(errors="replace"), 0)
    return found.headline if found else traceback.strip().partition("\n")[0]


def _end_of_frames(lines: Sequence[str], header: int) -> int:
    after = range(header + 1, len(lines))
    return next((at for at in after if not lines[at].startswith(" ")), len(lines))


def _error_after(lines: Sequence[str], header: int) -> str:
    at = _end_of_frames(lines, header)
    return lines[at] if at < len(lines) else ""


def _is_header(line: str) -> bool:
    """It can follow an unfinished progress bar."""
    return line.endswith(_HEADER) and not line.endswith(_QUOTED_HEADER)


def plain_lines(raw: bytes | bytearray) -> list[str]:
    text = _TERMINAL_CODES.sub("", raw.decode(errors="replace"))
    return [shorten(line.rstrip(), 1000) for line in text.split("\n") if line.strip()]
