"""Touches a file system that may be stuck, without stopping this node's heartbeats."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

from batchgang_runtime.system.tasks import with_timeout

FILE_SYSTEM_TIMEOUT_S = 60.0

T = TypeVar("T")


class _DaemonThreads(Executor):
    """With asyncio's own threads, the process could not exit while one of them was stuck."""

    def submit(self, call: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def work() -> None:
            try:
                future.set_result(call(*arguments, **keywords))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        return future


async def run_with_timeout(call: Callable[[], T], timeout_s: float = FILE_SYSTEM_TIMEOUT_S) -> T:
    """Runs `call` in a thread. Raises what it raises, or OSError when time runs out."""
    done = asyncio.get_running_loop().run_in_executor(_DaemonThreads(), call)
    try:
        return await with_timeout(timeout_s, done)
    except asyncio.TimeoutError:
        raise OSError(f"the file system did not answer in {timeout_s:g} s") from None


async def run_in_turn(turn: threading.Lock, call: Callable[[], T], timeout_s: float) -> T:
    """For a call that comes again and again: while one is stuck, the next raises OSError."""
    if not turn.acquire(blocking=False):
        raise OSError("the file system has yet to answer")

    def call_and_release() -> T:
        try:
            return call()
        finally:
            turn.release()

    try:
        return await run_with_timeout(call_and_release, timeout_s)
    except RuntimeError as error:  # the job has used up the threads
        with contextlib.suppress(RuntimeError):
            turn.release()
        raise OSError(error) from None
