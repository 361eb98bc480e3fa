"""Plain TCP connections to every node, which tell a blocked path from trouble in NCCL."""

import asyncio

from batchgang_runtime.protocol.check import PathsTried, TryPaths
from batchgang_runtime.system.processes.limits import allow_open_files
from batchgang_runtime.workers.check.forks import Tell

_TRY_S = 2.5  # time for one lost SYN to be sent again
_TRIES = 2


def report_unreachable(order: TryPaths, tell: Tell) -> None:
    async def probe_all() -> list[bool]:
        return await asyncio.gather(*map(_connects, order.addresses, order.ports))

    allow_open_files(len(order.addresses) + 256)
    reached = asyncio.run(probe_all())
    tell(PathsTried(tuple(node for node, connects in enumerate(reached) if not connects)))


async def _connects(address: str, port: int) -> bool:
    for _ in range(_TRIES):
        try:
            _, writer = await asyncio.wait_for(asyncio.open_connection(address, port), _TRY_S)
        except (OSError, asyncio.TimeoutError):
            continue
        writer.close()
        return True
    return False
