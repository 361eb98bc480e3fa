"""Keeps each node in its part: it trains, it stands by, or the job goes on without it."""

import math
from collections.abc import Callable, Collection, Sequence

from batchgang_runtime.coordinator import notices
from batchgang_runtime.coordinator.checkpoints import Checkpoints
from batchgang_runtime.coordinator.departures import Departures
from batchgang_runtime.coordinator.gang import Gang
from batchgang_runtime.coordinator.join import verdict_on_the_missing
from batchgang_runtime.coordinator.roster import Roster
from batchgang_runtime.coordinator.spares import Spares
from batchgang_runtime.coordinator.transfers import Transfers
from batchgang_runtime.diagnosis import blame, swaps
from batchgang_runtime.diagnosis.events import Event, Fault, NodeLost, NodeSignalled
from batchgang_runtime.model.check_summary import Finding
from batchgang_runtime.model.layout import Layout
from batchgang_runtime.model.node_job import NodeJob
from batchgang_runtime.model.phrases import numbered
from batchgang_runtime.model.verdict import Verdict
from batchgang_runtime.protocol.control import Stop
from batchgang_runtime.system.program import Program
from batchgang_runtime.system.tasks import now


class Pool:
    """Owns the spares and the departures, and moves nodes between them and the gang.

    `gang` returns the current gang. In a job that needs every node, no node ever leaves that.
    """

    def __init__(
        self,
        job: NodeJob,
        program: Program,
        roster: Roster,
        transfers: Transfers,
        checkpoints: Checkpoints,
        gang: Callable[[], Gang],
    ) -> None:
        self.departures = Departures(job, transfers, gang)
        self.spares = Spares(job, program, roster, transfers, checkpoints, self.leave_out)
        self.join_deadline = now() + job.options.join_timeout
        self.left_out: dict[int, Verdict] = {}  # the nodes that went before they had trained
        self._size = job.size
        self._roster = roster
        self._console = program.console
        self._gang = gang
        self._admits_latecomers = False

    @property
    def has_had_spares(self) -> bool:
        """A job without --spares has some too, if a node joins after it has shrunk."""
        return bool(self._size.spares or self.spares.nodes)

    def is_out(self, node: int) -> bool:
        return node in self.departures.nodes

    def can_do_without(self, nodes: Collection[int]) -> bool:
        """Whether enough others are there, or may yet come."""
        expected = self._size.total if now() < self.join_deadline else len(self._roster.members)
        return expected - len(self.departures.nodes.union(nodes)) >= self._size.least

    def absorb(self, event: Event) -> bool:
        """Drops the event's nodes from a forming gang. Returns False if that cannot cure it."""
        gang = self._gang()
        if gang.troubled or swaps.ends_the_job(event, gang.layout):
            return False
        verdict = self.verdict_on(event)
        nodes = swaps.nodes_at_fault(verdict, gang.own.main_node)
        if not nodes or not self.can_do_without(nodes):
            return False
        gang.leave_out(nodes)
        self.leave_out(nodes, verdict)
        return True

    def verdict_on(self, event: Event) -> Verdict:
        """Returns the verdict that this event would give if nothing else had happened."""
        own = self._gang().own
        if isinstance(event, NodeLost | NodeSignalled):
            return blame.decide([event], Layout((own.node, event.node), own.main_node, own.procs))
        assert isinstance(event, Fault)
        return event.verdict

    def leave_out(
        self, nodes: Collection[int], verdict: Verdict, findings: Sequence[Finding] = ()
    ) -> None:
        """Warns of and dismisses nodes that have not trained. They must be out of the gang."""
        self.departures.accuse(verdict, findings)
        self._console.warn(notices.leaving(nodes, verdict))
        for node in sorted(nodes):
            self.dismiss(node, verdict, has_trained=False)

    def dismiss(self, node: int, verdict: Verdict, *, has_trained: bool) -> None:
        self.spares.release([node])
        if not has_trained:
            self.left_out[node] = verdict
        self.departures.dismiss(node, verdict)
        self._roster.changes.wake()

    def admit_latecomers(self) -> None:
        """Called once the gang has formed, and whenever a node joins from then on."""
        self._admits_latecomers = True
        gang = self._gang()
        for node in sorted(self._roster.connected - gang.members - set(self.spares.nodes)):
            if not self.is_out(node):
                self.spares.take_in(node, gang.generation, is_late=True)

    def on_join(self) -> None:
        if self._admits_latecomers:
            self.admit_latecomers()

    def close(self) -> None:
        """The job is ending, so no spare need get any further."""
        self._admits_latecomers = False
        spares = self._roster.connected.intersection(self.spares.nodes)
        self._roster.broadcast(Stop(job_failed=False), self._gang().generation, spares)
        self.spares.release(self.spares.nodes)

    def choose_the_best(self) -> None:
        """Leaves in the gang as many as train. The rest stand by."""
        gang = self._gang()
        gang.set_nodes(sorted(gang.nodes, key=lambda node: (node != gang.own.node, node)))
        in_order = swaps.best_first(gang.nodes, self.spares.findings)
        if rest := in_order[self._size.wanted :]:
            gang.leave_out(set(rest))
            for node in rest:
                self.spares.take_in(node, gang.generation, is_late=False)

    async def fill_gang(self, planned: Sequence[int] = ()) -> None:
        """Has spares take the places of the nodes that left while it formed."""
        gang, size = self._gang(), self._size
        if len(gang.nodes) < size.wanted:
            await self.await_spares(lambda: (), lambda: gang.troubled)
        if gang.troubled or len(gang.nodes) >= size.wanted:
            return
        places = planned or gang.nodes
        nodes = swaps.regroup(places, set(places) - gang.members, self.spares.ready, size.wanted)
        if len(nodes) < size.least:
            gang.absorb = lambda _: False
            gang.fail(self._why_too_few())
        else:
            self.spares.release(nodes)
            gang.set_nodes(nodes)

    async def await_spares(
        self, leaving: Callable[[], Collection[int]], is_in_vain: Callable[[], bool]
    ) -> None:
        """Waits until enough spares are ready to fill the gang, or no more can be expected."""
        gang, size, spares = self._gang(), self._size, self.spares

        def at_hand() -> int:
            return len(gang.members.difference(leaving())) + len(spares.ready)

        def is_settled() -> bool:
            # Rather fewer nodes than a long wait for one that has not even joined.
            may_come = not self._roster.complete and now() < self.join_deadline
            is_the_most = spares.are_all_ready and not (may_come and at_hand() < size.least)
            return at_hand() >= size.wanted or is_the_most or is_in_vain()

        if not is_settled():
            awaited = set(spares.nodes) - set(spares.ready) or self._roster.missing
            self._console.say(f"waiting for a spare to get ready: {numbered('node', awaited)}")
        await gang.until(is_settled, self.join_deadline)
        await gang.until(is_settled, math.inf)  # each spare's steps have deadlines

    def _why_too_few(self) -> Verdict:
        if self._roster.missing or not self.left_out:
            return verdict_on_the_missing(self._gang())
        return list(self.left_out.values())[-1]
