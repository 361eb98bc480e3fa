"""Offers this node's working folder and its ranks' variables to a shell on the same node.

They hold the job's secrets, so they are written nowhere, and go only to this user and to root.
"""

import asyncio
import contextlib
import json
import os
import socket
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from batchgang_runtime.protocol import entry
from batchgang_runtime.system.tasks import in_background, with_timeout

_SEND_S = 10.0


class EntryOffer:
    """Listens on a local socket until `close`. If it cannot, the job runs without it."""

    def __init__(self, job_id: str, node: int, variables: Callable[[], Mapping[str, str]]) -> None:
        self._variables = variables
        self._stack = contextlib.ExitStack()
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                self._listen(entry.address(job_id, node))

    def close(self) -> None:
        self._stack.close()

    def _listen(self, address: str) -> None:
        listener, loop = (
            self._stack.enter_context(socket.socket(socket.AF_UNIX)),
            asyncio.get_running_loop(),
        )
        listener.bind(address)
        listener.listen()
        listener.setblocking(False)
        loop.add_reader(listener, self._accept, listener)
        self._stack.callback(loop.remove_reader, listener)

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            in_background(self._answer(listener.accept()[0]))

    async def _answer(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError, asyncio.TimeoutError):
            if entry.peer_user(connection) in (0, os.getuid()):
                connection.setblocking(False)
                offer = json.dumps([str(Path.cwd()), dict(self._variables())]).encode()
                sending = asyncio.get_running_loop().sock_sendall(connection, offer)
                await with_timeout(_SEND_S, sending)
