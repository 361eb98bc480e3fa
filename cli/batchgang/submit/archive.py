"""A listed folder as a .tar.gz, named by what it holds and not by when that was written."""

import gzip
import hashlib
import os
import stat
import tarfile
from collections.abc import Callable
from typing import IO, BinaryIO, cast

from batchgang.submit.folder import Entry, Listing, unreadable
from batchgang_infra.names import CODE_PREFIX
from batchgang_runtime.model.errors import ConfigError

_MTIME = 946_684_800  # the year 2000: a wheel cannot be built from files older than 1980

Advance = Callable[[int], object]  # is told of each further run of bytes


def code_key(listing: Listing, advance: Advance) -> str:
    """Where the folder belongs in the bucket. It costs one reading, and no compression."""
    return _write_tar(listing, None, advance)


def pack(listing: Listing, file: IO[bytes], advance: Advance) -> str:
    """Returns the key of what it wrote, which differs from `code_key` after an edit meanwhile."""
    with gzip.GzipFile("", "wb", compresslevel=3, fileobj=file, mtime=0) as compressed:
        return _write_tar(listing, compressed, advance)


class _Tap:
    """Hashes what is written to it, and passes it on."""

    def __init__(self, onward: gzip.GzipFile | None, advance: Advance) -> None:
        self.digest = hashlib.sha256()
        self._onward, self._advance, self._written = onward, advance, 0

    def write(self, data: bytes) -> None:
        self.digest.update(data)
        self._written += len(data)
        self._advance(len(data))
        if self._onward:
            try:
                self._onward.write(data)
            except OSError as error:
                advice = "Point TMPDIR at a disk with room."
                raise ConfigError(f"cannot pack the folder: {error.strerror}", advice) from None

    def tell(self) -> int:
        return self._written


def _write_tar(listing: Listing, onward: gzip.GzipFile | None, advance: Advance) -> str:
    tap = _Tap(onward, advance)
    with tarfile.TarFile(mode="w", fileobj=cast(BinaryIO, tap), encoding="utf-8") as tar:
        for entry in listing.entries:
            try:
                _add(tar, listing, entry)
            except OSError as error:
                raise unreadable(entry.name, error) from None
    return f"{CODE_PREFIX}{tap.digest.hexdigest()}.tar.gz"


def _add(tar: tarfile.TarFile, listing: Listing, entry: Entry) -> None:
    member = tarfile.TarInfo(entry.name)
    member.mode, member.mtime = entry.mode & 0o777, _MTIME
    if stat.S_ISREG(entry.mode):
        with (listing.root / entry.name).open("rb") as content:
            member.size = os.fstat(content.fileno()).st_size
            tar.addfile(member, content)
    else:
        member.type = tarfile.SYMTYPE if entry.target else tarfile.DIRTYPE
        member.linkname = entry.target
        tar.addfile(member)
