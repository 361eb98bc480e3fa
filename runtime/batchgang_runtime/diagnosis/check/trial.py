"""What the ranks of one trial have reported, and what follows from it. No I/O, no clock."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from batchgang_runtime.diagnosis.blame import SETTLE_S
from batchgang_runtime.diagnosis.check.findings import CORRUPTION_ADVICE, Names, with_warnings
from batchgang_runtime.diagnosis.efa_errors import ABOUT_A_PEER
from batchgang_runtime.model.check_summary import BAD_NODE, Finding
from batchgang_runtime.model.phrases import numbered
from batchgang_runtime.model.variables import CPU_ADVICE
from batchgang_runtime.protocol import check
from batchgang_runtime.protocol.check import CheckNews, Figures, RankNews, TrialEnded

# The more telling first.
_PROBLEMS = (check.BAD_GPU, check.WRONG_SUMS, check.CRASHED, check.LOST_A_PEER)
_SLOW_START_S = 20.0
_ECHO_SETTLE_S = 3.0
_NETWORK_ADVICE = (
    "Check that the nodes can reach each other on every TCP port, and any NCCL_SOCKET_IFNAME "
    "or GLOO_SOCKET_IFNAME that you set."
)
SLOW_ADVICE = "If it is only slow, raise --check-timeout."

Who = tuple[int, int]  # a node and a local rank


@dataclass
class TrialRecord:
    nodes: Sequence[int]  # the first holds rank 0
    procs: int
    timeout_s: float
    progressed_at: float
    troubled_at: float | None = None
    stages: dict[Who, str] = field(default_factory=dict)
    problems: dict[Who, RankNews] = field(default_factory=dict)
    done: set[Who] = field(default_factory=set)
    figures: Figures | None = None
    gflop_s: dict[Who, float] = field(default_factory=dict)
    endings: dict[int, TrialEnded] = field(default_factory=dict)

    @property
    def ranks(self) -> int:
        return len(self.nodes) * self.procs

    @property
    def passed(self) -> bool:
        return len(self.done) == self.ranks and not self.problems

    @property
    def hung(self) -> bool:
        return not self.passed and not self.problems

    def add(self, at: float, node: int, news: CheckNews) -> None:
        self.progressed_at = at
        match news:
            case RankNews(local_rank, stage) if stage in _PROBLEMS:
                self.problems.setdefault((node, local_rank), news)
                self.troubled_at = self.troubled_at or at
            case RankNews(local_rank, stage):
                self.stages[node, local_rank] = stage
                if stage == check.DONE:
                    self.done.add((node, local_rank))
            case check.MatmulSpeed(local_rank, gflop_s):
                self.gflop_s[node, local_rank] = gflop_s
            case Figures():
                self.figures = news

    def end(self, node: int, ended: TrialEnded) -> None:
        """A rank that crashed over a silent peer is a witness, not a culprit."""
        self.endings[node] = ended
        for local_rank, log in enumerate(ended.logs):
            problem = self.problems.get((node, local_rank))
            if problem and problem.stage == check.CRASHED and log.errors.keys() & ABOUT_A_PEER:
                self.problems[node, local_rank] = replace(problem, stage=check.LOST_A_PEER)

    def deadline(self) -> float:
        """When to stop waiting and judge; it moves with every report."""
        if self.troubled_at is None:
            return self.progressed_at + (0 if self.passed else self.timeout_s)
        if len(self.problems) >= self.ranks:
            return self.troubled_at
        worst = self._worst().stage
        if worst == check.BAD_GPU and len(self.stages.keys() | self.problems) < self.ranks:
            # One bad host and a bad image differ only in whether the other nodes fail too.
            return self.troubled_at + _SLOW_START_S
        return self.troubled_at + (_ECHO_SETTLE_S if worst == check.LOST_A_PEER else SETTLE_S)

    def failure(self, names: Names) -> Finding | None:
        if self.passed:
            return None
        return with_warnings(self._hang(names) if self.hung else self._problem(names), self.endings)

    def _problem(self, names: Names) -> Finding:
        worst = self._worst()
        nodes = tuple(
            sorted({who[0] for who, each in self.problems.items() if each.stage == worst.stage})
        )
        if worst.stage == check.BAD_GPU:
            summary = f"the check failed on {numbered('node', nodes)}: {worst.reason}"
            advice = f"Check the driver, and that this torch supports it and the GPU. {CPU_ADVICE}"
            return Finding("gpu", names.severity(nodes), summary, nodes, advice)
        if worst.stage == check.WRONG_SUMS:
            summary = f"the check failed on {names.briefly(nodes)}: {worst.reason}"
            seen_by_all = len(nodes) == len(self.nodes) > 1
            blamed = () if seen_by_all else nodes
            return Finding("wrong-sums", BAD_NODE, summary, blamed, CORRUPTION_ADVICE)
        summary = f"the check's process on {names.briefly(nodes)} {worst.reason}"
        if worst.stage == check.LOST_A_PEER:
            return Finding("lost-a-peer", BAD_NODE, summary, (), _NETWORK_ADVICE, worst.evidence)
        one_of_a_lone_node = len(self.nodes) == 1 and len(self.problems) < self.ranks
        severity = BAD_NODE if one_of_a_lone_node else names.severity(nodes)
        return Finding("crash", severity, summary, nodes, _NETWORK_ADVICE, worst.evidence)

    def _worst(self) -> RankNews:
        return min(self.problems.values(), key=lambda each: _PROBLEMS.index(each.stage))

    def _hang(self, names: Names) -> Finding:
        summary = f"the check hung, with no progress for {self.timeout_s:g} s"
        everyone = ((node, local) for node in self.nodes for local in range(self.procs))
        if silent := tuple(sorted({who[0] for who in everyone if who not in self.stages})):
            summary += f": {names.briefly(silent)} got stuck opening a device"
            return Finding("hang", BAD_NODE, summary, silent, SLOW_ADVICE)
        # Past that point everyone waits for everyone, so the laggard may be a victim.
        doing = "connecting" if check.READY in self.stages.values() else "in a collective"
        advice = f"{_NETWORK_ADVICE} {SLOW_ADVICE}"
        return Finding("hang", BAD_NODE, f"{summary}, {doing}", (), advice)
