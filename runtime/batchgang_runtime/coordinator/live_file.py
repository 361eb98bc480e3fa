"""Keeps the job's snapshot in a file, and for a submitted job a copy of that in S3."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

from batchgang_runtime.model.job_file import JobPlace
from batchgang_runtime.model.live import Snapshot
from batchgang_runtime.protocol.files import TransferError
from batchgang_runtime.system.blocking import run_in_turn
from batchgang_runtime.system.s3 import S3Worker

_FIRST_WRITE_S = 1.0
_FIRST_COPY_S = 3.0  # a job that ends at once starts no process for it
_LIFETIME_S = 24 * 3600.0
_RETRY_S = 60.0


async def keep_in_file(snapshot: Callable[[], Snapshot], path: Path, interval_s: float) -> None:
    """Runs until it is cancelled. A snapshot that cannot be written is dropped."""
    writing = threading.Lock()

    def write(text: str) -> None:
        draft = path.with_name(f".{path.name}")
        draft.write_text(text)
        draft.replace(path)

    await asyncio.sleep(_FIRST_WRITE_S)
    while True:
        with contextlib.suppress(OSError):
            await run_in_turn(writing, partial(write, snapshot().to_json()), interval_s)
        await asyncio.sleep(interval_s / 2)


async def keep_in_s3(path: Path, s3: S3Worker, place: JobPlace, interval_s: float) -> None:
    """Runs until it is cancelled. One process does it all, as starting boto3 is the dear part."""
    await asyncio.sleep(_FIRST_COPY_S)
    while True:
        with contextlib.suppress(TransferError):
            where = str(path), place.bucket, place.live_key
            await s3.run(_LIFETIME_S, "keep-copying", *where, str(interval_s))
        await asyncio.sleep(_RETRY_S)
