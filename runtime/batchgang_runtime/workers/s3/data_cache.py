"""The sets that a host keeps on its own disk from one job to the next.

A set is a flat folder with one file for each object, named after the object's key, ETag and size.
Once a file is whole it gets a modification time that follows from the same three, its stamp. So
there is no index to keep true: a file that is half fetched, or that a job wrote to, has no stamp.
"""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from batchgang_runtime.model.phrases import count, size
from batchgang_runtime.model.variables import SCRATCH_DIR
from batchgang_runtime.protocol.files import Problem, TransferError
from batchgang_runtime.system.use_locks import UseLock
from batchgang_runtime.workers.s3.aws import notice
from batchgang_runtime.workers.s3.store import Listed

# pathlib would double the time for a hundred thousand files.
# ruff: noqa: PTH108, PTH118

# Even seconds, which every file system keeps, between 2001 and 2018.
_STAMPS = range(1_000_000_000, 1_000_000_000 + 2**29, 2)
_BLOCK_BYTES = 4096
_MOST_SPARE_BYTES = 100 * 2**30
_LINKED_AT = "linked-at"


class DataFile(NamedTuple):
    name: str  # its path in the job's folder
    listed: Listed
    digest: str

    @classmethod
    def of(cls, name: str, listed: Listed) -> "DataFile":
        text = f"{listed.key}\0{listed.etag}\0{listed.size}"
        return cls(name, listed, hashlib.blake2b(text.encode(), digest_size=16).hexdigest())

    @property
    def stamp(self) -> int:
        """It changes with the object, as libraries key their own caches by a file's time."""
        return _STAMPS[int(self.digest[:8], 16) % len(_STAMPS)]


def is_intact(facts: os.stat_result, size_bytes: int, stamp: int) -> bool:
    return facts.st_size == size_bytes and facts.st_mtime_ns == stamp * 10**9


def bytes_on_disk(files: Iterable[DataFile]) -> int:
    return sum(-(-each.listed.size // _BLOCK_BYTES) * _BLOCK_BYTES for each in files)


class CachedSet:
    """Only for a process whose node has this set's turn."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._text = str(folder)

    def path_of(self, file: DataFile) -> str:
        return f"{self._text}/{file.digest}"

    def keep_only(self, files: Sequence[DataFile], *, is_in_use: bool) -> list[DataFile]:
        """Removes whatever is not an intact copy of one of `files`. Returns those it lacks.

        In an idle set, a second link is a file that an earlier job moved or kept. It is the
        user's now, and the next job must not write to it.
        """
        self.folder.mkdir(exist_ok=True)
        os.utime(self.folder)  # the set that was used longest ago is the first to make room
        lacking = {each.digest: each for each in files}
        with os.scandir(self.folder) as entries:
            for entry in entries:
                file, facts = lacking.get(entry.name), entry.stat(follow_symlinks=False)
                is_usable = facts.st_mode & 0o400 and (is_in_use or facts.st_nlink == 1)
                if file and is_usable and is_intact(facts, file.listed.size, file.stamp):
                    del lacking[entry.name]
                elif entry.name != _LINKED_AT:
                    os.unlink(entry.path)  # never rewritten, as a running job may have a link
        return list(lacking.values())

    def mark_whole(self, file: DataFile) -> None:
        os.utime(self.path_of(file), (file.stamp, file.stamp))

    def note_links_at(self, folder: Path) -> None:
        (self.folder / _LINKED_AT).unlink(missing_ok=True)
        (self.folder / _LINKED_AT).symlink_to(folder)

    def drop_old_links(self) -> None:
        """A killed job's workspace stays, and its links would keep the set's room taken for ever.

        Only for a set that is not in use.
        """
        note = self.folder / _LINKED_AT
        if note.is_dir():
            with os.scandir(self.folder) as entries:
                inodes = {each.inode() for each in entries}
            device = self.folder.stat().st_dev
            for parent, _, names in os.walk(note):
                for name in names:
                    with contextlib.suppress(OSError):
                        facts = os.lstat(path := os.path.join(parent, name))
                        is_ours = facts.st_dev == device and facts.st_ino in inodes
                        if is_ours and int(facts.st_mtime) in _STAMPS:
                            os.unlink(path)
        note.unlink(missing_ok=True)

    def make_room(self, needed_bytes: int) -> None:
        """Removes old sets, also to leave the job a tenth of the disk. Raises TransferError."""
        disk = shutil.disk_usage(self.folder)
        wanted_bytes = needed_bytes + min(disk.total // 10, _MOST_SPARE_BYTES)
        if disk.free >= wanted_bytes:
            return
        with contextlib.ExitStack() as turns:
            idle, busy = self._other_sets(turns)
            room = disk.free + sum(each._size_bytes() for each, _ in idle)
            if room >= needed_bytes:  # if not, losing them would help nobody
                for each, lock in idle:
                    if shutil.disk_usage(self.folder).free < wanted_bytes:
                        notice(f"removing {size(each._size_bytes())} of old data to make room")
                        each.drop_old_links()
                        shutil.rmtree(each.folder)
                        lock.remove()
                room = shutil.disk_usage(self.folder).free
        if room < needed_bytes:
            summary = f"it needs {size(needed_bytes)}, but {self.folder.parent} has {size(room)}"
            summary += f" beside {count(busy, 'set')} in use" if busy else ""
            advice = (
                "Use an instance type with more NVMe, or raise root_disk_gib for one with none. "
                f"On your own machine, free some room or set {SCRATCH_DIR} to a larger disk."
            )
            raise TransferError(Problem(summary, advice))

    def _other_sets(
        self, turns: contextlib.ExitStack
    ) -> tuple[list[tuple["CachedSet", UseLock]], int]:
        """Returns the idle ones, oldest first and with their turns taken, and how many are not."""
        idle, busy = [], 0
        for folder in self.folder.parent.iterdir():
            if folder != self.folder and folder.is_dir():
                lock = UseLock(folder)
                turns.callback(lock.end_turn)
                if not lock.take_turn() or lock.others_use_it():
                    lock.end_turn()
                    busy += 1
                elif folder.is_dir():  # another job may just have removed it
                    idle.append((CachedSet(folder), lock))
        return sorted(idle, key=lambda each: each[0].folder.stat().st_mtime), busy

    def _size_bytes(self) -> int:
        with os.scandir(self.folder) as entries:
            return sum(each.stat().st_blocks * 512 for each in entries if not each.is_symlink())
