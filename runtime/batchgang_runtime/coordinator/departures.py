"""The nodes that a job goes on without: their last uploads, and the retirement of bad hosts."""

import asyncio
import math
from collections.abc import Callable, Collection, Sequence, Set

from batchgang_runtime.coordinator.gang import ANSWER_S, Gang
from batchgang_runtime.coordinator.transfers import Transfers
from batchgang_runtime.diagnosis import bad_hosts
from batchgang_runtime.diagnosis.recovery_notes import retirement
from batchgang_runtime.model.check_summary import Finding
from batchgang_runtime.model.fleet import KEEP, read_fleet
from batchgang_runtime.model.node_job import NodeJob
from batchgang_runtime.model.phrases import numbered, shorten
from batchgang_runtime.model.verdict import Verdict
from batchgang_runtime.protocol.control import Stop
from batchgang_runtime.protocol.files import Uploaded
from batchgang_runtime.protocol.spares import RETIRE_S, Dismiss, Retire
from batchgang_runtime.system.tasks import in_background, now

_WITNESS_S = 180.0


class Departures:
    """Owns the nodes that have left, their uploads, and the list of hosts that may be bad.

    `gang` returns the current gang, whose generation's number goes on the orders.
    """

    def __init__(self, job: NodeJob, transfers: Transfers, gang: Callable[[], Gang]) -> None:
        self.nodes: set[int] = set()
        self.uploads: dict[int, Uploaded] = {}
        self.retired: list[int] = []
        self.bad_hosts = read_fleet(job.environ).bad_hosts
        self._main_node = job.hello.node
        self._transfers = transfers
        self._gang = gang
        self._accused: set[int] = set()
        self._is_in_doubt = False  # most of a gang was accused at once
        self._answers: dict[int, str] = {}  # to Retire
        self._dismissals: list[asyncio.Task[None]] = []

    def accuse(
        self,
        verdict: Verdict,
        findings: Sequence[Finding] = (),
        with_gpu_faults: Set[int] = frozenset(),
    ) -> None:
        gang, nodes = self._gang(), bad_hosts.with_bad_hardware(verdict, findings, with_gpu_faults)
        self._accused |= nodes
        self._is_in_doubt |= not bad_hosts.may_be_retired(nodes & gang.members, len(gang.nodes))

    def dismiss(self, node: int, verdict: Verdict) -> None:
        """The main node stays to lead. Any other saves its outputs and exits."""
        gang = self._gang()
        self.nodes.add(node)
        if node in gang.roster.connected:
            gang.send(node, Stop(job_failed=False))
        if node != self._main_node:
            gang.roster.forget(node)
            self._dismissals.append(in_background(self._upload_and_dismiss(node, verdict)))

    def on_retired(self, node: int, problem: str) -> None:
        self._answers[node] = problem

    async def wait_for_all(self) -> None:
        """Waits for the nodes that are leaving, which Batch kills when the main node exits."""
        await asyncio.gather(*self._dismissals)

    async def await_witnesses(self) -> None:
        """Waits until enough sound nodes have joined to show that the accused hosts are bad.

        A main node that finds its own GPUs unusable does so before any other node has joined.
        """
        gang, roster = self._gang(), self._gang().roster

        def is_settled() -> bool:
            is_proved = bad_hosts.may_be_retired(self._accused, len(roster.members))
            is_in_vain = not bad_hosts.may_be_retired(self._accused, gang.size.total)
            return is_proved or is_in_vain or gang.is_doomed

        if self.bad_hosts != KEEP and not is_settled():
            gang.console.say("waiting for a sound node, to tell a bad host from a bad image")
            await gang.until(is_settled, now() + _WITNESS_S)

    def due_to_retire(self, uploads: dict[int, Uploaded]) -> list[int]:
        """Of these nodes, those whose hosts should leave. One with unsaved outputs stays."""
        roster, console = self._gang().roster, self._gang().console
        nodes = sorted(self._accused & uploads.keys() & roster.connected)
        if not nodes or self.bad_hosts == KEEP:
            return []
        if self._is_in_doubt or not bad_hosts.may_be_retired(self._accused, len(roster.members)):
            console.say(
                f"no host is retired for {numbered('node', nodes)}: too few nodes have shown "
                "themselves sound, so it may not be the hardware"
            )
            return []
        if unsaved := [node for node in nodes if uploads[node].problem]:
            console.warn(f"no host is retired for {numbered('node', unsaved)}: it holds outputs")
        return [node for node in nodes if node not in unsaved]

    async def retire(self, nodes: Collection[int], order: Retire) -> None:
        gang = self._gang()
        connected = gang.roster.connected
        gang.roster.broadcast(order, gang.generation, nodes)
        await gang.until(
            lambda: all(node in self._answers or node not in connected for node in nodes),
            now() + RETIRE_S + ANSWER_S,
        )
        for node in nodes:
            if problem := self._answers.get(node, "the node did not answer"):
                gang.console.warn(f"the host of node {node} may still be in the fleet: {problem}")
            else:
                self.retired.append(node)
                gang.console.say(f"the {retirement([node], self.bad_hosts)}")

    async def _upload_and_dismiss(self, node: int, verdict: Verdict) -> None:
        uploads = await self._transfers.upload_outputs(self._gang(), {node})
        self.uploads |= uploads
        roster = self._gang().roster  # until all have joined, more may turn out to be as bad
        await roster.changes.until(lambda: roster.is_formed or self._gang().troubled, math.inf)
        await self.retire(self.due_to_retire({node: Uploaded()} | uploads), Retire())
        if node in self._gang().roster.connected:
            self._gang().send(node, Dismiss(shorten(verdict.summary, 2000), verdict.cause.value))
