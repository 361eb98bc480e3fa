"""What the check found, for the report and for people."""

from dataclasses import dataclass

from batchgang_runtime.model.phrases import count, gb_s, size
from batchgang_runtime.model.verdict import Outcome

PASSED, UNPROVED, FAILED = "passed", "unproved", "failed"
EFA, TCP = "efa", "tcp"  # a transport can be UNPROVED too

# How severe a finding is.
WARNING = "warning"
BAD_NODE = Outcome.BAD_NODE.value
MISCONFIGURED = Outcome.MISCONFIGURED.value


@dataclass(frozen=True)
class Finding:
    kind: str
    severity: str  # WARNING, or the outcome that it gives the job
    summary: str
    nodes: tuple[int, ...] = ()
    advice: str = ""
    evidence: str = ""

    @property
    def stops(self) -> bool:
        return self.severity != WARNING


@dataclass(frozen=True)
class NodeName:
    node: int
    address: str
    instance_id: str | None = None


@dataclass(frozen=True)
class PairRate:
    a: int
    b: int
    round: int
    gb_s: float  # 0 if it hung or failed
    a_to_b_gb_s: float | None = None
    b_to_a_gb_s: float | None = None


@dataclass(frozen=True)
class CheckSummary:
    passed: bool
    status: str  # unproved: nothing failed, but EFA's use could not be shown
    backend: str
    transport: str  # efa, tcp or unproved; none on a single node
    ranks: int
    seconds: float
    message_bytes: int | None = None
    busbw_gb_s: float | None = None
    network_gb_s: float | None = None  # per node
    line_rate_gb_s: float | None = None
    expected_gb_s: float | None = None
    expected_source: str | None = None
    findings: tuple[Finding, ...] = ()
    nodes: tuple[NodeName, ...] = ()
    pairs: tuple[PairRate, ...] = ()
    # These are None unless the whole gang's trial ran to its end on a fleet with EFA.
    efa_counters_read: bool | None = None  # on every node
    efa_sent_bytes: int | None = None  # by all nodes together; None unless all were read
    gpudirect: bool | None = None  # on every node; None if some node's log does not say


def describe_figures(check: CheckSummary, over_loopback: bool) -> str:
    """For a check in which nothing failed."""
    text = f"check {check.status} {'in' if check.passed else 'after'} {check.seconds:.1f} s: "
    if check.busbw_gb_s is None:
        return text + f"{check.backend} works; a single process has no bandwidth to measure"
    text += f"sums verified on {count(check.ranks, 'process')}, "
    if check.network_gb_s is None:
        return text + f"bus bandwidth {gb_s(check.busbw_gb_s)} inside the node ({check.backend})"
    if check.busbw_gb_s != check.network_gb_s:
        text += f"bus bandwidth {gb_s(check.busbw_gb_s)}, network "
    else:
        text += "bandwidth "
    route = "an unproved transport" if check.transport == UNPROVED else check.transport.upper()
    if over_loopback and check.transport != EFA:
        route = "loopback"
    text += f"{gb_s(check.network_gb_s)} per node ({check.backend} over {route})"
    if check.efa_counters_read is not None:
        text += f"\n{_describe_efa(check)}"
    if check.expected_gb_s:
        text += f"\nexpected at least {gb_s(check.expected_gb_s)}: {check.expected_source}"
    return text


def _describe_efa(check: CheckSummary) -> str:
    sent = check.efa_sent_bytes
    counters = "were not read" if sent is None else f"show {size(sent)} sent"
    gpudirect = {True: "is in use", False: "is not in use on every node", None: "is unproved"}
    return f"EFA's counters {counters}; GPUDirect RDMA {gpudirect[check.gpudirect]}"
