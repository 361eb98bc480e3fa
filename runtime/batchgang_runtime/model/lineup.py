"""Which nodes train, which stand by and which have left, and how that came about."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace

from batchgang_runtime.model.phrases import count, numbered, shorten
from batchgang_runtime.protocol.wire import read_record

RESTART, SWAP, SHRINK = "restart", "swap", "shrink"


@dataclass(frozen=True)
class Recovery:
    kind: str
    cause: str  # of the verdict that would have ended the job
    why: str  # and its summary
    left: tuple[int, ...]
    came: tuple[int, ...]
    nodes: int  # that train afterwards
    seconds: float = 0.0  # from the fault until the ranks had met again

    def reworded(self, change: Callable[[str], str]) -> "Recovery":
        return replace(self, why=change(self.why))

    def describe(self) -> str:
        came, deed = numbered("node", self.came), "Every rank was restarted"
        if self.kind == SHRINK:
            deed = f"The gang shrank to {count(self.nodes, 'node')}"
            deed += f", with {came}" if self.came else ""
        elif self.came:
            deed = f"{came.capitalize()} took over from {numbered('node', self.left)}"
        cost = f", at a cost of {self.seconds:.1f} s" if self.seconds else ""
        return f"{deed}{cost}: {shorten(self.why, 200)}"


@dataclass(frozen=True)
class Lineup:
    gang: tuple[int, ...]  # Batch's indexes, in the order of their ranks
    spares: tuple[int, ...]  # that are ready
    left: tuple[int, ...]
    recoveries: tuple[Recovery, ...]

    def reworded(self, change: Callable[[str], str]) -> "Lineup":
        return replace(self, recoveries=tuple(each.reworded(change) for each in self.recoveries))

    def to_json(self) -> str:
        return json.dumps({"version": 1, **asdict(self)})

    @classmethod
    def from_json(cls, text: str | bytes) -> "Lineup":
        """Raises ValueError."""
        return read_record(cls, json.loads(text))
