"""What the report keeps of how a job ran. Times are seconds since the main node started."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from batchgang_runtime.model.phrases import count, duration

TRAINING = "training"  # a phase
WARNING, RECOVERY = "warning", "recovery"  # the kinds of mark
_WORTH_A_LINE_S = 10.0


@dataclass(frozen=True)
class Straggler:
    node: int
    rank: int | None  # None where no rank is late, and the evidence points at the node
    lost_share: float  # of the gang's time
    place: str = ""  # the line where it spends that time
    evidence: tuple[str, ...] = ()
    at_s: float = 0.0  # when it was named


@dataclass(frozen=True)
class Phase:
    name: str
    at_s: float  # it lasts until the next


@dataclass(frozen=True)
class Mark:
    kind: str
    at_s: float
    text: str

    def reworded(self, change: Callable[[str], str]) -> "Mark":
        return replace(self, text=change(self.text))


@dataclass(frozen=True)
class NodeTrack:
    node: int
    at_work: tuple[int | None, ...]  # percent of the time, for its rank that waits least
    gpu_busy: tuple[int | None, ...]  # percent


@dataclass(frozen=True)
class Timeline:
    """A series has one mean for each `bucket_s`, or None where nothing was measured."""

    seconds: float
    nodes: int  # that were paid for, spares included
    trained_node_s: float  # from when the ranks had met until they ended or ran into trouble
    phases: tuple[Phase, ...] = ()
    marks: tuple[Mark, ...] = ()
    bucket_s: float = 0.0
    unit: str = ""
    pace: tuple[float | None, ...] = ()  # units a second
    gpu_busy: tuple[int | None, ...] = ()  # percent
    tracks: tuple[NodeTrack, ...] = ()  # in a large gang, of the nodes that stood out most

    @property
    def trained_share(self) -> float:
        paid_s = self.seconds * self.nodes
        return min(self.trained_node_s / paid_s, 1.0) if paid_s else 0.0

    def describe_share(self) -> str:
        """Empty for a job that never trained, or that was over in a moment."""
        if not self.trained_node_s or self.seconds < _WORTH_A_LINE_S:
            return ""
        return (
            f"Training had {self.trained_share:.0%} of the paid time: {count(self.nodes, 'node')} "
            f"for {duration(self.seconds)}, from the main node's start."
        )
