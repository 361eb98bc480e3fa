"""Moves files between one bucket and this node's disk."""

import contextlib
import math
import queue
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, Protocol, TypeVar

from batchgang_runtime.protocol.files import TransferError
from batchgang_runtime.workers.s3.aws import client, explain, explained, new_session
from batchgang_runtime.workers.s3.engine import Body, Done, Engine, OnBytes
from batchgang_runtime.workers.s3.engine import Listed as Listed

_ADVICE = "Check that the bucket is among [access] read_buckets in batchgang.toml."


class Change(Protocol):
    """An object to write, or to delete."""

    @property
    def key(self) -> str: ...

    @property
    def size(self) -> int: ...

    def begin(self) -> Body | None:
        """Called when its turn has come. Returns the content, or None to delete the object."""


T = TypeVar("T")
C = TypeVar("C", bound=Change)


class Store:
    """A patient one retries each request for about half a minute, or longer."""

    def __init__(
        self, bucket: str, *, patient: bool = True, advice_if_refused: str = _ADVICE
    ) -> None:
        self._bucket, self._patient, self._advice = bucket, patient, advice_if_refused
        self._session = new_session()

    @cached_property
    def _s3(self) -> Any:
        return client("s3", patient=self._patient, session=self._session)

    def list(self, prefix: str) -> Iterator[Listed]:
        """Every object whose key starts with `prefix`, in order of key. Raises TransferError."""
        with explained(f"listing s3://{self._bucket}/{prefix}", self._advice):
            pages = self._s3.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=self._bucket, Prefix=prefix):
                for each in page.get("Contents", ()):
                    yield Listed(each["Key"], each["Size"], each["ETag"].strip('"'))

    def download(
        self, files: Iterable[tuple[Listed, str]], progress: OnBytes
    ) -> Iterator[tuple[Listed, TransferError | None]]:
        """Writes each object to its path, whose folder must exist, and yields it when it is done.

        An object that has changed since it was listed is an error. After an error, the file may be
        partly written, and the other files go on. `progress` gets numbers of bytes, from any
        thread.
        """

        def start(engine: Engine, file: tuple[Listed, str], done: Done) -> None:
            engine.get(*file, progress, done)

        for (listed, _), error in self._run(files, start):
            doing = f"downloading s3://{self._bucket}/{listed.key}"
            yield listed, explain(error, doing, self._advice) if error else None

    def apply(
        self, changes: Sequence[C], progress: OnBytes, deadline: float = math.inf
    ) -> Iterator[tuple[C, Exception | None]]:
        """Begins them in order, and yields each when it is done, with whatever it raised.

        At the deadline, by `time.monotonic`, the rest are cancelled and not yielded.
        """

        def start(engine: Engine, change: C, done: Done) -> None:
            if (body := change.begin()) is None:
                engine.delete(change.key, done)
            else:
                engine.put(change.key, body, progress, done)

        largest_bytes = max((each.size for each in changes), default=0)
        return self._run(changes, start, deadline, largest_bytes)

    def abort_uploads(self, prefix: str) -> None:
        """Discards the parts that killed uploads have left, if S3 allows that."""
        with contextlib.suppress(Exception):  # the bucket's lifecycle rule is the second line
            s3 = client("s3", patient=False, session=self._session)
            found = s3.list_multipart_uploads(Bucket=self._bucket, Prefix=prefix)
            for each in found.get("Uploads", ()):
                where = {"Key": each["Key"], "UploadId": each["UploadId"]}
                s3.abort_multipart_upload(Bucket=self._bucket, **where)

    def _run(
        self,
        items: Iterable[T],
        start: Callable[[Engine, T, Done], None],
        deadline: float = math.inf,
        largest_bytes: int = 0,
    ) -> Iterator[tuple[T, Exception | None]]:
        """Only a few are under way at a time, so memory does not grow with their number."""
        waiting = iter(items)
        if (item := next(waiting, None)) is None:
            return
        try:
            engine = self._new_engine(largest_bytes)
        except Exception as error:
            yield item, error
            for item in waiting:
                yield item, error
            return
        ended: queue.SimpleQueue[tuple[T, Exception | None]] = queue.SimpleQueue()

        def end(item: T, error: Exception | None) -> None:
            ended.put((item, error))

        under_way = 0
        with contextlib.closing(engine):
            while (item is not None or under_way) and (left_s := deadline - time.monotonic()) > 0:
                if item is not None and under_way < engine.at_once:
                    under_way += 1
                    try:
                        start(engine, item, partial(end, item))
                    except Exception as error:
                        end(item, error)
                    item = next(waiting, None)
                    continue
                try:
                    result = ended.get(timeout=min(left_s, 3600))
                except queue.Empty:
                    continue
                under_way -= 1
                yield result

    def _new_engine(self, largest_bytes: int) -> Engine:
        try:
            from batchgang_runtime.workers.s3.crt_engine import CrtEngine, locate
        except ImportError:
            pass  # a user's own image
        else:
            if address := locate(self._s3, self._bucket):
                return CrtEngine(self._session, address, largest_bytes, self._patient)
        from batchgang_runtime.workers.s3.boto_engine import BotoEngine

        return BotoEngine(self._s3, self._bucket)
