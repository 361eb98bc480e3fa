"""A quick look at a node's files, so that the main node can compare the nodes after a failure."""

import contextlib
import os
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from batchgang_runtime.model.kinds_of_files import CACHES, CLUTTER, TOOLING
from batchgang_runtime.protocol.files import FilesSeen

_MOST_VISITED, _MOST_MADE, _LONGEST_PATH = 10_000, 100, 200
_CLOCK_TICK_S = 0.02  # a file's time is coarser than time.time()


def look_at_files(folder: Path, paths: Sequence[str], since: float) -> FilesSeen:
    found = {}
    for path in paths:
        with contextlib.suppress(OSError, ValueError):
            if (there := folder / path).exists():
                entries = islice(there.iterdir(), _MOST_VISITED) if there.is_dir() else ()
                found[path] = sum(1 for _ in entries)
    made: list[str] = []
    is_whole = True
    for visited, (name, entry) in enumerate(_nearest_first(folder)):
        if visited == _MOST_VISITED or len(made) == _MOST_MADE:
            is_whole = False
            break
        with contextlib.suppress(OSError):
            changed_at = entry.stat(follow_symlinks=False).st_mtime
            if changed_at > since - _CLOCK_TICK_S and len(name) <= _LONGEST_PATH:
                made.append(name)
    return FilesSeen(found, tuple(made), is_whole)


def _nearest_first(root: Path) -> Iterator[tuple[str, "os.DirEntry[str]"]]:
    folders = deque([""])
    while folders:
        folder = folders.popleft()
        with contextlib.suppress(OSError), os.scandir(root / folder) as entries:
            for entry in entries:
                if not any(each.match(entry.name) for each in (CACHES, CLUTTER, TOOLING)):
                    yield folder + entry.name, entry
                    if entry.is_dir(follow_symlinks=False) and not os.path.ismount(entry):
                        folders.append(f"{folder}{entry.name}/")
