"""The jobs, and what each must show to pass. No I/O."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from batchgang.aws.cluster import FleetInfo
from batchgang.submit.spec import SHORTEST_TIMEOUT_S
from batchgang.watch.jobs.record import Job
from batchgang_runtime.diagnosis.check.transport import needs_gpudirect
from batchgang_runtime.model.check_summary import PASSED
from batchgang_runtime.model.errors import ConfigError
from batchgang_runtime.model.fleet import KEEP
from batchgang_runtime.model.report import Report
from batchgang_runtime.model.verdict import EXIT_BAD_NODE, Cause, Culprit, Outcome, Verdict

START_LIMIT_S = 1800  # for EC2 to find the instances, and the main node to pull the image
JOB_TIMEOUT_S = 1800  # the other nodes' pulls count toward it
FAILURE_CODE = 7
_LOSS_MUST_FALL_BY = 10

Claims = dict[str, bool]  # whether each held


@dataclass(frozen=True)
class Gang:
    fleet: FleetInfo
    nodes: int

    @property
    def spares(self) -> int:
        """Returns the spares for the lost-node step. Two nodes get none, so that both train."""
        return int(self.nodes > 2)

    @property
    def ranks(self) -> int:
        return self.nodes * (self.fleet.gpus or 1)


@dataclass(frozen=True)
class RankOutput:
    """A file of workload.py."""

    state: str
    first_loss: float | None = None
    last_loss: float | None = None
    weights: str | None = None
    xid_events: bool | None = None
    boot: str | None = None  # its host's id, until that is rebooted


@dataclass(frozen=True)
class Evidence:
    job: Job
    verdict: Verdict | None = None  # None if the job had to be given up
    reported: Report | None = None  # as the main node stored it
    outputs: Mapping[int, RankOutput] = field(default_factory=dict)  # by rank
    logged_ranks: frozenset[int] = frozenset()
    cancelled_when_up: bool = False
    first_report: Report | None = None  # of attempt 1, if there was another
    logged_runs: frozenset[tuple[int, int]] = frozenset()  # attempt and node
    # Answers to what AWS leaves undocumented. batchgang copes with any, so none is judged.
    observed: Mapping[str, float | bool] = field(default_factory=dict)
    seen_inside: Mapping[str, bool] = field(default_factory=dict)  # claims, tried while it ran
    was_notified: bool | None = None  # None if that was not looked at

    def every_rank_left(self, state: str, gang: Gang) -> bool:
        found = {rank for rank, each in self.outputs.items() if each.state == state}
        return found == set(range(gang.ranks))

    def ended(self, outcome: Outcome, status: str) -> bool:
        """Batch, the main node's report and the verdict that users see must all agree."""
        verdicts = (self.verdict, self.reported.verdict if self.reported else None)
        return self.job.status == status and all(v and v.outcome is outcome for v in verdicts)

    @property
    def batch_exit_code(self) -> int | None:
        return self.job.attempts[-1].exit_code if self.job.attempts else None


@dataclass(frozen=True)
class Step:
    name: str
    judge: Callable[[Evidence, Gang], Claims]
    arguments: tuple[str, ...] = ()  # of workload.py; none for the bandwidth test
    options: Mapping[str, str] = field(default_factory=dict)  # job options, by name
    reads_log: bool = False
    cancels: bool = False
    attempts: int = 1  # a bad node is a result here, and a retry would double the cost
    timeout_s: int = JOB_TIMEOUT_S
    lacks_image: bool = False
    loses_a_node: bool = False
    looks_inside: bool = False
    after: str | None = None  # the step whose job it is to wait for


def _bandwidth(evidence: Evidence, gang: Gang) -> Claims:
    bench = evidence.reported.bench if evidence.reported else None
    rows = bench.rows if bench else ()
    return {
        "the job succeeded": evidence.ended(Outcome.SUCCEEDED, "SUCCEEDED"),
        **_network(evidence, gang),
        "every size was measured, with right sums": bool(rows)
        and all(row.wrong == 0 and row.time_us > 0 for row in rows),
    }


