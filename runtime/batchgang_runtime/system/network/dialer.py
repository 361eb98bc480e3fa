"""A child's way to the main node, which may not be listening yet."""

import asyncio
import contextlib
import os
from collections.abc import Callable

from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.protocol.control import Hello, Refused, Welcome
from batchgang_runtime.protocol.wire import MAX_GREETING_BYTES
from batchgang_runtime.system.network.link import Link, LinkLostError
from batchgang_runtime.system.network.tcp import Network
from batchgang_runtime.system.tasks import now, running, with_timeout

_NO_ANSWER = "no answer"
_CONNECT_S = 10.0
_FIRST_NOTICE_S, _NOTICE_INTERVAL_S = 1.0, 30.0


class UnreachableError(Exception):
    pass


async def dial(
    network: Network,
    address: str,
    port: int,
    hello: Hello,
    timeout_s: float,
    say: Callable[[str], None],
) -> tuple[Link, Welcome]:
    """Raises ConfigError if the main node refuses us, UnreachableError if it never answers."""
    started, fault = now(), _NO_ANSWER
    deadline = started + timeout_s

    async def keep_saying_why() -> None:
        await asyncio.sleep(_FIRST_NOTICE_S)
        while True:
            say(f"waiting for the main node (node {hello.main_node}) at {address}:{port}: {fault}")
            await asyncio.sleep(_NOTICE_INTERVAL_S)

    with running(keep_saying_why()):
        while (left_s := deadline - now()) > 0:
            try:
                link = await with_timeout(min(left_s, _CONNECT_S), network.connect(address, port))
                fault = _NO_ANSWER
                # Never hang up on a greeting to dial again. A main node that was only stalled
                # would admit the dead connection, and take it for a lost node.
                return link, await with_timeout(deadline - now(), _introduce(link, hello))
            except asyncio.TimeoutError:
                fault = _NO_ANSWER
            except OSError as error:
                fault = os.strerror(error.errno).lower() if error.errno else str(error)
            except LinkLostError as lost:
                fault = str(lost)
            await asyncio.sleep(min(0.01 + (now() - started) / 20, 0.5))
    raise UnreachableError(fault)


async def _introduce(link: Link, hello: Hello) -> Welcome:
    """Greets the main node and starts the heartbeats. Closes the link if that fails."""
    with contextlib.ExitStack() as on_error:
        on_error.callback(link.close)
        link.send(hello)
        answer = (await link.receive(MAX_GREETING_BYTES)).message
        if isinstance(answer, Refused):
            raise ConfigError(f"the main node refused node {hello.node}: {answer.reason}")
        if not isinstance(answer, Welcome):
            raise LinkLostError("it is not a main node")
        on_error.pop_all()
    link.keep_alive(hello.node_timeout_s, answer.node_timeout_s)
    return answer
