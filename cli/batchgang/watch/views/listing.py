"""`batchgang ls`."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from botocore.exceptions import ClientError
from rich.console import Console
from rich.table import Table

from batchgang.aws.cluster import Cluster
from batchgang.aws.identity import caller
from batchgang.aws.session import Aws
from batchgang.watch.api import ending
from batchgang.watch.explain.ending import attempt_verdict
from batchgang.watch.explain.reason_codes import blockage_in
from batchgang.watch.explain.states import has_state, needs_its_verdict, state_of
from batchgang.watch.explain.words import dollars
from batchgang.watch.jobs.fetch import newest_first, unfinished, with_nodes
from batchgang.watch.jobs.filters import has_tags, is_of_user
from batchgang.watch.jobs.find import fleet_of, jobs_of
from batchgang.watch.jobs.live import is_held
from batchgang.watch.jobs.receipts import BATCH_REMEMBERS_MS
from batchgang.watch.jobs.record import Job, now_ms
from batchgang.watch.jobs.surroundings import prices_of
from batchgang.watch.terminal import Terminal, harmless
from batchgang.watch.views.facts import cost_facts, job_facts
from batchgang_runtime.model.phrases import count, duration
from batchgang_runtime.model.verdict import Cause, Verdict

_NEVER_WRAPS = 1000
_SLACK_MS = 60_000  # so that --since 7d is not taken for more than 7 days
_WHY_STOPPED = {
    Cause.COST_CAP: "STOPPED (cost cap)",
    Cause.BLOCK_ENDS: "STOPPED (block's end)",
    Cause.EARLIER_JOB_FAILED: "STOPPED (never ran)",
}


@dataclass(frozen=True)
class Wanted:
    """A job must pass every part that is set."""

    fleet: str | None = None
    mine: bool = False
    user: str | None = None
    states: frozenset[str] = frozenset()
    tags: Sequence[str] = ()
    since_ms: int | None = None  # it was unfinished then, or came later
    limit: int | None = None  # of ended jobs

    def admits(self, job: Job) -> bool:
        """As far as Batch's record tells. A verdict can still turn a job's state to failed."""
        return (
            (self.admits_state(job, None) or "failed" in self.states)
            and has_tags(job, self.tags)
            and (self.user is None or is_of_user(job, self.user))
        )

    def admits_state(self, job: Job, verdict: Verdict | None) -> bool:
        return not self.states or has_state(job, verdict, self.states)


class ListedJob(NamedTuple):
    job: Job
    verdict: Verdict | None
    is_held: bool


@dataclass(frozen=True)
class Row:
    job: Job
    hourly_price: float | None  # of a node
    verdict: Verdict | None = None  # only where Batch's record cannot tell its state
    is_held: bool = False  # it has failed, and --hold-on-failure keeps its nodes

    @property
    def cost(self) -> float | None:
        """None if it has run at an unknown price."""
        if not (node_hours := self.job.node_hours()):
            return 0.0
        return None if self.hourly_price is None else node_hours * self.hourly_price


def show_jobs(aws: Aws, cluster: Cluster, wanted: Wanted, as_json: bool) -> None:
    listed, is_cut = list_jobs(aws, cluster, wanted)
    jobs = [each.job for each in listed]
    verdicts, held = [each.verdict for each in listed], [each.is_held for each in listed]
    rows = list(map(Row, with_nodes(aws, jobs), prices_of(aws, cluster, jobs), verdicts, held))
    terminal = Terminal()
    if as_json:
        terminal.json([_facts(cluster, row) for row in rows])
    elif not rows:
        terminal.error(f"No such jobs in cluster {cluster.name}. `batchgang submit` starts one.")
    else:
        headings = ("ID", "Name", "Status", "Fleet", "Nodes", "Submitted", "Ran", "Cost", "User")
        table = Table(*headings, box=None, pad_edge=False)
        for row in rows:
            table.add_row(*map(harmless, _cells(cluster, row)))
        Console(markup=False, highlight=False, emoji=False, width=_NEVER_WRAPS).print(table)
        terminal.error(describe_total(rows))
        if is_cut:
            terminal.error("Older jobs are not listed or counted: raise --limit, or give --since.")
    if wanted.since_ms is not None and now_ms() - wanted.since_ms > BATCH_REMEMBERS_MS + _SLACK_MS:
        terminal.error("Batch forgets a job 7 days after its end, so older ones may be missing.")


def list_jobs(aws: Aws, cluster: Cluster, wanted: Wanted) -> tuple[list[ListedJob], bool]:
    """Newest first, with every unfinished job, as those cost money. Also whether there are more."""
    queues = [cluster.fleet(wanted.fleet).queue] if wanted.fleet else cluster.queues
    is_theirs = caller(aws).may_own if wanted.mine else lambda _: True

    def admitted(jobs: Iterable[Job]) -> Iterator[ListedJob]:
        for job in (each for each in jobs if is_theirs(each.user) and wanted.admits(each)):
            verdict, held = _verdict_if_needed(aws, job), is_held(aws, job)
            if wanted.admits_state(job, verdict) or (held and "failed" in wanted.states):
                yield ListedJob(job, verdict, held)

    # In this order, so that a job that ends in between is in one list or the other.
    active = list(jobs_of(aws, unfinished(aws, queues)))
    known, since_ms = {job.id for job in active}, wanted.since_ms or 0
    others = (
        each
        for each in newest_first(aws, queues)
        if each["jobId"] not in known and (each.get("stoppedAt") or now_ms()) >= since_ms
    )
    recent = admitted(jobs_of(aws, others))
    by_id = {each.job.id: each for each in (*admitted(active), *islice(recent, wanted.limit))}
    listed = sorted(by_id.values(), key=lambda each: -each.job.created_ms)
    return listed, next(recent, None) is not None


def _verdict_if_needed(aws: Aws, job: Job) -> Verdict | None:
    with suppress(ClientError):
        return ending(aws, job).verdict if needs_its_verdict(job) else None
    return None


def describe_total(rows: Sequence[Row]) -> str:
    node_hours = sum(row.job.node_hours() for row in rows)
    priced = [row.cost for row in rows if row.cost is not None]
    text = f"Total: {count(len(rows), 'job')}, {node_hours:,.2f} node-hours"
    if priced:
        text += f", {dollars(sum(priced))} on demand"
    if unpriced := len(rows) - len(priced):
        text += f"; no price is known for {count(unpriced, 'job')}"
    return f"{text}. Instances also bill while they start and idle."


def _facts(cluster: Cluster, row: Row) -> dict[str, object]:
    costs = cost_facts(row.job.node_hours(), row.hourly_price)
    return job_facts(cluster, row.job, row.verdict) | costs | {"held": row.is_held}


def _cells(cluster: Cluster, row: Row) -> list[str]:
    job, now = row.job, now_ms()
    fleet = fleet_of(cluster, job)
    ran_ms = _ran_ms(job, now)
    return [
        job.short_id,
        job.name,
        "RUNNING (failed, held)" if row.is_held else _status(job, row.verdict),
        fleet.name if fleet else job.queue,
        str(job.nodes),
        f"{duration((now - job.created_ms) / 1000)} ago",
        "-" if ran_ms is None else duration(ran_ms / 1000),
        "unknown" if row.cost is None else dollars(row.cost) if row.cost else "-",
        (job.user or "-").rpartition("/")[2],
    ]


def _ran_ms(job: Job, now: int) -> int | None:
    """In all its attempts, as its cost is. None if none has started."""
    spans = [(each.started_ms, each.stopped_ms) for each in job.attempts]
    if job.status == "RUNNING" or (job.has_ended and not spans):
        spans.append((job.started_ms, job.stopped_ms if job.has_ended else now))
    ran_ms = [stop - start for start, stop in spans if start and stop]
    return sum(ran_ms) if ran_ms else None


def _status(job: Job, verdict: Verdict | None) -> str:
    state = state_of(job, verdict)
    if state in ("cancelled", "timed-out"):
        return state.upper().replace("-", " ")
    if state == "stopped":
        return _WHY_STOPPED.get(verdict.cause, "STOPPED") if verdict else "STOPPED"
    if job.cancelled and not job.has_ended:
        return f"{job.status} (cancelled)"
    if state == "failed":
        return f"FAILED (exit {(verdict or attempt_verdict(job, job.attempt, None)).exit_code})"
    if job.status == "RUNNABLE" and blockage_in(job.reason):
        return "RUNNABLE (blocked)"
    if job.status == "PENDING" and job.depends_on:
        return f"PENDING (after {job.depends_on[0][:8]}{', ...' * (len(job.depends_on) > 1)})"
    return job.status if job.attempt == 1 else f"{job.status} (attempt {job.attempt})"
