"""Gives a running job's stacks to whoever asks: by a signal to a node, or through S3.

Nothing outside the VPC can reach a node, so `batchgang stacks` leaves its request as a small object
in the job's folder.
"""

import asyncio
import contextlib
import json
import time
from collections.abc import Awaitable, Callable

from batchgang_runtime.model.job_file import JobPlace
from batchgang_runtime.protocol.files import TransferError
from batchgang_runtime.protocol.hangs import ANSWER_KEY, REQUEST_KEY
from batchgang_runtime.system.output.console import Console
from batchgang_runtime.system.s3 import S3Worker
from batchgang_runtime.system.tasks import in_background

_FIRST_LOOK_S = 5.0  # boto3's import would compete with the ranks' own
_LIFETIME_S = 24 * 3600.0
_RETRY_S = 60.0


class StackRequests:
    def __init__(self, console: Console, describe: Callable[[], Awaitable[str]]) -> None:
        self._console = console
        self._describe = describe
        self._printing: asyncio.Task[None] | None = None

    def print_stacks(self) -> None:
        if self._printing is None or self._printing.done():
            self._printing = in_background(self._print())

    async def serve(self, s3: S3Worker, place: JobPlace | None) -> None:
        """Answers a submitted job's requests until it is cancelled."""
        answered = ""
        await asyncio.sleep(_FIRST_LOOK_S)
        while place:
            with contextlib.suppress(TransferError):  # nobody asked, as far as we know
                where = place.bucket, place.prefix + REQUEST_KEY
                request = await s3.run(_LIFETIME_S, "await-request", *where, answered)
                if await self._answer(s3, place):
                    answered = request
                    continue
            await asyncio.sleep(_RETRY_S)

    async def _print(self) -> None:
        self._console.say(await self._describe())

    async def _answer(self, s3: S3Worker, place: JobPlace) -> bool:
        answer = json.dumps({"time": time.time(), "stacks": await self._describe()})
        try:
            await s3.put(answer, place.bucket, place.prefix + ANSWER_KEY)
        except (OSError, TransferError) as error:
            self._console.warn(f"the stacks that were asked for were not sent: {error}")
            return False
        return True
