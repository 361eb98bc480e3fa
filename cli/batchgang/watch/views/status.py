"""`batchgang status`."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from botocore.exceptions import ClientError

from batchgang.aws.cluster import Cluster
from batchgang.aws.session import Aws
from batchgang.watch.api import Ending, ending
from batchgang.watch.explain.live import live_lines
from batchgang.watch.explain.request import Request, describe_request, request_of, secrets_of
from batchgang.watch.explain.secrets import hiding
from batchgang.watch.explain.startup import describe_startup, startup_seconds
from batchgang.watch.explain.states import state_of
from batchgang.watch.explain.waiting import explain_unfinished
from batchgang.watch.explain.words import usage
from batchgang.watch.jobs.attempt_folders import last_output_folder
from batchgang.watch.jobs.checkpoints import checkpoint_folder, own_folder
from batchgang.watch.jobs.find import fleet_of
from batchgang.watch.jobs.lineups import stored_lineup
from batchgang.watch.jobs.live import Reading, read_live
from batchgang.watch.jobs.record import Job, NodeRun, now_ms
from batchgang.watch.jobs.stored import stored_job_file, stored_submission
from batchgang.watch.jobs.surroundings import look_around, price_of
from batchgang.watch.terminal import Terminal
from batchgang.watch.views.facts import cost_facts, iso_time, job_facts
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.lineup import Lineup
from batchgang_runtime.model.phrases import duration, numbered
from batchgang_runtime.model.variables import CHECKPOINT_DIR
from batchgang_runtime.model.verdict import Verdict

_MOST_RECOVERIES = 5


@dataclass(frozen=True)
class Status:
    job: Job
    endings: list[Ending]  # of each attempt that has ended
    explanation: list[str]  # empty once the job has ended
    node_hours: float
    hourly_price: float | None
    checkpoint_folder: str | None = None  # None without /shared, or if it cannot be told
    lineup: Lineup | None = None  # of a running job that can outlive a node
    live: Reading | None = None
    request: Request | None = None

    @property
    def verdict(self) -> Verdict | None:
        return self.endings[-1].verdict if self.job.has_ended else None

    def startup(self, attempt: int) -> dict[str, float]:
        report = next((end.reported for end in self.endings if end.attempt == attempt), None)
        return {} if self.job.is_forgotten else startup_seconds(self.job, attempt, report)


def show_status(aws: Aws, cluster: Cluster, job: Job, as_json: bool) -> None:
    status, terminal = read_status(aws, cluster, job), Terminal()
    if as_json:
        terminal.json(_facts(cluster, status))
    else:
        terminal.out("\n".join(_lines(cluster, status)))


def read_status(aws: Aws, cluster: Cluster, job: Job) -> Status:
    ended = filter(job.attempt_has_ended, range(1, job.attempt + 1))
    around, node_hours = look_around(aws, cluster, job), job.node_hours()
    endings = [ending(aws, job, attempt) for attempt in ended]
    request, secrets = _request(aws, job)
    hide, lineup, live = hiding(secrets), _lineup(aws, job), _live(aws, job)
    return Status(
        job,
        [replace(end, verdict=end.verdict.reworded(hide)) for end in endings],
        [] if job.has_ended else explain_unfinished(job, around, now_ms()),
        node_hours,
        price_of(aws, cluster, job) if node_hours else None,
        _checkpoint_folder(aws, cluster, job),
        lineup and lineup.reworded(hide),
        live and replace(live, snapshot=live.snapshot.reworded(hide)),
        request,
    )


def _request(aws: Aws, job: Job) -> tuple[Request | None, set[str]]:
    """Also returns the secrets that it hides."""
    if job.place is None:
        return None, set()
    try:
        stored = stored_job_file(aws, job), stored_submission(aws, job)
    except (ClientError, ValueError):  # the status can do without it
        return None, set()
    return request_of(*stored), secrets_of(*stored)


def _lineup(aws: Aws, job: Job) -> Lineup | None:
    if job.status != "RUNNING" or not job.place or not job.size.is_flexible:
        return None
    try:
        return stored_lineup(aws, job.place, last_output_folder(aws, job))
    except ClientError:  # the status can do without it
        return None


def _live(aws: Aws, job: Job) -> Reading | None:
    try:
        return read_live(aws, job)
    except (ClientError, ConfigError):  # the status can do without it
        return None


def _checkpoint_folder(aws: Aws, cluster: Cluster, job: Job) -> str | None:
    try:
        return None if cluster.shared == "none" else checkpoint_folder(aws, job)
    except ClientError:  # the status can do without it
        return None


def _lines(cluster: Cluster, status: Status) -> Iterator[str]:
    job, fleet = status.job, fleet_of(cluster, status.job)
    where = f"fleet {fleet.name} ({fleet.instance_type})" if fleet else f"queue {job.queue}"
    by = f" by {job.user}" if job.user else ""
    source = ", as its files say: Batch has forgotten it" if job.is_forgotten else ""
    yield f"{job.name} ({job.id}) {_is_or_was(status)}{source}"
    yield f"{job.size.describe()} of {where}, submitted {_since(job.created_ms)} ago{by}"
    if status.node_hours:
        so_far = "" if job.has_ended else "so far "
        yield so_far + usage(status.node_hours, status.hourly_price)
    if status.request:
        yield from describe_request(status.request)
    if job.place:
        yield f"files: {job.place.url}"
    if folder := status.checkpoint_folder:
        own = own_folder(job)
        use = f"--checkpoints {own}" if own else f"for a script that reads ${CHECKPOINT_DIR}"
        yield f"checkpoint folder: {folder} ({use})"
    for end in status.endings:
        main = job.attempts[end.attempt - 1] if job.attempts else None
        ran = ""
        if main and main.started_ms and main.stopped_ms:
            ran = f" ran for {duration((main.stopped_ms - main.started_ms) / 1000)}"
        yield f"\nAttempt {end.attempt}{ran}:" if main else ""
        yield from describe_startup(status.startup(end.attempt))
        yield end.report.render()
    if not job.has_ended:
        running = job.status == "RUNNING" and job.started_ms
        ran = f" has run for {_since(job.started_ms or 0)}" if running else ""
        yield f"\nAttempt {job.attempt}{ran}:" if ran or job.attempt > 1 else ""
        yield from describe_startup(status.startup(job.attempt))
        yield from status.explanation
        yield from _describe(status.lineup) if status.lineup else ()
        yield from live_lines(status.live) if status.live else ()


def _is_or_was(status: Status) -> str:
    job, state = status.job, state_of(status.job, status.verdict)
    words = {"cancelled": "was cancelled", "timed-out": "timed out", "stopped": "was stopped"}
    return words.get(state, f"is {job.status}")


def _describe(lineup: Lineup) -> Iterator[str]:
    first = lineup.gang[0]
    yield f"Training: {numbered('node', lineup.gang)}, with rank 0 on node {first}."
    yield f"Standing by: {numbered('node', lineup.spares) if lineup.spares else 'none'}."
    if lineup.left:
        yield f"Out of the gang: {numbered('node', lineup.left)}."
    yield from (each.describe() for each in lineup.recoveries[-_MOST_RECOVERIES:])


def _since(time_ms: int) -> str:
    return duration((now_ms() - time_ms) / 1000)


def _facts(cluster: Cluster, status: Status) -> dict[str, object]:
    job, verdict = status.job, status.verdict
    return {
        **job_facts(cluster, job, verdict),
        "outcome": verdict.outcome if verdict else None,
        "exit_code": verdict.exit_code if verdict else None,
        "explanation": [verdict.summary] if verdict else status.explanation,
        "forgotten": job.is_forgotten,
        "checkpoint_folder": status.checkpoint_folder,
        "checkpoints": own_folder(job),
        **cost_facts(status.node_hours, status.hourly_price),
        "request": asdict(status.request) if status.request else None,
        "startup": status.startup(job.attempt),
        "lost_nodes": _lost(job.lost_runs(job.attempt)),
        "spares": job.size.spares,
        "lineup": asdict(status.lineup) if status.lineup else None,
        "live": _live_facts(status.live) if status.live else None,
        "attempts": [
            {
                "attempt": main.attempt,
                "started": iso_time(main.started_ms),
                "stopped": iso_time(main.stopped_ms),
                "batch_exit_code": main.exit_code,
                "batch_reason": main.reason or None,
                "has_report": end.reported is not None,
                "startup": status.startup(main.attempt),
                "lost_nodes": _lost(job.lost_runs(main.attempt)),
                **asdict(end.verdict),
            }
            for main, end in zip(job.attempts, status.endings, strict=False)
        ],
    }


def _live_facts(reading: Reading) -> dict[str, object]:
    snapshot = reading.snapshot
    facts = {"phase": snapshot.phase, "age_s": reading.age_s, "hold_s": snapshot.hold_s}
    return {**facts, **asdict(snapshot.gang), "stragglers": list(map(asdict, snapshot.stragglers))}


def _lost(runs: list[NodeRun]) -> list[dict[str, object]]:
    return [
        {"node": run.node, "started": iso_time(run.started_ms), "batch_reason": run.reason or None}
        for run in runs
    ]
