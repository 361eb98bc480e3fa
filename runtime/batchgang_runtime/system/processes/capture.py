"""Runs a short-lived helper under a deadline."""

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence

from batchgang_runtime.system.output.relay import Relay
from batchgang_runtime.system.processes.children import Children
from batchgang_runtime.system.processes.table import send_signal

_KEPT_BYTES = 8 * 1024 * 1024


async def capture(
    children: Children,
    argv: Sequence[str],
    environ: Mapping[str, str],
    timeout_s: float,
    on_errors: Callable[[str], None] | None = None,
    stdin: bytes = b"",
) -> tuple[int | None, str]:
    """Returns the exit code, None if it ran out of time, and its output.

    Standard error is part of that unless `on_errors` takes it.
    """
    output = bytearray()
    exited: asyncio.Future[int] = asyncio.get_running_loop().create_future()
    feeding = contextlib.ExitStack()
    try:
        pipe = feeding.enter_context(_fed_with(stdin)) if stdin else subprocess.DEVNULL
        child = children.spawn(argv, environ, exited.set_result, helper=True, stdin=pipe)
    except OSError as error:
        feeding.close()
        return 126, str(error)

    def keep(lines: bytes) -> None:
        output.extend(lines[: _KEPT_BYTES - len(output)])

    def on_stderr(lines: bytes) -> None:
        on_errors(lines.decode().rstrip()) if on_errors else keep(lines)

    relays = [Relay(child.stdout, keep), Relay(child.stderr, on_stderr)]
    try:
        await asyncio.wait([exited], timeout=timeout_s)
    finally:
        if not exited.done():
            send_signal(-child.pid, signal.SIGKILL)
        for relay in relays:
            relay.close()
        feeding.close()
    return exited.result() if exited.done() else None, output.decode(errors="replace")


@contextlib.contextmanager
def _fed_with(data: bytes) -> Iterator[int]:
    """Yields a pipe from which `data` can be read. A slow reader never blocks the loop."""
    loop, left = asyncio.get_running_loop(), memoryview(data)
    reading, writing = os.pipe()
    os.set_blocking(writing, False)

    def write() -> None:
        nonlocal left
        with contextlib.suppress(BlockingIOError):
            left = left[os.write(writing, left) :]
        if not left:
            close()

    def close() -> None:
        loop.remove_writer(writing)
        os.close(writing)

    loop.add_writer(writing, write)
    try:
        yield reading
    finally:
        if left:
            close()
        os.close(reading)
