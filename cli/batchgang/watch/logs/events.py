"""A job's life as one sequence: its states and its lines, attempt after attempt."""

import logging
import math
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass

from batchgang.aws.session import Aws
from batchgang.watch.jobs.fetch import load_job, poll_interval_s
from batchgang.watch.jobs.patience import Patience
from batchgang.watch.jobs.record import Job, NodeRun
from batchgang.watch.logs.lines import LogLine
from batchgang.watch.logs.reader import LogReader, RateLimiter
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.phrases import count, numbered
from batchgang_runtime.model.verdict import EXIT_STOPPED

_log = logging.getLogger("batchgang")

_LAST_LINES_MS = 3000  # for them to show in CloudWatch once their node has stopped
_VERDICT_MS = 60_000  # for a node's last line, which is sure to come: CloudWatch promises no time
_WITHOUT_A_VERDICT = (None, 126, 127, 137)  # the exit codes of a node that was killed or never ran
_STRAGGLERS_MS = 40_000  # children have 30 s to stop after the main node has


@dataclass(frozen=True)
class Selection:
    """None means all."""

    node: int | None = None
    rank: int | None = None
    attempt: int | None = None
    since_ms: int = 0
    skipped: int = 0  # of the lines at `since_ms` itself

    def check(self, job: Job) -> None:
        if self.node is not None and not 0 <= self.node < job.nodes:
            nodes = numbered("node", range(job.nodes))
            raise ConfigError(f"job {job.short_id} has no node {self.node}, only {nodes}")
        if self.attempt is not None and not 1 <= self.attempt <= job.attempt:
            had = count(job.attempt, "attempt")
            raise ConfigError(f"job {job.short_id} has no attempt {self.attempt}: it has had {had}")

    def runs(self, job: Job, attempt: int) -> list[NodeRun]:
        return [run for run in job.runs_of(attempt) if self.node in (None, run.node)]

    def lines(self, lines: Iterator[LogLine]) -> Iterator[LogLine]:
        return (
            each
            for each in lines
            if each.time_ms >= self.since_ms and (self.rank is None or each.rank == self.rank)
        )


@dataclass(frozen=True)
class Polled:
    """The job is still on, and its log has been read up to `until_ms`."""

    job: Job
    until_ms: int


@dataclass(frozen=True)
class AttemptRead:
    """No more lines of this attempt will come."""

    job: Job
    attempt: int


Event = LogLine | Polled | AttemptRead


def job_events(
    aws: Aws,
    job: Job,
    selection: Selection,
    follow: bool,
    patience: Patience,
    warn: Callable[[str], None] = _log.warning,
) -> Iterator[Event]:
    """The last event is an AttemptRead. With `follow`, that attempt has ended."""
    to_skip = selection.skipped
    for event in _events(aws, job, selection, follow, patience, warn):
        if to_skip and isinstance(event, LogLine) and event.time_ms == selection.since_ms:
            to_skip -= 1
        else:
            yield event


def _events(
    aws: Aws,
    job: Job,
    selection: Selection,
    follow: bool,
    patience: Patience,
    warn: Callable[[str], None],
) -> Iterator[Event]:
    attempt, limiter, began = selection.attempt or 1, RateLimiter(), time.monotonic()
    while True:
        reader = LogReader(
            aws, job, attempt, patience, limiter, warn, selection.since_ms - _VERDICT_MS
        )
        while follow and not job.attempt_has_ended(attempt):
            reader.add(job, selection.runs(job, attempt))
            yield from selection.lines(reader.poll())
            yield Polled(job, reader.live_until_ms)
            time.sleep(poll_interval_s(job, time.monotonic() - began))
            job = patience.call(load_job, aws, job.id, job)
        job = yield from _read_to_the_end(aws, job, attempt, reader, selection, patience)
        yield AttemptRead(job, min(attempt, job.attempt))  # a retry may be cancelled unstarted
        if selection.attempt or attempt >= job.attempt:
            return
        attempt += 1


def _read_to_the_end(
    aws: Aws, job: Job, attempt: int, reader: LogReader, selection: Selection, patience: Patience
) -> Generator[LogLine, None, Job]:
    while True:
        runs = selection.runs(job, attempt)
        reader.add(job, runs)
        has_ended = job.attempt_has_ended(attempt)
        is_open = has_ended and (any(run.is_running for run in runs) or reader.lacks_a_stream())
        yield from selection.lines(reader.sweep())
        if not has_ended or job.is_forgotten or not any(run.has_log for run in runs):
            return job
        stops = [run.stopped_ms or 0 for run in job.runs_of(attempt)]
        wait_ms = _STRAGGLERS_MS if is_open else _LAST_LINES_MS
        recent = (run for run in runs if (run.stopped_ms or math.inf) >= selection.since_ms)
        if any(_prints_a_verdict(job, run) and reader.lacks_verdict_of(run) for run in recent):
            wait_ms = _VERDICT_MS
        if reader.now_ms - max(stops) >= wait_ms:
            return job
        time.sleep(poll_interval_s(job, 0))
        job = patience.call(load_job, aws, job.id)


def _prints_a_verdict(job: Job, run: NodeRun) -> bool:
    """A child that Batch stopped may have been too young to handle the signal."""
    may_be_too_young = run.node != job.main_node and run.exit_code == EXIT_STOPPED
    is_ours = job.place is not None and run.has_log
    return is_ours and run.exit_code not in _WITHOUT_A_VERDICT and not may_be_too_young
