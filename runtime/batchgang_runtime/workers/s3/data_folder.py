"""The folder that --data names: a real one, in which a script can make files of its own.

Its files are hard links into the cache, or copies. In a user's own working folder, a record
written beforehand says which they are, so that they alone are removed, even after a kill.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from batchgang_runtime.model.data_sets import folders_of
from batchgang_runtime.model.phrases import count, shorten
from batchgang_runtime.protocol.files import Problem, TransferError
from batchgang_runtime.workers.s3.aws import notice
from batchgang_runtime.workers.s3.data_cache import CachedSet, DataFile, is_intact

# pathlib would double the time for a hundred thousand files.
# ruff: noqa: PTH105, PTH106, PTH108, PTH116

_DRAFT = ".batchgang-draft"


@dataclass
class Record:
    """With no files, it says that what the folder holds was made by earlier jobs."""

    job: str = ""
    made: list[str] = field(default_factory=list)  # the folder and its parents, if we made them
    files: dict[str, list[int]] = field(default_factory=dict)  # their sizes and stamps

    @classmethod
    def read(cls, file: Path) -> "Record | None":
        try:
            return cls(**json.loads(file.read_bytes()))
        except (FileNotFoundError, ValueError):
            return None

    def write(self, file: Path) -> None:
        draft = file.with_name(f"{file.name}.draft")
        draft.write_text(json.dumps(vars(self)))
        draft.replace(file)


class DataFolder:
    def __init__(self, name: str) -> None:
        self.name = name  # relative to the working folder, which is this process's too
        self.path = Path(name)

    def missing_folders(self) -> list[str]:
        """It and its parents, from the inside out."""
        return [str(each) for each in (self.path, *self.path.parents) if not each.exists()]

    def nearest_folder(self) -> Path:
        return next(each for each in (self.path, *self.path.parents) if each.exists())

    def refuse_unless_a_folder(self) -> None:
        if self.path.is_symlink():
            raise _in_the_way(f"{self.name} is a link")
        if not (nearest := self.nearest_folder()).is_dir():
            raise _in_the_way(f"{nearest} is a file")

    def refuse_unless_empty(self) -> None:
        if self.path.is_dir() and (first := next(self.path.iterdir(), None)):
            raise _in_the_way(f"{self.name} already holds files of your own, such as {first}")

    def in_the_way_of(self, files: Sequence[DataFile]) -> list[str]:
        """What lies where one of `files` or their folders must go. No link is followed."""
        if not self.path.is_dir():
            return []
        names = [each.name for each in files]
        wanted_files, wanted_folders = set(names), folders_of(names)
        found, to_visit = [], [""]
        for folder in to_visit:  # grows as it is walked
            with os.scandir(self.path / folder) as entries:
                for entry in entries:
                    name = folder + entry.name
                    if name in wanted_folders and entry.is_dir(follow_symlinks=False):
                        to_visit.append(f"{name}/")
                    elif name in wanted_files or name in wanted_folders:
                        found.append(entry.path)
        return sorted(found)

    def refuse_clashes(self, files: Sequence[DataFile]) -> None:
        if found := self.in_the_way_of(files):
            raise _in_the_way(f"{found[0]} is in the way, and is not as batchgang left it")

    def remove_clashes(self, files: Sequence[DataFile]) -> None:
        """Only in the node's own copy of the user's folder."""
        if self.path.is_dir() and (first := next(self.path.iterdir(), None)):
            notice(
                f"warning: {self.name} came with the code and holds files such as {first}; "
                "they stay beside the data, unless it has the same names"
            )
        for each in map(Path, self.in_the_way_of(files)):
            if each.is_dir() and not each.is_symlink():
                shutil.rmtree(each)
            else:
                each.unlink()

    def holds(self, files: Sequence[DataFile], record: Record) -> bool:
        """Whether it has just these files of ours, and nobody has changed them."""
        return record.files == describe(files) and all(
            self._state_of(name, *facts) for name, facts in record.files.items()
        )

    def fill(
        self,
        files: Sequence[DataFile],
        cache: CachedSet,
        copied: Callable[[int], None] | None,
    ) -> None:
        """Makes links, or copies if there is a `copied` to tell of their bytes."""
        self.path.mkdir(parents=True, exist_ok=True)
        for folder in sorted(folders_of([each.name for each in files])):
            (self.path / folder).mkdir(exist_ok=True)
        for file in files:
            source, target = cache.path_of(file), f"{self.name}/{file.name}"
            if not copied:
                os.link(source, target)
                continue
            draft = shutil.copy2(source, f"{self.name}/{_DRAFT}")
            if not is_intact(os.stat(source), file.listed.size, file.stamp):
                summary = f"another job on this host changed {file.name} while it was copied"
                raise TransferError(Problem(summary, "Run the job again.", may_pass=True))
            if os.path.lexists(target):  # as on a file system that ignores case
                raise _in_the_way(f"{target} is there already")
            os.replace(draft, target)
            copied(file.listed.size)

    def clear(self, record: Record, changed_go_to: Path | None = None) -> None:
        """Removes our files that are unchanged, and our folders that this leaves empty."""
        folders = sorted(folders_of(list(record.files)))
        reachable = set() if self.path.is_symlink() else {""}
        for folder in folders:  # a link that has taken a folder's place leads to the user's files
            if folder.rpartition("/")[0] in reachable and not (self.path / folder).is_symlink():
                reachable.add(folder)
        moved = 0
        for name, facts in record.files.items():
            if name.rpartition("/")[0] not in reachable:
                continue
            state = self._state_of(name, *facts)
            if state:
                os.unlink(f"{self.name}/{name}")
            elif state is not None and changed_go_to:
                (changed_go_to / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(self.path / name, changed_go_to / name)
                moved += 1
        if moved:
            changed = f"{count(moved, 'file')} of {self.name}"
            where = Path.cwd() / str(changed_go_to)  # under --isolate, in the node's copy
            notice(f"warning: the job changed {changed}; its version is now in {where}")
        if reachable:
            (self.path / _DRAFT).unlink(missing_ok=True)
        inner = [f"{self.name}/{each}" for each in reversed(folders) if each in reachable]
        for folder in (*inner, *record.made):
            with contextlib.suppress(OSError):
                os.rmdir(folder)

    def _state_of(self, name: str, size_bytes: int, stamp: int) -> bool | None:
        """Whether the file is intact, or None if it is gone."""
        try:
            return is_intact(os.lstat(f"{self.name}/{name}"), size_bytes, stamp)
        except (FileNotFoundError, NotADirectoryError):
            return None


def describe(files: Sequence[DataFile]) -> dict[str, list[int]]:
    return {each.name: [each.listed.size, each.stamp] for each in files}


def _in_the_way(what: str) -> TransferError:
    advice = "Move that away, or give --data another folder. Nothing of yours was touched."
    return TransferError(Problem(shorten(what, 600), advice))
