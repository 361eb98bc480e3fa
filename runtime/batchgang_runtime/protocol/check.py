"""What the main node and each node's check process say to each other, through the agent."""

from dataclasses import dataclass, field

from batchgang_runtime.protocol.control import Hello
from batchgang_runtime.protocol.wire import Message

# A rank's stages, in order, and the ways in which it can fail.
READY, MEASURING, DONE = "ready", "measuring", "done"
BAD_TORCH, BAD_GPU, WRONG_SUMS, CRASHED = "bad-torch", "bad-gpu", "wrong-sums", "crashed"
LOST_A_PEER = "lost-a-peer"

# What a trial measures.
GANG, PAIR, PAIR_EACH_WAY, SWEEP, RAIL_SWEEP = "gang", "pair", "pair-each-way", "sweep", "rails"

LOGS_FOLDER = "batchgang-check"  # among the job's outputs

# Ways to limit peer-to-peer copies between GPUs, mildest first. Messages carry only the name.
P2P_LIMITS = {"nvlink-only": {"NCCL_P2P_LEVEL": "NVL"}, "off": {"NCCL_P2P_DISABLE": "1"}}


@dataclass(frozen=True)
class OpenCheck(Message):
    main_address: str
    stays_warm: bool = False  # another check may follow, which should not import torch again


@dataclass(frozen=True)
class CheckOrder(Message):
    pass


@dataclass(frozen=True)
class BeginCheck(CheckOrder):
    """From the agent to its check's process, which answers with the node's facts."""

    number: int  # names the folder of its logs


@dataclass(frozen=True)
class TryPaths(CheckOrder):
    """Connect to every node, with plain TCP. The answer names them by their places here."""

    addresses: tuple[str, ...]
    ports: tuple[int, ...]


@dataclass(frozen=True)
class Sweep:
    scope: str  # repeated in its rows
    collectives: tuple[str, ...]
    sizes: tuple[int, ...]
    iterations: int
    warm_ups: int


@dataclass(frozen=True)
class Trial(CheckOrder):
    """Start fresh ranks: a process group that has hung or failed cannot be used again."""

    task: str
    nodes: int
    node_rank: int
    procs: int
    master_address: str
    master_port: int
    p2p_limit: str | None = None
    sweep: Sweep | None = None


@dataclass(frozen=True)
class EndTrial(CheckOrder):
    pass


@dataclass(frozen=True)
class DropLogs(CheckOrder):
    """The check has passed. However else it ends, its logs become outputs of the job."""


@dataclass(frozen=True)
class CheckNews(Message):
    pass


@dataclass(frozen=True)
class GpuHealth(CheckNews):
    faults: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()
    driver: str | None = None  # None if NVML could not be read
    error: str = ""  # NVML's own, if it was installed and something could not be read


@dataclass(frozen=True)
class NodeFacts(CheckNews):
    store_port: int
    probe_port: int
    torch: str
    nccl: str | None = None
    instance_id: str | None = None
    expected_efas: int = 0  # that its NCCL is forced to use
    efas: int = 0
    unopenable_devices: tuple[str, ...] = ()
    memlock_bytes: int | None = None  # None is unlimited
    shm_bytes: int | None = None
    kernel_arguments: tuple[str, ...] = ()
    has_iommu: bool = False
    health: GpuHealth | None = None


@dataclass(frozen=True)
class CheckProcessFailed(CheckNews):
    kind: str  # BAD_TORCH or CRASHED
    reason: str
    evidence: str = ""


@dataclass(frozen=True)
class PathsTried(CheckNews):
    unreachable: tuple[int, ...]


@dataclass(frozen=True)
class RankNews(CheckNews):
    local_rank: int
    stage: str
    reason: str = ""
    evidence: str = ""


@dataclass(frozen=True)
class Figures(CheckNews):
    message_bytes: int
    busbw_gb_s: float
    network_gb_s: float
    forward_gb_s: float | None = None  # from a pair's first node to its second
    backward_gb_s: float | None = None


@dataclass(frozen=True)
class MatmulSpeed(CheckNews):
    local_rank: int
    gflop_s: float


@dataclass(frozen=True)
class Row(CheckNews):
    """One line of the bandwidth test's table, and of its report."""

    scope: str
    collective: str
    size_bytes: int
    time_us: float
    algbw_gb_s: float
    busbw_gb_s: float
    wrong: int


@dataclass(frozen=True)
class SweepNote(CheckNews):
    text: str


@dataclass(frozen=True)
class NcclLog:
    """What one rank's log shows. None where it has no such line."""

    provider: str | None = None
    nics: int | None = None
    network: str | None = None
    socket_channels: bool = False
    errors: dict[str, str] = field(default_factory=dict)  # the first line of each known kind
    gpudirect: bool | None = None  # whether any of its network channels has it
    warnings: tuple[str, ...] = ()  # the first few


@dataclass(frozen=True)
class Traffic:
    """How one EFA's counters moved."""

    sent_bytes: int
    faults: int


@dataclass(frozen=True)
class TrialEnded(CheckNews):
    logs: tuple[NcclLog, ...] = ()  # by local rank
    traffic: dict[str, Traffic] = field(default_factory=dict)  # by device, if they can be read
    has_logs: bool = False  # whether any rank logged or printed anything


def backend_for(hello: Hello) -> str:
    return "nccl" if hello.gpus else "gloo"


def logs_name(number: int) -> str:
    return f"check-{number}"
