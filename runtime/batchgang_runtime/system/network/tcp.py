"""The control port's sockets. Tests put an in-memory network in their place."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager

from batchgang_runtime.system.network.link import Link
from batchgang_runtime.system.network.ports import claim_port
from batchgang_runtime.system.processes.limits import allow_open_files

_READ_BUFFER_BYTES = 8 * 1024


class Network:
    async def connect(self, address: str, port: int) -> Link:
        """Raises OSError."""
        return Link(*await asyncio.open_connection(address, port, limit=_READ_BUFFER_BYTES))

    async def listen(
        self, port: int, backlog: int, accept: Callable[[Link], None]
    ) -> Callable[[], None]:
        """Returns the function that closes the port. Raises OSError."""
        # Those waiting, those admitted, and one backlog accepted at a stroke.
        allow_open_files(3 * backlog + 512)
        server = await asyncio.start_server(
            lambda reader, writer: accept(Link(reader, writer)),
            "0.0.0.0",  # Batch does not tell the main node which address the others were given
            port,
            limit=_READ_BUFFER_BYTES,
            backlog=backlog,
        )
        return server.close

    async def link_to_self(self) -> tuple[Link, Link]:
        """Both ends of the link between the main node's coordinator and its own agent."""
        one, other = [Link(*await asyncio.open_connection(sock=end)) for end in socket.socketpair()]
        return one, other

    def claim_port(self) -> AbstractContextManager[int]:
        return claim_port()
