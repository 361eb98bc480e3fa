"""One start of the ranks, from the check before it to the verdict on it."""

import asyncio
import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from batchgang_runtime.coordinator import notices
from batchgang_runtime.coordinator.check.bench import run_bench
from batchgang_runtime.coordinator.check.run import CheckResult, run_check
from batchgang_runtime.coordinator.check.session import Session
from batchgang_runtime.coordinator.gang import ANSWER_S, Gang
from batchgang_runtime.coordinator.group_watch import GroupWatch
from batchgang_runtime.coordinator.hang_watch import HangWatch
from batchgang_runtime.coordinator.training_watch import TrainingWatch
from batchgang_runtime.diagnosis import (
    blame,
    conclusion,
    hardware,
    last_collectives,
    swaps,
    verdicts,
)
from batchgang_runtime.diagnosis.conclusion import GenerationRecord, judge_generation
from batchgang_runtime.diagnosis.events import RankExit
from batchgang_runtime.diagnosis.hangs.survey import SurveyResult
from batchgang_runtime.diagnosis.restarts import Failure, can_restart, failure_signature
from batchgang_runtime.diagnosis.uneven_files import may_be_about_files, paths_in_error
from batchgang_runtime.model.bench import BenchResult
from batchgang_runtime.model.fleet import read_fleet
from batchgang_runtime.model.node_job import NodeJob
from batchgang_runtime.model.verdict import Cause, Outcome, Verdict
from batchgang_runtime.protocol.check import CheckNews
from batchgang_runtime.protocol.control import (
    KILL_WAIT_S,
    RELEASE_WAIT_S,
    ClaimPort,
    Exited,
    PortClaimed,
    Start,
    Stop,
    Stopped,
)
from batchgang_runtime.protocol.files import COMPARE_S, CompareFiles, FilesSeen
from batchgang_runtime.protocol.groups import GroupNews
from batchgang_runtime.protocol.hangs import Views, Waiting
from batchgang_runtime.protocol.training import TrainingNews
from batchgang_runtime.protocol.wire import Message
from batchgang_runtime.system.program import Program
from batchgang_runtime.system.tasks import now, running

_UNEVEN_END_S = 30.0
_DEADLOCK_GRACE_S = 2.0
_LINGER_S = 1.0


@dataclass(frozen=True)
class Tally:
    """How many starts and restarts came before a generation."""

    starts: int = 0  # of the ranks, or tries at that since the first
    restarts: int = 0  # of those that --restarts allows


