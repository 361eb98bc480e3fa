"""Which outputs are in S3 already. It is written file by file, as the worker may be killed."""

import contextlib
import io
import json
from pathlib import Path

# A file's size, its time of change and the checksum of what was sent. For a link, its target.
Stamp = list[int | str]
IN_DOUBT: Stamp = []  # S3 may hold the file, or an older one, or none

_SPARE_LINES = 1000


class Ledger:
    """What it fails to keep is only uploaded again, so a full disk costs no output."""

    def __init__(self, file: Path) -> None:
        self.stamps: dict[str, Stamp] = {}  # by key
        self._file: io.FileIO | None = None
        with contextlib.suppress(OSError):
            count = 0
            with file.open("rb") as lines:
                for line in lines:
                    count += 1
                    with contextlib.suppress(ValueError):  # a kill can tear one
                        self._apply(*json.loads(line))
            if count > 4 * len(self.stamps) + _SPARE_LINES:
                draft = file.with_suffix(".new")
                draft.write_bytes(b"".join(_line(*each) for each in self.stamps.items()))
                draft.replace(file)
        with contextlib.suppress(OSError):
            self._file = io.FileIO(file, "a")

    def close(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):
                self._file.close()

    def note(self, key: str, stamp: Stamp | None) -> bool:
        """None says that S3 no longer has it. Returns whether a later round will know."""
        self._apply(key, stamp)
        line = _line(key, stamp)
        try:
            return bool(self._file and self._file.write(line) == len(line))
        except OSError:
            return False

    def _apply(self, key: str, stamp: Stamp | None) -> None:
        if stamp is None:
            self.stamps.pop(key, None)
        else:
            self.stamps[key] = stamp


def _line(key: str, stamp: Stamp | None) -> bytes:
    return b"\n" + json.dumps([key, stamp]).encode()
