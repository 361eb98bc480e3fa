"""Stops a job before its cost cap or its Capacity Block's end, in time to save and upload."""

import asyncio
import contextlib
import math
import os
from collections.abc import Callable
from typing import Any

from batchgang_runtime.model.job_file import JobPlace
from batchgang_runtime.model.limits import CAPACITY_BLOCK, CostCap, block_margin_s
from batchgang_runtime.model.node_job import NodeJob
from batchgang_runtime.model.phrases import duration
from batchgang_runtime.model.variables import CHECKPOINT_DIR
from batchgang_runtime.model.verdict import Cause, Verdict, stopped
from batchgang_runtime.protocol.files import TransferError
from batchgang_runtime.system.program import Program
from batchgang_runtime.system.tasks import Changes, now, running

_ASK_S = 120.0
_RETRY_S = (5.0, 600.0)  # the first pause, and the longest
_NOTE_EVERY_S = (10.0, 300.0)  # the bounds on a hundredth of the time that the cap pays for


class Limits:
    """Runs on the main node, and owns the times at which the job must stop.

    Batch's own timeout begins anew with each attempt, so each attempt notes in S3 how long it has
    run, and the next one adds those notes up.
    """

    def __init__(self, job: NodeJob, program: Program, stop: Callable[[Verdict], None]) -> None:
        self._job, self._program, self._stop = job, program, stop
        self._cap = CostCap.of(job.environ, job.hello.nodes)
        self._began_at = now()
        self._stops: dict[Cause, tuple[float, Verdict]] = {}
        self._changes = Changes()

    @property
    def stop_at(self) -> float:
        return min((at for at, _ in self._stops.values()), default=math.inf)

    async def run(self) -> None:
        """Runs until it is cancelled."""
        cap, place = self._cap, self._job.place
        with contextlib.ExitStack() as watches:
            if cap and place:
                key = place.spent_prefix + os.urandom(8).hex()
                self._plan_for_cap(cap, 0.0)
                watches.enter_context(running(self._count_earlier_attempts(cap, place, key)))
                watches.enter_context(running(self._keep_noting_time(cap, place, key)))
            if block := self._job.environ.get(CAPACITY_BLOCK):
                watches.enter_context(running(self._follow_block(block)))
            while now() < self.stop_at:
                await self._changes.next(self.stop_at)
            _, verdict = min(self._stops.values(), key=lambda each: each[0])
            self._stop(verdict)
            await asyncio.Event().wait()  # the nodes still cost money while they save and upload

    def _plan(self, at: float, verdict: Verdict) -> None:
        self._stops[verdict.cause] = at, verdict
        self._changes.wake()

    def _plan_for_cap(self, cap: CostCap, earlier_s: float) -> None:
        summary = f"the job was stopped to keep under its --max-cost of ${cap.usd:,.10g}"
        if earlier_s:
            summary += f", of which earlier attempts used ${earlier_s / cap.seconds * cap.usd:,.2f}"
        verdict = stopped(Cause.COST_CAP, summary, self._how_to_go_on)
        self._plan(self._began_at + cap.working_s(self._job.options) - earlier_s, verdict)

    @property
    def _how_to_go_on(self) -> str:
        if not self._job.place:
            return ""
        job = self._job.run_id[:8]
        resume = f"batchgang submit --like {job} --resume {job}"
        if self._job.options.checkpoints:
            return f"To go on from its checkpoints: {resume}"
        return (
            f"It had no --checkpoints, so `batchgang download {job}` has what it saved. Only a "
            f"script that saves in ${CHECKPOINT_DIR} can go on, with: {resume}"
        )

    async def _count_earlier_attempts(self, cap: CostCap, place: JobPlace, own_key: str) -> None:
        unknown = "--max-cost cannot count earlier attempts yet"
        self._plan_for_cap(cap, await self._ask(unknown, "time-spent", place.url, own_key))

    async def _keep_noting_time(self, cap: CostCap, place: JobPlace, key: str) -> None:
        """Each note pays ahead until the next, as a host that is lost writes no last one."""
        least_s, most_s = _NOTE_EVERY_S
        interval_s = min(max(cap.seconds / 100, least_s), most_s)
        ahead_s, has_warned = interval_s + self._job.options.node_timeout, False
        while True:
            seconds = now() - self._began_at + ahead_s
            try:
                await self._program.s3.put(f"{seconds:.1f}", place.bucket, key)
            except (OSError, TransferError) as error:
                if not has_warned:
                    self._program.console.warn(f"a retry may overrun --max-cost, as {error}")
                has_warned = True
            await asyncio.sleep(interval_s)

    async def _follow_block(self, block: str) -> None:
        """Asks again just before the stop, as a block can be extended."""
        margin_s = block_margin_s(self._job.options)
        summary = f"the job was stopped in time to upload before Capacity Block {block} ends"
        verdict = stopped(Cause.BLOCK_ENDS, summary, self._how_to_go_on)
        unknown = f"the end of Capacity Block {block} cannot be looked up"
        while True:
            left_s = await self._ask(unknown, "block-time-left", block) - margin_s
            self._plan(now() + left_s, verdict)
            if left_s <= _ASK_S:
                return
            self._program.console.say(
                f"the job will be stopped in {duration(left_s)}, before its Capacity Block ends"
            )
            await asyncio.sleep(left_s - _ASK_S + 1)

    async def _ask(self, unknown: str, task: str, *arguments: str) -> Any:
        """Tries until it has an answer, and warns at the first failure."""
        pause_s, longest_s = _RETRY_S
        while True:
            try:
                return await self._program.s3.run(_ASK_S, task, *arguments)
            except (OSError, TransferError) as error:
                if pause_s == _RETRY_S[0]:
                    self._program.console.warn(f"{unknown}: {error}")
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, longest_s)
