"""`batchgang ls`."""

from itertools import islice

from rich.console import Console
from rich.table import Table

from batchgang.aws.cluster import Cluster
from batchgang.aws.identity import caller
from batchgang.aws.session import Aws
from batchgang.watch.explain.ending import attempt_verdict
from batchgang.watch.explain.reason_codes import blockage_in
from batchgang.watch.jobs.fetch import newest_first, unfinished
from batchgang.watch.jobs.find import fleet_of, jobs_of
from batchgang.watch.jobs.record import Job, now_ms
from batchgang.watch.terminal import Terminal, harmless
from batchgang.watch.views.facts import job_facts
from batchgang_runtime.model.phrases import duration

_NEVER_WRAPS = 1000


def list_jobs(
    aws: Aws, cluster: Cluster, *, fleet: str | None, mine: bool, ended: int
) -> list[Job]:
    """Newest first: every unfinished job, as those cost money, and the latest `ended` others."""
    queues = [cluster.fleet(fleet).queue] if fleet else cluster.queues
    is_wanted = caller(aws).may_own if mine else lambda _: True
    # In this order, so that a job that ends in between is in one list or the other.
    active = list(jobs_of(aws, unfinished(aws, queues)))
    known = {job.id for job in active}
    others = (each for each in newest_first(aws, queues) if each["jobId"] not in known)
    recent = (job for job in jobs_of(aws, others) if is_wanted(job.user))
    jobs = {job.id: job for job in (*active, *islice(recent, ended)) if is_wanted(job.user)}
    return sorted(jobs.values(), key=lambda job: -job.created_ms)


def show_jobs(cluster: Cluster, jobs: list[Job], as_json: bool) -> None:
    terminal = Terminal()
    if as_json:
        terminal.json([job_facts(cluster, job) for job in jobs])
    elif not jobs:
        terminal.error(f"No such jobs in cluster {cluster.name}. `batchgang submit` starts one.")
    else:
        headings = ("ID", "Name", "Status", "Fleet", "Nodes", "Submitted", "Ran", "User")
        table = Table(*headings, box=None, pad_edge=False)
        for job in jobs:
            table.add_row(*map(harmless, _row(cluster, job)))
        console = Console(markup=False, highlight=False, emoji=False, width=_NEVER_WRAPS)
        console.print(table)


def _row(cluster: Cluster, job: Job) -> list[str]:
    fleet, now = fleet_of(cluster, job), now_ms()
    is_timed = job.started_ms and (job.stopped_ms if job.has_ended else job.status == "RUNNING")
    ran_ms = (job.stopped_ms if job.has_ended else now) or now
    return [
        job.short_id,
        job.name,
        _status(job),
        fleet.name if fleet else job.queue,
        str(job.nodes),
        f"{duration((now - job.created_ms) / 1000)} ago",
        duration((ran_ms - (job.started_ms or 0)) / 1000) if is_timed else "-",
        (job.user or "-").rpartition("/")[2],
    ]


def _status(job: Job) -> str:
    if job.cancelled and job.status != "SUCCEEDED":
        return f"{job.status} (cancelled)"
    if job.status == "FAILED":
        return f"FAILED (exit {attempt_verdict(job, job.attempt, None).exit_code})"
    if job.status == "RUNNABLE" and blockage_in(job.reason):
        return "RUNNABLE (blocked)"
    return job.status if job.attempt == 1 else f"{job.status} (attempt {job.attempt})"
