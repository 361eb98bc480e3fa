"""Which of a job's files the user's paths, folders and globs pick. No I/O."""

import fnmatch
import posixpath
import re
from collections import Counter
from collections.abc import Sequence

from batchgang_runtime.model.output_tree import Placed


def picked(files: list[Placed], picks: Sequence[str]) -> list[Placed]:
    """With no picks, all of them."""
    patterns = list(map(_pattern, picks))
    return [f for f in files if not picks or any(each.match(f"{f.path}/") for each in patterns)]


def unmatched(files: list[Placed], picks: Sequence[str]) -> list[str]:
    return [pick for pick in picks if not picked(files, [pick])]


def overview(files: list[Placed], pick: str) -> list[tuple[str, int]]:
    """What is in the deepest folder of `pick` that exists: each name, and a folder's file count."""
    folder = tuple(posixpath.normpath(pick).split("/"))
    while not (inside := [f.parts for f in files if f.parts[:-1][: len(folder)] == folder]):
        folder = folder[:-1]
    depth = len(folder) + 1
    counts: Counter[str] = Counter()
    for parts in inside:
        is_deeper = len(parts) > depth
        counts["/".join(parts[:depth]) + "/" * is_deeper] += is_deeper
    return sorted(counts.items())


def _pattern(pick: str) -> re.Pattern[str]:
    """For a path with a slash added. A name like `run[1]` also stands for itself."""
    path = posixpath.normpath(pick) if pick else pick  # an unset variable must not pick all
    glob = "*" if path == "." else path
    globs = (fnmatch.translate(f"{each}/*") for each in {glob, glob.replace("**/", "")})
    return re.compile("|".join([re.escape(f"{path}/"), *globs]))
