"""Brings planned files from S3 into a folder, and harms nothing that is already there."""

import filecmp
import hashlib
import os
import shutil
import stat
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import BinaryIO

from boto3.s3.transfer import ProgressCallbackInvoker, TransferConfig, create_transfer_manager
from botocore.exceptions import ClientError
from s3transfer.exceptions import RetriesExceededError, S3DownloadFailedError
from s3transfer.manager import TransferManager
from s3transfer.utils import S3_RETRYABLE_DOWNLOAD_ERRORS

from batchgang.aws.errors import error_code
from batchgang.aws.session import Aws
from batchgang_runtime.model.output_tree import Parts, Placed, Stored, stays_inside

_FILES_AT_ONCE = 16
_FILES_PER_ROUND = 1000
_CHUNK_BYTES = 1024 * 1024
_SMALL_BYTES = 8 * 1024 * 1024  # one request fetches such a file
_TRIES = 5
_MOST_TARGET_BYTES = 4095
_GONE_OR_CHANGED = ("404", "NoSuchKey", "416", "InvalidRange")  # a running job rotates checkpoints


class Result(Enum):
    DOWNLOADED = "downloaded"
    ALREADY_THERE = "already there"
    DIFFERS = "differs"  # from a file that was there, and which stays
    FAILED = "failed"


@dataclass(frozen=True, slots=True)
class Done:
    file: Placed
    result: Result
    why: str = ""


