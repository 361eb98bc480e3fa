"""Moves objects with boto3 alone, at several times the CPU for each."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from s3transfer.manager import TransferConfig, TransferManager

from batchgang_runtime.workers.s3.engine import PART_BYTES, Body, Done, Listed, OnBytes

_PARTS_AT_ONCE = 16  # in memory


class BotoEngine:
    at_once = 8

    def __init__(self, s3: Any, bucket: str) -> None:
        self._s3, self._bucket = s3, bucket
        config = TransferConfig(
            multipart_threshold=PART_BYTES + 1,
            multipart_chunksize=PART_BYTES,  # s3transfer doubles it as `part_bytes` does
            max_submission_concurrency=self.at_once,
            max_request_concurrency=_PARTS_AT_ONCE,
            max_in_memory_upload_chunks=_PARTS_AT_ONCE,
        )
        self._manager = TransferManager(s3, config)
        self._pool = ThreadPoolExecutor(self.at_once)
        self._uploads: set[Any] = set()

    def get(self, listed: Listed, path: str, progress: OnBytes, done: Done) -> None:
        def work() -> None:
            # s3transfer takes no IfMatch, and would accept an object that has changed.
            where = {"Bucket": self._bucket, "Key": listed.key, "IfMatch": f'"{listed.etag}"'}
            with Path(path).open("wb") as file:
                body = self._s3.get_object(**where)["Body"]
                while chunk := body.read(2**20):
                    progress(file.write(chunk))

        self._start(work, done)

    def put(self, key: str, body: Body, progress: OnBytes, done: Done) -> None:
        def work() -> None:
            watchers = [_Watcher(body.size, progress)]
            upload = self._manager.upload(body, self._bucket, key, subscribers=watchers)  # type: ignore[arg-type]
            self._uploads.add(upload)
            try:
                upload.result()
            finally:
                self._uploads.discard(upload)

        self._start(work, done)

    def delete(self, key: str, done: Done) -> None:
        self._start(lambda: self._s3.delete_object(Bucket=self._bucket, Key=key), done)

    def close(self) -> None:
        for upload in self._uploads.copy():
            upload.cancel()
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _start(self, work: Callable[[], object], done: Done) -> None:
        def run() -> None:
            try:
                work()
            except Exception as error:
                done(error)
            else:
                done(None)

        self._pool.submit(run)


@dataclass(frozen=True)
class _Watcher:
    """One of s3transfer's subscribers."""

    size: int
    progress: OnBytes

    def on_queued(self, future: Any, **_: object) -> None:
        future.meta.provide_transfer_size(self.size)  # past 80 GB, parts must be larger

    def on_progress(self, bytes_transferred: int, **_: object) -> None:
        self.progress(bytes_transferred)
