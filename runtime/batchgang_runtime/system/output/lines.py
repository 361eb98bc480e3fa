"""Turns a process's raw output into whole, bounded lines of valid UTF-8."""

MAX_LINE_BYTES = 64 * 1024


class LineSplitter:
    """Every method returns zero or more lines, each ending in a newline.

    A longer line than `limit` comes out in pieces. Of a line that is redrawn with carriage
    returns only the last drawing is kept; `progress` shows it before the line ends.
    """

    def __init__(self, limit: int = MAX_LINE_BYTES) -> None:
        self._limit = limit
        self._pending = b""
        self._shown = b""

    @property
    def is_redrawing(self) -> bool:
        return b"\r" in self._pending

    def feed(self, data: bytes) -> bytes:
        buffered = self._pending + data
        cut = buffered.rfind(b"\n") + 1
        whole, pending = buffered[:cut], buffered[cut:]
        if b"\r" in whole:
            whole = self._last_drawings(whole)
        if len(whole) > self._limit:
            lines = whole[:-1].split(b"\n")
            if max(map(len, lines)) > self._limit:
                whole = b"".join(b"".join(self._wrap(line)) + b"\n" for line in lines)
        pieces, self._pending = self._wrap(_last_drawing(pending))
        if b"\r" in pending:
            self._pending = b"\r" + self._pending + (b"\r" if pending.endswith(b"\r") else b"")
        return _as_utf8(whole + pieces)

    def progress(self) -> bytes:
        """The line being redrawn, if it has changed since it was last shown."""
        drawing = _last_drawing(self._pending)
        if not self.is_redrawing or not drawing.strip() or drawing == self._shown:
            return b""
        self._shown = drawing
        return _as_utf8(drawing + b"\n")

    def finish(self) -> bytes:
        return self.feed(b"\n") if self._pending else b""

    def _last_drawings(self, whole: bytes) -> bytes:
        lines = whole[:-1].split(b"\n")
        drawings = [_last_drawing(line) for line in lines]
        if self._shown and drawings[0] == self._shown:
            del drawings[0]
        self._shown = b""
        return b"".join(drawing + b"\n" for drawing in drawings)

    def _wrap(self, line: bytes) -> tuple[bytes, bytes]:
        """Returns the full pieces, each with a newline, and the rest."""
        pieces = []
        while len(line) > self._limit:
            cut = self._limit
            while cut > self._limit - 3 and line[cut] & 0xC0 == 0x80:  # inside a character
                cut -= 1
            pieces.append(line[:cut] + b"\n")
            line = line[cut:]
        return b"".join(pieces), line


def _last_drawing(line: bytes) -> bytes:
    return line.rstrip(b"\r").rpartition(b"\r")[2]


def _as_utf8(lines: bytes) -> bytes:
    return lines if lines.isascii() else lines.decode(errors="backslashreplace").encode()


def tagged(tag: bytes, lines: bytes) -> bytes:
    return tag + lines[:-1].replace(b"\n", b"\n" + tag) + b"\n"
