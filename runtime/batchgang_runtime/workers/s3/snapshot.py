"""Reads a file as it was when it was opened, while the job may go on writing."""

import io
import os

try:
    from awscrt.checksums import crc32  # the same numbers, several times as fast
except ImportError:
    from zlib import crc32


class FileFaultError(Exception):
    """One file cannot be uploaded, which says nothing of the others."""


class Snapshot:
    """A library would open the path again for each part, and so mix a file with its replacement."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._file = io.FileIO(path)
        self._opened = os.fstat(self._file.fileno())
        self.size = self._left = self._opened.st_size
        self.checksum = 0  # of what has been read

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._file.close()

    def read(self, most_bytes: int = -1) -> bytes:
        data = bytearray(self._left if most_bytes < 0 else min(most_bytes, self._left))
        self.readinto(memoryview(data))
        return bytes(data)

    def readinto(self, buffer: memoryview) -> int:
        """A file that has grown is taken for a log, whose start still holds."""
        wanted, got = min(len(buffer), self._left), 0
        try:
            while got < wanted and (more := self._file.readinto(buffer[got:wanted])):
                got += more
            now = os.fstat(self._file.fileno())
        except OSError as error:
            raise FileFaultError(error.strerror) from None
        rewritten = now.st_mtime_ns != self._opened.st_mtime_ns and now.st_size <= self.size
        if wanted and (rewritten or got < wanted):
            raise FileFaultError("it was rewritten while it was read")
        self._left -= got
        self.checksum = crc32(buffer[:got], self.checksum)
        return got
