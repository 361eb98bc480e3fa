"""A job as plain data, read from what DescribeJobs says of it and of its nodes."""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from batchgang.aws.identity import URL_TAG, USER_TAG
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.gang_size import GangSize
from batchgang_runtime.model.job_file import JOB_URL, JobPlace
from batchgang_runtime.model.limits import NODE_PRICE
from batchgang_runtime.model.options import VARIABLES, resolve_options

Record = Mapping[str, Any]

QUEUED = ("SUBMITTED", "PENDING", "RUNNABLE")
PLACED = ("STARTING", "RUNNING")
ENDED = ("SUCCEEDED", "FAILED")
TIMED_OUT = "attempt duration exceeded timeout"
HOST_LOST = "Host EC2"
OUT_OF_MEMORY = "OutOfMemory"
SHARED_JOB = "batchgang-shared-"  # starts the name of each job of `batchgang shared`
_EXITED = "Essential container in task exited"  # what Batch says of every exit
_BATCHS_LOG_GROUP = "/aws/batch/job"
_RECORDS_DIFFER_MS = 5000  # on when one attempt stopped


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
    launched_ms: int | None = None  # when Batch made the node, which it says of one run at most

    @property
    def fault(self) -> str:
        """Batch's reason, less what it says of every exit."""
        return self.reason.removeprefix(_EXITED).lstrip(": ")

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
    is_forgotten: bool = False  # by Batch, so that all of this comes from S3
    tags: Mapping[str, str] = field(default_factory=dict, compare=False)

    @property
    def has_ended(self) -> bool:
        return self.status in ENDED

    @property
    def timed_out(self) -> bool:
        reasons = (self.reason, *(run.reason for run in self.attempts[-1:]))
        return self.status == "FAILED" and any(TIMED_OUT in each for each in reasons)

    @property
    def dependency_failed(self) -> bool:
        """Whether Batch failed it because a job that it waited for had failed."""
        return bool(self.depends_on) and not self.attempts and "depend" in self.reason.lower()

    @property
    def node_price(self) -> float | None:
        """In US dollars an hour, as it was at the submit."""
        with suppress(ValueError):
            return float(self.variables.get(NODE_PRICE, ""))
        return None

    @property
    def attempt(self) -> int:
        """The one that is waiting or running, or else the last."""
        return max(len(self.attempts), 1) if self.has_ended else len(self.attempts) + 1

    @property
    def size(self) -> GangSize:
        """Of a job whose variables are unknown or bad, every node counts as needed."""
        with suppress(ConfigError):
            names = (VARIABLES["spares"], VARIABLES["min_nodes"])
            given = {name: self.variables.get(name, "") for name in names}
            return GangSize.within(self.nodes, resolve_options({}, given))
        return GangSize(self.nodes, 0, self.nodes)

    @property
    def holds_on_failure(self) -> bool:
        return VARIABLES["hold_on_failure"] in self.variables

    @property
    def short_id(self) -> str:
        return self.id[:8]

    def attempt_has_ended(self, attempt: int) -> bool:
        return self.has_ended or attempt < self.attempt

    def runs_of(self, attempt: int) -> list[NodeRun]:
        return [run for run in self.runs if run.attempt == attempt]

    def main_run(self, attempt: int) -> NodeRun | None:
        runs = (*self.attempts[attempt - 1 : attempt], *self.runs_of(attempt))
        return next((run for run in runs if run.node == self.main_node), None)

    def lost_runs(self, attempt: int) -> list[NodeRun]:
        """Of the children that Batch failed: a failed pull or mount, a lost host, no memory."""
        main = self.main_run(attempt)
        until_ms = (main and main.stopped_ms) or math.inf  # Batch then stops all the others
        return [
            run
            for run in self.runs_of(attempt)
            if run.node != self.main_node and run.stopped_ms and run.stopped_ms < until_ms
            if run.exit_code is None or OUT_OF_MEMORY in run.reason
            if not (self.has_ended and run.reason == self.reason and HOST_LOST not in run.reason)
        ]

    def node_hours(self) -> float:
        """The time that containers ran. Their instances are up, and billed, for longer."""
        ends = {each.attempt: each.stopped_ms for each in self.attempts}
        spans = (
            (run.stopped_ms or ends.get(run.attempt) or now_ms()) - run.started_ms
            for run in self.runs
            if run.started_ms and not self.is_forgotten
        )
        return sum(max(span, 0) for span in spans) / 3_600_000


def now_ms() -> int:
    return int(time.time() * 1000)


