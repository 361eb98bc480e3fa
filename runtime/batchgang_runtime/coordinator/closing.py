"""The end of a job: its outputs are uploaded, bad hosts are retired, and its report is saved."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace

from batchgang_runtime.coordinator import notices
from batchgang_runtime.coordinator.live import Live
from batchgang_runtime.coordinator.pool import Pool
from batchgang_runtime.coordinator.progress import Progress
from batchgang_runtime.coordinator.recovery import Recoveries
from batchgang_runtime.coordinator.transfers import Transfers
from batchgang_runtime.diagnosis import swaps
from batchgang_runtime.diagnosis.conclusion import judge_job, stacks_for_report
from batchgang_runtime.diagnosis.recovery_notes import JobHistory
from batchgang_runtime.model.node_job import NodeJob
from batchgang_runtime.model.report import Report
from batchgang_runtime.model.verdict import Outcome, Verdict
from batchgang_runtime.protocol.files import Uploaded
from batchgang_runtime.protocol.spares import Retire
from batchgang_runtime.system.program import Program
from batchgang_runtime.system.tasks import now

_REPORT_HEAD_START_S = 10.0  # a stuck upload of it must not use up the time until Batch's SIGKILL


class Closing:
    def __init__(
        self,
        job: NodeJob,
        program: Program,
        progress: Progress,
        pool: Pool,
        recoveries: Recoveries,
        transfers: Transfers,
        live: Live,
    ) -> None:
        self._job = job
        self._program = program
        self._progress = progress
        self._pool = pool
        self._recoveries = recoveries
        self._transfers = transfers
        self._live = live

    def save_early(self, verdict: Verdict) -> "asyncio.Task[str | None]":
        return self._program.reports.save_early(self._report(verdict, {}))

    async def run(self, verdict: Verdict) -> Report:
        """The report goes before the outputs too, in case the node is killed while it uploads."""
        gang, departures = self._progress.gang, self._pool.departures
        main_node, uploads = gang.own.node, {}
        nodes = gang.members | {main_node}
        self._pool.close()
        if self._job.place:
            await asyncio.wait([self.save_early(verdict)], timeout=_REPORT_HEAD_START_S)
            uploads = await self._transfers.upload_outputs(gang, nodes)
        await departures.wait_for_all()
        await departures.await_witnesses()
        # Only now, as a host that leaves takes its node's credentials along.
        due = departures.due_to_retire(dict.fromkeys(nodes, Uploaded()) | uploads)
        await departures.retire([node for node in due if node != main_node], Retire())
        own = [main_node] * (main_node in due)
        report = await self._program.reports.save_final(self._report(verdict, uploads, own))
        # Batch retries a job whose main host goes, so any other exit code must reach it first.
        await departures.retire(own, Retire(report.verdict.outcome is not Outcome.BAD_NODE))
        return report

    def wants_hold(self, verdict: Verdict) -> bool:
        """A bad node's job is not held, as Batch is waiting to retry it."""
        has_failed = verdict.outcome in (Outcome.FAILED, Outcome.HUNG, Outcome.MISCONFIGURED)
        is_wanted = self._job.options.hold_on_failure and not self._program.signals.received
        return has_failed and bool(is_wanted)

    async def hold(self, verdict: Verdict, latest_end: float) -> None:
        """Until the time is up or the job is stopped. The verdict stands either way."""
        gang = self._progress.gang
        hold_s = min(self._job.options.hold_on_failure, latest_end - now())
        self._live.hold = verdict.summary, now() + hold_s
        nodes, is_submitted = len(gang.roster.connected), bool(self._job.place)
        gang.console.say(notices.holding(verdict, self._job.run_id, nodes, hold_s, is_submitted))
        await gang.until(lambda: bool(self._program.signals.received), now() + hold_s)

    def _report(
        self, verdict: Verdict, uploads: Mapping[int, Uploaded], retiring: Sequence[int] = ()
    ) -> Report:
        progress, job, history = self._progress, self._job, self._history(verdict, retiring)
        generation, check = progress.generation, progress.check
        gang = progress.gang.nodes if progress.is_staged else ()
        nodes = len(gang) or job.size.wanted
        return Report(
            judge_job(verdict, history, {**self._uploads_of_leavers(), **uploads}),
            check=check.summary if check else None,
            job_id=job.run_id,
            attempt=job.hello.attempt,
            nodes=nodes,
            world_size=nodes * progress.gang.own.ranks_per_node,
            bench=check.bench if check else None,
            restarts=generation.tally.restarts,
            stacks=stacks_for_report(verdict, generation.record()),
            startup=dict(progress.startup_s),
            warnings=tuple(self._program.console.warnings),
            recoveries=tuple(history.recoveries),
            gang=gang,
            retired=tuple(history.retired),
            stragglers=self._live.stragglers,
            timeline=self._live.timeline(),
        )

    def _uploads_of_leavers(self) -> dict[int, Uploaded]:
        """Returns what departed nodes left behind. Their failed uploads do not fail the job."""
        uploads = self._pool.departures.uploads.items()
        return {node: replace(each, problem=None) for node, each in uploads if each.left_behind}

    def _history(self, verdict: Verdict, retiring: Sequence[int]) -> JobHistory:
        pool, gang, departures = self._pool, self._progress.gang, self._pool.departures
        at_fault = swaps.nodes_to_replace(verdict, gang.events, gang.layout, gang.survivors)
        was_futile = self._recoveries.restart_was_futile
        return JobHistory(
            recoveries=self._recoveries.so_far(self._progress.generation),
            restart_was_futile=was_futile,
            ran_out_of_spares=gang.size.is_flexible and bool(at_fault) and not was_futile,
            was_cut_short=self._recoveries.was_cut_short(self._progress.generation, verdict),
            wanted_nodes=gang.size.wanted,
            left_out={node: why.summary for node, why in pool.left_out.items()},
            unsaved={
                node: each.problem
                for node, each in departures.uploads.items()
                if each.problem and node not in pool.left_out and self._job.place
            },
            retired=sorted([*departures.retired, *retiring]),
            bad_hosts=departures.bad_hosts,
        )