class Generation:
    """Owns all that the coordinator knows of one start of the ranks. A recovery makes a new one.

    A spare that comes late is checked in one of its own.
    """

    def __init__(self, tally: Tally, gang: Gang, job: NodeJob, program: Program) -> None:
        self.tally = tally
        self.gang = gang
        self.checked: frozenset[int] = frozenset()  # the nodes that its check has tried together
        self.ranks_met_at: float | None = None  # or were started, if they have formed no group
        self._job = job
        self._network = program.network
        self._check_session = Session(self.gang)
        self._bench: BenchResult | None = None
        self._hangs = HangWatch(self.gang)
        self._groups = GroupWatch(self.gang)
        self._training = TrainingWatch(program.console)
        self._running_ranks: set[int] = set()
        self._last_survey = SurveyResult({}, ())
        self._files_seen: dict[int, FilesSeen] = {}
        self._port: int | None = None  # that a child has claimed for the store

    def on_message(self, node: int, message: Message) -> None:
        match message:
            case CheckNews():
                self._check_session.on_news(node, message)
            case GroupNews():
                was_whole = self._groups.joins.is_whole
                self._groups.on_news(node, message)
                if self._groups.joins.is_whole and not was_whole:
                    self.ranks_met_at = now()
            case PortClaimed(port):
                self._port = port
            case TrainingNews():
                self._training.on_news(node, message)
            case Waiting():
                self._hangs.on_waiting(node, message)
            case Views():
                self._hangs.on_views(node, message)
            case Exited():
                self._on_exit(node, message)
            case Stopped(survivors):
                self.gang.on_stopped(node, survivors)
            case FilesSeen():
                self._files_seen[node] = message

    async def check(self, earlier: CheckResult | None) -> CheckResult | None:
        """Runs the check or the bandwidth test. Returns None if other trouble cut it short."""
        gang, fleet = self.gang, read_fleet(self._job.environ)
        session = self._check_session = Session(gang)
        self.checked = gang.members
        if not self._job.bench:
            return await run_check(gang, session, fleet, earlier)
        result = await run_bench(gang, session, fleet, self._job.bench)
        self._bench = result.bench if result else None
        return result

    async def end_check(self) -> None:
        """Ends the check's processes, so that the ranks find their GPUs free."""
        await self.gang.stop_nodes(Stop(job_failed=False, kill_wait_s=RELEASE_WAIT_S))
        if self.gang.survivors:
            self.gang.fail(verdicts.survived(self.gang.survivors))

    async def train(self, p2p_limit: str | None) -> None:
        """Starts the ranks. Returns when all have ended, or when it is time to stop them."""
        gang = self.gang
        await gang.unless_troubled(lambda: False, gang.roster.fenced_at)
        with contextlib.ExitStack() as claims:
            if gang.troubled or (port := await self._claim_store_port(claims)) is None:
                return
            self._groups = GroupWatch(gang)  # only now is the layout settled
            self._running_ranks = set(range(gang.layout.world_size))
            gang.broadcast(self._start_order(port, p2p_limit))
            self.ranks_met_at = now()
            with running(self._hangs.run()):
                await self._until_ended_or_troubled()
        await self._let_ranks_end_by_themselves()
        await self._take_last_survey()

    async def stop(self, save_early: Callable[[Verdict], object]) -> Verdict:
        """Ends every node's processes, and returns the verdict."""
        gang = self.gang
        if gang.troubled_at is None:
            gang.mark_finished()
            await gang.stop_nodes(Stop(job_failed=False))
            self._training.warn_of_leftovers()
            return judge_generation(self.record())

        first_view, stall = judge_generation(self.record()), self._hangs.stall
        is_the_end = not self.wants_restart(first_view) and not self._may_swap(first_view)
        is_deadlock = first_view.cause is Cause.HANG and stall is not None and stall.all_blocked
        grace_s = min(gang.grace_s, _DEADLOCK_GRACE_S) if is_deadlock else gang.grace_s
        if self._running_ranks:
            gang.console.say(notices.stopping(first_view, blame.only_echoes(gang.events), grace_s))
            if is_the_end:  # Batch's SIGKILL may come before the last rank has gone
                save_early(first_view)
        kill_wait_s = KILL_WAIT_S if is_the_end else RELEASE_WAIT_S
        order = Stop(is_the_end, kill_wait_s, grace_s if is_deadlock else None)
        await gang.stop_nodes(order, on_hurry=lambda: save_early(first_view))
        verdict = judge_generation(self.record())
        will_swap = self.nodes_to_replace(verdict) and not gang.is_hopeless
        needs_a_moment = not will_swap or verdict.cause is Cause.NODE_SIGNALLED
        is_of_nodes = verdict.outcome in (Outcome.BAD_NODE, Outcome.MISCONFIGURED)
        if is_of_nodes and needs_a_moment and gang.own.nodes > 1:
            # Batch may be about to signal us too, and nodes that are dialling should hear why.
            await asyncio.sleep(gang.troubled_at + _LINGER_S - now())
        return judge_generation(self.record())

    async def compare_files(self, verdict: Verdict, working_folders: Mapping[int, str]) -> Verdict:
        """Asks the nodes for their files where that may explain the verdict, and judges again."""
        gang = self.gang
        no_node_trouble = can_restart(verdict, gang.events) and not gang.survivors
        if gang.layout.node_count == 1 or not no_node_trouble or not may_be_about_files(verdict):
            return verdict
        gang.broadcast(CompareFiles(paths_in_error(verdict, gang.events, working_folders)))
        await gang.until(
            lambda: gang.connected <= self._files_seen.keys(), now() + COMPARE_S + ANSWER_S
        )
        return judge_generation(self.record())

    def record(self) -> GenerationRecord:
        gang = self.gang
        return GenerationRecord(
            layout=gang.layout,
            restart_count=self.tally.starts,
            has_restarts_left=self.tally.restarts < gang.options.restarts and not self._job.bench,
            events=gang.events,
            groups=self._groups.joins,
            stall=self._hangs.stall,
            last_survey=self._last_survey,
            survivors=gang.survivors,
            files_seen=self._files_seen,
            bench=self._bench,
            gpus=self._training.gpus,
            losses=self._training.losses,
            leftovers=self._training.leftovers,
        )

    def wants_restart(self, verdict: Verdict) -> bool:
        return conclusion.wants_restart(verdict, self.record())

    def nodes_to_replace(self, verdict: Verdict) -> set[int]:
        """Returns the nodes that must go, or none if the job cannot do without them."""
        gang = self.gang
        nodes = swaps.nodes_to_replace(verdict, gang.events, gang.layout, gang.survivors)
        return nodes if gang.can_do_without(nodes) else set()

    def with_gpu_faults(self) -> set[int]:
        return hardware.with_proved_faults(self.gang.events, self._last_survey, self._training.gpus)

    def trouble_began_at(self) -> float:
        gang, stall = self.gang, self._hangs.stall
        assert gang.troubled_at is not None
        waited_s = stall.waited_s if stall and self._hangs.has_hung else 0.0
        return min(blame.first_trouble_at(gang.events), gang.troubled_at - waited_s)

    def trained_node_s(self) -> float:
        """Returns the node-seconds that the ranks trained for. Call it after `train`."""
        if self.ranks_met_at is None:
            return 0.0
        ended_at = self.trouble_began_at() if self.gang.troubled else now()
        return max(ended_at - self.ranks_met_at, 0.0) * len(self.gang.nodes)

    def as_failure(self, verdict: Verdict, *, saved: bool, has_checkpoints: bool) -> Failure:
        signature = failure_signature(verdict, self.gang.events, self._hangs.stall)
        collectives = max((each.issued for each in self._last_survey.views), default=0)
        return Failure(signature, collectives, saved, has_checkpoints)

    async def stacks(self) -> str:
        """Returns the ranks' stacks as text, for a user who has asked for them."""
        if not self._running_ranks or self.gang.troubled:
            return "there are no stacks to show, as the ranks are not running"
        survey = await self._hangs.survey()
        return f"the ranks' stacks, innermost call last:\n{survey.stacks()}"

    def _may_swap(self, first_view: Verdict) -> bool:
        """The GPUs have yet to be asked, so any failure may still turn out to be a node's."""
        gang = self.gang
        suspects = gang.gone | {each.node for each in first_view.culprits}
        return gang.size.is_flexible and not gang.is_doomed and gang.can_do_without(suspects)

    async def _claim_store_port(self, claims: contextlib.ExitStack) -> int | None:
        """Returns a port for torch's store on the node of rank 0, or None after trouble."""
        gang, node = self.gang, self.gang.nodes[0]
        if node == gang.own.node:
            return claims.enter_context(self._network.claim_port())
        gang.send(node, ClaimPort())
        deadline = now() + 2 * gang.options.node_timeout + ANSWER_S
        if not await gang.unless_troubled(lambda: bool(self._port), deadline) and not gang.troubled:
            gang.record(gang.roster.loss_of(node, now(), "it did not answer", silent=True))
        return None if gang.troubled else self._port

    def _start_order(self, port: int, p2p_limit: str | None) -> Start:
        gang, address_of, options = self.gang, self.gang.roster.address_of, self.gang.options
        return Start(
            nodes=gang.nodes,
            master_address=address_of(gang.nodes[0]),
            master_port=port,
            peers=tuple(map(address_of, gang.nodes)) if gang.own.per_node else (),
            hang_timeout_s=options.hang_timeout,
            restart_count=self.tally.starts,
            max_restarts=options.restarts + gang.size.total - gang.size.least,
            p2p_limit=p2p_limit,
            idle_timeout_s=options.idle_timeout or 0.0,
        )

    def _on_exit(self, node: int, exited: Exited) -> None:
        ranks = self.gang.layout.ranks(node)
        rank = ranks[exited.local_rank % len(ranks)]
        if rank in self._running_ranks:
            self._running_ranks.remove(rank)
            self.gang.record(RankExit(now(), node, rank, exited))
            if exited.code == 0 and not exited.asked:
                self._groups.on_clean_exit(node)
        else:
            self.gang.console.warn(f"ignored an exit of rank {rank}, which was not running")

    async def _until_ended_or_troubled(self) -> None:
        gang, ranks, world_size = self.gang, self._running_ranks, self.gang.layout.world_size
        await gang.unless_troubled(lambda: len(ranks) < world_size, math.inf)
        await gang.unless_troubled(lambda: not ranks, now() + _UNEVEN_END_S)
        if ranks and not gang.troubled:
            gang.console.say(notices.uneven_end(ranks, world_size))
        await gang.unless_troubled(lambda: not ranks, math.inf)

    async def _let_ranks_end_by_themselves(self) -> None:
        gang = self.gang
        while gang.troubled_at is not None and self._running_ranks:
            deadline = gang.troubled_at + blame.patience_s(gang.events)
            if now() >= deadline:
                break
            await gang.next_change(deadline)

    async def _take_last_survey(self) -> None:
        """Surveys the ranks if their collectives can name a culprit, or show their progress."""
        gang, events = self.gang, self.gang.events
        save = self._hangs.has_hung or last_collectives.timed_out(events)
        only_ranks = gang.troubled and all(isinstance(each, RankExit) for each in events)
        if (
            save
            or last_collectives.shapes_differed(events)
            or (only_ranks and gang.options.restarts)
        ):
            self._last_survey = await self._hangs.survey(save=save)
