"""The main node's line to every node's check process. Each order has a deadline for its answer."""

import asyncio
import math
from collections.abc import Callable, Collection, Sequence

from batchgang_runtime.coordinator.gang import Gang
from batchgang_runtime.diagnosis.blame import SETTLE_S
from batchgang_runtime.diagnosis.check import nodes as node_findings
from batchgang_runtime.diagnosis.check.findings import Names
from batchgang_runtime.diagnosis.check.trial import SLOW_ADVICE, TrialRecord
from batchgang_runtime.model.check_summary import BAD_NODE, Finding, NodeName
from batchgang_runtime.protocol import check
from batchgang_runtime.protocol.check import (
    CheckNews,
    CheckProcessFailed,
    GpuHealth,
    NodeFacts,
    Sweep,
    backend_for,
)
from batchgang_runtime.protocol.control import RELEASE_WAIT_S
from batchgang_runtime.system.tasks import now

_DEFAULT_TIMEOUT_S = {"gloo": 60.0, "nccl": 180.0}
# A fresh host reads gigabytes of torch's libraries from a cold disk, and shows no progress.
_IMPORT_TIMEOUT_S = 300.0
_SLOW_CRASH_S = 60.0  # for the other nodes' imports to end, one way or the other
_JUDGE_INTERVAL_S = 0.01


class CheckEndedError(Exception):
    """The check cannot go on: for this finding, or because the job is in other trouble."""

    def __init__(self, finding: Finding | None = None) -> None:
        self.finding = finding


class Session:
    """Keeps what the nodes have said during one check."""

    def __init__(self, gang: Gang) -> None:
        self.backend = backend_for(gang.own)
        self.timeout_s = gang.options.check_timeout or _DEFAULT_TIMEOUT_S[self.backend]
        self.everyone = gang.nodes
        self.facts: dict[int, NodeFacts] = {}
        self.health: dict[int, GpuHealth] = {}
        self.has_logs = False
        self.p2p_limit: str | None = None
        self.on_sweep_news: Callable[[CheckNews], None] = lambda _: None
        self._gang = gang
        self._failures: dict[int, CheckProcessFailed] = {}
        self._unreachable: dict[int, tuple[int, ...]] = {}
        self._trials: dict[int, TrialRecord] = {}  # by node
        self._ending = False

    @property
    def names(self) -> Names:
        ids = {node: facts.instance_id for node, facts in self.facts.items()}
        roster = self._gang.roster
        names = [NodeName(n, roster.address_of(n), ids.get(n)) for n in sorted(self.everyone)]
        return Names(names, not roster.proved_sound.issubset(self.everyone))

    def on_news(self, node: int, message: CheckNews) -> None:
        match message:
            case NodeFacts(health=health):
                self.facts[node] = message
                if health:
                    self.health[node] = health
            case GpuHealth():
                self.health[node] = node_findings.both_readings(self.health.get(node), message)
            case CheckProcessFailed():
                self._failures.setdefault(node, message)
            case check.PathsTried(unreachable):
                in_order = sorted(self.everyone) if unreachable else []
                self._unreachable[node] = tuple(in_order[place] for place in unreachable)
            case check.TrialEnded() if node in self._trials:
                self._trials[node].end(node, message)
                self.has_logs |= message.has_logs
            # Once some nodes have ended a trial, the others' complaints are our doing.
            case CheckNews() if node in self._trials and not self._ending:
                self._trials[node].add(now(), node, message)
                if isinstance(message, check.Row | check.SweepNote):
                    self.on_sweep_news(message)

    async def open(self) -> None:
        gang = self._gang
        gang.broadcast(check.OpenCheck(gang.roster.main_address, gang.may_be_checked_again))
        timeout_s = max(_IMPORT_TIMEOUT_S, self.timeout_s)
        await self._hear_from(self.everyone, self.facts, timeout_s, "importing torch")

    async def try_paths(self) -> dict[int, tuple[int, ...]]:
        """The nodes that each node cannot connect to."""
        addresses = tuple(each.address for each in self.names.nodes)
        ports = tuple(self.facts[node].probe_port for node in sorted(self.everyone))
        self._gang.broadcast(check.TryPaths(addresses, ports))
        await self._hear_from(self.everyone, self._unreachable, 30.0, "probing the others")
        return self._unreachable

    async def run_trials(
        self,
        groups: Sequence[Sequence[int]],
        task: str,
        procs: int,
        *,
        timeout_s: float = math.inf,
        sweep: Sweep | None = None,
    ) -> list[TrialRecord]:
        """Each group of nodes makes a process group of its own, all side by side."""
        roster, timeout_s = self._gang.roster, min(timeout_s, self.timeout_s)
        records = [TrialRecord(nodes, procs, timeout_s, now()) for nodes in groups]
        self._trials = {node: record for record in records for node in record.nodes}
        self._ending = False
        for nodes in groups:
            store = roster.address_of(nodes[0]), self.facts[nodes[0]].store_port
            for place, node in enumerate(nodes):
                order = check.Trial(task, len(nodes), place, procs, *store, self.p2p_limit, sweep)
                self._gang.send(node, order)
        while now() < (deadline := max(each.deadline() for each in records)):
            await self._gang.next_change(deadline)
            await asyncio.sleep(_JUDGE_INTERVAL_S)  # not once for each of a thousand nodes' news
            await self._raise_if_ended()  # after the sleep: nothing will wake us for what it missed
        self._ending = True
        for node in self._trials:
            self._gang.send(node, check.EndTrial())
        ending_s = max(RELEASE_WAIT_S, self.timeout_s)
        for record in records:
            await self._hear_from(record.nodes, record.endings, ending_s, "ending its processes")
        return records

    async def _hear_from(
        self, nodes: Sequence[int], answers: Collection[int], timeout_s: float, doing: str
    ) -> None:
        await self._gang.unless_troubled(
            lambda: len(answers) == len(nodes) or bool(self._failures), now() + timeout_s
        )
        await self._raise_if_ended()
        if silent := tuple(sorted(set(nodes) - set(answers))):
            summary = (
                f"the check hung, with no progress for {timeout_s:g} s: "
                f"{self.names.briefly(silent)} got stuck {doing}"
            )
            raise CheckEndedError(Finding("hang", BAD_NODE, summary, silent, SLOW_ADVICE))

    async def _raise_if_ended(self) -> None:
        gang, failures = self._gang, self._failures
        if failures and not gang.troubled:
            # One bad host and a bad image differ only in whether the other nodes fail too.
            crashed = any(each.kind == check.CRASHED for each in failures.values())
            await gang.unless_troubled(
                lambda: len(failures.keys() | self.facts.keys()) == len(self.everyone),
                now() + (_SLOW_CRASH_S if crashed else SETTLE_S),
            )
        if gang.troubled:
            raise CheckEndedError
        if failures:
            raise CheckEndedError(
                node_findings.failed_processes(failures, self.backend, self.names)
            )