def read_job(record: Record, node_records: Iterable[Record] = ()) -> Job:
    node_records = list(node_records)
    layout = record.get("nodeProperties") or {}
    main_node = layout.get("mainNode", 0)
    ended = [each for each in record.get("attempts", []) if each.get("stoppedAt")]
    ranges = layout.get("nodeRangeProperties", [])
    containers = [c for each in (*ranges, record, *node_records) for c in _containers(each)]
    variables = _variables(containers)
    reason = record.get("statusReason", "")

    runs = _all_runs(record, ended, node_records if layout else [record], main_node)
    attempts = tuple(runs[n, main_node] for n in range(1, len(ended) + 1))
    return Job(
        id=record["jobId"],
        name=record["jobName"],
        status=record["status"],
        queue=record["jobQueue"].rpartition("/")[2],
        created_ms=record.get("createdAt", 0),
        nodes=layout.get("numNodes", 1),
        main_node=main_node,
        reason=reason,
        user=record.get("tags", {}).get(USER_TAG),
        started_ms=record.get("startedAt") or None,
        stopped_ms=record.get("stoppedAt") or None,
        timeout_s=record.get("timeout", {}).get("attemptDurationSeconds"),
        most_attempts=record.get("retryStrategy", {}).get("attempts", 1),
        cancelled=bool(record.get("isCancelled") or record.get("isTerminated"))
        and TIMED_OUT not in reason,  # Batch's reference calls a timeout a termination
        depends_on=tuple(each["jobId"] for each in record.get("dependsOn", [])),
        log_group=_log_group(containers),
        place=_place(record, variables),
        is_multi_node=bool(layout),
        attempts=attempts,
        runs=tuple(runs[key] for key in sorted(runs)),
        variables=variables,
        tags=record.get("tags", {}),
    )


def _all_runs(
    record: Record, ended: list[Record], node_records: list[Record], main_node: int
) -> dict[tuple[int, int], NodeRun]:
    """By attempt and node. Nodes' records do not say which attempt each of their runs is of."""
    by_node = {each.get("nodeDetails", {}).get("nodeIndex", 0): each for each in node_records}
    mains = {n: _run(each, main_node, n) for n, each in enumerate(ended, start=1)}
    stops_ms = [each["stoppedAt"] for each in ended]
    for run in _runs_of_node(by_node.pop(main_node, {}), main_node, stops_ms, _RECORDS_DIFFER_MS):
        mains[run.attempt] = _filled(mains.get(run.attempt, run), run)
    last = max([len(ended) + (record["status"] == "RUNNING"), *mains])

    # A child is launched once its main node runs, and may start after that one has stopped.
    starts_ms = [
        (mains[n].started_ms if n in mains else None) or stop_ms
        for n, stop_ms in enumerate(stops_ms, start=2)
        if n <= last
    ]
    runs = list(mains.values())
    for node, each in by_node.items():
        runs += _runs_of_node(each, node, starts_ms)
    return {(run.attempt, run.node): run for run in runs}


def _runs_of_node(
    record: Record, node: int, retries_ms: Sequence[int], slack_ms: int = 0
) -> list[NodeRun]:
    """`retries_ms` are the times at which each attempt after the first began.

    A child has no entry for an attempt that never launched it, so times decide. But a node runs
    once in an attempt, so one that has an entry for each is matched by position.
    """
    runs = [_run(each, node, 0) for each in record.get("attempts", []) if each.get("stoppedAt")]
    latest = _run(record, node, 0)  # a node's own fields are those of its latest run
    if latest.started_ms or record.get("status") == "FAILED":
        if runs and _is_the_same_run(runs[-1], latest):
            runs[-1] = _filled(runs[-1], latest)
        else:
            runs.append(latest)
    attempt = len(retries_ms) + 2
    for position, run in reversed(list(enumerate(runs, start=1))):
        time_ms = run.started_ms or (run.stopped_ms or 0) - slack_ms
        attempt = max(position, min(1 + sum(each < time_ms for each in retries_ms), attempt - 1))
        runs[position - 1] = replace(run, attempt=attempt)
    made_ms = record.get("createdAt", 0) if "nodeDetails" in record else 0
    for index, run in enumerate(runs):
        if 0 < made_ms <= (run.started_ms or run.stopped_ms or 0):
            runs[index] = replace(run, launched_ms=made_ms)
            break
    return runs


def _is_the_same_run(past: NodeRun, latest: NodeRun) -> bool:
    if latest.started_ms:
        return latest.started_ms < (past.stopped_ms or 0) or latest.started_ms == past.started_ms
    return not past.started_ms or (latest.stopped_ms or 0) <= (past.stopped_ms or 0)


def _filled(run: NodeRun, more: NodeRun) -> NodeRun:
    """Two records of one run may each leave something out."""
    gaps = {name: getattr(more, name) for name, value in asdict(run).items() if value is None}
    reason = more.reason if run.reason in more.reason else run.reason
    return replace(run, **gaps, reason=reason)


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
