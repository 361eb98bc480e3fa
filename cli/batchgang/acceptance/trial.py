"""Runs one step's job and gathers the evidence. However that ends, the job does not go on."""

import json
import re
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from batchgang.acceptance.cost import STOP_LIMIT_S
from batchgang.acceptance.inside import live_claims, shell_claims
from batchgang.acceptance.steps import (
    START_LIMIT_S,
    Claims,
    Evidence,
    Gang,
    RankOutput,
    Step,
)
from batchgang.acceptance.workload import GREETING
from batchgang.aws.cluster import Cluster
from batchgang.aws.errors import BOTO_ERRORS, explain
from batchgang.aws.session import Aws
from batchgang.inside.jobs import BatchJob
from batchgang.inside.sessions import BatchNodes, why_no_shell
from batchgang.notices import Notices
from batchgang.notify.handler import SENT, marker_key
from batchgang.submit.plan import Plan
from batchgang.submit.send import find_submitted, send_job
from batchgang.watch import api
from batchgang.watch.explain.children import by_reason
from batchgang.watch.jobs.fetch import describe, load_job, poll_interval_s
from batchgang.watch.jobs.live import read_live
from batchgang.watch.jobs.patience import BRIEF_S, Patience
from batchgang.watch.jobs.record import Job
from batchgang.watch.logs.lines import LogLine
from batchgang.watch.outputs.transfer import Transfer, stored_under
from batchgang.watch.terminal import Terminal
from batchgang_runtime.model.output_tree import plan_download

_LOG_DELAY_S = 60  # CloudWatch promises no time by which a line can be read
_NOTICE_DELAY_S = 300
_PATIENCE = Patience(120)
_RANK_FILE = re.compile(r"rank-(\d+)\.json")


