"""Where each of the nodes' files goes when they are merged into one tree. No I/O."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from batchgang_runtime.model.output_keys import read_key

Parts = tuple[str, ...]

_NODE_FOLDER = re.compile(r"node-(\d{1,9})/(.+)", re.DOTALL)
_UNSAFE = re.compile(r"[\x00-\x1f\x7f\\]|^\.(?=\.?$)")
# What no name can hold, by sys.platform. Any other gets Windows' rules.
_IMPOSSIBLE = {
    "linux": re.compile(r"[\x00/]|^\.(?=\.?\Z)"),
    "darwin": re.compile(r"[\x00/\udc80-\udcff]|^\.(?=\.?\Z)"),
}
_IMPOSSIBLE_ELSEWHERE = re.compile(r'[\x00-\x1f/\\:*?"<>|\udc80-\udcff]|^\.(?=\.?\Z)')
_EXTENSION = re.compile(r"(\.tar)?\.\w{1,16}$", re.ASCII)
_MOST_NAME_BYTES = 255


@dataclass(frozen=True, slots=True)
class Stored:
    key: str
    size: int
    etag: str


@dataclass(frozen=True, slots=True)
class Placed:
    source: Stored
    parts: Parts  # under the target; none is empty, `.` or `..`
    instead_of: Parts | None = None  # the path that another file took
    is_link: bool = False  # then the object holds its target

    @property
    def path(self) -> str:
        return "/".join(self.parts)


def plan_download(
    objects: Iterable[Stored],
    prefix: str,
    main_node: int = 0,
    ignore_case: bool = False,
    platform: str = "linux",
    gang: Sequence[int] = (),
) -> list[Placed]:
    """Copies that are alike become one. Of those that differ, the lowest rank's keeps the name.

    `gang` holds the nodes that trained last, in that order. Otherwise rank 0 is on the main node.
    """
    places: dict[int | None, int] = {node: at for at, node in enumerate(gang or [main_node])}
    files = [
        _read(each, prefix, platform) for each in objects if each.size or not each.key.endswith("/")
    ]
    files.sort(
        key=lambda f: (places.get(f[0], len(places)), f[0] is None, f[0] or 0, f[1].source.key)
    )
    distinct: dict[object, tuple[int | None, Placed]] = {}
    for node, file in files:
        content = (file.is_link, file.source.size, file.source.etag)
        distinct.setdefault((file.parts, *content), (node, file))

    tree = _Tree((file.parts for _, file in files), ignore_case)
    placed, displaced = [], []
    for node, file in distinct.values():
        if tree.claim(file.parts):
            placed.append(file)
        else:
            displaced.append((node, file))
    for node, file in displaced:  # last, so that a made-up name takes no real one
        free = next(filter(tree.claim, _other_names(file.parts, node)))
        placed.append(Placed(file.source, free, file.parts, file.is_link))
    return placed


def names_under(paths: Iterable[str], wanted: str) -> dict[str, str]:
    """Maps the paths in the folder `wanted` to their names in it. A file keeps its own name."""
    prefix = f"{wanted}/" if wanted else ""
    return {
        path: path.rpartition("/")[2] if path == wanted else path.removeprefix(prefix)
        for path in paths
        if path == wanted or path.startswith(prefix)
    }


def stays_inside(link: Parts, target: str) -> bool:
    """Whether a link at that path leads to somewhere in the tree, whatever other links do.

    A `..` after a name is refused, as that name may be a link to any depth.
    """
    names = [name for name in target.split("/") if name not in ("", ".")]
    ups = names.count("..")
    is_relative = bool(target) and not os.path.isabs(target) and "\0" not in target  # noqa: PTH117
    return is_relative and ups < len(link) and ".." not in names[ups:]


class _Tree:
    def __init__(self, paths: Iterable[Parts], ignore_case: bool) -> None:
        self._ignore_case = ignore_case
        # Folders keep their names: one node's file `a` gives way to another's `a/b`.
        self._taken = {self._seen_as(path[:n]) for path in paths for n in range(1, len(path))}

    def claim(self, parts: Parts) -> bool:
        name = self._seen_as(parts)
        is_free = name not in self._taken
        self._taken.add(name)
        return is_free

    def _seen_as(self, parts: Parts) -> str:
        name = "/".join(parts)
        return unicodedata.normalize("NFC", name).casefold() if self._ignore_case else name


def _read(source: Stored, prefix: str, platform: str) -> tuple[int | None, Placed]:
    """Returns the node that stored it, and the place that it asks for."""
    key = source.key.removeprefix(prefix)
    found = _NODE_FOLDER.fullmatch(key)
    node, key = (int(found[1]), found[2]) if found else (None, key)
    names, is_link = read_key(key)
    impossible = _IMPOSSIBLE.get(platform, _IMPOSSIBLE_ELSEWHERE)
    # The first release encoded no name. Its odd ones are escaped, as they always were.
    safe = (
        (_UNSAFE if name == spelled else impossible).sub(_escape, name)
        for name, spelled in zip(names, key.split("/"), strict=True)
    )
    parts = tuple(_cut(name, _MOST_NAME_BYTES) for name in safe if name) or ("unnamed",)
    return node, Placed(source, parts, is_link=is_link)


def _escape(found: re.Match[str]) -> str:
    return f"%{ord(found[0]) & 0xFF:02X}"  # a byte that is not UTF-8 arrives as U+DC00 + byte


def _other_names(parts: Parts, node: int | None) -> Iterator[Parts]:
    """`metrics.json` of node 2 becomes `metrics.node-2.json`."""
    found = _EXTENSION.search(parts[-1], 1)
    extension = found[0] if found else ""
    stem = parts[-1].removesuffix(extension)
    mark = ".other" if node is None else f".node-{node}"
    for nth in count(1):
        ending = f"{mark}{f'-{nth}' if nth > 1 else ''}{extension}"
        yield (*parts[:-1], _cut(stem, _MOST_NAME_BYTES - len(ending)) + ending)


def _cut(name: str, most_bytes: int) -> str:
    name = name[:most_bytes]
    while len(name.encode(errors="surrogateescape")) > most_bytes:
        name = name[:-1]
    return name
