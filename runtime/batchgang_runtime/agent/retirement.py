"""Asks this node's host to leave the fleet.

The request is a file, so the job needs no IAM permission, and cannot retire any other host.
"""

import asyncio
from pathlib import Path

from batchgang_runtime.model.fleet import RETIRE_AFTER_EXIT, RETIRE_DIR, RETIRE_NOW
from batchgang_runtime.protocol.spares import RETIRE_S, Retire
from batchgang_runtime.system.blocking import run_with_timeout
from batchgang_runtime.system.tasks import now

_POLL_S = 0.1


async def ask_host_to_leave(folder: str, order: Retire) -> str:
    """Returns why it will not, or "". The host removes the file to say that it will."""
    if not folder:
        return f"{RETIRE_DIR} is not set"
    request = Path(folder, RETIRE_AFTER_EXIT if order.after_exit else RETIRE_NOW)
    deadline = now() + RETIRE_S
    try:
        await run_with_timeout(request.touch, RETIRE_S)
        while await run_with_timeout(request.exists, RETIRE_S):
            if now() >= deadline:
                return f"the host did not answer in {RETIRE_S:g} s"
            await asyncio.sleep(_POLL_S)
    except OSError as error:
        return f"{request} cannot be made: {error.strerror or error}"
    return ""
