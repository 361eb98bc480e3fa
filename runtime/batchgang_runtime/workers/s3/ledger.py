"""Which outputs are in S3 already. It is written file by file, as the worker may be killed."""

import contextlib
import json
import threading
from pathlib import Path

# A file's size and time of change.
Stamp = list[int]
IN_DOUBT: Stamp = []  # S3 may hold the file, or an older one, or none

_SPARE_LINES = 1000


class Ledger:
    """What it fails to keep is only uploaded again, so a full disk costs no output."""

    def __init__(self, file: Path) -> None:
        self.stamps: dict[str, Stamp] = {}
        self._file = file
        self._lock = threading.Lock()
        with contextlib.suppress(OSError):
            lines = file.read_bytes().splitlines()
            for line in lines:
                with contextlib.suppress(ValueError):  # a kill can tear one
                    self._apply(*json.loads(line))
            if len(lines) > 4 * len(self.stamps) + _SPARE_LINES:
                draft = file.with_suffix(".new")
                draft.write_text("".join(_line(*each) for each in self.stamps.items()))
                draft.replace(file)

    def note(self, name: str, stamp: Stamp | None) -> None:
        """None says that S3 no longer has it."""
        with self._lock, contextlib.suppress(OSError):
            self._apply(name, stamp)
            with self._file.open("a") as file:
                file.write(_line(name, stamp))

    def _apply(self, name: str, stamp: Stamp | None) -> None:
        if stamp is None:
            self.stamps.pop(name, None)
        else:
            self.stamps[name] = stamp


def _line(name: str, stamp: Stamp | None) -> str:
    return "\n" + json.dumps([name, stamp])
