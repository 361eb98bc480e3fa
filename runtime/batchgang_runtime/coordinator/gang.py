"""The nodes of one start of the ranks, through which every stage gives orders and waits."""

import asyncio
import math
from collections.abc import Callable, Sequence

from batchgang_runtime.coordinator.roster import Roster
from batchgang_runtime.diagnosis import blame
from batchgang_runtime.diagnosis.events import Event, Fault, NodeLost, NodeSignalled, RankExit
from batchgang_runtime.model.layout import Layout
from batchgang_runtime.model.node_job import NodeJob
from batchgang_runtime.model.phrases import numbered
from batchgang_runtime.model.verdict import Cause, Verdict
from batchgang_runtime.protocol.control import KILL_WAIT_S, Hurry, Stop
from batchgang_runtime.protocol.wire import Message
from batchgang_runtime.system.output.console import Console
from batchgang_runtime.system.tasks import now

ANSWER_S = 3.0  # what a node may need beyond its own deadline


class Gang:
    """Owns one generation's layout and events, and puts its number on every order.

    It is `troubled` from the first event that rules out a success.
    """

    def __init__(self, generation: int, job: NodeJob, roster: Roster, console: Console) -> None:
        self.generation = generation
        self.own = own = job.hello
        self.options = job.options
        self.roster = roster
        self.console = console
        self.layout = Layout.main_first(own.nodes, own.main_node, own.ranks_per_node)
        self.events: list[Event] = []
        self.troubled_at: float | None = None
        self.survivors: dict[int, Sequence[int]] = {}  # by node, the pids that outlived SIGKILL
        self._has_finished = self._a_node_is_going = False
        self._stopping: set[int] = set()
        self._in_doubt: set[int] = set()  # nodes that have yet to say what they left running
        self._changed = asyncio.Event()

    @property
    def troubled(self) -> bool:
        return self.troubled_at is not None

    @property
    def grace_s(self) -> float:
        """Each node has its own --grace. This is the longest."""
        return max(member.hello.grace_s for member in self.roster.members.values())

    def send(self, node: int, message: Message) -> None:
        self.roster.send(node, message, self.generation)

    def broadcast(self, message: Message) -> None:
        self.roster.broadcast(message, self.generation)

    def record(self, event: Event) -> None:
        if isinstance(event, NodeLost):
            self._stopping.discard(event.node)
        self._a_node_is_going |= isinstance(event, NodeLost | NodeSignalled)
        is_a_launch = isinstance(event, Fault) and event.verdict.cause is Cause.WRONG_LAUNCH
        is_in_doubt = isinstance(event, NodeLost) and event.node in self._in_doubt
        if not self._has_finished or is_a_launch or is_in_doubt:
            self.events.append(event)
            if self.troubled_at is None and blame.is_trouble(event):
                self.troubled_at = now()
        self.wake()

    def fail(self, verdict: Verdict) -> None:
        self.record(Fault(now(), verdict))

    def mark_finished(self) -> None:
        """The work is done, and nothing that happens to a node from now on can undo it.

        But a node that may have left a trainer running must live to say so.
        """
        self._has_finished = True
        exits = (each for each in self.events if isinstance(each, RankExit))
        self._in_doubt = {each.node for each in exits if each.report.left_a_python}

    def wake(self) -> None:
        """Has every wait look at its condition again."""
        self._changed.set()

    async def unless_troubled(self, done: Callable[[], bool], deadline: float) -> bool:
        """Waits for `done`; False if trouble or the deadline comes first."""
        await self.until(lambda: self.troubled or done(), deadline)
        return not self.troubled and done()

    async def until(self, done: Callable[[], bool], deadline: float) -> None:
        while not done() and now() < deadline:
            await self.next_change(deadline)

    async def next_change(self, deadline: float) -> None:
        self._changed.clear()
        loop = asyncio.get_running_loop()
        timer = loop.call_at(deadline, self.wake) if deadline < math.inf else None
        try:
            await self._changed.wait()
        finally:
            if timer:
                timer.cancel()

    async def stop_nodes(self, order: Stop, on_hurry: Callable[[], object] = bool) -> None:
        """Has every node end its processes. One that does not answer is lost.

        An order with the long wait is for when ranks will follow. If a node is lost or signalled
        meanwhile, none will, and Batch's SIGKILL may be near: it tells the nodes, and `on_hurry`.
        """
        self._stopping = set(self.roster.connected)
        self.broadcast(order)
        # The whole grace, even if the order cuts it: a node that was signalled has begun already.
        deadline = now() + self.grace_s + order.kill_wait_s + ANSWER_S
        if order.kill_wait_s > KILL_WAIT_S:
            await self.until(lambda: not self._stopping or self._a_node_is_going, deadline)
            if self._stopping and self._a_node_is_going:
                self.broadcast(Hurry())
                on_hurry()
        await self.until(lambda: not self._stopping, deadline)
        if silent := sorted(self._stopping):
            self.console.warn(f"{numbered('node', silent)} did not answer the order to stop")
        is_cut_off = bool(silent) and self.roster.hears_no_one()
        for node in silent:
            address = self.roster.address_of(node)
            self.record(NodeLost(deadline, node, address, "it fell silent", True, is_cut_off))

    def on_stopped(self, node: int, survivors: Sequence[int]) -> None:
        self._stopping.discard(node)
        self._in_doubt.discard(node)
        if survivors:
            self.survivors[node] = survivors
