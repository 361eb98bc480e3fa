"""The main node's control port. Whatever does not greet properly is dropped here."""

import asyncio
import os
from collections.abc import Callable

from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.protocol.control import Hello
from batchgang_runtime.protocol.wire import MAX_GREETING_BYTES
from batchgang_runtime.system.network.link import Link, LinkLostError
from batchgang_runtime.system.network.tcp import Network
from batchgang_runtime.system.tasks import in_background, with_timeout

_GREETING_TIMEOUT_S = 10.0
_ROOM_FOR_STRANGERS = 128


class Listener:
    def __init__(
        self,
        network: Network,
        nodes: int,
        on_hello: Callable[[Link, Hello], None],
        on_stranger: Callable[[Link, str], None],
    ) -> None:
        self._network = network
        self._most_waiting = nodes + _ROOM_FOR_STRANGERS
        self._on_hello = on_hello
        self._on_stranger = on_stranger
        self._waiting: dict[Link, asyncio.Task[None]] = {}
        self._close_port: Callable[[], None] = lambda: None

    async def open(self, port: int) -> None:
        try:
            self._close_port = await self._network.listen(port, self._most_waiting, self._accept)
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno else error
            raise ConfigError(
                f"the main node cannot listen on port {port}: {reason}",
                "Give every node another --port, and check that only one is the main node.",
            ) from None

    def close(self) -> None:
        self._close_port()
        for link in list(self._waiting):
            self._drop(link)

    def _accept(self, link: Link) -> None:
        if len(self._waiting) >= self._most_waiting:
            # The oldest goes, so idle strangers cannot keep a node out. A node would dial again.
            self._drop(next(iter(self._waiting)))
        self._waiting[link] = in_background(self._greet(link))

    def _drop(self, link: Link) -> None:
        self._waiting.pop(link).cancel()
        link.close()

    async def _greet(self, link: Link) -> None:
        greeting, fault = None, "it did not greet"
        try:
            receiving = link.receive(MAX_GREETING_BYTES)
            greeting = (await with_timeout(_GREETING_TIMEOUT_S, receiving)).message
        except LinkLostError as lost:
            fault = str(lost)
        except asyncio.TimeoutError:
            pass
        if self._waiting.pop(link, None) is None:
            return
        if isinstance(greeting, Hello):
            self._on_hello(link, greeting)
        else:
            self._on_stranger(link, fault)
            link.close()