class Trial:
    def __init__(self, aws: Aws, cluster: Cluster, gang: Gang, step: Step, plan: Plan) -> None:
        self._aws, self._gang, self._step, self._plan = aws, gang, step, plan
        self._cluster = cluster
        self._where = f"--cluster {cluster.name} --region {cluster.region}"
        self._terminal = Terminal()
        self._job_id: str | None = None
        self._state = ""
        self._has_ended = False
        self._observed: dict[str, float | bool] = {}

    @property
    def log_command(self) -> str:
        return f"batchgang logs {self._job_id} {self._where}"

    def run(self, notices: Notices) -> Evidence:
        try:
            self._job_id = send_job(self._aws, self._plan, notices)
            self._say(f"submitted as job {self._job_id}")
            return self._watch()
        finally:
            if not self._has_ended:
                self._abandon()

    def _watch(self) -> Evidence:
        step, began = self._step, time.monotonic()
        self._until(lambda _: True, 0)
        self._observed["shown_after_s"] = round(time.monotonic() - began, 1)
        listed = _PATIENCE.call(find_submitted, self._aws, self._plan.request)
        self._observed["listed_once_shown"] = listed is not None

        def has_started(job: Job) -> bool:
            return job.has_ended or job.status == "RUNNING" or bool(job.attempts)

        if not has_started(job := self._until(has_started, START_LIMIT_S)):
            return Evidence(job)
        most_s = step.attempts * (START_LIMIT_S + step.timeout_s + STOP_LIMIT_S) - START_LIMIT_S
        deadline = time.monotonic() + most_s
        cancelled_when_up = False
        if step.cancels:
            job = self._until(lambda job: job.has_ended or self._all_are_up(job), step.timeout_s)
            cancelled_when_up = self._all_are_up(job) and api.cancel(self._aws, job.id)
        seen_inside = self._look_inside() if step.looks_inside else {}
        # Batch gives a job its result before the other nodes have stopped.
        job = self._until(lambda job: job.has_ended, deadline - time.monotonic())
        if not job.has_ended:
            return Evidence(job)
        job = self._until(lambda job: not any(run.is_running for run in job.runs), STOP_LIMIT_S)
        end = _PATIENCE.call(api.ending, self._aws, job)
        first = _PATIENCE.call(api.ending, self._aws, job, 1).reported if job.attempt > 1 else None
        lines = self._log(job) if step.reads_log and end.reported else []
        _PATIENCE.call(self._observe_record, job)
        outputs = _PATIENCE.call(self._outputs, job)
        if 0 in outputs and outputs[0].xid_events is not None:
            self._observed["xid_events"] = outputs[0].xid_events
        return Evidence(
            job,
            end.verdict,
            end.reported,
            outputs,
            _greeted(lines),
            cancelled_when_up,
            first,
            frozenset((each.attempt, each.node) for each in lines),
            self._observed,
            seen_inside,
            self._was_notified(job) if step.after and self._cluster.notifies else None,
        )

    def _was_notified(self, job: Job) -> bool:
        marker: Any = {"Bucket": self._cluster.bucket, "Key": marker_key(job.id, "end", 0)}
        deadline = time.monotonic() + _NOTICE_DELAY_S
        while time.monotonic() < deadline:
            with suppress(*BOTO_ERRORS):
                if self._aws.s3.get_object(**marker)["Body"].read() == SENT:
                    return True
            time.sleep(poll_interval_s(job, 0))
        return False

    def _look_inside(self) -> Claims:
        """Ends the job, which would otherwise be held."""
        snapshots = []

        def is_held(job: Job) -> bool:
            if reading := _PATIENCE.call(read_live, self._aws, job):
                snapshots.append(reading.snapshot)
            return job.has_ended or bool(reading and reading.snapshot.hold_s is not None)

        job = self._until(is_held, self._step.timeout_s)
        claims = live_claims(snapshots, self._gang)
        if obstacle := why_no_shell(self._cluster):
            self._say(f"exec and forward are not tried, as {obstacle}")
        else:
            reach = partial(BatchNodes, BatchJob(self._aws, self._cluster, job))
            claims |= shell_claims(reach, self._gang, self._terminal.warn)
        api.cancel(self._aws, job.id)
        return claims

    def _observe_record(self, job: Job) -> None:
        record = next(describe(self._aws, [job.id]), {})
        if self._step.name == "timeout":
            self._observed["called_terminated"] = bool(record.get("isTerminated"))
        if self._step.lacks_image:
            self._observed["retried"] = job.attempt > 1
            self._observed["reason_in_parent"] = "CannotPull" in str(record.get("attempts"))

    def _until(self, reached: Callable[[Job], bool], limit_s: float) -> Job:
        """The job as it is then, or at the limit."""
        assert self._job_id
        began = time.monotonic()
        while True:
            job = _PATIENCE.call(load_job, self._aws, self._job_id)
            self._has_ended = job.has_ended
            state = f"{job.status} {job.reason}".strip()
            for reason, nodes in by_reason(job.lost_runs(job.attempt)).items():
                state += f"; lost {nodes}: {reason}"
            if state != self._state and not job.has_ended:
                self._say(state)
            self._state, waited_s = state, time.monotonic() - began
            if reached(job) or waited_s >= limit_s:
                return job
            time.sleep(poll_interval_s(job, waited_s))

    def _all_are_up(self, job: Job) -> bool:
        if job.has_ended:
            return False
        outputs = _PATIENCE.call(self._outputs, job)
        return Evidence(job, outputs=outputs).every_rank_left("started", self._gang)

    def _outputs(self, job: Job) -> dict[int, RankOutput]:
        """Fetched as `batchgang download` does it."""
        bucket, prefix = self._plan.place.bucket, self._plan.place.outputs_prefix(job.attempt)
        files = plan_download(stored_under(self._aws, bucket, prefix), prefix)
        outputs = {}
        with tempfile.TemporaryDirectory(prefix="batchgang-") as scratch:
            folder = Path(scratch).resolve()
            Transfer(self._aws, bucket, folder, False, lambda _: None).run(files)
            for file in folder.iterdir():
                if named := _RANK_FILE.fullmatch(file.name):
                    with suppress(ValueError, TypeError):  # then it did not come back
                        outputs[int(named[1])] = RankOutput(**json.loads(file.read_bytes()))
        return outputs

    def _log(self, job: Job) -> list[LogLine]:
        began = time.monotonic()
        deadline = began + (_LOG_DELAY_S if job.status == "SUCCEEDED" else 0)
        while True:
            lines = list(api.logs(self._aws, job.id))
            if len(_greeted(lines)) == self._gang.ranks or time.monotonic() >= deadline:
                self._observed["log_read_in_s"] = round(time.monotonic() - began, 1)
                return lines
            time.sleep(poll_interval_s(job, _LOG_DELAY_S))

    def _abandon(self) -> None:
        """With as few kinds of call as can be, since a refused one may be why."""
        patience = Patience(BRIEF_S)
        try:
            # The answer to SubmitJob may have been cut off.
            job_id = self._job_id or patience.call(find_submitted, self._aws, self._plan.request)
            if job_id:
                self._job_id, reason = job_id, "Cancelled by batchgang accept"
                patience.call(self._aws.batch.terminate_job, jobId=job_id, reason=reason)
                self._say(f"cancelled job {job_id}")
        except (*BOTO_ERRORS, KeyboardInterrupt) as error:
            why = "interrupted again" if isinstance(error, KeyboardInterrupt) else explain(error)
            fix = f"cancel {self._job_id}" if self._job_id else "ls"
            self._terminal.warn(
                f"the job may still be running and billing ({why})\n"
                f"Run: batchgang {fix} {self._where}"
            )

    def _say(self, text: str) -> None:
        self._terminal.say(f"{self._step.name}: {text}")


def _greeted(lines: list[LogLine]) -> frozenset[int]:
    return frozenset(each.rank for each in lines if GREETING in each.text and each.rank is not None)
