"""What S3 knows of a job by its id, for before Batch shows it and after Batch has forgotten it."""

import json
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any
from urllib.parse import quote

from botocore.exceptions import ClientError

from batchgang.aws.cluster import Cluster
from batchgang.aws.session import Aws
from batchgang.watch.jobs.attempt_folders import stored_report
from batchgang.watch.jobs.fetch import parse_report
from batchgang.watch.jobs.record import Job, NodeRun, now_ms
from batchgang_infra.names import JOBS_PREFIX
from batchgang_runtime.model.job_file import JobPlace

_PREFIX = f"{JOBS_PREFIX}by-id/"
_LATEST_PREFIX = f"{JOBS_PREFIX}latest/"
_NEW_MS = 10 * 60_000
_BY_NAME_PREFIX = f"{JOBS_PREFIX}by-name/"
BATCH_REMEMBERS_MS = 7 * 24 * 3_600_000


@dataclass(frozen=True)
class Receipt:
    url: str
    name: str
    queue: str
    nodes: int
    user: str
    variables: dict[str, str]  # those that say where its checkpoints are
    created_ms: int = 0

    @property
    def may_be_forgotten(self) -> bool:
        return now_ms() - self.created_ms > BATCH_REMEMBERS_MS


def store_receipt(aws: Aws, bucket: str, job_id: str, receipt: Receipt) -> None:
    facts = {name: value for name, value in asdict(receipt).items() if name != "created_ms"}
    aws.s3.put_object(Bucket=bucket, Key=_PREFIX + job_id, Body=json.dumps(facts).encode())


def note_as_latest(aws: Aws, bucket: str, job_id: str, receipt: Receipt) -> None:
    """As the latest of its user's, and of those with its name."""
    for key in (_LATEST_PREFIX + quote(receipt.user, ""), _name_key(receipt.user, receipt.name)):
        aws.s3.put_object(Bucket=bucket, Key=key, Body=job_id.encode())


def latest_by_name(aws: Aws, cluster: Cluster, user: str, name: str) -> str | None:
    """The id of the user's latest job of that name, if Batch may have forgotten it."""
    with suppress(ClientError, ValueError):
        stored = aws.s3.get_object(Bucket=cluster.bucket, Key=_name_key(user, name))
        receipt = read_receipt(aws, cluster, job_id := stored["Body"].read().decode())
        if receipt and receipt.may_be_forgotten and receipt.queue in cluster.queues:
            return job_id
    return None


def _name_key(user: str, name: str) -> str:
    return f"{_BY_NAME_PREFIX}{quote(user, '')}/{name}"


def just_submitted(aws: Aws, cluster: Cluster, user: str) -> tuple[str, Receipt] | None:
    """The user's latest job, if it is so new that Batch may not list it."""
    with suppress(ClientError, ValueError):
        stored = aws.s3.get_object(Bucket=cluster.bucket, Key=_LATEST_PREFIX + quote(user, ""))
        job_id = stored["Body"].read().decode()
        is_new = now_ms() - _time_ms(stored) < _NEW_MS
        if is_new and (receipt := read_receipt(aws, cluster, job_id)):
            return job_id, receipt
    return None


def ids_with_a_receipt(aws: Aws, cluster: Cluster, start: str) -> list[str]:
    found = aws.s3.list_objects_v2(Bucket=cluster.bucket, Prefix=_PREFIX + start, MaxKeys=8)
    return [each["Key"].removeprefix(_PREFIX) for each in found.get("Contents", [])]


def read_receipt(aws: Aws, cluster: Cluster, job_id: str) -> Receipt | None:
    with suppress(ClientError, ValueError, KeyError, TypeError):
        stored = aws.s3.get_object(Bucket=cluster.bucket, Key=_PREFIX + job_id)
        facts = {**json.load(stored["Body"]), "created_ms": _time_ms(stored)}
        return Receipt(**{name: facts[name] for name in Receipt.__annotations__})
    return None


def forgotten_job(aws: Aws, cluster: Cluster, job_id: str, receipt: Receipt) -> Job:
    """Pieced together from its folder. Nothing there says when a node stopped, or why."""
    place = JobPlace.from_url(receipt.url)
    runs = number_attempts(_stored_runs(aws, place), _last_folder(aws, place))
    job = Job(
        job_id,
        receipt.name,
        "FAILED",
        receipt.queue,
        receipt.created_ms,
        receipt.nodes,
        user=receipt.user,
        most_attempts=max((run.attempt for run in runs), default=1),
        log_group=cluster.log_group,
        place=place,
        attempts=tuple(run for run in runs if run.node == 0),
        runs=tuple(runs),
        variables=receipt.variables,
        is_forgotten=True,
    )
    last = parse_report(stored_report(aws, job, job.attempt))
    return replace(job, status="SUCCEEDED") if last and not last.verdict.exit_code else job


def number_attempts(in_time_order: list[NodeRun], last_folder: int) -> list[NodeRun]:
    """Each start of the main node is an attempt. So is each folder, if there are more of those."""
    mains = [run for run in in_time_order if run.node == 0]
    unstarted = max(last_folder - len(mains), 0)
    runs = [NodeRun(0, attempt) for attempt in range(1, unstarted + 1)]
    for run in in_time_order:
        own = [each for each in in_time_order if each.node == run.node]
        if len(own) == len(mains):  # a child may be quicker to store its record than its main node
            place = own.index(run) + 1
        else:
            place = sum((each.started_ms or 0) <= (run.started_ms or 0) for each in mains)
        runs.append(replace(run, attempt=unstarted + max(place, 1)))
    return runs


def _stored_runs(aws: Aws, place: JobPlace) -> list[NodeRun]:
    pages = aws.s3.get_paginator("list_objects_v2").paginate(
        Bucket=place.bucket, Prefix=place.streams_prefix
    )
    runs = [
        NodeRun(int(named[1]), 0, _time_ms(each), log_stream=named[2])
        for page in pages
        for each in page.get("Contents", [])
        if (named := re.fullmatch(r"node-(\d+)/(.+)", each["Key"][len(place.streams_prefix) :]))
    ]
    return sorted(runs, key=lambda run: run.started_ms or 0)


def _last_folder(aws: Aws, place: JobPlace) -> int:
    found = aws.s3.list_objects_v2(Bucket=place.bucket, Prefix=place.prefix, Delimiter="/")
    return place.last_attempt_among(each["Prefix"] for each in found.get("CommonPrefixes", []))


def _time_ms(stored: Any) -> int:
    return int(stored["LastModified"].timestamp() * 1000)
