"""The checkpoint folder's files: a mark that proves it shared, and a stamp of what it holds."""

import os
import time
from itertools import islice
from pathlib import Path

_MARK = ".batchgang-mark-"
_TRIES, _PAUSE_S = 8, 0.25
_MOST_FILES = 100_000


def mark_in(folder: str, number: int) -> Path:
    return Path(folder, f"{_MARK}{number}")


def find_mark(folder: str, number: int) -> None:
    """Raises OSError if the mark does not show up."""
    for _ in range(_TRIES):
        if mark_in(folder, number).exists():
            return
        time.sleep(_PAUSE_S)
        holds_something(folder)  # NFS forgets what it has cached of a folder that is listed
    raise OSError("a file that the main node wrote there is missing")


def holds_something(folder: str) -> bool:
    return any(not each.name.startswith(_MARK) for each in Path(folder).iterdir())


def stamp_of(folder: str) -> int | None:
    """Returns a number that changes when a file is written, or None if there is no file."""
    files = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    facts = ((each, each.lstat()) for each in islice(files, _MOST_FILES))
    stamps = frozenset((each, stat.st_size, stat.st_mtime_ns) for each, stat in facts)
    return hash(stamps) if stamps else None
