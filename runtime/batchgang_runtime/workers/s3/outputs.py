"""What a node writes to S3: a mirror of its output folder, and single files."""

import errno
import os
import stat
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from batchgang_runtime.model import tags
from batchgang_runtime.model.phrases import shorten
from batchgang_runtime.protocol.files import Problem, TransferError
from batchgang_runtime.workers.s3.aws import Progress, client, explained, notice
from batchgang_runtime.workers.s3.ledger import IN_DOUBT, Ledger, Stamp
from batchgang_runtime.workers.s3.snapshot import FileFaultError, Snapshot

_ADVICE = "Check that the job's role may write to the bucket."
_FILES_AT_ONCE = 8
_PARTS_AT_ONCE = 16  # of 8 MiB each, in memory
_MOST_KEY_BYTES = 1024
_LEADS_NOWHERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)


@dataclass
class _Scan:
    """By name under the folder."""

    files: dict[str, Stamp] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)
    outer_links: list[str] = field(default_factory=list)
    is_whole: bool = True  # if not, a file that it lacks may only have moved

    def note_error(self, name: str, error: OSError) -> None:
        self.is_whole = False
        if error.errno not in _LEADS_NOWHERE:
            self.faults[name] = error.strerror or str(error)


def put_file(path: str, bucket: str, key: str) -> None:
    with explained(f"writing s3://{bucket}/{key}", _ADVICE):
        client("s3", patient=False).put_object(Bucket=bucket, Key=key, Body=Path(path).read_bytes())


def mirror(folder: str, bucket: str, prefix: str, ledger_file: str) -> int:
    """Makes the prefix equal to the folder, as far as it can. Returns the number of files there."""
    with explained(f"uploading {folder} to s3://{bucket}/{prefix}", _ADVICE):
        ledger, scan = Ledger(Path(ledger_file)), _scan(Path(folder))
        _tell_once(scan.outer_links, Path(ledger_file).with_suffix(".links"))
        if scan.files != ledger.stamps:  # most rounds end here, without importing boto3
            _Round(Path(folder), bucket, prefix, scan, ledger).run()
    if scan.faults:
        name, why = min(scan.faults.items())
        summary = f"{len(scan.faults)} of the outputs stayed behind; {shorten(name, 200)!r}: {why}"
        raise TransferError(Problem(summary, "The other outputs were uploaded."))
    return len(ledger.stamps)


class _Round:
    def __init__(self, folder: Path, bucket: str, prefix: str, scan: _Scan, ledger: Ledger) -> None:
        self._folder, self._bucket, self._prefix = folder, bucket, prefix
        self._scan, self._ledger = scan, ledger

    def run(self) -> None:
        from concurrent.futures import ThreadPoolExecutor

        s3, found, ledger = client("s3"), self._scan.files, self._ledger
        # The small ones first: Batch's SIGKILL may leave no time for all.
        changed = sorted(
            (name for name in found if found[name] != ledger.stamps.get(name)),
            key=found.__getitem__,
        )
        progress = Progress("uploading the outputs", sum(found[name][0] for name in changed))
        with _transfer_manager(s3) as manager, ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            for _ in pool.map(lambda name: self._send(manager, name, progress), changed):
                pass
        # Only now, so that an old checkpoint outlives a failed upload of the one that replaced it.
        if self._scan.is_whole and not self._scan.faults:
            for name in ledger.stamps.keys() - found.keys():
                ledger.note(name, IN_DOUBT)
                s3.delete_object(Bucket=self._bucket, Key=self._key(name))
                ledger.note(name, None)

    def _send(self, manager: Any, name: str, progress: Progress) -> None:
        key, scan = self._key(name), self._scan
        if len(key.encode()) > _MOST_KEY_BYTES:
            scan.faults[name] = f"its path is too long for S3's {_MOST_KEY_BYTES:,} bytes"
            return
        try:
            snapshot = Snapshot(self._folder / name)
        except OSError as error:  # mostly a temporary file, renamed since the scan
            scan.note_error(name, error)
            return
        self._ledger.note(name, IN_DOUBT)
        try:
            with snapshot:
                watchers = [_Watcher(snapshot.size, progress)]
                manager.upload(snapshot, self._bucket, key, subscribers=watchers).result()
        except FileFaultError as fault:
            scan.faults[name] = str(fault)
        else:
            self._ledger.note(name, scan.files[name])

    def _key(self, name: str) -> str:
        return self._prefix + os.fsencode(name).decode(errors="backslashreplace")


@dataclass(frozen=True)
class _Watcher:
    """One of s3transfer's subscribers."""

    size: int
    progress: Progress

    def on_queued(self, future: Any, **_: object) -> None:
        future.meta.provide_transfer_size(self.size)  # past 80 GB, parts must be larger

    def on_progress(self, bytes_transferred: int, **_: object) -> None:
        self.progress(bytes_transferred)


def _transfer_manager(s3: Any) -> Any:
    from s3transfer.manager import TransferConfig, TransferManager

    config = TransferConfig(
        max_submission_concurrency=_FILES_AT_ONCE,
        max_request_concurrency=_PARTS_AT_ONCE,
        max_in_memory_upload_chunks=_PARTS_AT_ONCE,
    )
    return TransferManager(s3, config)


def _scan(folder: Path) -> _Scan:
    scan = _Scan()

    def on_error(error: OSError) -> None:
        scan.note_error(os.path.relpath(error.filename, folder), error)

    for parent, folders, files in os.walk(folder, onerror=on_error):
        for path in (Path(parent, name) for name in folders):
            if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(folder):
                scan.outer_links.append(str(path))
        for path in (Path(parent, name) for name in files):
            name = str(path.relative_to(folder))
            try:
                facts = path.stat()
            except OSError as error:
                if error.errno not in _LEADS_NOWHERE or not os.path.lexists(path):
                    scan.note_error(name, error)
                continue
            if stat.S_ISREG(facts.st_mode):
                scan.files[name] = [facts.st_size, facts.st_ctime_ns]
    return scan


def _tell_once(outer_links: list[str], told_file: Path) -> None:
    told = Ledger(told_file)
    for link in outer_links:
        if link not in told.stamps:
            notice(f"{tags.WARNING}not uploading {link}: it links to a folder elsewhere")
            told.note(link, IN_DOUBT)
