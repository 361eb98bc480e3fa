"""What only the main node does: lead the nodes through the job, and give the verdict.

Batch reads the main node's exit code alone and kills the rest when it exits. So it waits for
every rank everywhere, and for every node to have stopped and uploaded.
"""

import contextlib
from collections.abc import Sequence

from batchgang_runtime.coordinator import notices
from batchgang_runtime.coordinator.checkpoints import Checkpoints
from batchgang_runtime.coordinator.closing import Closing
from batchgang_runtime.coordinator.gang import Gang
from batchgang_runtime.coordinator.generation import Generation, Tally
from batchgang_runtime.coordinator.inbox import Inbox
from batchgang_runtime.coordinator.join import gather_nodes
from batchgang_runtime.coordinator.limits import Limits
from batchgang_runtime.coordinator.lineup_file import keep_lineup_in_s3
from batchgang_runtime.coordinator.live import Live
from batchgang_runtime.coordinator.live_file import keep_in_file, keep_in_s3
from batchgang_runtime.coordinator.pool import Pool
from batchgang_runtime.coordinator.progress import Progress
from batchgang_runtime.coordinator.recovery import Recoveries
from batchgang_runtime.coordinator.roster import Roster
from batchgang_runtime.coordinator.stack_requests import StackRequests
from batchgang_runtime.coordinator.states import FORMING, State
from batchgang_runtime.coordinator.transfers import Transfers
from batchgang_runtime.diagnosis.conclusion import judge_generation
from batchgang_runtime.model.layout import Layout
from batchgang_runtime.model.lineup import Lineup
from batchgang_runtime.model.live import Snapshot
from batchgang_runtime.model.node_job import NodeJob
from batchgang_runtime.model.options import DEFAULT_PORT
from batchgang_runtime.model.report import Report
from batchgang_runtime.model.verdict import Verdict
from batchgang_runtime.protocol.control import Finish
from batchgang_runtime.system.network.link import Link
from batchgang_runtime.system.program import Program
from batchgang_runtime.system.tasks import now, running


