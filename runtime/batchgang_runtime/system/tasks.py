"""Work that goes on beside the caller."""

import asyncio
import contextlib
from collections.abc import Coroutine, Iterator
from typing import Any, TypeVar

T = TypeVar("T")


def in_background(work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
    """A task whose exception ends the job, even if nobody awaits it."""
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
