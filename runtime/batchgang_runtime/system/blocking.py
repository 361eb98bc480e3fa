"""Touches a file system that may be stuck, without stopping this node's heartbeats."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


async def run_with_timeout(timeout_s: float, chore: Callable[[], T]) -> T:
    """Raises OSError, also when time runs out.

    Not asyncio.to_thread, as the process could not exit while that thread was stuck.
    """
    loop = asyncio.get_running_loop()
    done = asyncio.Event()
    outcome: list[T | Exception] = []

    def work() -> None:
        try:
            outcome.append(chore())
        except Exception as error:
            outcome.append(error)
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(done.set)

    threading.Thread(target=work, daemon=True).start()
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(done.wait(), timeout_s)
    if not outcome:
        raise OSError(f"the file system did not answer in {timeout_s:g} s")
    if isinstance(result := outcome[0], Exception):
        raise result
    return result
