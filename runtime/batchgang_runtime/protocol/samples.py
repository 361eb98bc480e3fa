"""What a node measures while its ranks run. None stands for what it could not read.

A share is a number from 0 to 1. No sample holds a time of day, so nodes' clocks need not agree.
"""

from dataclasses import dataclass, field

from batchgang_runtime.protocol.wire import Message

STEP, COLLECTIVE = "step", "collective"  # what a rank's pace counts
WINDOWS = 6  # in a profile
_SHORTEST_INTERVAL_S, _LONGEST_INTERVAL_S = 5.0, 20.0
_SAMPLES_A_SECOND = 50  # that a main node takes in its stride


def sample_interval_s(nodes: int) -> float:
    return min(max(nodes / _SAMPLES_A_SECOND, _SHORTEST_INTERVAL_S), _LONGEST_INTERVAL_S)


@dataclass(frozen=True)
class Profile:
    """Where a rank's time went in its latest windows. A window ends with a step.

    The *usual* steps are those that took little longer than most, so none with a save or an
    evaluation in it.
    """

    number: int  # of windows so far
    step_s: tuple[float, ...]  # of each window, oldest first
    waits: tuple[float, ...]  # the share of each that it waited for peers
    looks: int  # that all this rests on
    waiting: float
    usual_waiting: float
    loading: float  # the share in torch's data loader
    lines: dict[str, float] = field(default_factory=dict)  # the shares at work, the largest few
    is_pipeline: bool = False  # it is a stage of one, or sends to single peers as a stage does
    mean_step_s: float = 0.0  # of all steps in the latest window


@dataclass(frozen=True)
class Measure(Message):
    """Asks a probe for a RankUse."""


@dataclass(frozen=True)
class RankUse(Message):
    rank: int
    unit: str = ""  # STEP, or COLLECTIVE while no optimizer has stepped
    count: int = 0  # of those, so far
    per_s: float | None = None
    waiting: float | None = None  # for peers, since the sample before
    starved: float | None = None  # the share of late that its main thread waited for a core
    profile: Profile | None = None


@dataclass(frozen=True)
class Room:
    used: int  # in bytes
    total: int

    @property
    def share(self) -> float:
        return self.used / self.total if self.total else 0.0


@dataclass(frozen=True)
class GpuUse:
    gpu: int
    busy: float | None = None
    memory: Room | None = None
    watts: float | None = None
    celsius: float | None = None
    throttled: tuple[str, ...] | None = None  # the causes


@dataclass(frozen=True)
class GpusInUse(Message):
    """From the process that asks NVML."""

    gpus: tuple[GpuUse, ...]


@dataclass(frozen=True)
class NodeSample(Message):
    """May be dropped, so nothing depends on any single one."""

    ranks: tuple[RankUse, ...] = ()
    gpus: tuple[GpuUse, ...] = ()
    cpu: float | None = None  # of all its cores
    memory: Room | None = None
    shared_memory: Room | None = None
    scratch: Room | None = None
    sent_bytes_s: float | None = None
    received_bytes_s: float | None = None
    efa_faults: int | None = None  # since the ranks started
    sending: float | None = None  # the share that the ranks' busiest TCP connection had a backlog