def _training(evidence: Evidence, gang: Gang) -> Claims:
    outputs = evidence.outputs.values()
    whole = evidence.every_rank_left("trained", gang)
    weights = {each.weights for each in outputs}
    return {
        "the job succeeded": evidence.ended(Outcome.SUCCEEDED, "SUCCEEDED"),
        **(_network(evidence, gang) if gang.fleet.gpus else {}),
        "every rank's output came back": whole,
        "the loss fell tenfold on every rank": whole and all(map(_has_learned, outputs)),
        "every rank ended with the same weights": whole and len(weights) == 1 and all(weights),
        "every rank's log could be read": evidence.logged_ranks == set(range(gang.ranks)),
    }


def _failure(evidence: Evidence, gang: Gang) -> Claims:
    verdict, culprit = evidence.verdict, Culprit(gang.nodes - 1, gang.ranks - 1)
    codes = {verdict.exit_code if verdict else None, evidence.batch_exit_code}
    return {
        "the job failed": evidence.ended(Outcome.FAILED, "FAILED"),
        "the verdict names that rank and its node alone": bool(
            verdict and verdict.culprits == (culprit,)
        ),
        "the job's exit code is that rank's": codes == {FAILURE_CODE},
        "every rank's output came back": evidence.every_rank_left("started", gang),
    }


def _cancel(evidence: Evidence, gang: Gang) -> Claims:
    job, verdict = evidence.job, evidence.verdict
    stopped = {run.node for run in job.runs_of(job.attempt) if run.stopped_ms}
    return {
        "every rank's output reached S3 while it ran": evidence.cancelled_when_up,
        "the cancel ended the job": job.status == "FAILED"
        and job.cancelled
        and bool(verdict and verdict.outcome is Outcome.STOPPED),
        "the main node stored its report": evidence.reported is not None,
        "every node stopped": stopped == set(range(gang.nodes)),
        "what every rank saved on SIGTERM came back": evidence.every_rank_left("saved", gang),
    }


def _retry(evidence: Evidence, gang: Gang) -> Claims:
    reports = (evidence.first_report, evidence.reported)
    stored = [(each.attempt, each.verdict.exit_code) for each in reports if each]
    codes = [each.exit_code for each in evidence.job.attempts]
    runs = {(attempt, node) for attempt in (1, 2) for node in range(gang.nodes)}
    return {
        "Batch retried after exit code 75": codes[:-1] == [EXIT_BAD_NODE],
        "the job succeeded": evidence.ended(Outcome.SUCCEEDED, "SUCCEEDED"),
        "each attempt stored its own report": stored == [(1, EXIT_BAD_NODE), (2, 0)],
        "every rank knew that it was in attempt 2": evidence.every_rank_left("retried", gang),
        "every node's log of both attempts could be read": evidence.logged_runs == runs,
    }


def _lost_node(evidence: Evidence, gang: Gang) -> Claims:
    recoveries = evidence.reported.recoveries if evidence.reported else ()
    changes = [(len(each.left), len(each.came), each.nodes) for each in recoveries]
    went_on = replace(gang, nodes=gang.nodes - 1)
    deed = "the spare took over" if gang.spares else "the other node went on alone"
    return {
        "the job succeeded": evidence.ended(Outcome.SUCCEEDED, "SUCCEEDED"),
        "Batch kept its first attempt running": len(evidence.job.attempts) == 1,
        deed: changes == [(1, gang.spares, went_on.nodes)],
        "every rank of the new gang trained": evidence.every_rank_left("trained", went_on),
    }


def _bad_host(evidence: Evidence, gang: Gang) -> Claims:
    first, boots = evidence.first_report, [each.boot for each in evidence.outputs.values()]
    said = first.verdict.summary if first else ""
    return {
        "the host agreed to leave": bool(first and first.retired == (gang.nodes - 1,)),
        "the job succeeded in attempt 2": evidence.ended(Outcome.SUCCEEDED, "SUCCEEDED")
        and evidence.every_rank_left("retried", gang),
        "no node of attempt 2 was on that host as it had been": "boot " in said
        and bool(boots)
        and all(boot and boot not in said for boot in boots),
    }


