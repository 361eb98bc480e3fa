"""The nodes of one start of the ranks, through which every stage gives orders and waits."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from batchgang_runtime.coordinator.roster import Roster
from batchgang_runtime.diagnosis import blame, swaps
from batchgang_runtime.diagnosis.events import Event, Fault, NodeLost, NodeSignalled, RankExit
from batchgang_runtime.model.layout import Layout
from batchgang_runtime.model.node_job import NodeJob
from batchgang_runtime.model.phrases import numbered
from batchgang_runtime.model.verdict import Cause, Verdict
from batchgang_runtime.protocol.control import KILL_WAIT_S, Hello, Hurry, Stop
from batchgang_runtime.protocol.wire import Message
from batchgang_runtime.system.output.console import Console
from batchgang_runtime.system.tasks import now

ANSWER_S = 3.0  # what a node may need beyond its own deadline


class Gang:
    """Owns one generation's layout and events, and puts its number on every order.

    It is `troubled` from the first event that rules out a success. Until the first ranks start, it
    also holds the nodes that will turn out to be spares.
    """

    def __init__(
        self, generation: int, nodes: Sequence[int], job: NodeJob, roster: Roster, console: Console
    ) -> None:
        self.generation = generation
        self.options = job.options
        self.size = job.size
        self.roster = roster
        self.console = console
        self.is_a_spare = False
        self.events: list[Event] = []
        self.troubled_at: float | None = None
        self.survivors: dict[int, Sequence[int]] = {}  # by node, the pids that outlived SIGKILL
        self.gone: set[int] = set()  # lost or signalled
        self.is_doomed = False  # no spare can help
        # Returns True if it has dealt with the event by letting nodes go, so no stop is needed.
        self.absorb: Callable[[Event], bool] = lambda _: False
        self.can_do_without: Callable[[Collection[int]], bool] = lambda nodes: not nodes
        self._has_finished = False
        self._stopping: set[int] = set()
        self._in_doubt: set[int] = set()  # nodes that have yet to say what they left running
        self.set_nodes(nodes)

    def set_nodes(self, nodes: Sequence[int]) -> None:
        """In the order of their ranks."""
        self.nodes, self.members = tuple(nodes), frozenset(nodes)
        self.layout = Layout(self.nodes, self.own.main_node, self.own.ranks_per_node)

    def leave_out(self, nodes: Collection[int]) -> None:
        self.set_nodes([node for node in self.nodes if node not in nodes])

    @property
    def own(self) -> Hello:
        return self.roster.typical

    @property
    def connected(self) -> frozenset[int]:
        return self.members & self.roster.connected

    @property
    def troubled(self) -> bool:
        return self.troubled_at is not None

    @property
    def is_hopeless(self) -> bool:
        """Whether what has happened to its nodes rules out any further start of the ranks."""
        return self.is_doomed or not self.can_do_without(self.gone)

    @property
    def may_be_checked_again(self) -> bool:
        return bool(self.options.restarts) or self.size.is_flexible

    @property
    def grace_s(self) -> float:
        """Each node has its own --grace. This is the longest."""
        return max(member.hello.grace_s for member in self.roster.members.values())

    def say(self, text: str) -> None:
        """For routine news, which is of no interest about a spare."""
        if not self.is_a_spare:
            self.console.say(text)

    def send(self, node: int, message: Message) -> None:
        self.roster.send(node, message, self.generation)

    def broadcast(self, message: Message) -> None:
        self.roster.broadcast(message, self.generation, self.connected)

    def record(self, event: Event) -> None:
        if not self.absorb(event):
            self._keep(event)
        self.wake()

    def _keep(self, event: Event) -> None:
        if isinstance(event, NodeLost):
            self._stopping.discard(event.node)
            if self.size.spares:
                spares = self.roster.connected - self.members - {self.own.node}
                event = replace(event, spares_are_heard=self.roster.hears_any(spares))
        if isinstance(event, NodeLost | NodeSignalled):
            self.gone.add(event.node)
        self.is_doomed |= swaps.ends_the_job(event, self.layout)
        is_a_launch = isinstance(event, Fault) and event.verdict.cause is Cause.WRONG_LAUNCH
        is_in_doubt = isinstance(event, NodeLost) and event.node in self._in_doubt
        if not self._has_finished or is_a_launch or is_in_doubt:
            self.events.append(event)
            if self.troubled_at is None and blame.is_trouble(event):
                self.troubled_at = now()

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
        self.roster.changes.wake()

    async def unless_troubled(self, done: Callable[[], bool], deadline: float) -> bool:
        """Waits for `done`; False if trouble or the deadline comes first."""
        await self.until(lambda: self.troubled or done(), deadline)
        return not self.troubled and done()

    async def until(self, done: Callable[[], bool], deadline: float) -> None:
        await self.roster.changes.until(done, deadline)

    async def next_change(self, deadline: float) -> None:
        await self.roster.changes.next(deadline)

    async def stop_nodes(self, order: Stop, on_hurry: Callable[[], object] = lambda: None) -> None:
        """Has every node end its processes. One that does not answer is lost.

        An order with the long wait is for when ranks will follow. If it turns out meanwhile that
        none will, Batch's SIGKILL may be near: it tells the nodes, and `on_hurry`.
        """
        self._stopping = set(self.connected)
        self.broadcast(order)
        # The whole grace, even if the order cuts it: a node that was signalled has begun already.
        deadline = now() + self.grace_s + order.kill_wait_s + ANSWER_S
        if order.kill_wait_s > KILL_WAIT_S:
            await self.until(lambda: not self._stopping or self.is_hopeless, deadline)
            if self._stopping and self.is_hopeless:
                self.broadcast(Hurry())
                on_hurry()
        await self.until(lambda: not self._stopping, deadline)
        if silent := sorted(self._stopping):
            self.console.warn(f"{numbered('node', silent)} did not answer the order to stop")
        for node in silent:
            self.record(self.roster.loss_of(node, deadline, "it fell silent", silent=True))

    def on_stopped(self, node: int, survivors: Sequence[int]) -> None:
        self._stopping.discard(node)
        self._in_doubt.discard(node)
        if survivors:
            self.survivors[node] = survivors
