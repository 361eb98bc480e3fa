"""Lists what the working folder sends to the nodes, without reading any of it."""

import os
import posixpath
import stat
import time
from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from rich.filesize import decimal

from batchgang.submit.ignore import OWN_FILE, IgnoreRules, Reason
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.variables import SCRATCH_PATH, SHARED_PATH

MAX_BYTES = 500_000_000
MAX_ENTRIES = 100_000
_LOOK_ON_S = 2  # past a limit, only to find what is largest
_NAMES_SHOWN = 5


@dataclass(frozen=True)
class Entry:
    name: str  # relative to the folder, with slashes
    mode: int  # with the kind of file
    size: int = 0
    target: str = ""  # of a link


@dataclass(frozen=True)
class Listing:
    root: Path
    entries: Sequence[Entry]  # sorted, so a folder comes before what it holds
    left_out: Mapping[Reason, Sequence[str]]
    # Into /shared or /scratch, with their absolute targets. They are not among the entries.
    links: Mapping[str, str] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.entries)

    @property
    def files(self) -> int:
        return sum(not stat.S_ISDIR(entry.mode) for entry in self.entries)

    def holds(self, name: str) -> bool:
        """Whether the relative path `name` leads somewhere on a node."""
        real = Path(os.path.realpath(self.root / name))
        needed = {Path(os.path.relpath(real, self.root)).as_posix(), *Path(name).parts[:1]}
        return needed <= {entry.name for entry in self.entries}

    def leads_to_a_mount(self, name: str) -> bool:
        path = PurePosixPath(posixpath.normpath(name))
        return any(each.as_posix() in self.links for each in (path, *path.parents))

    def without_links(self, names: Collection[str]) -> "Listing":
        if not names:
            return self
        outer = [*self.left_out.get(Reason.OUTER_LINK, ()), *names]
        links = {name: target for name, target in self.links.items() if name not in names}
        return replace(self, left_out={**self.left_out, Reason.OUTER_LINK: outer}, links=links)

    @property
    def notices(self) -> list[str]:
        kept = [f"links into the nodes' {SHARED_PATH} or {SCRATCH_PATH}: {_some([*self.links])}"]
        return kept * bool(self.links) + [
            f"left out ({reason.value}): {_some(self.left_out[reason])}"
            for reason in Reason
            if reason in self.left_out and reason is not Reason.CLUTTER
        ]


def list_folder(folder: Path) -> Listing:
    entries: list[Entry] = []
    left_out: dict[Reason, list[str]] = {}
    links: dict[str, str] = {}
    size, deadline = 0, None
    try:
        root = folder.resolve(strict=True)
        if root in (Path(root.anchor), Path.home().resolve()):
            raise ConfigError(
                f"{root} is not a project's folder, and all of it would be uploaded",
                "Submit from the folder that holds your code, or pass --no-upload.",
            )
        for entry, reason in _walk(root):
            if reason is Reason.OUTER_LINK and (target := _mount_target(root / entry.name)):
                links[entry.name] = target
                continue
            if reason:
                slash = "/" if stat.S_ISDIR(entry.mode) else ""
                left_out.setdefault(reason, []).append(entry.name + slash)
                continue
            entries.append(entry)
            size += entry.size
            if size > MAX_BYTES or len(entries) > MAX_ENTRIES:
                deadline = deadline or time.monotonic() + _LOOK_ON_S
                if time.monotonic() > deadline:
                    break
    except OSError as error:
        raise unreadable(error.filename or folder, error) from None
    if deadline:
        raise _too_large(entries, by_size=size > MAX_BYTES)
    return Listing(root, sorted(entries, key=lambda entry: entry.name), left_out, links)


def list_upload(folder: Path, links: Mapping[str, str]) -> Listing:
    """For an earlier upload that has been unpacked, of which no rule may leave out more."""
    root, entries = folder.resolve(), []
    for parent, folders, files in os.walk(root):
        for path in (Path(parent, name) for name in (*folders, *files)):
            facts = path.lstat()
            size = facts.st_size if stat.S_ISREG(facts.st_mode) else 0
            target = path.readlink().as_posix() if path.is_symlink() else ""
            entries.append(Entry(path.relative_to(root).as_posix(), facts.st_mode, size, target))
    return Listing(root, sorted(entries, key=lambda entry: entry.name), {}, links)


