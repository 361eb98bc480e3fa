"""What only the main node does: lead the gang through the job's stages and give the verdict.

Batch reads the main node's exit code alone and kills the rest when it exits. So it waits for
every rank everywhere, and for every node to have stopped and uploaded.
"""

import asyncio
import time

from batchgang_runtime.coordinator import notices
from batchgang_runtime.coordinator.checkpoints import Checkpoints
from batchgang_runtime.coordinator.gang import Gang
from batchgang_runtime.coordinator.generation import Training
from batchgang_runtime.coordinator.group_watch import GroupWatch
from batchgang_runtime.coordinator.join import gather_nodes
from batchgang_runtime.coordinator.stack_requests import StackRequests
from batchgang_runtime.coordinator.transfers import Transfers
from batchgang_runtime.diagnosis import blame
from batchgang_runtime.diagnosis.restarts import Run, can_restart, is_futile, with_history
from batchgang_runtime.model.bench import BenchResult, bench_verdict
from batchgang_runtime.model.check_summary import CheckSummary
from batchgang_runtime.model.node_job import NodeJob
from batchgang_runtime.model.options import DEFAULT_PORT
from batchgang_runtime.model.report import Report
from batchgang_runtime.model.verdict import Outcome, Verdict
from batchgang_runtime.protocol import control
from batchgang_runtime.protocol.hangs import StacksWanted
from batchgang_runtime.protocol.wire import Message
from batchgang_runtime.system.network.link import Link
from batchgang_runtime.system.processes.stopping import KILL_WAIT_S
from batchgang_runtime.system.program import Program
from batchgang_runtime.system.tasks import running

_LINGER_S = 1.0
_DEADLOCK_GRACE_S = 2.0


class Coordinator:
    def __init__(self, job: NodeJob, program: Program) -> None:
        self._job = job
        self._program = program
        self._gang = Gang(job.hello, job.options, program.console)
        self._transfers = Transfers(self._gang, program)
        self._training = Training(self._gang)
        self._frameworks = GroupWatch(self._gang)
        self._checkpoints = Checkpoints(self._gang)
        self._stack_requests = StackRequests(program.console, lambda: self._training.describe())
        self._check: CheckSummary | None = None
        self._bench: BenchResult | None = None

    async def open(self) -> Link:
        return await self._gang.roster.open(self._job.options.port or DEFAULT_PORT)

    async def run(self) -> Report:
        gang = self._gang
        with (
            gang.listening(self._on_message),
            running(self._stack_requests.serve(self._program.s3, self._job.place)),
        ):
            await gather_nodes(gang)
            if not gang.troubled:
                await self._transfers.await_preparations()
            if not gang.troubled and not self._job.bench:
                await self._checkpoints.prove()
            report = await self._transfers.finish(self._report(await self._run_with_restarts()))
        verdict = report.verdict
        finish = control.Finish(verdict.outcome.value, verdict.exit_code, verdict.summary)
        gang.roster.broadcast(finish)
        await gang.roster.close()
        return report

    def _on_message(self, node: int, message: Message) -> None:
        for stage in (self._transfers, self._checkpoints, self._training, self._frameworks):
            stage.on_message(node, message)
        if isinstance(message, StacksWanted):
            self._stack_requests.print_stacks()

    async def _run_with_restarts(self) -> Verdict:
        gang, most = self._gang, self._gang.options.restarts
        previous, futile = None, False
        stamp = await self._checkpoints.stamp() if most else None
        while True:
            verdict, count = await self._run_once(), self._training.restart_count
            if not self._may_restart(verdict):
                break
            before, stamp = stamp, await self._checkpoints.stamp()
            run = Run(verdict, self._training.collectives, stamp != before, stamp is not None)
            futile = previous is not None and is_futile(previous, run)
            if futile or not self._may_restart(verdict):
                break
            gang.console.warn(notices.restarting(verdict, count + 1, most))
            gang.forget_trouble()
            previous, self._training = run, Training(gang, count + 1)
            self._frameworks = GroupWatch(gang)
        return with_history(verdict, count, futile)

    async def _run_once(self) -> Verdict:
        gang = self._gang
        if not gang.troubled and (gang.options.check != "off" or self._job.bench):
            from batchgang_runtime.coordinator.check.run import run_check

            self._check, self._bench = await run_check(gang, self._job)
        if not gang.troubled and not self._job.bench:
            await self._training.run()
        return self._frameworks.amend(await self._conclude())

    def _may_restart(self, verdict: Verdict) -> bool:
        left = self._training.restart_count < self._gang.options.restarts
        return left and not self._job.bench and can_restart(verdict, self._gang.events)

    async def _conclude(self) -> Verdict:
        gang, training = self._gang, self._training
        grace_s = max(member.hello.grace_s for member in gang.roster.members.values())
        first_view = training.verdict()
        if gang.troubled_at is None:  # nothing that happens to finished nodes can undo this
            await gang.stop_nodes(grace_s + KILL_WAIT_S, job_failed=False)
            return bench_verdict(self._bench) if self._bench else first_view
        is_the_end = not self._may_restart(first_view)
        cut_to_s = min(grace_s, _DEADLOCK_GRACE_S) if training.is_deadlocked else None
        if training.running_ranks:
            kill_s = cut_to_s or grace_s
            gang.console.say(notices.stopping(first_view, blame.only_echoes(gang.events), kill_s))
            if is_the_end:  # Batch's SIGKILL may come before the last rank has gone.
                self._program.publish_early(self._report(first_view))
        await gang.stop_nodes(grace_s + KILL_WAIT_S, job_failed=is_the_end, grace_s=cut_to_s)
        if first_view.outcome in (Outcome.BAD_NODE, Outcome.MISCONFIGURED) and gang.own.nodes > 1:
            # Batch may be about to signal us too, and nodes that are dialling should hear why.
            await asyncio.sleep(gang.troubled_at + _LINGER_S - time.monotonic())
        return training.verdict()

    def _report(self, verdict: Verdict) -> Report:
        job, layout, training = self._job, self._gang.layout, self._training
        facts = job.run_id, job.hello.attempt, layout.nodes, layout.world_size
        return Report(
            verdict, self._check, *facts, self._bench, training.restart_count, training.stacks
        )
