"""What the Store asks of a library that moves objects: awscrt, or boto3 in an image without it."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

PART_BYTES = 8 * 2**20
_MOST_PARTS = 10_000

Done = Callable[[Exception | None], None]  # called once, from any thread
OnBytes = Callable[[int], None]


class Listed(NamedTuple):
    key: str
    size: int
    etag: str


class Body(Protocol):
    """What an upload sends. It is read once, from its start, and may raise FileFaultError."""

    size: int

    def read(self, most_bytes: int = -1, /) -> bytes: ...

    def readinto(self, buffer: memoryview, /) -> int: ...


class Engine(Protocol):
    """Each request is only started."""

    at_once: int  # how many are worth starting

    def get(self, listed: Listed, path: str, progress: OnBytes, done: Done) -> None: ...

    def put(self, key: str, body: Body, progress: OnBytes, done: Done) -> None: ...

    def delete(self, key: str, done: Done) -> None: ...

    def close(self) -> None:
        """Cancels what is under way, and waits a moment for that."""


def part_bytes(size: int) -> int:
    """It depends on the size alone, so equal files get equal ETags on every node and engine.

    A file of at most one part goes in a single request.
    """
    part = PART_BYTES
    while size > part * _MOST_PARTS:
        part *= 2
    return part