def _inside(evidence: Evidence, gang: Gang) -> Claims:
    keeps_its_verdict = evidence.ended(Outcome.FAILED, "FAILED") and evidence.job.cancelled
    return {
        **evidence.seen_inside,
        "a cancel ended the hold, and the verdict stood": keeps_its_verdict,
    }


def _timeout(evidence: Evidence, gang: Gang) -> Claims:
    verdict = evidence.verdict
    return {
        "the verdict says that it timed out": bool(verdict and verdict.cause is Cause.TIME_LIMIT),
        "every node stopped": not any(run.is_running for run in evidence.job.runs),
    }


def _no_image(evidence: Evidence, gang: Gang) -> Claims:
    verdict = evidence.verdict
    names_the_pull = bool(verdict and verdict.cause is Cause.IMAGE_UNUSABLE)
    return {"the verdict says that the image could not be pulled": names_the_pull}


def _after(evidence: Evidence, gang: Gang) -> Claims:
    job, verdict = evidence.job, evidence.verdict
    claims = {
        "a job that waits for a failed one never started": job.has_ended and not job.attempts,
        "the verdict says why": bool(verdict and verdict.cause is Cause.EARLIER_JOB_FAILED),
    }
    if evidence.was_notified is not None:
        claims["a message about its end was sent"] = evidence.was_notified
    return claims


def _network(evidence: Evidence, gang: Gang) -> Claims:
    check = evidence.reported.check if evidence.reported else None
    claims = {
        "the check passed on every rank": bool(
            check and (check.status, check.ranks) == (PASSED, gang.ranks) and check.network_gb_s
        )
    }
    if gang.fleet.gpus:
        claims["the GPUs were used, through NCCL"] = bool(check and check.backend == "nccl")
    if gang.fleet.efas:
        claims["the traffic was proved to go over EFA"] = bool(check and check.transport == "efa")
    if check and check.efa_counters_read is not None:  # an older image does not say
        claims["every node's counters were read, and show the traffic"] = bool(check.efa_sent_bytes)
        if needs_gpudirect(gang.fleet.instance_type):
            claims["every node used GPUDirect RDMA"] = check.gpudirect is True
    return claims


def _has_learned(output: RankOutput) -> bool:
    first, last = output.first_loss, output.last_loss
    return first is not None and last is not None and last < first / _LOSS_MUST_FALL_BY


STEPS = (
    Step("bandwidth", _bandwidth),
    Step("training", _training, ("train",), reads_log=True),
    Step("failure", _failure, ("fail", str(FAILURE_CODE))),
    Step("cancel", _cancel, ("wait",), {"check": "off", "upload_interval": "3"}, cancels=True),
    Step("retry", _retry, ("retry",), {"check": "off"}, reads_log=True, attempts=2),
    Step("lost-node", _lost_node, ("lose_node",), loses_a_node=True),
    Step("timeout", _timeout, ("wait",), {"check": "off"}, timeout_s=SHORTEST_TIMEOUT_S),
    Step(
        "no-image",
        _no_image,
        ("wait",),
        attempts=2,
        timeout_s=SHORTEST_TIMEOUT_S,
        lacks_image=True,
    ),
    Step("after", _after, ("wait",), timeout_s=SHORTEST_TIMEOUT_S, after="failure"),
)
INSIDE = Step(
    "inside", _inside, ("watched", str(FAILURE_CODE)), {"hold_on_failure": "20m"}, looks_inside=True
)
BAD_HOST = Step("bad-host", _bad_host, ("bad_host",), {"check": "off"}, attempts=2)


def steps_for(fleet: FleetInfo, *, retire_host: bool) -> list[Step]:
    """An image is not asked for what it may not know. Raises ConfigError."""
    steps = [each for each in STEPS if not each.loses_a_node or "spares" in fleet.features]
    if retire_host and fleet.bad_hosts == KEEP:
        raise ConfigError(
            f"fleet {fleet.name} keeps its bad hosts, so --retire-host has nothing to test",
            'Set bad_hosts = "terminate" or "reboot" for it, and run `cdk deploy --all`.',
        )
    return steps + [INSIDE] * ("hold_on_failure" in fleet.features) + [BAD_HOST] * retire_host