@dataclass(frozen=True)
class Transfer:
    aws: Aws
    bucket: str
    target: Path  # exists, and is resolved
    overwrite: bool
    advance: Callable[[int], None]  # hears of further bytes, from any thread
    _folders: set[Parts] = field(default_factory=set)  # made or found, and known to be no links
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def run(self, files: Sequence[Placed]) -> list[Done]:
        config = TransferConfig(preferred_transfer_client="classic")
        plain = [file for file in files if not file.is_link]
        links = [file for file in files if file.is_link]
        pool, done = ThreadPoolExecutor(_FILES_AT_ONCE), []
        try:
            with create_transfer_manager(self.aws.s3, config) as manager:
                for kind in (plain, links):
                    for start in range(0, len(kind), _FILES_PER_ROUND):
                        some = kind[start : start + _FILES_PER_ROUND]
                        done += list(pool.map(lambda file: self._try(manager, file), some))
        finally:
            pool.shutdown(cancel_futures=True)
        return done

    def make_folder(self, parts: Parts) -> bool:
        """Follows no link. Returns False if one is in the way, which only `overwrite` removes."""
        with self._lock:
            for folder in (parts[:depth] for depth in range(1, len(parts) + 1)):
                if folder in self._folders:
                    continue
                path = self.target.joinpath(*folder)
                if path.is_symlink():
                    if not self._holds(path):
                        raise OSError("a link on its path leads out of the folder")
                    if not self.overwrite:
                        return False
                    path.unlink()
                elif path.is_file():
                    raise OSError("a file has the name of a folder on its path")
                path.mkdir(exist_ok=True)
                self._folders.add(folder)
        return True

    def _try(self, manager: TransferManager, file: Placed) -> Done:
        try:
            if not self.make_folder(file.parts[:-1]):
                self.advance(file.source.size)
                return Done(file, Result.DIFFERS)
            return Done(file, self._link(file) if file.is_link else self._bring(manager, file))
        except OSError as error:
            return Done(file, Result.FAILED, error.strerror or str(error))
        except RetriesExceededError:
            return Done(file, Result.FAILED, "the connection to S3 kept breaking")
        except S3DownloadFailedError:
            return Done(file, Result.FAILED, "the job changed it during the download")
        except ClientError as error:
            if error_code(error) not in _GONE_OR_CHANGED:
                raise
            return Done(file, Result.FAILED, "the job changed or removed it during the download")

    def _bring(self, manager: TransferManager, file: Placed) -> Result:
        path, source = self.target.joinpath(*file.parts), file.source
        there = path.lstat() if os.path.lexists(path) else None
        may_be_same = there and stat.S_ISREG(there.st_mode) and there.st_size == source.size
        if may_be_same and self._has_etag(path, source):
            self.advance(source.size)
            return Result.ALREADY_THERE
        if there and not may_be_same and not self.overwrite:
            self.advance(source.size)
            return Result.DIFFERS
        with _draft_of(path) as draft:
            if source.size <= _SMALL_BYTES:
                self._fetch_whole(source, draft)
            else:
                progress = [ProgressCallbackInvoker(self.advance)]
                manager.download(self.bucket, source.key, str(draft), subscribers=progress).result()
            if may_be_same and filecmp.cmp(draft, path, shallow=False):
                return Result.ALREADY_THERE
            if os.path.lexists(path) and not self.overwrite:
                return Result.DIFFERS
            draft.replace(path)
        return Result.DOWNLOADED

    def _link(self, file: Placed) -> Result:
        path = self.target.joinpath(*file.parts)
        if file.source.size > _MOST_TARGET_BYTES:
            raise OSError("it is a link whose target is too long")
        with _draft_of(path) as draft:
            self._fetch_whole(file.source, draft)
            target = os.fsdecode(draft.read_bytes())
            draft.unlink()
            if not stays_inside(file.parts, target) or not self._holds(path.parent / target):
                raise OSError(f"it is a link to {target}, which may lead out of the folder")
            if path.is_symlink() and path.readlink() == Path(target):
                return Result.ALREADY_THERE
            if os.path.lexists(path) and not self.overwrite:
                return Result.DIFFERS
            draft.symlink_to(target)
            draft.replace(path)
        return Result.DOWNLOADED

    def _holds(self, path: Path) -> bool:
        return Path(os.path.realpath(path)).is_relative_to(self.target)

    def _fetch_whole(self, source: Stored, draft: Path) -> None:
        """The transfer manager would ask for the size first, and pass through three threads."""
        for _ in range(_TRIES):
            body = self.aws.s3.get_object(Bucket=self.bucket, Key=source.key)["Body"]
            try:
                with closing(body), draft.open("wb") as file:
                    shutil.copyfileobj(body, file, _CHUNK_BYTES)
            except S3_RETRYABLE_DOWNLOAD_ERRORS as error:
                broken = error
            else:
                return self.advance(source.size)
        raise RetriesExceededError(broken)

    def _has_etag(self, path: Path, source: Stored) -> bool:
        """False proves nothing: under KMS, an ETag is no digest of the content."""
        etag = source.etag.strip('"')
        with path.open("rb") as file:
            if "-" not in etag:
                return etag == _digest(file, source.size).hex()
            sizes = self._part_sizes(source, int(etag.rpartition("-")[2]))
            parts = [_digest(file, size) for size in sizes]
        whole = hashlib.md5(b"".join(parts), usedforsecurity=False)
        return etag == f"{whole.hexdigest()}-{len(parts)}"

    def _part_sizes(self, source: Stored, parts: int) -> list[int]:
        """The uploader chose them, so S3 is asked: for all only if they are not alike."""

        def size_of(part: int) -> int:
            facts = self.aws.s3.head_object(Bucket=self.bucket, Key=source.key, PartNumber=part)
            return facts["ContentLength"]

        alike = [size_of(1)] * (parts - 1) + [size_of(parts)]
        return alike if sum(alike) == source.size else list(map(size_of, range(1, parts + 1)))


def stored_under(aws: Aws, bucket: str, prefix: str) -> Iterator[Stored]:
    for page in aws.s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix):
        for each in page.get("Contents", []):
            yield Stored(each["Key"], each["Size"], each["ETag"])


@contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    draft = path.with_name(f".batchgang-{os.urandom(6).hex()}")
    try:
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def _digest(file: BinaryIO, size: int) -> bytes:
    digest = hashlib.md5(usedforsecurity=False)
    while size and (chunk := file.read(min(size, _CHUNK_BYTES))):
        digest.update(chunk)
        size -= len(chunk)
    return digest.digest()
