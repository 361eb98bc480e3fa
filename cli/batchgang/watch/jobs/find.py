"""Which job is meant by an id, the start of one, a name, or nothing at all."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice

from batchgang.aws.cluster import Cluster, FleetInfo
from batchgang.aws.identity import caller_name
from batchgang.aws.session import Aws
from batchgang.watch.jobs.fetch import JobNotFoundError, describe, load_job, newest_first
from batchgang.watch.jobs.record import Job, Record, read_job
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.phrases import shorten

SHARED_JOB = "batchgang-shared-"  # starts the name of each job of `batchgang shared`

_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_ID_START = re.compile(r"[0-9a-f][0-9a-f-]*")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,127}")
_SEE_LS = "`batchgang ls` lists the jobs."
_MOST_LISTED = 8


def find_job(aws: Aws, cluster: Cluster, wanted: str | None, *, to_cancel: bool = False) -> Job:
    """A name means the caller's latest job of that name, else anyone's.

    `to_cancel` refuses a name that leaves doubt, as a cancelled job does not come back.
    """
    if wanted is not None and _ID.fullmatch(wanted):
        return load_job(aws, wanted)
    queues = [fleet.queue for fleet in cluster.fleets.values()]
    if wanted is None:
        return load_job(aws, _latest(aws, cluster, queues))
    if _NAME.fullmatch(wanted):
        named = (each for each in newest_first(aws, queues, wanted) if each["jobName"] == wanted)
        if jobs := list(jobs_of(aws, named)):
            return load_job(aws, choose_by_name(jobs, caller_name(aws), to_cancel).id)
    if _ID_START.fullmatch(wanted):
        matches = (each for each in newest_first(aws, queues) if each["jobId"].startswith(wanted))
        jobs = list(jobs_of(aws, islice(matches, _MOST_LISTED)))
        if len(jobs) > 1:
            raise ConfigError(f"several jobs' ids start with {wanted}", _choices(jobs))
        if jobs:
            return load_job(aws, jobs[0].id)
    raise JobNotFoundError(
        f"cluster {cluster.name} has no job with the name or id {shorten(wanted, 140)!r}", _SEE_LS
    )


def choose_by_name(newest_first: list[Job], user: str, to_cancel: bool) -> Job:
    own = [job for job in newest_first if job.user == user]
    if not to_cancel:
        return (own or newest_first)[0]
    name = newest_first[0].name
    allowed = own or [job for job in newest_first if job.user is None]
    if not allowed:
        raise ConfigError(f"no job named {name} is yours", _choices(newest_first))
    unfinished = [job for job in allowed if not job.has_ended]
    if len(unfinished) > 1:
        raise ConfigError(f"several unfinished jobs are named {name}", _choices(unfinished))
    return (unfinished or allowed)[0]


def jobs_of(aws: Aws, summaries: Iterable[Record]) -> Iterator[Job]:
    """Without their nodes. A summary alone does not say whose job it is."""
    return map(read_job, describe(aws, (each["jobId"] for each in summaries)))


def fleet_of(cluster: Cluster, job: Job) -> FleetInfo | None:
    return next((fleet for fleet in cluster.fleets.values() if fleet.queue == job.queue), None)


def _latest(aws: Aws, cluster: Cluster, queues: list[str]) -> str:
    user = caller_name(aws)
    own = (job for job in newest_first(aws, queues) if not job["jobName"].startswith(SHARED_JOB))
    for job in jobs_of(aws, own):
        if job.user == user:
            return job.id
    raise JobNotFoundError(
        f"you ({user}) have no job in cluster {cluster.name}", f"Name one: {_SEE_LS}"
    )


def _choices(jobs: list[Job]) -> str:
    rows = (f"  {job.id}  {job.name}  {job.status}  {job.user or ''}".rstrip() for job in jobs)
    return "\n".join(["Give the id of the one that you mean:", *islice(rows, _MOST_LISTED)])
