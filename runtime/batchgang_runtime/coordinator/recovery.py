"""What follows a start of the ranks that has failed: a restart, a swap, fewer nodes, or the end."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from batchgang_runtime.coordinator import notices
from batchgang_runtime.coordinator.checkpoints import Checkpoints
from batchgang_runtime.coordinator.generation import Generation, Tally
from batchgang_runtime.coordinator.pool import Pool
from batchgang_runtime.diagnosis import blame, swaps, verdicts
from batchgang_runtime.diagnosis.conclusion import judge_generation, uses_a_restart
from batchgang_runtime.diagnosis.events import NodeLost, NodeSignalled
from batchgang_runtime.diagnosis.recovery_notes import batch_warning
from batchgang_runtime.diagnosis.restarts import Failure, is_futile
from batchgang_runtime.model.lineup import RESTART, SHRINK, SWAP, Recovery
from batchgang_runtime.model.verdict import Cause, Verdict
from batchgang_runtime.system.output.console import Console


@dataclass(frozen=True)
class NextStart:
    tally: Tally
    nodes: tuple[int, ...]


class Recoveries:
    """Runs on the main node. Decides what follows each failed start, and keeps the record."""

    def __init__(self, pool: Pool, checkpoints: Checkpoints, console: Console) -> None:
        self.restart_was_futile = False
        self.have_trained: set[int] = set()
        self._pool = pool
        self._checkpoints = checkpoints
        self._console = console
        self._done: list[Recovery] = []
        self._latest: tuple[Recovery, float] | None = None  # and when its trouble began
        self._previous: Failure | None = None
        self._stamp: int | None = None

    async def note_checkpoints(self) -> None:
        self._stamp = await self._checkpoints.stamp()

    def so_far(self, current: Generation) -> tuple[Recovery, ...]:
        """The latest lasts until the current ranks meet, or run into the next trouble."""
        if not self._latest:
            return tuple(self._done)
        recovery, began_at = self._latest
        ended_at = current.ranks_met_at
        if ended_at is None and current.gang.troubled:
            ended_at = current.trouble_began_at()
        seconds = round(max((ended_at or began_at) - began_at, 0.0), 1)
        return (*self._done, replace(recovery, seconds=seconds))

    async def decide(self, generation: Generation) -> NextStart | None:
        """None ends the job. Nothing may be awaited between this and the new generation."""
        gang = generation.gang

        def verdict() -> Verdict:  # a node may be lost or signalled during any wait
            return judge_generation(generation.record())

        if generation.ranks_met_at is not None:
            self.have_trained |= gang.members
        first = verdict()
        if not generation.wants_restart(first) and not generation.nodes_to_replace(first):
            return None
        is_a_restart = uses_a_restart(generation.record())
        is_a_restart &= generation.tally.restarts < gang.options.restarts
        if is_a_restart and await self._is_futile(generation, first):
            self.restart_was_futile = True
            return None
        if first_leavers := generation.nodes_to_replace(verdict()):
            await self._pool.await_spares(
                lambda: first_leavers | gang.gone, lambda: gang.is_hopeless
            )
        last = verdict()
        tally = Tally(
            generation.tally.starts + bool(self.have_trained),
            generation.tally.restarts + is_a_restart,
        )
        if leaving := generation.nodes_to_replace(last):
            nodes = self._regroup(generation, last, leaving)
            return NextStart(tally, nodes) if nodes else None
        if not generation.wants_restart(last):
            return None
        self._record(generation, last, RESTART, gang.nodes)
        self._console.warn(notices.restarting(last, tally.restarts, gang.options.restarts))
        return NextStart(tally, gang.nodes)

    def was_cut_short(self, generation: Generation, verdict: Verdict) -> bool:
        """Whether the job would have gone on, had it not been stopped from outside."""
        gang = generation.gang
        at_fault = swaps.nodes_at_fault(verdict, gang.own.main_node)
        is_stopped = blame.was_stopped(gang.events, gang.layout)
        return is_stopped and bool(at_fault) and gang.can_do_without(at_fault)

    def note_start_with_fewer(self, nodes: int, wanted: int) -> None:
        reasons = self._pool.left_out
        cause, why = Cause.NODE_MISSING, "too few nodes joined"
        if reasons:
            cause, why = reasons[min(reasons)].cause, reasons[min(reasons)].summary
        self._done.append(Recovery(SHRINK, cause.value, why, tuple(sorted(reasons)), (), nodes))
        self._console.warn(f"STARTING WITH FEWER NODES: {batch_warning(wanted, nodes)}")

    async def _is_futile(self, generation: Generation, verdict: Verdict) -> bool:
        before = self._stamp
        await self.note_checkpoints()
        saved, has_checkpoints = self._stamp != before, self._stamp is not None
        failure = generation.as_failure(verdict, saved=saved, has_checkpoints=has_checkpoints)
        previous, self._previous = self._previous, failure
        return previous is not None and is_futile(previous, failure)

    def _regroup(
        self, generation: Generation, verdict: Verdict, leaving: Collection[int]
    ) -> tuple[int, ...]:
        """Empty if too few are left."""
        gang, pool = generation.gang, self._pool
        nodes = swaps.regroup(gang.nodes, leaving, pool.spares.ready, gang.size.wanted)
        if len(nodes) < gang.size.least:
            return ()
        pool.spares.release(nodes)
        if self.have_trained:
            recovery = self._record(
                generation, verdict, SHRINK if len(nodes) < len(gang.nodes) else SWAP, nodes
            )
            spares_left = len(pool.spares.nodes) if pool.has_had_spares else None
            self._console.warn(notices.regrouping(recovery, verdict, spares_left))
            if len(nodes) != len(gang.nodes):
                self._console.warn(_size_warning(len(nodes), gang.size.wanted))
        else:
            self._console.warn(notices.leaving(leaving, verdict))
        for node in sorted(leaving):
            if any(isinstance(each, NodeLost) and each.node == node for each in gang.events):
                gang.roster.give_up_on(node)
            why = _verdict_on(node, verdict, generation)
            pool.dismiss(node, why, has_trained=node in self.have_trained)
        return nodes

    def _record(
        self, generation: Generation, verdict: Verdict, kind: str, nodes: Sequence[int]
    ) -> Recovery:
        before, after = generation.gang.members, set(nodes)
        left, came = tuple(sorted(before - after)), tuple(sorted(after - before))
        recovery = Recovery(kind, verdict.cause.value, verdict.summary, left, came, len(nodes))
        self._done = list(self.so_far(generation))
        self._latest = recovery, generation.trouble_began_at()
        return recovery


def _size_warning(nodes: int, wanted: int) -> str:
    if nodes < wanted:
        return f"THE GANG CHANGES ITS SIZE: {batch_warning(wanted, nodes)}"
    return f"THE GANG CHANGES ITS SIZE: with {wanted} nodes, the GLOBAL BATCH is whole again"


def _verdict_on(node: int, verdict: Verdict, generation: Generation) -> Verdict:
    """A node may have to go for a reason of its own, which the verdict does not mention."""
    gang = generation.gang
    own = [e for e in gang.events if isinstance(e, NodeLost | NodeSignalled) and e.node == node]
    if any(each.node == node for each in verdict.culprits):
        return verdict
    if own:
        return blame.decide(own[:1], gang.layout)
    return verdicts.survived({node: gang.survivors[node]}) if node in gang.survivors else verdict
