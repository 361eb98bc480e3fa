"""Reads jobs from Batch, and parses their reports."""

import heapq
import json
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, islice
from typing import Any, TypeVar

from batchgang.aws.limits import IDS_PER_CALL
from batchgang.aws.session import Aws
from batchgang.watch.jobs.record import PLACED, QUEUED, Job, Record, read_job
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.report import Report
from batchgang_runtime.model.verdict import Cause, Outcome, Verdict

_T = TypeVar("_T")
_UNREADABLE = (ValueError, KeyError, TypeError)
_WORDS = ("summary", "evidence", "advice")
# Batch does not promise to show a job at once, or in every answer.
_UNKNOWN_JOB_S, _KNOWN_JOB_S = 1.5, 120


class JobNotFoundError(ConfigError):
    """Batch knows no such job."""


class JobNotShownError(JobNotFoundError):
    """The job exists, but Batch leaves it out of its answers."""


def describe(aws: Aws, ids: Iterable[str]) -> Iterator[Record]:
    """In the order of `ids`, which is read only as far as needed. Unknown ids are left out."""
    for chunk in per_call(ids):
        found = describe_chunk(aws, chunk)
        yield from (found[job_id] for job_id in chunk if job_id in found)


def per_call(jobs: Iterable[_T]) -> Iterator[list[_T]]:
    remaining = iter(jobs)
    while chunk := list(islice(remaining, IDS_PER_CALL)):
        yield chunk


def describe_chunk(aws: Aws, ids: list[str]) -> dict[str, Record]:
    return {each["jobId"]: each for each in aws.batch.describe_jobs(jobs=ids)["jobs"]}


def load_job(aws: Aws, job_id: str, before: Job | None = None, limit_s: float = math.inf) -> Job:
    """With its nodes. `before` saves describing them again while they all just keep running."""
    record = await_record(aws, job_id, limit_s)
    job = read_job(record)
    if not job.has_ended:
        aws.known_jobs.add(job_id)
    if not job.is_multi_node or (job.status in QUEUED and not job.attempts):
        return job
    if before and (job.status, job.attempt) == ("RUNNING", before.attempt):
        started = [run for run in before.runs_of(job.attempt) if run.has_log]
        if len(started) == job.nodes:
            return replace(job, runs=before.runs, place=before.place, log_group=before.log_group)
    return read_job(record, describe(aws, (f"{job_id}#{node}" for node in range(job.nodes))))


def with_nodes(aws: Aws, jobs: Sequence[Job]) -> list[Job]:
    """As `load_job` gives each, in as few calls as there can be."""
    started = [job for job in jobs if job.is_multi_node and (job.started_ms or job.attempts)]
    ids = (
        f"{job.id}{end}" for job in started for end in ("", *map("#{}".format, range(job.nodes)))
    )
    loaded = {}
    for job_id, found in groupby(describe(aws, ids), lambda each: each["jobId"].partition("#")[0]):
        parent, *nodes = found
        if parent["jobId"] == job_id:
            loaded[job_id] = read_job(parent, nodes)
    return [loaded.get(job.id, job) for job in jobs]


def load_job_alone(aws: Aws, job_id: str) -> Job:
    """Without its nodes, so one call does whatever its size."""
    job = read_job(await_record(aws, job_id))
    if not job.has_ended:
        aws.known_jobs.add(job_id)
    return job


def await_record(aws: Aws, job_id: str, limit_s: float = math.inf) -> Record:
    is_known, began = job_id in aws.known_jobs, time.monotonic()
    limit_s = min(limit_s, _KNOWN_JOB_S if is_known else _UNKNOWN_JOB_S)
    while not (record := next(describe(aws, [job_id]), None)):
        waited_s = time.monotonic() - began
        if waited_s >= limit_s and is_known:
            raise JobNotShownError(
                f"job {job_id} was submitted, but Batch has not shown it for {waited_s:.0f} s",
                "It may still run and bill, so do not submit it again yet.",
            )
        if waited_s >= limit_s:
            raise JobNotFoundError(
                f"Batch knows no job {job_id} in {aws.region}",
                "It may forget a job 7 days after its end. `batchgang ls` lists those it knows.",
            )
        time.sleep(min(0.5 + waited_s, 3, limit_s - waited_s))
    return record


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


def with_the_unlisted(
    aws: Aws, queues: Sequence[str], sure: Iterable[Record], name: str | None = None
) -> Iterator[Record]:
    """As `newest_first`, whose filter may lag behind a submit. `sure` are known from elsewhere."""
    found = (*sure, *unfinished(aws, queues))  # lists by status use no filter
    active = {each["jobId"]: each for each in found if name in (None, each["jobName"])}
    others = (each for each in newest_first(aws, queues, name) if each["jobId"] not in active)
    return heapq.merge(sorted(active.values(), key=_age), others, key=_age)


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
