"""What nodes say to each other in every job. No message carries code or a command to run."""

from dataclasses import dataclass

from batchgang_runtime.protocol.wire import Message

PROTOCOL = 2

# How long a node waits for processes to go after SIGKILL. A killed process holds its GPU until it
# is quite gone, so the wait is long if more ranks will follow, and short if the job is ending.
KILL_WAIT_S = 3.0
RELEASE_WAIT_S = 20.0

STORE_PORTS = 4  # in a row, from the one that is claimed: a script's launches take turns at them


@dataclass(frozen=True)
class Heartbeat(Message):
    pass


# From a node to the main node.


@dataclass(frozen=True)
class Hello(Message):
    protocol: int
    job_id: str
    attempt: int
    token: str
    node: int
    nodes: int
    main_node: int
    procs: int
    per_node: bool
    gpus: int
    gpu_fault: str
    node_timeout_s: float
    grace_s: float
    spares: int = 0
    min_nodes: int = 0

    @property
    def ranks_per_node(self) -> int:
        return 1 if self.per_node else self.procs


@dataclass(frozen=True)
class Worker:
    """One of the ranks that a launcher started."""

    rank: int
    code: int | None = None  # where the launcher printed it


@dataclass(frozen=True)
class Exited(Message):
    local_rank: int
    code: int  # minus the signal, if it was killed
    asked: bool  # its node had already begun to stop it
    echo: bool  # its error is what losing a peer looks like
    error: str  # one line
    evidence: str
    raised: bool  # it printed a traceback shortly before
    uncaught: bool  # and nothing handled that one
    onset_age_s: float  # an age, because nodes' clocks differ
    known_error: str = ""  # a key of the table of advice
    worker: Worker | None = None  # under a launcher, the rank that all this is about
    left_first: int | None = None  # and one that had exited 0 before that one failed
    left_a_python: bool = False  # still running, which may turn out to be its trainer


@dataclass(frozen=True)
class Signalled(Message):
    number: int


@dataclass(frozen=True)
class Stopped(Message):
    """Answers `Stop`, once every process is gone or the wait for that is over."""

    survivors: tuple[int, ...] = ()  # the pids that SIGKILL has not ended


@dataclass(frozen=True)
class PortClaimed(Message):
    port: int


# From the main node.


@dataclass(frozen=True)
class Welcome(Message):
    node_timeout_s: float
    attempt: int  # the main node's, which holds for the whole job
    needs_lease: bool = False  # the job may go on without this node


@dataclass(frozen=True)
class Refused(Message):
    reason: str


@dataclass(frozen=True)
class Start(Message):
    nodes: tuple[int, ...]  # Batch's indexes, in the order of their ranks
    master_address: str
    master_port: int
    peers: tuple[str, ...] = ()
    hang_timeout_s: float = 0.0
    restart_count: int = 0
    max_restarts: int = 0
    p2p_limit: str | None = None  # what the check needed in order to pass
    idle_timeout_s: float = 0.0


@dataclass(frozen=True)
class ClaimPort(Message):
    """For torch's store, when rank 0 is not on the main node."""


@dataclass(frozen=True)
class Stop(Message):
    job_failed: bool
    kill_wait_s: float = KILL_WAIT_S
    grace_s: float | None = None  # in place of the node's own


@dataclass(frozen=True)
class Kill(Message):
    """Cuts the grace period short."""


@dataclass(frozen=True)
class Hurry(Message):
    """No ranks will follow the stop that is under way after all, so its wait is the short one."""


@dataclass(frozen=True)
class Finish(Message):
    outcome: str
    exit_code: int
    summary: str
    cause: str
