"""Time and background work on the event loop."""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any, TypeVar

T = TypeVar("T")


def now() -> float:
    """The loop's monotonic clock. Control logic reads no other, so that a test can replace it."""
    return asyncio.get_running_loop().time()


async def with_timeout(timeout_s: float, work: Awaitable[T]) -> T:
    """Raises asyncio.TimeoutError. Unlike `wait_for` before 3.12, it never loses a cancellation."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.wait([task], timeout=timeout_s)
        if not task.done():
            raise asyncio.TimeoutError
        return task.result()
    finally:
        task.cancel()


class Changes:
    """Lets any number of tasks wait for conditions, which they look at whenever it is woken."""

    def __init__(self) -> None:
        self._changed = asyncio.Event()

    def wake(self) -> None:
        self._changed.set()

    async def until(self, done: Callable[[], bool], deadline: float) -> None:
        while not done() and now() < deadline:
            await self.next(deadline)

    async def next(self, deadline: float) -> None:
        self._changed.clear()
        loop = asyncio.get_running_loop()
        timer = loop.call_at(deadline, self.wake) if deadline < math.inf else None
        try:
            await self._changed.wait()
        finally:
            if timer:
                timer.cancel()


def in_background(work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
    """Starts a task whose exception ends the job, even if nobody awaits it."""
    task = asyncio.create_task(work)
    task.add_done_callback(lambda done: done.cancelled() or done.result())
    return task


@contextlib.contextmanager
def running(work: Coroutine[Any, Any, None]) -> Iterator[None]:
    """Runs `work` in the background until the block ends."""
    task = in_background(work)
    try:
        yield
    finally:
        task.cancel()
