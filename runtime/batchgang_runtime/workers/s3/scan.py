"""Finds a node's outputs on its disk."""

import errno
import hashlib
import os
import stat
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from batchgang_runtime.model import kinds_of_files as kinds
from batchgang_runtime.model.output_plan import OutputPlan, Source, WorkingFolder
from batchgang_runtime.model.phrases import shorten
from batchgang_runtime.protocol.files import (
    CREDENTIALS,
    OUTER_LINK,
    OVER_THE_LIMIT,
    UNREADABLE,
    LeftBehind,
)

# pathlib would double the time for a hundred thousand files.
# ruff: noqa: PTH112, PTH113, PTH115, PTH116, PTH118, PTH120, PTH123

_LEADS_NOWHERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
_DISPLACED = "working-folder"  # gets a file whose name an earlier source has taken
_MOST_NAMED = 5
_DIGEST_BYTES = 12
# An image with no working folder of its own runs the command in /.
_SYSTEM_FOLDERS = "bin boot dev etc home host lib lib64 opt proc root run sbin srv sys tmp usr var"


class File(NamedTuple):
    path: str
    size: int
    changed_ns: int  # its ctime, which a write through a memory map may not move
    was_asked_for: bool  # if not, and it cannot be read, it is left behind and fails no job


@dataclass
class Scan:
    """Everything is by its path among the outputs."""

    files: dict[str, File] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)  # their relative targets
    faults: dict[str, str] = field(default_factory=dict)  # why an output cannot be uploaded
    is_whole: bool = True  # if not, a file that it lacks may only have moved
    missing: list[str] = field(default_factory=list)  # named outputs that are not there at all
    _left_behind: dict[str, dict[str, int]] = field(default_factory=lambda: defaultdict(dict))

    def note_error(self, name: str, error: OSError, was_asked_for: bool) -> None:
        self.is_whole = False
        if error.errno not in _LEADS_NOWHERE:
            self.note_fault(name, error.strerror or str(error), was_asked_for)

    def note_fault(self, name: str, why: str, was_asked_for: bool) -> None:
        if was_asked_for:
            self.faults[name] = why
        else:
            self.leave_behind(name, UNREADABLE)

    def leave_behind(self, name: str, reason: str, size: int = 0) -> None:
        self._left_behind[reason][name] = size

    @property
    def left_behind(self) -> list[LeftBehind]:
        def largest(sizes: dict[str, int]) -> tuple[str, ...]:
            names = sorted(sizes, key=lambda name: (-sizes[name], name))[:_MOST_NAMED]
            return tuple(shorten(name, 200) for name in names)

        return [
            LeftBehind(reason, len(sizes), min(sum(sizes.values()), 2**52), largest(sizes))
            for reason, sizes in self._left_behind.items()
        ]


def scan_outputs(plan: OutputPlan) -> Scan:
    scan = Scan()
    skipped = {*plan.skipped, *(each.path for each in plan.sources)}
    for source in plan.sources:
        _scan_source(scan, source, skipped)
    if plan.fetched_at_s:
        scan.files = {name: e for name, e in scan.files.items() if not _came_with_the_code(e, plan)}
    if plan.working_folder:
        _scan_working_folder(scan, plan.working_folder, skipped)
    return scan


def find_left_behind(plan: str) -> list[dict[str, object]]:
    """A task of the worker's: what an upload would leave behind if it were now."""
    return list(map(asdict, scan_outputs(OutputPlan.from_json(plan)).left_behind))


def write_baseline(plan_json: str) -> None:
    """A task of the worker's: records what the working folder holds before the ranks start."""
    plan = OutputPlan.from_json(plan_json)
    assert plan.working_folder
    skipped = {*plan.skipped, *(each.path for each in plan.sources)}
    with open(plan.working_folder.baseline, "wb") as baseline:
        for name, _, facts in _working_entries(plan.working_folder, skipped, lambda *_: None):
            baseline.write(_digest(name, facts))


def _came_with_the_code(file: File, plan: OutputPlan) -> bool:
    is_old = file.changed_ns <= plan.fetched_at_s * 1e9
    return is_old and os.path.realpath(file.path).startswith(plan.code_folder + os.sep)


def _scan_source(scan: Scan, source: Source, skipped: set[str]) -> None:
    def on_error(name: str, error: OSError) -> None:
        scan.note_error(os.path.join(source.name, name).rstrip("/") or ".", error, True)

    if not os.path.isdir(source.path):
        if os.path.isfile(source.path):
            _add(scan, source.name, source.path, True)
        elif not source.name:  # the output folder itself has gone
            scan.is_whole = False
        else:
            scan.missing.append(source.name)
        return
    for name, entry, facts in _walk(source.path, lambda each: each.path not in skipped, on_error):
        output_name = os.path.join(source.name, name)
        if stat.S_ISREG(facts.st_mode):
            _add(scan, output_name, entry.path, True, facts)
        elif entry.is_symlink() and os.path.isfile(entry.path):
            _add(scan, output_name, entry.path, True)
        elif entry.is_symlink():
            _add_link(scan, output_name, entry.path, source.path)


