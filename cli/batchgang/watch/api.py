"""Watching for programs: typed functions that print nothing and raise ConfigError's kinds."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

from batchgang.aws.errors import BOTO_ERRORS, aws_errors, is_transient
from batchgang.aws.identity import caller_name
from batchgang.aws.session import Aws
from batchgang.watch.explain.ending import attempt_verdict, without_a_report
from batchgang.watch.explain.startup import startup_seconds
from batchgang.watch.jobs.attempt_folders import stored_report
from batchgang.watch.jobs.fetch import JobNotShownError, load_job, parse_report, poll_interval_s
from batchgang.watch.jobs.live import read_live
from batchgang.watch.jobs.patience import BRIEF_S, LONG_S, Patience
from batchgang.watch.jobs.record import Job
from batchgang.watch.logs.events import Selection, job_events
from batchgang.watch.logs.lines import LogLine
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.options import VARIABLES
from batchgang_runtime.model.report import Report
from batchgang_runtime.model.verdict import Verdict


class StillRunningError(ConfigError):
    """The job, or the attempt that was asked for, has not ended."""


@dataclass(frozen=True)
class Ending:
    job: Job
    attempt: int
    verdict: Verdict  # weighs the report against what Batch says
    reported: Report | None = None  # as the main node stored it, if it can be read
    stored: bytes | None = None

    @property
    def report(self) -> Report:
        known = Report(
            self.verdict, job_id=self.job.id, attempt=self.attempt, nodes=self.job.size.wanted
        )
        return replace(self.reported or known, verdict=self.verdict, attempt=self.attempt)

    @property
    def startup(self) -> dict[str, float]:
        return (
            {} if self.job.is_forgotten else startup_seconds(self.job, self.attempt, self.reported)
        )


def ending(aws: Aws, job: Job, attempt: int | None = None) -> Ending:
    """Of an attempt, by default the last."""
    Selection(attempt=attempt).check(job)
    attempt = attempt or job.attempt
    if not job.attempt_has_ended(attempt):
        if held := _of_a_held_job(aws, job):
            return held
        raise StillRunningError(
            f"job {job.short_id} is {job.status}, so attempt {attempt} has no verdict yet",
            f"`batchgang logs -f {job.short_id}` waits for it.",
        )
    stored = stored_report(aws, job, attempt)
    reported = parse_report(stored)
    verdict = attempt_verdict(job, attempt, reported.verdict if reported else None)
    if stored is None:
        verdict = without_a_report(job, verdict)
    return Ending(job, attempt, verdict, reported, stored)


def _of_a_held_job(aws: Aws, job: Job) -> Ending | None:
    """Its verdict is final, though Batch sees it run."""
    if VARIABLES["hold_on_failure"] not in job.variables or not job.place:
        return None
    reading = read_live(aws, job)
    if not reading or reading.snapshot.hold_s is None:
        return None
    key = job.place.report_key(reading.snapshot.attempt)
    stored = aws.s3.get_object(Bucket=job.place.bucket, Key=key)["Body"].read()
    reported = parse_report(stored)
    return Ending(job, job.attempt, reported.verdict, reported, stored) if reported else None


@aws_errors()
def wait(aws: Aws, job_id: str, timeout_s: float | None = None) -> Report:
    """Returns the report once the job has ended. Raises TimeoutError, leaving the job running."""
    job = until_ended(aws, job_id, timeout_s)
    return Patience(BRIEF_S).call(ending, aws, job).report


def until_ended(aws: Aws, job_id: str, timeout_s: float | None = None) -> Job:
    began, job = time.monotonic(), None
    deadline = math.inf if timeout_s is None else began + timeout_s
    while True:
        left_s = deadline - time.monotonic()
        try:
            job = Patience(min(left_s, LONG_S)).call(load_job, aws, job_id, job, left_s)
        except JobNotShownError as error:
            if time.monotonic() >= deadline:
                raise TimeoutError(str(error)) from None
            raise
        except BOTO_ERRORS as error:
            if is_transient(error) and left_s < LONG_S:
                raise TimeoutError(f"AWS did not say in time whether {job_id} has ended") from error
            raise
        if job.has_ended:
            return job
        now = time.monotonic()
        if now >= deadline:
            raise TimeoutError(f"job {job_id} is still {job.status} after {timeout_s:g} s")
        time.sleep(min(poll_interval_s(job, now - began), deadline - now))


def logs(
    aws: Aws,
    job: Job | str,
    *,
    follow: bool = False,
    node: int | None = None,
    rank: int | None = None,
    attempt: int | None = None,
) -> Iterator[LogLine]:
    """Every line as it was printed, in time order. With `follow`, until the job ends."""
    selection, patience = Selection(node, rank, attempt), Patience(LONG_S if follow else BRIEF_S)
    with aws_errors():
        job = patience.call(load_job, aws, job) if isinstance(job, str) else job
        selection.check(job)
        events = job_events(aws, job, selection, follow, patience)
        yield from (event for event in events if isinstance(event, LogLine))


@aws_errors()
def report(aws: Aws, job_id: str, attempt: int | None = None) -> Report:
    """Its verdict is the job's true one, also where no report was stored or it is out of date."""
    return ending(aws, load_job(aws, job_id), attempt).report


@aws_errors()
def cancel(aws: Aws, job_id: str) -> bool:
    """Returns at once; False if the job had already ended."""
    if load_job(aws, job_id).has_ended:
        return False
    # CancelJob would do nothing to a job that has just started, and say that it worked.
    aws.batch.terminate_job(jobId=job_id, reason=f"Cancelled by {caller_name(aws)}")
    return True
