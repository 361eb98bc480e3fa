"""What a node writes to S3: a mirror of its output folder, and single files."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from batchgang_runtime.model.output_keys import key_of
from batchgang_runtime.model.output_plan import OutputPlan
from batchgang_runtime.model.phrases import shorten
from batchgang_runtime.protocol.files import Problem, TransferError, Uploaded
from batchgang_runtime.workers.s3.aws import Progress, client, explained
from batchgang_runtime.workers.s3.ledger import IN_DOUBT, Ledger, Stamp
from batchgang_runtime.workers.s3.scan import Scan, scan_outputs
from batchgang_runtime.workers.s3.snapshot import FileFaultError, Snapshot

_ADVICE = "Check that the job's role may write to the bucket."
_FILES_AT_ONCE = 8
_PARTS_AT_ONCE = 16  # of 8 MiB each, in memory
_MOST_KEY_BYTES = 1024


def put_file(path: str, bucket: str, key: str) -> None:
    with explained(f"writing s3://{bucket}/{key}", _ADVICE):
        client("s3", patient=False).put_object(Bucket=bucket, Key=key, Body=Path(path).read_bytes())


def mirror(
    plan: str, bucket: str, prefix: str, ledger_file: str, last_round_s: str
) -> dict[str, object]:
    """Makes the prefix hold the plan's outputs, as far as it can.

    `last_round_s` is 0 while the job runs. At its end it is the time there is to keep trying.
    Returns the number of `files` there, what was `left_behind`, and the `problem` if there was one.
    """
    ledger, scan, problem = (
        Ledger(Path(ledger_file)),
        scan_outputs(OutputPlan.from_json(plan)),
        None,
    )
    stamps = {name: [file.size, file.changed_ns] for name, file in scan.files.items()}
    try:
        with explained(f"uploading the outputs to s3://{bucket}/{prefix}", _ADVICE):
            if stamps != ledger.stamps:  # most rounds end here, without importing boto3
                _Round(stamps, bucket, prefix, scan, ledger).run()
    except TransferError as error:
        problem = error.problem
    if scan.faults and not problem:
        name, why = min(scan.faults.items())
        summary = f"{len(scan.faults)} of the outputs stayed behind; {shorten(name, 200)!r}: {why}"
        problem = Problem(summary, "The other outputs were uploaded.")
    return {"files": len(ledger.stamps), **asdict(Uploaded(problem, tuple(scan.left_behind)))}


class _Round:
    def __init__(
        self, stamps: dict[str, Stamp], bucket: str, prefix: str, scan: Scan, ledger: Ledger
    ) -> None:
        self._stamps, self._bucket, self._prefix = stamps, bucket, prefix
        self._scan, self._ledger = scan, ledger

    def run(self) -> None:
        from concurrent.futures import ThreadPoolExecutor

        s3, found, ledger = client("s3"), self._stamps, self._ledger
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
            snapshot = Snapshot(Path(scan.files[name].path))
        except OSError as error:  # mostly a temporary file, renamed since the scan
            scan.note_error(name, error, scan.files[name].was_asked_for)
            return
        self._ledger.note(name, IN_DOUBT)
        try:
            with snapshot:
                watchers = [_Watcher(snapshot.size, progress)]
                manager.upload(snapshot, self._bucket, key, subscribers=watchers).result()
        except FileFaultError as fault:
            scan.faults[name] = str(fault)
        else:
            self._ledger.note(name, self._stamps[name])

    def _key(self, name: str) -> str:
        return self._prefix + key_of(name)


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
