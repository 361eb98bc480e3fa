"""A job as plain data, read from what DescribeJobs says of it and of its nodes."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from batchgang.aws.identity import URL_TAG, USER_TAG
from batchgang_runtime.model.job_file import JOB_URL, JobPlace

Record = Mapping[str, Any]

QUEUED = ("SUBMITTED", "PENDING", "RUNNABLE")
PLACED = ("STARTING", "RUNNING")
_BATCHS_LOG_GROUP = "/aws/batch/job"


@dataclass(frozen=True)
class NodeRun:
    """One node's part in one attempt. Times are milliseconds since 1970."""

    node: int
    attempt: int  # from 1
    started_ms: int | None = None
    stopped_ms: int | None = None
    exit_code: int | None = None
    reason: str = ""
    log_stream: str | None = None

    @property
    def has_log(self) -> bool:
        """Batch also names a stream for a container that never starts."""
        return bool(self.log_stream and (self.started_ms or self.exit_code is not None))

    @property
    def is_running(self) -> bool:
        return self.started_ms is not None and self.stopped_ms is None


@dataclass(frozen=True)
class Job:
    id: str
    name: str
    status: str
    queue: str
    created_ms: int
    nodes: int = 1
    main_node: int = 0
    reason: str = ""
    user: str | None = None
    started_ms: int | None = None
    stopped_ms: int | None = None
    timeout_s: int | None = None
    most_attempts: int = 1
    cancelled: bool = False
    depends_on: tuple[str, ...] = ()
    log_group: str = _BATCHS_LOG_GROUP
    place: JobPlace | None = None  # None if batchgang did not submit it
    is_multi_node: bool = True
    attempts: tuple[NodeRun, ...] = ()  # those that have ended, as their main node saw them
    runs: tuple[NodeRun, ...] = ()  # of every node, if the nodes were described
    # Of its containers. They hold the job's token, which must not be printed.
    variables: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)

    @property
    def has_ended(self) -> bool:
        return self.status in ("SUCCEEDED", "FAILED")

    @property
    def attempt(self) -> int:
        """The one that is waiting or running, or else the last."""
        return max(len(self.attempts), 1) if self.has_ended else len(self.attempts) + 1

    @property
    def short_id(self) -> str:
        return self.id[:8]

    def attempt_has_ended(self, attempt: int) -> bool:
        return self.has_ended or attempt < self.attempt

    def runs_of(self, attempt: int) -> list[NodeRun]:
        return [run for run in self.runs if run.attempt == attempt]

    def node_hours(self) -> float:
        """The time that containers ran. Their instances are up, and billed, for longer."""
        ends = {each.attempt: each.stopped_ms for each in self.attempts}
        spans = (
            (run.stopped_ms or ends.get(run.attempt) or now_ms()) - run.started_ms
            for run in self.runs
            if run.started_ms
        )
        return sum(max(span, 0) for span in spans) / 3_600_000


def now_ms() -> int:
    return int(time.time() * 1000)


def read_job(record: Record, node_records: Iterable[Record] = ()) -> Job:
    node_records = list(node_records)
    layout = record.get("nodeProperties") or {}
    main_node = layout.get("mainNode", 0)
    ended = [each for each in record.get("attempts", []) if each.get("stoppedAt")]
    attempts = tuple(_run(each, main_node, n) for n, each in enumerate(ended, start=1))
    ranges = layout.get("nodeRangeProperties", [])
    containers = [c for each in (*ranges, record, *node_records) for c in _containers(each)]
    variables = _variables(containers)

    runs = {(run.attempt, run.node): run for run in attempts}
    for node_record in node_records if layout else [record]:
        for run in _runs_of_node(node_record, attempts):
            runs.setdefault((run.attempt, run.node), run)
    return Job(
        id=record["jobId"],
        name=record["jobName"],
        status=record["status"],
        queue=record["jobQueue"].rpartition("/")[2],
        created_ms=record.get("createdAt", 0),
        nodes=layout.get("numNodes", 1),
        main_node=main_node,
        reason=record.get("statusReason", ""),
        user=record.get("tags", {}).get(USER_TAG),
        started_ms=record.get("startedAt") or None,
        stopped_ms=record.get("stoppedAt") or None,
        timeout_s=record.get("timeout", {}).get("attemptDurationSeconds"),
        most_attempts=record.get("retryStrategy", {}).get("attempts", 1),
        cancelled=bool(record.get("isCancelled") or record.get("isTerminated")),
        depends_on=tuple(each["jobId"] for each in record.get("dependsOn", [])),
        log_group=_log_group(containers),
        place=_place(record, variables),
        is_multi_node=bool(layout),
        attempts=attempts,
        runs=tuple(runs[key] for key in sorted(runs)),
        variables=variables,
    )


def _runs_of_node(record: Record, attempts: tuple[NodeRun, ...]) -> Iterator[NodeRun]:
    """The last may repeat the one before it: a node's own fields are those of its latest run."""
    node = record.get("nodeDetails", {}).get("nodeIndex", 0)
    past = [each for each in record.get("attempts", []) if each.get("stoppedAt")]
    for position, entry in enumerate(past, start=1):
        yield _run(entry, node, _attempt_at(entry.get("startedAt"), attempts) or position)
    if record.get("startedAt"):
        yield _run(record, node, _attempt_at(record["startedAt"], attempts))
    elif record.get("status") == "FAILED" and not past:
        yield _run(record, node, 1)


def _attempt_at(time_ms: int | None, attempts: tuple[NodeRun, ...]) -> int:
    """By time, since a child that an attempt never started has no entry for it. 0 if unknown."""
    return 1 + sum((each.stopped_ms or 0) < time_ms for each in attempts) if time_ms else 0


def _run(entry: Record, node: int, attempt: int) -> NodeRun:
    container = {key: value for each in _containers(entry) for key, value in each.items()}
    reasons = (entry.get("statusReason"), container.get("reason"))
    return NodeRun(
        node=node,
        attempt=attempt,
        started_ms=entry.get("startedAt") or None,
        stopped_ms=entry.get("stoppedAt") or None,
        exit_code=container.get("exitCode"),
        reason=": ".join(dict.fromkeys(filter(None, reasons))),
        log_stream=container.get("logStreamName"),
    )


def _containers(entry: Record) -> list[Record]:
    """Batch puts a container's facts in one of three places."""
    tasks = entry.get("taskProperties") or entry.get("ecsProperties", {}).get("taskProperties", [])
    found = [entry.get("container"), *(c for task in tasks for c in task.get("containers", [])[:1])]
    return [each for each in found if each]


def _log_group(containers: list[Record]) -> str:
    options = (each.get("logConfiguration", {}).get("options", {}) for each in containers)
    return next(filter(None, (each.get("awslogs-group") for each in options)), _BATCHS_LOG_GROUP)


def _variables(containers: list[Record]) -> dict[str, str]:
    pairs = (each for container in containers[::-1] for each in container.get("environment", []))
    return {each.get("name", ""): each.get("value", "") for each in pairs}


def _place(record: Record, variables: Mapping[str, str]) -> JobPlace | None:
    with suppress(ValueError):
        return JobPlace.from_url(record.get("tags", {}).get(URL_TAG) or variables.get(JOB_URL, ""))
    return None
