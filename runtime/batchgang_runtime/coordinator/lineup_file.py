"""Keeps a submitted job's lineup in S3, where `batchgang status` and `download` read it."""

import asyncio
from collections.abc import Callable

from batchgang_runtime.model.job_file import JobPlace
from batchgang_runtime.model.lineup import Lineup
from batchgang_runtime.protocol.files import TransferError
from batchgang_runtime.system.s3 import S3Worker

_LOOK_S = 2.0
_RETRY_S = 30.0


async def keep_lineup_in_s3(
    lineup: Callable[[], Lineup | None], s3: S3Worker, place: JobPlace, attempt: int
) -> None:
    """Runs until it is cancelled. The report has the last word."""
    stored = None
    while True:
        await asyncio.sleep(_LOOK_S)
        if (current := lineup()) and current != stored:
            try:
                await s3.put(current.to_json(), place.bucket, place.lineup_key(attempt))
                stored = current
            except (OSError, TransferError):
                await asyncio.sleep(_RETRY_S)
