"""Which job is meant by an id, the start of one, a name, or nothing at all."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice

from batchgang.aws.cluster import Cluster, FleetInfo
from batchgang.aws.identity import Caller, caller
from batchgang.aws.session import Aws
from batchgang.watch.jobs.fetch import (
    JobNotFoundError,
    await_record,
    describe_chunk,
    load_job,
    newest_first,
    per_call,
    unfinished,
    with_the_unlisted,
)
from batchgang.watch.jobs.receipts import (
    forgotten_job,
    ids_with_a_receipt,
    just_submitted,
    latest_by_name,
    read_receipt,
)
from batchgang.watch.jobs.record import ENDED, SHARED_JOB, Job, Record, read_job
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.phrases import shorten

_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_ID_START = re.compile(r"[0-9a-f][0-9a-f-]*")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,127}")
_SEE_LS = "`batchgang ls` lists the jobs."
_WHICH = "Give the id of the one that you mean:"
_MOST_LISTED = 8

Load = Callable[[Aws, str], Job]


def find_job(
    aws: Aws,
    cluster: Cluster,
    wanted: str | None,
    *,
    to_cancel: bool = False,
    load: Load = load_job,
) -> Job:
    """A name means the caller's latest job of that name, else anyone's.

    `to_cancel` refuses whatever leaves doubt, as a cancelled job does not come back.
    """
    if wanted is not None and _ID.fullmatch(wanted):
        return _by_id(aws, cluster, wanted, load)
    queues = cluster.queues
    if wanted is None:
        return _load_known(aws, _latest(aws, cluster, to_cancel).id, load)
    if _NAME.fullmatch(wanted):
        user = caller(aws)
        listed = with_the_unlisted(aws, queues, _own_newest(aws, cluster, user, wanted), wanted)
        if jobs := list(jobs_of(aws, (each for each in listed if each["jobName"] == wanted))):
            return _load_known(aws, choose_by_name(jobs, user, to_cancel).id, load)
        if forgotten := latest_by_name(aws, cluster, user.name, wanted):
            return _by_id(aws, cluster, forgotten, load)
    if _ID_START.fullmatch(wanted):
        matches = (each for each in newest_first(aws, queues) if each["jobId"].startswith(wanted))
        jobs = list(jobs_of(aws, islice(matches, _MOST_LISTED)))
        if len(jobs) > 1:
            raise ConfigError(f"several jobs' ids start with {wanted}", choices(jobs))
        if jobs:
            return _load_known(aws, jobs[0].id, load)
        if len(ids := ids_with_a_receipt(aws, cluster, wanted)) > 1:
            raise ConfigError(f"several jobs' ids start with {wanted}", "\n  ".join([_WHICH, *ids]))
        if ids:
            return _by_id(aws, cluster, ids[0], load)
    raise JobNotFoundError(
        f"cluster {cluster.name} has no job with the name or id {shorten(wanted, 140)!r}", _SEE_LS
    )


def choose_by_name(newest_first: list[Job], user: Caller, to_cancel: bool) -> Job:
    if not to_cancel:
        return next((job for job in newest_first if user.may_own(job.user)), newest_first[0])
    name, own = newest_first[0].name, [job for job in newest_first if job.user == user.name]
    allowed = own or [job for job in newest_first if job.user is None]
    if not allowed:
        raise ConfigError(f"no job named {name} is surely yours", choices(newest_first))
    active = [job for job in allowed if not job.has_ended]
    active = [job for job in active if not job.cancelled] or active[:1]
    doubtful = [job for job in newest_first if user.may_own(job.user) and not job.has_ended]
    if doubtful and not active:
        raise ConfigError(f"no unfinished job named {name} is surely yours", choices(doubtful))
    if len(active) > 1:
        raise ConfigError(f"several unfinished jobs are named {name}", choices(active))
    return (active or allowed)[0]


def jobs_of(aws: Aws, summaries: Iterable[Record]) -> Iterator[Job]:
    """Without their nodes. A summary alone does not say whose job it is."""
    for chunk in per_call(summaries):
        found = describe_chunk(aws, [job["jobId"] for job in chunk])
        for summary in chunk:
            if (job_id := summary["jobId"]) in found:
                yield read_job(found[job_id])
            elif summary["status"] not in ENDED:
                yield _load_known(aws, job_id)
            else:
                with suppress(JobNotFoundError):  # Batch may just have forgotten it
                    yield load_job(aws, job_id)


def unfinished_jobs(aws: Aws, cluster: Cluster, user: Caller) -> list[Job]:
    """Everyone's, with the one that `user` has just submitted, and none that is cancelled."""
    listed = (*_own_newest(aws, cluster, user), *unfinished(aws, cluster.queues))
    jobs = jobs_of(aws, {each["jobId"]: each for each in listed}.values())
    return [job for job in jobs if not job.has_ended and not job.cancelled]