class Coordinator:
    """Runs on the main node, beside that node's own agent.

    It owns what lasts for the whole job, such as the roster, the pool and the transfers. What lasts
    for one start of the ranks is the current `Generation`'s.
    """

    def __init__(self, job: NodeJob, program: Program) -> None:
        own, console = job.hello, program.console
        self._job = job
        self._program = program
        self._roster = roster = Roster(own, job.size, program.network, console)
        self._transfers = transfers = Transfers()
        self._checkpoints = checkpoints = Checkpoints(job.environ)
        self._pool = pool = Pool(job, program, roster, transfers, checkpoints, lambda: self._gang)
        self._recoveries = Recoveries(pool, checkpoints, console)
        everyone = Layout.main_first(own.nodes, own.main_node, own.ranks_per_node).nodes
        self._progress = progress = Progress(self._new_generation(0, Tally(), everyone))
        self._stack_requests = StackRequests(console, lambda: progress.generation.stacks())
        self._live = live = Live(job, console, progress, pool)
        listeners = self._stack_requests.print_stacks, live.uses.on_sample
        self._inbox = Inbox(progress, pool, transfers, checkpoints, *listeners)
        self._closing = Closing(job, program, progress, pool, self._recoveries, transfers, live)
        self._limits = Limits(job, program, self._stop_at_limit)
        self._phase_began = now()
        self._can_recover = False  # not from trouble that cut the gang's forming short

    @property
    def _gang(self) -> Gang:
        return self._progress.gang

    async def open(self) -> Link:
        """Starts listening. Returns the link by which this node's own agent takes part."""
        return await self._roster.open(self._job.options.port or DEFAULT_PORT, self._inbox)

    async def run(self) -> Report:
        job, s3, roster = self._job, self._program.s3, self._roster
        with contextlib.ExitStack() as services:
            services.enter_context(running(self._stack_requests.serve(s3, job.place)))
            services.enter_context(running(self._limits.run()))
            if job.place and job.size.is_flexible:
                keeping = keep_lineup_in_s3(self._lineup, s3, job.place, job.hello.attempt)
                services.enter_context(running(keeping))
            if path := job.live_file:
                interval_s = self._live.interval_s
                services.enter_context(running(keep_in_file(self._snapshot, path, interval_s)))
                if job.place:
                    services.enter_context(running(keep_in_s3(path, s3, job.place, interval_s)))
            await self._prepare()
            verdict = await self._run_with_recoveries()
            self._enter(State.UPLOADING)
            report = await self._closing.run(verdict)
            if self._closing.wants_hold(report.verdict) and now() < self._limits.stop_at:
                self._enter(State.HOLDING)
                await self._closing.hold(report.verdict, self._limits.stop_at)
        self._enter(State.FINISHED)
        end = report.verdict
        finish = Finish(end.outcome.value, end.exit_code, end.summary, end.cause.value)
        roster.broadcast(finish, self._gang.generation, roster.connected)
        await roster.close()
        return report

    def _stop_at_limit(self, verdict: Verdict) -> None:
        if self._progress.states.state not in (State.UPLOADING, State.HOLDING):
            if self._gang.troubled:  # that failure stays the verdict, but gets no restart
                self._program.console.warn(verdict.summary)
            self._gang.fail(verdict)

    def _enter(self, state: State) -> None:
        self._progress.states.enter(state)
        self._live.note_phase(state)

    def _new_generation(self, number: int, tally: Tally, nodes: Sequence[int]) -> Generation:
        gang, pool = Gang(number, nodes, self._job, self._roster, self._program.console), self._pool
        if gang.size.is_flexible:
            gang.absorb = lambda event: (
                self._progress.states.state in FORMING and pool.absorb(event)
            )
            gang.can_do_without = pool.can_do_without
        return Generation(tally, gang, self._job, self._program)

    async def _prepare(self) -> None:
        gang = self._gang
        await gather_nodes(gang, self._pool.join_deadline)
        self._note_end_of(State.JOINING)
        if not gang.troubled:
            self._enter(State.PREPARING)
            await self._transfers.await_preparations(gang)
        if not gang.troubled and not self._job.bench:
            await self._checkpoints.prove(gang, self._transfers.checkpoint_place(gang.own.node))
        if not gang.troubled and self._job.options.restarts:
            await self._recoveries.note_checkpoints()
        if not gang.troubled:
            self._pool.admit_latecomers()
            await self._pool.fill_gang()
        self._can_recover = not gang.troubled
        self._note_end_of(State.PREPARING)

    async def _run_with_recoveries(self) -> Verdict:
        """Returns the verdict on the last generation."""
        progress = self._progress
        while True:
            generation = progress.generation
            verdict = await self._run_once(generation)
            self._pool.departures.accuse(verdict, progress.findings, generation.with_gpu_faults())
            start = await self._recoveries.decide(generation) if self._can_recover else None
            if start is None:
                return judge_generation(generation.record())
            number = generation.gang.generation + 1
            progress.generation = self._new_generation(number, start.tally, start.nodes)
            if self._recoveries.have_trained and (
                done := self._recoveries.so_far(progress.generation)
            ):
                self._live.note_recovery(done[-1])

    async def _run_once(self, generation: Generation) -> Verdict:
        gang, job, progress = generation.gang, self._job, self._progress
        await self._check_gang()
        if not gang.troubled and not job.bench and not progress.is_staged:
            await self._stage()
            if not gang.members <= generation.checked:
                await self._check_gang()
        if not gang.troubled and not job.bench:
            self._enter(State.TRAINING)
            self._announce_gang()
            with running(self._live.watch_training()):
                await generation.train(progress.check.p2p_limit if progress.check else None)
            self._live.note_training(generation.trained_node_s())
        self._enter(State.STOPPING)
        verdict = await generation.stop(self._closing.save_early)
        return await generation.compare_files(verdict, self._transfers.working_folders)

    async def _check_gang(self) -> None:
        progress, gang, job = self._progress, self._gang, self._job
        if gang.troubled or (job.options.check == "off" and not job.bench):
            return
        self._enter(State.CHECKING)
        if result := await progress.generation.check(progress.check):
            progress.check = result
            self._pool.spares.note_findings(result.summary.findings)
            if not gang.troubled:
                self._roster.proved_sound |= gang.members
        if not gang.troubled and not job.bench:
            self._enter(State.STOPPING)
            await progress.generation.end_check()
            self._note_end_of(State.CHECKING)

    async def _stage(self) -> None:
        self._enter(State.STAGING)
        self._pool.choose_the_best()
        planned = self._gang.nodes
        await self._transfers.stage(self._gang)
        await self._pool.fill_gang(planned)
        self._progress.is_staged = self._can_recover = not self._gang.troubled
        self._note_end_of(State.STAGING)

    def _announce_gang(self) -> None:
        """A job that needs every node has done so when they joined."""
        gang, size = self._gang, self._job.size
        if not size.is_flexible:
            return
        if len(gang.nodes) < size.wanted and not self._recoveries.so_far(self._progress.generation):
            self._recoveries.note_start_with_fewer(len(gang.nodes), size.wanted)
        gang.say(notices.gang(gang.own, gang.layout, self._roster.address_of))
        only_leads = None if gang.own.node in gang.members else gang.own.node
        if self._pool.has_had_spares or only_leads is not None:
            gang.say(notices.standing_by(self._pool.spares.nodes, only_leads))

    def _note_end_of(self, phase: State) -> None:
        startup_s = self._progress.startup_s
        if not self._gang.troubled and not self._progress.generation.tally.starts:
            took_s = startup_s.get(phase.value, 0.0) + now() - self._phase_began
            startup_s[phase.value], self._phase_began = round(took_s, 3), now()

    def _snapshot(self) -> Snapshot:
        return self._live.snapshot().reworded(self._program.reports.without_secrets)

    def _lineup(self) -> Lineup | None:
        if not self._progress.is_staged:
            return None
        spares, left = sorted(self._pool.spares.ready), sorted(self._pool.departures.nodes)
        recoveries = self._recoveries.so_far(self._progress.generation)
        lineup = Lineup(self._gang.nodes, tuple(spares), tuple(left), recoveries)
        return lineup.reworded(self._program.reports.without_secrets)
