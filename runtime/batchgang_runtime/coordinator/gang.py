"""The main node's hold on its nodes, through which every stage gives orders and waits."""

import asyncio
import contextlib
import math
import signal
import time
from collections.abc import Callable, Iterator

from batchgang_runtime.coordinator.roster import Roster
from batchgang_runtime.diagnosis import blame, verdicts
from batchgang_runtime.diagnosis.events import Event, Fault, NodeLost, NodeSignalled
from batchgang_runtime.model.node_job import command_layout
from batchgang_runtime.model.options import JobOptions
from batchgang_runtime.model.phrases import numbered
from batchgang_runtime.model.verdict import Verdict
from batchgang_runtime.protocol import control
from batchgang_runtime.protocol.control import Hello
from batchgang_runtime.protocol.wire import Message
from batchgang_runtime.system.output.console import Console

ANSWER_S = 3.0  # what a node may need beyond its own deadline

# Gets a node's index and its message.
Listener = Callable[[int, Message], None]


class Gang:
    def __init__(self, own: Hello, options: JobOptions, console: Console) -> None:
        self.own = own
        self.options = options
        self.console = console
        self.layout = command_layout(own)
        self.roster = Roster(own, console, self._on_message, self.record)
        self.events: list[Event] = []
        self.troubled_at: float | None = None
        self._listeners: list[Listener] = []
        self._stopping_nodes: set[int] = set()
        self._interrupts = 0
        self._changed = asyncio.Event()

    @property
    def troubled(self) -> bool:
        return self.troubled_at is not None

    @contextlib.contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    def record(self, event: Event) -> None:
        self.events.append(event)
        if self.troubled_at is None and blame.is_trouble(event):
            self.troubled_at = time.monotonic()
        if isinstance(event, NodeLost):
            self._stopping_nodes.discard(event.node)
        self._changed.set()

    def forget_trouble(self) -> None:
        """For a restart, once every node has stopped."""
        self.events, self.troubled_at = [], None

    def fail(self, verdict: Verdict) -> None:
        self.record(Fault(time.monotonic(), verdict))

    async def unless_troubled(self, done: Callable[[], bool], deadline: float) -> bool:
        """Waits for `done`; False if trouble or the deadline comes first."""
        await self.until(lambda: self.troubled or done(), deadline)
        return not self.troubled and done()

    async def until(self, done: Callable[[], bool], deadline: float) -> None:
        while not done() and time.monotonic() < deadline:
            await self.next_change(deadline)

    async def next_change(self, deadline: float) -> None:
        self._changed.clear()
        timeout_s = None if deadline == math.inf else deadline - time.monotonic()
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._changed.wait(), timeout_s)

    async def stop_nodes(
        self, wait_s: float, *, job_failed: bool, grace_s: float | None = None
    ) -> None:
        """Has every node end its processes. One that does not confirm it is lost."""
        roster = self.roster
        self._stopping_nodes = set(roster.connected)
        roster.broadcast(control.Stop(job_failed, grace_s))
        deadline = time.monotonic() + wait_s + ANSWER_S
        await self.until(lambda: not self._stopping_nodes, deadline)
        if silent := sorted(self._stopping_nodes):
            self.console.warn(f"{numbered('node', silent)} did not answer the order to stop")
        for node in silent:
            self.record(NodeLost(deadline, node, roster.address_of(node), "it fell silent", True))

    def _on_message(self, node: int, message: Message) -> None:
        match message:
            case Hello(gpu_fault=fault) if fault:
                self.fail(verdicts.broken_gpus(node, fault))
            case control.Signalled(number):
                address = self.roster.address_of(node)
                self.record(NodeSignalled(time.monotonic(), node, address, number))
                self._interrupts += number == signal.SIGINT and node == self.own.node
                if self._interrupts > 1:
                    self.roster.broadcast(control.Kill())
            case control.Stopped():
                self._stopping_nodes.discard(node)
        for listener in self._listeners:
            listener(node, message)
        self._changed.set()
