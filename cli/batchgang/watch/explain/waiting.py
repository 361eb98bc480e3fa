"""Why a job has not ended yet, in plain words."""

from collections.abc import Iterator

from batchgang.watch.explain.children import by_reason
from batchgang.watch.explain.reason_codes import blockage_in
from batchgang.watch.explain.words import dollars
from batchgang.watch.jobs.record import PLACED, Job
from batchgang.watch.jobs.surroundings import Surroundings
from batchgang_runtime.model.phrases import count, duration, numbered

_SUSPICIOUS_WAIT_MS = 10 * 60_000
_NAMED_JOBS = 3


def explain_unfinished(job: Job, around: Surroundings | None, now_ms: int) -> list[str]:
    """The lines hold no running times, so that they change only when there is news."""
    if job.cancelled and job.status == "PENDING" and job.depends_on:
        return ["It will never run. Batch lists it until the jobs that it waited for have ended."]
    if job.cancelled:
        return ["The job has been cancelled, and Batch is stopping it."]
    if job.status == "RUNNING":
        return list(_running(job))
    if job.status == "STARTING":
        return [
            "The main node has an instance and is pulling the image. The others start after it."
        ]
    if job.status == "PENDING" and job.depends_on:
        return [f"Waiting, at no cost, for other jobs to succeed: {', '.join(job.depends_on)}."]
    if job.status != "RUNNABLE":
        return ["Batch has the job and has yet to queue it."]
    kind = f"{around.fleet.instance_type} instance" if around else "instance"
    zone = f" in {around.fleet.zone}" if around else ""
    lines = [f"Waiting for {count(job.nodes, kind)}{zone}."]
    causes = list(_blockage(job, around))
    if around:
        causes += [*_faults(around), *_jobs_ahead(job, around)]
        causes = causes or list(_no_known_cause(job, now_ms))
        causes += _instances(job, around)
    return lines + causes


def _running(job: Job) -> Iterator[str]:
    runs = job.runs_of(job.attempt)
    started = {run.node for run in runs if run.started_ms}
    lost = job.lost_runs(job.attempt)
    awaited = set(range(job.nodes)) - started - {run.node for run in lost}
    if awaited:
        yield (
            f"{len(started)} of {count(job.nodes, 'node')} started; "
            f"waiting for {numbered('node', awaited)}."
        )
    elif not lost:
        yield f"All {job.nodes} nodes have started." if job.nodes > 1 else "The node has started."
    for reason, nodes in by_reason(lost).items():
        yield f"Lost {nodes}: {reason}"
    never_started = [run for run in lost if not run.has_log]
    if job.place and len(never_started) > job.size.spares:
        yield (
            "The others wait for it, and bill, until --join-timeout. "
            f"`batchgang cancel {job.short_id}` ends the wait."
        )


def _blockage(job: Job, around: Surroundings | None) -> Iterator[str]:
    blockage = blockage_in(job.reason)
    if not blockage:
        return
    yield f"Blocked: {blockage.meaning} ({blockage.code})."
    yield blockage.advice
    if around and (limit_s := around.cancel_after_s.get(blockage.code)):
        yield f"Batch cancels the job once it has been blocked like this for {duration(limit_s)}."
    elif around:
        yield f"Batch will not give up by itself: `batchgang cancel {job.short_id}` ends the wait."


def _faults(around: Surroundings) -> Iterator[str]:
    for name, health in (("queue", around.queue), ("compute environment", around.environment)):
        if health.status == "INVALID":
            yield f"The {name} is INVALID, so no job can start: {health.reason or 'no reason'}"
            yield "Run `batchgang doctor`, mend what it finds, and deploy."
        elif health.status != "VALID":
            yield f"The {name} is {health.status}."
    if around.environment.state != "ENABLED":  # a disabled queue still starts the jobs in it
        yield "The compute environment is DISABLED: it starts no job until it is enabled."
    if around.is_spot:
        yield "The compute environment uses Spot instances, on which no multi-node job can start."


def _jobs_ahead(job: Job, around: Surroundings) -> Iterator[str]:
    most = around.fleet.max_nodes
    if job.nodes > most:
        yield f"The fleet has at most {count(most, 'node')}, so this job cannot start."
    placed = [each for each in around.ahead if each.status in PLACED]
    queued = [each for each in around.ahead if each.status not in PLACED]
    held = sum(each.nodes for each in placed)
    if placed and held + job.nodes > most:
        yield f"{held} of the fleet's {count(most, 'node')} are in use by {_named(placed)}."
    if queued:
        yield f"Ahead in the queue: {_named(queued)}."
        if blockage := blockage_in(queued[0].reason):
            yield f"The first of them is blocked: {blockage.meaning}."


def _named(jobs: list[Job]) -> str:
    names = [f"{job.name} {job.short_id} ({count(job.nodes, 'node')})" for job in jobs]
    more = ", ..." if len(jobs) > _NAMED_JOBS else ""
    return f"{count(len(jobs), 'job')}: {', '.join(names[:_NAMED_JOBS])}{more}"


def _no_known_cause(job: Job, now_ms: int) -> Iterator[str]:
    queued_ms = (job.attempts[-1].stopped_ms if job.attempts else None) or job.created_ms
    if now_ms - queued_ms < _SUSPICIOUS_WAIT_MS:
        yield "Nothing is known to be in the way. New instances take a few minutes to start."
    else:
        yield (
            "Batch gives no reason for this long wait. The usual ones are the EC2 vCPU quota, "
            "hosts with no route out, and a job that asks for more memory than a host registers."
        )
        yield "Run `batchgang doctor`."


def _instances(job: Job, around: Surroundings) -> Iterator[str]:
    wanted, up = around.instances_wanted, around.instances_up
    if wanted and (up is None or up < wanted):
        billing = "; those that are up are billing" if up is None else ""
        yield f"Batch has asked EC2 for {count(wanted, 'instance')}{billing}."
    if up:
        held = sum(each.nodes for each in around.ahead if each.status in PLACED)
        price = f" at {dollars(up * around.hourly_price)} an hour" if around.hourly_price else ""
        yield (
            f"{count(up, 'instance')} of the fleet {'is' if up == 1 else 'are'} up and "
            f"billing{price}: {max(up - held, 0)} free, and this job needs {job.nodes}."
        )
    elif up == 0:
        yield "No instance of the fleet is up, so none is billing."