def _scan_working_folder(scan: Scan, folder: WorkingFolder, skipped: set[str]) -> None:
    def on_error(name: str, error: OSError) -> None:
        scan.note_error(name or ".", error, False)

    before, made = _read_baseline(folder.baseline), []
    for name, entry, facts in _working_entries(folder, skipped, on_error):
        if _digest(name, facts) in before:
            continue
        if kinds.may_hold_credentials(entry.name):
            scan.leave_behind(name, CREDENTIALS)
        elif stat.S_ISREG(facts.st_mode):
            made.append((facts.st_mtime_ns, name, facts.st_size, facts.st_ctime_ns))
        elif entry.is_symlink():
            _add_link(scan, name, entry.path, folder.path)
    # The newest first: a final model matters more than the checkpoints that led to it.
    room = folder.limit_bytes
    for _, name, size, changed_ns in sorted(made, reverse=True):
        if size > room:
            scan.leave_behind(name, OVER_THE_LIMIT, size)
        else:
            room -= size
            _put(scan, name, File(os.path.join(folder.path, name), size, changed_ns, False))


def _add(
    scan: Scan, name: str, path: str, was_asked_for: bool, facts: os.stat_result | None = None
) -> None:
    try:
        facts = facts or os.stat(path)
    except OSError as error:
        scan.note_error(name, error, was_asked_for)
    else:
        _put(scan, name, File(path, facts.st_size, facts.st_ctime_ns, was_asked_for))


def _put(scan: Scan, name: str, file: File) -> None:
    while name in scan.files:
        name = os.path.join(_DISPLACED, name)
    scan.files[name] = file


def _add_link(scan: Scan, name: str, path: str, root: str) -> None:
    """Keeps a link that leads to somewhere under `root`, as one that works wherever that is."""
    try:
        written = os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(path)))
    except OSError:  # it is being replaced
        scan.is_whole = False
        return
    for target, base in ((written, root), (os.path.realpath(path), os.path.realpath(root))):
        if Path(target).is_relative_to(base):
            here = os.path.dirname(os.path.join(base, os.path.relpath(path, root)))
            scan.links.setdefault(name, os.path.relpath(target, here))
            return
    scan.leave_behind(name, OUTER_LINK)


Entry = tuple[str, "os.DirEntry[str]", os.stat_result]  # the first is its path under the root


def _working_entries(
    folder: WorkingFolder, skipped: set[str], on_error: Callable[[str, OSError], None]
) -> Iterator[Entry]:
    """Leaves out caches, environments and other file systems. Does not enter credentials."""
    skipped = {*skipped, *folder.caches, *(f"/{each}" for each in _SYSTEM_FOLDERS.split())}
    marks = (*kinds.ENVIRONMENT_MARKS, kinds.CACHE_MARK)

    def is_wanted(entry: "os.DirEntry[str]") -> bool:
        named = (kinds.TOOLING, kinds.CLUTTER, kinds.CACHES)
        if entry.path in skipped or any(each.match(entry.name) for each in named):
            return False
        if not entry.is_dir(follow_symlinks=False):
            return True
        is_marked = any(os.path.lexists(os.path.join(entry.path, each)) for each in marks)
        return not is_marked and not os.path.ismount(entry.path)

    def may_enter(entry: "os.DirEntry[str]") -> bool:
        return not kinds.may_hold_credentials(entry.name)

    return _walk(folder.path, is_wanted, on_error, may_enter)


def _walk(
    root: str,
    is_wanted: Callable[["os.DirEntry[str]"], bool],
    on_error: Callable[[str, OSError], None],
    may_enter: Callable[["os.DirEntry[str]"], bool] = bool,
) -> Iterator[Entry]:
    """Follows no link below `root`."""
    folders = [""]
    while folders:
        folder = folders.pop()
        try:
            with os.scandir(os.path.join(root, folder)) as listing:
                for entry in filter(is_wanted, listing):
                    name = os.path.join(folder, entry.name)
                    try:
                        facts = os.lstat(entry.path)
                    except OSError as error:
                        on_error(name, error)
                        continue
                    if stat.S_ISDIR(facts.st_mode) and may_enter(entry):
                        folders.append(name)
                    yield name, entry, facts
        except OSError as error:
            on_error(folder, error)


def _digest(name: str, facts: os.stat_result) -> bytes:
    # Not the ctime, which also moves when another job links to a staged file.
    state = () if stat.S_ISDIR(facts.st_mode) else (facts.st_ino, facts.st_size, facts.st_mtime_ns)
    return hashlib.blake2b(os.fsencode(f"{name}{state}"), digest_size=_DIGEST_BYTES).digest()


def _read_baseline(file: str) -> set[bytes]:
    try:
        data = Path(file).read_bytes()
    except OSError:
        return set()  # better to upload too much than too little
    return {data[at : at + _DIGEST_BYTES] for at in range(0, len(data), _DIGEST_BYTES)}
