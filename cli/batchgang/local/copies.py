"""Copies the upload for a node, and afterwards takes away all that the job left as it was."""

import contextlib
import hashlib
import os
import shutil
import stat
from collections.abc import Callable, Mapping
from pathlib import Path

from batchgang.submit.folder import Listing, unreadable

Fingerprints = Mapping[str, str]  # by relative path

_READ_BYTES = 1024 * 1024


def copy_upload(listing: Listing, source: Path, copy: Path, go_on: Callable[[], None]) -> None:
    """`source` is the listing's root, or a copy of it. `go_on` raises to stop. Raises OSError."""
    copy.mkdir(parents=True)
    for entry in listing.entries:
        go_on()
        path = copy / entry.name
        if entry.target:
            path.symlink_to(entry.target)
        elif stat.S_ISDIR(entry.mode):
            path.mkdir()
            path.chmod(entry.mode & 0o777 | stat.S_IRWXU)  # or it could not be filled
        else:
            try:
                (source / entry.name).open("rb").close()
            except OSError as error:
                raise unreadable(entry.name, error) from None
            shutil.copyfile(source / entry.name, path)
            facts = (source / entry.name).stat()
            os.utime(path, ns=(facts.st_atime_ns, facts.st_mtime_ns))
            path.chmod(entry.mode & 0o777)
    for name, target in listing.links.items():  # into /shared or /scratch
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        (copy / name).symlink_to(target)


def take_fingerprints(copy: Path) -> dict[str, str]:
    return {
        path.relative_to(copy).as_posix(): _fingerprint(path)
        for folder, folders, files in os.walk(copy)
        for path in (Path(folder, name) for name in (*folders, *files))
    }


def remove_unchanged(copy: Path, before: Fingerprints) -> list[str]:
    """Returns the files and links that stay. It follows no link, and keeps whatever is in doubt."""
    if copy.is_symlink():
        return []
    kept = []
    for folder, folders, files in os.walk(copy, topdown=False):
        for path in (Path(folder, name) for name in (*folders, *files)):
            name = path.relative_to(copy).as_posix()
            is_bytecode = path.parent.name == "__pycache__" and path.suffix == ".pyc"
            if os.path.isdir(path) and not os.path.islink(path):  # noqa: PTH112, PTH114 (no error)
                with contextlib.suppress(OSError):
                    path.rmdir()
                continue
            with contextlib.suppress(OSError):
                if is_bytecode or (name in before and before[name] == _fingerprint(path)):
                    path.unlink()
                    continue
            kept.append(name)
    with contextlib.suppress(OSError):
        copy.rmdir()
    return sorted(kept)


def _fingerprint(path: Path) -> str:
    facts = path.lstat()
    if stat.S_ISLNK(facts.st_mode):
        return f"link to {path.readlink()}"
    if not stat.S_ISREG(facts.st_mode):
        return "no file"
    # The content counts too, as a write through a memory map may leave the time as it was.
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(_READ_BYTES):
            digest.update(piece)
    return f"{facts.st_mode:o} {facts.st_mtime_ns} {digest.hexdigest()}"
