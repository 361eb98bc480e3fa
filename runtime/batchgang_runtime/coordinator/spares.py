"""The nodes that stand by. Each gets ready on its own, while the gang goes on."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from batchgang_runtime.coordinator.checkpoints import Checkpoints
from batchgang_runtime.coordinator.gang import Gang
from batchgang_runtime.coordinator.generation import Generation, Tally
from batchgang_runtime.coordinator.roster import Roster
from batchgang_runtime.coordinator.transfers import Transfers
from batchgang_runtime.diagnosis.conclusion import judge_generation
from batchgang_runtime.diagnosis.swaps import best_first
from batchgang_runtime.model.check_summary import Finding
from batchgang_runtime.model.node_job import NodeJob
from batchgang_runtime.model.verdict import Verdict
from batchgang_runtime.system.network.interfaces import is_loopback
from batchgang_runtime.system.program import Program
from batchgang_runtime.system.tasks import in_background


@dataclass(frozen=True)
class _Spare:
    generation: Generation  # of this node alone
    getting_ready: "asyncio.Task[None]"


class Spares:
    """Owns the tasks that get the spares ready.

    If a spare fails on its way, `on_unfit` gets that node, the verdict, and the check's findings.
    """

    def __init__(
        self,
        job: NodeJob,
        program: Program,
        roster: Roster,
        transfers: Transfers,
        checkpoints: Checkpoints,
        on_unfit: Callable[[Sequence[int], Verdict, Sequence[Finding]], None],
    ) -> None:
        self.findings: list[Finding] = []  # of every check, by which the best spare comes first
        self._job = job
        self._program = program
        self._roster = roster
        self._transfers = transfers
        self._checkpoints = checkpoints
        self._on_unfit = on_unfit
        self._spares: dict[int, _Spare] = {}
        self._ready: set[int] = set()

    @property
    def nodes(self) -> list[int]:
        return sorted(self._spares)

    @property
    def ready(self) -> list[int]:
        return best_first(sorted(self._ready), self.findings)

    @property
    def are_all_ready(self) -> bool:
        return len(self._ready) == len(self._spares)

    def note_findings(self, findings: Sequence[Finding]) -> None:
        if not is_loopback(self._roster.main_address):  # there, one node is as good as another
            self.findings += findings

    def generation_of(self, node: int) -> Generation | None:
        return self._spares[node].generation if node in self._spares else None

    def take_in(self, node: int, generation: int, *, is_late: bool) -> None:
        """Makes the node a spare. Unless it is late, it is prepared and checked already."""
        gang = Gang(generation, [node], self._job, self._roster, self._program.console)
        gang.is_a_spare = True
        own = Generation(Tally(), gang, self._job, self._program)
        self._spares[node] = _Spare(own, in_background(self._get_ready(own, is_late)))

    def release(self, nodes: Iterable[int]) -> None:
        for node in nodes:
            if spare := self._spares.pop(node, None):
                spare.getting_ready.cancel()
                self._ready.discard(node)

    async def _get_ready(self, generation: Generation, is_late: bool) -> None:
        gang = generation.gang
        findings: Sequence[Finding] = ()
        [node] = gang.nodes
        if is_late:
            await self._transfers.await_preparations(gang)
            if not gang.troubled:
                await self._checkpoints.prove_for_latecomer(gang)
            if not gang.troubled and gang.options.check != "off":
                findings = await self._check_alone(generation)
        if not gang.troubled:
            await self._transfers.stage(gang, gang.size.wanted)
        if gang.troubled:
            self._on_unfit([node], judge_generation(generation.record()), findings)
        else:
            self._ready.add(node)
            if is_late:
                gang.console.say(f"node {node} came late, and now stands by")
        gang.wake()

    async def _check_alone(self, generation: Generation) -> Sequence[Finding]:
        """The network is tried when it joins the gang, which is then checked as a whole."""
        result = await generation.check(None)
        if not generation.gang.troubled:
            await generation.end_check()
        findings = result.summary.findings if result else ()
        self.note_findings(findings)
        return findings