def requirements_in_upload(file: str | None, listing: Listing | None) -> str | None:
    """Returns its path in the upload. Raises ConfigError if it is not there."""
    if file is None or listing is None:
        return None
    path = listing.root / file
    if not os.path.isfile(path):  # noqa: PTH113 (Path's raises for a name that is too long)
        raise ConfigError(f"--requirements is {file[:200]!r}, which is not a file")
    name = Path(os.path.relpath(path.parent.resolve() / path.name, listing.root)).as_posix()
    if not listing.holds(name):
        raise ConfigError(
            f"--requirements is {file!r}, which is not in the upload",
            f"Keep it in the working folder; if it is ignored, add !{path.name} to {OWN_FILE}.",
        )
    return name


def unreadable(path: object, error: OSError) -> ConfigError:
    return ConfigError(
        f"cannot upload {path}: {error.strerror or 'it shrank while it was read'}",
        f"If the job does not need it, list it in {OWN_FILE}.",
    )


def _walk(root: Path) -> Iterator[tuple[Entry, Reason | None]]:
    """Level by level, so that a walk cut short has seen some of everything."""
    waiting = deque([(root, "", IgnoreRules.above(root))])
    while waiting:
        folder, prefix, outer_rules = waiting.popleft()
        rules = outer_rules.inside(folder)
        with os.scandir(folder) as children:
            for child in children:
                path, facts = folder / child.name, child.stat(follow_symlinks=False)
                name, mode = prefix + child.name, facts.st_mode
                if reason := rules.reason_to_leave_out(path, stat.S_ISDIR(mode)):
                    yield Entry(name, mode), reason
                elif stat.S_ISREG(mode):
                    yield Entry(name, mode, facts.st_size), None
                elif stat.S_ISDIR(mode):
                    waiting.append((path, name + "/", rules))
                    yield Entry(name, mode), None
                elif stat.S_ISLNK(mode):
                    target = _inner_target(root, path)
                    yield Entry(name, mode, 0, target), None if target else Reason.OUTER_LINK
                else:
                    yield Entry(name, mode), Reason.SPECIAL


def _inner_target(root: Path, link: Path) -> str:
    """A relative target that never leaves `root`, or "" if the link leads out of it."""
    real = Path(os.path.realpath(link))
    if not real.is_relative_to(root):
        return ""
    written = link.readlink()
    ups = written.parts.count("..")
    stays_inside = ups < len(link.relative_to(root).parts) and ".." not in written.parts[ups:]
    if stays_inside and not written.is_absolute():
        return written.as_posix()
    return Path(os.path.relpath(real, link.parent)).as_posix()


def _mount_target(link: Path) -> str | None:
    """As written first: on this machine, /shared may itself be a link to somewhere else."""
    for target in (posixpath.normpath(link.readlink().as_posix()), os.path.realpath(link)):
        if any(PurePosixPath(target).is_relative_to(each) for each in (SHARED_PATH, SCRATCH_PATH)):
            return target
    return None


def _too_large(entries: Sequence[Entry], *, by_size: bool) -> ConfigError:
    totals: Counter[str] = Counter()
    for entry in entries:
        top, slash, _ = entry.name.partition("/")
        totals[top + slash] += entry.size if by_size else 1
    amount = decimal if by_size else "{:,} files".format
    largest = [
        f"  {amount(total):>14}  {_shown(name)}"
        for name, total in totals.most_common(_NAMES_SHOWN)
        if total > 1
    ]
    advice = f"List what the job does not need in {OWN_FILE}. Data belongs in S3 or on /shared."
    return ConfigError(
        f"the working folder holds at least {amount(totals.total())}, and the limit is "
        f"{amount(MAX_BYTES if by_size else MAX_ENTRIES)}",
        "\n".join([*largest, advice]),
    )


def _some(names: Sequence[str]) -> str:
    nearest = sorted(names, key=lambda name: (name.rstrip("/").count("/"), name))[:_NAMES_SHOWN]
    more = len(names) - len(nearest)
    return ", ".join(map(_shown, nearest)) + (f" and {more} more" if more else "")


def _shown(name: str) -> str:
    return name if name.isprintable() else ascii(name)
