"""What the main node records. `at` is on its own monotonic clock."""

import re
from dataclasses import dataclass

from batchgang_runtime.model.verdict import Verdict
from batchgang_runtime.protocol.control import Exited

_QUOTED = re.compile(r"Traceback \(most recent call last\): \(RANK (\d{1,9})\)")


@dataclass(frozen=True)
class RankExit:
    at: float  # when it ended
    node: int
    rank: int
    report: Exited

    @property
    def true_rank(self) -> int:
        """Under a launcher, `rank` only counts the nodes."""
        return self.report.worker.rank if self.report.worker else self.rank

    @property
    def onset(self) -> float:
        """When its trouble began: a rank can take longer to exit than its victims do."""
        return self.at - self.report.onset_age_s

    @property
    def quoted_ranks(self) -> frozenset[int]:
        """torch.distributed.checkpoint raises one rank's error on all, with its number."""
        return frozenset(map(int, _QUOTED.findall(self.report.evidence)))

    @property
    def failed(self) -> bool:
        """It ended badly, and not because we were stopping it."""
        return self.report.code != 0 and not self.report.asked


@dataclass(frozen=True)
class NodeLost:
    at: float
    node: int
    address: str
    how: str
    silent: bool  # as opposed to a connection that closed
    amid_silence: bool = False  # the main node was hearing nothing from any of several nodes
    spares_are_heard: bool = False  # so its own network works


@dataclass(frozen=True)
class NodeSignalled:
    at: float
    node: int
    address: str
    number: int


@dataclass(frozen=True)
class Fault:
    """Trouble that needs no weighing: a missing node, a failed check, a hang."""

    at: float
    verdict: Verdict
    may_be_a_symptom: bool = False  # a node may be about to report what caused it


Event = RankExit | NodeLost | NodeSignalled | Fault
