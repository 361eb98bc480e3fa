"""How long a child may keep its ranks running, in a job that may go on without that node.

The main node starts no new ranks until a lost node's lease has run out. So a node that is cut off
or frozen has no ranks left by then to disturb the new gang or write over its checkpoints.
"""

import asyncio
import math
from collections.abc import Callable

from batchgang_runtime.protocol.spares import KILL_MARGIN_S, Renewal, lease_s, renewal_interval_s
from batchgang_runtime.system.network.link import Link
from batchgang_runtime.system.tasks import in_background, now


class Lease:
    """Ends the link when it runs out. `kill_all_at` is for when this process cannot act."""

    def __init__(self, link: Link, timeout_s: float, kill_all_at: Callable[[float], None]) -> None:
        self._link = link
        self._timeout_s = timeout_s  # the main node's
        self._kill_all_at = kill_all_at
        self._timer: asyncio.TimerHandle | None = None
        self._extend(now())
        self._asking = in_background(self._keep_asking())

    def on_renewal(self, renewal: Renewal) -> None:
        self.raise_if_over()
        self._extend(renewal.asked_at)

    def raise_if_over(self) -> None:
        """A process that wakes still has to read the orders that were sent to it long ago."""
        if now() >= self._ends_at:
            raise self._link.give_up()

    def close(self) -> None:
        """Call this only once no rank is left, as it also lifts the guard's deadline."""
        self._asking.cancel()
        if self._timer:
            self._timer.cancel()
        self._kill_all_at(math.inf)

    def _extend(self, asked_at: float) -> None:
        self._ends_at = asked_at + lease_s(self._timeout_s)
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_at(self._ends_at, self._link.give_up)
        self._kill_all_at(self._ends_at + KILL_MARGIN_S / 4)

    async def _keep_asking(self) -> None:
        while True:
            self._link.send(Renewal(now()))
            await asyncio.sleep(renewal_interval_s(self._timeout_s))
