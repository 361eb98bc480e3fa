"""Reads a file as it was when it was opened, while the job may go on writing."""

import os
from pathlib import Path


class FileFaultError(Exception):
    """One file cannot be uploaded, which says nothing of the others."""


class Snapshot:
    """boto3 would open the path again for each part, and so mix a file with its replacement."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb")
        self._opened = os.fstat(self._file.fileno())
        self.size = self._opened.st_size

    def __enter__(self) -> "Snapshot":
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def read(self, most_bytes: int = -1) -> bytes:
        """A file that has grown is taken for a log, whose start still holds."""
        left = self.size - self._file.tell()
        wanted = left if most_bytes < 0 else min(most_bytes, left)
        try:
            data, now = self._file.read(wanted), os.fstat(self._file.fileno())
        except OSError as error:
            raise FileFaultError(error.strerror) from None
        rewritten = now.st_mtime_ns != self._opened.st_mtime_ns and now.st_size <= self.size
        if wanted and (rewritten or len(data) < wanted):
            raise FileFaultError("it was rewritten while it was read")
        return data