def fleet_of(cluster: Cluster, job: Job) -> FleetInfo | None:
    return next((fleet for fleet in cluster.fleets.values() if fleet.queue == job.queue), None)


def _by_id(aws: Aws, cluster: Cluster, job_id: str, load: Load) -> Job:
    try:
        return load(aws, job_id)
    except JobNotFoundError:
        if job_id in aws.known_jobs or not (receipt := read_receipt(aws, cluster, job_id)):
            raise
    queues = [queue for queue in cluster.queues if queue == receipt.queue]
    # Batch counts its days from a job's end, and a job may run for weeks.
    if receipt.may_be_forgotten and all(job["jobId"] != job_id for job in unfinished(aws, queues)):
        return forgotten_job(aws, cluster, job_id, receipt)
    return _load_known(aws, job_id, load)


def _load_known(aws: Aws, job_id: str, load: Load = load_job) -> Job:
    aws.known_jobs.add(job_id)
    return load(aws, job_id)


def _own_newest(aws: Aws, cluster: Cluster, user: Caller, name: str | None = None) -> list[Record]:
    """Waits for a job that the caller has just submitted, or the one before would pass for it."""
    if not (found := just_submitted(aws, cluster, user.name)):
        return []
    job_id, receipt = found
    # Clusters may share a bucket.
    if receipt.queue not in cluster.queues or name not in (None, receipt.name):
        return []
    aws.known_jobs.add(job_id)
    return [await_record(aws, job_id)]


def _latest(aws: Aws, cluster: Cluster, to_cancel: bool) -> Job:
    user, queues = caller(aws), cluster.queues

    def own(summaries: Iterable[Record]) -> Iterator[Job]:
        submitted = (each for each in summaries if not each["jobName"].startswith(SHARED_JOB))
        return (job for job in jobs_of(aws, submitted) if user.may_own(job.user))

    listed = with_the_unlisted(aws, queues, _own_newest(aws, cluster, user))
    if not (latest := next(own(listed), None)):
        raise JobNotFoundError(
            f"you ({user.name}) have no job in cluster {cluster.name}", f"Name one: {_SEE_LS}"
        )
    if to_cancel and not latest.has_ended:
        active = {job.id: job for job in (latest, *own(unfinished(aws, queues)))}
        doubtful = [job for job in active.values() if job is latest or not job.cancelled]
        doubtful = [job for job in doubtful if not job.has_ended]
        if latest.user != user.name:
            raise ConfigError(f"the latest job may be anyone's in {user.role}", choices(doubtful))
        if len(doubtful) > 1:
            raise ConfigError("you have several unfinished jobs", choices(doubtful))
    return latest


def choices(jobs: list[Job]) -> str:
    rows = (f"  {job.id}  {job.name}  {job.status}  {job.user or ''}".rstrip() for job in jobs)
    more = ["  and more, which `batchgang ls` lists"] * (len(jobs) > _MOST_LISTED)
    return "\n".join([_WHICH, *islice(rows, _MOST_LISTED), *more])
