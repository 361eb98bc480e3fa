"""Reads jobs from Batch, and parses their reports."""

import heapq
import json
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from batchgang.aws.limits import IDS_PER_CALL
from batchgang.aws.session import Aws
from batchgang.watch.jobs.record import PLACED, QUEUED, Job, Record, read_job
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.report import Report
from batchgang_runtime.model.verdict import Cause, Outcome, Verdict

_UNREADABLE = (ValueError, KeyError, TypeError)
_WORDS = ("summary", "evidence", "advice")
_PAUSES_FOR_A_NEW_JOB_S = (0, 0.5, 1)  # Batch does not promise to know a job at once


class JobNotFoundError(ConfigError):
    """Batch knows no such job."""


def describe(aws: Aws, ids: Iterable[str]) -> Iterator[Record]:
    """In the order of `ids`, which is read only as far as needed. Unknown ids are left out."""
    remaining = iter(ids)
    while chunk := list(islice(remaining, IDS_PER_CALL)):
        found = {each["jobId"]: each for each in aws.batch.describe_jobs(jobs=chunk)["jobs"]}
        yield from (found[job_id] for job_id in chunk if job_id in found)


def load_job(aws: Aws, job_id: str, before: Job | None = None) -> Job:
    """With its nodes. `before` saves describing them again while they all just keep running."""
    for pause_s in _PAUSES_FOR_A_NEW_JOB_S:
        time.sleep(pause_s)
        if record := next(describe(aws, [job_id]), None):
            break
    else:
        raise JobNotFoundError(
            f"Batch knows no job {job_id} in {aws.region}",
            "It may forget a job 7 days after its end. `batchgang ls` lists those it knows.",
        )
    job = read_job(record)
    if not job.is_multi_node or (job.status in QUEUED and not job.attempts):
        return job
    if before and (job.status, job.attempt) == ("RUNNING", before.attempt):
        started = [run for run in before.runs_of(job.attempt) if run.has_log]
        if len(started) == job.nodes:
            return replace(job, runs=before.runs, place=before.place, log_group=before.log_group)
    return read_job(record, describe(aws, (f"{job_id}#{node}" for node in range(job.nodes))))


def poll_interval_s(job: Job, waited_s: float) -> float:
    """Quick at first, and slower for a job that is large or has taken long."""
    return max(math.ceil(job.nodes / IDS_PER_CALL), min(waited_s / 30, 3))


def newest_first(aws: Aws, queues: Iterable[str], name: str | None = None) -> Iterator[Record]:
    """Summaries of jobs in every state. Without a filter, Batch would list only running ones."""
    key, value = ("JOB_NAME", name) if name else ("AFTER_CREATED_AT", "1")  # 0 may not do
    filters = [{"name": key, "values": [value]}]
    lists = [_list(aws, jobQueue=queue, filters=filters) for queue in queues]
    if name:  # this filter groups its results, and ignores case
        lists = [iter(sorted(each, key=_age)) for each in lists]
    return heapq.merge(*lists, key=_age)


def unfinished(
    aws: Aws, queues: Iterable[str], states: Sequence[str] = (*QUEUED, *PLACED)
) -> Iterator[Record]:
    for queue in queues:
        for state in states:
            yield from _list(aws, jobQueue=queue, jobStatus=state)


def parse_report(stored: bytes | None) -> Report | None:
    """The job's image may hold another batchgang. If the rest is foreign, the verdict may do."""
    with suppress(*_UNREADABLE):
        return Report.from_json((stored or b"").decode())
    with suppress(*_UNREADABLE):
        data = json.loads(stored or b"")
        outcome, code = Outcome(data["outcome"]), int(data["exit_code"])
        summary, evidence, advice = (str(data.get(key) or "") for key in _WORDS)
        cause = Cause(data.get("cause"))
        return Report(Verdict(outcome, code, summary, (), evidence, advice, cause))
    return None


def _list(aws: Aws, **request: Any) -> Iterator[Record]:
    for page in aws.batch.get_paginator("list_jobs").paginate(**request):
        yield from page["jobSummaryList"]


def _age(summary: Record) -> int:
    return -int(summary.get("createdAt", 0))
