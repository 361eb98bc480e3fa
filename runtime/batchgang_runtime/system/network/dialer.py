"""A child's way to the main node, which may not be listening yet."""

import asyncio
import os
import time
from collections.abc import Callable

from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.protocol.control import Hello, Refused, Welcome
from batchgang_runtime.protocol.wire import MAX_GREETING_BYTES
from batchgang_runtime.system.network.link import READ_BUFFER_BYTES, Link, LinkLostError

_TRY_TIMEOUT_S = 10.0
_FIRST_NOTICE_S, _NOTICE_INTERVAL_S = 1.0, 30.0


class UnreachableError(Exception):
    pass


async def dial(
    address: str, port: int, hello: Hello, timeout_s: float, say: Callable[[str], None]
) -> Link:
    """Raises ConfigError if the main node refuses us, UnreachableError if it never answers."""
    started = time.monotonic()
    notice_at = started + _FIRST_NOTICE_S
    fault = "no answer"
    while (left_s := started + timeout_s - time.monotonic()) > 0:
        try:
            return await asyncio.wait_for(_try(address, port, hello), min(left_s, _TRY_TIMEOUT_S))
        except asyncio.TimeoutError:
            fault = "no answer"
        except OSError as error:
            fault = os.strerror(error.errno).lower() if error.errno else str(error)
        except LinkLostError as lost:
            fault = str(lost)
        now = time.monotonic()
        if now >= notice_at:
            notice_at = now + _NOTICE_INTERVAL_S
            say(f"waiting for the main node (node {hello.main_node}) at {address}:{port}: {fault}")
        await asyncio.sleep(min(0.01 + (now - started) / 20, 0.5))
    raise UnreachableError(fault)


async def _try(address: str, port: int, hello: Hello) -> Link:
    link = Link(*await asyncio.open_connection(address, port, limit=READ_BUFFER_BYTES))
    try:
        await introduce(link, hello)
    except BaseException:
        link.close()
        raise
    return link


async def introduce(link: Link, hello: Hello) -> None:
    link.send(hello)
    answer = await link.receive(MAX_GREETING_BYTES)
    if isinstance(answer, Refused):
        raise ConfigError(f"the main node refused node {hello.node}: {answer.reason}")
    if not isinstance(answer, Welcome):
        raise LinkLostError("it is not a main node")
    link.keep_alive(hello.node_timeout_s, answer.node_timeout_s)
