"""Children with no ranks, which speak the real protocol to a real main node from one process."""

import asyncio
import contextlib
import itertools
import random
import time
from collections.abc import Iterator
from dataclasses import replace

from batchgang_runtime.agent.lease import Lease
from batchgang_runtime.model.options import JobOptions
from batchgang_runtime.protocol import control
from batchgang_runtime.protocol.control import Exited, Hello
from batchgang_runtime.protocol.files import CompareFiles, FilesSeen, Prepared, Stage, Staged
from batchgang_runtime.protocol.samples import STEP, WINDOWS, Profile, RankUse, sample_interval_s
from batchgang_runtime.protocol.spares import Renewal
from batchgang_runtime.protocol.wire import Message
from batchgang_runtime.system.network.dialer import dial
from batchgang_runtime.system.network.interfaces import LOOPBACK
from batchgang_runtime.system.network.link import Link, LinkLostError
from batchgang_runtime.system.network.tcp import Network
from support.sampled_gang import full_sample

PROCS = 8
_FRAME = '  File "train.py", line 41, in step\n    loss = model(batch).loss\n'
_ERROR = "ValueError: bad batch"
_TRACEBACK = f"Traceback (most recent call last):\n{_FRAME * 40}{_ERROR}"
_RAISED = Exited(0, 1, False, False, _ERROR, _TRACEBACK, True, True, 0.0)
_STOPPED = Exited(0, -15, True, False, "", "Its last output:\nstep 100", False, False, 0.0)


class SimulatedNode:
    def __init__(
        self, node: int, nodes: int, spares: int = 0, *, sends_samples: bool = False
    ) -> None:
        self._sends_samples = sends_samples
        timeouts = JobOptions.node_timeout, JobOptions.grace
        who = ("job-1", 1, "", node, nodes, 0)
        self._hello = Hello(control.PROTOCOL, *who, PROCS, False, 0, "", *timeouts, spares)
        self._last_of_gang = nodes - spares - 1
        self._running: set[int] = set()
        self._link: Link
        self._generation = 0
        self.joined_at = self.started_at = self.finished_at = 0.0

    async def live(self, port: int) -> None:
        self._link, welcome = await dial(Network(), LOOPBACK, port, self._hello, 60, lambda _: None)
        self.joined_at = time.monotonic()
        lease = None
        if welcome.needs_lease:
            lease = Lease(self._link, welcome.node_timeout_s, lambda _: None)
        self._send(Prepared())
        with contextlib.suppress(LinkLostError):
            while not self.finished_at:
                envelope = await self._link.receive()
                if lease and isinstance(envelope.message, Renewal):
                    lease.on_renewal(envelope.message)
                else:
                    self._generation = envelope.generation
                    self._obey(envelope.message)
        if lease:
            lease.close()
        self._link.close()

    def _obey(self, order: Message) -> None:
        match order:
            case Stage():
                self._send(Staged())
            case CompareFiles():
                self._send(FilesSeen())
            case control.Start(nodes=nodes):
                self._running, self.started_at = set(range(PROCS)), time.monotonic()
                if self._sends_samples:
                    ranks = range(PROCS * nodes.index(self._hello.node), 2**31)[:PROCS]
                    self._sample(ranks, sample_interval_s(len(nodes)), itertools.count())
            case control.Stop():
                self._end(_STOPPED, PROCS)
                self._send(control.Stopped())
            case control.Finish():
                self.finished_at = time.monotonic()

    def _send(self, message: Message) -> None:
        self._link.send(message, self._generation)

    def _sample(self, ranks: range, interval_s: float, numbers: Iterator[int]) -> None:
        """All that a node with 8 GPUs sends, from its sixth window on. The last node is late."""
        if number := next(numbers):
            waiting = 0.02 if self._hello.node == self._last_of_gang else 0.3
            lines = {f"model.py:{line}": (1 - waiting) / 8 for line in range(8)}
            windows = (0.5,) * WINDOWS, (waiting,) * WINDOWS
            profile = Profile(
                WINDOWS + number,
                *windows,
                2400,
                waiting,
                waiting,
                0.01,
                lines,
                False,
                windows[0][-1],
            )
            uses = [RankUse(rank, STEP, 40 * number, 2.0, waiting, 0.0, profile) for rank in ranks]
            self._send(full_sample(uses))
        if self._running:
            pause_s = interval_s if number else random.uniform(0, interval_s)
            asyncio.get_running_loop().call_later(pause_s, self._sample, ranks, interval_s, numbers)

    def die(self) -> None:
        self._link.close()

    def fail(self, ranks: int) -> None:
        self._end(_RAISED, ranks)

    def _end(self, how: Exited, ranks: int) -> None:
        for local_rank in sorted(self._running)[:ranks]:
            self._running.remove(local_rank)
            self._send(replace(how, local_rank=local_rank))


async def until_started(nodes: list[SimulatedNode], after: float = 0.0) -> None:
    while not all(node.started_at > after for node in nodes):
        await asyncio.sleep(0.02)
